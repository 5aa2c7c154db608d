"""Copying tiles of `a` so that their steps lie together, where each lay in a cache line of its own.

Those lines fall into few of the cache's sets. Each panel would fetch them again, as would each tile that shares one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.core.dtypes import S64, DType
from tilewright.cpu.codegen.emitter import Carried, Emitter
from tilewright.cpu.codegen.value import Value
from tilewright.cpu.gemm.brgemm import MAX_ROWS, STRIDED_BLOCK, Arguments, runs

TOGETHER = 16  # tiles
STEPS = 8  # that each of them takes in its turn: as many lines as one set of the cache holds
PART = MAX_ROWS // 2  # two such, overlapping, copy a step without reading too far
GATHERED_BYTES = TOGETHER * STRIDED_BLOCK * MAX_ROWS * 8


class Outline(NamedTuple):
    """Of a tile."""

    height: Value
    rows: Value  # each one's offset in `a`
    region: Value


@dataclass
class Gathering:
    """For one block of the depth."""

    e: Emitter
    dtype: DType
    room: Value
    outline: Callable[[Value], Outline]
    tiles: Value

    def place(self, given: Arguments, number: Value, copied: Carried) -> Value:
        """Where depth 0 would be in the copy of a tile. `copied` holds the range of those that are there."""
        with self.e.when(number >= copied[1], copied):
            copied[:] = number, self._copy(given, number)
        return self._origin(given, number - copied[0])

    def _origin(self, given: Arguments, slot: Value | int) -> Value:
        return self.room.at((slot * STRIDED_BLOCK - given.start) * (MAX_ROWS * self.dtype.bits // 8))

    def _copy(self, given: Arguments, first: Value) -> Value:
        """The tile `first`, and those that can go with it. Returns the one after them."""
        e, size, last, region = self.e, self.dtype.bits // 8, [first], self.outline(first).region
        with e.loop(first, self.tiles.minimum(first + TOGETHER), 1, last) as number:
            tile = self.outline(number)
            last[0] = last[0] + (last[0].eq(number) & tile.region.eq(region) & self._is_one_piece(tile)).to(S64)
        for a, start, stop in runs(e, given):
            with e.loop(start, stop, STEPS) as top, e.loop(first, last[0]) as number:
                tile, origin = self.outline(number), self._origin(given, number - first)
                piece = a.at(e.load(tile.rows) * size)
                with e.loop(top, stop.minimum(top + STEPS)) as depth:
                    source, target = piece.at(depth * given.a_step), origin.at(depth * (MAX_ROWS * size))
                    e.prefetch(source.at(given.a_step * (2 * STEPS)), level=2)
                    for offset in e.constant(0), (tile.height - PART) * size:
                        e.store(target.at(offset), e.load(source.at(offset), self.dtype, PART))
            with e.when(last[0].eq(first)), e.loop(0, given.height) as row:
                source, target = a.at(e.load(given.rows.at(row * 8)) * size), self._origin(given, 0).at(row * size)
                with e.loop(start, stop) as depth:
                    e.store(target.at(depth * (MAX_ROWS * size)), e.load(source.at(depth * given.a_step), self.dtype))
        return last[0].maximum(first + 1)

    def _is_one_piece(self, tile: Outline) -> Value:
        e, first, found = self.e, self.e.load(tile.rows), [tile.height >= PART]
        with e.loop(1, tile.height, 1, found) as row:
            found[0] &= e.load(tile.rows.at(row * 8)).eq(first + row)
        return found[0]
