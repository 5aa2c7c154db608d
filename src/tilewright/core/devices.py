"""Bytes on a GPU, which torch holds. A device is named as torch names it, with its number: "cuda:0"."""

import importlib
import re
import sys
from typing import Any

import numpy as np

from tilewright.core.arrays import Array, check_rank, element_type, is_on_host
from tilewright.core.desc import Desc
from tilewright.core.dims import evaluate
from tilewright.core.errors import InvalidArgument, OutOfMemory, Unsupported, invalid
from tilewright.core.tensors import checked_address, is_lazy, is_torch, tensor_type

HOST = "cpu"
NAME = re.compile(r"(cuda|xpu)(:\d{1,3})?")


def needed(package: str, where: str) -> Any:
    try:
        return sys.modules.get(package) or importlib.import_module(package)
    except ImportError as error:
        raise Unsupported(
            f'{where}: the GPU engine needs {package}: install tilewright with its extra "gpu"'
        ) from error


def resolved(name: str, where: str) -> str:
    """The full name of a device that exists."""
    torch, (kind, _, number) = needed("torch", where), name.partition(":")
    if not (count := getattr(torch, kind).device_count()):
        raise Unsupported(f"{where}: expected a GPU for {name!r}, and torch {torch.__version__} finds none")
    if number and int(number) >= count:
        raise invalid(where, f"one of the {count} GPUs, {kind}:0 to {kind}:{count - 1}", name)
    return f"{kind}:{int(number) if number else getattr(torch, kind).current_device()}"


def tensor_of(value: Any, where: str) -> Any:
    """A torch tensor on the same bytes, if they lie on a GPU. Otherwise None."""
    if not hasattr(value, "__dlpack__") or isinstance(value, np.ndarray) or is_on_host(value):
        return None
    if not is_torch(value):
        if min(getattr(value, "strides", None) or [0]) < 0:
            raise invalid(where, "no negative stride, on a GPU", value.strides)
        value = needed("torch", where).from_dlpack(value)
    if not NAME.fullmatch(str(value.device)):
        raise Unsupported(f"{where}: expected data on the CPU or on a GPU that Triton serves, got it on {value.device}")
    if is_lazy(value):
        raise InvalidArgument(f"{where}: cannot read this Tensor: it is lazily negated or zero")
    checked_address(value, where)
    return value


def describe(tensor: Any, where: str) -> Desc:
    check_rank(tensor.ndim, where)
    shape, dtype = tuple(tensor.shape), element_type(tensor.dtype, where)
    return Desc.dense(shape, dtype) if 0 in shape else Desc.of(shape, dtype, tensor.stride())


def flat_bytes(tensor: Any, count: int) -> Any:
    """`count` bytes of a tensor's storage, from its first element on."""
    torch = needed("torch", "GPU")
    flat = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return flat.set_(tensor.untyped_storage(), tensor.storage_offset() * tensor.itemsize, (count,), (1,))


def strided(flat: Any, desc: Desc) -> Any:
    """The tensor that `desc` sees in flat bytes, or None if no tensor can hold it."""
    dtype = tensor_type(desc)
    if dtype is None or flat.storage_offset() % dtype.itemsize:
        return None
    shape, strides = ([*map(evaluate, dims)] for dims in (desc.shape, desc.strides))
    return flat.view(dtype).as_strided(shape, strides) if desc.nbytes else flat.new_empty(shape, dtype=dtype)


def too_little_memory(nbytes: int, device: str) -> OutOfMemory:
    return OutOfMemory(f"{device}: too little device memory for {nbytes:,} more bytes")


def empty(nbytes: int, device: str) -> Any:
    torch = needed("torch", device)
    try:
        return torch.empty(nbytes, dtype=torch.uint8, device=device)
    except torch.OutOfMemoryError as error:
        raise too_little_memory(nbytes, device) from error


def filled(scalar: Array, device: str) -> Any:
    """A copy of one number. Its bits travel as a kernel's argument, which waits for nothing."""
    torch, bits = needed("torch", device), scalar.view(f"i{scalar.itemsize}")
    return torch.full((), bits.item(), dtype=getattr(torch, bits.dtype.name), device=device)


def moved(flat: Any, device: str) -> Array | Any:
    """A copy of flat bytes, on the host or a GPU."""
    if device == HOST:
        return flat.cpu().numpy()
    if isinstance(flat, np.ndarray):
        flat = needed("torch", device).from_numpy(flat if flat.flags.writeable else flat.copy())
    return empty(len(flat), device).copy_(flat)
