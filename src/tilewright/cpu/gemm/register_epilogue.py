"""A micro-kernel that runs the epilogue on its registers. After a short sum, the way through memory would show."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.cpu.codegen.args import Frame
from tilewright.cpu.codegen.emitter import Emitter
from tilewright.cpu.codegen.point import is_contiguous
from tilewright.cpu.codegen.value import Value
from tilewright.cpu.gemm.brgemm import Arguments, Brgemm
from tilewright.cpu.gemm.epilogue import Epilogue
from tilewright.kernels.formula import nodes
from tilewright.kernels.plan import Store

LONGEST_SUM = 256  # in steps
LEAST_PRODUCTS = 100_000  # fewer take microseconds anyway, and would not repay the time to compile
MOST_OPERATIONS = 40  # in the epilogue, which is unrolled. A longer one hides the way through memory too.


def is_worth_it(stores: Sequence[Store], column: int, lanes: int, results: int, steps: int) -> bool:
    is_plain = all(is_contiguous(store.place, column, lanes) for store in stores)
    is_short = steps <= LONGEST_SUM and len(nodes(store.value for store in stores)) <= MOST_OPERATIONS
    return is_plain and is_short and results * steps >= LEAST_PRODUCTS


@dataclass(frozen=True, kw_only=True)
class FinishingBrgemm(Brgemm):
    """For whole panels, one at a time, in the last block of the depth."""

    stores: tuple[Store, ...]  # as the driver's
    row_sums: int

    def panel(self, e: Emitter, given: Arguments, places: list[Value]) -> None:
        width, vectors = self.tile.nr, self.tile.vectors
        self._epilogue(e, given, given.column + width).prefetch()
        sums = self.summed(e, given, places)
        # Nothing may hoist the epilogue's work above the sums, which need every register.
        column = e.opaque(given.column)
        column.multiple = width
        epilogue = self._epilogue(e, given, column)
        for row in range(self.rows):
            epilogue.finish(row, sums[row * vectors : (row + 1) * vectors])

    def _epilogue(self, e: Emitter, given: Arguments, column: Value) -> Epilogue:
        frame, batch = Frame(e, given.fields, given.bases), [e.field(given.batch, n) for n in range(self.batches)]
        offsets = functools.partial(self.offsets, e, given, self.row_sums)
        return Epilogue(frame, self.tile, self.stores, batch, offsets, self.rows, column, e.constant(self.tile.nr))
