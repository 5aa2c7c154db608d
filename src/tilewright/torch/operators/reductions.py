"""Reductions, softmax and running sums."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.core.dtypes import BOOL, F32, F64, S64
from tilewright.ops.numpy.shapes import at_least
from tilewright.ops.numpy.statistics import variance
from tilewright.ops.shapes import reshaped
from tilewright.torch.operators.promotion import cast, promoted, rounded, stored, wide
from tilewright.torch.operators.rule import AtenContext, need, need_cpu, need_floats, rule, type_of

Axes = int | Sequence[int] | None


def _axes(x: Any, dim: Axes) -> tuple[int, ...]:
    """To torch, an empty list is all of them, and a scalar has an axis 0."""
    if isinstance(dim, int):
        return (dim,) if x.ndim else ()
    return tuple(dim if dim and x.ndim else range(x.ndim))


@rule("sum", ignores="dtype", algorithm="sum")
@rule("prod", ignores="dtype", algorithm="mul")
@rule("amax max.default", algorithm="max")
@rule("amin min.default", algorithm="min")
def _reduce(ctx: AtenContext, x: Any, /, dim: Axes = None, keepdim: bool = False, *, algorithm: str) -> Any:
    return stored(ctx.dtype, tw.reduce, promoted(x, ctx.dtype), algorithm, _axes(x, dim), keepdims=keepdim)


@rule("mean", ignores="dtype")
def _mean(ctx: AtenContext, x: Any, /, dim: Axes = None, keepdim: bool = False) -> Any:
    """Unlike a sum, it does not round its terms to a 16-bit `dtype`."""
    need_floats(ctx)
    return tw.reduce(promoted(x, wide(ctx.dtype)), "mean", _axes(x, dim), keepdims=keepdim, dtype=ctx.dtype)


@rule("any", function=np.any)
@rule("all", function=np.all)
def _truth(ctx: AtenContext, x: Any, /, dim: Axes = None, keepdim: bool = False, *, function: Any) -> Any:
    axes = () if dim == [] else _axes(x, dim)  # here an empty list is none of them
    return cast(function(cast(x, BOOL), axes, keepdims=keepdim), ctx.dtype)


@rule("argmax argmin")
def _position(ctx: AtenContext, x: Any, /, dim: int | None, keepdim: bool) -> Any:
    need(type_of(x) is not BOOL, "a search among numbers")
    return tw.reduce(rounded(x), ctx.name, _axes(x, dim), keepdims=keepdim, dtype=S64)


@rule("max.dim min.dim")
def _with_position(ctx: AtenContext, x: Any, /, dim: int, keepdim: bool) -> Any:
    position = tw.reduce(x, f"arg{ctx.name}", _axes(x, dim), keepdims=keepdim, dtype=S64)
    return _reduce(ctx, x, dim, keepdim, algorithm=ctx.name), position


def _moments(ctx: AtenContext, x: Any, dim: Axes, correction: Any) -> tuple[Any, Any]:
    """The variance and the mean. On the CPU torch works in f64, so the squares of an f32 do not overflow."""
    need(type_of(x).is_float, "a variance of floats")
    need(correction is None or isinstance(correction, int | float), "a fixed correction")
    axes, real = _axes(x, dim), F64 if ctx.is_on_cpu else wide(ctx.dtype)
    mean = tw.reduce(x, "mean", axes, keepdims=True, dtype=real)
    spread = variance(x, mean, axes, 1 if correction is None else correction if correction % 1 else int(correction))
    return reshaped(spread, ctx.shape), reshaped(mean, ctx.shape)


@rule("var_mean.correction", ignores="keepdim")
def _var_mean(ctx: AtenContext, x: Any, /, dim: Axes, correction: Any) -> Any:
    return [cast(moment, ctx.dtype) for moment in _moments(ctx, x, dim, correction)]


@rule("var.correction", ignores="keepdim")
def _var(ctx: AtenContext, x: Any, /, dim: Axes, correction: Any) -> Any:
    return _var_mean(ctx, x, dim, correction)[0]


@rule("std_mean.correction", ignores="keepdim")
def _std_mean(ctx: AtenContext, x: Any, /, dim: Axes, correction: Any) -> Any:
    spread, mean = _moments(ctx, x, dim, correction)
    return tw.eltwise(spread, "sqrt", dtype=ctx.dtype), cast(mean, ctx.dtype)


@rule("std.correction", ignores="keepdim")
def _std(ctx: AtenContext, x: Any, /, dim: Axes, correction: Any) -> Any:
    return _std_mean(ctx, x, dim, correction)[0]


@rule("cumsum", ignores="dtype")
def _cumsum(ctx: AtenContext, x: Any, /, dim: int) -> Any:
    need(ctx.dtype is not BOOL, "a sum of numbers")
    return reshaped(stored(ctx.dtype, tw.cumsum, at_least(1, promoted(x, ctx.dtype)), dim), ctx.shape)


@rule("cumprod", ignores="dtype")
def _cumprod(ctx: AtenContext, x: Any, /, dim: int) -> Any:
    """Torch keeps a product of f32 in f64."""
    need(ctx.dtype is not BOOL, "a product of numbers")
    need_cpu(ctx)
    kept = F64 if ctx.dtype is F32 else wide(ctx.dtype)
    return reshaped(cast(np.cumprod(cast(cast(x, ctx.dtype), kept), dim), ctx.dtype), ctx.shape)


@rule("_softmax", operation=tw.softmax)
@rule("_log_softmax", operation=tw.log_softmax)
def _softmax(ctx: AtenContext, x: Any, /, dim: int, half_to_float: bool, *, operation: Any) -> Any:
    need(type_of(x).is_float and not (half_to_float and ctx.is_on_cpu), "a softmax of floats")
    return reshaped(operation(at_least(1, x), dim, dtype=ctx.dtype), ctx.shape)


@rule("_safe_softmax", ignores="dtype")
def _safe_softmax(ctx: AtenContext, x: Any, /, dim: int) -> Any:
    need_floats(ctx)
    return reshaped(tw.softmax(at_least(1, promoted(x, ctx.dtype)), dim, inf_as_zero=True, dtype=ctx.dtype), ctx.shape)
