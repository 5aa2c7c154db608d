"""The fields of a float, and the functions whose results are exact."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.core.dtypes import F32, F64, S32, S64, DType
from tilewright.kernels.formula import Expr, iterate
from tilewright.kernels.operators import V


class Format(NamedTuple):
    integer: DType
    mantissa: int
    bias: int


FORMATS = {F32: Format(S32, 23, 127), F64: Format(S64, 52, 1023)}


def polynomial(x: V, coefficients: Sequence[float]) -> V:
    """The lowest power comes first."""
    result = x.lift(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = result.fma(x, coefficient)
    return result


def copysign(magnitude: V, sign: V) -> V:
    """For a `magnitude` whose own sign bit is clear."""
    integer = FORMATS[sign.dtype].integer
    return (magnitude.bitcast(integer) | sign.bitcast(integer) & integer.limits[0]).bitcast(sign.dtype)


def power_of_two(n: V, dtype: DType) -> V:
    """One below the least normal exponent gives 0."""
    return (n + FORMATS[dtype].bias << FORMATS[dtype].mantissa).bitcast(dtype)


def normalized(x: V, least: float) -> tuple[V, V]:
    """(n, m) with x = 2^n m and `least` ≤ m < 2 `least`, for a positive finite x. n is an integer."""
    form = FORMATS[x.dtype]
    subnormal = x < 2.0 ** (1 - form.bias)
    bits = subnormal.select(x * 2.0**form.mantissa, x).bitcast(form.integer)
    n = bits - x.lift(least).bitcast(form.integer) >> form.mantissa
    return subnormal.select(n - form.mantissa, n).to(S32), (bits - (n << form.mantissa)).bitcast(x.dtype)


def logb(x: V) -> V:
    """The whole part of log2(|x|)."""
    a = x.magnitude()
    return a.eq(0).select(-math.inf, (a < math.inf).select(normalized(a, 1)[0].to(x.dtype), a))


def ldexp(x: V, n: V) -> V:
    """x 2^n, for a float n whose fraction is dropped. Only the last product can round."""
    form, a = FORMATS[x.dtype], x.magnitude()
    own, mantissa = normalized(a, 1)
    whole = n.eq(n).select(n, 0).clamp(-4 * form.bias, 4 * form.bias).to(S32)
    total = (own + whole).clamp(2 - 2 * form.bias, 2 * form.bias).to(form.integer)
    scaled = mantissa * power_of_two(total >> 1, x.dtype) * power_of_two(total - (total >> 1), x.dtype)
    return n.eq(n).select(((a > 0) & (a < math.inf)).select(copysign(scaled, x), x), n)


def nearest_integer(x: V, factor: float = 1) -> tuple[V, V]:
    """To `x * factor`, as a float and as an integer. It must lie well within the mantissa."""
    form = FORMATS[x.dtype]
    rounder = x.lift(1.5 * 2.0**form.mantissa)  # adding it leaves no bits for a fraction
    shifted = x + rounder if factor == 1 else x.fma(factor, rounder)
    return shifted - rounder, shifted.bitcast(form.integer) - rounder.bitcast(form.integer)


def halves(x: V) -> tuple[V, V]:
    """The leading 26 bits of an f64, and the rest. Times a number of 26 bits, each is exact."""
    high = (x.bitcast(S64) & -(1 << 27)).bitcast(F64)
    return high, x - high


def round_even(x: V) -> V:
    whole = 2.0 ** FORMATS[x.dtype].mantissa  # adding it leaves no bits for a fraction
    magnitude = x.magnitude()
    return (magnitude < whole).select(copysign(magnitude + whole - whole, x), x)


def floor(x: V) -> V:
    nearest = round_even(x)
    return (nearest > x).select(nearest - 1, nearest)


def trunc(x: V) -> V:
    return copysign(floor(x.magnitude()), x)


def fmod(x: Expr, y: Expr) -> Expr:
    """As C's, by long division."""
    a, b = x.magnitude().to(F64), y.magnitude().to(F64)
    exists = (a < math.inf) & (b > 0)
    [rest] = iterate(_less_a_multiple, exists & (a >= b), [a], b, normalized(b, 1)[1])
    return exists.select(copysign(rest.to(x.dtype), x), math.nan)


def _less_a_multiple(a: Expr, b: Expr, mantissa: Expr) -> tuple[Expr, Expr]:
    """Takes up to 25 bits of the quotient, so that nothing is rounded."""
    binade = (a.bitcast(S64) & 0x7FF << 52).bitcast(F64)
    divisor = (binade * 2.0**-24 * mantissa).maximum(b)
    quotient, (high, low) = floor(a / divisor), halves(divisor)
    rest = a - quotient * high - quotient * low
    rest = (rest < 0).select(rest + divisor, rest)
    return rest >= b, rest
