"""The epilogue, which follows a tile's last block of K: scales, bias, post-ops and the store."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tilewright.core.arrays import CACHE_LINE
from tilewright.core.dims import ceil_div
from tilewright.core.dtypes import DType
from tilewright.cpu.codegen.args import ArgLoad, ArgStore, Frame
from tilewright.cpu.codegen.emitter import Emitter
from tilewright.cpu.codegen.lanes import transposed
from tilewright.cpu.codegen.point import Point, evaluate_together, is_contiguous, store_together, vectors
from tilewright.cpu.codegen.value import Value
from tilewright.cpu.gemm.brgemm import Arguments, Brgemm
from tilewright.cpu.gemm.schedule import RegisterTile
from tilewright.kernels.formula import ALWAYS, axes_of, nodes_of

Group = Sequence[tuple[Value, Value | None]]  # vectors of a row: each one's first column, and its count if partial


@dataclass
class Epilogue:
    """For one panel of one tile. `stores` are of the batch axes, N, and a row's `offsets`."""

    frame: Frame
    tile: RegisterTile
    stores: Sequence[ArgStore]
    batch: list[Value]
    offsets: Callable[[Value | int], list[Value]]
    rows: Value | int  # a number unrolls the loops over them
    n_start: Value
    columns: Value  # how many exist from there on
    streams: bool  # whether the first store goes past the caches

    def prefetch(self) -> None:
        """What `emit` will touch arrives while the tile is summed."""
        e, axis = self.frame.e, len(self.batch)
        places = nodes_of(ArgLoad, *[formula for store in self.stores for formula in store])
        places = [p for p in places if any(t.axis > axis for t in p.terms) and not nodes_of(ArgLoad, *p.operands)]
        along = [place for place in places if place.stride(axis) == 1 and self._is_contiguous(place)]
        along = [place for place in along if not (self.streams and place is self.stores[0].place)]
        if along:
            for row in self._each_row():
                point = self._point(row, self.n_start)
                for place in along:
                    for line in range(ceil_div(self.tile.nr * place.dtype.bits // 8, CACHE_LINE)):
                        e.prefetch(point.address(place).at(line * CACHE_LINE))
        for place in filter(self._is_transposed, places):
            first, step = self._corner(place, self.rows - 1)
            starts_a_line = first.to(step.dtype) % CACHE_LINE < self.tile.mr * place.dtype.bits // 8
            with e.when(starts_a_line), e.loop(0, self.columns.minimum(self.tile.nr)) as number:
                e.prefetch(first.at(number * step).at(CACHE_LINE), level=2)

    def emit(self, c: Value, dtype: DType, has_tail: bool) -> None:
        """From a tile of C in memory, in a loop, which keeps the code short."""
        e, tile = self.frame.e, self.tile
        # Results that are not contiguous along N wait in a tile of their own, to be transposed.
        waiting = {
            store: e.stack(tile.mr * tile.nr * store.place.dtype.bits // 8)
            for store in self.stores
            if self._is_transposed(store.place)
        }

        def store_row(row: Value, group: Group) -> None:
            acc = [e.load(self._in_tile(c, dtype, row, within), dtype, tile.lanes) for within, _ in group]
            points = self._evaluated(row, group, acc)
            self._store([store for store in self.stores if store not in waiting], points)
            for (store, held), (point, (within, _)) in itertools.product(waiting.items(), zip(points, group)):
                e.store(self._in_tile(held, store.place.dtype, row, within), point.value(store.value).splat(tile.lanes))

        with e.when(self.columns >= tile.nr), e.loop(0, self.rows) as row:
            store_row(row, self._whole_row())
        with e.when(self.columns < tile.nr), e.loop(0, self.rows) as row:
            for group in vectors(e, e.constant(0), self.columns, tile.lanes, 1, has_tail):
                store_row(row, group)
        for store, held in waiting.items():
            self._store_transposed(store.place, held)

    def emit_row(self, row: int, acc: Sequence[Value], has_tail: bool) -> None:
        """A row, from accumulators in registers. Only its last vector may be partial."""
        *whole, (last, _) = self._whole_row()
        group = [*whole, (last, self.columns - last if has_tail else None)]
        self._store(self.stores, self._evaluated(row, group, acc))

    def _store(self, stores: Sequence[ArgStore], points: list[Point]) -> None:
        for store in stores:
            store_together(store, points, self.streams and store is self.stores[0])

    def _whole_row(self) -> Group:
        return [(self.frame.e.constant(start), None) for start in range(0, self.tile.nr, self.tile.lanes)]

    def _each_row(self) -> Iterator[Value | int]:
        if isinstance(self.rows, int):
            yield from range(self.rows)
            return
        with self.frame.e.loop(0, self.rows) as row:
            yield row

    def _evaluated(self, row: Value | int, group: Group, acc: Sequence[Value]) -> list[Point]:
        """With every value worked out before any store, which may alias and would order the loads."""
        offsets, axis = self.offsets(row), len(self.batch)
        points = [
            Point(self.frame, [*self.batch, self.n_start + within, *offsets], axis, self.tile.lanes, count, [value])
            for (within, count), value in zip(group, acc)
        ]
        evaluate_together([store.value for store in self.stores], points)
        return points

    def _store_transposed(self, place: ArgLoad, held: Value) -> None:
        e, tile, dtype = self.frame.e, self.tile, place.dtype
        first, step = self._corner(place, 0)
        columns, side = self.columns.minimum(tile.nr), 1 << (tile.mr - 1).bit_length()
        done = [e.constant(0)]
        if side <= tile.lanes:
            with e.when(e.integer(self.rows).eq(tile.mr), done):
                gaps = (self._corner(place, row)[0].to(step.dtype) - first.to(step.dtype) for row in range(tile.mr))
                are_adjacent = (gap.eq(row * dtype.bits // 8) for row, gap in enumerate(gaps))
                done[0] = functools.reduce(Value.__and__, are_adjacent).select(columns // tile.lanes * tile.lanes, 0)
                with e.loop(0, done[0], tile.lanes) as start:
                    rows = [e.load(self._in_tile(held, dtype, row, start), dtype, tile.lanes) for row in range(tile.mr)]
                    square, pointer = transposed(rows + rows[-1:] * (side - tile.mr)), first.at(start * step)
                    for lane in range(tile.lanes):
                        picks = [lane // side * side + row for row in range(tile.mr)]
                        e.store(pointer, square[lane % side].shuffle(picks))
                        pointer = pointer.at(step)
        with e.when(done[0] < columns), e.loop(0, self.rows) as row:
            start, _ = self._corner(place, row)
            with e.loop(done[0], columns) as number:
                e.store(start.at(number * step), e.load(self._in_tile(held, dtype, row, number), dtype))

    def _in_tile(self, tile: Value, dtype: DType, row: Value | int, column: Value) -> Value:
        return tile.at(row * (self.tile.nr * dtype.bits // 8)).at(column * (dtype.bits // 8))

    def _corner(self, place: ArgLoad, row: Value | int) -> tuple[Value, Value]:
        """The address of a row's first column, and the bytes from one column to the next."""
        step = self.frame.number(place.stride(len(self.batch))) * (place.dtype.bits // 8)
        return self._point(row, self.n_start).address(place), step

    def _point(self, row: Value | int, column: Value) -> Point:
        return Point(self.frame, [*self.batch, column, *self.offsets(row)])

    def _is_contiguous(self, place: ArgLoad) -> bool:
        return is_contiguous(place, len(self.batch), self.tile.lanes)

    def _is_transposed(self, place: ArgLoad) -> bool:
        axis = len(self.batch)
        is_plain = place.valid is ALWAYS and axis not in axes_of(place.further) and place.dtype.bits >= 8
        return is_plain and not place.divisors(axis) and not self._is_contiguous(place)


@dataclass(frozen=True, kw_only=True)
class EpilogueBrgemm(Brgemm):
    """A micro-kernel with an in-register epilogue, since the trip through memory shows when K is short.

    It takes whole panels, or the only one, in the last block of K.
    """

    stores: tuple[ArgStore, ...]  # as the driver's
    offset_count: int
    ahead: int  # bytes from these offsets to those of the tile whose results are prefetched
    streams: bool
    has_tail: bool

    def update(self, e: Emitter, args: Arguments, c: list[Value]) -> None:
        self._epilogue(e, args._replace(offsets=args.offsets.at(self.ahead)), args.n_start).prefetch()
        acc, vectors = self.summed(e, args, c), self.tile.vectors
        # Nothing may hoist the epilogue's work above the loop along K, which needs every register.
        epilogue = self._epilogue(e, args, e.assume_multiple(e.opaque(args.n_start), self.tile.nr))
        for row in range(self.rows):
            epilogue.emit_row(row, acc[row * vectors : (row + 1) * vectors], self.has_tail)

    def _epilogue(self, e: Emitter, args: Arguments, n_start: Value) -> Epilogue:
        frame, batch = Frame(e, args.fields, args.bases), args.batch_indices(e, self.batches)
        offsets = functools.partial(self.offsets, e, args, self.offset_count)
        return Epilogue(frame, self.tile, self.stores, batch, offsets, self.rows, n_start, args.columns, self.streams)
