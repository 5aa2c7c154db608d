"""The gradients of the eltwise and binary algorithms."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.core.arrays import Array
from tilewright.primitives.elementwise.eltwise import BinaryBackward, EltwiseBackward
from tilewright.reference.formulas import compute
from tilewright.reference.operands import Operands
from tilewright.reference.pointwise import WHOLE, binary, gated, logistic, normal_cdf

Derivative = Callable[[Array, float, float], Any]


def _bell(x: Array) -> Any:
    return logistic(x) * logistic(-x)


def _gelu_tanh(x: Array) -> Any:
    c = 2 * math.sqrt(2 / math.pi)
    u = c * (x + 0.044715 * x**3)
    return logistic(u) + gated(c * (x + 0.134145 * x**3), _bell(u))


def _mish(x: Array) -> Any:
    soft = np.logaddexp(0, x)
    return np.tanh(soft) + gated(x, logistic(x) / np.cosh(soft) ** 2)


_OF_SOURCE: dict[str, Derivative] = {
    "abs": lambda x, a, b: (x > 0) * 1.0 - (x < 0),
    "clip": lambda x, a, b: (a < x) & (x <= b),
    "clip_v2": lambda x, a, b: (a < x) & (x < b),
    "elu": lambda x, a, b: np.where(x > 0, 1, a * np.exp(x)),
    "exp": lambda x, a, b: np.exp(x),
    "gelu_erf": lambda x, a, b: normal_cdf(x) + gated(x, np.exp(-x * x / 2) / math.sqrt(2 * math.pi)),
    "gelu_tanh": lambda x, a, b: _gelu_tanh(x),
    "hardsigmoid": lambda x, a, b: a * ((a * x + b > 0) & (a * x + b < 1)),
    "hardswish": lambda x, a, b: np.select([a * x + b <= 0, a * x + b >= 1], [0, 1], 2 * a * x + b),
    "log": lambda x, a, b: 1 / x,
    "logistic": lambda x, a, b: _bell(x),
    "mish": lambda x, a, b: _mish(x),
    "pow": lambda x, a, b: a * b * np.float_power(x, b - 1) if b else 0,
    "relu": lambda x, a, b: np.where(x > 0, 1, a),
    "soft_relu": lambda x, a, b: logistic(a * x),
    "sqrt": lambda x, a, b: 0.5 / np.sqrt(x),
    "square": lambda x, a, b: 2 * x,
    "swish": lambda x, a, b: logistic(a * x) + gated(a * x, _bell(a * x)) if a else 0.5,
    "tanh": lambda x, a, b: np.cosh(x) ** -2.0,
    "atan": lambda x, a, b: 1 / (1 + x * x),
    "cos": lambda x, a, b: -np.sin(x),
    "erf": lambda x, a, b: np.exp(-x * x) * 2 / math.sqrt(math.pi),
    "expm1": lambda x, a, b: np.exp(x),
    "log1p": lambda x, a, b: 1 / (1 + x),
    "sin": lambda x, a, b: np.cos(x),
    "tan": lambda x, a, b: np.cos(x) ** -2.0,
    "asin": lambda x, a, b: 1 / np.sqrt(1 - x * x),
    "acos": lambda x, a, b: -1 / np.sqrt(1 - x * x),
    "sinh": lambda x, a, b: np.cosh(x),
    "cosh": lambda x, a, b: np.sinh(x),
    "asinh": lambda x, a, b: 1 / np.hypot(x, 1),
    "acosh": lambda x, a, b: 1 / np.sinh(np.arccosh(x)),
    "atanh": lambda x, a, b: 1 / (1 - x * x),
    "cbrt": lambda x, a, b: abs(x) ** (-2 / 3) / 3,
    "logb": lambda x, a, b: 0,
    "exp2": lambda x, a, b: np.exp2(x) * math.log(2),
    "log2": lambda x, a, b: 1 / x / math.log(2),
    "log10": lambda x, a, b: 1 / x / math.log(10),
    **dict.fromkeys(WHOLE, lambda x, a, b: 0),
}
_OF_RESULT: dict[str, Derivative] = {
    "clip_v2": _OF_SOURCE["clip_v2"],
    "elu": lambda y, a, b: np.where(y > 0, 1, y + a),
    "exp": lambda y, a, b: y,
    "logistic": lambda y, a, b: y * (1 - y),
    "relu": _OF_SOURCE["relu"],
    "sqrt": lambda y, a, b: 0.5 / y,
    "tanh": lambda y, a, b: 1 - y * y,
}
_PIECEWISE_FLAT = {"abs", "clip", "clip_v2", "hardsigmoid", "hardswish", "relu", *WHOLE}  # even inf stops there


@compute.register
def _eltwise(op: EltwiseBackward, read: Operands) -> Array:
    rule = (_OF_RESULT if op.from_result else _OF_SOURCE)[op.algorithm]
    derivative = np.asarray(rule(read(op.at).astype(np.float64), op.alpha, op.beta), np.float64)
    return gated(read(op.diff_dst), derivative) if op.algorithm in _PIECEWISE_FLAT else read(op.diff_dst) * derivative


@compute.register
def _binary(op: BinaryBackward, read: Operands) -> Array:
    own, other, diff = (read(operand).astype(np.float64) for operand in (op.own, op.other, op.diff_dst))
    match op.rule:
        case "divisor":
            return np.asarray(-diff * other / own / own)
        case "base":
            return np.where(other == 0, 0, diff * other * np.float_power(own, other - 1))
        case "exponent":
            return np.where((other == 0) & (own >= 0), 0, diff * np.float_power(other, own) * np.log(other))
        case "mod" | "fmod":
            return np.asarray(-diff * binary(other, own, "floor_div" if op.rule == "mod" else "trunc_div"))
        case "rise" | "run":
            slope = np.where(other == 0, 0, other / np.hypot(own, other) / np.hypot(own, other))
            return np.asarray(diff * slope if op.rule == "rise" else -diff * slope)
        case "hypot":
            return np.asarray(diff * np.where(own == 0, 0, own / np.hypot(own, other)))
        case "copysign":
            return gated(diff, np.nan_to_num(np.sign(own)) * np.copysign(1, other))
        case "ldexp":
            return binary(diff, other, "ldexp")
        case "prelu src":
            return np.where(own > 0, diff, diff * other)
        case "prelu weights":
            return np.where(other > 0, 0, diff * other)
    loses = own < other if op.rule == "max" else own > other
    return np.select([loses, own == other], [0, diff / 2], diff)
