"""Lays a problem's data out for the device that `--engine` names, and checks the bytes between the values."""

from collections.abc import Callable, Iterable
from math import prod
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.bench.data import Array, Tensor
from tilewright.bench.problem import Problem, SkipProblem
from tilewright.core import devices
from tilewright.core.memory import take_in
from tilewright.cpu.target import host

_JUNK = 0xFF  # NaN in every float type that has one
_USABLE = 0.75  # of the machine's memory, as in benchdnn
_BYTES_TO_FILL, _BYTES_TO_CHECK = 24, 48  # for an element, with NumPy's temporaries in f64


def engine_of(problem: Problem) -> str:
    kind, _, number = problem["engine"].partition(":")
    if kind == "CPU":
        return devices.HOST
    maker = "xpu" if devices.needed("torch", "--engine").xpu.device_count() else "cuda"
    return devices.resolved(f"{maker}:{number or 0}", "--engine")


def on_host(result: object) -> Array:
    return np.asarray(take_in(result, "result"))


def waiting(execute: Callable[[], object], engine: str) -> Callable[[], object]:
    """A call that returns once its work is done."""
    if engine == devices.HOST:
        return execute
    accelerator = devices.needed("torch", "--engine").accelerator
    return lambda: (execute(), accelerator.synchronize(engine))


def laid_out(values: Array, desc: tw.Desc) -> tw.Memory:
    """With zeros in a blocked layout's padding, and junk in the gaps that strides leave. No kernel takes part."""
    if desc.overlaps_itself:
        raise tw.InvalidArgument(f"strides: expected a place for each element of {desc.shape}, got {desc.strides}")
    memory = tw.Memory(desc) if desc.is_dense else junk(desc)
    memory.assign(values)
    return memory


def junk(desc: tw.Desc) -> tw.Memory:
    memory = tw.Memory(desc)
    memory.buffer[:] = _JUNK
    return memory


def argument(operand: Any) -> Any:
    """An array where one can hold it, which is how most callers pass it."""
    return take_in(operand, "operand") if isinstance(operand, tw.Memory) and operand.device == "cpu" else operand


def wrong_bytes(result: Any) -> int:
    """How many bytes of padding are not zero, and how many in the gaps have been written."""
    if not isinstance(result, tw.Memory) or result.device != "cpu":
        return 0
    if (desc := result.desc).is_dense and desc.padded_shape == desc.shape:
        return 0
    return int(np.count_nonzero(laid_out(np.asarray(result), desc).buffer != result.buffer))


def require_room(tensors: Iterable[Tensor], *, checked: bool) -> None:
    """Skips a problem that would have the process killed."""
    elements = sum(prod(tensor.shape) * (tensor.density if tensor.encoding else 1) for tensor in tensors)
    needed = elements * (_BYTES_TO_CHECK if checked else _BYTES_TO_FILL)
    if needed > (room := _USABLE * host.system.memory_bytes()):
        raise SkipProblem(f"not enough memory: it needs about {needed / 1e9:.0f} GB of {room / 1e9:.0f}")
