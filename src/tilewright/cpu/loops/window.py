"""Code for a Window that takes several pixels at a time, with their taps along the row unrolled.

Which taps each pixel has is settled while generating, so neighbours share their loads. In a row whose length comes at
run time, that holds only between the edges.
"""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple

from tilewright.cpu.codegen.args import KERNEL_TYPES, Arg, ArgStore, Frame, Word
from tilewright.cpu.codegen.emitter import Emitter
from tilewright.cpu.codegen.jit import Code
from tilewright.cpu.codegen.point import Point, accumulated
from tilewright.cpu.codegen.value import Value, unravel
from tilewright.cpu.loops.nest import identities, tap_loops
from tilewright.kernels.formula import Expr
from tilewright.kernels.plan import Reduction


class Rows(NamedTuple, Generic[Word]):
    """A block is some channels of one row, and a task is a run of blocks."""

    channels: Word
    channel_blocks: Word
    per_task: Word
    blocks: Word


class Stretch(NamedTuple):
    """Tiles in a row that are alike. Each has its taps `step` further on than the one before."""

    taps: tuple[range | None, ...]  # of each pixel of the first tile. A single pixel may loop over them instead.
    step: int


@dataclass(frozen=True)
class WindowCode(Code):
    """The loops are: any others, the pixels of a row, the channels, any other taps, and the taps along the row."""

    outer: tuple[Arg, ...]
    channels: Arg
    stretches: tuple[tuple[Stretch, Arg], ...]  # each with its number of tiles
    bounds: tuple[tuple[Expr, ...], ...]  # of the taps, those along the row aside if no pixel loops over them
    depth: int  # the loops over taps
    reductions: tuple[Reduction, ...]
    stores: tuple[ArgStore, ...]
    vectors: int  # in a tile, for each pixel
    has_tail: bool

    def emit(self, e: Emitter) -> None:
        with e.function("kernel", *KERNEL_TYPES) as (args, bases, _, task):
            rows, frame = Frame.after(Rows[Value], e, args, bases)
            first = task * rows.per_task
            with e.loop(first, (first + rows.per_task).minimum(rows.blocks)) as block:
                part, *outer = unravel(block, [rows.channel_blocks, *map(frame.number, self.outer)])
                start = e.assume_multiple(part * rows.channels, self.isa.lanes)
                stop, edge = (start + rows.channels).minimum(frame.number(self.channels)), e.constant(0)
                for stretch, count in self.stretches:
                    tiles = frame.number(count)
                    with contextlib.nullcontext(tiles * 0) if count == 1 else e.loop(0, tiles) as tile:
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

    def _tile(self, e: Emitter, points: list[Point], taps: tuple[range | None, ...], shift: Value) -> None:
        lead, bounds = points[0], self.bounds[: self.depth - (None not in taps)]
        for reduction in self.reductions:
            partials = identities(e, [reduction], lead.lanes, len(points))
            with tap_loops(lead, bounds, partials) as others:
                for number, (point, own) in enumerate(zip(points, itertools.cycle(taps))):
                    for last in [[]] if own is None else ([shift + tap] for tap in own):
                        at = replace(point, indices=[*point.indices, *others, *last], values={})
                        partials[number] = accumulated(reduction, partials[number], at)
            for point, acc in zip(points, partials):
                point.accs = (*point.accs, acc)
        for point in points:  # every value before any store, which may alias and would order the loads
            for store in self.stores:
                point.value(store.value)
        for store, pixel in itertools.product(self.stores, range(len(taps))):
            for point in points[pixel :: len(taps)]:  # in the order of memory, which the prefetchers follow best
                point.store(store)
