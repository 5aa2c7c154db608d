"""The micro-kernel for a small N, which would leave most lanes empty. Its vectors run along K."""

import itertools
from dataclasses import dataclass

from tilewright.cpu.codegen.args import Frame
from tilewright.cpu.codegen.emitter import Emitter
from tilewright.cpu.codegen.jit import Code
from tilewright.cpu.codegen.lanes import added_up
from tilewright.cpu.codegen.point import Point
from tilewright.cpu.gemm.brgemm import Arguments
from tilewright.cpu.gemm.schedule import RegisterTile
from tilewright.kernels.formula import Expr


@dataclass(frozen=True)
class SmallNBrgemm(Code):
    tile: RegisterTile
    rows: int
    n: int
    b: Expr  # contiguous along K
    batches: int

    def emit(self, e: Emitter) -> None:
        dtype, lanes, size = self.b.dtype, self.tile.lanes, self.b.dtype.bits // 8
        zero, pairs = e.constant(0, dtype, lanes), [*itertools.product(range(self.rows), range(self.n))]
        if self.rows < self.n:  # hold the fewer of the two operands in registers, and stream the other
            pairs.sort(key=lambda pair: pair[::-1])
        with Arguments.function(e) as args:
            frame, batch = Frame(e, args.b_fields, args.bases), args.batch_indices(e, self.batches)
            acc = [zero] * len(pairs)
            for a_offset, start, stop in args.each_segment(e, acc):
                a = args.a.at(a_offset)
                with e.loop(start, stop, lanes, acc) as k:
                    for row, column in pairs:
                        left = e.read(a.at(e.field(args.offsets, row) * size).at(k * size), dtype, lanes)
                        right = Point(frame, [*batch, e.constant(column), k], self.batches + 1, lanes).value(self.b)
                        acc[row * self.n + column] = left.fma(right, acc[row * self.n + column])
            acc += [zero] * (2 * lanes - len(acc) % lanes)
            sums = [added_up(acc[first : first + lanes]) for first in range(0, len(acc), lanes)]
            for row in range(self.rows):
                vector, lane = divmod(row * self.n, lanes)
                picks = [lane + column % self.n for column in range(lanes)]
                c, place = [sums[vector].shuffle(picks, sums[vector + 1])], args.c.at(row * lanes * size)
                with e.when(args.accumulates.ne(0), c):
                    c[0] = c[0] + e.load(place, dtype, lanes)
                e.store(place, c[0])
