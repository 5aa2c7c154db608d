"""Between stored types and the four that formulas compute in: f32, f64, s32 and s64."""

import math
import typing
from typing import NamedTuple

from tilewright.core.dtypes import (
    BF16,
    BOOL,
    E8M0,
    F4_E2M1,
    F8_E4M3,
    F8_E5M2,
    F16,
    F32,
    F64,
    S4,
    S8,
    S16,
    S32,
    S64,
    U4,
    U8,
    U16,
    U32,
    DType,
)
from tilewright.kernels.formula import Expr
from tilewright.kernels.functions import FORMATS, round_even
from tilewright.kernels.operators import V


class SmallFloat(NamedTuple):
    mantissa: int
    bias: int
    overflow: int  # the code of whatever is too large
    nan: int | None
    largest: float


SMALL_FLOATS = {
    F16: SmallFloat(10, 15, 0x7C00, 0x7E00, 65504.0),
    F8_E5M2: SmallFloat(2, 15, 0x7C, 0x7E, 57344.0),
    F8_E4M3: SmallFloat(3, 7, 0x7F, 0x7F, 448.0),
    F4_E2M1: SmallFloat(1, 1, 0x7, None, 6.0),
}
LARGEST = {t: small.largest for t, small in SMALL_FLOATS.items()} | {
    BF16: (2 - 2.0**-7) * 2.0**127,
    F32: (2 - 2.0**-23) * 2.0**127,
    F64: (2 - 2.0**-52) * 2.0**1023,
    E8M0: 2.0**127,
}


def stored_as(dtype: DType) -> DType:
    """What an engine loads and stores: the type itself if processors know it, else its bits."""
    if dtype.bits == 4:
        return U4
    if dtype in (F64, F32, F16) or (dtype.kind in ("signed", "unsigned") and dtype is dtype.logical):
        return dtype
    return U8 if dtype.bits == 8 else U16


def computed_as(dtype: DType) -> DType:
    return dtype if dtype in (F64, S64) else F32 if dtype.is_float else S32


def decode(stored: V, dtype: DType) -> V:
    logical = dtype.logical
    if dtype is BOOL:
        return stored.ne(0).to(S32)
    if stored_as(dtype) is dtype:
        return stored.to(computed_as(dtype))
    bits = stored.to(S32)
    if logical is S4:
        return bits << 28 >> 28
    if logical is U4:
        return bits & 15
    if logical is BF16:
        return (bits << 16).bitcast(F32)
    if logical is E8M0:
        return bits.eq(255).select(math.nan, (bits << 23).maximum(1 << 22).bitcast(F32))
    # The rest are f16 values once their fields are moved into place, up to a power of two.
    small, width = SMALL_FLOATS[logical], logical.bits
    gap = small.mantissa + 6 - width  # f16's five exponent bits, less its own
    if gap == 0:
        return (stored.to(U16) << 8).bitcast(F16).to(F32)
    signed = stored.to(U8).bitcast(S8) if width == 8 else (stored.to(U8) << 4).bitcast(S8)
    half = signed.to(S16) << 8 - gap  # the exponent bits that it lacks are copies of the sign, to be cleared
    has_nan = small.nan == small.overflow  # the code of all ones, which then carries into that bit and stays set
    half = half ^ half + (1 << 8 - gap) & 0x4000 if has_nan else half & ~((1 << gap) - 1 << 15 - gap)
    return half.bitcast(F16).to(F32) * 2.0 ** (15 - small.bias)


def encode(value: V, dtype: DType) -> V:
    """Rounds to nearest even. Integers saturate, and take NaN as 0. A 4-bit value comes in a byte."""
    logical = dtype.logical
    if dtype is BOOL:
        return value.ne(0).to(U8)
    if not dtype.is_float:
        whole = _low_bits(value, dtype) if value.dtype.is_float and dtype.bits <= 8 else saturate(value, dtype)
        return (whole & 15).to(U8) if logical.bits == 4 else whole.to(dtype)
    if dtype in (F64, F32):
        return value.to(dtype)
    single = _round_to_odd(value) if value.dtype is F64 else value.to(F32)
    if logical is F16:
        return single.to(F16)
    if logical is BF16:
        return with_usual_nan(single).to(BF16).bitcast(U16)
    if logical is E8M0:
        return (single > 0).select(single.bitcast(U32) >> 23, 255).to(U8)
    return small_float_bits(single, logical).to(U8)


def cast(value: V, dtype: DType) -> V:
    """The value that NumPy's `astype` would store in an integer type or e8m0, so that `encode` leaves it as it is.

    Floats truncate, and integers wrap. A float that does not fit gives what NumPy does on x86, on every processor.
    """
    if dtype is E8M0:
        value = value if value.dtype.is_float else value.to(F32)
        below = decode(encode(value, dtype), dtype).to(value.dtype)
        return (value >= below * 1.5).select(below * 2, below)
    is_nibble, wide = dtype.logical.bits == 4, computed_as(dtype)
    if value.dtype.is_float:
        low, high = dtype.limits if is_nibble else wide.limits
        fits: V = (value > low - 1) & (value < high + 1) if is_nibble else value.magnitude() < high + 1
        value = fits.select(value, 0 if is_nibble else low).to(wide)
    return decode(value.to(S32), dtype) if is_nibble else value.to(dtype)


def saturate(value: V, dtype: DType) -> V:
    """The nearest value of an integer type, as s32 or s64."""
    low, high = dtype.limits
    wide = computed_as(dtype)
    if not value.dtype.is_float:
        fits = low <= value.dtype.limits[0] and value.dtype.limits[1] <= high
        return (value if fits else value.clamp(low, high)).to(wide)
    number = value.ne(value).select(0, value)
    too_large = number >= high
    return too_large.select(high, round_even(too_large.select(0, number.maximum(low))).to(wide))


def _low_bits(value: V, dtype: DType) -> V:
    """An integer that ends in the bits of the nearest value of a small integer type."""
    form, (low, high) = FORMATS[value.dtype], dtype.limits
    rounder = 1.5 * 2.0**form.mantissa  # the sum has no bits left for a fraction
    raised = _raised(value, rounder)
    raised = raised if low == 0 else raised.ne(raised).select(rounder, raised)
    # Positive floats are in the order of their bits, and integer units are the less busy.
    bits = (raised > rounder + low).select(raised, rounder + low).bitcast(form.integer)
    return bits.minimum(value.lift(rounder + high).bitcast(form.integer))


def _raised(value: V, rounder: float) -> V:
    """`value + rounder`. That rounds, so a rounding before it is needless, even with a zero point added in between."""
    if isinstance(value, Expr):
        whole, *addends = value.operands if value.op == "add" else [value]
        are_whole = all(_is_small_integer(addend) for addend in addends)
        if are_whole and whole.op == "select" and whole is round_even(exact := whole.operands[2]):
            return typing.cast(V, sum(addends, exact + rounder))
    return value.plus(rounder)


def _is_small_integer(value: Expr) -> bool:
    while value.op == "convert" and value.dtype.bits > 16:
        value = value.operands[0]
    return not value.dtype.is_float and value.dtype.bits <= 16


def small_float_bits(single: V, dtype: DType) -> V:
    small = SMALL_FLOATS[dtype]
    magnitude = abs(single)
    normal = _drop_bits(magnitude.bitcast(U32), 23 - small.mantissa) - (127 - small.bias << small.mantissa)
    rounder = single.lift(2.0 ** (24 - small.bias - small.mantissa))  # its last bit is the least subnormal
    subnormal = (magnitude + rounder).bitcast(U32) - rounder.bitcast(U32)
    code = (magnitude < 2.0 ** (1 - small.bias)).select(subnormal, normal.minimum(small.overflow))
    sign = single.bitcast(U32) >> 31 << dtype.bits - 1
    nan = sign | small.nan if small.nan else sign ^ 1 << dtype.bits - 1  # without NaN, ml_dtypes gives the other zero
    return single.ne(single).select(nan, code | sign)


def with_usual_nan(single: V) -> V:
    return single.ne(single).select((single.bitcast(U32) & 0x80000000 | 0x7FC00000).bitcast(F32), single)


def truncated(single: V) -> V:
    """f32 to bf16, for values that it holds exactly."""
    return (single.bitcast(U32) >> 16).to(U16)


def bfloat_bits(single: V) -> V:
    """f32 to bf16, for processors that lack the instruction. A NaN must be the usual one."""
    return _drop_bits(single.bitcast(U32), 16).to(U16)


def half_from_bits(bits: V) -> V:
    """f16 to f32, for processors that lack the instruction."""
    magnitude = bits.to(S32) & 0x7FFF
    normal = (magnitude << 13) + (112 << 23)
    wide = (magnitude >= 0x7C00).select(normal | 0x7F800000, normal)
    wide = (magnitude < 0x400).select((magnitude.to(F32) * 2.0**-24).bitcast(S32), wide)
    return (wide | bits.to(S32) >> 15 << 31).bitcast(F32)


def _drop_bits(bits: V, count: int) -> V:
    """Rounds to nearest even. As a choice, it is one masked addition."""
    half = 1 << count - 1
    return (bits & 1 << count).ne(0).select(bits + half, bits + (half - 1)) >> count


def _round_to_odd(double: V) -> V:
    """An f32 that rounds further as the f64 itself would."""
    single = double.to(F32)
    toward_zero = single.bitcast(S32) - (abs(single.to(F64)) > abs(double)).to(S32)
    return (toward_zero | single.to(F64).ne(double).to(S32)).bitcast(F32)
