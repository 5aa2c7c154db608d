"""Between stored types and the two that the reference computes in: float64, and int64 for plain integers."""

import importlib
from typing import Any

import numpy as np

from tilewright.core.arrays import Array
from tilewright.core.dtypes import BOOL, E8M0, DType


def is_exact(values: Array) -> bool:
    return bool(values.dtype.kind != "f")


def spread(part: Array, shape: tuple[int, ...], group: tuple[int, ...] | None) -> Array:
    """A scale or zero point, repeated until it broadcasts to `shape`."""
    for axis, (count, size) in enumerate(zip(part.shape, shape)):
        if count not in (1, size):
            part = part.take(np.arange(size) // (group[axis] if group else max(size // count, 1)), axis)
    return part


def float_info(dtype: DType) -> Any:
    home = np if dtype.bits >= 32 else importlib.import_module("ml_dtypes")  # slow to import
    return home.finfo(dtype.numpy)


def largest(dtype: DType) -> float:
    """The greatest finite value of a float type."""
    return float(float_info(dtype).max)


def lowest(dtype: DType) -> float:
    return -largest(dtype) if dtype.is_float else dtype.limits[0]


def to_stored(values: Array, dtype: DType) -> Array:
    """The one rounding, into a new array."""
    result: Any = values
    if dtype is BOOL:
        result = values != 0
    elif dtype is E8M0:
        exponent = np.frexp(values)[1] - 1
        result = np.where((values > 0) & (values < np.inf), 2.0 ** np.clip(exponent, -127, 127), np.nan)
    elif not dtype.is_float:
        result = np.clip(values if is_exact(values) else _nearest_integer(values), *dtype.limits)
    return np.asarray(result).astype(dtype.numpy)


def cast(values: Array, dtype: DType) -> Array:
    """NumPy's own conversion. It leaves floats that do not fit to the processor, so those are settled first."""
    if not is_exact(values) and not dtype.is_float and dtype.bits > 4:
        bound = 2.0 ** (max(dtype.bits, 32) - 1)
        values = np.where(abs(values) < bound, values, -bound).astype(np.int64)
    return np.asarray(values).astype(dtype.numpy)


def _nearest_integer(values: Array) -> Array:
    whole = np.rint(np.where(np.isnan(values), 0, values))
    above = whole >= 2.0**63  # float64 cannot hold the greatest int64, so clipping to it would overflow
    return np.where(above, np.iinfo(np.int64).max, np.where(above, 0, whole).clip(-(2.0**63)).astype(np.int64))


def matmul(a: Array, b: Array) -> Array:
    """NumPy's integer product is slow, so integers go through float64 wherever no sum can leave its exact range."""
    if is_exact(a) and is_exact(b):
        x, y = a.astype(np.float64), b.astype(np.float64)
        if abs(x).max(initial=0) * abs(y).max(initial=0) * a.shape[-1] < 2.0**53:
            return np.asarray(x @ y).astype(np.int64)
    return np.asarray(a @ b)
