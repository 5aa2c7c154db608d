"""Code for Map, Window and Reduce, which are one loop nest with no, one or several folds inside."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tilewright.core.dtypes import F32, F64, DType
from tilewright.cpu.codegen.args import KERNEL_TYPES, Frame
from tilewright.cpu.codegen.block import Range, points
from tilewright.cpu.codegen.emitter import Carried, Emitter
from tilewright.cpu.codegen.jit import Code
from tilewright.cpu.codegen.lanes import across_lanes
from tilewright.cpu.codegen.point import Point, accumulated, evaluate_together, vectors
from tilewright.cpu.codegen.value import Value, unravel
from tilewright.kernels import plan
from tilewright.kernels.formula import Access, Expr, axes_of, nodes_of
from tilewright.kernels.plan import Reduction, Store

RUN = 16  # terms that a lane sums apart, so that the error of a sum grows slowly with its length, in any vectors
BAND = 16  # rows that are read side by side
STRIP = 1024  # the most columns in a block that is folded in bands


class Blocks(NamedTuple):
    """The last two kept axes are cut into blocks of `rows` by `columns`, and a task is a run of blocks."""

    rows: Any
    columns: Any
    row_blocks: Any
    column_blocks: Any
    per_task: Any
    total: Any


@dataclass(frozen=True)
class Nest(Code):
    sizes: tuple[Any, ...]  # of the kept axes
    bounds: tuple[tuple[Expr, Expr], ...]  # of the reduced axes
    reductions: tuple[Reduction, ...]
    stores: tuple[Store, ...]
    across_fold: bool  # vectors run along the last reduced axis, and not the last kept one
    unroll: int
    has_tail: bool  # whether the last vector may be partial
    banded: bool = False
    is_long: bool = False  # whether a fold across the lanes has so many runs that their sum needs f64
    in_strips: bool = False  # whether a transposition goes down the rows first
    streams: bool = False  # whether the first store goes past the caches
    remembered: tuple[Expr, ...] = ()  # at most one costly term, which the stores find in the thread's own memory
    prefetched: tuple[Expr, ...] = ()  # places of a Map, a row ahead
    guards: tuple[Expr, ...] = ()  # rows that fail one are skipped, and so are points that have all the lanes

    def emit(self, e: Emitter) -> None:
        with e.function("kernel", *KERNEL_TYPES) as (record, bases, local, task):
            blocks, frame = Frame.after(Blocks, e, record, bases)
            *outer, height, width = map(frame.number, self.sizes)
            first = task * blocks.per_task
            with e.loop(first, (first + blocks.per_task).minimum(blocks.total)) as block:
                *indices, row, column = unravel(block, [*outer, blocks.row_blocks, blocks.column_blocks])
                row, column = row * blocks.rows, column * blocks.columns
                rows = Range(len(outer), row, (row + blocks.rows).minimum(height))
                columns = Range(len(outer) + 1, column, (column + blocks.columns).minimum(width))
                if self.banded:
                    with e.loop(rows.start, rows.stop) as row:
                        self._in_bands(frame, [*indices, row], columns, local)
                else:
                    for group in self._points(frame, indices, rows, columns):
                        if self.across_fold:
                            self._across(e, group[0], local)
                        else:
                            self._down(e, group)
            if self.streams:
                e.fence()

    def _points(self, frame: Frame, outer: list[Value], rows: Range, columns: Range) -> Iterator[list[Point]]:
        e = frame.e
        if self.across_fold or (self.bounds and self.sizes[-1] == 1):  # no vectors, or none yet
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
        columns = columns._replace(start=frame.e.assume_multiple(columns.start, self.isa.lanes))
        return points(
            frame,
            [*outer, rows.start, columns.start],
            rows,
            columns,
            lanes=self.isa.lanes,
            unroll=self.unroll,
            has_tail=self.has_tail,
            formulas=[] if self.bounds else [store.value for store in self.stores],
            targets=[store.place for store in self.stores],
            in_strips=self.in_strips,
        )

    def _down(self, e: Emitter, group: list[Point]) -> None:
        """Each lane has folds of its own."""
        _prefetch(self.prefetched, group, len(self.sizes) - 2, 1)
        for stage in _stages(self.reductions):
            partials = _identities(e, stage, group[0].lanes, len(group))
            with self._loops(group[0], self.bounds, partials) as taps:
                _accumulate(stage, partials, _moved(group, taps))
            for number, point in enumerate(group):
                point.totals = (*point.totals, *partials[number * len(stage) : (number + 1) * len(stage)])
        for store in self.stores:
            with self._loops(group[0], self.bounds if self._varies(store) else ()) as taps:
                self._store(store, _moved(group, taps) if taps else group)

    def _across(self, e: Emitter, row: Point, local: Value) -> None:
        """The lanes share each fold."""
        lanes, stages, length = self.isa.lanes, _stages(self.reductions), row.value(self.bounds[-1][1])
        run = RUN * lanes * self.unroll

        def along(
            taps: list[Value], start: Value, stop: Value, carried: Carried | None = None
        ) -> Iterator[list[Point]]:
            outer = [*row.indices, *taps]
            for found in vectors(e, start, stop, lanes, self.unroll, self.has_tail, carried):
                yield [Point(row.frame, [*outer, first], len(outer), lanes, n, row.totals) for first, n in found]

        def slot(term: Expr, point: Point) -> Value:
            return local.at(point.indices[-1] * (term.dtype.bits // 8))

        for stage in stages:
            types = [_widened(reduction) if self.is_long else reduction.term.dtype for reduction in stage]
            totals = [e.constant(reduction.identity(), dtype, lanes) for reduction, dtype in zip(stage, types)]
            with self._loops(row, self.bounds[:-1], totals) as taps, e.loop(0, length, run, totals) as start:
                partials = _identities(e, stage, lanes, self.unroll)
                for group in along(taps, start, (start + run).minimum(length), partials):
                    _accumulate(stage, partials, group, drops_tail=True)
                    if stage is stages[-1]:
                        self._prefetch([store.place for store in self.stores[self.streams :]], group, 0)
                        for term, point in itertools.product(self.remembered, group):
                            e.store(slot(term, point), point.value(term).splat(lanes))
                for number, reduction in enumerate(stage):
                    part = _paired(reduction, partials[number :: len(stage)])
                    totals[number] = reduction.combine(totals[number], part.to(types[number]))
            folded = (
                across_lanes(total, reduction.combine).to(reduction.term.dtype)
                for reduction, total in zip(stage, totals)
            )
            row.totals = (*row.totals, *folded)
        if varying := [*filter(self._varies, self.stores)]:
            with self._loops(row, self.bounds[:-1]) as taps:
                for group in along(taps, e.constant(0), length):
                    for term, point in itertools.product(self.remembered, group):
                        point.values[term] = e.load(slot(term, point), term.dtype, lanes)
                    self._prefetch(nodes_of(Access, *[reduction.term for reduction in self.reductions]), group, 1)
                    for store in varying:
                        self._store(store, group)
        for store in itertools.filterfalse(self._varies, self.stores):
            _store(store, [row])

    def _store(self, store: Store, group: list[Point]) -> None:
        """`group` has neighbouring vectors."""
        first = group[0]
        if self.streams and store is self.stores[0] and first.count is None:
            evaluate_together([store.value], group)
            first.frame.e.stream(first.address(store.place), [p.value(store.value).splat(first.lanes) for p in group])
        else:
            _store(store, group)

    def _prefetch(self, places: Sequence[Expr], points: list[Point], rows_ahead: int) -> None:
        """Keeps memory busy in both directions, though one pass over a row only reads and another only writes."""
        row = len(self.sizes) - 1
        plain = [p for p in places if p.is_direct and {row, points[0].axis} <= axes_of(p)]
        _prefetch(plain, points, row, rows_ahead)

    def _varies(self, store: Store) -> bool:
        return max(axes_of(store.place), default=0) >= len(self.sizes)

    def _in_bands(self, frame: Frame, outer: list[Value], columns: Range, local: Value) -> None:
        """Folds down a strip of columns a few rows at a time, which reads memory in long runs.

        The totals wait in `local`. Sums wait in f64, or their error would grow with their length.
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
                    point.totals = [
                        e.load(slot(n, point), types[n], lanes).to(self.reductions[n].term.dtype) for n in range(known)
                    ]
                yield group

        def bands() -> Iterator[tuple[list[Value], Value, Value]]:
            anywhere = Point(frame, [])
            last = anywhere.value(self.bounds[-1][1])
            with self._loops(anywhere, self.bounds[:-1]) as taps, e.loop(0, last, BAND) as first:
                yield taps, first, (first + BAND).minimum(last)

        known = 0
        for stage in _stages(self.reductions):
            numbered = [*enumerate(stage, known)]
            for group in groups(0, 1):
                for point, (number, reduction) in itertools.product(group, numbered):
                    e.store(slot(number, point), e.constant(reduction.identity(), types[number], lanes))
            for taps, first, stop in bands():
                for group in groups(known):
                    partials = _identities(e, stage, lanes, len(group))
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
                        _store(store, _moved(group, [*taps, tap]))
        for group in groups(known, 1):
            for store in itertools.filterfalse(self._varies, self.stores):
                _store(store, group)

    @staticmethod
    @contextlib.contextmanager
    def _loops(
        lead: Point, bounds: Sequence[tuple[Expr, Expr]], carried: Carried | None = None
    ) -> Iterator[list[Value]]:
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


def _identities(e: Emitter, stage: Sequence[Reduction], lanes: int, count: int) -> Carried:
    return [e.constant(reduction.identity(), reduction.term.dtype, lanes) for reduction in stage] * count


def _moved(group: list[Point], taps: list[Value]) -> list[Point]:
    return [replace(point, indices=[*point.indices, *taps], values={}) for point in group]


def _prefetch(places: Sequence[Expr], points: list[Point], row: int, rows_ahead: int) -> None:
    for place, point in itertools.product(places, points):
        ahead = [index + rows_ahead * (axis == row) for axis, index in enumerate(point.indices)]
        point.frame.e.prefetch(replace(point, indices=ahead, values={}).address(place), level=2)


def _store(store: Store, points: list[Point]) -> None:
    evaluate_together([store.value], points)  # before any store, which may alias and would order the loads
    for point in points:
        point.store(store)


def _accumulate(stage: Sequence[Reduction], partials: Carried, points: list[Point], drops_tail: bool = False) -> None:
    evaluate_together([reduction.term for reduction in stage], points)
    for number, (point, reduction) in enumerate(itertools.product(points, stage)):
        grown = accumulated(reduction, partials[number], point)
        is_tail = drops_tail and point.count is not None
        partials[number] = point.inside().select(grown, partials[number]) if is_tail else grown


def _paired(reduction: Reduction, partials: list[Value]) -> Value:
    while len(partials) > 1:
        partials = [reduction.combine(a, b) for a, b in zip(partials[::2], partials[1::2])]
    return partials[0]
