"""Unpacking 4- and 8-bit weights for a dot instruction, with all the elements of a 32-bit word worked out at once."""

from collections.abc import Iterable, Mapping

import numpy as np

from tilewright.core.dtypes import BF16, F4_E2M1, F32, S4, S8, S32, U8, U32, UNPACKED, DType
from tilewright.cpu.codegen.dots import word_type
from tilewright.cpu.codegen.point import Lookup
from tilewright.cpu.target.isa import Isa
from tilewright.kernels.conversion import computed_as, decode, stored_as, truncated
from tilewright.kernels.formula import Const, Expr, Index, Load, const, nodes, nodes_of
from tilewright.kernels.plan import Contract

FP4 = tuple(sign * value for sign in (1.0, -1.0) for value in (0, 0.5, 1, 1.5, 2, 3, 4, 6))


def dequantized_word(kernel: Contract, words: Mapping[Expr, Load], k: Expr, isa: Isa) -> Expr | None:
    """The dot's word that begins at element `k`, if B is `values - zero + shift`. `words` has the loads' words."""
    dot, wide = kernel.dot, computed_as(kernel.dot.b)
    parts = (node for node in nodes([kernel.b]) if node.dtype is wide)
    value = next((v for v in parts if kernel.b is (truncated(v) if dot.b is BF16 else v.to(dot.b))), None)
    if value is None or word_type(dot) is not U32:
        return None
    shift, zero = 0, None
    if value.op == "add" and isinstance(addend := value.operands[1], Const):
        value, shift = value.operands[0], int(addend.value)
    if value.op == "sub":
        value, zero = value.operands
    dtype, place = _decoded_from(value), next(iter(nodes_of(Load, value)), value)
    if dtype is None or place.dtype.bits != dtype.bits or place not in words:
        return None
    if zero is not None and not _holds_for_a_word(zero, len(kernel.sizes) - 1):
        return None
    word: Expr = words[place]
    if dtype.kind == "signed":  # counted from the type's least value
        word ^= 0x88888888 if dtype is S4 else 0x80808080

    def each(addend: int, ones: int) -> Expr:
        """No element's sum is negative or too large, so one addition serves them all."""
        number = const(addend + shift + dtype.limits[0], S32)
        return (number if zero is None else number - _integer(zero)).bitcast(U32) * ones

    if dot.b is BF16:
        if not isa.lookup_halves or dtype.bits != 4:
            return None
        if dtype is F4_E2M1:
            return _looked_up(_pairs(word, k), FP4 * 2) if zero is None else None
        if zero is None:
            return _looked_up(_pairs(word, k), [*range(dtype.limits[0], dtype.limits[1] + 1)] * 2)
        fits = _decoded_from(zero) is dtype
        return _looked_up(_pairs(word, k, each(16, 0x01010101)), range(-16, 16)) if fits else None
    if dtype.bits == 4:
        word = _pairs(word, k) & 0x00FF00FF if dot.k_pack == 2 else _quads(word, k)
    elif dot.k_pack == 2:
        word = _spread(word >> (k % 4 * 8).to(U32))
    ones, least = 0x00010001 if dot.k_pack == 2 else 0x01010101, dot.b.limits[0]
    if zero is None and shift + dtype.limits[0] == 0:
        return word
    return word + each(-least, ones) ^ -least * ones if least else word + each(0, ones)


def _decoded_from(value: Expr) -> DType | None:
    """The low-precision type whose one element `value` is."""
    places = nodes_of(Load, value)
    for dtype in (*UNPACKED, *UNPACKED.values(), U8, S8) if len(places) == 1 else ():
        if places[0].dtype is stored_as(dtype) and value is decode(places[0], dtype).to(value.dtype):
            return dtype.logical
    return None


def _integer(zero: Expr) -> Expr:
    return zero.operands[0] if zero.dtype is F32 else zero


def _holds_for_a_word(zero: Expr, k_axis: int) -> bool:
    terms = (term for place in nodes_of(Load, zero) for term in place.terms if term.axis == k_axis)
    return not nodes_of(Index, zero) and all(term.divisor % 8 == 0 for term in terms)


def _pairs(word: Expr, k: Expr, addend: Expr | None = None) -> Expr:
    """Two nibbles, in the low byte of each half. Two steps share most of the work, and `addend` joins each byte."""
    is_low = k % 8 < 4
    four = is_low.select(word, word >> 16) & 0x00000F0F | is_low.select(word << 12, word >> 4) & 0x0F0F0000
    return (four if addend is None else four + addend) >> (k % 4 * 4).to(U32)


def _quads(word: Expr, k: Expr) -> Expr:
    """Four nibbles, in a byte each."""
    halves = _spread(word >> (k % 8 * 4).to(U32))
    return (halves | halves << 4) & 0x0F0F0F0F


def _spread(word: Expr) -> Expr:
    """Its two low bytes, in a half each. Written so, LLVM makes it one shuffle."""
    return word & 0x000000FF | word << 8 & 0x00FF0000


def _looked_up(places: Expr, table: Iterable[float]) -> Expr:
    bits = np.array([*table], np.float32).view(np.uint32) >> 16
    return Lookup.intern("lookup halves", U32, (places,), table=tuple(bits.tolist()))
