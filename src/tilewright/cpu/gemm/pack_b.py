"""Computing a block of `b` into panels in local scratch memory, where many tiles then read it."""

from typing import NamedTuple

from tilewright.core.arrays import CACHE_LINE
from tilewright.core.dtypes import DType
from tilewright.cpu.codegen.args import ABSOLUTE, ArgLoad, ArgTerm, Field, Frame
from tilewright.cpu.codegen.block import Range, points
from tilewright.cpu.codegen.point import Point
from tilewright.cpu.codegen.value import Value
from tilewright.cpu.gemm.brgemm import RegisterTile
from tilewright.cpu.gemm.k_loop import KLoop
from tilewright.kernels.formula import ALWAYS, ZERO, Access, Expr, nodes_of

RECORD_BYTES = 24
ROWS_AHEAD = 8


class Staging(NamedTuple):
    b: Expr
    walk: KLoop | None  # if `b` is best read panel by panel, and not row by row
    has_tail: bool

    def emit(
        self,
        frame: Frame,
        tile: RegisterTile,
        batch: list[Value],
        columns: Range,
        depths: Range,
        block: Value,
        depth_block: Value,
        record: Value,
    ) -> None:
        """Fills `block`, and the `record` through which `staged_load` reads it."""
        e, size = frame.e, self.b.dtype.bits // 8
        panel_row = tile.nr * size
        step = depth_block * panel_row + CACHE_LINE  # the extra line spreads panels over cache sets
        origin = block.at(-(columns.start // tile.nr * step + depths.start * panel_row))
        whole = columns.stop // tile.nr * tile.nr

        def place(column: Value, depth: Value) -> Value:
            return origin.at(column // tile.nr * step).at(depth * panel_row).at(column % tile.nr * size)

        def store(group: list[Point], first: Value | None = None) -> None:
            for number, (point, value) in enumerate([(point, point.value(self.b)) for point in group]):
                column, depth = point.indices[-2:]
                e.store(place(column if first is None else first + number * tile.lanes, depth), value.splat(tile.lanes))

        def panel(walk: KLoop, column: Value, left: Value | None) -> None:
            column.multiple = tile.nr
            for start, stop in walk.groups(e, depths.start, depths.stop):
                steady = [walk.steady(self.b, point) for point in tile.points(frame, batch, column, start, left)]
                for depth in (depth for steps in walk.steps(e, start, stop) for depth in steps):
                    group = tile.points(frame, batch, column, depth, left)
                    for point, values in zip(group, steady):
                        point.values |= values
                    store(group, column)

        if self.walk:
            with e.loop(columns.start, whole, tile.nr) as column:
                panel(self.walk, column, None)
            with e.when(whole < columns.stop):
                panel(self.walk, whole, columns.stop - whole)
        else:
            with (
                e.when(whole < columns.stop),
                e.loop(depths.start, depths.stop) as depth,
            ):  # stale bits may be slow subnormals
                e.store(place(whole, depth), e.constant(0, self.b.dtype, tile.nr))
            streams = [
                load
                for load in nodes_of(Access, self.b)
                if load.stride(columns.axis) == 1 and load.stride(depths.axis) != 0 and load.operands[0] is ZERO
            ]
            indices = [*batch, columns.start, depths.start]
            shape = tile.lanes, tile.vectors, self.has_tail
            for group in points(frame, indices, depths, columns, *shape, [self.b], in_strips=True):
                store(group)
                for stream in streams:  # short pieces of rows that lie far apart, which the processor does not foresee
                    for point in group[:: max(8 * CACHE_LINE // (tile.lanes * stream.dtype.bits), 1)]:
                        later = Point(frame, [*point.indices[:-1], point.indices[-1] + ROWS_AHEAD])
                        e.prefetch(later.address(stream), level=2)
        for number, word in enumerate([e.constant(ABSOLUTE), origin, step // size - tile.nr]):
            e.store(record.at(8 * number), word)


def packed_b_load(dtype: DType, tile: RegisterTile, column: int) -> ArgLoad:
    terms = (column, 1, 1), (column, tile.nr, Field(2)), (column + 1, 1, tile.nr)
    return ArgLoad.intern(
        "load", dtype, (ZERO, ALWAYS), address=Field(0), offset=0, terms=tuple(ArgTerm(*t) for t in terms)
    )
