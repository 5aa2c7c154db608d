"""Split-K and split-KV: a long reduction with few results as partial reductions that run in parallel, and a merge."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tilewright.core.desc import Desc
from tilewright.core.dims import Dim, Shape, ceil_div
from tilewright.kernels import functions
from tilewright.kernels.attention import ACC, ROW_MAX, ROW_SUM, Attention
from tilewright.kernels.formula import ZERO, Affine, Expr, accumulator, index, loop, reindex, rewrite, size
from tilewright.kernels.plan import Contract, Kernel, Reduce, Reduction, Span, Store, moved
from tilewright.kernels.view import View


def with_queries(kernel: Attention, count: Dim) -> Attention:
    return replace(kernel, sizes=(*kernel.sizes[: kernel.query], count, *kernel.sizes[kernel.value_dim :]))


def split_kv(kernel: Attention, length: int, runs: Dim = 1) -> list[Kernel]:
    """Split-KV in which each split counts its `length` keys from 0. Where `runs` is 0, the kernels have no work."""
    kept, axis = kernel.sizes[: kernel.kept], kernel.batches  # so that neighbouring tasks read neighbouring keys
    splits, per_row = ceil_div(kernel.sizes[kernel.key], length) * runs, (*kept[:-1], 1)
    partials = _partials(kernel, splits, {ROW_MAX: per_row, ROW_SUM: per_row, ACC: kept})
    at = [loop(old + (old >= axis)) for old in range(len(kernel.sizes))]
    at[kernel.key] += loop(axis) * length
    [stop] = reindex([kernel.bounds()[kernel.key][1]], at)
    span = Span(kernel.key + 1, ZERO, (stop - index(axis) * length).clamp(0, length))
    sizes = (*kept[:axis], splits, *kept[axis:], length, kernel.sizes[-1])
    kernels: list[Kernel] = [_partial(kernel, partials, axis, at, sizes, span)]
    *outer, queries, head_dim = kept
    if kernel.results:
        kernels.append(_merge(kernel, partials, (*outer, queries * runs, head_dim, splits), kernel.results))
    if kernel.statistics:
        del partials[ACC]
        kernels.append(_merge(kernel, partials, (*outer, queries * runs, 1, splits), kernel.statistics))
    return kernels


def split_by_spans(kernel: Contract | Attention, most: int, grain: int) -> list[Kernel]:
    """Split-K or split-KV in which each split loops over its own span of the first reduced axis.

    There are at most `most` splits, whose length is a multiple of `grain`.
    """
    kept, extent = kernel.sizes[: kernel.kept], kernel.sizes[kernel.kept]
    length = ceil_div(extent, most * grain) * grain
    splits = ceil_div(extent, length) if isinstance(extent, int) else most
    numbers = (ROW_MAX, ROW_SUM, ACC) if isinstance(kernel, Attention) else (0,)
    partials = _partials(kernel, splits, dict.fromkeys(numbers, kept))
    at = [loop(old + 1) for old in range(len(kernel.sizes))]
    [stop] = reindex([span.stop for span in kernel.spans] or [size(extent)], at)
    span = Span(kernel.kept + 1, index(0) * size(length), ((index(0) + 1) * size(length)).minimum(stop))
    first = _partial(kernel, partials, 0, at, (splits, *kernel.sizes), span)
    return [first, _merge(kernel, partials, (*kept, splits), kernel.stores)]


def _partials(kernel: Kernel, splits: Dim, shapes: Mapping[int, Shape]) -> dict[int, View]:
    """Room for each split's accumulators, by their numbers."""
    dtype = kernel.reductions[0].term.dtype
    return {number: View.new(Desc.dense((splits, *shape), dtype)) for number, shape in shapes.items()}


def _partial(
    kernel: Contract | Attention,
    partials: Mapping[int, View],
    axis: int,
    at: Sequence[Affine],
    sizes: Shape,
    span: Span,
) -> Kernel:
    """With the splits as a new batch `axis` and its old axes `at`, storing its accumulators."""
    stores = [view.write(accumulator(view.dtype, number)) for number, view in partials.items()]
    return replace(
        kernel.rewritten(lambda formulas: reindex(formulas, at)),
        sizes=sizes,
        batches=kernel.batches + 1,
        window_axes=tuple(along._replace(axis=along.axis + 1, tap=along.tap + 1) for along in kernel.window_axes),
        spans=(span,),
        stores=moved(stores, [loop(axis), *at]),
    )


def _merge(kernel: Kernel, partials: Mapping[int, View], sizes: Shape, stores: Sequence[Store]) -> Reduce:
    """Reduces over the splits, which are the last of `sizes`, and makes the kernel's own stores."""
    at = [loop(kernel.kept), *map(loop, range(kernel.kept))]
    terms = reindex([view.read() for view in partials.values()], at)
    reductions = _online_softmax(*terms) if isinstance(kernel, Attention) else (Reduction("sum", *terms),)
    merged = {accumulator(terms[0].dtype, old): accumulator(terms[0].dtype, new) for new, old in enumerate(partials)}
    made = tuple(Store.of(*rewrite(store, given=merged)) for store in stores)
    return Reduce(sizes=sizes, reduced=1, reductions=reductions, stores=made, ops=kernel.ops, repeat=kernel.repeat)


def _online_softmax(row_max: Expr, *sums: Expr) -> tuple[Reduction, ...]:
    """Each split's `row_sum` and `acc` are relative to its own `row_max`, so they are rescaled to the largest."""
    merged_max = accumulator(row_max.dtype)
    rescale = functions.decay(row_max - merged_max.eq(-math.inf).select(0, merged_max))
    return Reduction("max", row_max), *(Reduction("sum", partial * rescale) for partial in sums)
