"""Code for Map, Window and Reduce, which are one loop nest with no, one or several folds inside."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tilewright.core.dtypes import F32, F64
from tilewright.cpu.block import Range, points
from tilewright.cpu.emitter import Carried, Emitter
from tilewright.cpu.jit import Code
from tilewright.cpu.point import Point, accumulated, vectors
from tilewright.cpu.record import KERNEL_TYPES, Frame
from tilewright.cpu.value import Value
from tilewright.kernels.formula import Expr, axes_of, nodes
from tilewright.kernels.plan import Fold, Store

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
    folds: tuple[Fold, ...]
    stores: tuple[Store, ...]
    across_fold: bool  # vectors run along the last reduced axis, and not the last kept one
    unroll: int
    ragged: bool  # whether the last vector may be partial
    banded: bool = False
    remembered: Expr | None = None  # a fold's costly term, which the stores find in the thread's own memory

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
                        self._body(e, group, local)

    def _points(self, frame: Frame, outer: list[Value], rows: Range, columns: Range) -> Iterator[list[Point]]:
        e = frame.e
        if self.across_fold or (self.bounds and self.sizes[-1] == 1):  # no vectors, or none yet
            with e.loop(rows.start, rows.stop) as row, e.loop(columns.start, columns.stop) as column:
                yield [Point(frame, [*outer, row, column])]
            return
        columns.start.multiple = self.isa.lanes
        yield from points(
            frame,
            [*outer, rows.start, columns.start],
            rows,
            columns,
            lanes=self.isa.lanes,
            unroll=self.unroll,
            ragged=self.ragged,
            formulas=[] if self.bounds else [store.value for store in self.stores],
            targets=[store.place for store in self.stores],
        )

    def _body(self, e: Emitter, group: list[Point], local: Value) -> None:
        lanes, count = (self.isa.lanes, self.unroll) if self.across_fold else (group[0].lanes, len(group))
        for stage in _stages(self.folds):
            partials = _identities(e, stage, lanes, count)
            for inner in self._reduced(e, group, partials):
                self._accumulate(stage, partials, inner)
                if self.remembered in (fold.term for fold in stage):
                    for point in inner:
                        e.store(self._slot(local, point), point.value(self.remembered).splat(lanes))
            for number, fold in enumerate(stage):
                own = partials[number :: len(stage)]
                for point, total in zip(group, [_fold_lanes(fold, own)] if self.across_fold else own):
                    point.totals = (*point.totals, total)
        for store in self.stores:
            for inner in self._reduced(e, group) if self._varies(store) else [group]:
                if self.remembered is not None and self._varies(store):
                    for point in inner:
                        point.values[self.remembered] = e.load(self._slot(local, point), self.remembered.dtype, lanes)
                _store(store, inner)

    def _slot(self, local: Value, point: Point) -> Value:
        assert self.remembered is not None
        return local.at(point.indices[-1] * (self.remembered.dtype.bits // 8))

    def _varies(self, store: Store) -> bool:
        return max(axes_of(store.place), default=0) >= len(self.sizes)

    def _accumulate(self, stage: Sequence[Fold], partials: Carried, points: list[Point]) -> None:
        for number, (point, fold) in enumerate(itertools.product(points, stage)):
            grown = accumulated(fold, partials[number], point)
            is_tail = self.across_fold and point.count is not None
            partials[number] = point.inside().select(grown, partials[number]) if is_tail else grown

    def _in_bands(self, frame: Frame, outer: list[Value], columns: Range, local: Value) -> None:
        """Folds down a strip of columns a few rows at a time, which reads memory in long runs.

        The totals wait in `local`. Sums wait in f64, or their error would grow with their length.
        """
        e, lanes = frame.e, self.isa.lanes
        columns.start.multiple = lanes
        types = [F64 if fold.op == "sum" and fold.term.dtype is F32 else fold.term.dtype for fold in self.folds]

        def slot(number: int, point: Point) -> Value:
            column = point.indices[columns.axis] - columns.start
            return local.at(column * (types[number].bits // 8)).at(number * STRIP * 8)

        def groups(known: int, unroll: int = self.unroll) -> Iterator[list[Point]]:
            for found in vectors(e, columns.start, columns.stop, lanes, unroll, self.ragged):
                group = [Point(frame, [*outer, first], columns.axis, lanes, count) for first, count in found]
                for point in group:
                    point.totals = [
                        e.load(slot(n, point), types[n], lanes).to(self.folds[n].term.dtype) for n in range(known)
                    ]
                yield group

        def bands() -> Iterator[tuple[list[Value], Value, Value]]:
            *others, last = (Point(frame, []).value(stop) for _, stop in self.bounds)
            with contextlib.ExitStack() as loops:
                taps = [loops.enter_context(e.loop(0, stop)) for stop in others]
                with e.loop(0, last, BAND) as first:
                    yield taps, first, (first + BAND).minimum(last)

        known = 0
        for stage in _stages(self.folds):
            numbered = [*enumerate(stage, known)]
            for group in groups(0, 1):
                for point, (number, fold) in itertools.product(group, numbered):
                    e.store(slot(number, point), e.constant(fold.identity(), types[number], lanes))
            for taps, first, stop in bands():
                for group in groups(known):
                    partials = _identities(e, stage, lanes, len(group))
                    with e.loop(first, stop, 1, partials) as tap:
                        self._accumulate(stage, partials, _moved(group, [*taps, tap]))
                    for partial, (point, (number, fold)) in zip(partials, itertools.product(group, numbered)):
                        held = e.load(slot(number, point), types[number], lanes)
                        e.store(slot(number, point), fold.combine(held, partial.to(held.dtype)))
            known += len(stage)
        for store in filter(self._varies, self.stores):
            for taps, first, stop in bands():
                for group in groups(known):
                    with e.loop(first, stop) as tap:
                        _store(store, _moved(group, [*taps, tap]))
        for group in groups(known, 1):
            for store in itertools.filterfalse(self._varies, self.stores):
                _store(store, group)

    def _reduced(self, e: Emitter, group: list[Point], carried: Carried | None = None) -> Iterator[list[Point]]:
        """Emits the loops over the reduced axes, and yields the points in each innermost body."""
        lead, lanes = group[0], self.isa.lanes
        taps: list[Value] = []

        def span(bounds: tuple[Expr, Expr]) -> list[Value]:
            return [*map(Point(lead.frame, [*lead.indices, *taps]).value, bounds)]

        with contextlib.ExitStack() as loops:
            for bounds in self.bounds[: len(self.bounds) - self.across_fold]:
                start, stop = span(bounds)
                taps.append(loops.enter_context(e.loop(start, stop, 1, carried)))
            if not self.across_fold:
                yield _moved(group, taps)
                return
            axis, (start, stop) = len(self.sizes) + len(taps), span(self.bounds[-1])
            for inner in vectors(e, start, stop, lanes, self.unroll, self.ragged, carried):
                yield [Point(lead.frame, [*lead.indices, *taps, i], axis, lanes, n, lead.totals) for i, n in inner]


def unravel(flat: Value, sizes: list[Value]) -> list[Value]:
    indices = []
    for size in sizes[:0:-1]:
        indices.append(flat % size)
        flat = flat // size
    return [flat, *indices[::-1]][: len(sizes)]


def _stages(folds: Sequence[Fold]) -> list[list[Fold]]:
    """Neighbouring folds that do not read each other share one pass."""
    stages: list[list[Fold]] = []
    for number, fold in enumerate(folds):
        if not stages or any(node.detail >= number - len(stages[-1]) for node in nodes([fold.term], "total")):
            stages.append([])
        stages[-1].append(fold)
    return stages


def _identities(e: Emitter, stage: Sequence[Fold], lanes: int, count: int) -> Carried:
    return [e.constant(fold.identity(), fold.term.dtype, lanes) for fold in stage] * count


def _moved(group: list[Point], taps: list[Value]) -> list[Point]:
    return [replace(point, indices=[*point.indices, *taps], values={}) for point in group]


def _store(store: Store, points: list[Point]) -> None:
    for point in points:  # every value before any store, which may alias and would order the loads
        point.value(store.value)
    for point in points:
        point.store(store)


def _fold_lanes(fold: Fold, partials: list[Value]) -> Value:
    while len(partials) > 1:
        partials = [fold.combine(a, b) for a, b in zip(partials[::2], partials[1::2])]
    [vector] = partials
    while vector.lanes > 1:
        half = vector.lanes // 2
        vector = fold.combine(vector.shuffle([*range(half)]), vector.shuffle([*range(half, 2 * half)]))
    return vector.lane(0)
