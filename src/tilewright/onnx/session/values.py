"""ONNX Runtime's wrappers of arrays, for the CPU."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.core.arrays import Array, address_of
from tilewright.core.errors import Unsupported, invalid, invalid_kind


class OrtValue:
    """A NumPy array, under ONNX Runtime's names."""

    def __init__(self, _array: Array) -> None:
        self._array = _array

    @staticmethod
    def ortvalue_from_numpy(numpy_obj: Array, device_type: str = "cpu", device_id: int = 0) -> "OrtValue":
        """Returns one that shares the memory of `numpy_obj`. `device_type` must be "cpu", whatever `device_id` is."""
        _require_cpu(device_type)
        if not isinstance(numpy_obj, np.ndarray):
            raise invalid_kind("OrtValue: numpy_obj", "a NumPy array", numpy_obj)
        return OrtValue(numpy_obj)

    @staticmethod
    def ortvalue_from_shape_and_type(
        shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> "OrtValue":
        """Returns zeros of `shape` and NumPy's `element_type`. `device_type` must be "cpu", whatever `device_id` is."""
        return OrtValue.ortvalue_from_numpy(np.zeros(shape, _dtype(element_type)), device_type)

    def numpy(self) -> Array:
        """Returns the array itself."""
        return self._array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._array, dtype, copy=copy)

    def shape(self) -> list[int]:
        """Returns its sizes."""
        return [*self._array.shape]

    def data_type(self) -> str:
        """Returns text such as "tensor(float)"."""
        name = self._array.dtype.name
        return f"tensor({ {'float32': 'float', 'float64': 'double'}.get(name, name) })"

    def data_ptr(self) -> int:
        """Returns the address of its first element."""
        return address_of(self._array)

    def device_name(self) -> str:
        """Returns "cpu"."""
        return "cpu"

    def is_tensor(self) -> bool:
        """Returns True."""
        return True

    def update_inplace(self, data: Any) -> None:
        """Copies `data`, which has the same shape and type, into it."""
        data, own = np.asarray(data), self._array
        if (data.shape, data.dtype) != (own.shape, own.dtype):
            raise invalid("OrtValue: data", f"{own.dtype} of shape {own.shape}", (data.dtype.name, data.shape))
        own[...] = data


class IOBinding:
    """The inputs and outputs of `run_with_iobinding`. Any `session` can run it.

    `device_type` must be "cpu", and `element_type` is NumPy's. Results are copied into the outputs that have memory.
    """

    def __init__(self, session: object) -> None:
        self._inputs, self._targets, self._results = dict[str, Any](), dict[str, OrtValue | None](), list[OrtValue]()

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        """Each run reads the input `name` from `arr_on_cpu`."""
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        """Each run reads the input `name` from `ortvalue`."""
        self._inputs[name] = ortvalue

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        _require_cpu(device_type)
        self._inputs[name] = _at(buffer_ptr, shape, element_type)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        _require_cpu(device_type)
        self._targets[name] = None if buffer_ptr is None else OrtValue(_at(buffer_ptr, shape, element_type))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        """Each run writes the output `name` to `ortvalue`."""
        self._targets[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        """Returns the last run's, in the order in which they were bound."""
        return [*self._results]

    def copy_outputs_to_cpu(self) -> list[Array]:
        """Returns copies of the last run's outputs."""
        return [result.numpy().copy() for result in self._results]

    def clear_binding_inputs(self) -> None:
        self._inputs = {}

    def clear_binding_outputs(self) -> None:
        self._targets, self._results = {}, []

    def synchronize_inputs(self) -> None:
        """The CPU has nothing to wait for."""

    synchronize_outputs = synchronize_inputs

    def _take(self, results: Sequence[Array]) -> None:
        pairs = [*zip(self._targets.values(), results)]
        for target, result in pairs:
            if target:
                target.update_inplace(result)
        self._results = [target or OrtValue(result) for target, result in pairs]


def _require_cpu(device_type: str) -> None:
    if device_type != "cpu":
        raise Unsupported(f"onnx: device_type: a session's data must be on the CPU, not on {device_type!r}")


def _dtype(element_type: Any) -> np.dtype[Any]:
    try:
        if element_type is not None and not (dtype := np.dtype(element_type)).hasobject:
            return dtype  # type: ignore[no-any-return]
    except TypeError:
        pass
    raise invalid("onnx: element_type", "one of NumPy's types of number", element_type)


def _at(address: int, shape: Sequence[int] | None, element_type: Any) -> Array:
    """The caller vouches for the memory, as with ONNX Runtime."""
    dtype = _dtype(element_type)
    if shape is None or min(shape, default=0) < 0 or (all(shape) and not address):
        raise invalid("IOBinding: buffer_ptr", "an address with a shape", (address, shape))
    memory: Any = (ctypes.c_char * int(math.prod(shape) * dtype.itemsize)).from_address(address)
    return np.ndarray(shape, dtype, memory)
