"""The stored form of a Program."""

import pickle
import pickletools
import subprocess
import sys

import numpy as np
import pytest

import tilewright as tw
from tests.support import DATA, assert_same, channels_last, f32, integers, network, reference, using_isa
from tests.support.problems import GENERATORS, generate
from tilewright.compiler import saved
from tilewright.core.tree import leaves
from tilewright.graph import load

# Every release must open this file, so it is never written again. It holds `compile_stored()`.
VERSION_1 = DATA / "program-v1.pickle"
# Nor is this one, which holds `compile_arithmetic()` as a release that wrote format 1 traced it.
ARITHMETIC_1 = VERSION_1.with_name("arithmetic-v1.pickle")
# Nor this one, from commit 2deda62: for each name a pickled program, the shape of its input, and its results then.
EVERY_TAG_1 = pickle.loads((DATA / "every-tag-v1.pickle").read_bytes())
# Nor this one, which holds `compile_control()` in format 2.
CONTROL_2 = DATA / "control-v2.pickle"
# Each tag with its fields. The list may gain entries, and never loses one.
PINNED = dict(line.split(":") for line in (DATA / "stored-fields.txt").read_text().splitlines())


def counting(*shape):
    return (np.arange(np.prod(shape), dtype=np.float32) % 7 - 3).reshape(shape)


def stored(image, state, position, rate):
    """Every kind of entry that format 1 has."""
    y = tw.conv(image, counting(4, 3, 3, 3), counting(4), padding="same", stride=2, post=["relu"])
    y = tw.pool(tw.prelu(y - 9, counting(4, 1, 1)), "max", y.shape[2:]).reshape(-1, 4)
    steps = [tw.post.binary(rate, "mul"), tw.post.prelu(2.0), tw.post.select(counting(5) > -3, 1.0), tw.post.sum(2)]
    tw.inner_product(y[:1], counting(5, 4), post=steps, out=state["cache"][position : position + 1])
    z = tw.gather(y, np.int32([3, 0]), 1) @ tw.Quantized(np.int8(counting(2, 4)), 0.5, 1)
    peaks = tw.eltwise(tw.softmax(z * 1000), "clip", 0, 2.0**-10)
    return [tw.select(z > 0, z, image.shape[0]).T, tw.reorder(peaks, f32(*z.shape, layout="aB8b"))]


def compile_stored():
    return tw.compile(stored, f32("n", 3, "h", "w", layout="any"), {"cache": f32(3, 5)}, 0, 1.0)


def arithmetic(x, small):
    def attend(value):
        return tw.attention(x * 0, x, value)

    [diff_value] = tw.vjp(attend, x)[1](x)
    return small + small, x.astype(np.int32), x[1:] - x[:-1], diff_value


def compile_arithmetic():
    return tw.compile(arithmetic, f32("n", 1), tw.Desc((1,), "u8"))


def control(x, table):
    """Blocks inside blocks, a measured size, an indexed write and Serial kernels."""

    def turn(state):
        i, y = state
        table[i] = y[i]
        return i + 1, tw.cond(y[i] > 0, lambda: np.sort(y), lambda: np.cumsum(y))

    _, y = tw.while_loop(lambda state: state[0] < 3, turn, (0, x))
    return y[y > -9], tw.top_k(y, 2)[1]


def compile_control():
    return tw.compile(control, f32("n"), f32(3))


def copied(program):
    return pickle.loads(pickle.dumps(program))


@pytest.mark.parametrize("opened", [lambda: pickle.loads(VERSION_1.read_bytes()), lambda: copied(compile_stored())])
def test_format_1_and_todays_open(opened):
    image, cache, expected_cache = counting(2, 3, 7, 6), counting(3, 5), counting(3, 5)
    expected = reference(stored, image, {"cache": expected_cache}, 2, 0.25)
    for result, values in zip(opened()(image, {"cache": cache}, 2, 0.25), expected, strict=True):
        assert_same(result, values)
    assert_same(cache, expected_cache)


@pytest.mark.parametrize(
    ("opened", "doubled", "whole"),
    [(lambda: pickle.loads(ARITHMETIC_1.read_bytes()), 255, 3), (lambda: copied(compile_arithmetic()), 144, 2)],
)
def test_each_format_keeps_the_arithmetic_that_it_was_traced_with(opened, doubled, whole):
    results = opened()(np.float32([[2.75], [1.25]]), np.uint8([200]))
    assert [result.ravel().tolist() for result in results] == [[doubled], [whole, 1], [-1.5], [2, 2]]


@pytest.mark.parametrize("opened", [lambda: pickle.loads(CONTROL_2.read_bytes()), lambda: copied(compile_control())])
def test_format_2_opens(opened):
    x, table, expected_table = counting(9)[::-1].copy(), counting(3), counting(3)
    for result, values in zip(opened()(x, table), control(x, expected_table), strict=True):
        assert_same(result, values)
    assert_same(table, expected_table)


@pytest.mark.parametrize("tag", sorted({*PINNED, *saved._tags()}))
def test_stored_tags_and_field_names_never_change(tag):
    assert tag in saved._tags(), "pickles hold this tag"
    pinned, found = set(PINNED.get(tag, "").split()), saved._fields(saved._tags()[tag]).keys()
    assert not pinned - found, "pickles hold these names: keep them, or list the new ones in saved._STORED_AS"
    assert not found - pinned, "add these to tests/data/stored-fields.txt"


@pytest.mark.parametrize("name", EVERY_TAG_1)
@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.further)])
def test_old_pickles_of_every_operation_give_their_results(name, compiles):
    """Most name the reference engine, and get kernels only as part of another program."""
    data, shape, expected = EVERY_TAG_1[name]
    program, x = pickle.loads(data), counting(*shape)
    results = (tw.compile(program, x) if compiles else program)(x)
    for result, values in zip(leaves(results).values(), map(np.float32, expected), strict=True):
        np.testing.assert_allclose(result, values, rtol=0, atol=1e-5 * abs(values).max(), strict=True)


def test_a_graph_that_commit_2deda62_saved_gives_its_results():
    program = load(DATA / "graph-layers.json").compile()
    assert program(counting(2, 2, 3, 3), counting(1, 2, 4, 4)).tolist() == [[[[12.5, 15.5]], [[17, 9.5]]]]


def test_a_reader_of_format_1_refuses_what_it_would_misread(monkeypatch):
    data = pickle.dumps(tw.compile(lambda x: x + x, tw.Desc((1,), "u8")))
    monkeypatch.setattr(saved, "VERSION", 1)
    with pytest.raises(tw.Unsupported, match="reads up to 1"):
        pickle.loads(data)


def test_a_new_process_opens_what_only_composites_record():
    program = tw.compile(lambda x: np.searchsorted(x, np.diagonal(x[:, None] * x)), f32(3))
    script = "import pickle, sys, numpy; print(pickle.load(sys.stdin.buffer)(numpy.float32([1, 2, 5])))"
    done = subprocess.run([sys.executable, "-c", script], input=pickle.dumps(program), capture_output=True, check=True)
    assert done.stdout == b"[0 2 3]\n"


def test_a_desc_that_2deda62_pickled_opens():
    assert pickle.loads((DATA / "desc-v1.pickle").read_bytes()) == tw.compile(lambda x: x[::2], f32("n", 3)).outputs[0]


def test_a_pickle_names_one_function_and_no_class():
    names = [name for code, name, _ in pickletools.genops(pickle.dumps(compile_stored(), 3)) if code.name == "GLOBAL"]
    assert names == ["tilewright.compiler.program restore"]


@pytest.mark.cpu
def test_a_pickle_compiles_for_the_processor_that_it_reaches(isa):
    with using_isa("avx2"):
        data = pickle.dumps(tw.compile(network, f32("n", 3, 9, 9, layout="nhwc")))
    program, x = pickle.loads(data), channels_last(integers(2, 3, 9, 9))
    assert all(kernel.isa.startswith(isa) for kernel in program.kernels)
    assert_same(program(x), reference(network, x))


@pytest.mark.parametrize("kind", GENERATORS)
def test_each_operation_survives_with_its_constants(kind):
    problem, _ = generate(kind, 1)
    src, *constants = problem.arrays
    out = [] if problem.held is None else [problem.held.copy()]
    program = tw.compile(lambda src, *out: problem([src, *constants], *out), src, *out)
    problem.check(copied(copied(program))(src, *out), problem.expected())


def test_the_engine_is_kept():
    assert "reference" in copied(tw.compile(tw.relu, f32(3), engine="reference")).explain()


def test_what_a_later_release_wrote_is_refused():
    restore, (version, *rest) = tw.compile(tw.relu, f32(3)).__reduce__()
    with pytest.raises(tw.Unsupported, match=f"format {saved.VERSION + 1}"):
        restore(version + 1, *rest)
    data = pickle.dumps(tw.compile(tw.relu, f32(3)))
    with pytest.raises(tw.Unsupported, match="uses 'someday'"):
        pickle.loads(data.replace(b"eltwise", b"someday"))
    with pytest.raises(tw.Unsupported, match="uses 'gamma' of 'eltwise'"):
        pickle.loads(data.replace(b"alpha", b"gamma"))
