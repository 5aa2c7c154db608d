"""One step of a sum of products: a multiply-add, or a dot instruction on K-packed words."""

from collections.abc import Sequence

from tilewright.core.dtypes import BF16, F32, S8, S16, S32, U8, U16, U32, U64, DType
from tilewright.cpu.codegen.lanes import interleaved
from tilewright.cpu.codegen.value import Value
from tilewright.kernels.plan import Dot


def word_type(dot: Dot) -> DType:
    """What holds the `k_pack` elements of a row or column that one step takes."""
    return dot.b if dot.k_pack == 1 else U32 if dot.k_pack * dot.b.bits == 32 else U64


def k_packed(dot: Dot, parts: Sequence[Value]) -> Value:
    """A vector of words, from `k_pack` vectors of their elements."""
    return parts[0] if dot.k_pack == 1 else interleaved([*parts]).reinterpret(word_type(dot), parts[0].lanes)


def dot_step(dot: Dot, rows: Sequence[Value], b: Value, accs: Sequence[Value]) -> list[Value]:
    """Adds the products of `dot.rows` words of `a` with a vector of columns. `accs` are as `arranged` gives them."""
    lanes = accs[0].lanes
    if dot.rows == 1:
        return [_instruction(dot, rows[0].splat(lanes), b.splat(lanes), accs[0])]
    e, half = accs[0].emitter, lanes // 2
    first, second = (row.splat(half) for row in rows)
    if e.isa.interleave and not e.isa.is_emulated:
        a = e.target_intrinsic(e.isa.interleave, first, first, second)
    else:
        a = first.shuffle([0, half] * (half // 2), second)
    columns = (b.splat(lanes).shuffle([*range(start, start + half)]) for start in (0, half))
    return [_instruction(dot, a, part, acc) for part, acc in zip(columns, accs)]


def arranged(dot: Dot, rows: Sequence[Value], back: bool = False) -> list[Value]:
    """From a vector of sums for each of `dot.rows` rows to the instruction's squares of 2 by 2, or back."""
    if dot.rows == 1:
        return list(rows)
    lanes = rows[0].lanes
    square = [0, lanes, 1, lanes + 1] if _is_flipped(dot) else [0, 1, lanes, lanes + 1]
    picks = [column + pick for column in range(0, lanes, 2) for pick in square]
    picks = [picks.index(lane) for lane in range(2 * lanes)] if back else picks
    return [rows[0].shuffle(picks[start : start + lanes], rows[1]) for start in (0, lanes)]


def _is_flipped(dot: Dot) -> bool:
    """The instructions take their unsigned operand first."""
    return (dot.a, dot.b) == (S8, U8)


def _instruction(dot: Dot, a: Value, b: Value, acc: Value) -> Value:
    e = acc.emitter
    if dot.k_pack == 1:
        return a.fma(b, acc)
    operands = [(b, dot.b), (a, dot.a)] if _is_flipped(dot) else [(a, dot.a), (b, dot.b)]
    if e.isa.is_emulated:
        return plain_dot(dot, operands, acc)
    pair = [word.reinterpret(dtype, word.lanes * dot.k_pack) for word, dtype in operands]
    if dot.accumulates:
        return e.target_intrinsic(dot.instruction, acc, acc, *pair)
    if dot.widening:
        ones = e.constant(1, S16, 2 * acc.lanes)
        return acc + e.target_intrinsic(dot.widening, acc, e.target_intrinsic(dot.instruction, ones, *pair), ones)
    return acc + e.target_intrinsic(dot.instruction, acc, *pair)


def plain_dot(dot: Dot, operands: Sequence[tuple[Value, DType]], acc: Value) -> Value:
    """What the instruction is documented to compute, from its two operands in its own order."""
    (left, left_type), (right, right_type) = operands
    if dot.rows == 2:  # in each 128 bits, lane 2i + j takes word i of the left operand and word j of the right
        left = left.shuffle([lane // 2 for lane in range(acc.lanes)])
        right = right.shuffle([lane // 4 * 2 + lane % 2 for lane in range(acc.lanes)])
    for place in range(dot.k_pack):
        acc = _element(left, left_type, place).fma(_element(right, right_type, place), acc)
    return acc


def _element(word: Value, dtype: DType, place: int) -> Value:
    bits = (word >> dtype.bits * place).to(U16 if dtype in (S16, BF16) else U8)
    return (bits.to(U32) << 16).bitcast(F32) if dtype is BF16 else bits.bitcast(dtype).to(S32)
