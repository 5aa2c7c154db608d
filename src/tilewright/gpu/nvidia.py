"""All that is particular to NVIDIA's GPUs. Triton's other back ends get the code that needs none of it."""

import re

from tilewright.core.dtypes import BF16, S4, DType
from tilewright.gpu.emitter import Value, type_name

# The compute capabilities that brought TF32, the tensor memory accelerator, and arithmetic on two bf16 at once.
TF32_SINCE, TMA_SINCE, BF16X2_SINCE = 80, 90, 90

# Where two dots of a loop take turns in one piece of shared memory, the assembler that Triton 3.6 ships can leave
# wgmma's descriptors unset, and the results are wrong. This block_m uses the older instruction.
SAFE_BLOCK_M = 32

_PAIRED_ADD = re.compile(r"\badd\.[su]16x2\s+([^,]+),([^,]+),([^;]+);")
_TWO_ADDS = (
    r"{ .reg .b32 pair; .reg .b16 a<2>, b<2>; mov.b32 pair,\2; mov.b32 {a0, a1}, pair; mov.b32 pair,\3; "
    r"mov.b32 {b0, b1}, pair; add.s16 a0, a0, b0; add.s16 a1, a1, b1; mov.b32 \1, {a0, a1}; }"
)


def patched(ptx: str) -> str:
    """Without additions of two 16-bit integers at once, which LLVM makes of small indices. The assemblers of CUDA 12,
    which Triton ships up to 3.8, can drop their constant."""
    return _PAIRED_ADD.sub(_TWO_ADDS, ptx)


def dequantized_nibbles(words: Value, place: int, kind: DType, dtype: DType) -> Value:
    """That nibble of each 16-bit word, in a 16-bit float type. Two take three instructions.

    A nibble is put under the exponent of a float whose last bit stands for 1, and that float is then taken away.
    """
    unit = ((0x4300 if dtype is BF16 else 0x6400) | 8 * (kind is S4)) * 0x10001
    text = (
        f"{{ .reg .b32 unit, n; mov.b32 unit, {unit}; shr.u32 n, $1, {4 * place}; "
        f"lop3.b32 n, n, 0xF000F, unit, 0x6A; sub.{dtype}x2 $0, n, unit; }}"
    )
    call = f"tl.inline_asm_elementwise({text!r}, '=r,r', [{words}], {type_name(dtype)}, True, 2)"
    return words.e.pure(dtype, call, words.shape)
