"""What both attention kernels are made of: operands staged in local scratch memory, and calls of the micro-kernel."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewright.core.arrays import CACHE_LINE
from tilewright.core.dims import ceil_div
from tilewright.core.dtypes import BOOL, DType
from tilewright.cpu.codegen.args import ABSOLUTE, Frame
from tilewright.cpu.codegen.dots import word_type
from tilewright.cpu.codegen.emitter import Carried
from tilewright.cpu.codegen.jit import Code
from tilewright.cpu.codegen.lanes import any_lane, transposed
from tilewright.cpu.codegen.point import Point, is_contiguous, vectors
from tilewright.cpu.codegen.value import POINTER, Value, unravel
from tilewright.cpu.gemm.brgemm import Arguments, Brgemm, KSegment, RegisterTile
from tilewright.cpu.gemm.k_loop import KLoop
from tilewright.cpu.gemm.pack_b import RECORD_BYTES, packed_b_load
from tilewright.cpu.target.isa import Isa
from tilewright.kernels.formula import Access, Expr, axes_of, nodes_of
from tilewright.kernels.plan import Dot, Store

QUERY, COLUMN, KEY, DEPTH = range(-4, 0)  # the last axes
ROW = 0  # stands for the query and the axes that share keys, counted together


def rounded_up(number: Any, grain: Any) -> Any:
    return ceil_div(number, grain) * grain


class Gemm(NamedTuple):
    """One of the products. Its methods take numbers, or values in emitted code."""

    tile: RegisterTile
    dot: Dot

    @property
    def element_bytes(self) -> int:
        return self.dot.a.bits // 8

    @property
    def step_bytes(self) -> int:
        """Of a panel of `b`."""
        return self.tile.nr * self.dot.k_pack * self.element_bytes

    @property
    def tile_bytes(self) -> int:
        return self.tile.mr * self.tile.nr * self.dot.acc.bits // 8

    def steps(self, summed: Any) -> Any:
        return ceil_div(summed, self.dot.k_pack)

    def panels(self, columns: Any) -> Any:
        return ceil_div(columns, self.tile.nr)

    def padded(self, summed: Any) -> Any:
        """Staging writes whole vectors of words."""
        return rounded_up(summed, self.tile.lanes * self.dot.k_pack)

    def panel_bytes(self, summed: Any) -> Any:
        return self.steps(self.padded(summed)) * self.step_bytes

    def sum_at(self, sums: Value, row: Value, column: Value) -> Value:
        """In a strip of tiles."""
        size, width = self.dot.acc.bits // 8, self.tile.nr
        return sums.at(row * (width * size)).at(column // width * self.tile_bytes).at(column % width * size)

    def code(self, isa: Isa, rows: int, unit_step: bool = True) -> Brgemm:
        b = packed_b_load(word_type(self.dot) if self.dot.k_pack > 1 else self.dot.b, self.tile, 0)
        return Brgemm(isa, self.tile, rows, 1, self.dot, b, None, KLoop(isa.unroll), 0, unit_step, (False, False), 0)


@dataclass(frozen=True)
class ScoresCode(Code):
    """Sizes are as `Fields.number` gives them."""

    sizes: tuple[Any, ...]
    batches: int
    stop: Expr  # the first key that a query does not see
    allowed: Expr | None
    sees: Expr | None


class Task:
    """Rows count the queries, and within each the heads that share keys."""

    def __init__(self, code: ScoresCode, frame: Frame, number: Value) -> None:
        """`number` counts the batches."""
        self.frame, self.e, self._stop, self._allowed = frame, frame.e, code.stop, code.allowed
        self.sees = code.sees
        self.sizes = [*map(frame.number, code.sizes)]
        self.batch = unravel(number, self.sizes[: code.batches])
        self._row_sizes = [self.sizes[QUERY], *self.sizes[code.batches : QUERY]]
        self.rows = functools.reduce(operator.mul, self._row_sizes)

    def point(self, at: dict[int, Value], axis: int | None = None, lanes: int = 0, count: Value | None = None) -> Point:
        zero = self.e.constant(0)
        query, *heads = unravel(at.get(ROW, zero), self._row_sizes)
        indices = [*self.batch, *heads, query, *(at.get(last, zero) for last in (COLUMN, KEY, DEPTH))]
        return Point(self.frame, indices, None if axis is None else axis + len(indices), lanes, count)

    def stop(self, row: Value) -> Value:
        return self.point({ROW: row}).value(self._stop)

    def last_stop(self, top: Value, height: Value) -> Value:
        """The furthest of these rows'."""
        if not any(map(axes_of, nodes_of(Access, self._stop))):
            return self.stop(top + height - 1)
        furthest = [self.e.constant(0)]
        with self.e.loop(top, top + height, 1, furthest) as row:
            furthest[0] = furthest[0].maximum(self.stop(row))
        return furthest[0]

    def prefetch(self, formula: Expr, at: dict[int, Value], axis: int, part: slice = slice(None)) -> None:
        """What is read along `axis`, if that is contiguous. `at` may lie outside, so nothing is loaded to find it."""
        plain = (place for place in nodes_of(Access, formula) if place.is_direct)
        for place in (place for place in plain if place.stride(axis + len(self.sizes)) == 1):
            for first in range(self.sizes[axis].known or 0)[part][:: 8 * CACHE_LINE // place.dtype.bits]:
                self.e.prefetch(self.point(at | {axis: self.e.constant(first)}).address(place), level=2)

    def along(self, axis: int, tile: RegisterTile) -> Iterator[list[tuple[Value, Value | None]]]:
        """Emits the loops over the whole depth, or all columns."""
        yield from self.vectors(self.sizes[axis], tile.lanes, tile.vectors)

    def vectors(
        self, extent: Value, lanes: int, unroll: int, carried: Carried | None = None
    ) -> Iterator[list[tuple[Value, Value | None]]]:
        if extent.known is not None and extent.known <= 4 * unroll * lanes:
            left = ((self.e.constant(first), extent - first) for first in range(0, extent.known, lanes))
            yield [(first, count if count.known < lanes else None) for first, count in left]
        else:
            yield from vectors(
                self.e, self.e.constant(0), extent, lanes, unroll, not extent.divisible_by(lanes), carried
            )

    def over_keys(
        self, tile: RegisterTile, row: Value, origin: Value, start: Value, stop: Value, end: Value, carried: Carried
    ) -> Iterator[list[tuple[Value, Point]]]:
        """Emits the loops from `start` to `end`, which count from the key `origin`, and yields each body's vectors.

        Only the keys before `stop` exist.
        """
        e, lanes = self.e, tile.lanes
        whole = start + (stop - start).maximum(0) // tile.nr * tile.nr
        with e.loop(start, whole, tile.nr, carried) as first:
            offsets = [e.assume_multiple(first, tile.nr) + lane for lane in range(0, tile.nr, lanes)]
            yield [(offset, self.point({ROW: row, KEY: origin + offset}, KEY, lanes)) for offset in offsets]
        with e.loop(whole, end, lanes, carried) as first:
            key = origin + (first < stop).select(first, 0)
            yield [(first, self.point({ROW: row, KEY: key}, KEY, lanes, stop - first))]

    def trimmed(self, tile: RegisterTile, rows: "Extent", keys: "Extent") -> list[Value]:
        """From where to where among the keys, without the panels at either end that are masked for every row."""
        e, allowed, width, ends = self.e, self._allowed, tile.nr, [self.e.constant(0), keys.count]
        if allowed is None:
            return ends

        def is_needed(start: Value, stop: Value) -> Value:
            found = [e.constant(0, BOOL, tile.lanes)]
            with e.loop(rows.start, rows.start + rows.count, 1, found) as row:
                for group in self.over_keys(tile, row, keys.start, start, stop, stop, found):
                    found[0] = functools.reduce(operator.or_, (or_else(p, allowed, 0) for _, p in group), found[0])
            return any_lane(found[0])

        with e.when(ends[1] > 0, ends), e.repeat(ends) as again:
            last = (ends[1] - 1) // width * width
            is_kept = is_needed(last, ends[1])
            ends[1] = is_kept.select(ends[1], last)
            again(~is_kept & (last > 0))
        with e.when(ends[1] > width, ends), e.repeat(ends) as again:
            is_kept = is_needed(ends[0], ends[0] + width)
            ends[0] = is_kept.select(ends[0], ends[0] + width)
            again(~is_kept & (ends[0] + width < ends[1]))
        return ends

    def stage_rows(self, gemm: Gemm, formula: Expr, axis: int, start: Value, stop: Value, target: Value) -> None:
        """As `a`: row after row, each along `axis`."""
        lanes, pitch = gemm.tile.lanes * gemm.dot.k_pack, gemm.padded(self.sizes[axis]) * gemm.element_bytes
        with self.e.loop(start, stop) as row:
            for group in self.vectors(self.sizes[axis], lanes, gemm.tile.vectors):
                for first, count in group:
                    value = or_else(self.point({ROW: row, axis: first}, axis, lanes, count), formula, 0)
                    self.e.store(target.at((row - start) * pitch).at(first * gemm.element_bytes), value)

    def stage_panels(
        self, gemm: Gemm, formula: Expr, columns: "Extent", summed: "Extent", target: Value, panel_bytes: Value
    ) -> None:
        """As `b`: in panels of words, with zeros where the last word is short."""
        word_bytes, width = gemm.step_bytes // gemm.tile.nr, gemm.tile.nr

        def place(column: Value, step: Value) -> Value:
            return target.at(column // width * panel_bytes).at(step * gemm.step_bytes).at(column % width * word_bytes)

        axes = summed.axis + len(self.sizes), columns.axis + len(self.sizes)
        is_transposed = summed.axis != ROW and lies_along(formula, *axes, gemm.tile.lanes)
        (self._stage_turned if is_transposed else self._stage_straight)(gemm, formula, columns, summed, place)

    def _stage_straight(
        self, gemm: Gemm, formula: Expr, columns: "Extent", summed: "Extent", place: Callable[[Value, Value], Value]
    ) -> None:
        for step, is_whole in self.steps(gemm, summed.count):
            for group in self.vectors(columns.count, gemm.tile.lanes, gemm.tile.vectors):
                for first, count in group:
                    vector = Extent(columns.axis, columns.start + first, count)
                    self.e.store(place(first, step), self.words(gemm, formula, vector, summed, step, is_whole))

    def steps(self, gemm: Gemm, count: Value, carried: Carried | None = None) -> Iterator[tuple[Value, bool]]:
        """Emits the loop over the whole words and then the short one, and yields the step and whether it is whole."""
        whole = count // gemm.dot.k_pack
        with self.e.loop(0, whole, 1, carried) as step:
            yield step, True
        if not count.divisible_by(gemm.dot.k_pack):
            with self.e.when((count % gemm.dot.k_pack).ne(0), carried):
                yield whole, False

    def words(
        self, gemm: Gemm, formula: Expr, vector: "Extent", summed: "Extent", step: Value, is_whole: bool
    ) -> Value:
        """One step of `b`, for one vector of columns."""
        lanes, parts = gemm.tile.lanes, []
        for position in (step * gemm.dot.k_pack + within for within in range(gemm.dot.k_pack)):
            exists = self.e.constant(1, BOOL) if is_whole else position < summed.count
            at = {summed.axis: summed.start + exists.select(position, 0), vector.axis: vector.start}
            parts.append(exists.select(self.point(at, vector.axis, lanes, vector.count).value(formula), 0).splat(lanes))
        return interleaved(gemm.dot, parts)

    def _stage_turned(
        self, gemm: Gemm, formula: Expr, columns: "Extent", summed: "Extent", place: Callable[[Value, Value], Value]
    ) -> None:
        e, lanes, depth = self.e, gemm.tile.lanes, gemm.dot.k_pack
        has_tail = not summed.count.divisible_by(lanes * depth)
        with e.loop(0, columns.count, lanes) as column:
            lines = [columns.start + (column + lane).minimum(columns.count - 1) for lane in range(lanes)]
            for [(first, count)] in vectors(e, e.constant(0), summed.count, lanes * depth, 1, has_tail):
                places = ({columns.axis: line, summed.axis: summed.start + first} for line in lines)
                square = [or_else(self.point(at, summed.axis, lanes * depth, count), formula, 0) for at in places]
                words = [line.reinterpret(word_type(gemm.dot), lanes) for line in square]
                for step, vector in enumerate(transposed(words)):
                    e.store(place(column, first // depth + step), vector)

    def store_sums(
        self, gemm: Gemm, stores: Sequence[Store], at: dict[int, Value], axis: int, sums: Callable[[Value], list[Value]]
    ) -> None:
        """Makes the stores along `axis`. `sums` gives the totals at each place on it."""
        for group in self.along(axis, gemm.tile._replace(vectors=1)):
            for first, count in group:
                point = self.point(at | {axis: first}, axis, gemm.tile.lanes, count)
                point.totals = sums(first)
                for store in stores:
                    point.store(store)

    def clear(self, target: Value, nbytes: Value, gemm: Gemm) -> None:
        zeros = self.e.constant(0, gemm.dot.acc, gemm.tile.nr)
        with self.e.loop(0, nbytes, gemm.tile_bytes // gemm.tile.mr) as offset:
            self.e.store(target.at(offset), zeros)


class Extent(NamedTuple):
    axis: int
    start: Value
    count: Any  # of a vector, None if it is whole


class Multiplier:
    """Calls a micro-kernel, on an `a` whose rows lie `pitch` elements apart, and its words `a_step` bytes."""

    def __init__(self, frame: Frame, gemm: Gemm, pitch: Value | int, a_step: Value | int = 0) -> None:
        e = frame.e
        self.frame, self.gemm, self.a_step = frame, gemm, e.integer(a_step)
        self.rows, self.run, self.record = (
            e.stack(n) for n in (8 * gemm.tile.mr, 8 * len(KSegment._fields), RECORD_BYTES)
        )
        offsets = [e.integer(pitch) * row for row in range(gemm.tile.mr)]
        for target, words in (
            (self.rows, offsets),
            (self.run, KSegment(0, 0, 1 << 40)),
            (self.record, (ABSOLUTE, 0, 0)),
        ):
            for number, word in enumerate(words):
                e.store(target.at(8 * number), word)

    def __call__(
        self, kernel: Value, a: Value, panel: Value, steps: tuple[Any, Value], sums: Value, adds: bool
    ) -> None:
        e, record, unused = self.frame.e, self.record, self.frame.e.constant(0)
        e.store(record.at(8), panel)
        pointers = record, record, self.frame.bases, record, a, self.rows, sums, self.run
        columns = e.constant(0), e.constant(1)  # one panel, however wide this kernel's is
        numbers = unused, e.integer(steps[0]), steps[1], e.constant(int(adds)), *columns, self.a_step, unused
        e.call(kernel.to(POINTER), *Arguments(*pointers, self.run.at(8 * len(KSegment._fields)), *numbers))


def lies_along(formula: Expr, axis: int, other: int, lanes: int) -> bool:
    """Whether vectors along `axis` reach more of its loads than vectors along `other` do."""
    loads = nodes_of(Access, formula)
    return sum(is_contiguous(place, axis, lanes) - is_contiguous(place, other, lanes) for place in loads) > 0


def or_else(point: Point, formula: Expr, otherwise: float) -> Value:
    """The formula in the lanes that exist."""
    value = point.value(formula).splat(point.lanes)
    return value if point.count is None else point.inside().select(value, otherwise)


def interleaved(dot: Dot, parts: Sequence[Value]) -> Value:
    """A vector of words, from one for each of their depths."""
    if dot.k_pack == 1:
        return parts[0]
    lanes = parts[0].lanes
    while len(parts) > 1:
        picks = [lane // 2 + lane % 2 * parts[0].lanes for lane in range(2 * parts[0].lanes)]
        parts = [a.shuffle(picks, b) for a, b in zip(parts, parts[len(parts) // 2 :])]
    return parts[0].reinterpret(word_type(dot), lanes)


def size_of(dtype: DType) -> int:
    return dtype.bits // 8
