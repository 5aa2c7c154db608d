"""The normal distribution's tail, and the error function."""

import math

from tilewright.core.dtypes import F32, F64
from tilewright.kernels.functions.exponential import SATURATED, exp, short_exp2
from tilewright.kernels.functions.floats import copysign, polynomial
from tilewright.kernels.operators import V

# fmt: off
# The tail beyond a, over e^(-a² / 2). For f32 it is a ratio of polynomials in a.
_TAIL_RATIO = (0.5, 0.343761176, 0.109148718, 0.0146093092), (1, 1.48540354, 0.903517236, 0.273222723, 0.0366312231)
# For f64 it is t / 2 times a polynomial in 2t - 1, for t = 4 / (4 + a / √2).
_TAIL = (
    0.27399891525012254, 0.2441371822702216, 0.19330217556636617, 0.1352134578281829, 0.08271289696701818,
    0.04350273431436793, 0.0190953787688125, 0.006592513265082799, 0.0015280135719532213, 7.024031826091802e-05,
    -0.00011376163664908161, -4.420621279303387e-05, -9.125427678579055e-07, 4.724208018818354e-06,
    1.1778082231153924e-06, -3.718448116572922e-07, -2.1111517631871983e-07, 3.395173993394924e-08,
    2.5521015713141826e-08, -6.2571883212954694e-09,
)
# erf(x) / x, in x², for |x| ≤ 1: a Chebyshev fit, and Taylor's series.
_ERF = {
    F32: (1.1283791658483509, -0.37612626666720334, 0.11283594715160218, -0.026854212010626412, 0.005189087423433974,
          -0.000801686428716587, 7.875875062685488e-05),
    F64: tuple((-1) ** n * 2 / math.sqrt(math.pi) / math.factorial(n) / (2 * n + 1) for n in range(18)),
}
# fmt: on


def normal_tail(x: V) -> tuple[V, V, V]:
    """(a, e^(-a² / 2), r) for a = |x|, where the normal distribution has the mass `e^(-a² / 2) * r` beyond a.

    `a` stops growing once the second is 0, so that it stays finite.
    """
    if x.dtype is F64:
        a = x.magnitude().minimum(SATURATED)
        t = 4 / a.fma(math.sqrt(0.5), 4)
        return a, exp(a * a * -0.5), t * 0.5 * polynomial(t.fma(2, -1), _TAIL)
    a = x.magnitude().minimum(13.27)
    bell = short_exp2(a * a, -0.5 / math.log(2))  # squaring has rounded the exponent already, so it loses little more
    return a, bell, polynomial(a, _TAIL_RATIO[0]) / polynomial(a, _TAIL_RATIO[1])


def erf(x: V) -> V:
    _, bell, ratio = normal_tail(x * math.sqrt(2))
    return (x.magnitude() < 1).select(x * polynomial(x * x, _ERF[x.dtype]), copysign((bell * -2).fma(ratio, 1), x))
