"""One step of a sum of products: a multiply-add, or a dot instruction on words."""

from tilewright.core.dtypes import BF16, F32, S16, S32, U8, U16, DType
from tilewright.cpu.value import Value
from tilewright.kernels.plan import Dot


def dot_step(dot: Dot, a: Value, b: Value, total: Value) -> Value:
    if dot.depth == 1:
        return a.fma(b, total)
    e, lanes = total.emitter, total.lanes
    if not dot.instruction:
        for place in range(dot.depth):
            total = _field(a, dot.a, place).fma(_field(b, dot.b, place), total)
        return total
    pair = [word.splat(lanes).reinterpret(dtype, lanes * dot.depth) for word, dtype in ((a, dot.a), (b, dot.b))]
    if dot.b is U8:  # the instructions take their unsigned operand first
        pair.reverse()
    if dot.accumulates:
        return e.intrinsic(dot.instruction, dot.total, lanes, total, *pair)
    return total + e.intrinsic(dot.instruction, dot.total, lanes, *pair)


def _field(word: Value, dtype: DType, place: int) -> Value:
    shifted = word >> dtype.bits * place
    return (
        (shifted << 16).bitcast(F32)
        if dtype is BF16
        else shifted.to(U16 if dtype is S16 else U8).bitcast(dtype).to(S32)
    )
