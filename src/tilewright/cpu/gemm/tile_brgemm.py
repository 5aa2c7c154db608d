"""The micro-kernel on a matrix unit. It has the same arguments, panels of B and layout of C as the one on vectors.

A register is loaded from 16 rows at one stride. Rows that are not, and the end of a segment, go through a copy.
"""

from dataclasses import dataclass
from typing import NamedTuple

from tilewright.core.dtypes import BOOL, S32, S64, U32
from tilewright.cpu.codegen.args import ArgLoad, Frame
from tilewright.cpu.codegen.emitter import Emitter
from tilewright.cpu.codegen.jit import Code
from tilewright.cpu.codegen.matrix_unit import ROW_BYTES, ROWS, MatrixUnit
from tilewright.cpu.codegen.point import Point
from tilewright.cpu.codegen.value import Value
from tilewright.cpu.gemm.brgemm import Arguments
from tilewright.cpu.gemm.schedule import RegisterTile
from tilewright.kernels.plan import Dot

_A, _B = 4, 6  # the first register of each; those before hold 2 by 2 tiles of C
_STEPS = ROW_BYTES // 4  # of K, in one instruction


class _Half(NamedTuple):
    """16 rows of A. The second half ends at the last row, so it may repeat some of the first."""

    top: Value
    first: Value  # the offset of its first row,
    stride: Value  # and from there to the next, in bytes
    is_strided: Value
    copy: Value


@dataclass(frozen=True)
class TileBrgemm(Code):
    tile: RegisterTile
    dot: Dot
    b: ArgLoad  # from whole panels, of the batch axes, N and K
    batches: int

    def emit(self, e: Emitter) -> None:
        with Arguments.function(e) as args:
            args = args._replace(n_start=e.assume_multiple(args.n_start, self.tile.nr))
            unit, panel_row = MatrixUnit.of(e), 4 * self.tile.nr
            halves = [self._half(e, args, top) for top in (e.constant(0), (args.rows - ROWS).maximum(0))]
            b_copy = e.stack(_STEPS * panel_row)
            for left in range(0, self.tile.vectors, 2):
                columns = range(min(2, self.tile.vectors - left))
                places = {
                    2 * i + j: args.c.at(half.top * panel_row).at((left + j) * ROW_BYTES)
                    for i, half in enumerate(halves)
                    for j in columns
                }
                with e.when(args.accumulates.eq(0)):
                    for register in places:
                        unit.zero(register)
                with e.when(args.accumulates.ne(0)):
                    for register, place in places.items():
                        unit.load(register, place, panel_row)
                for a_offset, start, stop in args.each_segment(e):
                    a = args.a.at(a_offset)
                    with e.loop(start, stop, _STEPS) as k:
                        b = self._locate_b(e, args, k, stop - k, b_copy)
                        for j in columns:
                            unit.load(_B + j, b.at((left + j) * ROW_BYTES), panel_row)
                        for i, half in enumerate(halves):
                            unit.load(_A + i, *self._locate_a(e, args, half, a.at(k * 4), stop - k))
                            for j in columns:
                                unit.multiply(self.dot, 2 * i + j, _A + i, _B + j)
                for register, place in places.items():
                    unit.store(register, place, panel_row)

    def _offset(self, e: Emitter, args: Arguments, row: Value) -> Value:
        return e.load(args.offsets.at(row.minimum(args.rows - 1) * 8)) * (self.dot.a.bits // 8)

    def _half(self, e: Emitter, args: Arguments, top: Value) -> _Half:
        first = self._offset(e, args, top)
        stride, is_strided = self._offset(e, args, top + 1) - first, [e.constant(1, BOOL)]
        with e.loop(2, ROWS, 1, is_strided) as row:
            is_strided[0] = is_strided[0] & self._offset(e, args, top + row).eq(first + row * stride)
        return _Half(top, first, stride, is_strided[0], e.stack(ROWS * ROW_BYTES))

    def _locate_a(self, e: Emitter, args: Arguments, half: _Half, a: Value, steps: Value) -> tuple[Value, Value]:
        in_place = half.is_strided & (steps >= _STEPS)
        with e.when(~in_place), e.loop(0, ROWS) as row:
            mask = e.constants(range(_STEPS), S32) < steps.minimum(_STEPS).to(S32)
            words = e.load(a.at(self._offset(e, args, half.top + row)), U32, _STEPS, mask)
            e.store(half.copy.at(row * ROW_BYTES), words)
        return in_place.select(a.at(half.first), half.copy), in_place.select(half.stride, e.constant(ROW_BYTES, S64))

    def _locate_b(self, e: Emitter, args: Arguments, k: Value, steps: Value, copy: Value) -> Value:
        """Beyond the segment lie other weights or none, and a NaN among those would survive the zeros in A."""
        batch, width = args.batch_indices(e, self.batches), self.tile.nr
        b = Point(Frame(e, args.b_fields, args.bases), [*batch, args.n_start, k]).address(self.b)
        with e.when(steps < _STEPS):
            with e.loop(0, steps) as row:
                e.store(copy.at(row * (4 * width)), e.load(b.at(row * (4 * width)), U32, width))
            with e.loop(steps, _STEPS) as row:
                e.store(copy.at(row * (4 * width)), e.constant(0, U32, width))
        return (steps < _STEPS).select(copy, b)
