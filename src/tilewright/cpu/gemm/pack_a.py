"""Packing A: copying tiles so that their steps of K lie together, where each lay in a cache line of its own.

Those lines fall into few of the cache's sets. Each panel would fetch them again, as would each tile that shares one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.core.dtypes import S64
from tilewright.cpu.codegen.dots import word_type
from tilewright.cpu.codegen.emitter import Carried, Emitter
from tilewright.cpu.codegen.value import Value
from tilewright.cpu.gemm.brgemm import Arguments
from tilewright.cpu.gemm.schedule import MAX_MR, STRIDED_KC
from tilewright.kernels.plan import Dot

_TILES = 16  # that are packed together
_STEPS = 8  # that each of them takes in its turn: as many lines as one set of the cache holds
_HALF = MAX_MR // 2  # two such, overlapping, copy a step without reading too far
PACKED_A_BYTES = _TILES * STRIDED_KC * MAX_MR * 8


class TileRows(NamedTuple):
    rows: Value
    offsets: Value  # each one's, in A
    region: Value


@dataclass
class PackA:
    """For one block of K."""

    e: Emitter
    dot: Dot
    room: Value
    rows_of: Callable[[Value], TileRows]
    tiles: Value

    @property
    def _size(self) -> int:
        """Of what one row takes in a step."""
        return word_type(self.dot).bits // 8

    def place(self, args: Arguments, number: Value, packed: Carried) -> Value:
        """Where step 0 would be in the copy of a tile. `packed` holds the range of the tiles that are there."""
        with self.e.when(number >= packed[1], packed):
            packed[:] = number, self._pack(args, number)
        return self._origin(args, number - packed[0])

    def _origin(self, args: Arguments, slot: Value | int) -> Value:
        return self.room.at((slot * STRIDED_KC - args.k_start) * (MAX_MR * self._size))

    def _pack(self, args: Arguments, first: Value) -> Value:
        """The tile `first`, and those that can go with it. Returns the one after them."""
        e, size, last, region = self.e, self._size, [first], self.rows_of(first).region
        with e.loop(first, self.tiles.minimum(first + _TILES), 1, last) as number:
            tile = self.rows_of(number)
            last[0] = last[0] + (last[0].eq(number) & tile.region.eq(region) & self._is_contiguous(tile)).to(S64)
        for a_offset, start, stop in args.each_segment(e):
            a = args.a.at(a_offset)
            with e.loop(start, stop, _STEPS) as top, e.loop(first, last[0]) as number:
                tile, origin = self.rows_of(number), self._origin(args, number - first)
                first_row = a.at(e.load(tile.offsets) * (size // self.dot.k_pack))
                with e.loop(top, stop.minimum(top + _STEPS)) as k:
                    source, target = first_row.at(k * args.a_step), origin.at(k * (MAX_MR * size))
                    e.prefetch(source.at(args.a_step * (2 * _STEPS)), level=2)
                    for offset in e.constant(0), (tile.rows - _HALF) * size:
                        e.store(target.at(offset), e.load(source.at(offset), word_type(self.dot), _HALF))
            with e.when(last[0].eq(first)), e.loop(0, args.rows) as row:
                source = a.at(e.load(args.offsets.at(row * 8)) * (size // self.dot.k_pack))
                target = self._origin(args, 0).at(row * size)
                with e.loop(start, stop) as k:
                    e.store(target.at(k * (MAX_MR * size)), e.load(source.at(k * args.a_step), word_type(self.dot)))
        return last[0].maximum(first + 1)

    def _is_contiguous(self, tile: TileRows) -> Value:
        e, first, found = self.e, self.e.load(tile.offsets), [tile.rows >= _HALF]
        with e.loop(1, tile.rows, 1, found) as row:
            found[0] &= e.load(tile.offsets.at(row * 8)).eq(first + row * self.dot.k_pack)
        return found[0]
