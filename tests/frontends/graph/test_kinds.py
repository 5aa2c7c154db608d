"""What each op kind of the Graph API means. oneDNN itself is the oracle, and torch where oneDNN does not run the op."""

import itertools
import sys

import numpy as np
import pytest

import tilewright as tw
from tests.frontends.graph.cases import ADJOINT, CASES, assert_close
from tests.support import ROOT, assert_exact, assert_same, integers, reference, run_python, unavailable
from tilewright.graph.kinds import KINDS

AGAINST_ONEDNN = """
from benchmarks.harness import peers
peers.set_up()
from tests.frontends.graph import onednn_graph
from tests.frontends.graph.cases import CASES, assert_close

chosen = {name: case for name, case in CASES.items() if not case.torch}
for name, case in chosen.items():
    assert_close(case.run("reference"), onednn_graph.run(case.op, case.arrays), name)
print(len(chosen))
"""


def test_every_kind_has_a_case():
    assert {case.op.kind for case in CASES.values()} == KINDS.keys() - {"End", "Wildcard"}


@pytest.mark.parametrize("name", CASES)
def test_kernels_give_the_reference_engines_results(name):
    assert_close(CASES[name].run(), CASES[name].run("reference"), name)


@pytest.mark.further
def test_results_and_inferred_shapes_are_onednns():
    if sys.platform != "linux":
        unavailable("oneDNN is installed on Linux only")
    assert int(run_python(f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{AGAINST_ONEDNN}").split()[-1]) > 140


@pytest.mark.further
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if callable(case.torch)])
def test_results_are_torchs(name, torch):
    case = CASES[name]
    found = case.torch(torch, *map(torch.tensor, case.arrays))
    assert_close(case.run(), [x.detach().numpy() for x in (found if isinstance(found, tuple) else [found])], name)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.torch is ADJOINT])
def test_a_convolutions_gradient_is_its_adjoint(name):
    case, (kind, _, part) = CASES[name], CASES[name].op.kind.partition("Backward")
    diff = case.arrays[part == "Weights"]
    settings = {key: value for key, value in case.op.attributes.items() if not key.endswith("_shape")}
    forward = next(c for c in CASES.values() if c.op.kind == kind and c.op.attributes == settings)
    src, weights, bias = forward.arrays
    [dst], [gradient] = forward._replace(arrays=[src, weights, 0 * bias]).run("reference"), case.run()
    products = dst * diff.astype(float), gradient * (src if part == "Data" else weights).astype(float)
    assert abs(products[0].sum() - products[1].sum()) < 1e-6 * abs(products[0]).sum()


@pytest.mark.parametrize("axis", range(-3, 3))
def test_iota(axis, isa):
    assert_same(tw.iota((2, 3, 37), axis), np.indices((2, 3, 37), np.int32)[axis])


def test_iota_takes_run_time_sizes_and_keywords():
    program = tw.compile(lambda x: tw.iota(x.shape, 0) >= tw.iota(x.shape, 1), tw.Desc(("m", "n"), "f32"))
    assert_same(program(integers(5, 19)), np.tri(5, 19, dtype=bool))
    assert_same(tw.iota(4, dtype="f32", post=[tw.post.binary(0.5, "mul")]), np.float32([0, 0.5, 1, 1.5]))
    assert tw.iota((0, 3)).shape == (0, 3)
    for shape, axis in ((), 0), ((-1,), 0), ((2.5,), 0), ((3,), 1):
        with pytest.raises(tw.InvalidArgument, match=r"^iota: (shape|axis)"):
            tw.iota(shape, axis)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_softmax_statistics(axis):
    x = integers(3, 70, 37) + 1000
    dst, stats = tw.softmax(x, axis, return_stats=True)
    np.testing.assert_allclose(stats, np.logaddexp.reduce(x.astype(float), axis, keepdims=True), rtol=2e-7)
    assert_same(dst, tw.softmax(x, axis))


@pytest.mark.parametrize("inf_as_zero, expected", [(True, 0), (False, -np.inf)])
def test_statistics_of_a_masked_row(inf_as_zero, expected):
    def stats(x):
        return tw.softmax(x, inf_as_zero=inf_as_zero, return_stats=True)[1]

    x = np.float32([[-np.inf, -np.inf], [3, -np.inf]])
    for found in stats(x), reference(stats, x):
        assert_same(found, np.float32([[expected], [3]]))


def test_the_gradient_of_the_statistics_is_the_softmax():
    x, diff = integers(4, 9), integers(4, 1)
    [gradient] = tw.vjp(lambda x: tw.softmax(x, return_stats=True)[1], x)[1](diff)
    np.testing.assert_allclose(gradient, diff * np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-6)


@pytest.mark.parametrize("algorithm", ["nearest", "linear"])
def test_aligned_corners_at_every_size(algorithm):
    for extent, size in itertools.product((1, 2, 3, 8), (1, 2, 5, 8)):
        places = np.linspace(0, extent - 1, size)
        places = np.floor(places + 0.5) if algorithm == "nearest" else places
        blend = np.maximum(1 - abs(places[:, None] - np.arange(extent)), 0)
        x, diff = integers(1, 2, extent), integers(1, 2, size, seed=1)
        np.testing.assert_allclose(tw.resample(x, size, algorithm, align_corners=True), x @ blend.T, atol=2e-6)
        [gradient] = tw.backward.resample(diff, x, size, algorithm, align_corners=True)
        np.testing.assert_allclose(gradient, diff @ blend, atol=2e-6)


def test_same_lower_puts_the_odd_element_before():
    x, w = integers(1, 2, 6, 7), integers(3, 2, 2, 4)
    assert_same(tw.conv(x, w, padding="same_lower"), tw.conv(x, w, padding=[(1, 0), (2, 1)]))
    assert_exact(lambda x: tw.pool(x, "max", 2, stride=1, padding="same_lower"), x)
