"""The micro-kernel on a matrix unit. It has the same arguments, panels and sums as the one on vectors.

A register is loaded from 16 rows at even steps. Rows that are not, and the end of a run, go through a copy.
"""

from dataclasses import dataclass
from typing import NamedTuple

from tilewright.core.dtypes import BOOL, S32, S64, U32
from tilewright.cpu.codegen.args import Frame
from tilewright.cpu.codegen.emitter import Emitter
from tilewright.cpu.codegen.jit import Code
from tilewright.cpu.codegen.matrix_unit import ROW_BYTES, ROWS, MatrixUnit
from tilewright.cpu.codegen.point import Point
from tilewright.cpu.codegen.value import Value
from tilewright.cpu.gemm.brgemm import Arguments, RegisterTile, runs
from tilewright.kernels.formula import Expr
from tilewright.kernels.plan import Dot

HEIGHT = 2 * ROWS
_A, _B = 4, 6  # the first register of each; those before hold 2 by 2 tiles of sums
_STEPS = ROW_BYTES // 4  # of the depth, in one instruction


class _Half(NamedTuple):
    """16 rows of `a`. The second half ends at the last row, so it may repeat some of the first."""

    top: Value
    first: Value  # the offset of its first row,
    stride: Value  # and from there to the next, in bytes
    is_even: Value
    copy: Value


@dataclass(frozen=True)
class TileBrgemm(Code):
    tile: RegisterTile
    dot: Dot
    b: Expr  # a load from whole panels, of the batch axes, the column and the depth
    batches: int

    def emit(self, e: Emitter) -> None:
        with Arguments.function(e) as given:
            given.column.multiple = self.tile.nr
            unit, panel_row = MatrixUnit.of(e), 4 * self.tile.nr
            halves = [self._half(e, given, top) for top in (e.constant(0), (given.height - ROWS).maximum(0))]
            b_copy = e.stack(_STEPS * panel_row)
            for left in range(0, self.tile.vectors, 2):
                columns = range(min(2, self.tile.vectors - left))
                places = {
                    2 * i + j: given.sums.at(half.top * panel_row).at((left + j) * ROW_BYTES)
                    for i, half in enumerate(halves)
                    for j in columns
                }
                with e.when(given.resumes.eq(0)):
                    for register in places:
                        unit.zero(register)
                with e.when(given.resumes.ne(0)):
                    for register, place in places.items():
                        unit.load(register, place, panel_row)
                for a, start, stop in runs(e, given):
                    with e.loop(start, stop, _STEPS) as depth:
                        b = self._right(e, given, depth, stop - depth, b_copy)
                        for j in columns:
                            unit.load(_B + j, b.at((left + j) * ROW_BYTES), panel_row)
                        for i, half in enumerate(halves):
                            unit.load(_A + i, *self._left(e, given, half, a.at(depth * 4), stop - depth))
                            for j in columns:
                                unit.multiply(self.dot, 2 * i + j, _A + i, _B + j)
                for register, place in places.items():
                    unit.store(register, place, panel_row)

    def _offset(self, e: Emitter, given: Arguments, row: Value) -> Value:
        return e.load(given.rows.at(row.minimum(given.height - 1) * 8)) * (self.dot.a.bits // 8)

    def _half(self, e: Emitter, given: Arguments, top: Value) -> _Half:
        first = self._offset(e, given, top)
        stride, is_even = self._offset(e, given, top + 1) - first, [e.constant(1, BOOL)]
        with e.loop(2, ROWS, 1, is_even) as row:
            is_even[0] = is_even[0] & self._offset(e, given, top + row).eq(first + row * stride)
        return _Half(top, first, stride, is_even[0], e.stack(ROWS * ROW_BYTES))

    def _left(self, e: Emitter, given: Arguments, half: _Half, a: Value, steps: Value) -> tuple[Value, Value]:
        in_place = half.is_even & (steps >= _STEPS)
        with e.when(~in_place), e.loop(0, ROWS) as row:
            mask = e.constants(range(_STEPS), S32) < steps.minimum(_STEPS).to(S32)
            words = e.load(a.at(self._offset(e, given, half.top + row)), U32, _STEPS, mask)
            e.store(half.copy.at(row * ROW_BYTES), words)
        return in_place.select(a.at(half.first), half.copy), in_place.select(half.stride, e.constant(ROW_BYTES, S64))

    def _right(self, e: Emitter, given: Arguments, depth: Value, steps: Value, copy: Value) -> Value:
        """Beyond the run lie other weights or none, and a NaN among those would survive the zeros in `a`."""
        batch, width = [e.field(given.batch, axis) for axis in range(self.batches)], self.tile.nr
        b = Point(Frame(e, given.b_fields, given.bases), [*batch, given.column, depth]).address(self.b)
        with e.when(steps < _STEPS):
            with e.loop(0, steps) as row:
                e.store(copy.at(row * (4 * width)), e.load(b.at(row * (4 * width)), U32, width))
            with e.loop(steps, _STEPS) as row:
                e.store(copy.at(row * (4 * width)), e.constant(0, U32, width))
        return (steps < _STEPS).select(copy, b)
