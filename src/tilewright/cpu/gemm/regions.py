"""The rows of a Contract, grouped by which of their taps miss the padding. So no padded copy and no im2col is made."""

import itertools
import math
from typing import Any, Generic, NamedTuple

from tilewright.core.dims import Sizes, ceil_div, evaluate
from tilewright.core.dtypes import S64
from tilewright.cpu.codegen.args import Word
from tilewright.cpu.codegen.binder import Heap
from tilewright.cpu.codegen.emitter import Emitter, words_in
from tilewright.cpu.codegen.value import POINTER, Value
from tilewright.kernels.formula import Load
from tilewright.kernels.plan import Contract


class RegionHeader(NamedTuple, Generic[Word]):
    """A box of rows that all sum over the same segments of K. The start and size of each of its axes follow."""

    first_tile: Word
    tiles: Word
    rows: Word
    segments: Word  # an address
    segments_end: Word


class KSegment(NamedTuple, Generic[Word]):
    """Steps [start, stop) of K, for which A lies `a_offset` bytes from where the row and the step alone put it."""

    a_offset: Word
    start: Word
    stop: Word


class Interval(NamedTuple):
    """Of one axis of M, with the taps [first, last) that lie inside the source there."""

    start: Any
    size: Any
    first: Any
    last: Any


class RowAxis(NamedTuple):
    """One of M's. If no window slides along it, it has one tap, which belongs to no reduced axis."""

    size: Any
    reduced: Any  # which of those its taps are
    taps: Any
    stride: Any
    dilation: Any
    padding: Any
    extent: Any

    def interval(self, start: Any) -> Interval:
        """The longest from `start` on. It takes numbers, or values in emitted code."""
        lesser, greater = (Value.minimum, Value.maximum) if isinstance(start, Value) else (min, max)
        stop, taps = self.size, []
        for edge in (self.padding, self.padding + self.extent):
            before = lesser(ceil_div(greater(edge - start * self.stride, 0), greater(self.dilation, 1)), self.taps)
            crossing = ceil_div(greater(edge - (before - 1) * self.dilation, 0), greater(self.stride, 1))
            never = (1 - lesser(before, 1) * lesser(self.stride, 1)) * self.size
            stop = lesser(stop, greater(crossing, never))  # where the last tap before this edge passes it
            taps.append(before)
        return Interval(start, greater(stop - start, 1), *taps)


class ReducedAxis(NamedTuple):
    size: Any
    stride: Any  # of A, in bytes


def a_load(kernel: Contract) -> Load:
    assert isinstance(kernel.a, Load)  # on a CPU, only B may be a formula
    return kernel.a


def row_axes(kernel: Contract) -> list[RowAxis]:
    sizes, windows = kernel.sizes, {along.axis: along for along in kernel.window_axes}
    return [
        RowAxis(sizes[m], along.tap - kernel.kept, sizes[along.tap], *along[2:])
        if (along := windows.get(m))
        else RowAxis(sizes[m], kernel.reduced, 1, 1, 1, 0, sizes[m])
        for m in range(kernel.batches, kernel.column)
    ]


def reduced_axes(kernel: Contract) -> list[ReducedAxis]:
    a, axes = a_load(kernel), range(kernel.kept, len(kernel.sizes))
    return [ReducedAxis(kernel.sizes[axis], a.stride(axis) * (a.dtype.bits // 8)) for axis in axes]


def region_rows(kernel: Contract, sizes: Sizes) -> list[int]:
    """How many each region has, which tells the micro-kernels that a kernel of known sizes needs."""
    lengths: list[list[int]] = []
    for axis in row_axes(kernel):
        axis, start = RowAxis(*(evaluate(dim, sizes) for dim in axis)), 0
        lengths.append([])
        while start < axis.size:
            lengths[-1].append(axis.interval(start).size)
            start += lengths[-1][-1]
    return [*map(math.prod, itertools.product(*lengths))]


class Regions:
    """Emits the listing of the regions, largest first. `rows` and `reduced` point to the axes, after their counts."""

    def __init__(self, e: Emitter, heap: Heap, rows: Value, reduced: Value, mr: Value) -> None:
        self.e, self.heap = e, heap
        self.rank, self.axes, self.depth, self.reduced = e.load(rows), rows.at(8), e.load(reduced), reduced.at(8)
        self.lists, self.spans = heap.allocate(2 * self.rank), heap.allocate(2 * self.depth + 2)
        count, pitch = self._list_intervals(), 2 * self.rank + words_in(RegionHeader)
        self.start = heap.allocate(count.minimum(1 << 40) * pitch).to(S64)
        # There are few sizes of region, so a pass for each sorts them.
        state = [self.start, e.constant(0), e.constant((1 << 63) - 1)]  # the next region, its first tile, its rows
        with e.loop_while(lambda: state[2] > 0, state):
            wanted, state[2] = state[2], e.constant(0)
            with e.loop(0, count, 1, state) as number:
                size = self._box(number, None)
                state[2] = (size < wanted).select(size.maximum(state[2]), state[2])
                with e.when(size.eq(wanted), state):
                    region, tiles = state[0].to(POINTER), ceil_div(size, mr)
                    self._box(number, region.at(8 * words_in(RegionHeader)))
                    e.store_words(region, RegionHeader(state[1], tiles, size, *self._segments()))
                    state[:2] = state[0] + pitch * 8, state[1] + tiles
        self.end, self.tiles, _ = state

    def _list_intervals(self) -> Value:
        """Notes each axis's first interval and their count. Returns the number of regions."""
        e, regions = self.e, [self.e.constant(1)]
        with e.loop(0, self.rank, 1, regions) as number:
            axis, first = e.load_words(RowAxis, self.axes, number), self.heap.allocate(0)
            state = [e.constant(0), e.constant(0)]  # a start, and the count
            with e.loop_while(lambda: state[0] < axis.size, state):
                e.store_words(self.heap.allocate(words_in(Interval)), interval := axis.interval(state[0]))
                state[:] = state[0] + interval.size, state[1] + 1
            e.store_words(self.lists.at(number * 16), [first, state[1]])
            regions[0] *= state[1]
        return regions[0]

    def _box(self, region: Value, box: Value | None) -> Value:
        """Returns its rows. With `box`, it writes its axes there, and notes the span of each reduced axis."""
        e, state = self.e, [region, self.e.constant(1)]
        if box is not None:
            with e.loop(0, self.depth) as axis:
                e.store_words(self.spans.at(axis * 16), [0, e.load_words(ReducedAxis, self.reduced, axis).size])
        with e.loop(0, self.rank, 1, state) as back:
            axis = self.rank - 1 - back
            first, count = e.load(self.lists.at(axis * 16), POINTER), e.load(self.lists.at(axis * 16 + 8))
            interval = e.load_words(Interval, first, state[0] % count)
            state[:] = state[0] // count, state[1] * interval.size
            if box is not None:
                e.store_words(box.at(axis * 16), interval[:2])
                e.store_words(self.spans.at(e.load_words(RowAxis, self.axes, axis).reduced * 16), interval[2:])
        return state[1]

    def _segments(self) -> tuple[Value, Value]:
        """K counts the reduced axes together. Taps that lie side by side make one segment."""
        e = self.e

        def reduced(axis: Value) -> ReducedAxis:
            return e.load_words(ReducedAxis, self.reduced, axis.maximum(0))

        def span(axis: Value) -> tuple[Value, Value]:
            first, last = (e.load(self.spans.at(axis * 16 + at)) for at in (0, 8))
            return first, (last - first).maximum(0)

        def joins_the_next() -> Value:
            size = reduced(merged[0]).size
            is_next: Value = reduced(merged[0] - 1).stride.eq(merged[1] * size * step)
            return (merged[0] > 0) & span(merged[0])[1].eq(size) & is_next

        step, merged = reduced(self.depth - 1).stride, [self.depth - 1, e.constant(1)]  # an axis, and its steps of K
        with e.loop_while(joins_the_next, merged):
            merged[:] = merged[0] - 1, merged[1] * reduced(merged[0]).size
        (inner, unit), count = merged, [e.constant(1)]
        with e.loop(0, inner, 1, count) as axis:
            count[0] *= span(axis)[1]
        (first, length), size = span(inner), 8 * words_in(KSegment)
        segments = self.heap.allocate(count[0].minimum(1 << 40) * words_in(KSegment))
        with e.loop(0, count[0]) as number:
            state = [number, unit * reduced(inner).size, e.constant(0), e.constant(0)]
            with e.loop(0, inner, 1, state) as back:
                (rest, steps, k, offset), axis = state, inner - 1 - back
                (start, taps), own = span(axis), reduced(axis)
                tap = start + rest % taps
                state[:] = rest // taps, steps * own.size, k + tap * steps, offset + tap * own.stride
            k, offset = state[2:]
            segment = KSegment(offset - k * step, k + first * unit, k + (first + length) * unit)
            e.store_words(segments.at(number * size), segment)
        return segments.to(S64), segments.at(count[0] * size).to(S64)
