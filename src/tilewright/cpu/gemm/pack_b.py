"""Packing B: a task computes KC x NC of it into panels in its scratch memory, where many tiles then read it."""

import functools
from typing import NamedTuple

from tilewright.core.arrays import CACHE_LINE
from tilewright.core.dtypes import DType
from tilewright.cpu.codegen.args import ArgLoad, ArgTerm, Field, Frame
from tilewright.cpu.codegen.block import Range, points
from tilewright.cpu.codegen.point import Point
from tilewright.cpu.codegen.value import Value
from tilewright.cpu.gemm.k_loop import KLoop, panel_points
from tilewright.cpu.gemm.schedule import RegisterTile
from tilewright.engine.memory_plan import ABSOLUTE
from tilewright.kernels.formula import ALWAYS, ZERO, Expr, nodes_of

PACKED_B_FIELDS_BYTES = 24  # of those that `packed_b_load` reads
_ROWS_AHEAD = 8


class PackB(NamedTuple):
    tile: RegisterTile
    b: Expr
    k_loop: KLoop | None  # if B is best read panel by panel, and not row by row
    has_tail: bool

    def emit(self, frame: Frame, batch: list[Value], n: Range, k: Range, kc: Value, room: Value, fields: Value) -> None:
        """Fills `room`, and the `fields` through which `packed_b_load` reads it."""
        e, tile, size = frame.e, self.tile, self.b.dtype.bits // 8
        panel_row = tile.nr * size
        pitch = kc * panel_row + CACHE_LINE  # the extra line spreads panels over cache sets
        origin = room.at(-(n.start // tile.nr * pitch + k.start * panel_row))
        whole = n.stop // tile.nr * tile.nr

        def place(column: Value, row: Value) -> Value:
            return origin.at(column // tile.nr * pitch).at(row * panel_row).at(column % tile.nr * size)

        def store(group: list[Point], first: Value | None = None) -> None:
            for number, (point, value) in enumerate([(point, point.value(self.b)) for point in group]):
                column, row = point.indices[-2:]
                e.store(place(column if first is None else first + number * tile.lanes, row), value.splat(tile.lanes))

        def panel(k_loop: KLoop, first: Value, columns: Value | None) -> None:
            points_at = functools.partial(panel_points, frame, tile, batch, first, columns)
            for start, stop in k_loop.groups(e, k.start, k.stop):
                for group, _ in k_loop.steps(self.b, points_at, start, stop, []):
                    store(group, first)

        if self.k_loop:
            with e.loop(n.start, whole, tile.nr) as first:
                panel(self.k_loop, first, None)
            with e.when(whole < n.stop):
                panel(self.k_loop, whole, n.stop - whole)
        else:
            with e.when(whole < n.stop), e.loop(k.start, k.stop) as row:  # stale bits may be slow subnormals
                e.store(place(whole, row), e.constant(0, self.b.dtype, tile.nr))
            loads, shape = nodes_of(ArgLoad, self.b), (tile.lanes, tile.vectors, self.has_tail)
            streams = [x for x in loads if x.stride(n.axis) == 1 and x.stride(k.axis) != 0 and x.further is ZERO]
            for group in points(frame, [*batch, n.start, k.start], k, n, *shape, [self.b], in_strips=True):
                store(group)
                for stream in streams:  # short parts of rows that lie far apart, which the hardware does not prefetch
                    for point in group[:: max(8 * CACHE_LINE // (tile.lanes * stream.dtype.bits), 1)]:
                        later = Point(frame, [*point.indices[:-1], point.indices[-1] + _ROWS_AHEAD])
                        e.prefetch(later.address(stream), level=2)
        for number, value in enumerate([e.constant(ABSOLUTE), origin, pitch // size - tile.nr]):
            e.store(fields.at(8 * number), value)


def packed_b_load(dtype: DType, tile: RegisterTile, n_axis: int) -> ArgLoad:
    terms = ArgTerm(n_axis, 1, 1), ArgTerm(n_axis, tile.nr, Field(2)), ArgTerm(n_axis + 1, 1, tile.nr)
    return ArgLoad.intern("load", dtype, (ZERO, ALWAYS), address=Field(0), offset=0, terms=terms, is_ordered=False)
