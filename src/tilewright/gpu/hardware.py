"""What a GPU does in one instruction: dots on its matrix units, and the exponential."""

import math

from tilewright.core.dtypes import BF16, F16, F32, F64, S8, S32
from tilewright.gpu.emitter import Value, type_name
from tilewright.kernels import functions
from tilewright.kernels.plan import Dot

LOG2_E = 1 / math.log(2)
TF32 = Dot(F32, F32, F32, rounds_to="tf32")
DOTS = Dot(BF16, BF16, F32), Dot(F16, F16, F32), Dot(S8, S8, S32), TF32
MIN_BLOCK = 16  # of a dot's operands on each axis


def power_of_two(count: int, most: int) -> int:
    """The least that holds `count`, up to `most`."""
    return min(1 << max(count - 1, 0).bit_length(), most)


def dot_block(count: int, most: int) -> int:
    return max(power_of_two(count, most), MIN_BLOCK)


def has_instruction(dot: Dot) -> bool:
    return dot in DOTS or dot.acc in (F32, F64)


def min_block_k(dot: Dot) -> int:
    return 2 * MIN_BLOCK if dot.a.bits == 8 else MIN_BLOCK


def dot_step(dot: Dot, a: Value, b: Value, acc: Value, is_loaded: bool = False) -> Value:
    """`acc + a @ b`. Triton would round f32 to TF32 unless it is told not to.

    In f64 it compiles only operands that come straight from memory, which `is_loaded` says.
    """
    e = acc.e
    if has_instruction(dot) and (is_loaded or dot.acc is not F64):
        options = f"input_precision='{dot.rounds_to or 'ieee'}', out_dtype={type_name(dot.acc)}"
        return e.assign(dot.acc, f"tl.dot({a}, {b}, {acc}, {options})", acc.shape)
    return acc + e.assign(dot.acc, f"tl.sum({a}[:, :, None] * {b}[None, :, :], 1)", acc.shape)


def exp2(x: Value) -> Value:
    return x.apply("exp2", F32, x) if x.dtype is F32 else functions.decay(x * math.log(2))
