"""Code for Contract: the loops around the micro-kernel, the staging of `b`, and the epilogue.

A task is a block of row tiles by a block of columns. It lists its tiles in local scratch memory, then for each block
of the depth runs every tile past the panels of `b`, which stay in the L2 cache.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewright.core.arrays import CACHE_LINE
from tilewright.core.dims import ceil_div
from tilewright.core.dtypes import S64
from tilewright.cpu.block import Range, points
from tilewright.cpu.brgemm import PREFETCH_PHASES, Arguments, Tile
from tilewright.cpu.emitter import Emitter
from tilewright.cpu.jit import Code
from tilewright.cpu.nest import unravel
from tilewright.cpu.point import Point, is_contiguous, vectors
from tilewright.cpu.record import ABSOLUTE, KERNEL_TYPES, Frame
from tilewright.cpu.value import POINTER, Value
from tilewright.kernels.formula import Expr, Term, nodes
from tilewright.kernels.plan import Store

TILES_AT = 256  # in local scratch; before that lie the batch's indices and the record of the staged block


class Header(NamedTuple):
    tiles: Any
    row_blocks: Any
    panels: Any
    column_blocks: Any
    depth: Any
    depth_block: Any
    regions_at: Any  # in the record, in bytes
    regions_end: Any
    kernels_at: Any
    staged_at: Any  # in local scratch
    sums_at: Any
    sums_step: Any  # from tile to tile; 0 where the depth is one block
    next_depth_block: Any  # bytes of `b`, for prefetching
    next_panel: Any


class Region(NamedTuple):
    """A box of rows that have the same taps inside the padding. The start and size of each row axis follow."""

    first_tile: Any
    tiles: Any
    rows: Any
    runs_at: Any
    runs_end: Any


class Kernels(NamedTuple):
    """The micro-kernels for one number of rows."""

    narrow: Any
    wide: Any
    wide_panels: Any
    last: Any  # for a partial panel


class Entry(NamedTuple):
    """One tile in a task's list. Its rows' offsets follow, a column of them for each of `row_terms`."""

    rows: Any
    runs: Any
    runs_end: Any
    kernels: Any


def entry_bytes(tile: Tile, offsets: int) -> int:
    return 8 * (len(Entry._fields) + offsets * tile.rows)


@dataclass(frozen=True)
class Driver(Code):
    tile: Tile
    batch_sizes: tuple[Any, ...]
    row_axes: int
    columns: Any
    a: Expr  # its place for a batch, at row 0 and depth 0
    a_step: Any
    row_terms: tuple[tuple[Term, ...], ...]  # sums over the row axes; the first is the offset in `a`
    stores: tuple[Store, ...]  # of the batch axes, the column, and the sums of `row_terms`
    staged: Expr | None  # `b`, if it is computed block by block into local scratch
    ragged: bool

    def emit(self, e: Emitter) -> None:
        with e.function("kernel", *KERNEL_TYPES) as (record, bases, local, task):
            header, frame = Frame.after(Header, e, record, bases)
            _Task(self, e, header, frame, record, local, task).emit()


class _Task:
    def __init__(
        self, code: Driver, e: Emitter, header: Header, frame: Frame, record: Value, local: Value, task: Value
    ):
        self.code, self.e, self.header, self.frame, self.record, self.local = code, e, header, frame, record, local
        self.tile, self.dtype = code.tile, code.a.dtype
        self.panel_row = self.tile.width * self.dtype.bits // 8  # bytes
        self.entry_bytes = entry_bytes(code.tile, len(code.row_terms))
        sizes = [*map(frame.number, code.batch_sizes), header.row_blocks, header.column_blocks]
        *self.batch, row_block, column_block = unravel(task, sizes)
        self.first_tile, self.last_tile = (header.tiles * (row_block + n) // header.row_blocks for n in (0, 1))
        self.first_panel, last_panel = (header.panels * (column_block + n) // header.column_blocks for n in (0, 1))
        self.panels = last_panel - self.first_panel
        self.left = self.first_panel * self.tile.width
        self.width = (self.panels * self.tile.width).minimum(frame.number(code.columns) - self.left)
        self.panels_ahead = (last_panel < header.panels).select(self.panels, -self.first_panel)

    def emit(self) -> None:
        e, header = self.e, self.header
        for axis, index in enumerate(self.batch):
            e.store(self.local.at(8 * axis), index)
        self._list_tiles()
        tiles = self.last_tile - self.first_tile
        with e.loop(0, header.depth.maximum(1), header.depth_block) as start:
            stop = (start + header.depth_block).minimum(header.depth)
            fields = self.frame.fields if self.code.staged is None else self._stage(self.code.staged, start, stop)
            to_next_columns = (
                self.panels_ahead * header.next_panel - start // header.depth_block * header.next_depth_block
            )
            ahead = (stop < header.depth).select(header.next_depth_block, to_next_columns)
            with e.loop(0, tiles) as number:
                self._tile(number, fields, start, stop, ahead + number * PREFETCH_PHASES // tiles * CACHE_LINE)

    def _entry(self, number: Value) -> Value:
        return self.local.at(TILES_AT).at(number * self.entry_bytes)

    def _offset(self, entry: Value, which: int, row: Value | int) -> Value:
        return entry.at(8 * (len(Entry._fields) + which * self.tile.rows)).at(row * 8)

    def _list_tiles(self) -> None:
        """Cuts each region evenly into tiles, and works out where each row of this task's tiles lies."""
        e, axes, fixed = self.e, self.code.row_axes, len(Region._fields)
        with e.loop(self.header.regions_at, self.header.regions_end, 8 * (fixed + 2 * axes)) as at:
            words = [e.field(self.record.at(at), number) for number in range(fixed + 2 * axes)]
            region, corner, extents = Region(*words[:fixed]), words[fixed::2], words[fixed + 1 :: 2]
            first = self.first_tile.maximum(region.first_tile) - region.first_tile
            last = (self.last_tile - region.first_tile).minimum(region.tiles)
            with e.when(first < last):
                least, longer = region.rows // region.tiles, region.rows % region.tiles
                position = unravel(first * least + first.minimum(longer), extents)
                with e.loop(first, last, 1, position) as number:
                    entry = self._entry(number + region.first_tile - self.first_tile)
                    rows = least + (number < longer).to(S64)
                    kernels = self.record.at(self.header.kernels_at).at((rows - 1) * (8 * len(Kernels._fields)))
                    head = Entry(rows, self.record.at(region.runs_at), self.record.at(region.runs_end), kernels)
                    for place, word in enumerate(head):
                        e.store(entry.at(8 * place), word)
                    with e.loop(0, rows, 1, position) as row:
                        point = Point(self.frame, [index + start for index, start in zip(position, corner)])
                        for which, terms in enumerate(self.code.row_terms):
                            e.store(self._offset(entry, which, row), point.offset(terms))
                        _advance(position, extents)

    def _stage(self, b: Expr, start: Value, stop: Value) -> Value:
        """Computes this block of `b` into panels, and returns the record through which the micro-kernel reads them."""
        e, tile, column = self.e, self.tile, len(self.batch)
        step = self.header.depth_block * self.panel_row + CACHE_LINE  # the extra line spreads panels over cache sets
        origin = self.local.at(self.header.staged_at).at(-(self.first_panel * step + start * self.panel_row))

        def place(panel: Value, depth: Value) -> Value:
            return origin.at(depth * self.panel_row).at(panel * step)

        with e.when((self.width % tile.width).ne(0)), e.loop(start, stop) as depth:  # stale bits may be slow subnormals
            e.store(place(self.first_panel + self.panels - 1, depth), e.constant(0, self.dtype, tile.width))
        rows, columns = Range(column + 1, start, stop), Range(column, self.left, self.left + self.width)
        indices = [*self.batch, self.left, start]
        shape = {"lanes": tile.lanes, "unroll": tile.vectors, "ragged": self.code.ragged, "formulas": [b]}
        for group in points(self.frame, indices, rows, columns, **shape):  # type: ignore[arg-type]
            for point, value in [(point, point.value(b)) for point in group]:
                index, depth = point.indices[column:]
                within = index % tile.width * (self.dtype.bits // 8)
                e.store(place(index // tile.width, depth).at(within), value.splat(tile.lanes))
        fields = self.local.at(TILES_AT - 24)
        for number, word in enumerate([ABSOLUTE, origin, step // (self.dtype.bits // 8) - tile.width]):
            e.store(fields.at(8 * number), word)
        return fields

    def _tile(self, number: Value, fields: Value, start: Value, stop: Value, ahead: Value) -> None:
        e, tile, code = self.e, self.tile, self.code
        entry = self._entry(number)
        head = Entry(e.load(entry), *(e.load(entry.at(8 * place), POINTER) for place in (1, 2, 3)))
        kernels = Kernels(*(e.load(head.kernels.at(8 * place)) for place in range(len(Kernels._fields))))
        is_last = stop >= self.header.depth
        whole_panels = self.width // tile.width
        done = [e.constant(0)]  # panels whose sums are ready
        with e.loop(0, self.panels, 1, done) as panel:
            column = (self.first_panel + panel) * tile.width
            sums = self.local.at(self.header.sums_at).at(number * self.header.sums_step)
            sums = sums.at(panel * (tile.rows * self.panel_row))
            with e.when(is_last):
                self._prefetch_epilogue(entry, head.rows, column)
            with e.when(panel >= done[0], done):
                is_wide = panel + kernels.wide_panels <= whole_panels
                function = is_wide.select(kernels.wide, (panel < whole_panels).select(kernels.narrow, kernels.last))
                arguments = Arguments(
                    fields=fields,
                    bases=self.frame.bases,
                    batch=self.local,
                    a=Point(self.frame, self.batch).address(code.a),
                    rows=self._offset(entry, 0, 0),
                    sums=sums,
                    runs=head.runs,
                    runs_end=head.runs_end,
                    start=start,
                    stop=stop,
                    column=column,
                    columns_left=self.width - panel * tile.width,
                    a_step=self.frame.number(code.a_step) * (self.dtype.bits // 8),
                    ahead=ahead,
                )
                e.call(function.to(POINTER), *arguments)
                done[0] = panel + is_wide.select(kernels.wide_panels, 1)
            with e.when(is_last & (panel < whole_panels)), e.loop(0, head.rows) as row:
                self._epilogue(
                    entry, row, sums, column, [(e.constant(v * tile.lanes), None) for v in range(tile.vectors)]
                )
            with e.when(is_last & (panel >= whole_panels)), e.loop(0, head.rows) as row:
                for group in vectors(e, e.constant(0), self.width % tile.width, tile.lanes, 1, code.ragged):
                    self._epilogue(entry, row, sums, column, group)

    def _row(self, entry: Value, row: Value) -> list[Value]:
        return [self.e.load(self._offset(entry, which, row)) for which in range(len(self.code.row_terms))]

    def _epilogue(self, entry: Value, row: Value, sums: Value, column: Value, group: list[Any]) -> None:
        e, lanes, offsets = self.e, self.tile.lanes, self._row(entry, row)
        group_points = []
        for within, count in group:
            total = e.load(sums.at(row * self.panel_row).at(within * (self.dtype.bits // 8)), self.dtype, lanes)
            point = Point(self.frame, [*self.batch, column + within, *offsets], len(self.batch), lanes, count, [total])
            for store in self.code.stores:
                point.value(store.value)
            group_points.append(point)
        for point in group_points:
            for store in self.code.stores:
                point.store(store)

    def _prefetch_epilogue(self, entry: Value, rows: Value, column: Value) -> None:
        """What the epilogue will touch arrives while the tile is summed."""
        axis, e = len(self.batch), self.e
        places = [
            place
            for place in nodes([formula for store in self.code.stores for formula in store], "load")
            if place.detail.stride(axis) == 1 and is_contiguous(place, axis, self.tile.lanes)
            if any(term.axis > axis for term in place.detail.terms) and not nodes(place.operands, "load")
        ]
        with e.loop(0, rows) as row:
            point = Point(self.frame, [*self.batch, column, *self._row(entry, row)])
            for place in places:
                for line in range(ceil_div(self.tile.width * place.dtype.bits // 8, CACHE_LINE)):
                    e.prefetch(point.address(place).at(line * CACHE_LINE))


def _advance(position: list[Value], extents: list[Value]) -> None:
    """To the next point of a box, like an odometer."""
    carry = position[0].lift(1)
    for axis in range(len(position) - 1, 0, -1):
        moved = position[axis] + carry
        wraps = moved >= extents[axis]
        position[axis], carry = wraps.select(0, moved), wraps.to(S64)
    position[0] = position[0] + carry
