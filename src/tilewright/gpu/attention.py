"""FlashAttention. A program holds block_m queries, and streams blocks of block_n keys through an online softmax."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Generic, TypeAlias, TypeVar

from tilewright.core.dims import Dim, ceil_div, evaluate, is_static, maximum, product
from tilewright.core.dtypes import F16, F32, S32
from tilewright.gpu import hardware, nvidia
from tilewright.gpu.code import Code, Facts, Schedule
from tilewright.gpu.emitter import Emitter, Value, unravel
from tilewright.gpu.hardware import LOG2_E, dot_block, dot_step, exp2
from tilewright.gpu.target import Target
from tilewright.gpu.tile import Block, Tile, overwrites
from tilewright.kernels import functions
from tilewright.kernels.attention import (
    ACC,
    POWER,
    PRODUCT,
    ROW_MAX,
    ROW_SUM,
    Attention,
    OverScores,
    finite_or_zero,
    is_nonfinite,
)
from tilewright.kernels.conversion import decode
from tilewright.kernels.formula import Accumulator, Expr, Load, accumulator, axes_of, nodes_of
from tilewright.kernels.plan import Dot, Product

K = TypeVar("K", bound=OverScores)
Sums: TypeAlias = tuple[list[Value], Callable[[], None]]  # the accumulators, and what stores them
FEW_QUERIES = 64  # fewer share a block with those of the other heads that have the same keys
_SLOW_PATH_BLOCK = 16  # a larger one would take more registers, and so slow the usual path
_COUNTING = Dot(F16, F16, F32)


class Flash(Generic[K]):
    """What the forward and backward passes share. A head_dim above block_k is taken block by block."""

    max_block_k = 256  # whose accumulators fit the registers

    def __init__(self, kernel: K, target: Target, holds_keys: bool = False) -> None:
        self.kernel, self.target, self.holds_keys = kernel, target, holds_keys
        self.products = [term for _, term in kernel.reductions if isinstance(term, Product)]
        self.is_16_bit = all(term.dot.a.bits == 16 for term in self.products)
        takes_all_heads = holds_keys or evaluate(kernel.sizes[kernel.query]) < FEW_QUERIES
        self.outer = kernel.batches if takes_all_heads else kernel.query  # how many axes are fixed for a program
        self.held_axes = (kernel.key,) if holds_keys else tuple(range(self.outer, kernel.query + 1))

    def fitted(self, usual: Schedule) -> list[Schedule]:
        """From the schedule that suits long sequences, and a head_dim of 128 in a 16-bit type."""
        kernel, sizes = self.kernel, [*map(evaluate, self.kernel.sizes)]
        most = self.max_block_k if self.is_16_bit else 128 if kernel.real is F32 else 16
        block_k = hardware.power_of_two(max(sizes[kernel.head_dim], sizes[kernel.value_dim]), most)
        if not self.is_16_bit:
            usual = Schedule(32, 32) if kernel.real is F32 else Schedule(16, 16)
        elif block_k > 128 or self.target.shared_bytes < 200_000:
            usual = Schedule(64, 32, stages=2)
        block_m = dot_block(math.prod(sizes[axis] for axis in self.held_axes), usual.block_m)
        block_n = dot_block(sizes[kernel.query if self.holds_keys else kernel.key], usual.block_n)
        tma = self.target.has_tma and self.is_16_bit and math.prod(sizes) > 3e9 * block_k
        return [Schedule(block_m, block_n, max(block_k, hardware.MIN_BLOCK), usual.warps, usual.stages, tma)]

    def emitter(self, schedule: Schedule, facts: Facts) -> Emitter:
        """With a small block_m, unless every operand can be prefetched into shared memory of its own."""
        kernel = self.kernel

        def is_prefetched(place: Expr) -> bool:
            if not isinstance(place, Load) or place.buffer in facts.unaligned:
                return False
            head = [axis for axis in (kernel.head_dim, kernel.value_dim) if place.stride(axis) == 1]
            steps = [place.offset, *(term.stride for term in place.terms if term.axis not in head)]
            extents = [kernel.sizes[axis] for axis in head if is_static(kernel.sizes[axis])]
            is_aligned = all(facts.keeps_alignment(dim, place.dtype) for dim in steps + extents)
            return len(extents) == 1 and evaluate(extents[0]) <= schedule.block_k and is_aligned

        if not all(is_prefetched(x) or nodes_of(Accumulator, x) for term in self.products for x in (term.a, term.b)):
            schedule = schedule._replace(block_m=min(schedule.block_m, nvidia.SAFE_BLOCK_M))
        return Emitter(facts, schedule)

    def head_blocks(self, e: Emitter, axis: int) -> Dim:
        """How many blocks cover a head_dim: that of the keys or of the values."""
        count: Dim = ceil_div(self.kernel.sizes[axis], dot_block(evaluate(self.kernel.sizes[axis]), e.schedule.block_k))
        return count

    def head_block(self, whole: Tile, axis: int, number: Value) -> Block:
        e, width = whole.e, dot_block(evaluate(whole.sizes[axis]), whole.e.schedule.block_k)
        start = e.integer(0) if self.head_blocks(e, axis) == 1 else number * width
        return Block((axis,), start, width, e.integer(whole.sizes[axis]))

    def operand(self, whole: Tile, formula: Expr, dot: Dot, rows: Block, columns: Block) -> Value:
        blocks = ((block.axes, block.start.text, block.width, block.has_tail) for block in (rows, columns))
        return whole.e.once((formula, dot.a, *blocks), lambda: whole.over(rows, columns).dot_operand(formula, dot.a))

    def preload(self, whole: Tile, term: Product, axis: int, held: Block) -> None:
        """Loads the loop-invariant operand of the scores before the loop."""
        if self.head_blocks(whole.e, axis) == 1:
            head = self.head_block(whole, axis, whole.e.integer(0))
            self.operand(whole, term.b if self.holds_keys else term.a, term.dot, held, head)

    def scores(self, whole: Tile, term: Product, axis: int, held: Block, streamed: Block) -> Value:
        """The sum of the products over `axis`, such as Q @ K.T. It is transposed if the keys are held."""
        e, (a, b) = whole.e, (term.b, term.a) if self.holds_keys else (term.a, term.b)
        acc = [e.constant(0, term.dot.acc).broadcast((held.width, streamed.width))]
        with e.loop(0, self.head_blocks(e, axis), 1, acc) as number:
            head = self.head_block(whole, axis, number)
            left = self.operand(whole, a, term.dot, held, head)
            acc[0] = dot_step(term.dot, left, self.operand(whole, b, term.dot, streamed, head).transposed(), acc[0])
        return acc[0]

    def accumulate(
        self, whole: Tile, scores: Tile, term: Product, head: Block, acc: Value, is_masked: bool = False
    ) -> Value:
        """Adds the products over the streamed block, such as P @ V. With `is_masked`, `a` is 0 in the tail already."""
        right = self.operand(whole, term.b, term.dot, scores.blocks[1], head)
        left = scores.value(term.a).bitcast(term.dot.a) if is_masked else scores.dot_operand(term.a, term.dot.a)
        return dot_step(term.dot, left, right, acc)

    def accumulate_nonfinite(self, whole: Tile, scores: Tile, term: Product, head: Block, acc: Value) -> Value:
        """The same, with 0 for each non-finite `b`. Two more dots count those seen: all, and infinities by sign."""
        (a, b), dot, sees = term.operands, term.dot, self.kernel.sees
        assert sees is not None
        right, zeros = whole.over(scores.blocks[1], head), whole.e.constant(0, F32).broadcast(acc.shape)
        acc = dot_step(dot, scores.dot_operand(a, dot.a), right.dot_operand(finite_or_zero(b, dot.b), dot.b), acc)
        signs = sees.select(_sign(decode(a, dot.a)), 0), is_nonfinite(b, dot.b).select(_sign(decode(b, dot.b)), 0)
        count, signed = (
            dot_step(_COUNTING, scores.dot_operand(x.to(F16), F16), right.dot_operand(y.to(F16), F16), zeros)
            for x, y in ((sees.to(F32), is_nonfinite(b, dot.b).to(F32)), signs)
        )
        nonfinite = abs(signed).eq(count).select(signed * math.inf, math.nan)
        return count.eq(0).select(acc, acc + nonfinite.to(acc.dtype))

    def with_slow_path(self, held: Block, main_loop: Callable[[Block, bool], Sums]) -> None:
        """`main_loop` takes some of the held positions, and whether this is the slow path.

        A masked NaN or infinity makes a sum NaN. Only a program that finds such a sum runs again, on the slow path.
        """
        e, (sums, store) = held.start.e, main_loop(held, False)
        if self.kernel.sees is None or not sums:
            store()
            return
        nonfinite = sum((is_nonfinite(acc, acc.dtype).to(S32).reduced("max") for acc in sums), e.constant(0, S32))
        with e.when(nonfinite.eq(0)):
            store()
        e.schedule = e.schedule._replace(block_n=_SLOW_PATH_BLOCK, tma=False)
        stop = (held.start + held.width).minimum(held.stop)
        with e.when(nonfinite.ne(0)), e.loop(held.start, stop, _SLOW_PATH_BLOCK) as start:
            main_loop(held._replace(start=start, width=_SLOW_PATH_BLOCK), True)[1]()

    def program(self, e: Emitter, head_blocks: Dim) -> tuple[Tile, Block, Value, Dim]:
        """A program's batch, the positions that it holds and the number of its head block; and the grid's size."""
        whole, block_m = Tile(e, self.kernel.sizes), e.schedule.block_m
        grid = [*whole.sizes[: self.outer], ceil_div(whole.count(self.held_axes), block_m), head_blocks]
        *batch, block, number = unravel(e.program(), grid)
        block = block if self.holds_keys else e.integer(grid[-2]) - 1 - block  # later queries see more, so start first
        held = Block(self.held_axes, block * block_m, block_m, e.integer(whole.count(self.held_axes)))
        return whole.at(dict(enumerate(batch))), held, number, product(grid)

    def key_loops(self, whole: Tile, queries: Block, carried: list[Value]) -> Iterator[Tile]:
        """Emits the loops over the keys: those that every query sees, and then those that need a mask."""
        e, kernel, block_n = whole.e, self.kernel, whole.e.schedule.block_n
        axes, start = (kernel.key,), e.integer(0)
        stop = least = most = e.integer(kernel.sizes[kernel.key])
        for span in kernel.spans:
            tile = whole.over(queries)
            start, stop = e.integer(whole.value(span.start)), e.integer(tile.value(span.stop))
            least, most = stop.reduced("min"), stop.reduced("max")
        needs_mask = bool(stop.shape or stop.divisor % block_n or start.divisor % block_n)
        if evaluate(kernel.sizes[kernel.key]) > 2 * block_n or not needs_mask:
            end = start + (least - start).maximum(0) // block_n * block_n
            with e.loop(start, end, block_n, carried) as first:
                yield whole.over(queries, Block(axes, first, block_n, None))
            start = end
        if needs_mask:
            with e.loop(start, most, block_n, carried) as first:
                tile = whole.over(queries, Block(axes, first, block_n, e.integer(kernel.sizes[kernel.key])))
                yield tile.masked([kernel.query, kernel.key], tile.indices[kernel.key] < stop) if kernel.spans else tile


class Forward(Flash[Attention]):
    def schedules(self) -> list[Schedule]:
        # Without results its span is usually empty, and the number of programs decides the time.
        return self.fitted(Schedule(64, 64, stages=3) if self.kernel.results else Schedule(128, 32, stages=2))

    def code(self, schedule: Schedule, facts: Facts) -> Code:
        e, kernel = self.emitter(schedule, facts), self.kernel
        whole, queries, number, programs = self.program(e, maximum(self.head_blocks(e, kernel.value_dim), 1))
        head = self.head_block(whole, kernel.value_dim, number)
        self.with_slow_path(queries, functools.partial(self._main_loop, whole, head, self._qk_scale(whole)))
        return e.code("attention", programs)

    def _main_loop(self, whole: Tile, head: Block, qk_scale: Value | None, queries: Block, is_slow: bool) -> Sums:
        e, kernel, real = whole.e, self.kernel, self.kernel.real
        qk, pv = kernel.product(PRODUCT), kernel.product(ACC)
        if kernel.results:  # otherwise its span is usually empty
            self.preload(whole, qk, kernel.head_dim, queries)
        state = [e.constant(start, real).broadcast((queries.width, 1)) for start in (-math.inf, 0)]
        state.append(e.constant(0, real).broadcast((queries.width, head.width)))

        def exp(x: Value) -> Value:
            return exp2(x) if qk_scale is not None else exp2(x * LOG2_E) if self.is_16_bit else functions.decay(x)

        def scored(tile: Tile) -> tuple[Tile, Value]:
            products = self.scores(whole, qk, kernel.head_dim, *tile.blocks)
            tile = tile.given({accumulator(real, PRODUCT): products})
            score = (tile.value(kernel.score) if qk_scale is None else products * qk_scale).broadcast(tile.shape)
            return tile, tile.where(score, -math.inf, [kernel.query, kernel.key] if kernel.spans else [kernel.key])

        for tile, score in map(scored, self.key_loops(whole, queries, state)):
            row_max, row_sum, acc = state
            block_max = score.reduced("max", 1)
            new_max = (block_max > row_max).select(block_max, row_max)
            shift = _shift(new_max)
            rescale, p = exp(row_max - shift), exp(score - shift)
            row_sum = row_sum.fma(rescale, p.reduced("sum", 1))
            tile = tile.given({accumulator(real, POWER): p})
            if is_slow:
                acc = self.accumulate_nonfinite(whole, tile, pv, head, acc * rescale)
            elif kernel.results and not kernel.second_pass:
                acc = self.accumulate(whole, tile, pv, head, acc * rescale, is_masked=True)
            state[:] = new_max, row_sum, acc
        row_max, row_sum, *sums = state
        if kernel.second_pass:
            shift = _shift(row_max)
            for tile, score in map(scored, self.key_loops(whole, queries, sums)):
                tile = tile.given({accumulator(real, POWER): exp(score - shift), accumulator(real, ROW_SUM): row_sum})
                sums[0] = self.accumulate(whole, tile, pv, head, sums[0])
        row_max *= 1.0 if qk_scale is None else 1 / LOG2_E  # back from base 2
        results = {accumulator(real, n): x for n, x in ((ROW_MAX, row_max), (ROW_SUM, row_sum), (ACC, sums[0]))}
        return sums, lambda: whole.over(queries, head).given(results).store(kernel.stores, overwrites(kernel))

    def _qk_scale(self, whole: Tile) -> Value | None:
        """Where a score is the product times one number, that number in base 2, which spares a multiplication.

        Statistics for a gradient must be of the very scores that it computes again.
        """
        score = self.kernel.score
        if not (self.is_16_bit and self.kernel.results and score.op == "mul"):
            return None
        qk, scale = score.operands
        is_uniform = not axes_of(scale) and not nodes_of(Accumulator, scale)
        return whole.value(scale) * LOG2_E if isinstance(qk, Accumulator) and is_uniform else None


def _sign(x: Expr) -> Expr:
    """0 for a NaN."""
    return (x > 0).to(F32) - (x < 0).to(F32)


def _shift(row_max: Value) -> Value:
    """What is taken off the scores. For a row that is wholly masked it is 0, which keeps NaN out of its sums."""
    return row_max.eq(-math.inf).select(0, row_max)
