"""A `Desc` and its bytes."""

import types
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tilewright.core import devices, tensors
from tilewright.core.arrays import (
    Array,
    address_of,
    aligned_bytes,
    as_numpy,
    describe,
    read_only,
    refuse_masked,
    strided,
    to_torch,
)
from tilewright.core.desc import Desc, read_permutation
from tilewright.core.dims import Shape, evaluate
from tilewright.core.dtypes import U8
from tilewright.core.errors import InvalidArgument, invalid, invalid_kind
from tilewright.core.tensors import is_torch


class Memory:
    """A `Desc` and its bytes. It holds what an array cannot: blocked layouts, and two 4-bit values to a byte.

    Any operation takes one as an operand or as `out`, and `np.asarray` gives its logical values.

    Args:
        desc: a `tw.Desc` with known sizes, a layout other than "any", and no negative stride.
        buffer: at least `desc.nbytes` contiguous bytes, which are not copied. Without it, zeros are allocated.
    """

    _owner: Any = None  # the tensor that it was made over, which counts the writes

    def __init__(self, desc: Desc, buffer: Any = None) -> None:
        if not isinstance(desc, Desc):
            raise invalid_kind("Memory: desc", "a Desc", desc)
        if desc.is_any or not desc.is_static or desc.has_negative_stride:
            raise invalid("Memory: desc", 'known sizes, a layout other than "any" and no negative stride', desc)
        self._desc = desc
        nbytes = desc.nbytes
        self._buffer: Any = aligned_bytes(nbytes, zeroed=True) if buffer is None else _flat_bytes(buffer, nbytes)
        self._device = devices.HOST if isinstance(self._buffer, np.ndarray) else str(self._buffer.device)
        self._owner = buffer if is_torch(buffer) and is_torch(self._buffer) else None
        if self._device != devices.HOST and self.address % (size := max(desc.dtype.bits // 8, 1)):
            raise invalid("Memory: buffer", f"an address that is a multiple of {size}, on a GPU", self.address)

    @property
    def desc(self) -> Desc:
        return self._desc

    @property
    def buffer(self) -> Any:
        """The bytes, as a flat array: NumPy's, or on a GPU torch's."""
        return self._buffer.numpy() if self._follows_tensor else self._buffer  # a kept view must pin the storage

    @property
    def _follows_tensor(self) -> bool:
        """Whether its bytes are on the CPU and torch may move them, so that each use must find them anew."""
        return self._owner is not None and self._device == devices.HOST

    def _borrowed(self, where: str) -> "Memory":
        """A Memory over where its bytes lie now, which must not outlive the call."""
        if not self._follows_tensor:
            return self
        flat, view = self._buffer, object.__new__(Memory)
        if flat.untyped_storage().nbytes() < flat.storage_offset() + flat.numel():
            raise InvalidArgument(f"{where}: cannot read this Memory: its storage has been freed or shrunk")
        view._desc, view._device, view._buffer = self.desc, self.device, tensors.borrowed(flat, where)
        return view

    @property
    def _opaque(self) -> Array:
        """As the CPU's runner takes it: with the shape of its Desc if an array can have that, and else flat."""
        return strided(self._buffer, self.desc, self.desc.dtype.opaque) if self.desc.is_array else self._buffer

    @property
    def device(self) -> str:
        """Where the bytes lie: "cpu", or a GPU such as "cuda:0"."""
        return self._device

    @property
    def address(self) -> int:
        return address_of(self._buffer) if isinstance(self._buffer, np.ndarray) else int(self._buffer.data_ptr())

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(evaluate, self.desc.shape))

    def transpose(self, *axes: Any) -> "Memory":
        """Returns a view of the same bytes with its axes in the order `axes`, by default reversed."""
        view = Memory(self.desc.permuted(read_permutation(axes, self.desc.ndim)), self._buffer)
        view._owner = self._owner
        return view

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if self.device != devices.HOST and copy is not False:
            return np.asarray(moved(self, devices.HOST), dtype)
        if copy is False and not (self.desc.is_array and self.device == devices.HOST):
            raise invalid("Memory: copy", "None or True, since no array can view this layout", copy)
        if self._follows_tensor and (copy or not self.desc.is_array):
            return np.array(self._borrowed("Memory: buffer"), dtype)
        padded = self._digits(self._unpacked()).reshape(tuple(map(evaluate, self.desc.padded_shape)))
        return np.array(self._without_padding(padded), dtype, copy=copy)

    def assign(self, values: Array) -> None:
        """Stores logical values of its own shape and type, and zeros in the padding."""
        announce_writes([("Memory: buffer", self)])
        if self._follows_tensor:
            self._borrowed("Memory: buffer").assign(values)
            return
        if self.device != devices.HOST:
            (on_host := moved(self, devices.HOST)).assign(values)
            self.buffer.copy_(devices.moved(on_host.buffer, self.device))
            return
        if not self.buffer.flags.writeable:
            raise InvalidArgument("Memory: buffer: expected bytes that can be written, got read-only ones")
        values = as_numpy(values, "Memory: values")
        if (got := (values.shape, values.dtype)) != (wanted := (self.shape, self.desc.dtype.numpy)):
            raise invalid("Memory: values", f"the shape and type {wanted}", got)
        raw = np.zeros(tuple(map(evaluate, self.desc.padded_shape)), f"u{values.itemsize}")
        self._without_padding(raw)[...] = values.view(raw.dtype)
        data = self._unpacked()
        digits = self._digits(data)
        digits[...] = raw.view(digits.dtype).reshape(digits.shape)
        if self.desc.dtype.bits == 4:
            self.buffer[:] = data[::2] & 15 | data[1::2] << 4

    def _without_padding(self, padded: Array) -> Array:
        index: Any = (*map(slice, self.shape), ...)  # the ellipsis keeps one element a view
        view: Array = padded[index]
        return view

    def _unpacked(self) -> Array:
        data = self.buffer
        return np.stack([data & 15, data >> 4], axis=-1).ravel() if self.desc.dtype.bits == 4 else data

    def _digits(self, data: Array) -> Array:
        """`data` with each blocked axis split."""
        digits = sorted(self.desc.digits(), key=lambda digit: digit[0])
        return strided(data, Desc.of(tuple(d[2] for d in digits), self.desc.dtype, tuple(d[3] for d in digits)))

    def __repr__(self) -> str:
        return f"Memory({self.desc}{'' if self.device == devices.HOST else f', on {self.device}'})"


class DeviceArray(Memory):
    """A torch tensor on a GPU, while it is inside the library."""

    def __init__(self, tensor: Any, where: str) -> None:
        self.tensor, self._desc, self._device = tensor, devices.describe(tensor, where), str(tensor.device)

    @property
    def _buffer(self) -> Any:
        return devices.flat_bytes(self.tensor, self.desc.nbytes)

    @property
    def address(self) -> int:
        return int(self.tensor.data_ptr())


class Fetched(Memory):
    """A constant with no bytes of its own. `fetch` gives them for each use, and they may change once that is over."""

    def __init__(self, desc: Desc, fetch: Callable[[], Array]) -> None:
        self._desc, self._device, self._fetch = desc, devices.HOST, fetch

    @property
    def _buffer(self) -> Any:
        return self._fetch()


Data: TypeAlias = Array | Memory


def is_number(value: object) -> bool:
    return isinstance(value, int | float)


def as_float(number: Any, where: str) -> float:
    try:
        return float(number)
    except OverflowError:
        raise invalid(where, "a number that fits in f64", number) from None


def take_in(value: Any, where: str) -> Data:
    """An operand as a NumPy array, or a Memory if none can hold it. A Python number becomes f64, s64 or bool."""
    if is_torch(value) and value.is_cpu:
        return tensors.borrowed(value, where)
    if is_number(value):
        if isinstance(value, int) and not -(1 << 63) <= value < 1 << 63:
            raise invalid(where, "an integer that fits in 64 bits", value)
        return read_only(np.array(value))
    if isinstance(value, Memory):
        value = value._borrowed(where)
        return strided(value.buffer, value.desc) if value.desc.is_array and value.device == devices.HOST else value
    tensor = devices.tensor_of(value, where)
    return as_numpy(value, where) if tensor is None else DeviceArray(tensor, where)


def is_own_memory(value: Any) -> bool:
    """A Memory on the CPU whose bytes stay where they are, which a program takes without NumPy's type for them."""
    return type(value) is Memory and value._owner is None and value.device == devices.HOST


def tensor_behind(value: Any) -> Any:
    """The tensor that counts the writes to an operand, or None."""
    return value._owner if isinstance(value, Memory) else value if is_torch(value) else None


def announce_writes(targets: Iterable[tuple[str, Any]]) -> None:
    """Tells autograd that these (name, operand) pairs are about to be written, or refuses as torch would."""
    written = [(where, tensor) for where, target in targets if (tensor := tensor_behind(target)) is not None]
    for where, tensor in written:
        if refusal := tensors.write_refusal(tensor):
            raise InvalidArgument(f"{where}: expected a tensor that can be written, got {refusal}")
    tensors.count_writes([tensor for _, tensor in written])


def hand_back(data: Data, as_torch: bool) -> Any:
    if isinstance(data, DeviceArray):
        return data.tensor
    return to_torch(data) if as_torch and not isinstance(data, Memory) else data


def device_of(data: Data) -> str:
    return data.device if isinstance(data, Memory) else devices.HOST


def moved(data: Data, device: str) -> Memory:
    """A copy on another device, of data with no negative stride."""
    desc = desc_of(data, "reorder: src")
    flat = data.buffer if isinstance(data, Memory) else as_strided(data[..., None].view(np.uint8), (desc.nbytes,), (1,))
    return Memory(desc, devices.moved(flat, device))


def desc_of(data: Data, where: str) -> Desc:
    return data.desc if isinstance(data, Memory) else describe(data, where)


def shape_of(operand: Any, where: str) -> Shape:
    """The shape of anything that may stand for an array, traced or not."""
    return tuple((operand if hasattr(operand, "shape") else take_in(operand, where)).shape)


def layout_of(data: Data) -> Hashable:
    """A key that is equal only where the Descs are, and quicker to make than a Desc."""
    return (data.desc, data.device) if isinstance(data, Memory) else (data.shape, data.strides, data.dtype)


def bytes_of(data: Data) -> Any:
    """The bytes of dense data, in the order in which they lie."""
    return data.buffer if isinstance(data, Memory) else data.ravel("K").view(np.uint8)


def overlap(*pair: Data) -> bool:
    a, b = (_footprint(data) if isinstance(data, Memory) else data for data in pair)
    try:
        return bool(np.shares_memory(a, b, max_work=100_000))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _footprint(memory: Memory) -> Array:
    """An array at the same addresses, which is never read: they may be a GPU's."""
    desc = memory.desc
    size = desc.dtype.bits // 8 if desc.is_array else 1
    shape, strides = (desc.shape, desc.strides) if desc.is_array else ((desc.nbytes,), (1,))
    layout = {"shape": shape, "strides": tuple(stride * size for stride in strides), "typestr": f"|V{size}"}
    return np.asarray(
        types.SimpleNamespace(__array_interface__=layout | {"data": (memory.address or 1, True), "version": 3})
    )


def _flat_bytes(buffer: Any, needed: int) -> Any:
    if (tensor := devices.tensor_of(buffer, "Memory: buffer")) is not None:
        if not devices.describe(tensor, "Memory: buffer").is_dense or tensor.nbytes < needed:
            raise invalid("Memory: buffer", f"at least {needed} contiguous bytes", tensor.shape)
        return devices.flat_bytes(tensor, needed)
    refuse_masked(buffer, "Memory: buffer")
    try:
        array = np.asarray(memoryview(buffer))
    except (TypeError, ValueError):
        array = as_numpy(buffer, "Memory: buffer")
    array = array.transpose(Desc.of(array.shape, U8, array.strides).order)
    if not array.flags.c_contiguous or array.dtype.hasobject:
        raise InvalidArgument("Memory: buffer: expected contiguous bytes, got a view with gaps or of Python objects")
    if array.nbytes < needed:
        raise invalid("Memory: buffer", f"at least {needed} bytes", array.nbytes)
    if is_torch(buffer) and not tensors.is_lazy(buffer):
        return devices.flat_bytes(buffer, needed)
    return array.reshape(-1).view(np.uint8)[:needed]
