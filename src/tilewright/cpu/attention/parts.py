"""What both attention kernels are made of: operands packed in local scratch memory, and calls of the micro-kernel."""

import functools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tilewright.core.arrays import CACHE_LINE
from tilewright.core.dims import ceil_div
from tilewright.core.dtypes import BOOL
from tilewright.cpu.codegen.args import Arg, ArgLoad, Frame
from tilewright.cpu.codegen.dots import k_packed, word_type
from tilewright.cpu.codegen.emitter import Carried
from tilewright.cpu.codegen.lanes import transposed
from tilewright.cpu.codegen.point import Point, Vector, is_contiguous, vectors
from tilewright.cpu.codegen.value import POINTER, Value, unravel
from tilewright.cpu.gemm.brgemm import Arguments, Brgemm
from tilewright.cpu.gemm.k_loop import KLoop
from tilewright.cpu.gemm.pack_b import PACKED_B_FIELDS_BYTES, packed_b_load
from tilewright.cpu.gemm.schedule import RegisterTile
from tilewright.cpu.target.isa import Isa
from tilewright.engine.memory_plan import ABSOLUTE
from tilewright.kernels.formula import Access, Expr, axes_of, nodes_of
from tilewright.kernels.plan import Dot

QUERY, VALUE_DIM, KEY, HEAD_DIM = range(-4, 0)  # the last axes; VALUE_DIM is the values' own head_dim
ROW = 0  # stands for the query and the axes that share keys, counted together


def rounded_up(number: Any, grain: Any) -> Any:
    return ceil_div(number, grain) * grain


class Extent(NamedTuple):
    axis: int
    start: Value
    size: Value


class Gemm(NamedTuple):
    """One of the products. Its methods take numbers, or values in emitted code."""

    tile: RegisterTile
    dot: Dot

    @property
    def element_bytes(self) -> int:
        return self.dot.a.bits // 8

    @property
    def acc_bytes(self) -> int:
        return self.dot.acc.bits // 8

    @property
    def panel_row_bytes(self) -> int:
        """Of one step of K in a panel of B."""
        return self.tile.nr * self.dot.k_pack * self.element_bytes

    @property
    def tile_bytes(self) -> int:
        return self.tile.mr * self.tile.nr * self.acc_bytes

    def steps(self, k: Any) -> Any:
        return ceil_div(k, self.dot.k_pack)

    def panels(self, n: Any) -> Any:
        return ceil_div(n, self.tile.nr)

    def padded(self, k: Any) -> Any:
        """Packing writes whole vectors of words."""
        return rounded_up(k, self.tile.lanes * self.dot.k_pack)

    def score_pitch(self, key_block: Any) -> Any:
        """Elements from row to row of P or dS, as an A. The excess spreads the rows over the cache's sets."""
        return key_block + 32

    def panel_bytes(self, k: Any) -> Any:
        return self.steps(self.padded(k)) * self.panel_row_bytes

    def strip_bytes(self, n: Any) -> Any:
        """Of the accumulators for MR rows."""
        return self.panels(n) * self.tile_bytes

    def acc_at(self, strip: Value, row: Value, column: Value) -> Value:
        size, nr = self.acc_bytes, self.tile.nr
        return strip.at(row * (nr * size)).at(column // nr * self.tile_bytes).at(column % nr * size)

    def code(self, isa: Isa, rows: int, is_a_contiguous: bool = True) -> Brgemm:
        b = packed_b_load(word_type(self.dot) if self.dot.k_pack > 1 else self.dot.b, self.tile, 0)
        code = Brgemm(isa, self.tile, rows, 1, self.tile.vectors, self.dot, b, None, KLoop(isa.unroll), 0, True)
        return replace(code, is_a_contiguous=is_a_contiguous, has_segments=False, loops=False)


class Scores(NamedTuple):
    """A kernel's loops and masks, as in `OverScores`."""

    sizes: tuple[Arg, ...]
    batches: int
    stop: Expr  # the first key that a query does not see
    allowed: Expr | None
    sees: Expr | None


class Task:
    """Work on one batch. Rows count the queries, and within each the heads that share keys."""

    def __init__(self, scores: Scores, qk: Gemm, frame: Frame, batch: Value) -> None:
        self.frame, self.e, self.scores, self.tile, self.real = frame, frame.e, scores, qk.tile, qk.dot.acc
        self.sizes = [*map(frame.number, scores.sizes)]
        self.batch = unravel(batch, self.sizes[: scores.batches])
        self._row_sizes = [self.sizes[QUERY], *self.sizes[scores.batches : QUERY]]
        self.rows = functools.reduce(operator.mul, self._row_sizes)

    def point(self, at: dict[int, Value], axis: int | None = None, lanes: int = 0, count: Value | None = None) -> Point:
        zero = self.e.constant(0)
        query, *heads = unravel(at.get(ROW, zero), self._row_sizes)
        indices = [*self.batch, *heads, query, *(at.get(last, zero) for last in (VALUE_DIM, KEY, HEAD_DIM))]
        return Point(self.frame, indices, None if axis is None else axis + len(indices), lanes, count)

    def key_stop(self, row: Value) -> Value:
        return self.point({ROW: row}).value(self.scores.stop)

    def last_key_stop(self, top: Value, height: Value) -> Value:
        """The furthest of these rows'."""
        if not any(map(axes_of, nodes_of(ArgLoad, self.scores.stop))):
            return self.key_stop(top + height - 1)
        furthest = [self.e.constant(0)]
        with self.e.loop(top, top + height, 1, furthest) as row:
            furthest[0] = furthest[0].maximum(self.key_stop(row))
        return furthest[0]

    def prefetch(self, formula: Expr, at: dict[int, Value], axis: int, part: slice = slice(None)) -> None:
        """What is read along `axis`, if that is contiguous. `at` may lie outside, so nothing is loaded to find it."""
        for place in (p for p in nodes_of(ArgLoad, formula) if p.is_regular and p.stride(axis + len(self.sizes)) == 1):
            for first in range(self.sizes[axis].known or 0)[part][:: 8 * CACHE_LINE // place.dtype.bits]:
                self.e.prefetch(self.point(at | {axis: self.e.constant(first)}).address(place), level=2)

    def whole(self, axis: int) -> Extent:
        return Extent(axis, self.e.constant(0), self.sizes[axis])

    def vectors(self, extent: Value, lanes: int, unroll: int, carried: Carried | None = None) -> Iterator[Vector]:
        """Emits the loops over [0, extent), or none if that is known and short, and yields each vector."""
        e = self.e
        if extent.known is not None and extent.known <= 4 * unroll * lanes:
            left = ((e.constant(first), extent - first) for first in range(0, extent.known, lanes))
            yield from ((first, count if count.known < lanes else None) for first, count in left)
        else:
            for group in vectors(e, e.constant(0), extent, lanes, unroll, not extent.divisible_by(lanes), carried):
                yield from group

    def over_keys(
        self, row: Value, origin: Value, start: Value, stop: Value, end: Value, carried: Carried
    ) -> Iterator[list[tuple[Value, Point]]]:
        """Emits the loops from `start` to `end`, which count from the key `origin`, and yields each body's vectors.

        Only the keys before `stop` exist.
        """
        e, tile, lanes = self.e, self.tile, self.tile.lanes
        whole = start + (stop - start).maximum(0) // tile.nr * tile.nr
        with e.loop(start, whole, tile.nr, carried) as first:
            offsets = [e.assume_multiple(first, tile.nr) + lane for lane in range(0, tile.nr, lanes)]
            yield [(offset, self.point({ROW: row, KEY: origin + offset}, KEY, lanes)) for offset in offsets]
        with e.loop(whole, end, lanes, carried) as first:
            key = origin + (first < stop).select(first, 0)
            yield [(first, self.point({ROW: row, KEY: key}, KEY, lanes, stop - first))]

    def unmasked(self, rows: Extent, keys: Extent) -> list[Value]:
        """From where to where among the keys, without the panels at either end that are masked for every row."""
        e, allowed, width, ends = self.e, self.scores.allowed, self.tile.nr, [self.e.constant(0), keys.size]
        if allowed is None:
            return ends

        def is_needed(start: Value, stop: Value) -> Value:
            found = [e.constant(0, BOOL, self.tile.lanes)]
            with e.loop(rows.start, rows.start + rows.size, 1, found) as row:
                for group in self.over_keys(row, keys.start, start, stop, stop, found):
                    found[0] = functools.reduce(operator.or_, (p.value_or(allowed, 0) for _, p in group), found[0])
            return found[0].any()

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

    def pack_a(self, gemm: Gemm, formula: Expr, axis: int, start: Value, stop: Value, target: Value) -> None:
        """Row after row, each along `axis`."""
        lanes, pitch = gemm.tile.lanes * gemm.dot.k_pack, gemm.padded(self.sizes[axis]) * gemm.element_bytes
        with self.e.loop(start, stop) as row:
            for first, count in self.vectors(self.sizes[axis], lanes, gemm.tile.vectors):
                value = self.point({ROW: row, axis: first}, axis, lanes, count).value_or(formula, 0)
                self.e.store(target.at((row - start) * pitch).at(first * gemm.element_bytes), value)

    def pack_b(self, gemm: Gemm, b: Expr, n: Extent, k: Extent, target: Value, panel_bytes: Value) -> None:
        """Into panels of K-packed words, with zeros where the last word is short."""
        e, (_, unroll, lanes), k_pack, nr = self.e, gemm.tile, gemm.dot.k_pack, gemm.tile.nr

        def place(column: Value, step: Value) -> Value:
            row = target.at(column // nr * panel_bytes).at(step * gemm.panel_row_bytes)
            return row.at(column % nr * (k_pack * gemm.element_bytes))

        if k.axis == ROW or not lies_along(b, k.axis + len(self.sizes), n.axis + len(self.sizes), lanes):
            for step, is_whole in self.steps(gemm, k.size):
                for first, count in self.vectors(n.size, lanes, unroll):
                    vector = n.start + first, count
                    e.store(place(first, step), self.b_words(gemm, b, n.axis, vector, k, step, is_whole))
            return
        has_tail = not k.size.divisible_by(lanes * k_pack)
        with e.loop(0, n.size, lanes) as column:  # B lies along K, so squares of words are transposed
            lines = [n.start + (column + lane).minimum(n.size - 1) for lane in range(lanes)]
            for [(first, count)] in vectors(e, e.constant(0), k.size, lanes * k_pack, 1, has_tail):
                places = ({n.axis: line, k.axis: k.start + first} for line in lines)
                square = [self.point(at, k.axis, lanes * k_pack, count).value_or(b, 0) for at in places]
                for row, words in enumerate(transposed([x.reinterpret(word_type(gemm.dot), lanes) for x in square])):
                    e.store(place(column, first // k_pack + row), words)

    def steps(self, gemm: Gemm, count: Value, carried: Carried | None = None) -> Iterator[tuple[Value, bool]]:
        """Emits the loop over the whole words and then the short one, and yields the step and whether it is whole."""
        whole = count // gemm.dot.k_pack
        with self.e.loop(0, whole, 1, carried) as step:
            yield step, True
        if not count.divisible_by(gemm.dot.k_pack):
            with self.e.when((count % gemm.dot.k_pack).ne(0), carried):
                yield whole, False

    def b_words(self, gemm: Gemm, b: Expr, axis: int, vector: Vector, k: Extent, step: Value, is_whole: bool) -> Value:
        """One step of K, for one vector along `axis`."""
        lanes, (first, count), parts = gemm.tile.lanes, vector, []
        for position in (step * gemm.dot.k_pack + within for within in range(gemm.dot.k_pack)):
            exists = self.e.constant(1, BOOL) if is_whole else position < k.size
            point = self.point({k.axis: k.start + exists.select(position, 0), axis: first}, axis, lanes, count)
            parts.append(exists.select(point.value(b), 0).splat(lanes))
        return k_packed(gemm.dot, parts)

    def along(self, gemm: Gemm, at: dict[int, Value], axis: int) -> Iterator[tuple[Value, Point]]:
        """Emits the loop over all of `axis`, and yields each vector's first index and its point."""
        for first, count in self.vectors(self.sizes[axis], gemm.tile.lanes, 1):
            yield first, self.point(at | {axis: first}, axis, gemm.tile.lanes, count)

    def clear(self, target: Value, nbytes: Value, gemm: Gemm) -> None:
        zeros = self.e.constant(0, gemm.dot.acc, gemm.tile.nr)
        with self.e.loop(0, nbytes, gemm.tile_bytes // gemm.tile.mr) as offset:
            self.e.store(target.at(offset), zeros)


class MicroKernel:
    """Calls a micro-kernel, on an A whose rows lie `pitch` elements apart, and its words `a_step` bytes."""

    def __init__(self, frame: Frame, gemm: Gemm, pitch: Value | int, a_step: Value | int = 0) -> None:
        e = frame.e
        self.frame, self.a_step = frame, e.integer(a_step)
        self.offsets, self.b_fields = e.stack(8 * gemm.tile.mr), e.stack(PACKED_B_FIELDS_BYTES)
        tables: list[Sequence[Value | int]] = [
            [e.integer(pitch) * row for row in range(gemm.tile.mr)],
            (ABSOLUTE, 0, 0),
        ]
        for target, words in zip((self.offsets, self.b_fields), tables):
            for number, word in enumerate(words):
                e.store(target.at(8 * number), word)

    def __call__(self, kernel: Value, a: Value, b: Value, start: Value | int, stop: Value, c: Value, add: bool) -> None:
        """Sums the steps [start, stop) of K, for one panel of B, into the tile at `c`."""
        e, b_fields, unused = self.frame.e, self.b_fields, self.frame.e.constant(0)
        e.store(b_fields.at(8), b)
        pointers = (
            b_fields,
            b_fields,
            self.frame.bases,
            b_fields,
            a,
            self.offsets,
            c,
            b_fields,
            b_fields,
        )  # it reads no segments
        columns = e.constant(0), e.constant(1)  # one panel, however wide this kernel's is
        numbers = unused, e.integer(start), stop, e.constant(int(add)), *columns, self.a_step, unused
        e.call(kernel.to(POINTER), *Arguments(*pointers, *numbers))


def lies_along(formula: Expr, axis: int, other: int, lanes: int) -> bool:
    """Whether vectors along `axis` reach more of its loads than vectors along `other` do."""
    loads = nodes_of(Access, formula)
    return sum(is_contiguous(place, axis, lanes) - is_contiguous(place, other, lanes) for place in loads) > 0
