"""The batch-reduce GEMM micro-kernel: one register tile of C, summed over a list of segments of K."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tilewright.core.arrays import CACHE_LINE
from tilewright.core.dims import ceil_div
from tilewright.core.dtypes import S64
from tilewright.cpu.codegen.args import ArgLoad, Frame
from tilewright.cpu.codegen.dots import arranged, dot_step
from tilewright.cpu.codegen.emitter import Carried, Emitter
from tilewright.cpu.codegen.jit import Code
from tilewright.cpu.codegen.point import Point
from tilewright.cpu.codegen.value import POINTER, Value
from tilewright.cpu.gemm.flips import EVEN_BYTES, Flips
from tilewright.cpu.gemm.k_loop import KLoop, panel_points
from tilewright.cpu.gemm.regions import KSegment
from tilewright.cpu.gemm.schedule import MAX_MR, STRIDED_KC, RegisterTile
from tilewright.kernels.formula import Expr, axes_of, nodes_of
from tilewright.kernels.plan import Dot

_STREAM_AHEAD = 4096  # bytes: what a core reads while memory answers


class Arguments(NamedTuple):
    """What every micro-kernel takes."""

    b_fields: Value  # through which B is read
    fields: Value  # the driver's own
    bases: Value
    batch: Value  # its indices
    a: Value
    offsets: Value  # each row's, in A
    c: Value  # panel by panel, each MR x NR
    segments: Value
    segments_end: Value
    rows: Value
    k_start: Value
    k_stop: Value
    accumulates: Value  # whether to add to what C holds
    n_start: Value
    columns: Value  # whole panels, or what exists of the last
    a_step: Value  # bytes from one step of K to the next
    b_ahead: Value  # bytes from what is read of B to what is prefetched

    @staticmethod
    @contextlib.contextmanager
    def function(e: Emitter) -> Iterator["Arguments"]:
        pointers = Arguments._fields.index("rows")
        with e.function("kernel", *[POINTER] * pointers, *[S64] * (len(Arguments._fields) - pointers)) as values:
            yield Arguments(*values)

    def batch_indices(self, e: Emitter, count: int) -> list[Value]:
        return [e.field(self.batch, axis) for axis in range(count)]

    def each_segment(self, e: Emitter, carried: Carried | None = None) -> Iterator[tuple[Value, Value, Value]]:
        """Emits the loop over the segments, and yields the offset of A for each, and its part of this block of K."""
        with e.loop(self.segments.to(S64), self.segments_end.to(S64), 8 * len(KSegment._fields), carried) as address:
            a_offset, start, stop = (e.field(address.to(POINTER), number) for number in range(len(KSegment._fields)))
            yield a_offset, start.maximum(self.k_start), stop.minimum(self.k_stop)


@dataclass(frozen=True)
class Brgemm(Code):
    tile: RegisterTile
    rows: int
    panels: int
    vectors: int  # of each panel that exist
    dot: Dot
    b: Expr  # of the batch axes, N and K
    scale: Expr | None  # likewise, and of the rows' offsets. The sum over each group of K is multiplied by it.
    k_loop: KLoop
    batches: int
    is_a_contiguous: bool  # along K
    masks: tuple[bool, bool] = (False, False)  # whether B, and `scale`, may end within the panel
    prefetch_shares: int = 0  # how many tiles share out the lines of B's next block; 0 not to prefetch it
    streamed: ArgLoad | None = None  # a load of B, from panels, to prefetch a short way ahead instead
    group_start: Expr | None = None  # like `scale`: what each group's sum starts from
    is_a_packed: bool = False
    prefetches_a: bool = False  # its next block, which the hardware misses if the steps lie far apart
    has_segments: bool = True  # or else K is all one
    loops: bool = True  # over the columns, or else they fit its panels
    flips: Flips | None = None

    def emit(self, e: Emitter) -> None:
        (mr, vectors, lanes), size = self.tile, (self.dot.acc if self.scale is None else self.scale.dtype).bits // 8
        step = self.panels * self.tile.nr
        with (
            Arguments.function(e) as args,
            e.loop(0, args.columns, step) if self.loops else contextlib.nullcontext(e.constant(0)) as n,
        ):
            c = args.c.at(n * (mr * size))
            args = args._replace(n_start=e.assume_multiple(args.n_start + n, self.tile.nr), c=c)
            order = itertools.product(range(self.rows), range(self.panels), range(self.vectors))
            self.update(e, args, [c.at(((panel * mr + row) * vectors + v) * lanes * size) for row, panel, v in order])

    def update(self, e: Emitter, args: Arguments, c: list[Value]) -> None:
        """`c` has the address of each accumulator, row by row."""
        if self.scale is not None:
            self._sum_groups(e, args, c, self.scale)
            return
        for place, acc in zip(c, self.summed(e, args, c)):
            e.store(place, acc)

    def offsets(self, e: Emitter, args: Arguments, count: int, row: Value | int) -> list[Value]:
        """The first `count` that the driver has listed for a row."""
        return [e.field(args.offsets.at(row * 8), number * self.tile.mr) for number in range(count)]

    def summed(self, e: Emitter, args: Arguments, c: list[Value]) -> list[Value]:
        acc = self._zeros(e)
        with e.when(args.accumulates.ne(0), acc):
            acc[:] = self._arranged([e.load(place, self.dot.acc, self.tile.lanes) for place in c])
        if self.flips:
            sums, panels = (
                self._zeros(e)[: len(c) // self.rows],
                self._points(e, args, args.fields, False, args.k_start),
            )
            for _, start, stop in self._segments(e, args, sums):
                self.flips.add_constants(panels[:: self.vectors], start, stop, sums)
            acc[:] = map(Value.__add__, acc, sums * self.rows)
        for a_offset, start, stop in self._segments(e, args, acc):
            self._sum_segment(e, args, a_offset * (not self.is_a_packed), start, stop, acc)
        return self._arranged(acc, back=True)

    def _segments(self, e: Emitter, args: Arguments, carried: Carried) -> Iterable[tuple[Value, Value, Value]]:
        return args.each_segment(e, carried) if self.has_segments else [(e.constant(0), args.k_start, args.k_stop)]

    def _zeros(self, e: Emitter) -> list[Value]:
        rows: int = ceil_div(self.rows, self.dot.rows) * self.dot.rows
        return [e.constant(0, self.dot.acc, self.tile.lanes)] * (rows * self.panels * self.vectors)

    def _arranged(self, acc: list[Value], back: bool = False) -> list[Value]:
        """Row by row, with the last one again where the dot instruction needs more."""
        width = self.panels * self.vectors
        acc = acc + acc[-width:] * (-len(acc) // width % self.dot.rows)
        for top, vector in itertools.product(range(0, self.rows, self.dot.rows), range(width)):
            together = slice(top * width + vector, (top + self.dot.rows) * width, width)
            acc[together] = arranged(self.dot, acc[together], back)
        return acc

    def _sum_groups(self, e: Emitter, args: Arguments, c: list[Value], scale: Expr) -> None:
        """There are no taps here, so K is one segment."""
        lanes = self.tile.lanes
        with e.when(args.accumulates.eq(0)):
            for place in c:
                e.store(place, e.constant(0, scale.dtype, lanes))
        for start, stop in self.k_loop.groups(e, args.k_start, args.k_stop):
            acc = self._zeros(e)
            if self.group_start is not None:  # a block of K may begin within a group
                is_first, points = (start % self.k_loop.group).eq(0), self._acc_points(e, args, start, self.group_start)
                acc = self._arranged([is_first.select(p.value(self.group_start), 0).splat(lanes) for p in points])
            self._sum_segment(e, args, e.constant(0), start, stop, acc)
            acc = self._arranged(acc, back=True)
            # Nothing may hoist the scales above the loop along K, which needs every register.
            points = self._acc_points(e, args, e.opaque(start), scale)
            for number in sorted(range(len(c)), key=lambda number: number % (len(c) // self.rows)):
                factor, held = points[number].value(scale), e.load(c[number], scale.dtype, lanes)
                e.store(c[number], acc[number].to(scale.dtype).fma(factor, held))

    def _acc_points(self, e: Emitter, args: Arguments, k: Value, formula: Expr) -> list[Point]:
        """One for each accumulator. The rows share theirs, unless `formula` tells them apart."""
        points = self._points(e, args, args.fields, self.masks[1], k)
        count = max(axes_of(formula), default=0) - self.batches - 1
        if count <= 0:
            return points * self.rows
        offsets = (self.offsets(e, args, count, row) for row in range(self.rows))
        return [replace(point, indices=[*point.indices, *row], values={}) for row in offsets for point in points]

    def _points(self, e: Emitter, args: Arguments, fields: Value, is_masked: bool, k: Value) -> list[Point]:
        frame, batch = Frame(e, fields, args.bases), args.batch_indices(e, self.batches)
        starts = (args.n_start + panel * self.tile.nr for panel in range(self.panels))
        columns = args.columns if is_masked else None
        return [point for n in starts for point in panel_points(frame, self.tile, batch, n, columns, k)[: self.vectors]]

    def _sum_segment(
        self, e: Emitter, args: Arguments, a_offset: Value, start: Value, stop: Value, acc: list[Value]
    ) -> None:
        offsets = (
            row * self.dot.k_pack if self.is_a_packed else e.field(args.offsets, row) for row in range(self.rows)
        )
        a = args.a if self.is_a_contiguous or self.is_a_packed else args.a.at(a_offset)
        rows = [a.at(offset * (self.dot.a.bits // 8)) for offset in offsets]
        points_at = functools.partial(self._points, e, args, args.b_fields, self.masks[0])
        for points, is_first in self.k_loop.steps(self.b, points_at, start, stop, acc):
            if is_first and self.prefetch_shares:
                self._prefetch_next_block(e, args, points[0])
            if is_first and self.streamed is not None:
                self._prefetch_stream(e, self.streamed, points)
            if self.prefetches_a:
                e.prefetch(rows[-1].at((points[0].indices[-1] + STRIDED_KC) * args.a_step), level=2)
            k, step = points[0].indices[-1], self.b.dtype.bits // 8 * (MAX_MR if self.is_a_packed else 1)
            is_even = self.is_a_contiguous or self.is_a_packed
            offset = e.shared_index(k * step + a_offset) if is_even else k * args.a_step
            self._step(e, [row.at(offset) for row in rows], points, acc)

    def _step(self, e: Emitter, rows: list[Value], points: list[Point], acc: list[Value]) -> None:
        if self.flips is None:
            self._multiply(e, rows, lambda vector: points[vector].value(self.b), acc)
            return
        panels, width = points[:: self.vectors], len(points)
        masks = [self.flips.mask(panel, vector) for panel in panels for vector in range(self.vectors)]
        carried = [*(point.value(self.b) for point in points), *acc]
        with e.when(functools.reduce(operator.or_, map(self.flips.is_split, panels)), carried):
            words, sums = carried[:width], carried[width:]
            self._multiply(e, rows, lambda vector: words[vector] & EVEN_BYTES, sums, masks)
            carried[:] = *(word & EVEN_BYTES << 8 for word in words), *sums
        acc[:] = carried[width:]
        self._multiply(e, rows, carried.__getitem__, acc, masks)

    def _multiply(
        self, e: Emitter, rows: list[Value], b: Callable[[int], Value], acc: list[Value], masks: Sequence[Value] = ()
    ) -> None:
        """`rows` has the address of each one's word of A, and `b` gives each vector's words."""
        tops, rows, width = range(0, self.rows, self.dot.rows), rows + rows[-1:], self.panels * self.vectors
        pairs = list(itertools.product(tops, range(width)))
        if len(tops) < width * self.dot.rows:  # hold the fewer of the two operands in registers, and stream the other
            pairs.sort(key=lambda pair: pair[::-1])
        for top, vector in pairs:
            words, a = b(vector), [e.read(row, self.b.dtype) for row in rows[top : top + self.dot.rows]]
            together = slice(top * width + vector, (top + self.dot.rows) * width, width)
            acc[together] = dot_step(self.dot, [a[0] ^ masks[vector]] if masks else a, words, acc[together])

    def _prefetch_stream(self, e: Emitter, place: ArgLoad, points: list[Point]) -> None:
        sharing = min((term.divisor for term in place.terms if term.axis == self.batches + 1), default=1)
        nbytes = ceil_div(self.k_loop.unroll, sharing) * self.tile.nr * place.dtype.bits // 8
        for address in (point.address(place) for point in points[:: self.vectors]):
            for offset in range(0, nbytes, CACHE_LINE):
                e.prefetch(address.at(_STREAM_AHEAD + offset), level=2)

    def _prefetch_next_block(self, e: Emitter, args: Arguments, point: Point) -> None:
        [place] = nodes_of(ArgLoad, self.b)
        target = point.address(place).at(args.b_ahead)
        nbytes = self.k_loop.unroll * self.tile.nr * place.dtype.bits // 8
        for offset in range(0, nbytes, self.prefetch_shares * CACHE_LINE):
            e.prefetch(target.at(offset), level=2)
