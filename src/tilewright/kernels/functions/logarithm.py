"""Logarithms. That of the mantissa m is 2 atanh(s), for s = (m - 1) / (m + 1)."""

import math
from fractions import Fraction

from tilewright.core.dtypes import F32, F64
from tilewright.kernels.formula import Expr
from tilewright.kernels.functions.exponential import LN2
from tilewright.kernels.functions.extended import Extended
from tilewright.kernels.functions.floats import normalized, polynomial
from tilewright.kernels.operators import V

# Chebyshev fits of (2 atanh(s) / s - 2) / s², in s², for |s| ≤ 3 - 2√2.
# fmt: off
_ATANH = {
    F32: (0.6666668503957586, 0.3998878056602198, 0.2957994939197279),
    F64: (0.666666666666667, 0.39999999999899505, 0.28571428625975487, 0.2222221113479508, 0.18182889125261723,
          0.15331721600556042, 0.14616449685043406),
}
# fmt: on
_LOG10_E = Fraction("0.434294481903251827651128918916605082294")


def _split(x: V) -> tuple[V, V]:
    """(n, l) with x = 2^n e^l."""
    n, mantissa = normalized(x, math.sqrt(0.5))
    f = mantissa - 1
    s = f / (f + 2)
    return n.to(x.dtype), s.fma((s * s).fma(polynomial(s * s, _ATANH[x.dtype]), -f), f)


def at_the_ends(x: V, logarithm: V) -> V:
    """Any logarithm's value where x is not positive and finite."""
    special = x.eq(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(logarithm, special)


def log(x: V) -> V:
    (high, low), (n, rest) = LN2[x.dtype], _split(x)
    return at_the_ends(x, n.fma(high, n.fma(low, rest)))


def log2(x: V) -> V:
    n, rest = _split(x)
    return at_the_ends(x, rest.fma(1 / math.log(2), n))


def log10(x: Expr) -> Expr:
    """With bits to spare, so that powers of 10 give whole numbers."""
    if x.dtype is F32:
        return (log(x.to(F64)) * float(_LOG10_E)).to(F32)
    return at_the_ends(x, (extended_log(x) * _LOG10_E).rounded())


def extended_log(x: Expr) -> Extended:
    """To 63 bits, for a positive finite f64."""
    n, mantissa = normalized(x, math.sqrt(0.5))
    above, below = mantissa - 1, Extended.sum(mantissa, x.lift(1))
    quotient = above / below.high
    back = below * quotient
    s = Extended(quotient, (above - back.high - back.low) / below.high)
    square = s * s
    series = square.high * square.high * polynomial(square.high, [2 / (2 * k + 1) for k in range(2, 13)])
    of_mantissa = (square * Fraction(2, 3) + series + x.lift(2)) * s
    high, low = (n.to(F64) * part for part in LN2[F64])
    whole = of_mantissa + high + low
    return Extended.sum(whole.high, whole.low)


def log1p_of_finite(x: V) -> V:
    """For x > -1. The second term restores what adding 1 has rounded away."""
    rounded = x + 1
    return log(rounded) + (x - (rounded - 1)) / rounded


def log1p(x: V) -> V:
    return x.eq(0).select(x, at_the_ends(x + 1, log1p_of_finite(x)))
