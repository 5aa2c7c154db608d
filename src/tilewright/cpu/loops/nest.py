"""Code for Map, Window and Reduce, which are one loop nest with any number of reductions inside."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple

from tilewright.core.arrays import CACHE_LINE
from tilewright.core.dtypes import F32, F64, DType
from tilewright.cpu.codegen.args import KERNEL_TYPES, Arg, ArgLoad, ArgStore, Frame, Word
from tilewright.cpu.codegen.block import Range, points
from tilewright.cpu.codegen.emitter import Carried, Emitter
from tilewright.cpu.codegen.jit import Code
from tilewright.cpu.codegen.lanes import across_lanes, interleaved
from tilewright.cpu.codegen.point import Point, accumulated, evaluate_together, store_together, vectors
from tilewright.cpu.codegen.value import Value, unravel
from tilewright.kernels import plan
from tilewright.kernels.formula import Expr, axes_of, nodes_of
from tilewright.kernels.plan import Reduction

RUN = 16  # terms that a lane sums apart, so that the error of a sum grows slowly with its length, in any vectors
BAND = 16  # rows that are read side by side
STRIP = 1024  # the most columns in a block that is reduced in bands


class Blocks(NamedTuple, Generic[Word]):
    """The last two kept axes are cut into blocks of `rows` by `columns`, and a task is a run of blocks."""

    rows: Word
    columns: Word
    row_blocks: Word
    column_blocks: Word
    per_task: Word
    blocks: Word


class Numerics(NamedTuple):
    """How a reduction's terms are grouped, which decides the bits of a sum."""

    partials: int  # the lanes, in all unrolled vectors, that share one. With 1, vectors run along the last kept axis.
    banded: bool  # whether it goes down a strip of columns, BAND rows at a time
    wide_sums: bool  # whether sums of f32, or their runs or bands, are added up in f64


@dataclass(frozen=True)
class Nest(Code):
    sizes: tuple[Arg, ...]  # of the kept axes
    bounds: tuple[tuple[Expr, ...], ...]  # the start and stop of each reduced axis
    reductions: tuple[Reduction, ...]
    stores: tuple[ArgStore, ...]
    numerics: Numerics  # this and the rest are as in `NestSchedule`
    unroll: int
    has_tail: bool
    in_strips: bool
    streams: bool
    interleaves: bool
    cached: tuple[Expr, ...]
    prefetched: tuple[ArgLoad, ...]
    guards: tuple[Expr, ...]  # rows that fail one are skipped, and so are points that have all the lanes

    def emit(self, e: Emitter) -> None:
        with e.function("kernel", *KERNEL_TYPES) as (args, bases, local, task):
            header, frame = Frame.after(Blocks[Value], e, args, bases)
            *outer, height, width = map(frame.number, self.sizes)
            first = task * header.per_task
            with e.loop(first, (first + header.per_task).minimum(header.blocks)) as block:
                *indices, row, column = unravel(block, [*outer, header.row_blocks, header.column_blocks])
                row, column = row * header.rows, column * header.columns
                rows = Range(len(outer), row, (row + header.rows).minimum(height))
                columns = Range(len(outer) + 1, column, (column + header.columns).minimum(width))
                if self.numerics.banded:
                    with e.loop(rows.start, rows.stop) as row:
                        self._in_bands(frame, [*indices, row], columns, local)
                else:
                    for group in self._points(frame, indices, rows, columns):
                        if self.numerics.partials > 1:
                            self._across(e, group[0], local)
                        else:
                            self._down(e, group)
            if self.streams:
                e.fence()

    def _points(self, frame: Frame, outer: list[Value], rows: Range, columns: Range) -> Iterator[list[Point]]:
        e = frame.e
        if self.numerics.partials > 1 or (self.bounds and self.sizes[-1] == 1):  # no vectors, or none yet
            with (
                e.loop(rows.start, rows.stop) as row,
                self._guarded(frame, [*outer, row]),
                e.loop(columns.start, columns.stop) as column,
                self._guarded(frame, [*outer, row, column]),
            ):
                yield [Point(frame, [*outer, row, column])]
        elif self.guards:
            with e.loop(rows.start, rows.stop) as row, self._guarded(frame, [*outer, row]):
                yield from self._vectors(frame, outer, Range(rows.axis, row, row + 1), columns)
        else:
            yield from self._vectors(frame, outer, rows, columns)

    def _guarded(self, frame: Frame, indices: list[Value]) -> contextlib.AbstractContextManager[object]:
        """A branch on the guards that these loops decide."""
        tests = [Point(frame, indices).value(g) for g in self.guards if max(axes_of(g), default=0) < len(indices)]
        return frame.e.when(functools.reduce(operator.and_, tests)) if tests else contextlib.nullcontext()

    def _vectors(self, frame: Frame, outer: list[Value], rows: Range, columns: Range) -> Iterator[list[Point]]:
        lanes, targets = self.isa.lanes, [store.place for store in self.stores]
        columns = columns._replace(start=frame.e.assume_multiple(columns.start, lanes))
        at, formulas = [*outer, rows.start, columns.start], [] if self.bounds else [value for _, value in self.stores]
        return points(frame, at, rows, columns, lanes, self.unroll, self.has_tail, formulas, targets, self.in_strips)

    def _down(self, e: Emitter, group: list[Point]) -> None:
        """Each lane has reductions of its own."""
        _prefetch(self.prefetched, group, len(self.sizes) - 2, 1)
        for stage in _stages(self.reductions):
            partials = identities(e, stage, group[0].lanes, len(group))
            with tap_loops(group[0], self.bounds, partials) as taps:
                _accumulate(stage, partials, _moved(group, taps))
            for number, point in enumerate(group):
                point.accs = (*point.accs, *partials[number * len(stage) : (number + 1) * len(stage)])
        if self.interleaves and group[0].count is None:
            for point in group:
                values = [point.value(store.value).splat(point.lanes) for store in self.stores]
                e.store(point.address(self.stores[0].place), interleaved(values))
            return
        for store in self.stores:
            with tap_loops(group[0], self.bounds if self._varies(store) else ()) as taps:
                self._store(store, _moved(group, taps) if taps else group)

    def _across(self, e: Emitter, row: Point, local: Value) -> None:
        """The lanes share each reduction."""
        lanes, stages, length = self.isa.lanes, _stages(self.reductions), row.value(self.bounds[-1][1])
        run = RUN * lanes * self.unroll

        def along(taps: list[Value], start: Value, stop: Value, carried: Carried) -> Iterator[list[Point]]:
            outer = [*row.indices, *taps]
            for found in vectors(e, start, stop, lanes, self.unroll, self.has_tail, carried):
                yield [Point(row.frame, [*outer, first], len(outer), lanes, n, row.accs) for first, n in found]

        def slot(term: Expr, point: Point) -> Value:
            return local.at(point.indices[-1] * (term.dtype.bits // 8))

        for stage in stages:
            types = [_widened(reduction) if self.numerics.wide_sums else reduction.term.dtype for reduction in stage]
            accs = [e.constant(reduction.identity(), dtype, lanes) for reduction, dtype in zip(stage, types)]
            with tap_loops(row, self.bounds[:-1], accs) as taps, e.loop(0, length, run, accs) as start:
                partials = identities(e, stage, lanes, self.unroll)
                for group in along(taps, start, (start + run).minimum(length), partials):
                    _accumulate(stage, partials, group, drops_tail=True)
                    if stage is stages[-1]:
                        self._prefetch([store.place for store in self.stores[self.streams :]], group, 0)
                        for term, point in itertools.product(self.cached, group):
                            e.store(slot(term, point), point.value(term).splat(lanes))
                for number, reduction in enumerate(stage):
                    part = _pairwise(reduction, partials[number :: len(stage)])
                    accs[number] = reduction.combine(accs[number], part.to(types[number]))
            for reduction, acc in zip(stage, accs):
                row.accs = (*row.accs, across_lanes(acc, reduction.combine).to(reduction.term.dtype))
        if varying := [*filter(self._varies, self.stores)]:
            with tap_loops(row, self.bounds[:-1]) as taps:
                for group in along(taps, e.constant(0), length, []):
                    for term, point in itertools.product(self.cached, group):
                        point.values[term] = e.load(slot(term, point), term.dtype, lanes)
                    self._prefetch(nodes_of(ArgLoad, *(term for _, term in self.reductions)), group, 1)
                    for store in varying:
                        self._store(store, group)
        for store in itertools.filterfalse(self._varies, self.stores):
            store_together(store, [row])

    def _store(self, store: ArgStore, group: list[Point]) -> None:
        """`group` has neighbouring vectors."""
        store_together(store, group, self.streams and store is self.stores[0])

    def _prefetch(self, places: Sequence[ArgLoad], points: list[Point], rows_ahead: int) -> None:
        """Keeps memory busy in both directions, though one pass over a row only reads and another only writes."""
        row = len(self.sizes) - 1
        plain = [p for p in places if p.is_regular and {row, points[0].axis} <= axes_of(p)]
        _prefetch(plain, points, row, rows_ahead)

    def _varies(self, store: ArgStore) -> bool:
        return max(axes_of(store.place), default=0) >= len(self.sizes)

    def _in_bands(self, frame: Frame, outer: list[Value], columns: Range, local: Value) -> None:
        """Reduces down a strip of columns a few rows at a time, which reads memory in long runs.

        The accumulators wait in `local`. Sums wait in f64, or their error would grow with their length.
        """
        e, lanes = frame.e, self.isa.lanes
        columns = columns._replace(start=e.assume_multiple(columns.start, lanes))
        types = [*map(_widened, self.reductions)]

        def slot(number: int, point: Point) -> Value:
            column = point.indices[columns.axis] - columns.start
            return local.at(column * (types[number].bits // 8)).at(number * STRIP * 8)

        def groups(known: int, unroll: int = self.unroll) -> Iterator[list[Point]]:
            for found in vectors(e, columns.start, columns.stop, lanes, unroll, self.has_tail):
                group = [Point(frame, [*outer, first], columns.axis, lanes, count) for first, count in found]
                for point in group:
                    held = (e.load(slot(number, point), types[number], lanes) for number in range(known))
                    point.accs = [acc.to(term.dtype) for acc, (_, term) in zip(held, self.reductions)]
                yield group

        def bands() -> Iterator[tuple[list[Value], Value, Value]]:
            anywhere = Point(frame, [])
            last = anywhere.value(self.bounds[-1][1])
            with tap_loops(anywhere, self.bounds[:-1]) as taps, e.loop(0, last, BAND) as first:
                yield taps, first, (first + BAND).minimum(last)

        known = 0
        for stage in _stages(self.reductions):
            numbered = [*enumerate(stage, known)]
            for group in groups(0, 1):
                for point, (number, reduction) in itertools.product(group, numbered):
                    e.store(slot(number, point), e.constant(reduction.identity(), types[number], lanes))
            for taps, first, stop in bands():
                for group in groups(known):
                    partials = identities(e, stage, lanes, len(group))
                    with e.loop(first, stop, 1, partials) as tap:
                        _accumulate(stage, partials, _moved(group, [*taps, tap]))
                    for partial, (point, (number, reduction)) in zip(partials, itertools.product(group, numbered)):
                        held = e.load(slot(number, point), types[number], lanes)
                        e.store(slot(number, point), reduction.combine(held, partial.to(held.dtype)))
            known += len(stage)
        for store in filter(self._varies, self.stores):
            for taps, first, stop in bands():
                for group in groups(known):
                    with e.loop(first, stop) as tap:
                        store_together(store, _moved(group, [*taps, tap]))
        for group in groups(known, 1):
            for store in itertools.filterfalse(self._varies, self.stores):
                store_together(store, group)


@contextlib.contextmanager
def tap_loops(lead: Point, bounds: Sequence[Sequence[Expr]], carried: Carried | None = None) -> Iterator[list[Value]]:
    """Emits loops over the first reduced axes, and gives their indices."""
    taps: list[Value] = []
    with contextlib.ExitStack() as loops:
        for span in bounds:
            start, stop = map(Point(lead.frame, [*lead.indices, *taps]).value, span)
            taps.append(loops.enter_context(lead.frame.e.loop(start, stop, 1, carried)))
        yield taps


def _stages(reductions: Sequence[Reduction]) -> list[list[Reduction]]:
    return [[reductions[number] for number in stage] for stage in plan.stages(reductions)]


def _widened(reduction: Reduction) -> DType:
    return F64 if reduction.op == "sum" and reduction.term.dtype is F32 else reduction.term.dtype


def identities(e: Emitter, stage: Sequence[Reduction], lanes: int, count: int) -> Carried:
    return [e.constant(reduction.identity(), reduction.term.dtype, lanes) for reduction in stage] * count


def _moved(group: list[Point], taps: list[Value]) -> list[Point]:
    return [replace(point, indices=[*point.indices, *taps], values={}) for point in group]


def _prefetch(places: Sequence[ArgLoad], points: list[Point], row: int, rows_ahead: int) -> None:
    in_a_line = ((place, max(8 * CACHE_LINE // (place.dtype.bits * (points[0].lanes or 1)), 1)) for place in places)
    for place, point in ((place, point) for place, count in in_a_line for point in points[::count]):
        ahead = [index + rows_ahead * (axis == row) for axis, index in enumerate(point.indices)]
        point.frame.e.prefetch(replace(point, indices=ahead, values={}).address(place), level=2)


def _accumulate(stage: Sequence[Reduction], partials: Carried, points: list[Point], drops_tail: bool = False) -> None:
    evaluate_together([reduction.term for reduction in stage], points)
    for number, (point, reduction) in enumerate(itertools.product(points, stage)):
        grown = accumulated(reduction, partials[number], point)
        mask = point.mask if drops_tail else None
        partials[number] = grown if mask is None else mask.select(grown, partials[number])


def _pairwise(reduction: Reduction, partials: list[Value]) -> Value:
    while len(partials) > 1:
        partials = [reduction.combine(a, b) for a, b in zip(partials[::2], partials[1::2])]
    return partials[0]
