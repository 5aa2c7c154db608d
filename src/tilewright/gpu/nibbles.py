"""Code for a Contract of a few rows by 4-bit weights, whose time goes to reading and decoding those.

The weights are read in words. Nibble j of every word in a tile is one operand of a dot, so nothing is shuffled, and `a`
is copied first to match. The operands swap places, since the matrix units take only their first from registers.
"""

import math
from dataclasses import replace

from tilewright.core.desc import Desc
from tilewright.core.dims import evaluate
from tilewright.core.dtypes import BF16, F16, F32, S4, S32, U4, U8, U16, DType
from tilewright.gpu import hardware, nvidia
from tilewright.gpu.code import Tiles
from tilewright.gpu.contract import Gemm
from tilewright.gpu.emitter import Value
from tilewright.gpu.native import ANY, matched
from tilewright.gpu.nest import power_of_two
from tilewright.gpu.target import Target
from tilewright.gpu.tile import Stretch, Tile
from tilewright.kernels.conversion import decode, truncated
from tilewright.kernels.formula import (
    Expr,
    Index,
    Load,
    Term,
    accumulator,
    axes_of,
    const,
    load,
    loop,
    nodes_of,
    reindex,
    rewrite,
)
from tilewright.kernels.plan import Contract, Reduce, Reduction, Store
from tilewright.kernels.view import View

MOST_ROWS = 256
_MOST_STEP = 128  # of the depth, between two scalings
_OUTLIER = 15  # binary places above its step's typical value, from which a value swallows the others in their sum


def _nibbles(kernel: Contract) -> Expr | None:
    depth = kernel.kept
    found = (place for place in nodes_of(Load, kernel.b) if place.stride(depth) == 1)
    return next((place for place in found if place.dtype.bits == 4 and place.is_direct), None)


def _step(kernel: Contract) -> int:
    """The depths for which all but the nibbles stays the same, and whole words follow each other. Or 0."""
    nibbles, depth = _nibbles(kernel), kernel.kept
    if nibbles is None or kernel.reduced != 1 or not isinstance(kernel.sizes[depth], int):
        return 0
    terms = [
        term
        for place in nodes_of(Load, *kernel.reductions[0].term.operands[1:])
        if place is not nibbles
        for term in place.terms
    ]
    runs = [term.divisor for term in terms if term.axis == depth] + nibbles.divisors(depth)
    strides = [nibbles.offset, *(term.stride for term in nibbles.terms if term[:2] != (depth, 1))]
    return math.gcd(evaluate(kernel.sizes[depth]), _MOST_STEP, *runs) * all(stride % 4 == 0 for stride in strides)


def _per_word(kernel: Contract) -> int:
    return min(_step(kernel) // hardware.LEAST_EXTENT, 4)


def suits(kernel: Contract, rows: int) -> bool:
    is_plain = not nodes_of(Index, *kernel.reductions[0].term.operands[1:])
    is_whole = all(span.axis == kernel.kept and not nodes_of(Load, *span[1:]) for span in kernel.spans)
    return kernel.dot.a.bits == 16 and rows <= MOST_ROWS and is_plain and is_whole and _per_word(kernel) >= 2


def _integers(kernel: Contract) -> tuple[DType | None, Expr, Expr | None]:
    """The nibbles' type if they are whole numbers, `b` without their zero point, and that."""
    nibbles, zero = _nibbles(kernel), None
    pattern = truncated(ANY) if kernel.dot.b is BF16 else ANY.to(F16)
    number = matched(pattern, kernel.b)
    if number is not None and number.op == "sub":
        number, zero = number.operands
    for kind in U4, S4:
        if nibbles is not None and number is decode(nibbles, kind).to(F32):
            return kind, rewrite([pattern], given={ANY: number})[0], zero
    return None, kernel.b, None


def with_a_dealt(kernel: Contract) -> tuple[Reduce, Contract]:
    """Copies `a` so that the depths which meet the same nibble of their words lie side by side.

    With a zero point in `b`, Triton decodes through shared memory. So the fold gets a last operand, which makes up for
    leaving it out: the zero point times the sum of `a`. That is not finite where `a` has an infinity or an outlier.
    """
    (a, b, *scaling), zero = kernel.reductions[0].term.operands, _integers(kernel)[2]
    count, step, depth = _per_word(kernel), _step(kernel), kernel.kept
    outer = [extent if axis in axes_of(a) else 1 for axis, extent in enumerate(kernel.sizes[:depth])]
    steps, words, same = kernel.sizes[depth] // step, step // count, [*map(loop, range(depth))]
    dealt, sums = (
        View.new(Desc.dense((*outer, count, steps * words), a.dtype)),
        View.new(Desc.dense((*outer, steps), F32)),
    )
    [source] = reindex([a], [*same, loop(depth) * step + loop(depth + 1) + loop(depth + 2) * count])
    [place] = reindex([dealt.element()], [*same, loop(depth + 1), loop(depth) * words + loop(depth + 2)])
    reductions, step_sum = _sum_unless_swallowed(decode(source, kernel.dot.a))
    copy = Reduce(
        sizes=(*outer, steps, count, words),
        reduced=2,
        reductions=() if zero is None else reductions,
        stores=(Store(place, source), *[sums.write(step_sum)] * (zero is not None)),
        ops=kernel.ops,
        repeat=kernel.repeat,
    )

    def read(view: View, *along_depth: Term) -> Expr:
        element = view.element()
        return load(element.dtype, view.buffer, 0, [*(t for t in element.terms if t.axis < depth), *along_depth])

    a = read(dealt, Term(depth, 1, steps * words), Term(depth, count, 1 - steps * step))
    if zero is not None:
        scaling = [*(scaling or [const(1, F32)]), -zero * read(sums, Term(depth, step, 1))]
    return copy, replace(kernel, reductions=(Reduction.of_products(kernel.dot, a, b, *scaling),))


def _sum_unless_swallowed(x: Expr) -> tuple[tuple[Reduction, ...], Expr]:
    """The folds, and their outcome: NaN where the largest exponent is far above the mean of those that are not 0."""
    exponent = abs(x).bitcast(S32) >> 23
    reductions = (
        Reduction("sum", x),
        Reduction("max", exponent),
        Reduction("sum", exponent),
        Reduction("sum", exponent.minimum(1)),
    )
    largest, exponents, count = (accumulator(S32, number) for number in (1, 2, 3))
    return reductions, ((largest - _OUTLIER) * count > exponents).select(math.nan, accumulator(F32))


class NibbleGemm(Gemm):
    def __init__(self, kernel: Contract, target: Target) -> None:
        super().__init__(kernel, target)
        nibbles = _nibbles(self.kernel)
        assert nibbles is not None
        self.nibbles, self.step, self.count = nibbles, _step(self.kernel), _per_word(self.kernel)

    def schedules(self) -> list[Tiles]:
        _, height, width, _ = self.extents()
        rows = max(power_of_two(height, 64), hardware.LEAST_EXTENT)
        shapes = (128, 4, 4), (64, 4, 4), (128, 8, 4), (128, 4, 6), (256, 8, 4), (256, 4, 3)
        tiles = (
            Tiles(rows, max(power_of_two(width, columns), hardware.LEAST_EXTENT), self.step, warps, stages)
            for columns, warps, stages in shapes
        )
        return list(dict.fromkeys(tiles))

    def summed(self, whole: Tile, rows: Stretch, columns: Stretch, start: Value, stop: Value, is_cut: bool) -> Value:
        """A sum that is not finite without the zero point is made again with it."""
        e, kernel, sums = whole.e, self.kernel, self._summed(whole, rows, columns, start, stop)
        if _integers(kernel)[2] is None:
            return sums
        is_kept = abs(sums) < math.inf
        stop = is_kept.to(S32).reduced("min").eq(1).select(start, stop)
        reduction = Reduction.of_products(kernel.dot, *kernel.reductions[0].term.operands[:-1])
        e.tiles = e.tiles._replace(depth=hardware.LEAST_EXTENT)  # more would take registers from the usual path
        plain = Gemm(replace(kernel, reductions=(reduction,)), self.target)
        return is_kept.select(sums, plain.summed(whole, rows, columns, start, stop, is_cut))

    def _summed(self, whole: Tile, rows: Stretch, columns: Stretch, start: Value, stop: Value) -> Value:
        e, kernel, dot, depth = whole.e, self.kernel, self.kernel.dot, self.kernel.kept
        zeros = e.constant(0, F32).broadcast((columns.width, rows.width))
        sums = [zeros]
        with e.loop(start, stop, self.step, sums, f"num_stages={e.tiles.stages}") as first:
            group = whole.at({depth: first}).over(columns, rows)
            stretch = Stretch((depth,), first // self.count, self.step // self.count, None)
            words = whole.over(columns, stretch).value(self._words())
            scaling = [*map(group.value, kernel.reductions[0].term.operands[2:])]
            part = zeros if scaling else sums[0]
            for place in range(self.count):
                a = whole.over(rows, stretch).factor(self._by_words(kernel.a, place), dot.a)
                b = self._decoded(group, words, place).broadcast((columns.width, stretch.width))
                part = hardware.dot_step(dot, b, a.transposed(), part)
            sums[0] = sum(scaling[1:], part).fma(scaling[0], sums[0]) if scaling else part
        return sums[0].transposed()

    def _by_words(self, formula: Expr, place: int) -> Expr:
        """With the depth counting words, at that nibble of each."""
        depth = self.kernel.kept
        return reindex([formula], [*map(loop, range(depth)), loop(depth) * self.count + place])[0]

    def _words(self) -> Expr:
        node = self._by_words(self.nibbles, 0)
        buffer, offset, terms = node.buffer, node.offset, node.terms
        terms = (term._replace(stride=term.stride // self.count) for term in terms)
        return load(U16 if self.count == 4 else U8, buffer, offset // self.count, terms)

    def _decoded(self, group: Tile, words: Value, place: int) -> Value:
        dtype, (kind, b, _) = self.kernel.dot.b, _integers(self.kernel)
        if kind and words.dtype is U16 and nvidia.has_paired_floats(self.target.triton):
            return nvidia.decoded_nibbles(words, place, kind, dtype)
        return group.given({self.nibbles: (words >> 4 * place & 15).to(U8)}).value(b).bitcast(dtype)
