"""Gathering and scattering by tensors of indices."""

from collections.abc import Sequence
from typing import Any

import tilewright as tw
from tilewright.compiler.tracing.traced import Traced
from tilewright.core.dims import Dim
from tilewright.core.dtypes import S32, S64
from tilewright.ops.numpy.indexing import parse
from tilewright.ops.shapes import reshaped
from tilewright.ops.tracing import non_negative
from tilewright.torch.operators.promotion import fitted, stored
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


@rule("index.Tensor _unsafe_index")
def _index(ctx: AtenContext, x: Any, /, indices: Sequence[Any]) -> Any:
    need(all(entry is None or type_of(entry) in (S32, S64) for entry in indices), "indexing by int32 or int64")
    return parse(x, [slice(None) if entry is None else entry for entry in indices]).picked().read()
