"""Code for Attention and its gradient. A program holds a tile of queries or of keys, and streams the other past it."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Generic, TypeAlias, TypeVar

from tilewright.core.dims import Dim, ceil_div, evaluate, is_static, maximum, product
from tilewright.core.dtypes import F16, F32, S32
from tilewright.gpu import hardware, nvidia
from tilewright.gpu.code import ALIGNMENT, Code, Facts, Tiles
from tilewright.gpu.emitter import Emitter, Value, unravel
from tilewright.gpu.nest import power_of_two
from tilewright.gpu.target import Target
from tilewright.gpu.tile import Stretch, Tile
from tilewright.kernels import functions
from tilewright.kernels.attention import (
    ACC,
    POWER,
    PRODUCT,
    ROW_MAX,
    ROW_SUM,
    Attention,
    OverScores,
    is_stray,
    without_strays,
)
from tilewright.kernels.conversion import decode
from tilewright.kernels.formula import Accumulator, Expr, Load, accumulator, axes_of, nodes_of
from tilewright.kernels.plan import Dot, Product

K = TypeVar("K", bound=OverScores)
Sums: TypeAlias = tuple[list[Value], Callable[[], None]]  # and what stores them
FEW_QUERIES = 64  # fewer share a tile with those of the other heads that have the same keys
CAREFUL_TILE = 16  # rows and columns. A larger one would take more registers, and so slow the usual path
_COUNTING = Dot(F16, F16, F32)


class OverKeys(Generic[K]):
    """`rows` of the tiles are held and `columns` streamed. A head that is wider than `depth` is taken in parts."""

    widest = 256  # head, whose sums fit the registers

    def __init__(self, kernel: K, target: Target) -> None:
        self.kernel, self.target = kernel, target
        self.is_narrow = all(
            reduction.term.dot.a.bits == 16 for reduction in kernel.reductions if isinstance(reduction.term, Product)
        )
        has_few = evaluate(kernel.sizes[kernel.query]) < FEW_QUERIES
        self.queries = range(kernel.batches if has_few else kernel.query, kernel.query + 1)

    def fitted(self, held: range, streamed: range, shape: tuple[int, int, int, int]) -> list[Tiles]:
        """From rows, columns, warps and stages that suit heads of 128 in a 16-bit type."""
        kernel = self.kernel
        counts = [evaluate(product(kernel.sizes[axis] for axis in axes)) for axes in (held, streamed)]
        head = power_of_two(
            max(evaluate(kernel.sizes[a]) for a in (kernel.depth, kernel.column)),
            self.widest if self.is_narrow else 128 if kernel.real is F32 else 16,
        )
        if not self.is_narrow:
            shape = (32, 32, 4, 1) if kernel.real is F32 else (16, 16, 4, 1)
        elif head > 128 or self.target.shared_bytes < 200_000:
            shape = (64, 32, 4, 2)
        rows, columns = (max(power_of_two(*pair), hardware.LEAST_EXTENT) for pair in zip(counts, shape))
        is_long = self.target.copies_tiles and self.is_narrow and evaluate(product(kernel.sizes)) > 3e9 * head
        return [Tiles(rows, columns, max(head, hardware.LEAST_EXTENT), *shape[2:], is_long)]

    def emitter(self, tiles: Tiles, facts: Facts) -> Emitter:
        """With few rows, unless every operand can be fetched ahead into shared memory of its own."""
        kernel = self.kernel
        products = [
            kernel.product(n) for n, reduction in enumerate(kernel.reductions) if isinstance(reduction.term, Product)
        ]
        operands = [factor for term in products for factor in (term.a, term.b) if not nodes_of(Accumulator, factor)]

        def is_fetched(place: Expr) -> bool:
            if not isinstance(place, Load) or place.buffer in facts.unaligned:
                return False
            head = [axis for axis in (kernel.depth, kernel.column) if place.stride(axis) == 1]
            steps = [place.offset, *(term.stride for term in place.terms if term.axis not in head)]
            extents = [kernel.sizes[axis] for axis in head if is_static(kernel.sizes[axis])]
            is_whole = all(facts.divisor_of(dim) * place.dtype.bits % (8 * ALIGNMENT) == 0 for dim in steps + extents)
            return len(extents) == 1 and evaluate(extents[0]) <= tiles.depth and is_whole

        if not all(map(is_fetched, operands)):
            tiles = tiles._replace(rows=min(tiles.rows, nvidia.SAFE_ROWS))
        return Emitter(facts, tiles)

    def width(self, e: Emitter, axis: int) -> int:
        return max(power_of_two(evaluate(self.kernel.sizes[axis]), e.tiles.depth), hardware.LEAST_EXTENT)

    def parts(self, e: Emitter, axis: int) -> Dim:
        count: Dim = ceil_div(self.kernel.sizes[axis], self.width(e, axis))
        return count

    def part(self, whole: Tile, axis: int, number: Value) -> Stretch:
        e, width = whole.e, self.width(whole.e, axis)
        start = e.integer(0) if self.parts(e, axis) == 1 else number * width
        return Stretch((axis,), start, width, e.integer(whole.sizes[axis]))

    def operand(self, whole: Tile, formula: Expr, reduction: int, rows: Stretch, columns: Stretch) -> Value:
        dtype = self.kernel.product(reduction).dot.a
        key = formula, dtype, *((s.axes, s.start.text, s.width, s.has_tail) for s in (rows, columns))
        return whole.e.once(key, lambda: whole.over(rows, columns).factor(formula, dtype))

    def hold(self, whole: Tile, reduction: int, axis: int, held: Stretch) -> None:
        """Loads before a loop the factor that stays the same in it."""
        a, b = self.kernel.product(reduction).operands
        if self.parts(whole.e, axis) == 1:
            part = self.part(whole, axis, whole.e.integer(0))
            self.operand(whole, b if self.kernel.key in held.axes else a, reduction, held, part)

    def scores(self, whole: Tile, reduction: int, axis: int, held: Stretch, streamed: Stretch) -> Value:
        """The fold's sum over `axis`, for each pair of a query and a key."""
        e, (a, b), dot = whole.e, self.kernel.product(reduction).operands, self.kernel.product(reduction).dot
        a, b = (b, a) if self.kernel.key in held.axes else (a, b)
        sums = [e.constant(0, dot.acc).broadcast((held.width, streamed.width))]
        with e.loop(0, self.parts(e, axis), 1, sums) as number:
            part = self.part(whole, axis, number)
            left, right = (
                self.operand(whole, a, reduction, held, part),
                self.operand(whole, b, reduction, streamed, part),
            )
            sums[0] = hardware.dot_step(dot, left, right.transposed(), sums[0])
        return sums[0]

    def mixed(
        self, whole: Tile, scores: Tile, reduction: int, part: Stretch, sums: Value, is_masked: bool = False
    ) -> Value:
        """Adds the fold's products over the streamed axis. With `is_masked`, `a` is 0 already where no score exists."""
        (a, b), dot = self.kernel.product(reduction).operands, self.kernel.product(reduction).dot
        right = self.operand(whole, b, reduction, scores.stretches[1], part)
        left = scores.value(a).bitcast(dot.a) if is_masked else scores.factor(a, dot.a)
        return hardware.dot_step(dot, left, right, sums)

    def mixed_with_care(self, whole: Tile, scores: Tile, reduction: int, part: Stretch, sums: Value) -> Value:
        """The same, where `b` may have strays. Those that are seen are counted apart: all, and the infinite by sign."""
        (a, b), dot, sees = (
            self.kernel.product(reduction).operands,
            self.kernel.product(reduction).dot,
            self.kernel.sees,
        )
        assert sees is not None
        right, zeros = whole.over(scores.stretches[1], part), whole.e.constant(0, F32).broadcast(sums.shape)
        sums = hardware.dot_step(dot, scores.factor(a, dot.a), right.factor(without_strays(b, dot.b), dot.b), sums)
        signs = sees.select(_sign(decode(a, dot.a)), 0), is_stray(b, dot.b).select(_sign(decode(b, dot.b)), 0)
        count, signed = (
            hardware.dot_step(_COUNTING, scores.factor(x.to(F16), F16), right.factor(y.to(F16), F16), zeros)
            for x, y in ((sees.to(F32), is_stray(b, dot.b).to(F32)), signs)
        )
        strays = abs(signed).eq(count).select(signed * math.inf, math.nan)
        return count.eq(0).select(sums, sums + strays.to(sums.dtype))

    def finish(self, held: Stretch, summed: Callable[[Stretch, bool], Sums]) -> None:
        """`summed` takes some of the held rows, and whether to take care, to their sums.

        A hidden stray makes a sum NaN. Only a program that finds such a sum does its work again, with care.
        """
        e, (sums, store) = held.start.e, summed(held, False)
        if self.kernel.sees is None or not sums:
            store()
            return
        strays = sum((is_stray(part, part.dtype).to(S32).reduced("max") for part in sums), e.constant(0, S32))
        with e.when(strays.eq(0)):
            store()
        e.tiles = e.tiles._replace(columns=CAREFUL_TILE, descriptors=False)
        stop = (held.start + held.width).minimum(held.stop)
        with e.when(strays.ne(0)), e.loop(held.start, stop, CAREFUL_TILE) as start:
            summed(held._replace(start=start, width=CAREFUL_TILE), True)[1]()

    def start(self, whole: Tile, parts: Dim) -> tuple[Tile, Stretch, Value, Dim]:
        """For a program that holds queries: its batch, its queries, its part of the result, and how many there are."""
        e, outer = whole.e, self.kernel.sizes[: self.queries[0]]
        blocks = ceil_div(whole.count(self.queries), e.tiles.rows)
        *batch, block, part = unravel(e.program(), [*outer, blocks, parts])
        start = (e.integer(blocks) - 1 - block) * e.tiles.rows  # later queries see more keys, so they start first
        rows = Stretch(tuple(self.queries), start, e.tiles.rows, e.integer(whole.count(self.queries)))
        return whole.at(dict(enumerate(batch))), rows, part, product([*outer, blocks, parts])

    def keys(self, whole: Tile, rows: Stretch, carried: list[Value]) -> Iterator[Tile]:
        """Emits the loops over the keys: those that every query sees, and then those that need a mask."""
        e, kernel, width = whole.e, self.kernel, whole.e.tiles.columns
        axes, start = (kernel.key,), e.integer(0)
        stop = least = most = e.integer(kernel.sizes[kernel.key])
        for span in kernel.spans:
            tile = whole.over(rows)
            start, stop = e.integer(whole.value(span.start)), e.integer(tile.value(span.stop))
            least, most = stop.reduced("min"), stop.reduced("max")
        is_cut = bool(stop.shape or stop.divisor % width or start.divisor % width)
        if evaluate(kernel.sizes[kernel.key]) > 2 * width or not is_cut:
            end = start + (least - start).maximum(0) // width * width
            with e.loop(start, end, width, carried) as first:
                yield whole.over(rows, Stretch(axes, first, width, None))
            start = end
        if is_cut:
            with e.loop(start, most, width, carried) as first:
                tile = whole.over(rows, Stretch(axes, first, width, e.integer(kernel.sizes[kernel.key])))
                yield (
                    tile.limited([kernel.query, kernel.key], tile.indices[kernel.key] < stop) if kernel.spans else tile
                )


class Forward(OverKeys[Attention]):
    def schedules(self) -> list[Tiles]:
        keys = range(self.kernel.key, self.kernel.key + 1)
        # Without results its span is usually empty, and the number of programs decides the time.
        return self.fitted(self.queries, keys, (64, 64, 4, 3) if self.kernel.results else (128, 32, 4, 2))

    def code(self, tiles: Tiles, facts: Facts) -> Code:
        e, kernel = self.emitter(tiles, facts), self.kernel
        parts = maximum(self.parts(e, kernel.column), 1)
        whole, rows, number, programs = self.start(Tile(e, kernel.sizes), parts)
        columns = self.part(whole, kernel.column, number)
        self.finish(rows, functools.partial(self._summed, whole, columns, self._gain(whole)))
        return e.code("attention", programs)

    def _summed(self, whole: Tile, columns: Stretch, gain: Value | None, rows: Stretch, is_careful: bool) -> Sums:
        e, kernel, real = whole.e, self.kernel, self.kernel.real
        if kernel.results:  # otherwise its span is usually empty
            self.hold(whole, PRODUCT, kernel.depth, rows)
        unit = 1.0 if gain is None else hardware.LOG2_E  # of the peak
        state = [e.constant(start, real).broadcast((rows.width, 1)) for start in (-math.inf, 0)]
        state.append(e.constant(0, real).broadcast((rows.width, columns.width)))

        def power(score: Value, peak: Value) -> Value:
            return hardware.exp2(score - peak) if gain is not None else _exp(score - peak, self.is_narrow)

        def scored(tile: Tile) -> tuple[Tile, Value]:
            products = self.scores(whole, PRODUCT, kernel.depth, *tile.stretches)
            tile = tile.given({accumulator(real, PRODUCT): products})
            score = (tile.value(kernel.score) if gain is None else products * gain).broadcast(tile.shape)
            exists = tile.exists([kernel.query, kernel.key]) if kernel.spans else tile.exists([kernel.key])
            return tile, score if exists is None else exists.select(score, -math.inf)

        for tile in self.keys(whole, rows, state):
            (peak, mass, mixture), (tile, score) = state, scored(tile)
            top = score.reduced("max", 1)
            state[0] = (top > peak).select(top, peak)
            base = _finite(state[0])
            shrink, powers = power(peak, base), power(score, base)
            state[1] = mass.fma(shrink, powers.reduced("sum", 1))
            tile = tile.given({accumulator(real, POWER): powers})
            if is_careful:
                state[2] = self.mixed_with_care(whole, tile, ACC, columns, mixture * shrink)
            elif kernel.results and not kernel.second_pass:
                state[2] = self.mixed(whole, tile, ACC, columns, mixture * shrink, is_masked=True)
        peak, mass, *sums = state
        if kernel.second_pass:
            base = _finite(peak)
            for tile, score in map(scored, self.keys(whole, rows, sums)):
                tile = tile.given({accumulator(real, POWER): power(score, base), accumulator(real, ROW_SUM): mass})
                sums[0] = self.mixed(whole, tile, ACC, columns, sums[0])
        totals = {
            accumulator(real, ROW_MAX): peak * (1 / unit),
            accumulator(real, ROW_SUM): mass,
            accumulator(real, ACC): sums[0],
        }
        overwrites = not kernel.reads().isdisjoint(kernel.writes())
        return sums, lambda: whole.over(rows, columns).given(totals).store(kernel.stores, overwrites)

    def _gain(self, whole: Tile) -> Value | None:
        """Where a score is the product times one number, that number in base 2, which spares a multiplication.

        Statistics for a gradient must be of the very scores that it computes again.
        """
        score = self.kernel.score
        if (
            not self.is_narrow
            or not self.kernel.results
            or score.op != "mul"
            or not isinstance(score.operands[0], Accumulator)
        ):
            return None
        scale = score.operands[1]
        return None if axes_of(scale) or nodes_of(Accumulator, scale) else whole.value(scale) * hardware.LOG2_E


def _exp(x: Value, is_narrow: bool) -> Value:
    return hardware.exp2(x * hardware.LOG2_E) if is_narrow else functions.decay(x)


def _sign(x: Expr) -> Expr:
    """0 for a NaN."""
    return (x > 0).to(F32) - (x < 0).to(F32)


def _finite(peak: Value) -> Value:
    """A row that is wholly masked has powers of 0."""
    return peak.eq(-math.inf).select(0, peak)
