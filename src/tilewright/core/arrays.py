"""Taking other libraries' arrays in, and handing results back, without copies."""

import functools
import sys
from typing import Any, TypeAlias

import numpy as np

from tilewright.core.desc import MAX_RANK, Desc
from tilewright.core.dtypes import UNPACKED, DType, as_dtype
from tilewright.core.errors import InvalidArgument, Unsupported, invalid_kind

Array: TypeAlias = np.ndarray[Any, Any]
CACHE_LINE = 64


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def as_numpy(value: Any, where: str) -> Array:
    """A NumPy view of the same bytes."""
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    if not hasattr(value, "__dlpack__"):
        raise invalid_kind(where, "an array", value)
    try:
        if value.__dlpack_device__()[0] not in (1, 3):  # DLPack's codes for ordinary and pinned host memory
            raise Unsupported(f"{where}: expected data on the CPU, got it on {getattr(value, 'device', 'a device')}")
        return _from_torch(value.detach(), where) if is_torch(value) else np.from_dlpack(value)
    except (Unsupported, InvalidArgument):
        raise
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidArgument(f"{where}: cannot read this {type(value).__name__}: {error}") from error


def _from_torch(tensor: Any, where: str) -> Array:
    dtype = as_dtype(tensor.dtype, where)
    # torch cannot hand over the types that NumPy lacks, so they travel as integers of the same width.
    same_width = getattr(sys.modules["torch"], f"int{dtype.numpy.itemsize * 8}")
    array: Array = tensor.resolve_neg().view(same_width).numpy().view(dtype.numpy)
    return array


def to_torch(array: Array) -> Any:
    torch = sys.modules["torch"]
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))


def is_addressable(array: Array) -> bool:
    """False for byte-swapped data and for strides that cut an element, as a field of a packed record has."""
    size = array.itemsize
    return array.dtype.isnative and all(stride % size == 0 or n < 2 for n, stride in zip(array.shape, array.strides))


def addressable(array: Array) -> Array:
    return array if is_addressable(array) else array.astype(array.dtype.newbyteorder("="))


@functools.cache
def _element_type(dtype: np.dtype[Any], where: str) -> DType:
    logical = as_dtype(dtype, where)
    return UNPACKED.get(logical, logical)


def describe(array: Array, where: str) -> Desc:
    """The layout of `addressable(array)`."""
    if array.ndim > MAX_RANK:
        raise InvalidArgument(f"{where}: expected at most {MAX_RANK} axes, got {array.ndim}")
    dtype = _element_type(array.dtype, where)
    if array.size == 0:
        return Desc.dense(array.shape, dtype)
    return Desc.of(array.shape, dtype, tuple(stride // array.itemsize for stride in addressable(array).strides))


def aligned_bytes(count: int, alignment: int = CACHE_LINE, *, zeroed: bool = False) -> Array:
    raw = (np.zeros if zeroed else np.empty)(count + alignment, np.uint8)
    start = -address_of(raw) % alignment
    return raw[start : start + count]


def address_of(array: Array) -> int:
    return array.ctypes.data


def strided(buffer: Array, desc: Desc) -> Array:
    """The array that a plain `desc` sees in flat bytes."""
    dtype = desc.dtype.numpy
    shape: Any = desc.shape
    strides: Any = [stride * dtype.itemsize for stride in desc.strides]
    return np.ndarray(shape, dtype, buffer, 0, strides)
