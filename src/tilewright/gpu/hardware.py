"""What a GPU does in one instruction: dots on its matrix units, and the exponential."""

import math

from tilewright.core.dtypes import BF16, F16, F32, F64, S8, S32
from tilewright.gpu.emitter import Value, type_name
from tilewright.kernels import functions
from tilewright.kernels.plan import Dot

LOG2_E = 1 / math.log(2)
TF32 = Dot(F32, F32, F32, rounds_to="tf32")
DOTS = Dot(BF16, BF16, F32), Dot(F16, F16, F32), Dot(S8, S8, S32), TF32
LEAST_EXTENT = 16  # of a dot's operands on each axis


def has_instruction(dot: Dot) -> bool:
    return dot in DOTS or dot.acc in (F32, F64)


def least_depth(dot: Dot) -> int:
    return 2 * LEAST_EXTENT if dot.a.bits == 8 else LEAST_EXTENT


def dot_step(dot: Dot, a: Value, b: Value, total: Value, is_loaded: bool = False) -> Value:
    """`total + a @ b`. Triton would round f32 to TF32 unless it is told not to.

    In f64 it compiles only operands that come straight from memory, which `is_loaded` says.
    """
    e = total.e
    if has_instruction(dot) and (is_loaded or dot.acc is not F64):
        manner = f"input_precision='{dot.rounds_to or 'ieee'}', out_dtype={type_name(dot.acc)}"
        return e.assign(dot.acc, f"tl.dot({a}, {b}, {total}, {manner})", total.shape)
    return total + e.assign(dot.acc, f"tl.sum({a}[:, :, None] * {b}[None, :, :], 1)", total.shape)


def exp2(x: Value) -> Value:
    return x.apply("exp2", F32, x) if x.dtype is F32 else functions.decay(x * math.log(2))
