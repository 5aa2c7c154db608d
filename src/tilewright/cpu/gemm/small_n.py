"""The micro-kernel for a few columns, which would leave most lanes empty. Its vectors run along the depth."""

import itertools
from dataclasses import dataclass

from tilewright.core.dims import evaluate, product
from tilewright.cpu.codegen.args import Frame
from tilewright.cpu.codegen.emitter import Emitter
from tilewright.cpu.codegen.jit import Code
from tilewright.cpu.codegen.lanes import added_up
from tilewright.cpu.codegen.point import Point
from tilewright.cpu.gemm.brgemm import MAX_ROWS, Arguments, RegisterTile, runs
from tilewright.cpu.target.isa import Isa
from tilewright.kernels.formula import Expr
from tilewright.kernels.plan import Contract

LEAST_ROWS = 32  # which repay packing `b`
LEAST_VECTORS = 4  # of the depth, which repay adding up the lanes


def narrow_tile(kernel: Contract, isa: Isa) -> RegisterTile | None:
    """If this micro-kernel suits. It needs each run of the depth to be whole vectors of `a`."""
    dot, columns, depth = kernel.dot, kernel.sizes[kernel.column], len(kernel.sizes) - 1
    lanes, is_plain = isa.vector_bits // dot.acc.bits, dot.k_pack == 1 and kernel.scale is None
    if not (is_plain and dot.acc.is_float and isinstance(columns, int) and 0 < columns <= lanes // 2):
        return None
    is_cut = depth in (*(along.tap for along in kernel.window_axes), *(span.axis for span in kernel.spans))
    if is_cut or kernel.a.stride(depth) != 1 or kernel.sizes[depth] % lanes != 0:
        return None
    rows, steps = kernel.sizes[kernel.batches : kernel.column], kernel.sizes[kernel.kept :]
    if evaluate(product(rows)) < LEAST_ROWS or evaluate(product(steps)) < LEAST_VECTORS * lanes:
        return None
    fitting = (n for n in range(MAX_ROWS, 0, -1) if n * columns + min(n, columns) < isa.registers)
    return RegisterTile(next(fitting), 1, lanes)


@dataclass(frozen=True)
class NarrowBrgemm(Code):
    tile: RegisterTile
    rows: int
    columns: int
    b: Expr  # contiguous in depth
    batches: int

    def emit(self, e: Emitter) -> None:
        dtype, lanes, size = self.b.dtype, self.tile.lanes, self.b.dtype.bits // 8
        zero, pairs = e.constant(0, dtype, lanes), [*itertools.product(range(self.rows), range(self.columns))]
        if self.rows < self.columns:  # hold the fewer of the two operands in registers, and stream the other
            pairs.sort(key=lambda pair: pair[::-1])
        with Arguments.function(e) as given:
            frame, batch = Frame(e, given.b_fields, given.bases), [e.field(given.batch, n) for n in range(self.batches)]
            sums = [zero] * len(pairs)
            for a, start, stop in runs(e, given, sums):
                with e.loop(start, stop, lanes, sums) as depth:
                    for row, column in pairs:
                        left = e.read(a.at(e.field(given.rows, row) * size).at(depth * size), dtype, lanes)
                        point = Point(frame, [*batch, e.constant(column), depth], self.batches + 1, lanes)
                        number = row * self.columns + column
                        sums[number] = left.fma(point.value(self.b), sums[number])
            sums += [zero] * (2 * lanes - len(sums) % lanes)
            totals = [added_up(sums[first : first + lanes]) for first in range(0, len(sums), lanes)]
            for row in range(self.rows):
                vector, lane = divmod(row * self.columns, lanes)
                picks = [lane + column % self.columns for column in range(lanes)]
                total, place = [totals[vector].shuffle(picks, totals[vector + 1])], given.sums.at(row * lanes * size)
                with e.when(given.resumes.ne(0), total):
                    total[0] = total[0] + e.load(place, dtype, lanes)
                e.store(place, total[0])
