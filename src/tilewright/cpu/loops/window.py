"""Code for a Window whose rows have a known length: several pixels at a time, with their taps along the row unrolled.

Which taps each pixel has is settled while generating, so the edges cost no more than the middle, and neighbours share
their loads.
"""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tilewright.cpu.codegen.args import KERNEL_TYPES, Frame
from tilewright.cpu.codegen.emitter import Emitter
from tilewright.cpu.codegen.jit import Code
from tilewright.cpu.codegen.point import Point, accumulated
from tilewright.cpu.codegen.value import Value, unravel
from tilewright.kernels.formula import Expr
from tilewright.kernels.plan import Reduction, Store


class Rows(NamedTuple):
    """A block is some channels of one row, and a task is a run of blocks."""

    channels: Any
    channel_blocks: Any
    per_task: Any
    total: Any


class Stretch(NamedTuple):
    """Tiles in a row that are alike. Each has its taps `step` further on than the one before."""

    taps: tuple[range, ...]  # of each pixel of the first tile
    step: int
    tiles: Any


@dataclass(frozen=True)
class WindowCode(Code):
    """The loops are: any others, the pixels of a row, the channels, any other taps, and the taps along the row."""

    outer: tuple[Any, ...]
    channels: Any
    stretches: tuple[Stretch, ...]
    bounds: tuple[tuple[Expr, Expr], ...]  # of the other taps
    reductions: tuple[Reduction, ...]
    stores: tuple[Store, ...]
    vectors: int  # in a tile, for each pixel
    has_tail: bool

    def emit(self, e: Emitter) -> None:
        with e.function("kernel", *KERNEL_TYPES) as (record, bases, _, task):
            rows, frame = Frame.after(Rows, e, record, bases)
            first = task * rows.per_task
            with e.loop(first, (first + rows.per_task).minimum(rows.total)) as block:
                part, *outer = unravel(block, [rows.channel_blocks, *map(frame.number, self.outer)])
                start = e.assume_multiple(part * rows.channels, self.isa.lanes)
                stop, edge = (start + rows.channels).minimum(frame.number(self.channels)), e.constant(0)
                for stretch in self.stretches:
                    tiles = frame.number(stretch.tiles)
                    with contextlib.nullcontext(tiles * 0) if stretch.tiles == 1 else e.loop(0, tiles) as tile:
                        pixel = edge + tile * len(stretch.taps)
                        for columns in self._columns(frame, outer, pixel, start, stop, len(stretch.taps)):
                            self._tile(e, columns, stretch.taps, tile * stretch.step)
                    edge = edge + tiles * len(stretch.taps)

    def _columns(
        self, frame: Frame, outer: list[Value], pixel: Value, start: Value, stop: Value, pixels: int
    ) -> Iterator[list[Point]]:
        """Emits the loop over the channels, and yields the points of a tile, pixel after pixel for each vector."""
        e, lanes, axis = frame.e, self.isa.lanes, len(outer) + 1

        def points(first: Value, vectors: int, count: Value | None) -> list[Point]:
            places = itertools.product(range(vectors), range(pixels))
            return [Point(frame, [*outer, pixel + p, first + v * lanes], axis, lanes, count) for v, p in places]

        whole = stop // lanes * lanes if self.has_tail else stop
        with e.loop(start, whole, self.vectors * lanes) as first:
            yield points(first, self.vectors, None)
        if self.has_tail:
            with e.when(whole < stop):
                yield points(whole, 1, stop - whole)

    def _tile(self, e: Emitter, points: list[Point], taps: tuple[range, ...], shift: Value) -> None:
        lead = points[0]
        for reduction in self.reductions:
            partials = [e.constant(reduction.identity(), reduction.term.dtype, lead.lanes)] * len(points)
            with contextlib.ExitStack() as loops:
                others = [
                    loops.enter_context(e.loop(lead.value(a), lead.value(b), 1, partials)) for a, b in self.bounds
                ]
                for number, (point, own) in enumerate(zip(points, itertools.cycle(taps))):
                    for tap in own:
                        at = replace(point, indices=[*point.indices, *others, shift + tap], values={})
                        partials[number] = accumulated(reduction, partials[number], at)
            for point, total in zip(points, partials):
                point.totals = (*point.totals, total)
        for point in points:  # every value before any store, which may alias and would order the loads
            for store in self.stores:
                point.value(store.value)
        pixels = len(taps)
        for store, pixel in itertools.product(self.stores, range(pixels)):
            for point in points[pixel::pixels]:  # in the order of memory, which the prefetchers follow best
                point.store(store)
