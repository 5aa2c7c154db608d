"""ONNX's arithmetic in the types that our operations lack, and where theirs differs.

Integers wrap. A uint64 travels as the int64 of the same bits, so whatever orders, divides or converts one comes here.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.onnx.arguments import Type, carrier
from tilewright.onnx.values import INT64, Tensor, in_type, is_float, limits

FLOAT64 = np.dtype(np.float64)
_SIGN = -(2**63)


def wrapped(x: Any, dtype: Type) -> Tensor:
    """From any integer type, by its low bits."""
    x, span = in_type(x, carrier(dtype)), limits(dtype)
    if span.bits < limits(x.dtype).bits:
        x = ((x - span.min) & (2**span.bits - 1)) + span.min
    return Tensor(x, dtype)


def fitted(dtype: Type, x: Any) -> Tensor:
    """A result that may have been worked out in a wider type of the same kind."""
    return Tensor(in_type(x, dtype), dtype) if is_float(dtype) else wrapped(x, dtype)


def ordered(x: Any, dtype: Type) -> Any:
    """Values that compare as these do. It is its own inverse."""
    return x ^ _SIGN if dtype == np.uint64 else x


def real(x: Any, dtype: Type, target: Type = FLOAT64) -> Any:
    """Values of `dtype`, in f64 or f32."""
    if dtype != np.uint64:
        return in_type(x, target)
    half = _halved(x) | x & 1  # the last bit still decides a tie
    return tw.select(x < 0, half.astype(target) * 2, x.astype(target))


def converted(x: Any, dtype: Type) -> Tensor:
    """As C converts, from anything but a uint64 that becomes a float."""
    if is_float(dtype) or dtype == np.bool:
        return Tensor(x.astype(carrier(dtype)), dtype)
    if dtype == np.uint64 and is_float(x.dtype):
        x = in_type(x, FLOAT64)
        x = tw.select(x >= 2.0**63, x - 2.0**64, x)
    if is_float(x.dtype) and (span := limits(dtype)).bits == 2:  # as NumPy, and so as our types of 4 bits
        x = tw.select((x > span.min - 1) & (x < span.max + 1), x, 0)
    return wrapped(x, dtype)


def narrowed(x: Any, dtype: Type, saturates: bool, is_infinity_nan: bool = False) -> Tensor:
    """To a float that is carried. None has an infinity, and only those of 8 bits have a NaN, in place of -0."""
    x, span = in_type(x, FLOAT64), limits(dtype)
    spacing = np.exp2(np.clip(np.floor(np.log2(abs(x))), span.minexp, span.maxexp) - span.nmant)
    nearest, largest = np.rint(x / spacing) * spacing, float(span.max)
    if span.bits == 8:
        is_lost = (abs(x) == np.inf) & is_infinity_nan if saturates else abs(nearest) > largest
        nearest = tw.select(is_lost, np.nan, tw.select(nearest == 0, 0, nearest))
    return Tensor(tw.eltwise(nearest, "clip", -largest, largest, dtype=carrier(dtype)), dtype)


def saturated(x: Any, dtype: Type) -> Tensor:
    """From floats to an integer type, towards zero, and to its limit beyond that. NaN gives 0."""
    x, span = tw.eltwise(x, "trunc"), limits(dtype)
    if dtype == np.uint64:
        return Tensor(tw.select(x >= 2.0**64, -1, tw.select(x > 0, converted(x, dtype).data, 0)), dtype)
    return Tensor(tw.eltwise(x, "clip", span.min, span.max, dtype=carrier(dtype)), dtype)


def divided(a: Any, b: Any, algorithm: str, dtype: Type) -> Tensor:
    """Integers, by "trunc_div", "fmod" or "mod". A divisor of 0 gives 0, as in ONNX's reference."""
    if dtype != np.uint64:
        return wrapped(tw.binary(a, b, algorithm, dtype="s64"), dtype)
    # Half of `a` is a signed number. Twice its quotient is at most 1 short.
    quotient = tw.select(b < 0, 0, tw.binary(_halved(a), b, "trunc_div") * 2)
    quotient = quotient + (ordered(a - quotient * b, dtype) >= ordered(b, dtype))
    return Tensor(tw.select(b == 0, 0, quotient if algorithm == "trunc_div" else a - quotient * b), dtype)


def shifted_right(x: Any, count: Any, dtype: Type) -> Any:
    if dtype != np.uint64:
        return tw.binary(x, count, "shr")
    return tw.select(count == 0, x, tw.binary(_halved(x), count - 1, "shr"))


def _halved(x: Any) -> Any:
    return x >> 1 & ~_SIGN


def power(x: Any, exponent: Any, dtype: Type) -> Any:
    """Of integers, in s64. `dtype` is the exponent's."""
    if dtype == np.uint64:  # from 2**62 on, the powers of any number repeat with that period
        exponent = np.where(exponent < 0, exponent & ~_SIGN | 2**62, exponent)
    return tw.binary(x, exponent, "pow", dtype="s64")


def integer_mean(total: Callable[..., Any], parts: list[Any], count: Any, dtype: Type, truncates: bool) -> Tensor:
    """Of integers whose `total` need not fit 64 bits: their halves are summed apart. Unless it truncates, it floors."""
    parts = [in_type(x, INT64) for x in parts]
    high = total(*(ordered(x, dtype) >> 32 for x in parts))
    low = total(*(x & 2**32 - 1 for x in parts)) + high % count * 2**32
    mean = ordered(high // count * 2**32 + low // count, dtype)
    if truncates and dtype.kind == "i":
        mean = mean + ((mean < 0) & (low % count != 0))
    return wrapped(mean, dtype)
