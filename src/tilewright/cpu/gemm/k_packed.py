"""The K-packed (VNNI) form of a Contract, in which low-precision types meet the vector registers.

A dot instruction takes a word of `k_pack` elements in each lane, and a word of 4-bit weights holds eight. Both become
formulas here, so that prepacking, packing and the micro-kernel need to know of neither.
"""

import functools
from dataclasses import replace

from tilewright.core.dims import Dim
from tilewright.core.dtypes import F4_E2M1, F32, S4, S64, U4, U8, U16, U32
from tilewright.cpu.codegen.dots import word_type
from tilewright.cpu.codegen.point import Lookup
from tilewright.cpu.gemm.dequantize import FP4, dequantized_word
from tilewright.cpu.target.isa import Isa
from tilewright.kernels.conversion import decode
from tilewright.kernels.formula import Expr, Load, Term, const, index, load, loop, nodes_of, reindex, rewrite
from tilewright.kernels.plan import Contract, Dot, Reduction

_K = Expr("k", S64)  # stands for the index along K while loads are moved


def k_packed(kernel: Contract, isa: Isa) -> Contract:
    """Each step of the result's K is one dot instruction."""
    dot, k_axis = kernel.dot, len(kernel.sizes) - 1
    is_aligned = all(span.axis != k_axis for span in kernel.spans)
    found = ((place, _word(place, k_axis, kernel.sizes[k_axis], dot)) for place in nodes_of(Load, kernel.b))
    words: dict[Expr, Load] = {place: word for place, word in found if word is not None}
    parts: dict[Expr, Expr] = {index(k_axis): _K}
    for place, word in words.items() if is_aligned else ():
        parts |= _parts(place, word, isa if dot.acc.bits == 32 else None)
    [b] = rewrite([kernel.b], functools.partial(_merge_offsets, parts), parts)

    def at(formula: Expr, within: int = 0) -> Expr:
        [moved] = reindex([formula], [*map(loop, range(k_axis)), loop(k_axis) * dot.k_pack + within])
        return rewrite([moved], given={_K: index(k_axis) * dot.k_pack + within if dot.k_pack > 1 else index(k_axis)})[0]

    whole = b if dot.k_pack == 1 else words.get(kernel.b)
    whole = dequantized_word(kernel, words, _K, isa) if whole is None and is_aligned else whole
    b = Expr("word", word_type(dot), tuple(at(b, n) for n in range(dot.k_pack))) if whole is None else at(whole)
    a, _, *scale = map(at, kernel.product(0).operands)
    sizes = (*kernel.sizes[:-1], kernel.sizes[-1] // dot.k_pack)
    return replace(kernel, sizes=sizes, reductions=(Reduction.of_products(dot, a, b, *scale),))


def _word(place: Load, k_axis: int, extent: Dim, dot: Dot) -> Load | None:
    """The word that holds this element, if its neighbours along K lie side by side in whole words."""
    word = word_type(dot) if dot.k_pack > 1 and place.dtype.bits == dot.b.bits else U32
    count, blocks = word.bits // place.dtype.bits, place.divisors(k_axis)
    if count < 2 or not place.is_regular or place.stride(k_axis) != 1 or place.offset % count != 0:
        return None
    others = [term for term in place.terms if term[:2] != (k_axis, 1)]
    if any(term.stride % count != 0 for term in others) or blocks not in ([], [count]):
        return None
    if not blocks and (extent % count != 0 or (count < 8 and dot.k_pack == 1)):
        return None
    scaled = [term._replace(stride=term.stride // count) for term in others]
    return load(word, place.buffer, place.offset // count, [*scaled, Term(k_axis, count, 1)])


def _parts(place: Expr, word: Expr, isa: Isa | None) -> dict[Expr, Expr]:
    """What to put for the element, and for those of its conversions to float that have a shorter way."""
    bits = place.dtype.bits
    position = _K % (word.dtype.bits // bits)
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
    """An integer zero point joins the offset that a raised nibble has anyway. The sum of the two is exact."""
    if node.op != "sub":
        return node
    value, zero_point = node.operands
    is_integer = zero_point.op == "convert" and zero_point.operands[0].dtype.kind == "signed"
    if is_integer and value.op == "sub" and value in parts.values():
        return value.operands[0] - (value.operands[1] + zero_point)
    return node
