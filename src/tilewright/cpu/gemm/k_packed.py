"""A Contract in words, which is how narrow types meet the vector registers.

A dot instruction takes several depths in each lane, and a lane of packed weights holds up to eight. Both become
formulas here, so that packing, staging and the micro-kernel need to know of neither.
"""

import functools
import math
import operator
from dataclasses import replace

from tilewright.core.dims import Dim
from tilewright.core.dtypes import F4_E2M1, F32, S4, S64, U4, U8, U16, U32, U64
from tilewright.cpu.codegen.dots import word_type
from tilewright.cpu.codegen.point import Lookup
from tilewright.cpu.gemm.dequantize import FP4, at_once
from tilewright.cpu.target.isa import Isa
from tilewright.kernels.conversion import decode
from tilewright.kernels.formula import Access, Expr, Term, const, index, load, loop, nodes_of, reindex, rewrite
from tilewright.kernels.plan import Contract, Dot, Reduction

_DEPTH = Expr("depth", S64)  # stands for the depth's index while loads are moved


def in_words(kernel: Contract, isa: Isa) -> Contract:
    """Each step of the result's depth is one dot instruction."""
    dot, depth = kernel.dot, len(kernel.sizes) - 1
    is_aligned = all(span.axis != depth for span in kernel.spans)
    words = {place: _word(place, depth, kernel.sizes[depth], dot) for place in nodes_of(Access, kernel.b)}
    parts: dict[Expr, Expr] = {index(depth): _DEPTH}
    for place, word in words.items():
        if word is not None and is_aligned:
            parts |= _parts(place, word, isa if dot.acc.bits == 32 else None)
    [b] = rewrite([kernel.b], functools.partial(_merge_offsets, parts), parts)

    def at(formula: Expr, within: int = 0) -> Expr:
        [moved] = reindex([formula], [*map(loop, range(depth)), loop(depth) * dot.k_pack + within])
        return rewrite([moved], given={_DEPTH: index(depth) * dot.k_pack + within if dot.k_pack > 1 else index(depth)})[
            0
        ]

    whole = b if dot.k_pack == 1 else words.get(kernel.b)
    whole = at_once(kernel, words, _DEPTH, isa) if whole is None and is_aligned else whole
    if whole is not None:
        b = at(whole)
    else:
        bits = dot.b.bits
        fields = (at(b, n).bitcast(U8 if bits == 8 else U16).to(word_type(dot)) << bits * n for n in range(dot.k_pack))
        b = functools.reduce(operator.or_, fields)
    a, _, *scale = map(at, kernel.reductions[0].term.operands)
    sizes = (*kernel.sizes[:-1], kernel.sizes[-1] // dot.k_pack)
    return replace(kernel, sizes=sizes, reductions=(Reduction.of_products(dot, a, b, *scale),))


def period(b: Expr, depth: int) -> int:
    """How many steps of the depth read the same word."""
    shared = (
        divisor for place in nodes_of(Access, b) if place.dtype in (U32, U64) for divisor in place.divisors(depth)
    )
    return math.lcm(*shared)


def _word(place: Expr, depth: int, extent: Dim, dot: Dot) -> Expr | None:
    """The word that holds this element, if its depths lie side by side in whole words."""
    buffer, offset, terms = place.buffer, place.offset, place.terms
    word = word_type(dot) if dot.k_pack > 1 and place.dtype.bits == dot.b.bits else U32
    count, blocks = word.bits // place.dtype.bits, place.divisors(depth)
    if count < 2 or not place.is_direct or place.stride(depth) != 1 or offset % count != 0:
        return None
    others = [term for term in terms if term[:2] != (depth, 1)]
    if any(term.stride % count != 0 for term in others) or blocks not in ([], [count]):
        return None
    if not blocks and (extent % count != 0 or (count < 8 and dot.k_pack == 1)):
        return None
    scaled = [term._replace(stride=term.stride // count) for term in others]
    return load(word, buffer, offset // count, [*scaled, Term(depth, count, 1)])


def _parts(place: Expr, word: Expr, isa: Isa | None) -> dict[Expr, Expr]:
    """What to put for the element, and for those of its conversions to float that have a shorter way."""
    bits = place.dtype.bits
    position = _DEPTH % (word.dtype.bits // bits)
    shifted = word >> (position * bits).to(word.dtype)
    if bits > 4:
        return {place: shifted.to(U8 if bits == 8 else U16).bitcast(place.dtype)}
    parts = {place: (shifted & 15).to(U8)}
    # Under the right exponent a nibble counts in ones where it lies, so the upper four need only one shift. With
    # every exponent bit set beforehand, one mask picks out both the nibble and its exponent.
    low = position % 4 * 4
    exponent = 150 - low << 23
    for dtype, flip, bias in ((U4, 0, 0), (S4, 0x88888888, 8)):
        half = (word ^ flip if flip else word) >> (position // 4 * 16).to(U32) | 0x7F800000
        raised, offset = half & (exponent + (const(15, S64) << low)).to(U32), exponent + (const(bias, S64) << low)
        parts[decode(place, dtype).to(F32)] = raised.bitcast(F32) - offset.to(U32).bitcast(F32)
    if isa and isa.lookup:
        parts[decode(place, F4_E2M1)] = Lookup.intern("lookup", F32, (shifted,), table=FP4)
    return parts


def _merge_offsets(parts: dict[Expr, Expr], node: Expr) -> Expr:
    """A whole zero point joins the offset that a raised nibble has anyway. The sum of the two is exact."""
    if node.op != "sub":
        return node
    value, zero_point = node.operands
    is_whole = zero_point.op == "convert" and zero_point.operands[0].dtype.kind == "signed"
    if is_whole and value.op == "sub" and value in parts.values():
        return value.operands[0] - (value.operands[1] + zero_point)
    return node
