"""C's `pow`, `cbrt` and `hypot`."""

import functools
import math
import operator
from fractions import Fraction

from tilewright.core.dtypes import F32, F64
from tilewright.kernels.formula import Expr
from tilewright.kernels.functions.exponential import exp, extended_exp
from tilewright.kernels.functions.extended import Extended
from tilewright.kernels.functions.floats import FORMATS, copysign, round_even
from tilewright.kernels.functions.logarithm import at_the_ends, extended_log, log

_BY_PRODUCTS = (-2, -1.5, -1, -0.5, 0.5, 1, 1.5, 2, 2.5, 3, 4)  # for these it rounds at most three times


def power(x: Expr, exponent: float) -> Expr:
    if exponent == 0:
        return x.lift(1)
    if not math.isfinite(exponent):
        return power_of(x, x.lift(exponent))
    if exponent in _BY_PRODUCTS:
        result = _multiplied(x, exponent)
    elif x.dtype is F32 and (2 * exponent) % 1 == 0 and abs(exponent) <= 8:
        result = _multiplied(x.to(F64), exponent).to(F32)
    else:
        result = _of_magnitude(x, x.to(F64).lift(exponent))
        result = copysign(result, x) if exponent % 2 == 1 else result
    return result if exponent % 1 == 0 else ((x < 0) & (x > -math.inf)).select(math.nan, result)


def power_of(x: Expr, exponent: Expr) -> Expr:
    """With an exponent that varies."""
    result = _of_magnitude(x, exponent.to(F64))
    whole, half = round_even(exponent).eq(exponent), exponent * 0.5
    result = (whole & round_even(half).ne(half)).select(copysign(result, x), result)
    result = ((x < 0) & (x > -math.inf) & ~whole).select(math.nan, result)
    return (exponent.eq(0) | x.eq(1) | x.eq(-1) & exponent.magnitude().eq(math.inf)).select(1, result)


def cbrt(x: Expr) -> Expr:
    """With bits to spare, so that cubes give whole numbers."""
    a = x.magnitude()
    root = power(a, 1 / 3) if x.dtype is F32 else extended_exp(extended_log(a) * Fraction(1, 3))
    return ((a > 0) & (a < math.inf)).select(copysign(root, x), x)


def hypot(x: Expr, y: Expr) -> Expr:
    """Scaled by a power of two, so that the greater square neither overflows nor vanishes."""
    a, b, far = x.magnitude(), y.magnitude(), 2.0 ** (FORMATS[x.dtype].bias // 2 - 10)
    shift = far * 2.0 ** (FORMATS[x.dtype].mantissa + 20)
    is_large, is_small = (a > far) | (b > far), (a < 1 / far) & (b < 1 / far)
    u, v = (is_large.select(1 / shift, is_small.select(shift, x.lift(1))) * side for side in (a, b))
    length = u.fma(u, v * v).sqrt() * is_large.select(shift, is_small.select(1 / shift, x.lift(1)))
    return (a.eq(math.inf) | b.eq(math.inf)).select(math.inf, length)


def _multiplied(x: Expr, exponent: float) -> Expr:
    """For a multiple of 1/2."""
    whole = exponent % 1 == 0
    base = x if whole else x.magnitude()
    if exponent < 0 and not whole:
        return functools.reduce(operator.truediv, [base] * int(-exponent), 1 / base.sqrt())
    factors = [base if exponent > 0 else 1 / base] * int(abs(exponent))
    return functools.reduce(operator.mul, factors if whole else [*factors, base.sqrt()])


def _of_magnitude(x: Expr, exponent: Expr) -> Expr:
    """The logarithm's error is multiplied by the result's exponent, so it is taken with more bits than x has."""
    base = x.magnitude()
    if x.dtype is F32:
        return exp(log(base.to(F64)) * exponent).to(F32)
    logarithm = extended_log(base)
    low = (logarithm * exponent).low
    return extended_exp(Extended(at_the_ends(base, logarithm.high) * exponent, low))
