"""Convolutions that gain from a copy of the source in which each row has its padding.

With few channels, the taps of a row fold into K, to fill the words of a dot instruction: three channels and seven taps
take six words, not seven. The last word reads on into the next pixel, against weights of zero. So this is for integers,
where that pixel cannot hold a NaN.

With a large filter on a small image, nearly every pixel meets the padding in its own way, and would have a register
tile to itself. In the copy, a whole row can share one.
"""

from collections import Counter

import numpy as np

from tilewright.core.desc import Desc
from tilewright.core.dims import Dim, ceil_div, evaluate, is_static, maximum
from tilewright.kernels.formula import Affine, Expr, const, loop
from tilewright.kernels.plan import Dot, Store, WindowAxis
from tilewright.kernels.view import View
from tilewright.primitives.base.graph import Operand, Value
from tilewright.primitives.base.indices import element_at, identity, replaced, varying
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.matmul.dot_operands import Loops

MOST_CHANNELS = 15
LEAST_ROWS = 4  # a tile of fewer takes as long, since it waits for the weights
LEAST_GAIN = 1.1
MOST_PIXELS = 2048  # beyond which the corners count for little


def with_padded_rows(
    plan: Lowering, a: Expr, b: Expr, loops: Loops, dot: Dot, weights: Operand
) -> tuple[Expr, Expr, Loops]:
    """The operands and the loops, changed if either way pays."""
    if not loops.window_axes or plan.target_info.reads_any_stride or 0 in loops.sizes:
        return a, b, loops
    along = loops.window_axes[-1]
    if not is_static(*along, *loops.sizes[along.axis :]) or evaluate(along.padding) < 0:
        return a, b, loops
    if not dot.acc.is_float and _has_few_channels(loops, dot):
        return _with_taps_folded(plan, a, b, loops, dot)
    if not _has_lone_pixels(loops) or not _is_finite(plan, weights, dot):
        return a, b, loops
    reach = (loops.sizes[along.axis] - 1) * along.stride + (loops.sizes[along.tap] - 1) * along.dilation + 1
    source = _padded(plan, a, loops, reach)
    along = along._replace(padding=0, extent=source.shape[along.axis])
    return source.element(), b, loops._replace(window_axes=(*loops.window_axes[:-1], along))


def _has_lone_pixels(loops: Loops) -> bool:
    """Whether multiplying the last axis's padding takes less time than the short tiles that would skip it."""
    *outer, last = loops.window_axes
    if not outer or not is_static(*loops.sizes, *outer[-1]) or loops.m > MOST_PIXELS:
        return False

    def runs(along: WindowAxis) -> list[tuple[int, int]]:
        """Of results that have the same taps: how many results, and how many taps."""
        axis, tap, stride, dilation, padding, extent = map(evaluate, along)
        taps, count = range(evaluate(loops.sizes[tap])), evaluate(loops.sizes[axis])
        starts = range(-padding, count * stride - padding, stride)
        found = Counter(tuple(n for n in taps if 0 <= start + n * dilation < extent) for start in starts)
        return [(count, len(inside)) for inside, count in found.items()]

    down, (height, width) = runs(outer[-1]), (evaluate(loops.sizes[along.axis]) for along in (outer[-1], last))

    def time(across: list[tuple[int, int]]) -> int:
        images = loops.m // (height * width)
        return sum(
            max(images * rows * columns, LEAST_ROWS) * tall * wide for rows, tall in down for columns, wide in across
        )

    return time(runs(last)) > LEAST_GAIN * time([(width, evaluate(loops.sizes[last.tap]))])


def _is_finite(plan: Lowering, weights: Operand, dot: Dot) -> bool:
    """Any other weight would turn the padding's zeros into NaN."""
    if not dot.acc.is_float:
        return True
    data = plan.constant(weights) if isinstance(weights, Value) else None
    return data is not None and bool(np.isfinite(data).all())


def _has_few_channels(loops: Loops, dot: Dot) -> bool:
    along, (taps, channels) = loops.window_axes[-1], loops.sizes[-2:]
    return along.dilation == 1 and taps != 1 and channels % dot.k_pack != 0 and evaluate(channels) <= MOST_CHANNELS


def _with_taps_folded(plan: Lowering, a: Expr, b: Expr, loops: Loops, dot: Dot) -> tuple[Expr, Expr, Loops]:
    """Copies of both operands, and loops in which the last window is a part of K."""
    along, (taps, channels), rank = loops.window_axes[-1], loops.sizes[-2:], len(loops.sizes)
    k = ceil_div(taps * channels, dot.k_pack) * dot.k_pack
    folded = loops._replace(sizes=(*loops.sizes[:-2], 1, k), window_axes=loops.window_axes[:-1])

    source = _padded(plan, a, loops, (loops.sizes[along.axis] - 1) * along.stride + ceil_div(k, channels))
    strides = replaced((*source.desc.strides[:-1], 1), along.axis, along.stride * channels)
    rows = source.restrided(replaced((*source.shape[:-1], k), along.axis, loops.sizes[along.axis]), strides)

    shape = varying([b], loops.sizes, [rank - 2, rank - 1])
    weights = View.new(Desc.dense((*shape[:-2], 1, k), b.dtype))
    by_tap = weights.restrided(shape, (*weights.desc.strides[:-2], channels, 1))
    plan.add_map(shape, by_tap.write_bits(b))
    _clear(plan, weights, rank - 1, taps * channels, k)
    return rows.element(), weights.element(), folded


def _padded(plan: Lowering, a: Expr, loops: Loops, reach: Dim) -> View:
    """A dense copy, in which the last window's axis starts with its padding and is at least `reach` long."""
    axis, _, _, _, before, extent = loops.window_axes[-1]
    shape, end = varying([a], loops.src_sizes, [axis, loops.k_axis]), before + extent
    view = View.new(Desc.dense(replaced(shape, axis, maximum(end, reach)), a.dtype))
    plan.add_map(shape, Store(element_at(view, _shifted(len(shape), axis, before)), a))
    _clear(plan, view, axis, 0, before)
    _clear(plan, view, axis, end, view.shape[axis])
    return view


def _clear(plan: Lowering, view: View, axis: int, start: Dim, stop: Dim) -> None:
    if start != stop:
        place = element_at(view, _shifted(view.desc.ndim, axis, start))
        plan.add_map(replaced(view.shape, axis, stop - start), Store(place, const(0, place.dtype)))


def _shifted(rank: int, axis: int, by: Dim) -> tuple[Affine, ...]:
    return replaced(identity(rank), axis, loop(axis) + by)
