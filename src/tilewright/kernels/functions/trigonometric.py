"""Trigonometric functions and their inverses, by Taylor's series on a short interval."""

import math
from collections.abc import Callable

from tilewright.core.dtypes import F32
from tilewright.kernels.formula import Expr
from tilewright.kernels.functions.floats import FORMATS, copysign, polynomial
from tilewright.kernels.functions.quadrants import reduced

# π / 4 in two parts, of which f32 holds the first.
_EIGHTH_TURN = 0.78539812564849853515625, 3.7748949774459410845819875721e-08


def _series(z: Expr, coefficient: Callable[[int], float], in_f32: int, in_f64: int) -> Expr:
    """The sum of `coefficient(k) * z^k` from k = 1, with so many terms."""
    return z * polynomial(z, [coefficient(k + 1) for k in range(in_f32 if z.dtype is F32 else in_f64)])


def _sine_and_cosine(x: Expr) -> tuple[Expr, Expr, Expr]:
    """The quadrant of |x|, and both functions of what is left."""
    quadrant, r = reduced(x.magnitude())
    sine = r.fma(_series(r * r, lambda k: (-1) ** k / math.factorial(2 * k + 1), 4, 8), r)
    return quadrant, sine, _series(r * r, lambda k: (-1) ** k / math.factorial(2 * k), 5, 8) + 1


def _in_quadrant(quadrant: Expr, sine: Expr, cosine: Expr) -> Expr:
    value = (quadrant & 1).eq(0).select(sine, cosine)
    return (quadrant & 2).eq(0).select(value, -value)


def _odd(of_magnitude: Expr, x: Expr) -> Expr:
    return (x.bitcast(FORMATS[x.dtype].integer) < 0).select(-of_magnitude, of_magnitude)


def sin(x: Expr) -> Expr:
    return _odd(_in_quadrant(*_sine_and_cosine(x)), x)


def cos(x: Expr) -> Expr:
    quadrant, sine, cosine = _sine_and_cosine(x)
    return _in_quadrant(quadrant + 1, sine, cosine)


def tan(x: Expr) -> Expr:
    quadrant, sine, cosine = _sine_and_cosine(x)
    is_even = (quadrant & 1).eq(0)
    return _odd(is_even.select(sine, -cosine) / is_even.select(cosine, sine), x)


def _angle(eighths: Expr, leading: Expr, rest: Expr) -> Expr:
    """`eighths * π / 4 + leading + rest`, where `rest` is small."""
    return eighths.fma(_EIGHTH_TURN[0], leading) + eighths.fma(_EIGHTH_TURN[1], rest)


def _arcsine(x: Expr) -> tuple[Expr, Expr, Expr]:
    """Whether |x| > 1/2, and in two parts the arcsine of |x|, or else twice that of √((1 - |x|) / 2)."""
    a = x.magnitude()
    is_far = a > 0.5
    z = is_far.select((1 - a) * 0.5, a * a)
    leading = is_far.select(z.sqrt() * 2, a)
    return is_far, leading, leading * _series(z, lambda k: math.comb(2 * k, k) / 4**k / (2 * k + 1), 9, 23)


def asin(x: Expr) -> Expr:
    is_far, leading, rest = _arcsine(x)
    return copysign(is_far.select(_angle(x.lift(2), -leading, -rest), leading + rest), x)


def acos(x: Expr) -> Expr:
    is_far, leading, rest = _arcsine(x)
    eighths = is_far.select((x < 0).select(x.lift(4), 0), 2)
    sign = (is_far ^ (x < 0)).select(x.lift(1), -1)
    return _angle(eighths, leading * sign, rest * sign)


def atan(x: Expr) -> Expr:
    """Turning back by π / 4 or π / 2 leaves a tangent below √2 - 1."""
    a = x.magnitude()
    is_low, is_high = a < math.sqrt(2) - 1, a > math.sqrt(2) + 1
    t = is_low.select(a, is_high.select(-1, a - 1)) / is_low.select(1, is_high.select(a, a + 1))
    eighths = is_low.select(0, is_high.select(x.lift(2), 1))
    return copysign(_angle(eighths, t, t * _series(t * t, lambda k: (-1) ** k / (2 * k + 1), 8, 20)), x)


def atan2(y: Expr, x: Expr) -> Expr:
    a, b = y.magnitude(), x.magnitude()
    angle = atan(a.eq(b).select(a.eq(0).select(0, x.lift(1)), a / b))  # 0 / 0 and inf / inf have their own angles
    is_left = x.bitcast(FORMATS[x.dtype].integer) < 0
    return copysign(is_left.select(_angle(x.lift(4), -angle, x.lift(0)), angle).magnitude(), y)
