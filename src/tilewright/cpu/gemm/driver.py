"""Code for Contract: the loops around the micro-kernel.

A task is a block of row tiles by a block of columns. It lists its tiles in local scratch memory, then for each block
of the depth runs every tile past the panels of `b`, which stay in the L2 cache.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewright.core.arrays import CACHE_LINE
from tilewright.core.dims import ceil_div
from tilewright.core.dtypes import S64, DType
from tilewright.cpu.codegen.args import KERNEL_TYPES, LOCAL_BYTES, Frame
from tilewright.cpu.codegen.block import Range
from tilewright.cpu.codegen.emitter import Emitter
from tilewright.cpu.codegen.jit import Code
from tilewright.cpu.codegen.matrix_unit import MatrixUnit
from tilewright.cpu.codegen.point import Point
from tilewright.cpu.codegen.value import POINTER, Value, unravel
from tilewright.cpu.gemm.brgemm import MAX_ROWS, Arguments, KSegment, RegisterTile
from tilewright.cpu.gemm.epilogue import Epilogue
from tilewright.cpu.gemm.pack_a import GATHERED_BYTES, Gathering, Outline
from tilewright.cpu.gemm.pack_b import RECORD_BYTES, Staging
from tilewright.kernels.formula import Expr, Term
from tilewright.kernels.plan import Store

TILES_AT = 256  # in local scratch; before that lie the batch's indices and the record of the staged block
GATHERED_AT = LOCAL_BYTES - GATHERED_BYTES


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
    next_batch: Any
    turns: Any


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
    finishing: Any = 0  # if there is one


class Entry(NamedTuple):
    """One tile in a task's list. Its rows' offsets follow, a column of them for each of `row_terms`."""

    rows: Any
    runs: Any
    runs_end: Any
    kernels: Any
    region: Any


def entry_bytes(tile: RegisterTile, offsets: int) -> int:
    return 8 * (len(Entry._fields) + offsets * tile.mr)


@dataclass(frozen=True)
class Driver(Code):
    tile: RegisterTile
    batch_sizes: tuple[Any, ...]
    row_axes: int
    columns: Any
    a: Expr  # its place for a batch, at row 0 and depth 0
    a_step: Any
    row_terms: tuple[tuple[Term, ...], ...]  # sums over the row axes; the first is the offset in `a`
    stores: tuple[Store, ...]  # of the batch axes, the column, and the sums of `row_terms`
    total: DType
    staging: Staging | None
    on_matrix_unit: bool
    gathers: bool  # each tile of `a`, before its panels
    has_many_runs: bool
    leading_lines: int  # of each row of `a`, to prefetch
    row_span: tuple[Expr, ...]  # the start and stop of the only row axis, as formulas of the batch axes, or nothing
    depth_span: tuple[Expr, ...]
    has_tail: bool

    def emit(self, e: Emitter) -> None:
        with e.function("kernel", *KERNEL_TYPES) as (record, bases, local, task):
            header, frame = Frame.after(Header, e, record, bases)
            if self.on_matrix_unit:
                MatrixUnit.of(e).configure()
            _Task(self, e, header, frame, record, local, task).emit()
            if self.on_matrix_unit:
                MatrixUnit.of(e).release()


class _Block(NamedTuple):
    """Of the depth."""

    fields: Value  # the record through which `b` is read
    start: Value
    stop: Value
    resumes: Value
    is_last: Value
    ahead: Value


class _Task:
    def __init__(
        self, code: Driver, e: Emitter, header: Header, frame: Frame, record: Value, local: Value, task: Value
    ):
        self.code, self.e, self.header, self.frame, self.record, self.local = code, e, header, frame, record, local
        self.tile, self.dtype = code.tile, code.total
        self.panel_row = self.tile.nr * self.dtype.bits // 8  # bytes
        self.entry_bytes = entry_bytes(code.tile, len(code.row_terms))
        sizes = [*map(frame.number, code.batch_sizes), header.row_blocks, header.column_blocks]
        *self.batch, row_block, column_block = unravel(task, sizes)
        self.row_span, self.depth_span = (
            [*map(Point(frame, self.batch).value, s)] for s in (code.row_span, code.depth_span)
        )
        tiles, row_blocks = header.tiles, header.row_blocks
        if self.row_span:  # the header allows for every row, and this batch may need fewer blocks
            tiles = ceil_div(self.row_span[1] - self.row_span[0], self.tile.mr)
            row_blocks = ceil_div(tiles, ceil_div(header.tiles, header.row_blocks)).maximum(1)
        self.first_tile, self.last_tile = ((tiles * (row_block + n) // row_blocks).minimum(tiles) for n in (0, 1))
        self.first_panel, last_panel = (header.panels * (column_block + n) // header.column_blocks for n in (0, 1))
        self.panels = last_panel - self.first_panel
        self.left = self.first_panel * self.tile.nr
        self.width = (self.panels * self.tile.nr).minimum(frame.number(code.columns) - self.left)
        wrapped = (row_block + 1 < row_blocks).select(0, header.next_batch) - self.first_panel * header.next_panel
        self.next_task = (last_panel < header.panels).select(self.panels * header.next_panel, wrapped)  # bytes of `b`

    def emit(self) -> None:
        e, header = self.e, self.header
        for axis, index in enumerate(self.batch):
            e.store(self.local.at(8 * axis), index)
        self._list_tiles()
        tiles, (first, last) = self.last_tile - self.first_tile, self.depth_span or (e.constant(0), header.depth)
        with e.when(tiles > 0), e.loop(first, last.maximum(first + 1), header.depth_block) as start:
            stop, fields = (start + header.depth_block).minimum(last), self.frame.fields
            if self.code.staging:
                axis, fields = len(self.batch), self.local.at(TILES_AT - RECORD_BYTES)
                block = Range(axis, self.left, self.left + self.width), Range(axis + 1, start, stop)
                room = self.local.at(header.staged_at)
                self.code.staging.emit(self.frame, self.tile, self.batch, *block, room, header.depth_block, fields)
            behind = start // header.depth_block * header.next_depth_block
            ahead = (stop < last).select(header.next_depth_block, self.next_task - behind)
            gathering = Gathering(e, self.code.a.dtype, self.local.at(GATHERED_AT), self._outline, tiles)
            copied = [e.constant(0)] * 2 * self.code.gathers
            with e.loop(0, tiles, 1, copied) as number:
                phase = (number * ((header.turns << 16) // tiles) >> 16) * CACHE_LINE
                part = _Block(fields, start, stop, start > first, stop >= last, ahead + phase)
                arguments = self._arguments(number, part)
                if self.code.gathers:
                    arguments = arguments._replace(a=gathering.place(arguments, number, copied))
                self._tile(number, part, arguments)

    def _entry(self, number: Value) -> Value:
        return self.local.at(TILES_AT).at(number * self.entry_bytes)

    def _offset(self, entry: Value, which: int, row: Value | int) -> Value:
        return entry.at(8 * (len(Entry._fields) + which * self.tile.mr)).at(row * 8)

    def _list_tiles(self) -> None:
        """Cuts each region evenly into tiles, and works out where each row of this task's tiles lies."""
        e, axes, fixed = self.e, self.code.row_axes, len(Region._fields)
        with e.loop(self.header.regions_at, self.header.regions_end, 8 * (fixed + 2 * axes)) as at:
            words = [e.field(self.record.at(at), number) for number in range(fixed + 2 * axes)]
            region, corner, extents = Region(*words[:fixed]), words[fixed::2], words[fixed + 1 :: 2]
            if self.row_span:
                corner, extents = self.row_span[:1], [self.row_span[1] - self.row_span[0]]
                region = region._replace(rows=extents[0], tiles=ceil_div(extents[0], self.tile.mr))
            first = self.first_tile.maximum(region.first_tile) - region.first_tile
            last = (self.last_tile - region.first_tile).minimum(region.tiles)
            with e.when(first < last):
                least, longer = region.rows // region.tiles, region.rows % region.tiles
                position = unravel(first * least + first.minimum(longer), extents)
                with e.loop(first, last, 1, position) as number:
                    entry = self._entry(number + region.first_tile - self.first_tile)
                    rows = least + (number < longer).to(S64)
                    kernels = self.record.at(self.header.kernels_at).at((rows - 1) * (8 * len(Kernels._fields)))
                    head = Entry(rows, self.record.at(region.runs_at), self.record.at(region.runs_end), kernels, at)
                    for place, word in enumerate(head):
                        e.store(entry.at(8 * place), word)
                    with e.loop(0, rows, 1, position) as row:
                        point = Point(self.frame, [index + start for index, start in zip(position, corner)])
                        for which, terms in enumerate(self.code.row_terms):
                            e.store(self._offset(entry, which, row), point.offset(terms))
                        _advance(position, extents)

    def _head(self, number: Value) -> Entry:
        entry, types = self._entry(number), Entry(S64, POINTER, POINTER, POINTER, S64)
        return Entry(*(self.e.load(entry.at(8 * place), dtype) for place, dtype in enumerate(types)))

    def _outline(self, number: Value) -> Outline:
        head = self._head(number)
        return Outline(head.rows, self._offset(self._entry(number), 0, 0), head.region)

    def _arguments(self, number: Value, block: _Block) -> Arguments:
        e, tile, code, entry, head = self.e, self.tile, self.code, self._entry(number), self._head(number)
        if code.has_many_runs:  # so that each block of the depth sees only its own
            runs = self._first_run(head.runs, head.runs_end, lambda run: run.stop > block.start)
            e.store(entry.at(8), runs)
            head = head._replace(
                runs=runs, runs_end=self._first_run(runs, head.runs_end, lambda r: r.start >= block.stop)
            )
        a, a_size = Point(self.frame, self.batch).address(code.a), code.a.dtype.bits // 8
        a_step = self.frame.number(code.a_step) * a_size
        # Once a row of the next tile has begun, the processor foresees the rest.
        for row in range(min(tile.mr, MAX_ROWS)):
            start = a.at(block.start * a_step).at(e.load(self._offset(entry.at(self.entry_bytes), 0, row)) * a_size)
            for line in range(code.leading_lines):
                e.prefetch(start.at(line * CACHE_LINE))
        return Arguments(
            b_fields=block.fields,
            fields=self.frame.fields,
            bases=self.frame.bases,
            batch=self.local,
            a=a,
            rows=self._offset(entry, 0, 0),
            sums=self.local.at(self.header.sums_at).at(number * self.header.sums_step),
            runs=head.runs,
            runs_end=head.runs_end,
            height=head.rows,
            start=block.start,
            stop=block.stop,
            resumes=block.resumes.to(S64),
            column=self.left,
            columns=self.width,
            a_step=a_step,
            ahead=block.ahead,
        )

    def _tile(self, number: Value, block: _Block, arguments: Arguments) -> None:
        e, tile, code, entry, head = self.e, self.tile, self.code, self._entry(number), self._head(number)
        kernels = Kernels(*(e.load(head.kernels.at(8 * place)) for place in range(len(Kernels._fields))))
        whole_panels = kernels.last.eq(kernels.narrow).select(self.panels, self.width // tile.nr)  # or padded ones
        finished = (block.is_last & kernels.finishing.ne(0)).select(self.width // tile.nr, 0)
        with e.when(finished > 0):
            e.call(kernels.finishing.to(POINTER), *arguments._replace(columns=finished * tile.nr))
        done = [finished]  # panels whose sums are ready
        with e.loop(finished, self.panels, 1, done) as panel:
            sums = arguments.sums.at(panel * (tile.mr * self.panel_row))
            epilogue = self._epilogue(entry, head.rows, panel)
            with e.when(panel >= done[0], done):
                is_wide = panel + kernels.wide_panels <= whole_panels
                count = is_wide.select(kernels.wide_panels, 1)
                with e.when(block.is_last), e.loop(panel, panel + count) as coming:
                    self._epilogue(entry, head.rows, coming).prefetch()
                function = is_wide.select(kernels.wide, (panel < whole_panels).select(kernels.narrow, kernels.last))
                columns = epilogue.columns.minimum(count * tile.nr)
                e.call(function.to(POINTER), *arguments._replace(sums=sums, column=epilogue.column, columns=columns))
                done[0] = panel + count
            with e.when(block.is_last):
                epilogue.emit(sums, self.dtype, code.has_tail)

    def _epilogue(self, entry: Value, rows: Value, panel: Value) -> Epilogue:
        column, left = (self.first_panel + panel) * self.tile.nr, self.width - panel * self.tile.nr
        offsets = functools.partial(self._row, entry)
        return Epilogue(self.frame, self.tile, self.code.stores, self.batch, offsets, rows, column, left)

    def _first_run(self, start: Value, end: Value, is_found: Callable[[KSegment], Value]) -> Value:
        e, cursor, size = self.e, [start.to(S64)], 8 * len(KSegment._fields)
        with e.when(cursor[0] < end.to(S64), cursor), e.repeat(cursor) as again:
            found = is_found(KSegment(*(e.load(cursor[0].to(POINTER).at(at)) for at in range(0, size, 8))))
            cursor[0] = found.select(cursor[0], cursor[0] + size)
            again(~found & (cursor[0] < end.to(S64)))
        return cursor[0].to(POINTER)

    def _row(self, entry: Value, row: Value | int) -> list[Value]:
        return [self.e.load(self._offset(entry, which, row)) for which in range(len(self.code.row_terms))]


def _advance(position: list[Value], extents: list[Value]) -> None:
    """To the next point of a box, like an odometer."""
    carry = position[0].lift(1)
    for axis in range(len(position) - 1, 0, -1):
        moved = position[axis] + carry
        wraps = moved >= extents[axis]
        position[axis], carry = wraps.select(0, moved), wraps.to(S64)
    position[0] = position[0] + carry
