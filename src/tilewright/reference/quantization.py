"""Scales and zero points from the data, and the values that go with them."""

from typing import Any

import numpy as np

from tilewright.core.arrays import Array
from tilewright.core.dtypes import E8M0, DType
from tilewright.reference.numbers import float_info, largest

Group = tuple[int, ...] | None


def quantized(values: Array, scale: Array, zero_point: Any, dtype: DType) -> Array:
    """Before rounding. Narrow floats saturate, as integers do."""
    result: Array = values / scale + zero_point
    return np.clip(result, -largest(dtype), largest(dtype)) if dtype.is_float and dtype.bits <= 16 else result


def scale(x: Array, group: Group, target: DType, symmetric: bool, dtype: DType) -> Array:
    high, low = _greatest(x, group), -_greatest(-x, group)
    if not symmetric:
        reach, room = high - low, float(target.limits[1] - target.limits[0])
    else:
        reach = np.maximum(high, -low)
        room = largest(target) if target.is_float else (target.limits[1] - target.limits[0]) // 2
    if dtype is E8M0:
        result = np.where(reach == 0, 0, 2.0 ** (np.frexp(reach)[1] - np.frexp(room)[1]))
    else:
        result = np.where(reach == 0, 1, reach / room)
    info = float_info(dtype)
    least = info.smallest_subnormal if largest(dtype) < 2**16 else info.smallest_normal
    return np.where(np.isfinite(reach), np.clip(result, float(least), largest(dtype)), np.nan)


def zero_point(x: Array, group: Group, scales: Array, dtype: DType) -> Array:
    return np.asarray(dtype.limits[0] + _greatest(-x, group) / scales)


def _greatest(x: Array, group: Group) -> Array:
    """In each group, counting 0 in."""
    if group is None:
        return np.asarray(x.max(initial=0), np.float64)
    for axis, size in enumerate(group):
        if size == -1:
            x = x.max(axis, keepdims=True, initial=0)
        elif x.shape[axis]:
            x = np.maximum.reduceat(x, np.arange(0, x.shape[axis], size), axis)
    return np.asarray(np.maximum(x, 0), np.float64)
