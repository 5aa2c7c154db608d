"""NumPy's ufuncs and operators on traced values, against NumPy itself."""

import math
import operator
import pickle

import numpy as np
import pytest

import tilewright as tw
from tests.support import assert_same, f32, refused

UFUNCS = {u for u in vars(np).values() if isinstance(u, np.ufunc) and not u.signature} - {np.isnat}
WITH_FORMULAS = "arctan2 cbrt copysign frexp gcd hypot lcm ldexp nextafter power signbit spacing bitwise_count"
WHOLE = [0, 1, 2, 3, 12, 18, 32, 64, 127, -1, -7, -128, 2**31 - 1, -(2**31), 2**53 + 1, -(2**63)]
REAL = [0.0, -0.0, 1, -1, 0.1, 2.5, -2.7, 27, 65504, 1e30, -1e-30, 1e-45, 1e300, 5e-324, math.inf, -math.inf, math.nan]
ZERO_OF_EITHER_SIGN = np.maximum, np.minimum, np.fmax, np.fmin, np.nextafter

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def special(dtype):
    return np.array(REAL if np.dtype(dtype).kind == "f" else WHOLE).astype(dtype)


def assert_close(got, expected, case, ulps=4):
    expected = np.asarray(expected)
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape), case
    is_right = (got == expected) | (got != got) & (expected != expected)
    if expected.dtype.kind == "f":
        is_right |= abs(got - expected) <= ulps * abs(np.spacing(expected))
        is_right &= (np.signbit(got) == np.signbit(expected)) | np.isnan(got) | (case in ZERO_OF_EITHER_SIGN)
    assert is_right.all(), (case, got[~is_right], expected[~is_right])


def apply(ufunc, a, b):
    exponent = np.maximum(b, 0) if ufunc is np.power and getattr(b, "dtype", np.dtype(float)).kind == "i" else b
    results = ufunc(a) if ufunc.nin == 1 else ufunc(a[:, None], exponent)
    return results if ufunc.nout > 1 else (results,)


def assert_follow_numpy(ufuncs, a, b, engine):
    """Each gives what NumPy gives, or is refused as NumPy refuses it."""
    expected = {}

    def function(x, y=b):
        for ufunc in sorted(ufuncs, key=repr):
            try:
                expected[ufunc] = apply(ufunc, a, b)
            except TypeError:
                with pytest.raises(tw.InvalidArgument):
                    apply(ufunc, x, y)
        return [apply(ufunc, x, y) for ufunc in expected]

    inputs = [a] if np.isscalar(b) else [a, b]
    for ufunc, results in zip(expected, tw.compile(function, *inputs, engine=engine)(*inputs), strict=True):
        for got, wanted in zip(results, expected[ufunc], strict=True):
            is_exact = ufunc in (np.nextafter, np.spacing, np.frexp, np.ldexp)
            assert_close(got, wanted, ufunc, 0 if is_exact else 4)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int8", "int32", "int64", "float16", "float32", "float64"])
def test_every_real_ufunc_has_numpys_types_and_values(dtype):
    assert_follow_numpy(UFUNCS, special(dtype), special(dtype), "reference")


@pytest.mark.parametrize(
    "dtype, other", [("float16", 0.1), ("int32", 2), ("uint8", 0.5), ("float32", special("int32"))]
)
def test_operands_of_two_types(dtype, other):
    assert_follow_numpy({u for u in UFUNCS if u.nin == 2}, special(dtype), other, "reference")


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
def test_kernels_at_special_values(dtype):
    names = WITH_FORMULAS.split() if dtype != "int64" else ["gcd", "lcm", "power", "bitwise_count"]
    assert_follow_numpy([getattr(np, name) for name in names], special(dtype), special(dtype), None)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_accuracy_over_the_whole_range(dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    exponents = rng.integers(info.minexp - info.nmant, info.maxexp - 4, 20_000)
    a, b = (np.ldexp(rng.uniform(-2, 2, 20_000), exponents + rng.integers(-3, 3, 20_000)).astype(dtype) for _ in "ab")
    n = rng.integers(-2 * info.maxexp, 2 * info.maxexp, 20_000)

    def function(a, b, n):
        return np.cbrt(a), np.hypot(a, b), np.arctan2(a, b), np.arctan2(a, b[::-1]), abs(a) ** -1.5, np.ldexp(a, n)

    exact = function(a.astype(np.longdouble), b.astype(np.longdouble), n)
    for place, got in enumerate(tw.compile(function, a, b, n)(a, b, n)):
        assert_close(got, exact[place].astype(dtype), place, 0 if place == 5 else 3)
    whole = np.arange(-200, 200).astype(dtype)
    assert_same(tw.eltwise(whole * whole * whole, "cbrt"), whole)


def assert_as_numpy(function, *arrays, engine="reference", examples=()):
    program = pickle.loads(pickle.dumps(tw.compile(function, *examples or arrays, engine=engine)))
    for place, pair in enumerate(zip(program(*arrays), function(*arrays), strict=True)):
        assert_close(*pair, place)


def test_operators():
    def function(x, i):
        y = i.copy()
        for change in operator.ifloordiv, operator.ilshift, operator.ixor, operator.imod, operator.ipow:
            y = change(y, 5)
        of_integers = i // 2, 7 % i, i & 6, 1 | i, ~i, ~i.astype("uint8"), i << 2, 64 >> i, 2 ** abs(i), *divmod(i, -3)
        return y, *of_integers, x // 0.7, x % -2, 2**x, x**x, x * [1, 2, 3], np.ones(3) - x, np.float32(2) * x

    assert_as_numpy(function, np.float32([0.5, -1.5, 3]), np.int32([5, -7, 2]))


def test_out_where_dtype_and_outer():
    def function(x, i):
        y, (z, whole) = x * 2, (np.empty_like(x), np.empty_like(i))
        assert np.add(x, 1, out=y, where=x > 0) is y
        np.frexp(x, out=(z, whole))
        total = np.sum(x[None], 0, None, np.empty_like(x))
        cut = np.multiply(x, 2, out=i.copy(), casting="unsafe")
        return y, z, whole, total, cut, np.add(i, 1, dtype="f4"), np.exp(x, dtype=float), np.subtract.outer(x, i)

    assert_as_numpy(function, np.float32([0.75, -1.5, 3]), np.int32([5, -7, 2]))


def test_a_scalar_is_a_copy_and_is_replaced_by_an_operator_in_place():
    def function(x):
        y, first = x.copy(), x[0]
        y[0], y[1] = y[1], y[0]
        total = kept = y.sum()
        total += 1
        first *= 2
        return x, y, total, kept, first

    assert_as_numpy(function, np.float32([1, 2, 3]), engine=None)


def test_a_run_time_size_is_a_python_integer():
    def function(x):
        n = x.shape[0]
        scaled = x / n, x * (1 / np.sqrt(n)), x * n**-0.5, x + 0.5 * n, x + n**2, x + 2**n, x * (np.float32(2) / n)
        chosen = np.where(n > 2, x, 0), x * (n == 3), x * math.ceil(n / 2), x * (np.int64(3) != n), np.arange(4) < n
        return *scaled, *chosen, np.ones(2) * n, x[: np.minimum(n, 2)], x.reshape(np.int64(1) * n, 1)

    for n in 1, 3:
        assert_as_numpy(function, np.arange(n, dtype=np.float32), examples=[f32("n")])


def test_functions_that_are_not_ufuncs():
    def function(x, i):
        chosen = np.where(x > 0, x, 0.5), np.where(i, 1, 0), np.select([x > 1, x < 0], [x, 2], 5), np.nan_to_num(x)
        clipped = x.clip(0, 1), np.clip(x, 2, 1), i.clip(max=300), np.clip(i, 0.5, None), np.clip(1, x, 2)
        rounded = x.round(), np.round(x, 2), np.round(i, -1), np.fix(x)
        close = np.isclose(x, 1), np.isclose(x, x, equal_nan=True), np.isclose(i, 25.0001), np.array_equal(x, x, True)
        return (
            *chosen,
            *clipped,
            *rounded,
            *close,
            np.isposinf(x),
            x.real,
            x.imag,
            np.polyval([1, 2, 3], i),
            np.sinc(i / x),
        )

    x = np.float32([1.000001, -2.675, 0.5, np.inf, -np.inf, np.nan])
    assert_as_numpy(function, x, np.int8([0, 1, 0, 25, 15, -128]))


DIFFERENTIABLE = """
    arctan2 hypot copysign logaddexp logaddexp2 fmax fmin power float_power remainder fmod cbrt reciprocal deg2rad fabs
"""


@pytest.mark.parametrize("engine", ["cpu", "reference"])
def test_gradients_match_finite_differences(engine):
    def function(a, b):
        ufuncs = [getattr(np, name) for name in DIFFERENTIABLE.split()]
        terms = [u(*(abs(a) if "power" in u.__name__ else a, b)[: u.nin]) for u in ufuncs]
        terms += np.ldexp(a, 3), np.frexp(a)[0], np.modf(b)[0], np.sinc(a), np.clip(a, b, 1), np.nan_to_num(b)
        return sum(term * math.sqrt(place + 1) for place, term in enumerate(terms))

    a, b = np.random.default_rng(0).uniform(-2, 2, (2, 16))
    da, db = tw.compile(lambda a, b: tw.vjp(function, a, b)[1](np.ones(16)), a, b, engine=engine)(a, b)
    np.testing.assert_allclose(da, (function(a + 1e-7, b) - function(a - 1e-7, b)) / 2e-7, 1e-5, 1e-5)
    np.testing.assert_allclose(db, (function(a, b + 1e-7) - function(a, b - 1e-7)) / 2e-7, 1e-5, 1e-5)


def test_gradients_are_finite_where_the_formula_divides_by_zero():
    def function(x):
        return np.hypot(x, x) + np.sinc(x) + np.logaddexp(x, -np.inf) + np.linalg.norm(x)

    assert_same(tw.vjp(function, np.zeros(2, np.float32))[1](np.ones(2, np.float32))[0], np.float32([1, 1]))


@pytest.mark.parametrize(
    "function, message",
    [
        (np.linalg.svd, "numpy.linalg.svd does not take"),
        (np.isnat, "numpy.isnat does not take"),
        (np.subtract.reduce, "numpy.subtract.reduce does not take"),
        (lambda x: np.exp(x, order="F"), "numpy.exp: order is not supported"),
        (lambda x: np.nanmax(x, initial=0), "numpy.nanmax: initial is not supported"),
        (lambda x: operator.iadd(np.zeros(2), x), "numpy.add: out: a NumPy array cannot hold traced values"),
        (lambda x: x.tolist(), "do not have numpy.ndarray.tolist"),
    ],
)
def test_what_is_not_covered_is_named(function, message):
    with pytest.raises(tw.Unsupported, match=message):
        tw.compile(function, f32(2))


def test_a_missing_attribute_is_a_no_to_hasattr():
    tw.compile(lambda x: x if not hasattr(x, "tolist") and hasattr(x, "argsort") else 1 / 0, f32(2))


def test_a_negative_power_of_an_integer_stops_the_call():
    with refused("**: exponent: expected 0 or more"):
        tw.compile(lambda i: 2**i, np.int32([1]))(np.int32([-1]))
