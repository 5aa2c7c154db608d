"""Gathering and scattering by tensors of indices, and by masks."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.compiler.tracing.traced import Traced
from tilewright.core.dims import Dim, product
from tilewright.core.dtypes import BOOL, S32, S64, U8
from tilewright.ops.numpy.indexing import Picked, fitting, parse
from tilewright.ops.numpy.shapes import at_least, broadcast_to
from tilewright.ops.shapes import flattened, reshaped
from tilewright.ops.tracing import non_negative
from tilewright.torch.operators.arithmetic import times
from tilewright.torch.operators.promotion import HALVES, cast, fitted, stored
from tilewright.torch.operators.rule import AtenContext, need, need_cpu, rule, type_of

Write = Callable[[Any, Any, str], Any]  # from a tensor, updates and an algorithm to a new tensor
_ALL = slice(None)
_COMBINATIONS = {None: "set", "add": "add", "multiply": "mul"}
_REDUCTIONS = {"sum": "add", "mean": "add", "prod": "mul", "amax": "max", "amin": "min"}


def _integers(indices: Any) -> Any:
    need(type_of(indices) in (S32, S64), "indexing by int32 or int64")
    return indices


def checked(indices: Any, extent: Dim) -> Any:
    """For the operators that do not count a negative index from the end."""
    return non_negative(_integers(indices), extent, S64)


def _alike(ctx: AtenContext, values: Any) -> Any:
    need(type_of(values) is ctx.dtype, "values of the tensor's type")
    return values


@rule("index_select")
def _index_select(ctx: AtenContext, x: Any, /, dim: int, index: Any) -> Any:
    need(index.ndim <= 1, "a list of indices")
    x = at_least(1, x)
    return reshaped(tw.gather(x, checked(index, x.shape[dim]), dim), ctx.shape)


@rule("gather", ignores="sparse_grad")
def _gather(ctx: AtenContext, x: Any, /, dim: int, index: Any) -> Any:
    if 0 in ctx.shape:  # then torch looks at nothing else
        return tw.broadcast_to(0, ctx.shape, dtype=ctx.dtype)
    x = at_least(1, x)
    return reshaped(tw.gather_elements(x, checked(at_least(1, index), x.shape[dim]), dim), ctx.shape)


def _scattered(dim: int, index: Any, x: Any, updates: Any, algorithm: str) -> Any:
    if 0 in index.shape:
        return x
    whole, index = at_least(1, x), at_least(1, index)
    if isinstance(updates, Traced) and updates.ndim:
        updates = updates[tuple(slice(0, size) for size in index.shape)]
    else:
        updates = tw.broadcast_to(fitted(updates, type_of(x)), index.shape, dtype=x.dtype)
    arguments = whole, checked(index, whole.shape[dim]), updates, dim, algorithm
    result = (
        tw.scatter_elements(*arguments) if algorithm == "set" else stored(type_of(x), tw.scatter_elements, *arguments)
    )
    return reshaped(result, x.shape)


def _scattering(ctx: AtenContext, dim: int, index: Any, updates: Any) -> Write:
    """An index that was expanded from a list picks whole slices, which are written a vector at a time."""
    axes = enumerate(zip(ctx.example(2).stride(), index.shape, ctx.shape))
    is_list = all(axis == dim % index.ndim or (ctx.sizes.dim(step), m) == (0, n) for axis, (step, m, n) in axes)
    if (
        is_list
        and index.ndim > 1
        and 0 not in index.shape
        and np.shape(updates) == index.shape
        and ctx.dtype not in HALVES
    ):
        first = tuple(_ALL if axis == dim % index.ndim else 0 for axis in range(index.ndim))
        return functools.partial(_put_along, dim, index[first])
    return functools.partial(_scattered, dim, index)


@rule("scatter")
@rule("scatter_add", reduce="add")
def _scatter(ctx: AtenContext, x: Any, dim: int, index: Any, updates: Any, /, reduce: str | None = None) -> Any:
    need(reduce in _COMBINATIONS, "a sum or a product")
    return _scattering(ctx, dim, index, updates)(x, updates, _COMBINATIONS[reduce])


def _reduced(write: Write, x: Any, updates: Any, reduce: str, include_self: bool) -> Any:
    need(reduce in _REDUCTIONS, "a sum, a product, a mean or an extreme")
    algorithm, dtype = _REDUCTIONS[reduce], type_of(x)
    if not include_self:
        least, greatest = (-math.inf, math.inf) if dtype.is_float else dtype.limits
        x = write(x, {"add": 0, "mul": 1, "max": least, "min": greatest}[algorithm], "set")
    result = write(x, updates, algorithm)
    if reduce != "mean":
        return result
    counts = np.maximum(write(tw.broadcast_to(int(include_self), x.shape, dtype=S64), 1, "add"), 1)
    return stored(dtype, tw.binary, result, counts, "div" if dtype.is_float else "floor_div")


@rule("scatter_reduce")
def _scatter_reduce(
    ctx: AtenContext, x: Any, /, dim: int, index: Any, src: Any, reduce: str, include_self: bool
) -> Any:
    need_cpu(ctx)
    return _reduced(_scattering(ctx, dim, index, src), x, _alike(ctx, src), reduce, include_self)


@rule("max_unpool2d max_unpool3d", ignores="stride padding")
def _max_unpool(ctx: AtenContext, x: Any, /, indices: Any, output_size: Sequence[Dim]) -> Any:
    x, indices = (flattened(item, -len(output_size)) for item in (x, indices))
    zeros = tw.broadcast_to(0, (*x.shape[:-1], product(output_size)), dtype=ctx.dtype)
    return reshaped(_scattered(-1, indices, zeros, x, "set"), ctx.shape)


@rule("adaptive_max_pool2d_backward", depth=2)
@rule("adaptive_max_pool3d_backward", depth=3)
def _adaptive_max_pool_backward(ctx: AtenContext, diff: Any, x: Any, /, indices: Any, *, depth: int) -> Any:
    diff, x, indices = (flattened(item, -depth) for item in (diff, x, indices))
    return reshaped(_scattered(-1, indices, np.zeros_like(x), diff, "add"), ctx.shape)


def _picked(x: Any, indices: Sequence[Any]) -> Picked:
    return parse(x, [_ALL if entry is None else _integers(entry) for entry in indices]).picked()


@rule("index.Tensor _unsafe_index")
def _index(ctx: AtenContext, x: Any, /, indices: Sequence[Any]) -> Any:
    return _picked(x, indices).read()


@rule("index_put _unsafe_index_put")
def _index_put(ctx: AtenContext, x: Any, /, indices: Sequence[Any], values: Any, accumulate: bool) -> Any:
    given, values = [entry for entry in indices if entry is not None], _alike(ctx, values)
    has_mask = any(type_of(entry) in (BOOL, U8) for entry in given)
    if accumulate or (has_mask and values.ndim):
        need_cpu(ctx)
    if not has_mask:
        picked = _picked(x, indices)
        return picked.updated(fitting(values, picked.indices[0].ndim), "add" if accumulate else "set")
    result = tw.broadcast_to(x, ctx.shape)
    index: Any = tuple(_ALL if each is None else cast(each, BOOL) if type_of(each) is U8 else each for each in indices)
    if accumulate:
        np.add.at(result, index, values)
    else:
        result[index] = values
    return result


def _put_along(dim: int, index: Any, x: Any, updates: Any, algorithm: str, may_wrap: bool = False) -> Any:
    """To the slices at a list of positions. A scalar counts as a vector."""
    need(index.ndim <= 1, "a list of indices")
    whole, index = at_least(1, x), flattened(index)
    picked = _picked(whole, [*[None] * (dim % whole.ndim), index if may_wrap else checked(index, whole.shape[dim])])
    return reshaped(
        picked.updated(tw.reorder(updates, dtype=x.dtype) if np.isscalar(updates) else updates, algorithm), x.shape
    )


@rule("index_copy")
def _index_copy(ctx: AtenContext, x: Any, /, dim: int, index: Any, source: Any) -> Any:
    return _put_along(dim, index, x, _alike(ctx, source), "set")


@rule("index_fill")
def _index_fill(ctx: AtenContext, x: Any, /, dim: int, index: Any, value: Any) -> Any:
    return _put_along(dim, index, x, fitted(value, ctx.dtype), "set", may_wrap=True)


@rule("index_add")
def _index_add(ctx: AtenContext, x: Any, /, dim: int, index: Any, source: Any, alpha: Any) -> Any:
    need_cpu(ctx)
    return _put_along(dim, index, x, times(ctx, _alike(ctx, source), fitted(alpha, ctx.dtype)), "add")


@rule("index_reduce")
def _index_reduce(
    ctx: AtenContext, x: Any, /, dim: int, index: Any, source: Any, reduce: str, include_self: bool
) -> Any:
    need_cpu(ctx)
    need(reduce != "sum", "a product, a mean or an extreme")
    return _reduced(functools.partial(_put_along, dim, index), x, _alike(ctx, source), reduce, include_self)


@rule("take")
def _take(ctx: AtenContext, x: Any, /, index: Any) -> Any:
    return tw.gather(flattened(x), _integers(index))


@rule("put")
def _put(ctx: AtenContext, x: Any, /, index: Any, source: Any, accumulate: bool) -> Any:
    need(index.size == source.size, "a value for each index")
    flat = _index_put(ctx, flattened(x), [flattened(_integers(index))], flattened(source), accumulate)
    return reshaped(flat, ctx.shape)


def _turns(mask: Any, shape: Sequence[Dim], otherwise: Dim) -> Any:
    """Where the mask holds, the number of earlier places at which it does."""
    need(type_of(mask) is BOOL, "a mask of booleans")
    flat = flattened(broadcast_to(mask, shape))
    return tw.select(flat, np.cumsum(flat) - 1, otherwise, dtype=S64)


@rule("masked_scatter")
def _masked_scatter(ctx: AtenContext, x: Any, /, mask: Any, source: Any) -> Any:
    need_cpu(ctx)
    need(source.size != 0, "a source with elements")
    taken = tw.gather(flattened(_alike(ctx, source)), _turns(mask, ctx.shape, 0))
    return tw.select(mask, reshaped(taken, ctx.shape), x)


@rule("masked_scatter_backward", ignores="sizes")
def _masked_scatter_backward(ctx: AtenContext, diff: Any, /, mask: Any) -> Any:
    """One more place at the end takes what the mask leaves out."""
    need_cpu(ctx)
    count = product(ctx.shape)
    zeros = tw.broadcast_to(0, (count + 1,), dtype=ctx.dtype)
    return reshaped(tw.scatter_elements(zeros, _turns(mask, diff.shape, count), flattened(diff))[:count], ctx.shape)
