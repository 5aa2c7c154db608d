"""A GPU: compiling for it, launching on it and timing it. All that calls Triton is here."""

import contextlib
import functools
import hashlib
import importlib.util
import linecache
import subprocess
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from tilewright.core import devices
from tilewright.core.dtypes import DType
from tilewright.core.lifetimes import immortal
from tilewright.engine import dumps
from tilewright.gpu import nvidia
from tilewright.gpu.code import Source
from tilewright.gpu.target import Target

_LAUNCH_ITERATIONS = 25_000  # of the delay's loop, which last as long as Python may take for one launch
_DELAY = """
def delay(never, turns):
    x = tl.cast(turns, tl.float32)
    for _ in range(turns):
        x = x * 0.5 + 1
    tl.store(never, x, x < 0)
"""
_PRELUDE = "def multiply(a, b):\n    return a * b\n"
_LIST = """
import torch
for kind in ("cuda", "xpu"):
    for number in range(getattr(torch, kind).device_count()):
        card = getattr(torch, kind).get_device_properties(number)
        print(f"{kind}:{number} {card.name}, {card.total_memory >> 30} GiB")
"""


class _Pointer(NamedTuple):
    """What Triton takes for a tensor."""

    address: int
    dtype: Any

    def data_ptr(self) -> int:
        return self.address


def descriptor_maker(
    dtype: DType, shape: list[int], strides: list[int], block_shape: list[int]
) -> Callable[[int], Any]:
    """Takes an address to the tensor descriptor that a launch passes."""
    descriptor = devices.needed("triton.tools.tensor_descriptor", "compile").TensorDescriptor
    return lambda address: descriptor(_Pointer(address, dtype.numpy), shape, strides, block_shape)


class Device:
    def __init__(self, name: str) -> None:
        self.name, (kind, _, number) = name, name.partition(":")
        self.number, self._runtime = int(number), getattr(devices.needed("torch", name), kind)
        self._driver = devices.needed("triton", name).runtime.driver.active
        with self.current():
            gpu, found = self._driver.get_current_target(), self._driver.utils.get_device_properties(self.number)
        self.target = Target(
            gpu.backend, gpu.arch, gpu.warp_size, found["multiprocessor_count"], found["max_shared_mem"]
        )
        self.model: str = self._runtime.get_device_name(self.number)

    def current(self) -> contextlib.AbstractContextManager[Any]:
        is_current = self._runtime.current_device() == self.number
        return contextlib.nullcontext() if is_current else self._runtime.device(self.number)

    def stream(self) -> int:
        return int(self._driver.get_current_stream(self.number))

    def is_capturing(self) -> bool:
        return bool(getattr(self._runtime, "is_current_stream_capturing", bool)())

    def wait(self) -> None:
        if not self.is_capturing():
            self._runtime.current_stream().synchronize()

    def fits(self, source: Source) -> bool:
        """Compiles it, and says whether a program has enough shared memory for it."""
        return bool(compiled(source, self.target).metadata.shared <= self.target.shared_bytes)

    def launcher(self, source: Source, programs: int) -> Callable[..., None]:
        """Takes the arguments, and `stream=`."""
        launch: Callable[..., None] = compiled(source, self.target)[programs, 1, 1]
        return launch

    def assert_zero(self, address: int, message: str) -> None:
        """Stops the device when it comes to this in the stream, unless the integer there is 0."""
        self.launcher(assertion(message), 1)(address, stream=self.stream())

    def seconds(self, work: Callable[[], object], repeats: int = 1) -> float:
        """Waits for the work, and returns how long the device took over each repeat."""
        start, stop = (self._runtime.Event(enable_timing=True) for _ in range(2))
        # It is kept busy while Python launches, so that the launches do not count.
        delay = self.launcher(Source(_DELAY, ("*fp32", "i32"), (1, 1)), 1)
        delay(0, _LAUNCH_ITERATIONS * repeats, stream=self.stream())
        start.record()
        for _ in range(repeats):
            work()
        stop.record()
        stop.synchronize()
        return float(start.elapsed_time(stop) / 1e3 / repeats)


def assertion(message: str) -> Source:
    text = f"def check(flag):\n    tl.device_assert(tl.load(flag) == 0, {f'tilewright: {message}'!r})\n"
    return Source(text, ("*i32",), (1,), asserts=True)


@functools.cache
def compiled(source: Source, target: Target) -> Any:
    """Needs no GPU. Triton keeps the result on disk."""
    triton = devices.needed("triton", "compile")
    function = defined(source.text, triton.JITFunction)
    hints = {(number,): [["tt.divisibility", n]] for number, n in enumerate(source.divisors) if n > 1}
    tree = triton.compiler.ASTSource(function, dict(zip(function.arg_names, source.types)), attrs=hints)
    options = {"num_warps": source.warps, "num_stages": source.stages, "enable_fp_fusion": False}
    options["debug"] = source.asserts
    gpu = triton.backends.compiler.GPUTarget(target.backend, target.arch, target.warp_size)
    kernel = triton.compile(tree, gpu, options)
    if "ptx" in kernel.asm and (ptx := nvidia.patched(kernel.asm["ptx"])) != kernel.asm["ptx"]:
        folder = triton.runtime.cache.get_cache_manager(hashlib.sha256(ptx.encode()).hexdigest())
        kernel = triton.compile(tree, gpu, options | {"ir_override": folder.put(ptx, "patched.ptx")})
    dumps.dump("gpu", f"tilewright_{kernel.name}", kernel.kernel)
    return immortal(kernel)  # Triton unloads one that is dropped, though a graph may replay it, and fails to at exit


def assembly(source: Source, target: Target) -> str:
    """The last form that is text: PTX, on NVIDIA's."""
    return [form for form in compiled(source, target).asm.values() if isinstance(form, str)][-1]


def defined(text: str, decorate: Callable[[Any], Any]) -> Any:
    """Triton reads a function's source back through `inspect`, so the text needs a file name."""
    name, text = f"<tilewright {hashlib.sha1(text.encode()).hexdigest()}>", _PRELUDE + text
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    scope: dict[str, Any] = {"__name__": "tilewright_kernel", "tl": devices.needed("triton.language", "compile")}
    exec(compile(text, name, "exec"), scope)
    kernel = scope[next(reversed(scope))]
    scope["multiply"] = decorate(scope["multiply"])
    return decorate(kernel)


def listed() -> list[str]:
    """The GPUs. Another process asks, since one that has started CUDA cannot fork."""
    if not importlib.util.find_spec("torch"):
        return []
    return subprocess.run([sys.executable, "-P", "-c", _LIST], capture_output=True, text=True).stdout.splitlines()
