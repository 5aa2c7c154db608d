"""Code for Map, Window and Reduce, which are one loop nest with no, one or several folds inside."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tilewright.cpu.block import Range, points
from tilewright.cpu.emitter import Carried, Emitter
from tilewright.cpu.jit import Code
from tilewright.cpu.point import Point, vectors
from tilewright.cpu.record import KERNEL_TYPES, Frame
from tilewright.cpu.value import Value
from tilewright.kernels.formula import Expr, axes_of
from tilewright.kernels.plan import Fold, Store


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

    def emit(self, e: Emitter) -> None:
        with e.function("kernel", *KERNEL_TYPES) as (record, bases, _, task):
            blocks, frame = Frame.after(Blocks, e, record, bases)
            *outer, height, width = map(frame.number, self.sizes)
            first = task * blocks.per_task
            with e.loop(first, (first + blocks.per_task).minimum(blocks.total)) as block:
                *indices, row, column = unravel(block, [*outer, blocks.row_blocks, blocks.column_blocks])
                row, column = row * blocks.rows, column * blocks.columns
                rows = Range(len(outer), row, (row + blocks.rows).minimum(height))
                columns = Range(len(outer) + 1, column, (column + blocks.columns).minimum(width))
                for group in self._points(frame, indices, rows, columns):
                    self._body(e, group)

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

    def _body(self, e: Emitter, group: list[Point]) -> None:
        lanes = self.isa.lanes if self.across_fold else group[0].lanes
        for fold in self.folds:
            identity = e.constant(fold.identity(), fold.term.dtype)
            partials = [identity.splat(lanes)] * (self.unroll if self.across_fold else len(group))
            for inner in self._reduced(e, group, partials):
                for number, point in enumerate(inner):
                    grown = _accumulated(fold, partials[number], point)
                    is_tail = self.across_fold and point.count is not None
                    partials[number] = point.inside().select(grown, partials[number]) if is_tail else grown
            totals = [_fold_lanes(fold, partials)] if self.across_fold else partials
            for point, total in zip(group, totals):
                point.totals = (*point.totals, total)
        for store in self.stores:
            varies = max(axes_of(store.place), default=0) >= len(self.sizes)
            for inner in self._reduced(e, group) if varies else [group]:
                for point in inner:  # every value before any store, which may alias and would order the loads
                    point.value(store.value)
                for point in inner:
                    point.store(store)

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
                yield [replace(point, indices=[*point.indices, *taps], values={}) for point in group]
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


def _accumulated(fold: Fold, partial: Value, point: Point) -> Value:
    if fold.op == "sum" and fold.term.op == "mul":
        a, b = map(point.value, fold.term.operands)
        return a.fma(b, partial)
    result: Value = fold.combine(partial, point.value(fold.term))
    return result


def _fold_lanes(fold: Fold, partials: list[Value]) -> Value:
    while len(partials) > 1:
        partials = [fold.combine(a, b) for a, b in zip(partials[::2], partials[1::2])]
    [vector] = partials
    while vector.lanes > 1:
        half = vector.lanes // 2
        vector = fold.combine(vector.shuffle([*range(half)]), vector.shuffle([*range(half, 2 * half)]))
    return vector.lane(0)
