"""Gathering and scattering by tensors of indices."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.compiler.tracing.traced import Traced
from tilewright.core.dims import Dim
from tilewright.core.dtypes import BOOL, S32, S64, U8
from tilewright.ops.numpy.indexing import Picked, fitting, parse
from tilewright.ops.numpy.shapes import at_least
from tilewright.ops.shapes import flattened, reshaped
from tilewright.ops.tracing import non_negative
from tilewright.torch.operators.promotion import cast, fitted, stored
from tilewright.torch.operators.rule import AtenContext, need, rule, type_of


def _checked(indices: Any, extent: Dim) -> Any:
    need(type_of(indices) in (S32, S64), "indexing by int32 or int64")
    return non_negative(indices, extent, S64)


@rule("embedding", ignores="padding_idx scale_grad_by_freq sparse")  # which concern the gradient
def _embedding(ctx: AtenContext, weight: Any, indices: Any) -> Any:
    return tw.gather(weight, _checked(indices, weight.shape[0]))


@rule("embedding_dense_backward", ignores="num_weights")
def _embedding_backward(
    ctx: AtenContext, diff: Any, /, indices: Any, padding_idx: Dim, scale_grad_by_freq: bool
) -> Any:
    need(not scale_grad_by_freq, "scale_grad_by_freq=False")
    diff = diff if padding_idx == -1 else tw.select((indices != padding_idx)[..., None], diff, 0)
    return tw.backward.gather(diff, tw.Desc(ctx.shape, ctx.dtype), indices)[0]


@rule("index_select")
def _index_select(ctx: AtenContext, x: Any, /, dim: int, index: Any) -> Any:
    need(x.ndim > 0 and index.ndim <= 1, "a tensor with axes, and a list of indices")
    return reshaped(tw.gather(x, _checked(index, x.shape[dim]), dim), ctx.shape)


@rule("gather", ignores="sparse_grad")
def _gather(ctx: AtenContext, x: Any, /, dim: int, index: Any) -> Any:
    need(x.ndim > 0, "a tensor with axes")
    return tw.gather_elements(x, _checked(index, x.shape[dim]), dim)


@rule("scatter.src scatter.value", algorithm="set")
@rule("scatter_add", algorithm="add")
def _scatter(ctx: AtenContext, x: Any, dim: int, index: Any, updates: Any, /, *, algorithm: str) -> Any:
    need(x.ndim == index.ndim > 0, "a tensor with axes")
    if isinstance(updates, Traced) and updates.ndim:
        updates = updates[tuple(slice(0, size) for size in index.shape)]
    else:
        updates = tw.broadcast_to(fitted(updates, ctx.dtype), index.shape, dtype=ctx.dtype)
    return stored(ctx.dtype, tw.scatter_elements, x, _checked(index, x.shape[dim]), updates, dim, algorithm)


def _picked(x: Any, indices: Sequence[Any]) -> Picked:
    need(all(entry is None or type_of(entry) in (S32, S64) for entry in indices), "indexing by int32 or int64")
    return parse(x, [slice(None) if entry is None else entry for entry in indices]).picked()


@rule("index.Tensor _unsafe_index")
def _index(ctx: AtenContext, x: Any, /, indices: Sequence[Any]) -> Any:
    return _picked(x, indices).read()


@rule("index_put _unsafe_index_put")
def _index_put(ctx: AtenContext, x: Any, /, indices: Sequence[Any], values: Any, accumulate: bool) -> Any:
    need(type_of(values) is ctx.dtype, "values of the tensor's type")
    given = [entry for entry in indices if entry is not None]
    if all(type_of(entry) in (S32, S64) for entry in given):
        picked = _picked(x, indices)
        return picked.updated(fitting(values, picked.indices[0].ndim), "add" if accumulate else "set")
    result = tw.broadcast_to(x, ctx.shape)
    index = tuple(
        slice(None) if entry is None else cast(entry, BOOL) if type_of(entry) is U8 else entry for entry in indices
    )
    if not accumulate:
        result[index] = values
    elif len(given) == 1:  # a mask picks nothing twice
        result[index] += values
    else:
        np.add.at(result, index, values)
    return result


def _along(x: Any, dim: int, index: Any) -> Picked:
    """The slices at a list of positions. A scalar counts as a vector."""
    need(index.ndim <= 1, "a list of indices")
    x = at_least(1, x)
    return _picked(x, [*[None] * (dim % x.ndim), _checked(flattened(index), x.shape[dim])])


@rule("index_copy")
def _index_copy(ctx: AtenContext, x: Any, /, dim: int, index: Any, source: Any) -> Any:
    return reshaped(_along(x, dim, index).updated(source), ctx.shape)
