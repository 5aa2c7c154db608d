"""The operations that oneDNN lacks and that the front ends need, against NumPy and SciPy."""

import numpy as np
import pytest
import scipy.special

import tilewright as tw
from tests.support import channels_last, integers, reference

SPECIAL = [0.0, -0.0, 0.5, -0.5, 1, -1, 2, -2, 3, -2.5, 1e-20, np.inf, -np.inf, np.nan]
NUMPY = "exp2 expm1 log2 log10 log1p sin cos tan asin acos atan sinh cosh asinh acosh atanh floor ceil trunc sign isnan"
UNARY = {name: getattr(np, name) for name in NUMPY.split()} | {"erf": scipy.special.erf}
DIVISIONS = {"floor_div": np.floor_divide, "mod": np.mod, "fmod": np.fmod}
BITS = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "shl": np.left_shift, "shr": np.right_shift}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def on_both_engines(function, *arrays):
    return [tw.compile(function, *arrays, engine=engine)(*arrays) for engine in ("cpu", "reference")]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("algorithm", UNARY)
def test_functions_of_one_value(algorithm, dtype, rng):
    x = np.concatenate([SPECIAL, rng.standard_normal(300) * 10 ** rng.uniform(-4, 6, 300)]).astype(dtype)
    with np.errstate(all="ignore"):
        exact = UNARY[algorithm](x.astype(np.float64)).astype(dtype)
    for result in on_both_engines(lambda x: tw.eltwise(x, algorithm), x):
        np.testing.assert_allclose(result, exact, rtol=8 * np.finfo(dtype).eps)


@pytest.mark.parametrize("algorithm", ["pow", "trunc_div", *DIVISIONS])
def test_functions_of_two_floats(algorithm, rng):
    b = np.concatenate([SPECIAL[:10], SPECIAL[11:], rng.standard_normal(20) * 5]).astype(np.float32)
    a = b[:, None] * np.float32(1)
    oracles = {"pow": np.float_power, "trunc_div": lambda a, b: np.trunc(a / b), **DIVISIONS}
    with np.errstate(all="ignore"):
        exact = oracles[algorithm](a.astype(np.float64), b).astype(np.float32)
    for result in on_both_engines(lambda a, b: tw.binary(a, b, algorithm), a, b):
        np.testing.assert_allclose(result, exact, rtol=2e-7)


@pytest.mark.parametrize("algorithm", [*DIVISIONS, *BITS])
def test_integers_stay_exact(algorithm, rng):
    a = np.concatenate([np.arange(-7, 8), rng.integers(-(2**62), 2**62, 20)])[:, None]
    b = np.array([-(2**40), -3, -1, 0, 1, 2, 5, 63, 64, 2**55 + 1])
    with np.errstate(all="ignore"):
        exact = (DIVISIONS | BITS)[algorithm](a, b)
    for result in on_both_engines(lambda a, b: tw.binary(a, b, algorithm), a, b):
        np.testing.assert_array_equal(result, exact)


def test_a_product_with_whole_scales_stays_exact(rng):
    a, b = rng.integers(250, 256, (2, 3, 4000), np.uint8)
    result = tw.matmul(tw.Quantized(a, 1, np.uint8(1)), tw.Quantized(b.T, 2), dtype="s32")
    np.testing.assert_array_equal(result, (a.astype(int) - 1) @ b.T * 2)


def test_log_softmax_keeps_what_is_small_beside_the_maximum():
    x = np.float32([[0, -20, -21], [3, 3, -np.inf]])
    np.testing.assert_allclose(tw.log_softmax(x), scipy.special.log_softmax(x.astype(float), 1), rtol=1e-6)


def test_powers_and_quotients_of_integers():
    a, b = np.array([3, -3, 2, -1, -1, 5, 0, 7]), np.array([39, 3, -1, -3, 1000, 0, 0, -2])
    for powers, quotients in on_both_engines(lambda a, b: [tw.binary(a, b, n) for n in ("pow", "trunc_div")], a, b):
        assert powers.tolist() == [3**39, -27, 0, -1, 1, 1, 1, 0]
        assert quotients.tolist() == [0, -1, -2, 0, 0, 0, 0, -3]
    a, b = np.array([3, -7, 2]), np.array([64, 2**62 + 1, 100])
    for powers in on_both_engines(lambda a, b: tw.binary(a, b, "pow"), a, b):
        assert powers.astype(np.uint64).tolist() == [pow(x, n, 2**64) for x, n in zip(a.tolist(), b.tolist())]


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pad(mode, rng):
    x, padding = rng.standard_normal((3, 1, 19), np.float32), [(7, 5), (1, 2), (2, 0)]
    fill = {"constant_values": 1.5} if mode == "constant" else {}
    for result in on_both_engines(lambda x: tw.pad(x * 2, padding, mode, 1.5) + 1, x):
        np.testing.assert_array_equal(result, np.pad(x * 2, padding, mode, **fill) + 1)
    cut = tw.compile(lambda x: tw.pad(x, [(0, 0), (0, 0), (-2, 1)], mode, 1.5), tw.Desc((3, 1, "n"), "f32"))
    np.testing.assert_array_equal(cut(x), np.pad(x, [(0, 0), (0, 0), (0, 1)], mode, **fill)[..., 2:])


@pytest.mark.parametrize(("value", "kernels"), [(0, 1), (1, 2)])
def test_a_convolution_absorbs_padding_with_zeros(value, kernels):
    def function(x):
        return tw.conv(
            tw.pad(x, [(0, 0), (0, 0), (0, 1), (4, 2)], value=value), integers(4, 3, 3, 3), stride=2, padding=1
        )

    x = channels_last(integers(2, 3, 6, 5))
    program = tw.compile(function, x)
    np.testing.assert_array_equal(program(x), reference(function, x))
    assert len(program.kernels) == kernels


@pytest.mark.parametrize("shape", [(1,), (40,), (3, 40), (40, 1, 21), (2, 0)])
def test_cumsum(shape, rng):
    x = rng.integers(-100, 100, shape)
    for axis in range(x.ndim):
        both = on_both_engines(lambda x, n=axis: (tw.cumsum(x + 1, n), tw.cumsum(x / 2, n, reverse=True) * 2), x)
        for forwards, backwards in both:
            np.testing.assert_array_equal(forwards, np.cumsum(x + 1, axis))
            np.testing.assert_array_equal(backwards, np.flip(np.cumsum(np.flip(x, axis), axis), axis))


@pytest.mark.parametrize("shape", [(70,), (3, 37), (37, 20)])
def test_no_fusion_reorders_the_steps_of_a_cumsum(shape):
    def function(x, axis):
        sums = tw.cumsum(tw.cumsum(x, axis), axis, reverse=True)
        return sums, sums - tw.reduce(sums, "max", axis, keepdims=True), tw.reduce(tw.cumsum(x, axis), "sum", axis)

    x = integers(*shape).astype(np.int64)
    for axis in range(x.ndim):
        got = tw.compile(lambda x, n=axis: function(x, n), x)(x)
        sums = np.flip(np.flip(x.cumsum(axis), axis).cumsum(axis), axis)
        for found, expected in zip(got, (sums, sums - sums.max(axis, keepdims=True), x.cumsum(axis).sum(axis))):
            np.testing.assert_array_equal(found, expected)


def test_each_step_of_a_cumsum_sees_the_one_before(isa):
    x = np.arange(3 * 300, dtype=np.float32).reshape(3, 300)
    np.testing.assert_array_equal(tw.cumsum(x, 1), np.cumsum(x, 1))


@pytest.mark.parametrize(("shape", "axis"), [((5, 20), 0), ((5, 20), 1), ((1, 20), 0), ((7,), 0)])
def test_gather_and_scatter_by_elements(shape, axis, rng):
    x, counts = rng.integers(-9, 9, shape).astype(np.float32), (*shape[:axis], 33, *shape[axis + 1 :])
    indices, updates = rng.integers(-shape[axis], shape[axis], counts), rng.integers(-9, 9, counts).astype(np.float32)
    last, total = x.copy(), x.copy()
    for at in np.ndindex(counts):
        place = (*at[:axis], indices[at], *at[axis + 1 :])
        last[place], total[place] = updates[at], total[place] + updates[at]

    def function(x, indices, updates):
        scattered = [tw.scatter_elements(x, indices, updates, axis, name) for name in ("set", "add")]
        return tw.gather_elements(x, indices, axis), *scattered

    for results in on_both_engines(function, x, indices, updates):
        for result, exact in zip(results, (np.take_along_axis(x, indices, axis), last, total), strict=True):
            np.testing.assert_array_equal(result, exact)


INDICES = np.array([[0, 2, 2, 1], [3, 0, 1, 1]])
DIFFERENTIABLE = {
    **{name: lambda x, n=name: tw.eltwise(x / 3 + (n == "acosh"), n) for name in UNARY},
    **{name: lambda x, n=name: tw.binary(x * 3, x[::-1], n) for name in ("pow", "mod", "fmod")},
    **{name: lambda x, n=name: tw.pad(x, [(1, 2), (5, -1)], n) for name in ("constant", "reflect")},
    "broadcast_to": lambda x: tw.broadcast_to(x[:, None], (3, 2, 2, 4)),
    "cumsum": tw.cumsum,
    "gather": lambda x: tw.gather_elements(x, INDICES, 1),
    "set": lambda x: tw.scatter_elements(x, INDICES[:, :2], x[:, 2:] * 2, 1),
    "add": lambda x: tw.scatter_elements(x, INDICES, x * x, 1, "add"),
}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients_match_differences(name, rng):
    function, x, step = DIFFERENTIABLE[name], rng.uniform(0.5, 2, (2, 4)), rng.standard_normal((2, 4)) * 1e-7
    forward = tw.compile(function, x, engine="reference")
    diff = rng.standard_normal(forward(x).shape)
    change = ((forward(x + step) - forward(x - step)) * diff).sum() / 2
    for [gradient] in on_both_engines(lambda x: tw.vjp(function, x)[1](diff), x):
        assert (gradient * step).sum() == pytest.approx(change, rel=1e-5, abs=1e-13)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: tw.binary(x, 1, "and"), "binary: a: expected integers"),
        (lambda x: tw.broadcast_to(x, (3, 3)), "broadcast_to: src: expected a shape that broadcasts"),
        (lambda x: tw.pad(x, [(1, 1)]), "pad: padding: expected a pair"),
        (lambda x: tw.pad(x, [(0, 0), (-3, -2)]), "pad: padding: expected to cut at most"),
        (lambda x: tw.gather_elements(x, INDICES, 0), "gather_elements: indices: expected each from"),
        (lambda x: tw.scatter_elements(x, INDICES + 1, x, 1), "scatter_elements: indices: expected each from"),
        (lambda x: tw.gather_elements(x[:1], INDICES, 1), "gather_elements: indices: expected a shape within"),
    ],
)
def test_errors(call, message):
    with pytest.raises(tw.InvalidArgument, match=message):
        call(np.ones((2, 4), np.float32))
