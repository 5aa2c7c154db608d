"""Attention for few queries, with the keys cut into pieces that threads can share."""

import math
from dataclasses import replace

from tilewright.core.desc import Desc
from tilewright.core.dims import Dim, ceil_div
from tilewright.kernels import functions
from tilewright.kernels.attention import ACC, ROW_MAX, ROW_SUM, Attention
from tilewright.kernels.formula import ZERO, accumulator, index, loop, reindex, rewrite
from tilewright.kernels.plan import Kernel, Reduce, Reduction, Span, Store, moved
from tilewright.kernels.view import View


def with_queries(kernel: Attention, count: Dim) -> Attention:
    return replace(kernel, sizes=(*kernel.sizes[: kernel.query], count, *kernel.sizes[kernel.column :]))


def in_pieces(kernel: Attention, length: int, runs: Dim = 1) -> list[Kernel]:
    """One kernel takes each piece of `length` keys as a batch of its own, and a second merges their sums.

    Where `runs` is 0 and not 1, they have nothing to do.
    """
    real, kept, piece = kernel.real, kernel.sizes[: kernel.kept], kernel.batches
    pieces = ceil_div(kernel.sizes[kernel.key], length) * runs
    shapes = {ROW_MAX: (*kept[:-1], 1), ROW_SUM: (*kept[:-1], 1), ACC: kept}
    partials = {reduction: View.new(Desc.dense((pieces, *shape), real)) for reduction, shape in shapes.items()}

    # The piece is the last batch axis, so that neighbouring tasks read neighbouring keys.
    at = [loop(axis + (axis >= piece)) for axis in range(len(kernel.sizes))]
    at[kernel.key] += loop(piece) * length
    [stop] = reindex([kernel.bounds()[kernel.key][1]], at)
    first = replace(
        kernel.rewritten(lambda formulas: reindex(formulas, at)),
        sizes=(*kept[:piece], pieces, *kept[piece:], length, kernel.sizes[-1]),
        batches=piece + 1,
        spans=(Span(kernel.key + 1, ZERO, (stop - index(piece) * length).clamp(0, length)),),
        stores=moved(
            [view.write(accumulator(real, reduction)) for reduction, view in partials.items()], [loop(piece), *at]
        ),
    )

    last = [loop(len(kept)), *map(loop, range(len(kept)))]
    peak, mass, mixture = reindex([view.read() for view in partials.values()], last)
    fade = functions.decay(peak - accumulator(real, 0).eq(-math.inf).select(0, accumulator(real, 0)))
    reductions = Reduction("max", peak), Reduction("sum", mass * fade), Reduction("sum", mixture * fade)
    merged = {accumulator(real, reduction): accumulator(real, number) for number, reduction in enumerate(partials)}
    kernels: list[Kernel] = [first]
    for shape, stores, count in (kept, kernel.results, 3), (shapes[ROW_MAX], kernel.statistics, 2):
        if made := tuple(Store.of(*rewrite(store, given=merged)) for store in stores):
            sizes = (*shape[:-2], shape[-2] * runs, shape[-1], pieces)
            kernels.append(Reduce(sizes=sizes, reduced=1, reductions=reductions[:count], stores=made, ops=kernel.ops))
    return kernels
