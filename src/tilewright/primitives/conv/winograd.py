"""A 3x3 convolution of stride 1 by Winograd's method, which needs a quarter of the products at best.

The image is cut into tiles. A Map transforms each, a Contract multiplies at each of a tile's points, and a Map
transforms back. Those three are repeated over blocks of tiles, so that what passes between them stays in the cache.
The last also marks the tiles whose error may be too large, and those are then computed directly.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

from tilewright.core.arrays import Array
from tilewright.core.desc import Desc
from tilewright.core.dims import Dim, Shape, Symbol, ceil_div, evaluate, product, variable
from tilewright.core.dtypes import F32, U8
from tilewright.kernels.formula import (
    Affine,
    Expr,
    Load,
    Term,
    accumulator,
    axes_of,
    const,
    index,
    load,
    loop,
    nodes_of,
    reindex,
    rewrite,
    size,
)
from tilewright.kernels.plan import Contract, Dot, Reduction, Store, moved
from tilewright.kernels.repeat import STEP, repeated
from tilewright.kernels.view import View
from tilewright.primitives.base.graph import Value, stored
from tilewright.primitives.base.indices import element_at
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.conv import winograd_error, winograd_transforms
from tilewright.primitives.conv.direct import Convolution
from tilewright.primitives.conv.winograd_fallback import Direct, Finish
from tilewright.primitives.conv.winograd_tiles import Tiling
from tilewright.primitives.conv.winograd_transforms import along_both
from tilewright.primitives.windows.window import channels_last, has_channels_last, inlined, read_channels_last

LEAST_CHANNELS = 32  # of the source, and the harmonic mean of both. With fewer, the transforms take too long.
_LEAST_FULL = 6  # filters for each output channel
_LEAST_SIDE = 16  # pixels, which fill a band of tiles
_PADDING = 16  # elements, which spread the tiles over the cache's sets


def applies(op: Convolution, algorithm: str) -> bool:
    src, weights = op.src, op.weights
    if algorithm == "direct" or not (isinstance(src, Value) and isinstance(weights, Value)):
        return False
    is_plain = (weights.shape[2:], op.stride, op.dilation, op.groups) == ((3, 3), (1, 1), (1, 1), 1)
    outputs, inputs = map(evaluate, weights.shape[:2])
    inputs, outputs = (inputs, outputs) if op.name == "conv" else (outputs, inputs)
    least = 1 if algorithm == "winograd" else LEAST_CHANNELS
    is_wide = inputs >= least and 2 * inputs * outputs >= least * (inputs + outputs)
    return is_plain and is_wide and src.dtype is weights.dtype is F32 and 0 not in src.shape


def tiling_for(op: Convolution, plan: Lowering, dst: View, algorithm: str) -> Tiling | None:
    """None where it does not apply, or where it was not asked for and would not clearly win."""
    if not applies(op, algorithm) or plan.real is not F32 or 0 in dst.shape:
        return None
    if plan.view(stored(op.src)).buffer is dst.buffer:  # a later block would read what an earlier one has written
        return None
    inputs, outputs = evaluate(op.src.shape[1]), evaluate(dst.shape[1])
    is_constant = op.weights in plan.constant_derived
    typical = (*dst.shape[:2], *map(_typical_side, dst.shape[2:]))
    tilings = [Tiling.of(size, typical, inputs) for size in winograd_transforms.POINTS]
    best = min(tilings, key=lambda tiling: tiling.cost(inputs, outputs, is_constant))
    may_win = not plan.target_info.reads_any_stride and plan.float_dot(op.fpmath, op.src).a is F32
    wins = may_win and 1.2 * best.cost(inputs, outputs, is_constant) < 9 * inputs * evaluate(product(typical))
    wins = wins and not (is_constant and _is_pruned(plan.captured(stored(op.weights)), inputs))
    return Tiling.of(best.size, dst.shape, inputs) if algorithm == "winograd" or wins else None


def _typical_side(side: Dim) -> Dim:
    """A network's strides leave a size hint a few pixels, far fewer than they leave the images that people feed it."""
    return side if isinstance(side, int) else variable(Symbol("side", max(evaluate(side), _LEAST_SIDE)))


def _is_pruned(weights: Array | None, inputs: int) -> bool:
    """Only filters without a zero raise the lower bound, so with few of them most results would be computed twice."""
    return weights is not None and bool(weights[:: ceil_div(len(weights), 8)].all((2, 3)).mean() * inputs < _LEAST_FULL)


def convolve(op: Convolution, plan: Lowering, dst: View, tiling: Tiling, before: Sequence[Dim], weights: Expr) -> None:
    """`weights` is a formula of the output channel, the input channel and the two taps."""
    inputs, outputs = op.src.shape[1], dst.shape[1]
    source = read_channels_last(plan, op.src)
    filters = _transformed_weights(plan, weights, tiling, inputs, outputs)
    sums = dst if has_channels_last(dst) else View.new(Desc.dense(dst.shape, F32, channels_last(4)))

    def finished(value: Expr) -> tuple[Store, ...]:
        biased = value if op.bias is None else value + plan.read_at(op.bias, [loop(1)]).to(F32)
        return op.finish(plan, dst, biased)

    finish = functools.partial(_stored, finished(accumulator(F32)) if sums is dst else (sums.write(accumulator(F32)),))
    start, block = len(plan.kernels), _Block(tiling, dst.shape)
    tiles, products = (_in_planes(tiling.planes, tiling.tiles, channels) for channels in (inputs, outputs))
    plan.add_map(block.sizes(inputs), *block.of_source(tiles, source, op.src.shape, before))
    a, b = element_at(tiles, [loop(0), loop(1), loop(3)]), element_at(filters, [loop(0), loop(3), loop(2)])
    reductions, sizes = (Reduction.of_products(Dot(F32, F32, F32), a, b),), (*products.shape, inputs)
    stores = (products.write(accumulator(F32)),)
    plan.add(Contract(sizes=sizes, batches=1, reduced=1, spans=tiling.spans(), reductions=reductions, stores=stores))
    plan.add_map(block.sizes(outputs), *block.of_products(products, finish, evaluate(inputs)))
    if tiling.blocks != 1:
        plan.kernels[start:] = repeated(plan.kernels[start:], tiling.blocks)
    direct = Direct(source, weights, op.src.shape, dst.shape, before, op.weights in plan.constant_derived)
    direct.recompute(plan, block.flags, tiling.size, finish)
    if sums is not dst:
        plan.add_map(dst.shape, *finished(sums.read()))
    plan.by_winograd.add(plan.node.result)
    plan.notes.append(f"{op.name}: Winograd F({tiling.size}x{tiling.size}, 3x3) runs")


def _transformed_weights(plan: Lowering, weights: Expr, tiling: Tiling, inputs: Dim, outputs: Dim) -> View:
    """Its axes are the plane, the input channel and the output channel."""
    width = plan.target_info.width(F32, evaluate(outputs))
    view = plan.scratch(Desc.dense((tiling.planes, inputs, outputs), F32, (0, 2, 1), ((2, width),) * (width > 1)))
    at = [Affine((), position) for position in range(tiling.planes)]
    taps = [[reindex([weights], [loop(1), loop(0), i, j])[0] for j in at[:3]] for i in at[:3]]
    points = along_both(functools.partial(winograd_transforms.of_weights, tiling.size), taps)
    [previous] = reindex([weights], [loop(1), (index(0) - 1).maximum(0), at[1], at[1]])
    values = itertools.chain(*points, winograd_error.of_weights(taps, previous))
    places = (element_at(view, [plane, loop(0), loop(1)]) for plane in at)
    plan.add_map((inputs, outputs), *map(Store, places, values))
    return view


def _in_planes(planes: int, tiles: Dim, channels: Dim) -> View:
    """A tile's planes lie together, so the transforms read and write in one run."""
    return View.new(Desc.of((planes, tiles, channels), F32, (channels, planes * channels + _PADDING, 1)))


class _Block:
    """The loops of both transforms: image, row and column of tiles, then the channel."""

    def __init__(self, tiling: Tiling, shape: Shape) -> None:
        self.tiling, self.shape = tiling, shape
        step = 0 if tiling.blocks == 1 else variable(STEP)
        self.image = loop(0) + step // tiling.per_image * tiling.images
        self.row = loop(1) + step % tiling.per_image * tiling.rows
        self.corner = self.row * tiling.size, loop(2) * tiling.size
        self.covered = tiling.blocks // tiling.per_image * tiling.images, tiling.per_image * tiling.rows, tiling.columns
        self.flags = View.new(Desc.dense((*self.covered, shape[1]), U8))  # 1 where the fallback must run

    def sizes(self, channels: Dim) -> Shape:
        return self.tiling.images, self.tiling.rows, self.tiling.columns, channels

    def of_source(self, tiles: View, source: Expr, shape: Shape, before: Sequence[Dim]) -> tuple[Store, ...]:
        """What lies outside the source is read at its edge, and replaced by 0."""
        image, side = self.image.formula.minimum(size(shape[0] - 1)), range(self.tiling.size + 2)

        def line(axis: int, offset: int) -> tuple[Expr, list[Expr]]:
            position, extent = (self.corner[axis] + (offset - before[axis])).formula, shape[2 + axis]
            last = self._last_corner(axis) + offset - before[axis]
            is_inside = _is_below(before[axis], offset + 1) and _is_below(last, extent)
            clamped = position if is_inside else position.clamp(0, size(extent - 1))
            return clamped, [clamped.eq(position)] * (not is_inside)

        def element(row: int, column: int) -> Expr:
            (y, down), (x, across) = line(0, row), line(1, column)
            [value] = reindex([source], [image, loop(3), y, x])
            return functools.reduce(Expr.__and__, down + across).select(value, 0) if down + across else value

        def beyond(axis: int, offset: int) -> Expr:
            zero = const(0, F32)
            return next((exists.select(zero, math.inf) for exists in self._limits(axis, offset)), zero)

        square = [[element(row, column) for column in side] for row in side]
        edges = [[beyond(axis, offset) for offset in range(self.tiling.size)] for axis in (0, 1)]
        values = *along_both(winograd_transforms.of_source, square), winograd_error.of_source(square, edges)
        return tuple(map(Store.of, self._planes(tiles), itertools.chain(*values)))

    def of_products(self, products: View, finish: Finish, inputs: int) -> tuple[Store, ...]:
        planes, side = self._planes(products), self.tiling.size + 2
        for axis, last in enumerate([slice(side * side - side, side * side), slice(side - 1, side * side, side)]):
            if self.tiling.has_tail[axis]:
                planes[last] = (self.tiling.is_tail(axis).select(0, point) for point in planes[last])
        points = [planes[row * side :][:side] for row in range(side)]
        needs_fallback = winograd_error.needs_fallback(points, planes[side * side :], inputs)
        flag = element_at(self.flags, [self.image, self.row, loop(2), loop(3)])
        found, sums = [Store(flag, needs_fallback.to(U8))], along_both(winograd_transforms.of_products, points)
        images = [self.image.formula < size(self.shape[0])] * (not _is_below(self.covered[0] - 1, self.shape[0]))
        for row, column in itertools.product(range(self.tiling.size), repeat=2):
            at = self.image, loop(3), self.corner[0] + row, self.corner[1] + column
            limits = [*images, *self._limits(0, row), *self._limits(1, column)]
            for place, value in finish(sums[row][column], at, limits):
                is_read = place in nodes_of(Load, value)  # by a sum post-op, which the fallback must find as it was
                found.append(Store(place, needs_fallback.select(place, value) if is_read else value))
        return *found[1:], found[0]

    def _last_corner(self, axis: int) -> Dim:
        return (self.covered[1 + axis] - 1) * self.tiling.size

    def _limits(self, axis: int, offset: int) -> list[Expr]:
        """The condition for a result of the tile to exist, unless it always does."""
        extent = self.shape[2 + axis]
        always = _is_below(self._last_corner(axis) + offset, extent)
        return [(self.corner[axis] + offset).formula < size(extent)] * (not always)

    def _planes(self, view: View) -> list[Expr]:
        """Their distances are part of the code, or each would need an address of its own."""
        pitch, stride, _ = view.desc.strides
        tile, channel = self.tiling.number() * size(stride), [Term(3, 1, 1)]
        return [load(F32, view.buffer, 0, channel, tile + inlined(n * pitch)) for n in range(self.tiling.planes)]


def _is_below(low: Dim, high: Dim) -> bool:
    """Provably."""
    gap = high - low
    return isinstance(gap, int) and gap > 0


def _stored(stores: Sequence[Store], value: Expr, at: Sequence[Affine], limits: Sequence[Expr]) -> Iterator[Store]:
    """`stores` are of the result's axes, with an accumulator for the sum."""
    for store in moved(stores, at):
        place, finished = rewrite(store, functools.partial(_masked, limits, store.place))
        yield Store.of(place, *rewrite([finished], given={accumulator(F32): value}))


def _masked(limits: Sequence[Expr], place: Expr, node: Expr) -> Expr:
    """For a result that may lie beyond the edge. What is read for each channel exists anyway."""
    if isinstance(node, Load) and (node is place or axes_of(node) - {3} or node.offset != 0):
        return functools.reduce(lambda load, limit: load.only_where(limit), limits, node)
    return node
