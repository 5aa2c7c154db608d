"""The batch-reduce GEMM micro-kernel: one tile of accumulators, summed over a list of runs of the depth."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewright.core.arrays import CACHE_LINE
from tilewright.core.dims import ceil_div
from tilewright.core.dtypes import S64, DType
from tilewright.cpu.emitter import Emitter
from tilewright.cpu.isa import Isa
from tilewright.cpu.jit import Code
from tilewright.cpu.point import Point
from tilewright.cpu.record import Frame
from tilewright.cpu.value import POINTER, Value
from tilewright.kernels.formula import Expr, nodes

MAX_ROWS = 8  # each row's address takes a general register
BUSY_CHAINS = 8  # independent sums that keep two multiply-add units of latency 4 busy
PREFETCH_PHASES = 4  # this many tiles take turns to fetch the next block of `b`
UNROLL = 4


class Tile(NamedTuple):
    """The accumulators that fit in the registers. A panel is one tile wide."""

    rows: int
    vectors: int
    lanes: int

    @staticmethod
    def choose(isa: Isa, dtype: DType, columns: int) -> "Tile":
        lanes, widest = isa.vector_bits // dtype.bits, isa.registers // 8
        needed = max(ceil_div(columns, lanes), 1)
        vectors = ceil_div(needed, ceil_div(needed, widest))
        return Tile(min((isa.registers - vectors - 2) // vectors, MAX_ROWS), vectors, lanes)

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def panels_for(self, rows: int) -> int:
        """A tile of few rows spans several panels, or it would wait on its own sums."""
        return int(ceil_div(BUSY_CHAINS, rows * self.vectors))


class Run(NamedTuple):
    """Depths [start, stop), for which `a` lies `a_offset` bytes from where the rows and the depth alone put it."""

    a_offset: Any
    start: Any
    stop: Any


class Arguments(NamedTuple):
    fields: Value  # the record of `b`
    bases: Value
    batch: Value  # its indices
    a: Value
    rows: Value  # each one's offset in `a`
    sums: Value  # panel by panel, each a whole Tile
    runs: Value
    runs_end: Value
    start: Value  # the part of the depth to sum; above 0, the sums go on from what they hold
    stop: Value
    column: Value
    columns_left: Value
    a_step: Value
    ahead: Value  # bytes from what is read of `b` to what is prefetched


@dataclass(frozen=True)
class Brgemm(Code):
    tile: Tile
    rows: int
    panels: int
    b: Expr  # of the batch axes, the column and the depth
    batches: int
    unit_step: bool  # whether `a` is contiguous in depth
    masked: bool
    prefetches: bool

    def emit(self, e: Emitter) -> None:
        with e.function("kernel", *[POINTER] * 8, *[S64] * 6) as values:
            given = Arguments(*values)
            given.column.multiple = self.tile.width
            dtype, lanes, size = self.b.dtype, self.tile.lanes, self.b.dtype.bits // 8
            places = [
                given.sums.at(((panel * self.tile.rows + row) * self.tile.vectors + vector) * lanes * size)
                for row in range(self.rows)
                for panel in range(self.panels)
                for vector in range(self.tile.vectors)
            ]
            sums = [e.constant(0, dtype, lanes)] * len(places)
            with e.when(given.start > 0, sums):
                sums[:] = [e.load(place, dtype, lanes) for place in places]
            with e.loop(given.runs.to(S64), given.runs_end.to(S64), 8 * len(Run._fields), sums) as address:
                run = Run(*(e.field(address.to(POINTER), number) for number in range(len(Run._fields))))
                a = given.a.at(run.a_offset)
                rows = [a.at(e.field(given.rows, row) * size) for row in range(self.rows)]
                start, stop = run.start.maximum(given.start), run.stop.minimum(given.stop)
                middle = start + (stop - start & -UNROLL)
                with e.loop(start, middle, UNROLL, sums) as depth:
                    self._prefetch(e, given, depth)
                    for step in range(UNROLL):
                        self._step(e, given, rows, depth + step, sums)
                with e.loop(middle.maximum(start), stop, 1, sums) as depth:
                    self._step(e, given, rows, depth, sums)
            for place, total in zip(places, sums):
                e.store(place, total)

    def _point(self, e: Emitter, given: Arguments, vector: int, depth: Value) -> Point:
        lanes = self.tile.lanes
        batch = [e.field(given.batch, axis) for axis in range(self.batches)]
        count = given.columns_left - vector * lanes if self.masked else None
        indices = [*batch, given.column + vector * lanes, depth]
        return Point(Frame(e, given.fields, given.bases), indices, self.batches, lanes, count)

    def _step(self, e: Emitter, given: Arguments, rows: list[Value], depth: Value, sums: list[Value]) -> None:
        width = self.panels * self.tile.vectors
        offset = depth * (self.b.dtype.bits // 8) if self.unit_step else depth * given.a_step
        pairs = [(row, vector) for row in range(self.rows) for vector in range(width)]
        if self.rows < width:  # hold the fewer of the two operands in registers, and stream the other past them
            pairs.sort(key=lambda pair: pair[::-1])
        b: dict[int, Value] = {}
        for row, vector in pairs:
            if vector not in b:
                b[vector] = self._point(e, given, vector, depth).value(self.b)
            a = e.read(rows[row].at(offset), self.b.dtype)
            sums[row * width + vector] = a.fma(b[vector], sums[row * width + vector])

    def _prefetch(self, e: Emitter, given: Arguments, depth: Value) -> None:
        if self.prefetches:
            place = nodes([self.b], "load")[0]
            target = self._point(e, given, 0, depth).address(place).at(given.ahead)
            for offset in range(0, UNROLL * self.tile.width * place.dtype.bits // 8, PREFETCH_PHASES * CACHE_LINE):
                e.prefetch(target.at(offset), level=2)
