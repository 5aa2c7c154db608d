"""Elementary functions and activations."""

import math
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.core.dtypes import BOOL, F32, F64
from tilewright.ops.special import digamma, erfc, inverse_erf, log_gamma
from tilewright.torch.operators.arithmetic import clamp, times, where
from tilewright.torch.operators.promotion import cast, fitted, promoted, rounded, stored, wide
from tilewright.torch.operators.rule import AtenContext, need, need_floats, rule, type_of

_ELEMENTARY = "exp exp2 expm1 log log2 log10 log1p sqrt erf sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
_GELUS = {"none": "gelu_erf", "tanh": "gelu_tanh"}


@rule(f"{_ELEMENTARY} abs relu sigmoid")
@rule("neg", settings=("linear", -1))
@rule("reciprocal", settings=("pow", 1, -1))
def _eltwise(ctx: AtenContext, x: Any, /, *, settings: tuple[Any, ...] = ()) -> Any:
    need(ctx.dtype is not BOOL, "a function of numbers")
    return stored(ctx.dtype, tw.eltwise, promoted(x, ctx.dtype), *settings or [ctx.name])


@rule("erfc", function=erfc)
@rule("erfinv", function=inverse_erf)
@rule("lgamma", function=log_gamma)
@rule("digamma", function=digamma)
def _special(ctx: AtenContext, x: Any, /, *, function: Any) -> Any:
    need(ctx.dtype is not F64, "its form for floats of up to 32 bits")
    return cast(function(cast(promoted(x, ctx.dtype), F32)), ctx.dtype)


@rule("deg2rad rad2deg sinc")
def _as_in_numpy(ctx: AtenContext, x: Any, /) -> Any:
    return cast(getattr(np, ctx.name)(cast(x, wide(ctx.dtype))), ctx.dtype)


@rule("signbit")
def _sign_bit(ctx: AtenContext, x: Any, /) -> Any:
    return np.signbit(x) if type_of(x).is_float else x < 0


@rule("angle")
def _angle(ctx: AtenContext, x: Any, /) -> Any:
    x = cast(x, ctx.dtype)
    return tw.select(x == x, tw.select(x < 0, math.pi, 0.0, dtype=ctx.dtype), x)


@rule("frexp")
def _frexp(ctx: AtenContext, x: Any, /) -> Any:
    need_floats(ctx, x)
    mantissa, exponent = np.frexp(cast(rounded(x), wide(ctx.dtype)))
    return cast(mantissa, ctx.dtype), exponent


@rule("round.decimals")
def _round_to(ctx: AtenContext, x: Any, /, decimals: int) -> Any:
    need_floats(ctx)
    return cast(np.round(cast(rounded(x), wide(ctx.dtype)), decimals), ctx.dtype)


@rule("ceil floor round.default trunc")
def _round(ctx: AtenContext, x: Any, /) -> Any:
    need(ctx.dtype is not BOOL, "a function of numbers")
    return tw.eltwise(rounded(x), ctx.name, dtype=ctx.dtype)


@rule("sign")
def _sign(ctx: AtenContext, x: Any, /) -> Any:
    """It is 0 for NaN, and for -0."""
    x = rounded(x)
    return tw.binary(x > 0, x < 0, "sub", dtype=ctx.dtype)


@rule("isnan")
def _isnan(ctx: AtenContext, x: Any, /) -> Any:
    return np.isnan(x)


@rule("hardtanh")
def _hardtanh(ctx: AtenContext, x: Any, /, min_val: Any, max_val: Any) -> Any:
    need(ctx.dtype is not BOOL, "a function of numbers")
    return clamp(ctx, x, min_val, max_val)


def _ramp(ctx: AtenContext, x: Any) -> Any:
    """From 0 at -3 to 1 at 3, and exactly so."""
    need_floats(ctx)
    return tw.eltwise(tw.binary(x, 3, "add", dtype=wide(ctx.dtype)), "clip", 0, 6) * (1 / 6)


@rule("hardsigmoid")
def _hardsigmoid(ctx: AtenContext, x: Any, /) -> Any:
    return cast(_ramp(ctx, x), ctx.dtype)


@rule("hardswish")
def _hardswish(ctx: AtenContext, x: Any, /) -> Any:
    return tw.binary(x, _ramp(ctx, x), "mul", dtype=ctx.dtype)


@rule("silu", algorithm="swish")
@rule("mish", algorithm="mish")
def _gated(ctx: AtenContext, x: Any, /, *, algorithm: str) -> Any:
    """Ours give the limit at -inf. Torch multiplies it by a gate of 0."""
    need_floats(ctx)
    return tw.select(x == -math.inf, math.nan, tw.eltwise(x, algorithm))


@rule("silu_backward", algorithm="swish")
@rule("mish_backward", algorithm="mish")
def _gated_backward(ctx: AtenContext, diff: Any, x: Any, /, *, algorithm: str) -> Any:
    """Likewise at both infinities, which `x - x` turns to NaN."""
    return tw.backward.eltwise(diff, x, algorithm)[0] - (x - x)


def _gelu_algorithm(approximate: str) -> str:
    need(approximate in _GELUS, "the exact form, or that with tanh")
    return _GELUS[approximate]


@rule("gelu")
def _gelu(ctx: AtenContext, x: Any, /, approximate: str) -> Any:
    return _gated(ctx, x, algorithm=_gelu_algorithm(approximate))


@rule("gelu_backward")
def _gelu_backward(ctx: AtenContext, diff: Any, x: Any, /, approximate: str) -> Any:
    return _gated_backward(ctx, diff, x, algorithm=_gelu_algorithm(approximate))


@rule("_prelu_kernel")
def _prelu(ctx: AtenContext, x: Any, slopes: Any, /) -> Any:
    need_floats(ctx)
    return tw.prelu(x, slopes, dtype=ctx.dtype)


@rule("leaky_relu")
def _leaky_relu(ctx: AtenContext, x: Any, /, negative_slope: Any) -> Any:
    need_floats(ctx)
    slope = fitted(negative_slope, wide(ctx.dtype))
    return tw.eltwise(x, "relu", slope) if isinstance(slope, float) and slope else _prelu(ctx, x, slope)


@rule("elu")
def _elu(ctx: AtenContext, x: Any, /, alpha: float, scale: float) -> Any:
    need_floats(ctx)
    alpha, scale = fitted(alpha, wide(ctx.dtype)), fitted(scale, wide(ctx.dtype))
    return cast(times(ctx, tw.eltwise(x, "elu", alpha), scale), ctx.dtype)


@rule("softplus")
def _softplus(ctx: AtenContext, x: Any, /, beta: float, threshold: float) -> Any:
    need_floats(ctx)
    is_linear = tw.binary(times(ctx, x, beta), threshold, "gt", dtype=BOOL)
    return tw.select(is_linear, x, tw.eltwise(x, "soft_relu", beta))


def _is_below(ctx: AtenContext, x: Any, threshold: Any) -> Any:
    need(ctx.dtype is not BOOL, "a function of numbers")
    bound = fitted(threshold, wide(ctx.dtype) if ctx.dtype.is_float else ctx.dtype)
    return tw.binary(x, bound, "le", dtype=BOOL)


@rule("threshold")
def _threshold(ctx: AtenContext, x: Any, /, threshold: Any, value: Any) -> Any:
    return where(ctx, _is_below(ctx, rounded(x), threshold), fitted(value, ctx.dtype), x)


@rule("threshold_backward")
def _threshold_backward(ctx: AtenContext, diff: Any, x: Any, /, threshold: Any) -> Any:
    return where(ctx, _is_below(ctx, x, threshold), 0, diff)
