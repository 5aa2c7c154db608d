"""The elementary functions over their whole range, against NumPy in a wider type, and mpmath where there is none."""

import math

import ml_dtypes
import mpmath
import numpy as np
import pytest
import scipy.special

import tilewright as tw
from tests.support import assert_same

pytestmark = [pytest.mark.usefixtures("isa"), pytest.mark.filterwarnings("ignore::RuntimeWarning")]

NAMES = "exp exp2 expm1 log log2 log10 log1p sqrt sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
IN_F64 = {name: getattr(np, name) for name in NAMES.split()} | {
    "erf": scipy.special.erf,
    "logistic": scipy.special.expit,
    "soft_relu": lambda x: np.logaddexp(0, x),
}
IN_MPMATH = {
    "exp2": lambda x: mpmath.power(2, x),
    "log2": lambda x: mpmath.log(x, 2),
    "logistic": lambda x: 1 / (1 + mpmath.exp(-x)),
    "soft_relu": lambda x: mpmath.log1p(mpmath.exp(x)),
}
EDGES = [0, 0.5, 1, 2, 40, 2.0**20, 2.0**28, math.sqrt(2) - 1, math.sqrt(2) + 1, math.log(2) / 2, math.inf, math.nan]


def with_neighbours(values, dtype):
    x = np.array(values, dtype)
    x = np.concatenate([x, np.nextafter(x, dtype(np.inf)), np.nextafter(x, dtype(0))])
    return np.concatenate([x, -x])


def sample(dtype, count):
    """Any bits, the stretches where the functions bend or overflow, the ends of the type, and quarter turns."""
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    ends = np.array([info.max, info.tiny, info.smallest_subnormal], float)
    edges = [*EDGES, *ends, *np.log(ends), *np.log2(ends), np.log(ends[0]) + np.log(2)]
    turns = np.pi / 2 * np.array([1, 2, 3, 4, 29, 204551, *rng.integers(1, 1 << 21, count // 20)])
    hardest = 6381956970095103 * 2.0**797 if dtype is np.float64 else 16367173 * 2.0**72  # the nearest to one
    bends = [rng.uniform(-reach, reach, count) for reach in (1, 3, 20, -1.05 * np.log(ends[2]))]
    bits = rng.integers(0, 256, 2 * count * info.bits // 8, np.uint8).view(dtype)
    return np.concatenate([with_neighbours([*edges, *turns, hardest], dtype), np.concatenate(bends, dtype=dtype), bits])


def assert_within(ulps, result, nearest, rest, *arguments):
    """The exact value is `nearest + rest` ulps. A NaN, an infinity and the sign of a zero must be as in `nearest`."""
    info = ml_dtypes.finfo(result.dtype)
    result, nearest = result.astype(float), nearest.astype(float)
    ulp = np.maximum(2.0 ** (np.frexp(nearest)[1] - 1.0) * float(info.eps), float(info.smallest_subnormal))
    ulp[nearest == 0] = info.smallest_subnormal
    error = abs((result - nearest) / ulp - rest(ulp))
    error[~np.isfinite(nearest) & ((result == nearest) | np.isnan(result) & np.isnan(nearest))] = 0
    error[(result == 0) & (nearest == 0) & (np.signbit(result) != np.signbit(nearest))] = np.inf
    wrong = ~(error <= ulps)
    assert not wrong.any(), f"{error[wrong]} ulps at {[x[wrong] for x in arguments]}"


def assert_near_f64(ulps, result, exact, *arguments):
    nearest = exact.astype(result.dtype)
    assert_within(ulps, result, nearest, lambda ulp: (exact - nearest.astype(float)) / ulp, *arguments)


def assert_near_mpmath(ulps, result, rough, function, *arguments):
    """`rough` is NumPy's result, which stands where it is not finite or the argument is not."""

    def rest(ulp):
        found = np.zeros(len(rough))
        for n in np.flatnonzero(np.isfinite([rough, *arguments]).all(0) & (rough != 0)):
            found[n] = (function(*(mpmath.mpf(x[n]) for x in arguments)) - rough[n]) / ulp[n]
        return found

    with mpmath.workprec(80):
        assert_within(ulps, result, rough, rest, *arguments)


@pytest.mark.parametrize("name", IN_F64)
def test_f32(name):
    x = sample(np.float32, 20_000)
    assert_near_f64(4, tw.eltwise(x, name), IN_F64[name](x.astype(float)), x)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16], ids=["f16", "bf16"])
def test_every_value_of_16_bits(dtype):
    x = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    results = tw.compile(lambda x: [tw.eltwise(x, name) for name in IN_F64], x)(x)
    for result, function in zip(results, IN_F64.values()):
        assert_near_f64(0.501, result, function(x.astype(float)), x)


@pytest.mark.parametrize("name", IN_F64)
def test_f64(name):
    x = sample(np.float64, 150)
    rough = np.exp(np.minimum(x, 0)) / (1 + np.exp(-abs(x))) if name == "logistic" else IN_F64[name](x)
    function = IN_MPMATH.get(name) or getattr(mpmath, name)
    assert_near_mpmath(4, tw.eltwise(x, name), rough, function, x)


def bases_and_exponents(dtype, count):
    """All pairs of special values, and pairs whose powers spread over the type's range."""
    rng = np.random.default_rng(0)
    special = with_neighbours([0, 0.5, 1, 2, 3, 1e30, np.finfo(dtype).max, math.inf, math.nan], dtype)
    x = np.concatenate([abs(sample(dtype, count)), rng.uniform(0.7, 1.42, 4 * count).astype(dtype)])
    y = (rng.uniform(-1, 1, len(x)) * np.log(np.finfo(dtype).smallest_subnormal) / np.log(x)).astype(dtype)
    a, b = (grid.ravel() for grid in np.meshgrid(special, special))
    return np.concatenate([a, x, -x]), np.concatenate([b, y, np.round(y)])


def test_pow():
    x, y = bases_and_exponents(np.float32, 5000)
    assert_near_f64(1, tw.binary(x, y, "pow"), np.float_power(x, y), x, y)
    x, y = bases_and_exponents(np.float64, 40)
    assert_near_mpmath(2, tw.binary(x, y, "pow"), np.float_power(x, y), mpmath.power, x, y)


@pytest.mark.parametrize("exponent", [-8, -3, -2, -1.5, -0.5, 0.5, 0.3, 2.5, 4, 7.5, 101])
def test_pow_of_a_constant(exponent):
    x = sample(np.float32, 5000)
    assert_near_f64(4, tw.eltwise(x, "pow", 1, exponent), np.float_power(x, exponent), x)
    x = sample(np.float64, 40)
    result = tw.eltwise(x, "pow", 1, exponent)
    assert_near_mpmath(4, result, np.float_power(x, exponent), lambda x: mpmath.power(x, exponent), x)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_exact_points(dtype):
    info = np.finfo(dtype)
    n = np.arange(info.minexp - info.nmant, info.maxexp)
    twos, n = np.ldexp(dtype(1), n), n.astype(dtype)
    assert_same(tw.eltwise(twos, "log2"), n)
    assert_same(tw.eltwise(n, "exp2"), twos)
    assert_same(tw.binary(2, n, "pow"), twos)

    n = np.arange(-int(np.log10(info.max)) + 1, int(np.log10(info.max)) + 1)
    assert_same(tw.eltwise(np.array([float(f"1e{k}") for k in n], dtype), "log10"), n.astype(dtype))

    pairs = [(a, b) for a in range(2, 300) for b in range(54) if a**b < 2 << info.nmant]
    a, b, powers = np.array([(a, b, a**b) for a, b in pairs], dtype).T
    assert_same(tw.binary(a, b, "pow"), powers)
    assert_same(tw.binary((a * a)[b == 1], np.array(0.5, dtype), "pow"), a[b == 1])

    for name, point, value in [
        *((name, 0, 1) for name in ("exp", "cos", "cosh")),
        *((name, 1, 0) for name in ("log", "acos", "acosh")),
        *((name, 1, math.pi / part) for name, part in (("asin", 2), ("atan", 4))),
        ("acos", -1, math.pi),
        ("logistic", 0, 0.5),
    ]:
        assert_same(tw.eltwise(np.array([point], dtype), name), np.array([value], dtype))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name, function", [("fmod", np.fmod), ("mod", np.mod), ("floor_div", np.floor_divide)])
def test_remainders_and_whole_quotients_are_numpys_at_any_size(name, function, dtype):
    info = np.finfo(dtype)
    special = with_neighbours([0, 0.1, 0.2, 1, 2, 3, 1e17, 1e20, info.tiny, info.max, math.inf, math.nan], dtype)
    a, b = (grid.ravel() for grid in np.meshgrid(special, special))
    x = sample(dtype, 2000)
    a, b = np.concatenate([a, x]), np.concatenate([b, np.random.default_rng(1).permutation(x)])
    assert_within(0, tw.binary(a, b, name), function(a, b), lambda ulp: 0, a, b)


def test_a_large_argument_in_a_sum_in_an_epilogue_and_alone():
    x = np.float32([[1e20, 1, -3e38, 2, 5]])
    exact = np.sin(x.astype(float))
    np.testing.assert_allclose(tw.matmul(x, np.eye(5, dtype=np.float32), post=["sin"]), exact, 1e-6)
    np.testing.assert_allclose(tw.compile(lambda x: tw.reduce(tw.eltwise(x, "sin"), "sum"), x)(x), exact.sum(), 1e-6)
    np.testing.assert_allclose(tw.eltwise(x[0, 0], "sin"), exact[0, 0], 1e-6)
