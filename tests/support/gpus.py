"""Runs the kernel tests, which hold NumPy arrays, on the GPU engine: in Triton's interpreter, or on a real GPU."""

import contextlib
import functools
import itertools
import re
from unittest import mock

import ml_dtypes
import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.tools.tensor_descriptor import TensorDescriptor

from tests.support import unavailable
from tilewright.compiler import program
from tilewright.core.arrays import address_of
from tilewright.core.memory import Memory
from tilewright.cpu.machine import CpuMachine
from tilewright.cpu.target import isa
from tilewright.engine.machine import DONE, MISMATCH, NO_CONDITIONS, OVERLAP
from tilewright.gpu import device
from tilewright.gpu.executable import GpuBound, GpuExecutable
from tilewright.gpu.machine import GpuMachine
from tilewright.gpu.target import Target

H100 = Target("cuda", 90, warp_size=32, processors=132, shared_bytes=232448)


class Interpreter(device.Device):
    """Runs the source that an H100 would get, on the host's memory, where the tests' fences catch a bad access."""

    def __init__(self):
        self.name, self.model, self.target, self.sources = "cpu", "interpreter", H100, {}

    current, stream, wait = staticmethod(contextlib.nullcontext), staticmethod(int), staticmethod(int)

    def is_capturing(self):
        return False

    def fits(self, source):
        self.sources[source] = None
        return True

    def seconds(self, work, repeats=1):
        work()
        return 1.0

    def launcher(self, source, programs):
        function = device.defined(source.text, triton.JITFunction).fn
        function.__globals__["core"] = tl.core  # the interpreter stands in for the modules that it finds here

        def launch(*arguments, stream):
            for argument, divisor in zip(arguments, source.divisors):
                assert divisor == 1 or argument % divisor == 0, "the code was promised more alignment"
            with mended_interpreter(function), np.errstate(all="ignore"):
                values = [*map(interpreted, source.types, arguments)]
                interpreter.interpreter_builder.set_grid_dim(programs, 1, 1)
                for number in range(programs):
                    interpreter.interpreter_builder.set_grid_idx(number, 0, 0)
                    function(*values)

        return launch


def interpreted(kind, argument):
    if kind.startswith("tensordesc"):
        name, block = kind.removeprefix("tensordesc<").removesuffix(">").split("[")
        assert type(argument) is TensorDescriptor and f"[{block}" == str(argument.block_shape)
        shape, strides = (
            [interpreted("i32", n) for n in argument.shape],
            [interpreted("i64", n) for n in argument.strides],
        )
        base, block = interpreted(f"*{name}", argument.base.data_ptr()), [*map(tl.constexpr, argument.block_shape)]
        return interpreter.interpreter_semantic.make_tensor_descriptor(base, shape, strides, block)
    dtype = tl.str_to_ty(kind, None)
    data = np.array([argument], np.uint64 if kind.startswith("*") else interpreter._get_np_dtype(dtype))
    return tl.tensor(interpreter.TensorHandle(data, dtype), dtype)


@contextlib.contextmanager
def mended_interpreter(function):
    """Its bf16 is wrong, it rounds a fused multiply-add twice, a comparison has the type of its operands, and it leans
    on a conversion that NumPy has dropped."""
    builder, Handle = interpreter.InterpreterBuilder, interpreter.TensorHandle

    def numbers(handle):
        return handle.data.view(ml_dtypes.bfloat16).astype(np.float32) if handle.dtype == tl.bfloat16 else handle.data

    def cast(self, handle, dtype):
        if dtype.scalar == tl.bfloat16:
            return Handle(handle.data.astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)
        return Handle(numbers(handle).astype(interpreter._get_np_dtype(dtype)), dtype.scalar)

    def binary(self, a, b, op, usual=builder.binary_op):
        result = usual(self, a, b, op)
        return Handle(result.data, tl.int1) if result.data.dtype == bool else result

    def dot(self, a, b, total, *_):
        return Handle(np.matmul(numbers(a), numbers(b), dtype=total.data.dtype) + total.data, total.dtype.scalar)

    def fma(self, a, b, c):
        return Handle((a.data.astype(np.longdouble) * b.data + c.data).astype(c.data.dtype), c.dtype.scalar)

    def nibbles(self, text, constraints, operands, types, *_):
        """By what `dequantized_nibbles` promises, so its instructions are checked only on a GPU."""
        [words], unit, bits = operands, *map(int, re.search(r"unit, (\d+);.*?\$1, (\d+);", text).groups())
        values = (words.data >> bits & 15 ^ unit & 8).astype(np.float32) - (unit & 8)
        result = cast(self, Handle(values, tl.float32), types[0])
        return mock.Mock(get_result=lambda _: result)

    def call(self, *arguments, **keywords):
        return self.fn(*arguments, **keywords)

    with (
        mock.patch.multiple(builder, cast_impl=cast, create_dot=dot, create_fma=fma, create_inline_asm=nibbles),
        mock.patch.object(builder, "binary_op", binary),
        mock.patch.object(triton.JITFunction, "__call__", call),
    ):
        scope = interpreter._patch_lang(function)
        scope.set_attr(tl.tensor, "__index__", lambda self: int(self.handle.data.item()))
        scope.set_attr(tl, "range", lambda *bounds, **_: (tl.full((), n, bounds[0].dtype) for n in range(*bounds)))
        try:
            yield
        finally:
            scope.restore()


def extent(data):
    """All the bytes from an array's lowest address to its highest, and where its first element lies in them."""
    array = data.buffer if isinstance(data, Memory) else data
    low, high = np.lib.array_utils.byte_bounds(array) if array.size else (address_of(array),) * 2
    layout = {"shape": (high - low,), "typestr": "|u1", "data": (low, False), "version": 3}
    return np.asarray(mock.NonCallableMock(spec=[], __array_interface__=layout)), address_of(array) - low


def uploaded(flat):
    """As unaligned as a GPU allows."""
    gap = address_of(flat) % 256 // 8 * 8
    return torch.empty(gap + flat.size, dtype=torch.uint8, device="cuda")[gap:].copy_(torch.from_numpy(flat.copy()))


class HostedBound(GpuBound):
    def run(self, arrays):
        return MISMATCH

    def time_steps(self, arrays):
        self.run_checked(arrays, True, seconds := [0.0] * len(self._executable.kernels))
        return seconds

    def run_checked(self, arrays, may_overlap=False, seconds=None):
        if arrays and not may_overlap:
            return OVERLAP  # so that the caller looks
        extents, is_real = [*map(extent, arrays)], self._gpu.name != "cpu"
        copies = [uploaded(flat) if is_real else flat for flat, _ in extents]
        starts = [(copy.data_ptr() if is_real else address_of(copy)) + at for copy, (_, at) in zip(copies, extents)]
        given = [data.item() if flag else at for data, at, flag in zip(arrays, starts, self._is_scalar)]
        self.launch(given, True, seconds)
        for (flat, _), copy in itertools.compress(zip(extents, copies), self._executable.memory.is_written * is_real):
            flat[:] = copy.cpu().numpy()
        return DONE


class HostedExecutable(GpuExecutable):
    def __init__(self, kernels, arguments, resident, gpu, scalars, tune):
        self.hosted = resident
        on_gpu = {b: torch.from_numpy(flat) if gpu.name == "cpu" else uploaded(flat) for b, flat in resident.items()}
        super().__init__(kernels, arguments, on_gpu, gpu, frozenset(scalars), tune)

    def bind(self, sizes, threads):
        bound = HostedBound(self, sizes)
        if not self.arguments and self.gpu.name != "cpu":  # it folds constants
            bound.run_checked([], True)
            for buffer, flat in self.hosted.items():
                flat[:] = self.resident[buffer].cpu().numpy()
            return mock.Mock()
        return bound


class HostedMachine(GpuMachine):
    constants, allocator = staticmethod(CpuMachine.constants), staticmethod(CpuMachine.allocator)

    def __init__(self, gpu):
        super().__init__(gpu)
        self.device = "cpu"

    def executable(self, kernels, arguments, resident, conditions=NO_CONDITIONS, tune="none"):
        return HostedExecutable(kernels, arguments, resident, self.gpu, conditions.scalars, tune)


def require_cuda():
    if not torch.cuda.is_available():
        unavailable("there is no GPU")


@functools.cache
def machine(name):
    if name == "cuda":
        require_cuda()
    return HostedMachine(Interpreter() if name == "interpreter" else device.Device("cuda:0"))


@contextlib.contextmanager
def using_gpu(name):
    """What would be compiled for the CPU is compiled for it. An ISA of its own keeps direct calls apart."""
    with (
        isa.using(isa.current().extended(name)),
        mock.patch.object(program, "machine_for", return_value=machine(name)),
    ):
        yield
