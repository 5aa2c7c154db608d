"""The random operators: their distributions, and which runs repeat."""

import contextlib
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import stats

import tilewright as tw
from tests.frontends.onnx.models import case, model, node, side_by_side
from tests.support import using_isa

pytestmark = pytest.mark.further
X = np.zeros(9, "f4")


def noise(**seed):
    return model([node("RandomUniformLike", "x", **seed)], {"x": ("f4", ["n"])})


def test_the_distributions():
    n, shares = 4000, np.array([0.5, 0, 0.2, 0.3])
    cases = [
        case("RandomNormalLike", "x", mean=1.0, scale=2.0, seed=1.0),
        case("RandomNormal", shape=[n], dtype=11, seed=1.0),
        case("RandomUniformLike", "x", low=-1.0, high=3.0, dtype=10, seed=1.0),
        case("RandomUniform", shape=[n], seed=2.0),
        case("Bernoulli", "x", dtype=9, seed=3.0),
        case("Multinomial", "logits", sample_size=n, seed=4.0),
        case("Dropout", "x", np.float32(0.75), "trains", outputs=2, seed=5),
    ]
    feeds = {"x": np.full(n, 0.25, "f4"), "logits": np.float32([[*(np.log(p) + 3 if p else -np.inf for p in shares)]])}
    ours = tw.onnx.load(side_by_side(cases, {**feeds, "x": ("f4", ["n"]), "trains": (bool, [])}, opset=22))
    *drawn, hits, classes, dropped, kept = results = ours.run(None, {**feeds, "trains": np.array(True)})
    assert " ".join(x.dtype.str[1:] for x in results) == "f4 f8 f2 f4 b1 i4 f4 b1"
    for x, law in zip(drawn, [stats.norm(1, 2), stats.norm(), stats.uniform(-1, 4), stats.uniform()], strict=True):
        assert stats.kstest(x.astype(float), law.cdf).pvalue > 0.001
    counts = np.bincount(classes[0])
    assert counts[1] == 0 and stats.chisquare(counts[shares > 0], n * shares[shares > 0]).pvalue > 0.001
    assert all(stats.binomtest(x.sum(), n, 0.25).pvalue > 0.001 for x in (hits, kept)) and (dropped == kept).all()
    *_, dropped, kept = ours.run(None, {**feeds, "trains": np.array(False)})
    assert kept.all() and (dropped == 0.25).all()


def test_a_seed_repeats_the_runs_wherever_the_program_goes(tmp_path):
    (path := tmp_path / "noise.onnx").write_bytes(noise(seed=7.0).SerializeToString())
    first = tw.onnx.load(path).program
    expected = [first(X)[0].tobytes() for _ in range(200)]
    assert len({*expected}) == 200
    first.export(tmp_path / "library")
    copies = tw.onnx.load(path).program, pickle.loads(pickle.dumps(first)), tw.load(tmp_path / "library")
    for program in *copies, tw.compile(first, X, engine="reference"):
        assert [program(X)[0].tobytes() for _ in range(3)] == expected[:3]
        with ThreadPoolExecutor(4) as pool:
            assert {y.tobytes() for [y] in pool.map(program, [X] * 197)} == {*expected[3:]}


def test_without_a_seed_each_load_differs():
    first, second = (tw.onnx.load(noise()).program(X)[0] for _ in range(2))
    assert (first != second).any()


def test_each_turn_of_a_loop_draws_anew():
    program = tw.onnx.load(noise(seed=1.0)).program

    def turn(state):
        number, rows = state
        rows[number] = program(rows[0])[0]
        return number + 1, rows

    rows = np.zeros((5, 9), "f4")
    tw.compile(lambda rows: tw.while_loop(lambda state: state[0] < 5, turn, (0, rows))[0], rows)(rows)
    assert len(np.unique(rows)) == rows.size


@pytest.mark.parametrize("engine", ["cpu", "reference", "interpreter"])
def test_a_run_that_outgrows_its_capacity_keeps_its_numbers(engine):
    nodes = [node("ConstantOfShape", "n", "x"), node("RandomUniformLike", "x", seed=7.0)]
    grows, fixed = tw.onnx.load(model(nodes, {"n": ("i8", [1])})).program, tw.onnx.load(noise(seed=7.0)).program
    lengths = 9, 5000, 9
    with using_isa(engine) if engine == "interpreter" else contextlib.nullcontext():
        grows = tw.compile(grows, np.array([0]), engine="reference" if engine == "reference" else None)
        results = [grows(np.array([n]))[0] for n in lengths]
    assert all((y == fixed(np.zeros(n, "f4"))[0]).all() for y, n in zip(results, lengths))
