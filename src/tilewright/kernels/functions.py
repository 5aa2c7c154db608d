"""Elementary functions in f32 and f64, from multiplies, adds and bit operations alone."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.core.dtypes import F32, F64, S32, S64, DType
from tilewright.kernels.operators import V


class Format(NamedTuple):
    """The polynomials are Chebyshev fits, lowest power first."""

    integer: DType
    mantissa: int
    bias: int
    ln2: tuple[float, float]  # split so that the first part times any exponent is exact
    expm1: tuple[float, ...]  # (e^r - 1 - r) / r², for |r| ≤ ln(2) / 2
    log: tuple[float, ...]  # (2 atanh(s) / s - 2) / s², in s², for |s| ≤ 3 - 2√2


# fmt: off
FORMATS = {
    F32: Format(
        S32, 23, 127, (0.693145751953125, 1.4286068203094173e-06),
        (0.5, 0.16666576989698775, 0.041666554617204574, 0.008363179052722578, 0.0013926183587713494),
        (0.6666668503957586, 0.3998878056602198, 0.2957994939197279),
    ),
    F64: Format(
        S64, 52, 1023, (0.6931471803691238, 1.9082149292705877e-10),
        (0.5, 0.1666666666666667, 0.04166666666666667, 0.008333333333326136, 0.0013888888888883748,
         0.00019841269874820627, 2.4801587325547743e-05, 2.7557255400206422e-06, 2.75572736431103e-07,
         2.5105217004720745e-08, 2.0914686968086876e-09),
        (0.666666666666667, 0.39999999999899505, 0.28571428625975487, 0.2222221113479508, 0.18182889125261723,
         0.15331721600556042, 0.14616449685043406),
    ),
}
# The normal distribution's tail beyond a, over e^(-a² / 2). For f32 it is a ratio of polynomials in a.
_TAIL_RATIO = (0.5, 0.343761176, 0.109148718, 0.0146093092), (1, 1.48540354, 0.903517236, 0.273222723, 0.0366312231)
# For f64 it is t / 2 times a polynomial in 2t - 1, for t = 4 / (4 + a / √2).
_TAIL = (
    0.27399891525012254, 0.2441371822702216, 0.19330217556636617, 0.1352134578281829, 0.08271289696701818,
    0.04350273431436793, 0.0190953787688125, 0.006592513265082799, 0.0015280135719532213, 7.024031826091802e-05,
    -0.00011376163664908161, -4.420621279303387e-05, -9.125427678579055e-07, 4.724208018818354e-06,
    1.1778082231153924e-06, -3.718448116572922e-07, -2.1111517631871983e-07, 3.395173993394924e-08,
    2.5521015713141826e-08, -6.2571883212954694e-09,
)
_EXP2 = (1, 0.6931470036506653, 0.24022242426872253, 0.05550733581185341, 0.00967151764780283, 0.0013264742447063327)
# fmt: on
_PI = (3.1415926534682512, 1.2154201012607932e-10, 4.044532497591901e-21)  # the first two have 33 bits each

SATURATED = 40.0  # beyond this, e^-x is lost beside 1 in either format


def polynomial(x: V, coefficients: Sequence[float]) -> V:
    result = x.lift(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = result.fma(x, coefficient)
    return result


def copysign(magnitude: V, sign: V) -> V:
    """For a `magnitude` whose own sign bit is clear."""
    integer = FORMATS[sign.dtype].integer
    return (magnitude.bitcast(integer) | sign.bitcast(integer) & integer.limits[0]).bitcast(sign.dtype)


def round_even(x: V) -> V:
    whole = 2.0 ** FORMATS[x.dtype].mantissa  # adding it leaves no bits for a fraction
    magnitude = x.magnitude()
    return (magnitude < whole).select(copysign(magnitude + whole - whole, x), x)


def _split_exp(x: V) -> tuple[V, V]:
    """(n, m) with e^x = 2^n (1 + m)."""
    form = FORMATS[x.dtype]
    rounder = x.lift(1.5 * 2.0**form.mantissa)
    shifted = x.fma(1 / math.log(2), rounder)
    n = shifted - rounder
    r = n.fma(-form.ln2[1], n.fma(-form.ln2[0], x))
    return shifted.bitcast(form.integer) - rounder.bitcast(form.integer), polynomial(r, form.expm1).fma(r * r, r)


def _power_of_two(n: V, dtype: DType) -> V:
    return (n + FORMATS[dtype].bias << FORMATS[dtype].mantissa).bitcast(dtype)


def exp(x: V) -> V:
    # Scaling in two halves reaches subnormals and infinity. At the lower clamp a half is exactly 0, which spares
    # masked scores the slow path that some processors take on underflow.
    reach = 2 * FORMATS[x.dtype].bias * math.log(2)
    n, m = _split_exp(x.clamp(-reach, reach))
    half = _power_of_two(n >> 1, x.dtype)
    return m.fma(half, half) * _power_of_two(n - (n >> 1), x.dtype)


def decay(x: V) -> V:
    """e^x, for x ≤ 0, and 0 where that would be far into the subnormals. It is a third shorter than `exp`."""
    n, m = _split_exp(x.maximum(-FORMATS[x.dtype].bias * math.log(2)))
    scale = _power_of_two(n, x.dtype)
    return m.fma(scale, scale)


def short_exp(x: V) -> V:
    """As `decay`, and shorter still in f32, where it adds an error as large as the rounding of `x`. Below overflow."""
    if x.dtype is F64:
        return decay(x)
    x, slope, rounder = x.maximum(-127 * math.log(2)), 1 / math.log(2), x.lift(1.5 * 2**23 + 127)
    shifted = x.fma(slope, rounder)
    return polynomial(x.fma(slope, rounder - shifted), _EXP2) * (shifted.bitcast(S32) << 23).bitcast(F32)


def expm1(x: V) -> V:
    """e^x - 1, for x ≤ 0."""
    n, m = _split_exp(x.maximum(-SATURATED))
    scale = _power_of_two(n, x.dtype)
    return m.fma(scale, scale - 1)


def log(x: V) -> V:
    form = FORMATS[x.dtype]
    subnormal = x < 2.0 ** (1 - form.bias)
    bits = subnormal.select(x * 2.0**form.mantissa, x).bitcast(form.integer)
    n = bits - x.lift(math.sqrt(0.5)).bitcast(form.integer) >> form.mantissa
    f = (bits - (n << form.mantissa)).bitcast(x.dtype) - 1
    s = f / (f + 2)
    log_mantissa = s.fma((s * s).fma(polynomial(s * s, form.log), -f), f)
    exponent = subnormal.select(n - form.mantissa, n).to(S32).to(x.dtype)
    result = exponent.fma(form.ln2[0], exponent.fma(form.ln2[1], log_mantissa))
    special = x.eq(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, special)


def log1p(x: V) -> V:
    """For finite x ≥ 0."""
    rounded = x + 1
    return log(rounded) + (x - (rounded - 1)) / rounded


def tanh(x: V) -> V:
    m = expm1(x.magnitude() * -2)
    return copysign((m / (m + 2)).magnitude(), x)


def sigmoid(x: V) -> V:
    return 1 / (exp(-x.minimum(SATURATED)) + 1)  # the bound spares large values the slow path of subnormals


def normal_tail(x: V) -> tuple[V, V, V]:
    """(a, e^(-a² / 2), r) for a = |x|, where the normal distribution has the mass `e^(-a² / 2) * r` beyond a.

    `a` stops growing once the second is 0, so that it stays finite.
    """
    if x.dtype is F64:
        a = x.magnitude().minimum(SATURATED)
        t = 4 / a.fma(math.sqrt(0.5), 4)
        return a, exp(a * a * -0.5), t * 0.5 * polynomial(t.fma(2, -1), _TAIL)
    # Squaring has rounded the exponent already, so a short exponential loses little more. It ends at 2^-127, as 0.
    a, slope, rounder = x.magnitude().minimum(13.27), -0.5 / math.log(2), x.lift(1.5 * 2**23 + 127)
    shifted = (a * a).fma(slope, rounder)
    bell = polynomial((a * a).fma(slope, rounder - shifted), _EXP2) * (shifted.bitcast(S32) << 23).bitcast(F32)
    return a, bell, polynomial(a, _TAIL_RATIO[0]) / polynomial(a, _TAIL_RATIO[1])


def power(x: V, exponent: float) -> V:
    """As C's `pow`."""
    if exponent == 0:
        return x.lift(1)
    whole = exponent % 1 == 0
    magnitude = x.magnitude()
    if (2 * exponent) % 1 == 0 and abs(exponent) <= 8:
        base = x if whole else magnitude
        factors = [base if exponent > 0 else 1 / base] * int(abs(exponent))
        if not whole:
            factors.append(magnitude.sqrt() if exponent > 0 else 1 / magnitude.sqrt())
        result = functools.reduce(operator.mul, factors)
    else:
        # The error of the logarithm is multiplied by the result's exponent, so it is taken in f64.
        result = exp(log(magnitude.to(F64)) * exponent).to(x.dtype)
        result = copysign(result, x) if exponent % 2 == 1 else result
    return result if whole else ((x < 0) & (x > -math.inf)).select(math.nan, result)


def power_of(x: V, exponent: V) -> V:
    """As C's `pow`, with an exponent that varies."""
    result = exp(log(x.magnitude().to(F64)) * exponent.to(F64)).to(x.dtype)
    whole, half = round_even(exponent).eq(exponent), exponent * 0.5
    result = (whole & round_even(half).ne(half)).select(copysign(result, x), result)
    result = ((x < 0) & (x > -math.inf) & ~whole).select(math.nan, result)
    return (exponent.eq(0) | x.eq(1) | x.eq(-1) & exponent.magnitude().eq(math.inf)).select(1, result)


def floor(x: V) -> V:
    nearest = round_even(x)
    return (nearest > x).select(nearest - 1, nearest)


def trunc(x: V) -> V:
    return copysign(floor(x.magnitude()), x)


def fmod(x: V, y: V) -> V:
    """As C's. It is exact while the quotient fits a double's mantissa, given a fused multiply-add."""
    a, b = x.magnitude().to(F64), y.magnitude().to(F64)
    rest = (-round_even(a / b)).fma(b, a)
    rest = (a < b).select(a, (rest < 0).select(rest + b, rest))
    return copysign(rest.magnitude().to(x.dtype), x)


def sin(x: V, is_cosine: bool = False) -> V:
    """Whole half turns are taken off in f64, which leaves an f32 result accurate up to 1e9."""
    wide, rounder = x.to(F64), 1.5 * 2.0**52
    shifted = (wide.fma(1 / math.pi, 0.5) if is_cosine else wide * (1 / math.pi)) + rounder
    turns = shifted - rounder - 0.5 if is_cosine else shifted - rounder
    for part in _PI:
        wide = turns.fma(-part, wide)
    r = wide.clamp(-2, 2).to(x.dtype)
    series = [(-1) ** n / math.factorial(2 * n + 1) for n in range(1, 11 if x.dtype is F64 else 7)]
    result = (r * r * r).fma(polynomial(r * r, series), r)
    return (shifted.bitcast(S64) & 1).ne(0).select(-result, result)


def erf(x: V) -> V:
    terms = range(13 if x.dtype is F64 else 6)
    series = [(-1) ** n * 2 / math.sqrt(math.pi) / math.factorial(n) / (2 * n + 1) for n in terms]
    _, bell, ratio = normal_tail(x * math.sqrt(2))
    return (x.magnitude() < 0.5).select(x * polynomial(x * x, series), copysign((bell * -2).fma(ratio, 1), x))


def atan(x: V) -> V:
    """Halving the angle twice leaves a tangent below 0.2, where the series is short."""
    a = x.magnitude()
    t = (a > 1).select(1 / a, a)
    for _ in range(2):
        t = t / (t.fma(t, 1).sqrt() + 1)
    angle = t * polynomial(t * t, [4 * (-1) ** n / (2 * n + 1) for n in range(11 if x.dtype is F64 else 5)])
    return copysign((a > 1).select(math.pi / 2 - angle, angle), x)
