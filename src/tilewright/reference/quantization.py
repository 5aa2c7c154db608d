"""Scales and zero points from the data, and the values that go with them."""

from typing import Any

import numpy as np

from tilewright.core.arrays import Array
from tilewright.core.dtypes import E8M0, DType
from tilewright.primitives.elementwise.calibration import Scale, ZeroPoint
from tilewright.primitives.elementwise.quantize import Quantize
from tilewright.reference.formulas import compute
from tilewright.reference.numbers import float_info, largest
from tilewright.reference.operands import Operands


def quantized(values: Array, scale: Array, zero_point: Any, dtype: DType) -> Array:
    """Before rounding. Low-precision floats saturate, as integers do."""
    result: Array = values / scale + zero_point
    return np.clip(result, -largest(dtype), largest(dtype)) if dtype.is_float and dtype.bits <= 16 else result


@compute.register
def _quantize(op: Quantize, read: Operands) -> Array:
    scale, zero_point = read.parameters(op.scale, op.zero_point, read.shape, op.group)
    return quantized(read(op.src), scale, zero_point, read.node.result.dtype)


@compute.register
def _scale(op: Scale, read: Operands) -> Array:
    x, target, dtype = read(op.src), op.target, read.node.result.dtype
    high, low = _greatest(x, op.group), -_greatest(-x, op.group)
    if not op.symmetric:
        spread, top = high - low, float(target.limits[1] - target.limits[0])
    else:
        spread = np.maximum(high, -low)
        top = largest(target) if target.is_float else (target.limits[1] - target.limits[0]) // 2
    if dtype is E8M0:
        result = np.where(spread == 0, 0, 2.0 ** (np.frexp(spread)[1] - np.frexp(top)[1]))
    else:
        result = np.where(spread == 0, 1, spread / top)
    info = float_info(dtype)
    least = info.smallest_subnormal if largest(dtype) < 2**16 else info.smallest_normal
    return np.where(np.isfinite(spread), np.clip(result, float(least), largest(dtype)), np.nan)


@compute.register
def _zero_point(op: ZeroPoint, read: Operands) -> Array:
    return np.asarray(read.node.result.dtype.limits[0] + _greatest(-read(op.src), op.group) / read(op.scale))


def _greatest(x: Array, group: tuple[int, ...] | None) -> Array:
    """In each group, counting 0 in."""
    if group is None:
        return np.asarray(x.max(initial=0), np.float64)
    for axis, size in enumerate(group):
        if size == -1:
            x = x.max(axis, keepdims=True, initial=0)
        elif x.shape[axis]:
            x = np.maximum.reduceat(x, np.arange(0, x.shape[axis], size), axis)
    return np.asarray(np.maximum(x, 0), np.float64)
