"""Elementary functions and activations."""

import math
from typing import Any

import tilewright.api.operations as tw
from tilewright.api import backward
from tilewright.core.dtypes import BOOL
from tilewright.torch.operators.arithmetic import clamp, times, where
from tilewright.torch.operators.promotion import cast, fitted, promoted, settled, stored, wide
from tilewright.torch.operators.rule import AtenContext, need, need_floats, rule

_ELEMENTARY = "exp exp2 expm1 log log2 log10 log1p sqrt erf sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
_GELUS = {"none": "gelu_erf", "tanh": "gelu_tanh"}


@rule("neg", settings=("linear", -1))
@rule("reciprocal", settings=("pow", 1, -1))
def _eltwise(call: AtenContext, x: Any, /, *, settings: tuple[Any, ...]) -> Any:
    need(call.dtype is not BOOL, "a function of numbers")
    return stored(call.dtype, tw.eltwise, promoted(x, call.dtype), *settings)


for _name in *_ELEMENTARY.split(), "abs", "relu", "sigmoid":
    rule(_name, settings=(_name,))(_eltwise)


@rule("ceil", algorithm="ceil")
@rule("floor", algorithm="floor")
@rule("round", algorithm="round")
@rule("trunc", algorithm="trunc")
def _round(call: AtenContext, x: Any, /, *, algorithm: str) -> Any:
    need(call.dtype is not BOOL, "a function of numbers")
    return tw.eltwise(settled(x), algorithm, dtype=call.dtype)


@rule("sign")
def _sign(call: AtenContext, x: Any, /) -> Any:
    """It is 0 for NaN, and for -0."""
    x = settled(x)
    return tw.binary(x > 0, x < 0, "sub", dtype=call.dtype)


@rule("isnan")
def _isnan(call: AtenContext, x: Any, /) -> Any:
    return tw.binary(x, x, "ne", dtype=BOOL)


@rule("hardtanh")
def _hardtanh(call: AtenContext, x: Any, /, min_val: Any, max_val: Any) -> Any:
    need(call.dtype is not BOOL, "a function of numbers")
    return clamp(call, x, min_val, max_val)


def _ramp(call: AtenContext, x: Any) -> Any:
    """From 0 at -3 to 1 at 3, and exactly so."""
    need_floats(call)
    return tw.eltwise(tw.binary(x, 3, "add", dtype=wide(call.dtype)), "clip", 0, 6) * (1 / 6)


@rule("hardsigmoid")
def _hardsigmoid(call: AtenContext, x: Any, /) -> Any:
    return cast(_ramp(call, x), call.dtype)


@rule("hardswish")
def _hardswish(call: AtenContext, x: Any, /) -> Any:
    return tw.binary(x, _ramp(call, x), "mul", dtype=call.dtype)


@rule("silu", algorithm="swish")
@rule("mish", algorithm="mish")
def _gated(call: AtenContext, x: Any, /, *, algorithm: str) -> Any:
    """Ours give the limit at -inf. Torch multiplies it by a gate of 0."""
    need_floats(call)
    return tw.select(x == -math.inf, math.nan, tw.eltwise(x, algorithm))


@rule("silu_backward", algorithm="swish")
@rule("mish_backward", algorithm="mish")
def _gated_backward(call: AtenContext, diff: Any, x: Any, /, *, algorithm: str) -> Any:
    """Likewise at both infinities, which `x - x` turns to NaN."""
    return backward.eltwise(diff, x, algorithm)[0] - (x - x)


def _gelu_algorithm(approximate: str) -> str:
    need(approximate in _GELUS, "the exact form, or that with tanh")
    return _GELUS[approximate]


@rule("gelu")
def _gelu(call: AtenContext, x: Any, /, approximate: str) -> Any:
    return _gated(call, x, algorithm=_gelu_algorithm(approximate))


@rule("gelu_backward")
def _gelu_backward(call: AtenContext, diff: Any, x: Any, /, approximate: str) -> Any:
    return _gated_backward(call, diff, x, algorithm=_gelu_algorithm(approximate))


@rule("_prelu_kernel")
def _prelu(call: AtenContext, x: Any, slopes: Any, /) -> Any:
    need_floats(call)
    return tw.prelu(x, slopes, dtype=call.dtype)


@rule("leaky_relu")
def _leaky_relu(call: AtenContext, x: Any, /, negative_slope: Any) -> Any:
    need_floats(call)
    slope = fitted(negative_slope, wide(call.dtype))
    return tw.eltwise(x, "relu", slope) if isinstance(slope, float) and slope else _prelu(call, x, slope)


@rule("elu")
def _elu(call: AtenContext, x: Any, /, alpha: float, scale: float) -> Any:
    need_floats(call)
    alpha, scale = fitted(alpha, wide(call.dtype)), fitted(scale, wide(call.dtype))
    return cast(times(call, tw.eltwise(x, "elu", alpha), scale), call.dtype)


@rule("softplus")
def _softplus(call: AtenContext, x: Any, /, beta: float, threshold: float) -> Any:
    need_floats(call)
    is_linear = tw.binary(times(call, x, beta), threshold, "gt", dtype=BOOL)
    return tw.select(is_linear, x, tw.eltwise(x, "soft_relu", beta))


def _is_below(call: AtenContext, x: Any, threshold: Any) -> Any:
    need(call.dtype is not BOOL, "a function of numbers")
    bound = fitted(threshold, wide(call.dtype) if call.dtype.is_float else call.dtype)
    return tw.binary(x, bound, "le", dtype=BOOL)


@rule("threshold")
def _threshold(call: AtenContext, x: Any, /, threshold: Any, value: Any) -> Any:
    return where(call, _is_below(call, settled(x), threshold), fitted(value, call.dtype), x)


@rule("threshold_backward")
def _threshold_backward(call: AtenContext, diff: Any, x: Any, /, threshold: Any) -> Any:
    return where(call, _is_below(call, x, threshold), 0, diff)
