"""The loops around the micro-kernel, which BLIS calls the macro-kernel.

A task is an MC x NC block of C. It lists its tiles of MR rows in the thread's scratch memory. Then, for each KC steps
of K, it runs every tile past the panels of B, which stay in the L2 cache.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from tilewright.core.arrays import CACHE_LINE
from tilewright.core.dims import ceil_div
from tilewright.core.dtypes import BOOL, S64, DType
from tilewright.cpu.codegen.args import KERNEL_TYPES, LOCAL_BYTES, Arg, ArgLoad, ArgStore, ArgTerm, Frame, Word
from tilewright.cpu.codegen.block import Range
from tilewright.cpu.codegen.emitter import Emitter
from tilewright.cpu.codegen.jit import Code
from tilewright.cpu.codegen.matrix_unit import MatrixUnit
from tilewright.cpu.codegen.point import Point
from tilewright.cpu.codegen.value import POINTER, Value, unravel
from tilewright.cpu.gemm.brgemm import Arguments
from tilewright.cpu.gemm.epilogue import Epilogue
from tilewright.cpu.gemm.pack_a import PACKED_A_BYTES, PackA, TileRows
from tilewright.cpu.gemm.pack_b import PACKED_B_FIELDS_BYTES, PackB
from tilewright.cpu.gemm.regions import KSegment, RegionHeader
from tilewright.cpu.gemm.schedule import NARROW_MR, RegisterTile
from tilewright.kernels.formula import Expr
from tilewright.kernels.plan import Dot

TILES_AT = 256  # in scratch memory; before that lie the batch's indices and the fields of packed B
PACKED_A_AT = LOCAL_BYTES - PACKED_A_BYTES
Item = TypeVar("Item")


class Header(NamedTuple, Generic[Word]):
    tiles: Word
    m_blocks: Word
    panels: Word
    n_blocks: Word
    k: Word
    kc: Word
    regions: Word  # these three are addresses
    regions_end: Word
    micro_kernels: Word
    packed_b_at: Word  # in scratch memory
    c_at: Word
    c_step: Word  # from tile to tile; 0 where K is one block
    next_k_block: Word  # bytes of B, for prefetching
    next_panel: Word
    next_batch: Word
    prefetch_shares: Word
    stretch: Word  # the tasks that each thread starts with. The last of them prefetches its share of the NextKernel.
    threads: Word


class NextKernel(NamedTuple):
    """After the header: where this kernel's constant B lies, and the next one's, with its size. Or zeros."""

    own: Any
    later: Any
    nbytes: Any


class MicroKernels(NamedTuple, Generic[Item]):
    """Those for one number of rows."""

    single: Item  # for one panel
    wide: Item
    wide_panels: Item  # how many that takes in a call
    tail: Item  # for a partial panel
    with_epilogue: Item  # or 0


class _TileInfo(NamedTuple):
    """One tile in a task's list. Its rows' offsets follow, MR of them for each of `row_terms`."""

    rows: Value
    segments: Value
    segments_end: Value
    micro_kernels: Value
    region: Value


class _KBlock(NamedTuple):
    b_fields: Value
    start: Value
    stop: Value
    accumulates: Value
    is_last: Value
    b_ahead: Value


@dataclass(frozen=True)
class Driver(Code):
    tile: RegisterTile
    batch_sizes: tuple[Arg, ...]
    m_axes: int
    n: Arg
    a: ArgLoad  # a batch's first element
    a_step: Arg
    row_terms: tuple[tuple[ArgTerm, ...], ...]  # of a row's offsets; the first is that in A
    stores: tuple[ArgStore, ...]  # of the batch axes, N, and those offsets
    c_dtype: DType
    on_matrix_unit: bool
    packs_a: Dot | None  # for this instruction
    has_many_segments: bool
    a_prefetch_lines: int
    m_span: tuple[Expr, ...]  # the start and stop of M, as formulas of the batch axes, or nothing
    k_span: tuple[Expr, ...]
    has_tail: bool
    streams: bool
    is_narrow: bool  # whether N is one panel
    pack_b: PackB | None = None

    @property
    def tile_info_bytes(self) -> int:
        return 8 * (len(_TileInfo._fields) + len(self.row_terms) * self.tile.mr)

    def emit(self, e: Emitter) -> None:
        with e.function("kernel", *KERNEL_TYPES) as (args, bases, local, task):
            header, frame = Frame.after(Header, e, args, bases)
            following, frame = Frame.after(NextKernel, e, frame.fields, bases)
            if self.on_matrix_unit:
                MatrixUnit.of(e).configure()
            _Task(self, header, following, frame, local, task).emit()
            if self.on_matrix_unit:
                MatrixUnit.of(e).release()
            if self.streams:
                e.fence()


class _Task:
    def __init__(
        self, code: Driver, header: Header[Value], following: NextKernel, frame: Frame, local: Value, task: Value
    ):
        self.code, self.header, self.frame, self.local = code, header, frame, local
        self.e, self.tile = frame.e, code.tile
        sizes = [*map(frame.number, code.batch_sizes), header.m_blocks, header.n_blocks]
        *self.batch, m_block, n_block = unravel(task, sizes)
        self.m_span, self.k_span = ([*map(Point(frame, self.batch).value, span)] for span in (code.m_span, code.k_span))
        tiles, m_blocks = header.tiles, header.m_blocks
        if self.m_span:  # the header allows for every row, and this batch may need fewer blocks
            tiles = ceil_div(self.m_span[1] - self.m_span[0], self.tile.mr)
            m_blocks = ceil_div(tiles, ceil_div(header.tiles, header.m_blocks)).maximum(1)
        self.first_tile, self.last_tile = ((tiles * (m_block + n) // m_blocks).minimum(tiles) for n in (0, 1))
        self.first_panel, last_panel = (header.panels * (n_block + n) // header.n_blocks for n in (0, 1))
        self.panels = last_panel - self.first_panel
        self.n_start = self.first_panel * self.tile.nr
        self.nc = (self.panels * self.tile.nr).minimum(frame.number(code.n) - self.n_start)
        behind = self.first_panel * header.next_panel
        wrapped = (m_block + 1 < m_blocks).select(0, header.next_batch) - behind
        own = (last_panel < header.panels).select(self.panels * header.next_panel, wrapped)
        behind += self.batch[-1] * header.next_batch if self.batch else 0
        share = following.later - following.own + task // header.stretch * (following.nbytes // header.threads)
        is_last = ((task + 1) % header.stretch).eq(0) & following.later.ne(following.own)
        self.next_task = is_last.select(share - behind, own)  # bytes of B

    def emit(self) -> None:
        e, code, header = self.e, self.code, self.header
        for axis, index in enumerate(self.batch):
            e.store(self.local.at(8 * axis), index)
        self._list_tiles()
        tiles, (first, last) = self.last_tile - self.first_tile, self.k_span or (e.constant(0), header.k)
        with e.when(tiles > 0), e.loop(first, last.maximum(first + 1), header.kc) as start:
            stop, b_fields = (start + header.kc).minimum(last), self.frame.fields
            if code.pack_b:
                axis, b_fields = len(self.batch), self.local.at(TILES_AT - PACKED_B_FIELDS_BYTES)
                n, k = Range(axis, self.n_start, self.n_start + self.nc), Range(axis + 1, start, stop)
                code.pack_b.emit(self.frame, self.batch, n, k, header.kc, self.local.at(header.packed_b_at), b_fields)
            behind = start // header.kc * header.next_k_block
            ahead = (stop < last).select(header.next_k_block, self.next_task - behind)
            pack_a = code.packs_a and PackA(e, code.packs_a, self.local.at(PACKED_A_AT), self._tile_rows, tiles)
            packed = [e.constant(0)] * 2 * bool(pack_a)
            with e.loop(0, tiles, 1, packed) as number:
                share = (number * ((header.prefetch_shares << 16) // tiles) >> 16) * CACHE_LINE
                block = _KBlock(b_fields, start, stop, start > first, stop >= last, ahead + share)
                arguments = self._arguments(number, block)
                if pack_a:
                    arguments = arguments._replace(a=pack_a.place(arguments, number, packed))
                self._panel_loop(number, block, arguments)

    def _listed(self, number: Value) -> Value:
        """Where a tile lies in the list."""
        return self.local.at(TILES_AT).at(number * self.code.tile_info_bytes)

    def _offset_at(self, listed: Value, which: int, row: Value | int) -> Value:
        return listed.at(8 * (len(_TileInfo._fields) + which * self.tile.mr)).at(row * 8)

    def _offsets(self, listed: Value, row: Value | int) -> list[Value]:
        return [self.e.load(self._offset_at(listed, which, row)) for which in range(len(self.code.row_terms))]

    def _info(self, number: Value) -> _TileInfo:
        listed, types = self._listed(number), (S64, POINTER, POINTER, POINTER, S64)
        return _TileInfo(*(self.e.load(listed.at(8 * place), dtype) for place, dtype in enumerate(types)))

    def _tile_rows(self, number: Value) -> TileRows:
        info = self._info(number)
        return TileRows(info.rows, self._offset_at(self._listed(number), 0, 0), info.region)

    def _list_tiles(self) -> None:
        """Splits each region evenly into tiles, and works out where each row of this task's tiles lies."""
        e, fixed = self.e, len(RegionHeader._fields)
        count = fixed + 2 * self.code.m_axes
        with e.loop(self.header.regions, self.header.regions_end, 8 * count) as at:
            values = [e.field(at.to(POINTER), number) for number in range(count)]
            region, corner, extents = RegionHeader(*values[:fixed]), values[fixed::2], values[fixed + 1 :: 2]
            if self.m_span:
                corner, extents = self.m_span[:1], [self.m_span[1] - self.m_span[0]]
                region = region._replace(rows=extents[0], tiles=ceil_div(extents[0], self.tile.mr))
            first = self.first_tile.maximum(region.first_tile) - region.first_tile
            last = (self.last_tile - region.first_tile).minimum(region.tiles)
            with e.when(first < last):
                least, longer = region.rows // region.tiles, region.rows % region.tiles
                position = unravel(first * least + first.minimum(longer), extents)
                with e.loop(first, last, 1, position) as number:
                    listed = self._listed(number + region.first_tile - self.first_tile)
                    rows = least + (number < longer).to(S64)
                    kernels = self.header.micro_kernels + (rows - 1) * (8 * len(MicroKernels._fields))
                    info = _TileInfo(rows, region.segments, region.segments_end, kernels, at)
                    for place, value in enumerate(info):
                        e.store(listed.at(8 * place), value)
                    self._list_rows(listed, rows, position, corner, extents)

    def _list_rows(
        self, listed: Value, rows: Value, position: list[Value], corner: list[Value], extents: list[Value]
    ) -> None:
        """A tile's offsets. `position` is its first row's in the region, and moves on to the next tile's."""
        e, last, row_terms = self.e, len(position) - 1, self.code.row_terms

        def offsets() -> Iterator[Value]:
            return map(Point(self.frame, [index + start for index, start in zip(position, corner)]).offset, row_terms)

        is_even = all(term.divisor == 1 for terms in row_terms for term in terms if term.axis == last)
        in_line = position[last] + rows <= extents[last] if is_even and last else e.constant(is_even, BOOL)
        with e.when(in_line, position):  # so the offsets are evenly spaced, and make one vector
            for which, (first, terms) in enumerate(zip(offsets(), row_terms)):
                step = self.frame.number(next((term.stride for term in terms if term.axis == last), 0))
                spaced = e.constants(range(self.tile.mr), S64) * step + first
                e.store(self._offset_at(listed, which, 0), spaced.splat(self.tile.mr))
            position[last] += rows - 1
            _advance(position, extents)
        with e.when(~in_line, position), e.loop(0, rows, 1, position) as row:
            for which, offset in enumerate(offsets()):
                e.store(self._offset_at(listed, which, row), offset)
            _advance(position, extents)

    def _arguments(self, number: Value, block: _KBlock) -> Arguments:
        e, code, listed, info = self.e, self.code, self._listed(number), self._info(number)
        segments, segments_end = info.segments, info.segments_end
        if code.has_many_segments:
            segments = self._find_segment(segments, segments_end, lambda segment: segment.stop > block.start)
            e.store(listed.at(8), segments)
            segments_end = self._find_segment(segments, segments_end, lambda segment: segment.start >= block.stop)
        a, size = Point(self.frame, self.batch).address(code.a), code.a.dtype.bits // 8
        a_step = self.frame.number(code.a_step) * size
        # Once a row of the next tile has begun, the hardware prefetches the rest.
        for row in range(min(self.tile.mr, NARROW_MR)):
            block_start = a.at(block.start * a_step)
            start = block_start.at(e.load(self._offset_at(listed.at(code.tile_info_bytes), 0, row)) * size)
            for line in range(code.a_prefetch_lines):
                e.prefetch(start.at(line * CACHE_LINE))
        return Arguments(
            b_fields=block.b_fields,
            fields=self.frame.fields,
            bases=self.frame.bases,
            batch=self.local,
            a=a,
            offsets=self._offset_at(listed, 0, 0),
            c=self.local.at(self.header.c_at).at(number * self.header.c_step),
            segments=segments,
            segments_end=segments_end,
            rows=info.rows,
            k_start=block.start,
            k_stop=block.stop,
            accumulates=block.accumulates.to(S64),
            n_start=self.n_start,
            columns=self.nc,
            a_step=a_step,
            b_ahead=block.b_ahead,
        )

    def _panel_loop(self, number: Value, block: _KBlock, arguments: Arguments) -> None:
        """Takes one tile past all the task's panels."""
        e, nr, code, listed, info = self.e, self.tile.nr, self.code, self._listed(number), self._info(number)
        kernels = e.load_words(MicroKernels, info.micro_kernels)
        whole_panels = kernels.tail.eq(kernels.single).select(self.panels, self.nc // nr)  # or padded ones
        stored = (block.is_last & kernels.with_epilogue.ne(0)).select(
            1 if code.is_narrow else self.nc // nr, e.constant(0)
        )
        with e.when(stored > 0):
            e.call(kernels.with_epilogue.to(POINTER), *arguments._replace(columns=(stored * nr).minimum(self.nc)))
        done = [stored]  # panels whose part of C is ready
        with e.loop(stored, self.panels, 1, done) as panel:
            c = arguments.c.at(panel * (self.tile.mr * nr * code.c_dtype.bits // 8))
            epilogue = self._epilogue(listed, info.rows, panel)
            with e.when(panel >= done[0], done):
                is_wide = panel + kernels.wide_panels <= whole_panels
                count = is_wide.select(kernels.wide_panels, 1)
                with e.when(block.is_last), e.loop(panel, panel + count) as coming:
                    self._epilogue(listed, info.rows, coming).prefetch()
                function = is_wide.select(kernels.wide, (panel < whole_panels).select(kernels.single, kernels.tail))
                columns = epilogue.columns.minimum(count * nr)
                e.call(function.to(POINTER), *arguments._replace(c=c, n_start=epilogue.n_start, columns=columns))
                done[0] = panel + count
            with e.when(block.is_last):
                epilogue.emit(c, code.c_dtype, code.has_tail)

    def _epilogue(self, listed: Value, rows: Value, panel: Value) -> Epilogue:
        n_start, columns = (self.first_panel + panel) * self.tile.nr, self.nc - panel * self.tile.nr
        offsets, code = functools.partial(self._offsets, listed), self.code
        return Epilogue(self.frame, self.tile, code.stores, self.batch, offsets, rows, n_start, columns, code.streams)

    def _find_segment(self, start: Value, end: Value, is_found: Callable[[KSegment[Value]], Value]) -> Value:
        e, cursor, size = self.e, [start.to(S64)], 8 * len(KSegment._fields)
        with e.when(cursor[0] < end.to(S64), cursor), e.repeat(cursor) as again:
            found = is_found(e.load_words(KSegment, cursor[0].to(POINTER)))
            cursor[0] = found.select(cursor[0], cursor[0] + size)
            again(~found & (cursor[0] < end.to(S64)))
        return cursor[0].to(POINTER)


def _advance(position: list[Value], extents: list[Value]) -> None:
    """To the next point of a box, like an odometer."""
    carry = position[0].lift(1)
    for axis in range(len(position) - 1, 0, -1):
        moved = position[axis] + carry
        wraps = moved >= extents[axis]
        position[axis], carry = wraps.select(0, moved), wraps.to(S64)
    position[0] = position[0] + carry
