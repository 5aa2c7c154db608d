"""Hyperbolic functions and their inverses."""

import math

from tilewright.kernels.functions.exponential import SATURATED, expm1, expm1_of_negative, half_exp
from tilewright.kernels.functions.floats import copysign
from tilewright.kernels.functions.logarithm import log1p
from tilewright.kernels.operators import V

_LARGE = 2.0**28  # from here 1 is lost beside x², which may overflow


def sinh(x: V) -> V:
    a = x.magnitude()
    m = expm1(a)
    return copysign((a < SATURATED).select((m + m / (m + 1)) * 0.5, half_exp(a)), x)


def cosh(x: V) -> V:
    half = half_exp(x.magnitude())
    return half + 0.25 / half


def tanh(x: V) -> V:
    m = expm1_of_negative(x.magnitude() * -2)
    return copysign((m / (m + 2)).magnitude(), x)


def asinh(x: V) -> V:
    a = x.magnitude()
    return copysign(_logarithm(a, a + a * a / (a.fma(a, 1).sqrt() + 1)), x)


def acosh(x: V) -> V:
    t = x - 1
    return (x < 1).select(math.nan, _logarithm(x, t + t.fma(t, t * 2).sqrt()))


def atanh(x: V) -> V:
    a = x.magnitude()
    return (a > 1).select(math.nan, copysign(log1p(a * 2 / (1 - a)) * 0.5, x))


def _logarithm(a: V, excess: V) -> V:
    """log(1 + excess), which for a large `a` is log(2a)."""
    is_large = a > _LARGE
    return log1p(is_large.select(a - 1, excess)) + is_large.select(a.lift(math.log(2)), 0)
