"""The batch-reduce GEMM micro-kernel: one tile of accumulators, summed over a list of runs of the depth."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tilewright.core.arrays import CACHE_LINE
from tilewright.core.dims import ceil_div
from tilewright.core.dtypes import S64, DType
from tilewright.cpu.codegen.args import Frame
from tilewright.cpu.codegen.dots import arranged, dot_step
from tilewright.cpu.codegen.emitter import Carried, Emitter
from tilewright.cpu.codegen.jit import Code
from tilewright.cpu.codegen.point import Point
from tilewright.cpu.codegen.value import POINTER, Value
from tilewright.cpu.gemm.k_loop import KLoop
from tilewright.cpu.target.isa import Isa
from tilewright.kernels.formula import Access, Expr, axes_of, nodes_of
from tilewright.kernels.plan import Dot

MAX_ROWS = 8  # each row's address takes a general register
STRIDED_BLOCK = 256  # of the depth, where each step of `a` lies in a cache line of its own
STREAM_AHEAD = 4096  # bytes: what a core reads while memory answers
BUSY_CHAINS = 8  # independent sums that keep two multiply-add units of latency 4 busy


class RegisterTile(NamedTuple):
    """The accumulators that fit in the registers. A panel is one tile wide."""

    mr: int
    vectors: int
    lanes: int

    @staticmethod
    def choose(isa: Isa, dtype: DType, columns: int, spare: int = 2) -> "RegisterTile":
        """`spare` registers hold neither sums nor `b`."""
        bits = isa.vector_bits if dtype.is_float else isa.integer_bits or isa.vector_bits
        lanes, widest = bits // dtype.bits, isa.registers // 8
        needed = max(ceil_div(columns, lanes), 1)
        vectors = ceil_div(needed, ceil_div(needed, widest))
        return RegisterTile(min((isa.registers - vectors - spare) // vectors, MAX_ROWS), vectors, lanes)

    @property
    def nr(self) -> int:
        return self.vectors * self.lanes

    def panels_for(self, rows: int, decodes: bool = False) -> int:
        """A tile of few rows spans several panels, or it would wait on its own sums."""
        if decodes:  # that fills half of the waits, and needs registers of its own
            return max(BUSY_CHAINS // (max(rows, 2) * self.vectors), 1)
        return int(ceil_div(BUSY_CHAINS, rows * self.vectors))

    def points(self, frame: Frame, batch: list[Value], column: Value, depth: Value, left: Value | None) -> list[Point]:
        """The vectors of one panel at one depth. If only `left` columns exist, one that has none lies on the first."""
        found = []
        for start in range(0, self.nr, self.lanes):
            first = column + start if left is None else (left > start).select(column + start, column)
            first.base.multiple = max(first.base.multiple, self.lanes)
            count = None if left is None else left - start
            found.append(Point(frame, [*batch, first, depth], len(batch), self.lanes, count))
        return found


class KSegment(NamedTuple):
    """Depths [start, stop), for which `a` lies `a_offset` bytes from where the rows and the depth alone put it."""

    a_offset: Any
    start: Any
    stop: Any


class Arguments(NamedTuple):
    b_fields: Value  # the record of `b`
    fields: Value  # the kernel's own
    bases: Value
    batch: Value  # its indices
    a: Value
    rows: Value  # each one's offset in `a`
    sums: Value  # panel by panel, each a whole Tile
    runs: Value
    runs_end: Value
    height: Value  # how many rows there are
    start: Value  # the part of the depth to sum
    stop: Value
    resumes: Value  # whether the sums go on from what they hold
    column: Value
    columns: Value  # how many to sum: whole panels, or what exists of the last
    a_step: Value
    ahead: Value  # bytes from what is read of `b` to what is prefetched

    @staticmethod
    @contextlib.contextmanager
    def function(e: Emitter) -> Iterator["Arguments"]:
        pointers = Arguments._fields.index("height")
        with e.function("kernel", *[POINTER] * pointers, *[S64] * (len(Arguments._fields) - pointers)) as values:
            yield Arguments(*values)


def runs(e: Emitter, given: Arguments, carried: Carried | None = None) -> Iterator[tuple[Value, Value, Value]]:
    """Emits the loop over the runs, and yields where `a` lies for each, and its part of this block of the depth."""
    with e.loop(given.runs.to(S64), given.runs_end.to(S64), 8 * len(KSegment._fields), carried) as address:
        run = KSegment(*(e.field(address.to(POINTER), number) for number in range(len(KSegment._fields))))
        yield given.a.at(run.a_offset), run.start.maximum(given.start), run.stop.minimum(given.stop)


@dataclass(frozen=True)
class Brgemm(Code):
    tile: RegisterTile
    rows: int
    panels: int
    dot: Dot
    b: Expr  # of the batch axes, the column and the depth
    scale: Expr | None  # likewise, and of the rows' offsets. The sum over each group of the depth is multiplied by it.
    walk: KLoop
    batches: int
    unit_step: bool  # whether `a` is contiguous in depth
    masks: tuple[bool, bool]  # whether `b`, and `scale`, may end within the panel
    turns: int  # how many tiles share out the lines of the next block of `b` to prefetch; 0 for none
    streamed: Expr | None = None  # a load of `b`, from panels, to prefetch a short way ahead instead
    group_start: Expr | None = None  # like `scale`: what each group's sum starts from
    is_gathered: bool = False  # whether `a` is as `Gathering` leaves it
    prefetches_a: bool = False  # its next block, which the processor does not foresee if the steps lie far apart

    def emit(self, e: Emitter) -> None:
        dtype, lanes = self.dot.acc if self.scale is None else self.scale.dtype, self.tile.lanes
        width = self.panels * self.tile.nr
        with Arguments.function(e) as first, e.loop(0, first.columns, width) as moved:
            sums = first.sums.at(moved * (self.tile.mr * dtype.bits // 8))
            given = first._replace(column=first.column + moved, sums=sums)
            given.column.multiple = self.tile.nr
            places = [
                given.sums.at(((panel * self.tile.mr + row) * self.tile.vectors + vector) * lanes * dtype.bits // 8)
                for row in range(self.rows)
                for panel in range(self.panels)
                for vector in range(self.tile.vectors)
            ]
            self.panel(e, given, places)

    def panel(self, e: Emitter, given: Arguments, places: list[Value]) -> None:
        if self.scale is not None:
            self._sum_groups(e, given, places, self.scale)
            return
        for place, total in zip(places, self.summed(e, given, places)):
            e.store(place, total)

    def offsets(self, e: Emitter, given: Arguments, count: int, row: Value | int) -> list[Value]:
        """A row's first `count` sums over the row axes."""
        return [e.field(given.rows.at(row * 8), number * self.tile.mr) for number in range(count)]

    def summed(self, e: Emitter, given: Arguments, places: list[Value]) -> list[Value]:
        sums = self._zeros(e)
        with e.when(given.resumes.ne(0), sums):
            sums[:] = self._arranged([e.load(place, self.dot.acc, self.tile.lanes) for place in places])
        for a, start, stop in runs(e, given, sums):
            self._run(e, given, given.a if self.is_gathered else a, start, stop, sums)
        return self._arranged(sums, back=True)

    def _zeros(self, e: Emitter) -> list[Value]:
        rows: int = ceil_div(self.rows, self.dot.rows) * self.dot.rows
        return [e.constant(0, self.dot.acc, self.tile.lanes)] * (rows * self.panels * self.tile.vectors)

    def _arranged(self, sums: list[Value], back: bool = False) -> list[Value]:
        """Row by row, with the last one again where the dot instruction needs more."""
        width = self.panels * self.tile.vectors
        sums = sums + sums[-width:] * (-len(sums) // width % self.dot.rows)
        for top, vector in itertools.product(range(0, self.rows, self.dot.rows), range(width)):
            together = slice(top * width + vector, (top + self.dot.rows) * width, width)
            sums[together] = arranged(self.dot, sums[together], back)
        return sums

    def _sum_groups(self, e: Emitter, given: Arguments, places: list[Value], scale: Expr) -> None:
        """There are no taps here, so the depth is one run."""
        lanes = self.tile.lanes
        with e.when(given.resumes.eq(0)):
            for place in places:
                e.store(place, e.constant(0, scale.dtype, lanes))
        for start, stop in self.walk.groups(e, given.start, given.stop):
            sums = self._zeros(e)
            if self.group_start is not None:  # a block of the depth may begin within a group
                is_first, points = (start % self.walk.group).eq(0), self._at_each_sum(e, given, start, self.group_start)
                sums = self._arranged([is_first.select(p.value(self.group_start), 0).splat(lanes) for p in points])
            self._run(e, given, given.a, start, stop, sums)
            sums = self._arranged(sums, back=True)
            # Nothing may hoist the scales above the sums, which need every register.
            points = self._at_each_sum(e, given, e.opaque(start), scale)
            for number in sorted(range(len(places)), key=lambda number: number % (len(places) // self.rows)):
                factor, held = points[number].value(scale), e.load(places[number], scale.dtype, lanes)
                e.store(places[number], sums[number].to(scale.dtype).fma(factor, held))

    def _at_each_sum(self, e: Emitter, given: Arguments, depth: Value, formula: Expr) -> list[Point]:
        """Row by row. The rows share their points, unless `formula` tells them apart."""
        points = self._points(e, given, given.fields, depth, self.masks[1])
        count = max(axes_of(formula), default=0) - self.batches - 1
        if count <= 0:
            return points * self.rows
        offsets = (self.offsets(e, given, count, row) for row in range(self.rows))
        return [replace(point, indices=[*point.indices, *row], values={}) for row in offsets for point in points]

    def _run(self, e: Emitter, given: Arguments, a: Value, start: Value, stop: Value, sums: list[Value]) -> None:
        offsets = (row if self.is_gathered else e.field(given.rows, row) for row in range(self.rows))
        rows = [a.at(offset * (self.dot.a.bits // 8)) for offset in offsets]
        steady = [self.walk.steady(self.b, p) for p in self._points(e, given, given.b_fields, start, self.masks[0])]
        for depths in self.walk.steps(e, start, stop, sums):
            for depth in depths:
                points = self._points(e, given, given.b_fields, depth, self.masks[0])
                for point, values in zip(points, steady):
                    point.values |= values
                if self.turns and len(depths) == self.walk.unroll and depth is depths[0]:
                    self._prefetch(e, given, points[0])
                if self.streamed is not None and len(depths) == self.walk.unroll and depth is depths[0]:
                    self._prefetch_near(e, self.streamed, points)
                if self.prefetches_a:
                    e.prefetch(rows[-1].at((depth + STRIDED_BLOCK) * given.a_step), level=2)
                self._step(e, given, rows, points, sums)

    def _points(self, e: Emitter, given: Arguments, fields: Value, depth: Value, masked: bool) -> list[Point]:
        frame, batch = Frame(e, fields, given.bases), [e.field(given.batch, axis) for axis in range(self.batches)]
        columns = (given.column + panel * self.tile.nr for panel in range(self.panels))
        left = given.columns if masked else None
        return [point for column in columns for point in self.tile.points(frame, batch, column, depth, left)]

    def _step(self, e: Emitter, given: Arguments, rows: list[Value], points: list[Point], sums: list[Value]) -> None:
        depth, width = points[0].indices[-1], len(points)
        step = self.b.dtype.bits // 8 * (MAX_ROWS if self.is_gathered else 1)
        offset = depth * (step if self.unit_step or self.is_gathered else given.a_step)
        tops, rows = range(0, self.rows, self.dot.rows), rows + rows[-1:]
        pairs = list(itertools.product(tops, range(width)))
        if len(tops) < width * self.dot.rows:  # hold the fewer of the two operands in registers, and stream the other
            pairs.sort(key=lambda pair: pair[::-1])
        for top, vector in pairs:
            b = points[vector].value(self.b)
            a = [e.read(row.at(offset), self.b.dtype) for row in rows[top : top + self.dot.rows]]
            together = slice(top * width + vector, (top + self.dot.rows) * width, width)
            sums[together] = dot_step(self.dot, a, b, sums[together])

    def _prefetch_near(self, e: Emitter, place: Expr, points: list[Point]) -> None:
        sharing = min((term.divisor for term in place.terms if term.axis == self.batches + 1), default=1)
        nbytes = ceil_div(self.walk.unroll, sharing) * self.tile.nr * place.dtype.bits // 8
        for point, offset in itertools.product(points[:: self.tile.vectors], range(0, nbytes, CACHE_LINE)):
            e.prefetch(point.address(place).at(STREAM_AHEAD + offset), level=2)

    def _prefetch(self, e: Emitter, given: Arguments, point: Point) -> None:
        [place] = nodes_of(Access, self.b)
        target = point.address(place).at(given.ahead)
        for offset in range(0, self.walk.unroll * self.tile.nr * place.dtype.bits // 8, self.turns * CACHE_LINE):
            e.prefetch(target.at(offset), level=2)
