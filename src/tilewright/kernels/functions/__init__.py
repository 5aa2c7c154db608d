"""Elementary functions in f32 and f64, from arithmetic and bit operations alone.

Each is within 4 ulp everywhere, with or without a fused multiply-add, and treats zeros and infinities as C does.
"""

from tilewright.kernels.functions.exponential import (
    SATURATED,
    decay,
    exp,
    exp2,
    expm1,
    expm1_of_negative,
    short_exp,
    sigmoid,
    times_sigmoid,
)
from tilewright.kernels.functions.floats import FORMATS, copysign, floor, fmod, ldexp, logb, round_even, trunc
from tilewright.kernels.functions.hyperbolic import acosh, asinh, atanh, cosh, sinh, tanh
from tilewright.kernels.functions.logarithm import log, log1p, log1p_of_finite, log2, log10
from tilewright.kernels.functions.normal import erf, normal_tail
from tilewright.kernels.functions.powers import cbrt, hypot, power, power_of
from tilewright.kernels.functions.trigonometric import acos, asin, atan, atan2, cos, sin, tan

__all__ = [
    "FORMATS", "SATURATED", "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "copysign", "cos",
    "cosh", "decay", "erf", "exp", "exp2", "expm1", "expm1_of_negative", "floor", "fmod", "hypot", "ldexp", "log",
    "log1p", "log1p_of_finite", "log2", "log10", "logb", "normal_tail", "power", "power_of", "round_even", "short_exp",
    "sigmoid", "sin", "sinh", "tan", "tanh", "times_sigmoid", "trunc",
]  # fmt: skip
