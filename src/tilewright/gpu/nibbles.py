"""A GEMM with a small M and 4-bit weights, whose time goes to reading and dequantizing those.

The weights are read in words. Nibble j of every word in a tile is one operand of a dot, so nothing is shuffled, and `a`
is packed first to match. The operands swap places, since the matrix units take only their first from registers.
"""

import math
from dataclasses import replace

from tilewright.core.desc import Desc
from tilewright.core.dims import evaluate
from tilewright.core.dtypes import BF16, F16, F32, S4, S32, U4, U8, U16, DType
from tilewright.gpu import hardware, nvidia
from tilewright.gpu.code import Schedule
from tilewright.gpu.contract import Gemm
from tilewright.gpu.emitter import Value
from tilewright.gpu.hardware import dot_block
from tilewright.gpu.native import ANY, matched
from tilewright.gpu.target import Target
from tilewright.gpu.tile import Block, Tile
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

MAX_M = 256
_MAX_BLOCK_K = 128  # between two scalings
_OUTLIER = 15  # binary places above its block's typical value, from which a value swallows the others in their sum


def _nibbles(kernel: Contract) -> Load | None:
    found = (place for place in nodes_of(Load, kernel.b) if place.stride(kernel.kept) == 1)
    return next((place for place in found if place.dtype.bits == 4 and place.is_regular), None)


def _block_k(kernel: Contract) -> int:
    """The run of K along which all but the nibbles stays the same, and whole words follow each other. Or 0."""
    nibbles, k = _nibbles(kernel), kernel.kept
    if nibbles is None or kernel.reduced != 1 or not isinstance(kernel.sizes[k], int):
        return 0
    others = (place for place in nodes_of(Load, *kernel.product(0).operands[1:]) if place is not nibbles)
    runs = [term.divisor for place in others for term in place.terms if term.axis == k] + nibbles.divisors(k)
    strides = [nibbles.offset, *(term.stride for term in nibbles.terms if term[:2] != (k, 1))]
    return math.gcd(evaluate(kernel.sizes[k]), _MAX_BLOCK_K, *runs) * all(stride % 4 == 0 for stride in strides)


def _per_word(kernel: Contract) -> int:
    return min(_block_k(kernel) // hardware.MIN_BLOCK, 4)


def suits(gemm: Gemm) -> bool:
    kernel = gemm.kernel
    is_plain = not nodes_of(Index, *kernel.product(0).operands[1:])
    is_whole = all(span.axis == kernel.kept and not nodes_of(Load, *span[1:]) for span in kernel.spans)
    return kernel.dot.a.bits == 16 and gemm.m <= MAX_M and is_plain and is_whole and _per_word(kernel) >= 2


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


def with_a_packed(kernel: Contract) -> tuple[Reduce, Contract]:
    """Packs `a` so that the elements which meet the same nibble of their words lie side by side.

    With a zero point in `b`, Triton dequantizes through shared memory. So it is left out, and the product gets a last
    operand: the zero point times the sum of `a`. That is not finite where `a` has an infinity or an outlier.
    """
    (a, b, *scaling), zero = kernel.product(0).operands, _integers(kernel)[2]
    count, block_k, k = _per_word(kernel), _block_k(kernel), kernel.kept
    outer = [extent if axis in axes_of(a) else 1 for axis, extent in enumerate(kernel.sizes[:k])]
    blocks, words, same = kernel.sizes[k] // block_k, block_k // count, [*map(loop, range(k))]
    packed = View.new(Desc.dense((*outer, count, blocks * words), a.dtype))
    sums = View.new(Desc.dense((*outer, blocks), F32))
    [source] = reindex([a], [*same, loop(k) * block_k + loop(k + 1) + loop(k + 2) * count])
    [place] = reindex([packed.element()], [*same, loop(k + 1), loop(k) * words + loop(k + 2)])
    reductions, block_sum = _sum_unless_swallowed(decode(source, kernel.dot.a))
    pack_a = Reduce(
        sizes=(*outer, blocks, count, words),
        reduced=2,
        reductions=() if zero is None else reductions,
        stores=(Store.of(place, source), *[sums.write(block_sum)] * (zero is not None)),
        ops=kernel.ops,
        repeat=kernel.repeat,
    )

    def read(view: View, *along_k: Term) -> Expr:
        element = view.element()
        return load(element.dtype, view.buffer, 0, [*(t for t in element.terms if t.axis < k), *along_k])

    a = read(packed, Term(k, 1, blocks * words), Term(k, count, 1 - blocks * block_k))
    if zero is not None:
        scaling = [*(scaling or [const(1, F32)]), -zero * read(sums, Term(k, block_k, 1))]
    return pack_a, replace(kernel, reductions=(Reduction.of_products(kernel.dot, a, b, *scaling),))


def _sum_unless_swallowed(x: Expr) -> tuple[tuple[Reduction, ...], Expr]:
    """The reductions, and the sum: NaN where the largest exponent is far above the mean of those that are not 0."""
    exponent = abs(x).bitcast(S32) >> 23
    terms = ("sum", x), ("max", exponent), ("sum", exponent), ("sum", exponent.minimum(1))
    reductions = tuple(map(Reduction._make, terms))
    largest, exponents, count = (accumulator(S32, number) for number in (1, 2, 3))
    return reductions, ((largest - _OUTLIER) * count > exponents).select(math.nan, accumulator(F32))


class NibbleGemm(Gemm):
    def __init__(self, kernel: Contract, target: Target) -> None:
        super().__init__(kernel, target)
        nibbles = _nibbles(self.kernel)
        assert nibbles is not None
        self.nibbles, self.block_k, self.count = nibbles, _block_k(self.kernel), _per_word(self.kernel)

    def schedules(self) -> list[Schedule]:
        block_m = dot_block(self.m, 64)
        choices = (128, 4, 4), (64, 4, 4), (128, 8, 4), (128, 4, 6), (256, 8, 4), (256, 4, 3)  # block_n, warps, stages
        found = (
            Schedule(block_m, dot_block(self.n, most), self.block_k, warps, stages) for most, warps, stages in choices
        )
        return list(dict.fromkeys(found))

    def k_loop(self, whole: Tile, m: Block, n: Block, start: Value, stop: Value, ends_early: bool) -> Value:
        """A sum that is not finite without the zero point is made again with it."""
        e, kernel, acc = whole.e, self.kernel, self._word_loop(whole, m, n, start, stop)
        if _integers(kernel)[2] is None:
            return acc
        is_finite = abs(acc) < math.inf
        stop = is_finite.to(S32).reduced("min").eq(1).select(start, stop)
        reduction = Reduction.of_products(kernel.dot, *kernel.product(0).operands[:-1])
        e.schedule = e.schedule._replace(block_k=hardware.MIN_BLOCK)  # more would take registers from the usual path
        plain = Gemm(replace(kernel, reductions=(reduction,)), self.target)
        return is_finite.select(acc, plain.k_loop(whole, m, n, start, stop, ends_early))

    def _word_loop(self, whole: Tile, m: Block, n: Block, start: Value, stop: Value) -> Value:
        e, kernel, dot = whole.e, self.kernel, self.kernel.dot
        zeros = e.constant(0, F32).broadcast((n.width, m.width))
        acc = [zeros]
        with e.loop(start, stop, self.block_k, acc, f"num_stages={e.schedule.stages}") as first:
            group = whole.at({kernel.kept: first}).over(n, m)
            k = Block((kernel.kept,), first // self.count, self.block_k // self.count, None)
            words = whole.over(n, k).value(self._words())
            scaling = [*map(group.value, self.scaling)]
            part = zeros if scaling else acc[0]
            for place in range(self.count):
                a = whole.over(m, k).dot_operand(self._by_words(kernel.a, place), dot.a)
                b = self._dequantized(group, words, place).broadcast((n.width, k.width))
                part = hardware.dot_step(dot, b, a.transposed(), part)
            acc[0] = sum(scaling[1:], part).fma(scaling[0], acc[0]) if scaling else part
        return acc[0].transposed()

    def _by_words(self, formula: Expr, place: int) -> Expr:
        """With K counting words, at that nibble of each."""
        k = self.kernel.kept
        return reindex([formula], [*map(loop, range(k)), loop(k) * self.count + place])[0]

    def _words(self) -> Expr:
        node = self._by_words(self.nibbles, 0)
        assert isinstance(node, Load)
        terms = (term._replace(stride=term.stride // self.count) for term in node.terms)
        return load(U16 if self.count == 4 else U8, node.buffer, node.offset // self.count, terms)

    def _dequantized(self, group: Tile, words: Value, place: int) -> Value:
        dtype, (kind, b, _) = self.kernel.dot.b, _integers(self.kernel)
        if kind and words.dtype is U16 and self.target.capability >= nvidia.BF16X2_SINCE:
            return nvidia.dequantized_nibbles(words, place, kind, dtype)
        return group.given({self.nibbles: (words >> 4 * place & 15).to(U8)}).value(b).bitcast(dtype)
