"""The eltwise and binary algorithms."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.core.arrays import Array
from tilewright.reference.numbers import is_exact


def gated(x: Array, gate: Array) -> Array:
    """Every gate here closes faster than x grows, so the limit of inf * 0 is 0."""
    return np.where(gate == 0, 0, x * gate)


def logistic(x: Array) -> Any:
    return np.exp(np.minimum(x, 0)) / (1 + np.exp(-abs(x)))


def normal_cdf(x: Array) -> Array:
    return np.asarray(np.frompyfunc(math.erfc, 1, 1)(-x / math.sqrt(2)), np.float64) / 2


def _gelu_tanh(x: Array) -> Array:
    u = math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)
    return gated(x, logistic(2 * u))  # (1 + tanh(u)) / 2, which as written cancels for negative u


_ELTWISE: dict[str, Callable[[Array, float, float], Any]] = {
    "abs": lambda x, a, b: abs(x),
    "clip": np.clip,
    "clip_v2": np.clip,
    "elu": lambda x, a, b: np.where(x > 0, x, a * np.expm1(x)),
    "gelu_erf": lambda x, a, b: gated(x, normal_cdf(x)),
    "gelu_tanh": lambda x, a, b: _gelu_tanh(x),
    "hardsigmoid": lambda x, a, b: np.clip(a * x + b, 0, 1),
    "hardswish": lambda x, a, b: gated(x, np.clip(a * x + b, 0, 1)),
    "linear": lambda x, a, b: a * x + b,
    "logistic": lambda x, a, b: logistic(x),
    "mish": lambda x, a, b: gated(x, np.tanh(np.logaddexp(0, x))),
    # With a scalar exponent of 0.5 NumPy takes a square root, which differs from C's pow at -inf.
    "pow": lambda x, a, b: a * np.float_power(x, b),
    "relu": lambda x, a, b: np.where(x > 0, x, a * x) if a else np.maximum(x, 0),
    "soft_relu": lambda x, a, b: np.logaddexp(0, a * x) / a,
    "square": lambda x, a, b: x * x,
    "swish": lambda x, a, b: gated(x, logistic(a * x)) if a else x / 2,
    "erf": lambda x, a, b: np.asarray(np.frompyfunc(math.erf, 1, 1)(x), np.float64),
    "logb": lambda x, a, b: np.where(np.isfinite(x) & (x != 0), np.frexp(x)[1] - 1, np.log2(abs(x))),
    "isnan": lambda x, a, b: np.isnan(x).astype(np.int64),
}
_IN_NUMPY = """acos acosh asin asinh atan atanh cbrt ceil cos cosh exp exp2 expm1 floor log log10 log1p log2 round
sign sin sinh sqrt tan tanh trunc"""
_ELTWISE |= {name: functools.partial(lambda name, x, *_: getattr(np, name)(x), name) for name in _IN_NUMPY.split()}
WHOLE = {"ceil", "floor", "isnan", "round", "sign", "trunc"}
_KEEP_INTEGERS = {"abs", "clip", "clip_v2", "linear", "relu", "square", *WHOLE}


def _power(a: Array, b: Array) -> Any:
    if not (is_exact(a) and is_exact(b)):
        return np.float_power(a, b)
    return np.where((b < 0) & (abs(a) != 1), 0, np.power(a, np.where(b < 0, b % 2, b)))


def _trunc_div(a: Array, b: Array) -> Any:
    whole = np.floor_divide(a - np.fmod(a, b), b)
    if is_exact(whole):
        return whole
    return np.where(np.isnan(whole), a / b, np.copysign(np.floor_divide(abs(a), abs(b)), a / b))


_BINARY: dict[str, Callable[[Array, Array], Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "ge", "gt", "le", "lt", "eq", "ne")},
    "div": np.true_divide,
    **{name: getattr(np, name) for name in ("atan2", "hypot", "copysign", "gcd")},
    "ldexp": lambda a, b: np.where(np.isnan(b), b, np.ldexp(a, np.clip(b, -9999, 9999).astype(np.int32))),
    "max": np.maximum,
    "min": np.minimum,
    "pow": _power,
    "floor_div": np.floor_divide,
    "trunc_div": _trunc_div,
    "mod": np.mod,
    "fmod": np.fmod,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,
    "shr": np.right_shift,
}


def eltwise(x: Array, algorithm: str, alpha: float, beta: float) -> Array:
    if is_exact(x) and algorithm in _KEEP_INTEGERS:
        a, b = alpha, beta
        if algorithm in ("clip", "clip_v2"):
            a, b = max(a, -(2**63)), min(b, 2**63 - 1)
            fits = a <= b
        else:
            a, b = {"linear": (a, b), "relu": (a, 0)}.get(algorithm, (0, 0))
            fits = abs(a) < 2**31 and abs(b) <= 2**53
        if fits and a % 1 == b % 1 == 0:
            return np.asarray(_ELTWISE[algorithm](x, int(a), int(b)))
    return np.asarray(_ELTWISE[algorithm](np.asarray(x, np.float64), alpha, beta))


def binary(a: Array, b: Array, algorithm: str) -> Array:
    result = np.asarray(_BINARY[algorithm](a, b))
    return result.astype(np.int64) if result.dtype == np.bool else result


def select(condition: Array, a: Array, b: Array) -> Array:
    return np.where(condition != 0, a, b)


def prelu(x: Array, slope: Array) -> Array:
    return np.where(x > 0, x, slope * x)
