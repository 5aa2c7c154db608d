"""Code for a Contract of a few rows by 4-bit weights, whose time goes to reading and decoding those.

The weights are read in words. Nibble j of every word in a tile is one operand of a dot, so nothing is shuffled, and `a`
is copied first to match. The operands swap places, since the matrix units take only their first from registers.
"""

import math
from dataclasses import replace

from tilewright.core.desc import Desc
from tilewright.core.dims import evaluate
from tilewright.core.dtypes import BF16, F16, F32, S4, U4, U8, U16
from tilewright.gpu import hardware, nvidia
from tilewright.gpu.code import Tiles
from tilewright.gpu.contract import Product
from tilewright.gpu.emitter import Value
from tilewright.gpu.native import ANY, matched
from tilewright.gpu.nest import power_of_two
from tilewright.gpu.target import Target
from tilewright.gpu.tile import Stretch, Tile
from tilewright.kernels.conversion import decode, truncated
from tilewright.kernels.formula import ALWAYS, ZERO, Expr, Term, axes_of, load, loop, nodes, reindex, rewrite
from tilewright.kernels.plan import Contract, Fold, Kernel, Map
from tilewright.kernels.view import View

MOST_ROWS = 256
_MOST_STEP = 128  # of the depth, between two scalings


def _nibbles(kernel: Contract) -> Expr | None:
    depth = kernel.kept
    found = (place for place in nodes([kernel.b], "load") if place.detail.stride(depth) == 1)
    return next((place for place in found if place.dtype.bits == 4 and place.operands == (ZERO, ALWAYS)), None)


def _step(kernel: Contract) -> int:
    """The depths for which all but the nibbles stays the same, and whole words follow each other. Or 0."""
    nibbles, depth = _nibbles(kernel), kernel.kept
    if nibbles is None or kernel.reduced != 1 or not isinstance(kernel.sizes[depth], int):
        return 0
    terms = [
        term
        for place in nodes(kernel.folds[0].term.operands[1:], "load")
        if place is not nibbles
        for term in place.detail.terms
    ]
    runs = [term.divisor for term in terms if term.axis == depth] + nibbles.detail.divisors(depth)
    strides = [nibbles.detail.offset, *(term.stride for term in nibbles.detail.terms if term[:2] != (depth, 1))]
    return math.gcd(evaluate(kernel.sizes[depth]), _MOST_STEP, *runs) * all(stride % 4 == 0 for stride in strides)


def _per_word(kernel: Contract) -> int:
    return min(_step(kernel) // hardware.LEAST_EXTENT, 4)


def suits(kernel: Contract, rows: int) -> bool:
    is_plain = len(kernel.folds[0].term.operands) <= 3 and not nodes(kernel.folds[0].term.operands[1:], "index")
    is_whole = all(span.axis == kernel.kept and not nodes(span[1:], "load") for span in kernel.spans)
    return kernel.dot.a.bits == 16 and rows <= MOST_ROWS and is_plain and is_whole and _per_word(kernel) >= 2


def with_copies(kernel: Contract) -> tuple[list[Kernel], Contract]:
    copy, kernel = _with_a_dealt(kernel)
    copies: list[Kernel] = [copy]
    for place in nodes([kernel.b], "load"):
        if place is not _nibbles(kernel) and (place.dtype.bits == 4 or kernel.column not in axes_of(place)):
            copy, kernel = _with_a_row_of(place, kernel)
            copies.append(copy)
    return copies, kernel


def _with_a_row_of(place: Expr, kernel: Contract) -> tuple[Map, Contract]:
    """Copies a zero point for each column. Triton decodes in the dot's own layout only what it loads as whole tiles."""
    depth, step, dtype = kernel.kept, _step(kernel), U8 if place.dtype.bits == 4 else place.dtype
    extents = (*kernel.sizes[:depth], kernel.sizes[depth] // step)
    shape = tuple(extent if axis in {kernel.column, *axes_of(place)} else 1 for axis, extent in enumerate(extents))
    view = View.new(Desc.dense(shape, dtype, (depth, *range(depth))))
    [source] = reindex([place], [*map(loop, range(depth)), loop(depth) * step])
    copy = Map(sizes=shape, stores=(view.write_bits(source.to(dtype)),), ops=kernel.ops, repeat=kernel.repeat)
    terms = (Term(axis, step if axis == depth else 1, stride) for axis, _, stride in view.element().detail.terms)
    a, b, *rest = kernel.folds[0].term.operands
    [b] = rewrite([b], given={place: load(dtype, view.buffer, 0, terms)})
    return copy, replace(kernel, folds=(Fold.of_products(kernel.dot, a, b, *rest),))


def _with_a_dealt(kernel: Contract) -> tuple[Map, Contract]:
    """Copies `a` so that the depths which meet the same nibble of their words lie side by side."""
    (a, *rest), count, depth = kernel.folds[0].term.operands, _per_word(kernel), kernel.kept
    outer = [extent if axis in axes_of(a) else 1 for axis, extent in enumerate(kernel.sizes[:depth])]
    words = kernel.sizes[depth] // count
    view = View.new(Desc.dense((*outer, count, words), a.dtype))
    [dealt] = reindex([a], [*map(loop, range(depth)), loop(depth + 1) * count + loop(depth)])
    copy = Map(sizes=view.shape, stores=(view.write_bits(dealt),), ops=kernel.ops, repeat=kernel.repeat)
    terms = [term for term in view.element().detail.terms if term.axis < depth]
    a = load(a.dtype, view.buffer, 0, [*terms, Term(depth, 1, words), Term(depth, count, 1 - count * words)])
    return copy, replace(kernel, folds=(Fold.of_products(kernel.dot, a, *rest),))


class NibbleProduct(Product):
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
        e, kernel, dot, depth = whole.e, self.kernel, self.kernel.dot, self.kernel.kept
        zeros = e.constant(0, F32).broadcast((columns.width, rows.width))
        sums = [zeros]
        with e.loop(start, stop, self.step, sums, f"num_stages={e.tiles.stages}") as first:
            group = whole.at({depth: first}).over(columns, rows)
            stretch = Stretch((depth,), first // self.count, self.step // self.count, None)
            words = whole.over(columns, stretch).value(self._words())
            part = sums[0] if kernel.scale is None else zeros
            for place in range(self.count):
                a = whole.over(rows, stretch).factor(self._by_words(kernel.a, place), dot.a)
                b = self._decoded(group, words, place).broadcast((columns.width, stretch.width))
                part = hardware.dot_step(dot, b, a.transposed(), part)
            sums[0] = part if kernel.scale is None else part.fma(group.value(kernel.scale), sums[0])
        return sums[0].transposed()

    def _by_words(self, formula: Expr, place: int) -> Expr:
        """With the depth counting words, at that nibble of each."""
        depth = self.kernel.kept
        return reindex([formula], [*map(loop, range(depth)), loop(depth) * self.count + place])[0]

    def _words(self) -> Expr:
        buffer, offset, terms = self._by_words(self.nibbles, 0).detail
        terms = (term._replace(stride=term.stride // self.count) for term in terms)
        return load(U16 if self.count == 4 else U8, buffer, offset // self.count, terms)

    def _decoded(self, group: Tile, words: Value, place: int) -> Value:
        b, dtype = self.kernel.b, self.kernel.dot.b
        number, zero = matched(truncated(ANY) if dtype is BF16 else ANY.to(F16), b), None
        if number is not None and number.op == "sub":
            number, zero = number.operands
        kind = next((kind for kind in (U4, S4) if number is decode(self.nibbles, kind).to(F32)), None)
        if kind and words.dtype is U16 and nvidia.has_paired_floats(self.target.triton):
            return nvidia.decoded_nibbles(words, place, kind, dtype, zero if zero is None else group.value(zero))
        return group.given({self.nibbles: (words >> 4 * place & 15).to(U8)}).value(b).bitcast(dtype)
