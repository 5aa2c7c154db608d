"""Embeddings, alone and pooled in bags, and their gradients."""

import math
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.core.dims import Dim, Shape
from tilewright.core.dtypes import F64, S64
from tilewright.core.sparse import Sparse
from tilewright.ops.numpy.taking import along_axis
from tilewright.ops.tracing import guarded
from tilewright.primitives.matmul.sparse import Panels
from tilewright.torch.operators.indexing import checked
from tilewright.torch.operators.promotion import cast, wide
from tilewright.torch.operators.rule import AtenContext, need, need_cpu, need_floats, rule, type_of

_SUM, _MEAN, _MAX = range(3)  # torch's numbers for the modes


@rule("embedding", ignores="padding_idx scale_grad_by_freq sparse")  # which concern the gradient
def _embedding(ctx: AtenContext, weight: Any, indices: Any) -> Any:
    return tw.gather(weight, checked(indices, weight.shape[0]))


@rule("embedding_dense_backward", ignores="num_weights")
def _embedding_backward(
    ctx: AtenContext, diff: Any, /, indices: Any, padding_idx: Dim, scale_grad_by_freq: bool
) -> Any:
    need(not scale_grad_by_freq, "scale_grad_by_freq=False")
    diff = diff if padding_idx == -1 else tw.select((indices != padding_idx)[..., None], diff, 0)
    return tw.backward.gather(diff, tw.Desc(ctx.shape, ctx.dtype), indices)[0]


def _bags(offsets: Any, count: Dim) -> Any:
    """The number of the bag that each of `count` indices is in. Those after a closing offset are in one more."""
    return np.searchsorted(cast(offsets, S64), tw.iota(count, dtype=S64), "right") - 1


def _pooled(start: Any, shape: Shape, bags: Any, rows: Any, algorithm: str) -> Any:
    """One more bag at the end takes the rows that are in none."""
    filled = tw.broadcast_to(start, (shape[0] + 1, *shape[1:]), dtype=rows.dtype)
    return along_axis(filled, bags[(..., *[None] * (len(shape) - 1))], 0, "embedding_bag").updated(rows, algorithm)


@rule("_embedding_bag _embedding_bag_forward_only", ignores="scale_grad_by_freq sparse include_last_offset")
def _embedding_bag(
    ctx: AtenContext, weight: Any, indices: Any, offsets: Any, mode: int, per_sample_weights: Any, padding_idx: Dim
) -> Any:
    """The further results serve the gradient: each index's bag, each bag's size, and the indices of the maxima."""
    need_cpu(ctx)
    need_floats(ctx, per_sample_weights)
    need(indices.ndim == 1 and ctx.shape[0] != 0, "a list of indices, in at least one bag")
    need(mode == _SUM or (mode in (_MEAN, _MAX) and per_sample_weights is None), "a weighted sum, a mean or a maximum")
    (count,), size, real = indices.shape, ctx.shape[0], wide(ctx.dtype)
    is_faulty = (offsets[0] != 0) | (offsets[-1] > count) | np.any(offsets[:-1] > offsets[1:])
    offsets = guarded(
        offsets, is_faulty, "embedding_bag: offsets: expected them to rise from 0 to at most the indices' count"
    )
    own, rows = _bags(offsets[:size], count), cast(_embedding(ctx, weight, indices), real)
    bags = tw.select(indices == padding_idx, size, own, dtype=S64)
    sizes = _pooled(0, (size,), bags, np.ones_like(bags), "add")[:size]
    winners = None
    if mode == _MAX:
        result, winners = _maxima(ctx.shape, bags, rows, indices)
    else:
        if padding_idx == -1 and real is not F64:  # torch's quick kernel alone stops at a closing offset
            bags = _bags(offsets, count)
        else:
            offsets = offsets[:size]
        factors = tw.broadcast_to(1 if per_sample_weights is None else per_sample_weights, (count,), dtype=real)
        if padding_idx == -1 and Panels.of(weight.shape, 0).need_no_padding:  # a sparse product then copies no row
            starts = tw.concat([offsets, tw.broadcast_to(count, (1,))], 0, dtype=S64)[: size + 1]
            table = Sparse("csr", (size, weight.shape[0]), factors, starts, checked(indices, weight.shape[0]))
            result = tw.matmul(table, weight, dtype=real)
        else:
            result = _pooled(0, ctx.shape, bags, rows * factors[:, None], "add")[:size]
        result = result / cast(np.maximum(sizes, 1), real)[:, None] if mode == _MEAN else result
    further = (
        cast(x, type_of(wanted))
        if x is not None and x.shape == shape
        else tw.broadcast_to(0, shape, dtype=wanted.dtype)
        for x, wanted, shape in zip((own, sizes, winners), ctx.results[1:], map(ctx.shape_of, (1, 2, 3)))
    )
    return cast(result, ctx.dtype), *further


def _maxima(shape: Shape, bags: Any, rows: Any, indices: Any) -> tuple[Any, Any]:
    """The first of equal rows wins. So does a NaN in a bag's first row, and no later one."""
    count, size = indices.shape[0], shape[0]
    turns = tw.iota(count, dtype=S64)
    is_first = (_pooled(count, (size,), bags, turns, "min")[bags] == turns)[:, None]
    keys = np.where(rows == rows, rows, np.where(is_first, math.inf, -math.inf).astype(rows.dtype))
    is_best = _pooled(-math.inf, shape, bags, keys, "max")[bags] == keys
    won = _pooled(count, shape, bags, np.where(is_best, turns[:, None], count), "min")[:size]
    padded, listed = tw.pad(rows, [(0, 1), (0, 0)]), tw.pad(indices, [(0, 1)])  # an empty bag gives zeros
    return tw.gather_elements(padded, won), tw.gather(listed, won)


@rule("_embedding_bag_backward", ignores="offset2bag num_weights")
def _embedding_bag_backward(
    ctx: AtenContext,
    grad: Any,
    indices: Any,
    offsets: Any,
    bag_size: Any,
    maximum_indices: Any,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: Any,
    padding_idx: Dim,
) -> Any:
    need_cpu(ctx)
    need(not sparse, "a dense gradient")
    size, diff = grad.shape[0], cast(grad, wide(ctx.dtype))
    if mode == _MAX:
        zeros, diff = tw.broadcast_to(0, ctx.shape, dtype=diff.dtype), tw.select(bag_size[:size, None] > 0, diff, 0)
        return tw.scatter_elements(zeros, maximum_indices, diff, 0, "add", dtype=ctx.dtype)
    diff = diff / cast(np.maximum(bag_size[:size, None], 1), type_of(diff)) if mode == _MEAN else diff
    rows = tw.gather(diff, _bags(offsets[:size], indices.shape[0]))
    rows = rows if per_sample_weights is None else rows * per_sample_weights[:, None]
    return cast(_embedding_backward(ctx, rows, indices, padding_idx, scale_grad_by_freq), ctx.dtype)


@rule("_embedding_bag_per_sample_weights_backward", ignores="offset2bag mode")
def _sample_weights_backward(
    ctx: AtenContext, grad: Any, weight: Any, indices: Any, offsets: Any, padding_idx: Dim
) -> Any:
    diff = tw.gather(cast(grad, wide(ctx.dtype)), _bags(offsets[: grad.shape[0]], indices.shape[0]))
    sums = tw.reduce(diff * _embedding(ctx, weight, indices), "sum", 1)
    return tw.select(indices == padding_idx, 0, sums, dtype=ctx.dtype)
