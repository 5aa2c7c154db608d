"""Taking other libraries' arrays in, and handing results back, without copies."""

import ctypes
import functools
from typing import Any, TypeAlias

import numpy as np

from tilewright.core import tensors
from tilewright.core.desc import MAX_RANK, Desc
from tilewright.core.dtypes import U8, UNPACKED, DType, as_dtype
from tilewright.core.errors import InvalidArgument, OutOfMemory, Unsupported, invalid_kind
from tilewright.core.tensors import is_torch

Array: TypeAlias = np.ndarray[Any, Any]
CACHE_LINE = 64
SELDOM_REFUSED = 1 << 30  # bytes
_HOST_DEVICES = (1, 3)  # DLPack's codes for ordinary and pinned memory


def is_array_like(value: object) -> bool:
    """A DLPack producer need not have a shape."""
    return hasattr(value, "shape") or hasattr(value, "__dlpack__")


def is_on_host(value: Any) -> bool:
    """Whether a DLPack producer's data lies in the CPU's memory."""
    return bool(value.is_cpu if is_torch(value) else value.__dlpack_device__()[0] in _HOST_DEVICES)


def as_numpy(value: Any, where: str) -> Array:
    """A NumPy view of the same bytes. That of a tensor must not outlive the call."""
    if isinstance(value, np.ndarray):
        refuse_masked(value, where)
        return np.asarray(value)
    if isinstance(value, np.generic):
        return read_only(np.asarray(value))
    if not hasattr(value, "__dlpack__"):
        raise invalid_kind(where, "an array", value)
    try:
        if is_on_host(value):
            return tensors.borrowed(value, where) if is_torch(value) else np.from_dlpack(value)
    except InvalidArgument:
        raise
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidArgument(f"{where}: cannot read this {type(value).__name__}: {error}") from error
    raise Unsupported(f"{where}: expected data on the CPU, got it on {getattr(value, 'device', 'a device')}")


def refuse_masked(value: object, where: str) -> None:
    """The bytes under a mask are no values. An array that masks nothing is an ordinary one."""
    if not isinstance(value, np.ndarray) or type(value) is np.ndarray or value.dtype.names:
        return
    if np.ma.is_masked(value):
        raise InvalidArgument(f"{where}: expected a value for each element, got a masked array: use its filled(value)")


def read_only(copy: Array) -> Array:
    """What is written to a copy would never reach the caller."""
    copy.setflags(write=False)
    return copy


def to_torch(array: Array) -> Any:
    """The tensor that it was borrowed from, or else a copy. The array itself, if torch has no such type."""
    if (tensor := tensors.lender_of(array)) is not None:
        return tensor
    if tensors.tensor_type(desc := describe(array, "result")) is None:
        return array
    tensors.borrowed(tensor := tensors.maker(desc)(), "result")[...] = array
    return tensor


def is_addressable(array: Array) -> bool:
    """False for byte-swapped data and for strides that cut an element, as a field of a packed record has."""
    size = array.itemsize
    return array.dtype.isnative and all(stride % size == 0 or n < 2 for n, stride in zip(array.shape, array.strides))


def overlaps_itself(array: Array) -> bool:
    """Whether two elements may share a byte. It counts in bytes, so it serves any strides."""
    return Desc.of((*array.shape, array.itemsize), U8, (*array.strides, 1)).overlaps_itself


def addressable(array: Array) -> Array:
    return array if is_addressable(array) else array.astype(array.dtype.newbyteorder("="))


@functools.cache
def element_type(dtype: Any, where: str) -> DType:
    logical = as_dtype(dtype, where)
    return UNPACKED.get(logical, logical)


def check_rank(rank: int, where: str) -> None:
    if rank > MAX_RANK:
        raise InvalidArgument(f"{where}: expected at most {MAX_RANK} axes, got {rank}")


def describe(array: Array, where: str) -> Desc:
    """The layout of `addressable(array)`."""
    check_rank(array.ndim, where)
    dtype = element_type(array.dtype, where)
    if array.size == 0:
        return Desc.dense(array.shape, dtype)
    return Desc.of(array.shape, dtype, tuple(stride // array.itemsize for stride in addressable(array).strides))


def aligned_bytes(count: int, alignment: int = CACHE_LINE, *, zeroed: bool = False) -> Array:
    try:
        raw = (np.zeros if zeroed else np.empty)(count + alignment, np.uint8)
    except (MemoryError, ValueError):  # the second, for a count beyond 64 bits
        raise OutOfMemory(f"cpu: too little memory for {count:,} more bytes") from None
    start = -address_of(raw) % alignment
    return raw[start : start + count]


def require_room(count: int) -> None:
    """Fails now, ahead of work that grows with the size. The trial touches no page."""
    if count >= SELDOM_REFUSED:
        aligned_bytes(count)


def expect_to_free(count: int) -> None:
    """Keeps glibc from giving so many bytes back to the system between calls, and clearing them again in each.

    It holds on to twice the largest block that it has seen freed, up to 32 MB, and many small results teach it nothing.
    """
    np.empty(min(max(count, 0), 31 << 20), np.uint8)


def words_at(address: int, count: int) -> Array:
    """A view of 64-bit integers that native code has written."""
    return np.asarray((ctypes.c_int64 * int(count)).from_address(int(address)))


def address_of(array: Array) -> int:
    return array.ctypes.data


def strided(buffer: Array, desc: Desc, dtype: Any = None) -> Array:
    """The array that a plain `desc` sees in flat bytes, which start at its lowest address."""
    dtype = desc.dtype.numpy if dtype is None else dtype
    shape: Any = desc.shape
    strides: Any = [stride * dtype.itemsize for stride in desc.strides]
    first = sum((size - 1) * -stride for size, stride in zip(shape, strides) if stride < 0 and 0 not in shape)
    return np.ndarray(shape, dtype, buffer, first, strides)
