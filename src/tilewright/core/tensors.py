"""Working on torch's tensors by torch's own rules: their storage stays resizable, and autograd learns of each write.

`Tensor.numpy` and `torch.from_numpy` would both fix the size of a storage for good, so neither is used.
"""

import ctypes
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilewright.core.desc import Desc
from tilewright.core.dtypes import as_dtype
from tilewright.core.errors import InvalidArgument, OutOfMemory


class _Loan(ctypes.c_char * (sys.maxsize // 2)):  # type: ignore[misc]
    """The memory from a tensor's first element on, as the base of an array."""

    tensor: Any


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


@functools.cache
def plain_types() -> frozenset[type]:
    """The tensor classes that are known to mean what their bytes say."""
    torch = sys.modules["torch"]
    return frozenset({torch.Tensor, torch.nn.Parameter})


def is_lazy(tensor: Any) -> bool:
    """Whether it is negated, or all zeros, by a flag alone."""
    return bool(tensor.is_neg() or tensor._is_zerotensor())


def checked_address(tensor: Any, where: str) -> int:
    """The address of its first element. It refuses a tensor whose values do not lie there."""
    kind = type(tensor)
    try:
        if kind not in plain_types() and kind.__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__:
            reason = "its class gives it a meaning of its own, by __torch_dispatch__"
        elif tensor.is_nested:
            reason = "it is nested"
        elif (address := int(tensor.data_ptr())) != tensor.storage_offset() * tensor.itemsize or not tensor.numel():
            return address
        else:
            reason = "its storage has been freed, or holds no data"
    except (RuntimeError, ValueError) as error:  # sparse ones, and the wrappers of `torch.func`, have no storage
        reason = str(error)
    raise InvalidArgument(f"{where}: cannot read this {kind.__name__}: {reason}")


def borrowed(tensor: Any, where: str) -> np.ndarray[Any, Any]:
    """A view of a tensor on the CPU. It must not outlive the call: `resize_` would move the bytes from under it."""
    dtype = _numpy_type(tensor.dtype, where)
    if is_lazy(tensor):
        array = np.zeros(tensor.shape, dtype) if tensor._is_zerotensor() else borrowed(tensor.resolve_neg(), where)
        array.setflags(write=False)  # what is written to a copy would never reach the caller
        return array
    loan, size = _Loan.from_address(checked_address(tensor, where)), dtype.itemsize
    loan.tensor = tensor
    return np.ndarray(tensor.shape, dtype, loan, 0, [stride * size for stride in tensor.stride()])


@functools.lru_cache(1024)
def _numpy_type(dtype: Any, where: str) -> np.dtype[Any]:
    name = str(dtype).removeprefix("torch.")
    return np.dtype(name) if name in np.sctypeDict else as_dtype(dtype, where).numpy


def lender_of(array: np.ndarray[Any, Any]) -> Any:
    """The tensor that `borrowed` made this array of, or None."""
    return getattr(array.base, "tensor", None) if type(array.base) is _Loan else None


@functools.cache
def capsules() -> Callable[[Sequence[Any]], Sequence[Any]]:
    """The fast path on the CPU: a function that gives DLPack's capsule in place of each ordinary tensor."""
    torch, plain = sys.modules["torch"], plain_types()
    export = torch.utils.dlpack.to_dlpack

    def lend(items: Sequence[Any]) -> Sequence[Any]:
        try:  # `is_lazy` is spelled out, since a call would take longer than it does
            return [export(x) if type(x) in plain and not (x.is_neg() or x._is_zerotensor()) else x for x in items]
        except (BufferError, RuntimeError, ValueError):
            return ()

    return lend


def ordinary(items: Sequence[Any]) -> Sequence[Any]:
    """The fast path on a GPU: `items`, if all are ordinary tensors, and otherwise nothing."""
    is_plain = plain_types().issuperset(map(type, items))
    return items if is_plain and not any(map(is_lazy, items)) else ()


def tensor_type(desc: Desc) -> Any:
    """torch's type for `desc`, or None if no tensor can hold it."""
    is_plain = desc.is_array and desc.dtype is desc.dtype.logical
    return getattr(sys.modules["torch"], desc.dtype.long_name, None) if is_plain else None


def maker(desc: Desc) -> Callable[[], Any]:
    """Makes an empty tensor on the CPU. This is Inductor's way, which takes a third of `torch.empty_strided`'s time."""
    empty = sys.modules["torch"]._C._dynamo.guards._empty_strided_cpu
    shape, strides, dtype = desc.shape, desc.strides, tensor_type(desc)

    def make() -> Any:
        try:
            return empty(shape, strides, dtype)
        except RuntimeError:
            raise OutOfMemory(f"cpu: too little memory for {desc.nbytes:,} more bytes") from None

    return make


def write_refusal(tensor: Any) -> str | None:
    """Why torch would refuse to write to it now, or None."""
    torch = sys.modules["torch"]
    if tensor.requires_grad and torch.is_grad_enabled():
        return "one that requires grad, outside torch.no_grad()"
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        return "an inference tensor, outside torch.inference_mode()"
    return None


def count_writes(tensors: Sequence[Any]) -> None:
    if tensors:
        sys.modules["torch"].autograd.graph.increment_version(tensors)


def writes_to(value: Any) -> int | None:
    """A tensor's version counter, or None where torch keeps none."""
    return int(value._version) if is_torch(value) and not value.is_inference() else None
