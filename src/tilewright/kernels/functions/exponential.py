"""Exponentials, and the logistic function."""

import math

from tilewright.core.dtypes import F32, F64, S32
from tilewright.kernels.formula import Expr
from tilewright.kernels.functions.extended import Extended
from tilewright.kernels.functions.floats import FORMATS, nearest_integer, polynomial, power_of_two
from tilewright.kernels.operators import V

# Split so that the first part times any exponent is exact.
LN2 = {F32: (0.693145751953125, 1.4286068203094173e-06), F64: (0.6931471803691238, 1.9082149292705877e-10)}
SATURATED = 40.0  # beyond this, e^-x is lost beside 1 in either format

# Chebyshev fits of (e^r - 1 - r) / r² for |r| ≤ ln(2) / 2, and of 2^r for |r| ≤ 1/2.
# fmt: off
_EXPM1 = {
    F32: (0.5, 0.16666576989698775, 0.041666554617204574, 0.008363179052722578, 0.0013926183587713494),
    F64: (0.5, 0.1666666666666667, 0.04166666666666667, 0.008333333333326136, 0.0013888888888883748,
          0.00019841269874820627, 2.4801587325547743e-05, 2.7557255400206422e-06, 2.75572736431103e-07,
          2.5105217004720745e-08, 2.0914686968086876e-09),
}
_EXP2 = (1, 0.6931470036506653, 0.24022242426872253, 0.05550733581185341, 0.00967151764780283, 0.0013264742447063327)
# fmt: on


def _near_zero(r: V) -> V:
    """e^r - 1."""
    return polynomial(r, _EXPM1[r.dtype]).fma(r * r, r)


def _split(x: V) -> tuple[V, V]:
    """(n, m) with e^x = 2^n (1 + m)."""
    (high, low), (whole, n) = LN2[x.dtype], nearest_integer(x, 1 / math.log(2))
    return n, _near_zero(whole.fma(-low, whole.fma(-high, x)))


def _scaled(n: V, m: V) -> V:
    """2^n (1 + m). Scaling in two halves reaches subnormals and infinity.

    At the least n a half is exactly 0, which spares masked scores the slow path that some processors take on underflow.
    """
    half = power_of_two(n >> 1, m.dtype)
    return m.fma(half, half) * power_of_two(n - (n >> 1), m.dtype)


def _reach(x: V) -> float:
    """The greatest argument that two halves can scale."""
    return 2 * FORMATS[x.dtype].bias * math.log(2)


def exp(x: V) -> V:
    return _scaled(*_split(x.clamp(-_reach(x), _reach(x))))


def half_exp(x: V) -> V:
    """e^x / 2, for x ≥ 0. It is finite a little further than e^x."""
    n, m = _split(x.minimum(_reach(x)))
    return _scaled(n - 1, m)


def exp2(x: V) -> V:
    x = x.clamp(-2 * FORMATS[x.dtype].bias, 2 * FORMATS[x.dtype].bias)
    whole, n = nearest_integer(x)
    return _scaled(n, _near_zero((x - whole) * math.log(2)))


def extended_exp(x: Extended) -> Expr:
    """Near enough to correct rounding that a result which f64 holds comes out exact."""
    bounded = x.high.clamp(-_reach(x.high), _reach(x.high))
    (high, low), (whole, n) = LN2[F64], nearest_integer(bounded, 1 / math.log(2))
    r = Extended.sum(whole.fma(-high, bounded), whole.fma(-low, bounded.eq(x.high).select(x.low, 0)))
    rest = polynomial(r.high, _EXPM1[F64]).fma(r.high * r.high, r.low.fma(r.high, r.low))
    mantissa = (Extended(r.high, rest) + rest.lift(1)).rounded()
    return _scaled(n, mantissa - 1)


def decay(x: V) -> V:
    """e^x, for x ≤ 0, and 0 where that would be far into the subnormals. It is a third shorter than `exp`."""
    n, m = _split(x.maximum(-FORMATS[x.dtype].bias * math.log(2)))
    scale = power_of_two(n, x.dtype)
    return m.fma(scale, scale)


def short_exp(x: V) -> V:
    """As `decay`, and shorter still in f32, where it adds an error as large as the rounding of `x`. Below overflow."""
    return decay(x) if x.dtype is F64 else short_exp2(x.maximum(-127 * math.log(2)), 1 / math.log(2))


def short_exp2(x: V, factor: float) -> V:
    """2^(x * factor) in f32. It ends at 2^-127, as 0."""
    rounder = x.lift(1.5 * 2**23 + 127)
    shifted = x.fma(factor, rounder)
    return polynomial(x.fma(factor, rounder - shifted), _EXP2) * (shifted.bitcast(S32) << 23).bitcast(F32)


def expm1(x: V) -> V:
    n, m = _split(x.clamp(-SATURATED, _reach(x) - 1))
    first, second = n >> 1, n - (n >> 1)
    half = power_of_two(first, x.dtype)
    result = m.fma(half, half - power_of_two(-second, x.dtype)) * power_of_two(second, x.dtype)
    return x.eq(0).select(x, result)


def expm1_of_negative(x: V) -> V:
    """It needs no scaling in halves."""
    n, m = _split(x.maximum(-SATURATED))
    scale = power_of_two(n, x.dtype)
    return m.fma(scale, scale - 1)


def _logistic(x: V, exponent: int) -> tuple[V, V]:
    """1 and 1 + e^-x, scaled alike so that neither is much above 2^`exponent`."""
    # Both bounds spare large values the slow path of subnormals. At the upper one, the 1 becomes exactly 0.
    n, m = _split((-x).clamp(-SATURATED, (exponent + FORMATS[x.dtype].bias) * math.log(2)))
    kept = n.minimum(exponent)
    scale, one = power_of_two(kept, x.dtype), power_of_two(kept - n, x.dtype)
    return one, m.fma(scale, scale) + one


def sigmoid(x: V) -> V:
    one, denominator = _logistic(x, FORMATS[x.dtype].mantissa + 1)  # 0 as soon as the result rounds to it
    return one / denominator


def times_sigmoid(factor: V, x: V) -> V:
    """It keeps its precision where the sigmoid alone would be subnormal, and is 0 where that closes on an infinity."""
    one, denominator = _logistic(x, FORMATS[x.dtype].bias - 1)
    return one.eq(0).select(0, factor * one) / denominator
