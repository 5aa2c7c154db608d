"""Reductions, softmax and running sums."""

from collections.abc import Sequence
from typing import Any

import tilewright.api.operations as tw
from tilewright.api.movement import cumsum
from tilewright.api.norms import reduce
from tilewright.core.dims import maximum, product
from tilewright.core.dtypes import BOOL, F64, S64
from tilewright.torch.operators.movement import reshaped
from tilewright.torch.operators.promotion import cast, promoted, settled, stored, wide
from tilewright.torch.operators.rule import AtenContext, need, need_floats, rule, type_of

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
def _reduce(call: AtenContext, x: Any, /, dim: Axes = None, keepdim: bool = False, *, algorithm: str) -> Any:
    return stored(call.dtype, reduce, promoted(x, call.dtype), algorithm, _axes(x, dim), keepdims=keepdim)


@rule("mean", ignores="dtype")
def _mean(call: AtenContext, x: Any, /, dim: Axes = None, keepdim: bool = False) -> Any:
    """Unlike a sum, it does not round its terms to a 16-bit `dtype`."""
    need_floats(call)
    return reduce(promoted(x, wide(call.dtype)), "mean", _axes(x, dim), keepdims=keepdim, dtype=call.dtype)


@rule("any", algorithm="max")
@rule("all", algorithm="min")
def _truth(call: AtenContext, x: Any, /, dim: Axes = None, keepdim: bool = False, *, algorithm: str) -> Any:
    need(dim is None or isinstance(dim, int) or len(dim) > 0, "a list with an axis")
    return cast(reduce(cast(x, BOOL), algorithm, _axes(x, dim), keepdims=keepdim), call.dtype)


@rule("argmax", algorithm="argmax")
@rule("argmin", algorithm="argmin")
def _position(call: AtenContext, x: Any, /, dim: int | None, keepdim: bool, *, algorithm: str) -> Any:
    need(type_of(x) is not BOOL, "a search among numbers")
    return reduce(settled(x), algorithm, _axes(x, dim), keepdims=keepdim, dtype=S64)


@rule("max.dim", algorithm="max")
@rule("min.dim", algorithm="min")
def _best(call: AtenContext, x: Any, /, dim: int, keepdim: bool, *, algorithm: str) -> Any:
    position = reduce(x, f"arg{algorithm}", _axes(x, dim), keepdims=keepdim, dtype=S64)
    return _reduce(call, x, dim, keepdim, algorithm=algorithm), position


def _moments(call: AtenContext, x: Any, dim: Axes, correction: Any) -> tuple[Any, Any]:
    """The variance and the mean. On the CPU torch works in f64, so the squares of an f32 do not overflow."""
    need(type_of(x).is_float, "a variance of floats")
    need(correction is None or (isinstance(correction, int | float) and correction % 1 == 0), "a whole correction")
    axes, real = _axes(x, dim), F64 if call.is_on_cpu else wide(call.dtype)
    mean = reduce(x, "mean", axes, keepdims=True, dtype=real)
    squares = reduce(tw.binary(x, mean, "sub", dtype=real) ** 2, "sum", axes)
    freedom = maximum(product(x.shape[axis] for axis in axes) - (1 if correction is None else int(correction)), 0)
    return reshaped(squares / freedom, call.shape), reshaped(mean, call.shape)


@rule("var_mean.correction", ignores="keepdim")
def _var_mean(call: AtenContext, x: Any, /, dim: Axes, correction: Any) -> Any:
    return [cast(moment, call.dtype) for moment in _moments(call, x, dim, correction)]


@rule("var.correction", ignores="keepdim")
def _var(call: AtenContext, x: Any, /, dim: Axes, correction: Any) -> Any:
    return _var_mean(call, x, dim, correction)[0]


@rule("std.correction", ignores="keepdim")
def _std(call: AtenContext, x: Any, /, dim: Axes, correction: Any) -> Any:
    return tw.eltwise(_moments(call, x, dim, correction)[0], "sqrt", dtype=call.dtype)


@rule("cumsum", ignores="dtype")
def _cumsum(call: AtenContext, x: Any, /, dim: int) -> Any:
    need(call.dtype is not BOOL, "a sum of numbers")
    return stored(call.dtype, cumsum, promoted(x, call.dtype), dim)


@rule("_softmax", operation=tw.softmax)
@rule("_log_softmax", operation=tw.log_softmax)
def _softmax(call: AtenContext, x: Any, /, dim: int, half_to_float: bool, *, operation: Any) -> Any:
    need(type_of(x).is_float and not (half_to_float and call.is_on_cpu), "a softmax of floats")
    return operation(x, dim, dtype=call.dtype)


@rule("_safe_softmax", ignores="dtype")
def _safe_softmax(call: AtenContext, x: Any, /, dim: int) -> Any:
    need_floats(call)
    return tw.softmax(promoted(x, call.dtype), dim, inf_as_zero=True, dtype=call.dtype)
