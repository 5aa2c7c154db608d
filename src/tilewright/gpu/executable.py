"""Kernels compiled for a GPU. A call puts them on the current stream, and waits only for a check or a marker's word."""

import contextlib
import functools
import itertools
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from tilewright.core import devices, tensors
from tilewright.core.dims import Sizes, Symbol, Symbolic, evaluate, symbols
from tilewright.core.errors import InvalidArgument, OverCapacity, Unsupported
from tilewright.core.locks import cached_property
from tilewright.core.memory import Data, Memory
from tilewright.engine.machine import DONE, MISMATCH, OVERLAP, KernelInfo, Runs, Tuning
from tilewright.engine.memory_plan import RUN_AT, MemoryPlan
from tilewright.gpu import rewrites, tuning
from tilewright.gpu.code import ALIGNMENT, Facts
from tilewright.gpu.device import Device, assembly
from tilewright.gpu.launch import Launch, Step, Stretch, stretches
from tilewright.kernels.control import If, Marker, Measure, Require, While, jumps
from tilewright.kernels.formula import Buffer
from tilewright.kernels.plan import Kernel
from tilewright.kernels.repeat import gathered
from tilewright.kernels.view import View

_UNCOUNTED = contextlib.nullcontext()


class GpuExecutable:
    image, symbols = None, ()

    def __init__(
        self,
        kernels: Sequence[Kernel],
        arguments: Sequence[View],
        resident: Mapping[Buffer, Any],
        gpu: Device,
        scalars: frozenset[Buffer],
        tune: Tuning,
    ) -> None:
        self.kernels = kernels = [part for kernel in gathered(kernels) for part in rewrites.fitted(kernel, gpu.target)]
        self.arguments, self.resident, self.gpu, self.scalars = arguments, resident, gpu, scalars
        self.memory, self.runs = MemoryPlan(kernels, arguments, resident), Runs()
        self.addresses = {buffer: self.address_of(data) for buffer, data in resident.items()}
        launches = {n: Launch(kernel, gpu) for n, kernel in enumerate(kernels) if not isinstance(kernel, Marker)}
        self.stretches, self.jumps = stretches(launches, self.memory.measured), jumps(kernels)
        self.follows_data = any(isinstance(kernel, Marker) and kernel.source is not None for kernel in kernels)

        expected = self.facts(None, [False] * len(arguments))
        facts = [launch.facts(expected, None) for launch in launches.values()]
        with gpu.current():
            for launch, own in zip(launches.values(), facts):
                if tune != "none":
                    tuning.tune(launch, own, tune == "all")
                launch.code(launch.schedules[0], own)
            if resident:  # calls may come on other streams than the one that packs the constants
                gpu.wait()
        with ThreadPoolExecutor() as pool:  # Triton's compiler leaves the GIL
            codes = pool.map(Launch.compiled, launches.values(), facts)
            self._sources = {number: [code.source] for number, code in zip(launches, codes)}

    @staticmethod
    def address_of(flat: Any) -> int:
        return int(flat.data_ptr())

    def facts(self, sizes: Sizes | None, unaligned: Sequence[bool]) -> Facts:
        strides = (stride for view in self.arguments for stride in view.desc.strides if isinstance(stride, Symbolic))
        open_strides = {stride.symbol: evaluate(stride, sizes) for stride in strides if stride.symbol}
        aligned = frozenset(symbol for symbol, step in open_strides.items() if step > 0 and step % ALIGNMENT == 0)
        return Facts(self.scalars, frozenset(v.buffer for v, flag in zip(self.arguments, unaligned) if flag), aligned)

    def kernel_infos(self) -> tuple[KernelInfo, ...]:
        isa, text = self.gpu.target.name, functools.partial(assembly, target=self.gpu.target)
        return tuple(
            KernelInfo(kernel.name, kernel.ops, isa, self._sources.get(number, []), text)
            for number, kernel in enumerate(self.kernels)
        )

    def bind(self, sizes: Sizes, threads: int) -> "GpuBound":
        return GpuBound(self, sizes)

    def solve(self, inputs: Sequence[Any]) -> None:
        """New sizes take the long way."""


class GpuBound:
    nbytes = 0

    def __init__(self, executable: GpuExecutable, sizes: Sizes) -> None:
        self._executable, self._sizes, self._gpu = executable, sizes, executable.gpu
        memory = executable.memory
        self._places, end = memory.places(functools.partial(evaluate, sizes=sizes), executable.addresses)
        has_scratch = memory.live_ranges or memory.counts_runs or any(kernel.fault for kernel in executable.kernels)
        self._scratch_bytes = end if has_scratch else 0
        self._descs = [view.desc.at(sizes) for view in executable.arguments]
        self._is_scalar = [view.buffer in executable.scalars for view in executable.arguments]
        self._spans = [0 if is_scalar else desc.nbytes for desc, is_scalar in zip(self._descs, self._is_scalar)]
        self._pairs = [
            (a, b)
            for a, b in itertools.permutations(range(len(self._descs)), 2)
            if memory.is_written[a] and self._spans[a] and self._spans[b]
        ]
        # By stretch and by which arguments are unaligned: the measured sizes that it last had, and its steps for those.
        self._bound: dict[tuple[Stretch, tuple[bool, ...]], tuple[list[int], list[tuple[int, Step]]]] = {}

    @cached_property
    def _expected(self) -> list[Any]:
        device = devices.needed("torch", self._gpu.name).device(self._gpu.name)
        return [(desc.shape, desc.strides, tensors.tensor_type(desc), device) for desc in self._descs]

    def fits(self, inputs: Sequence[Any]) -> bool:
        return True

    def run(self, arrays: Sequence[Any]) -> int:
        try:
            found = [(tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for tensor in arrays]
        except (AttributeError, RuntimeError):
            return MISMATCH
        if found != self._expected or any(self._is_scalar) or any(tensor.is_neg() for tensor in arrays):
            return MISMATCH
        return self.launch([tensor.data_ptr() for tensor in arrays])

    def run_checked(self, arrays: Sequence[Data], may_overlap: bool = False) -> int:
        bases, _held = self._bases(arrays)
        return self.launch(bases, may_overlap)

    def time_steps(self, arrays: Sequence[Data]) -> list[float]:
        seconds, (bases, _held) = [0.0] * len(self._executable.kernels), self._bases(arrays)
        self.launch(bases, True, seconds)
        return seconds

    def launch(self, given: Sequence[Any], may_overlap: bool = False, seconds: list[float] | None = None) -> int:
        """`given` has each argument's address, or the number itself."""
        executable, gpu, spans = self._executable, self._gpu, self._spans
        if not may_overlap and any(
            0 <= given[a] - given[b] < spans[b] or 0 < given[b] - given[a] < spans[a] for a, b in self._pairs
        ):
            return OVERLAP
        unaligned = tuple([bool(span and base % ALIGNMENT) for base, span in zip(given, spans)])
        with gpu.current(), executable.runs.one() if executable.memory.counts_runs else _UNCOUNTED as run:
            if executable.follows_data and gpu.is_capturing():
                raise Unsupported(
                    "program: a CUDA graph cannot capture a branch, a loop or a size that depends on the data, "
                    "since the host must read it from the GPU"
                )
            room: Any = devices.empty(self._scratch_bytes, gpu.name) if self._scratch_bytes else None
            if run:
                if gpu.is_capturing():
                    raise Unsupported("program: a CUDA graph would draw the same random numbers at every replay")
                words = np.array(run, np.int64).view(np.uint8)
                room[RUN_AT : RUN_AT + len(words)] = room.new_tensor(words)
            bases, sizes, number = [0, 0 if room is None else room.data_ptr(), *given], dict(self._sizes), 0
            while number < len(executable.kernels):
                if stretch := executable.stretches.get(number):
                    self._run(self._steps(stretch, unaligned, sizes), bases, room, seconds)
                    number = stretch.stop
                else:
                    number = self._follow(number, sizes, room) + 1
        return DONE

    def _steps(self, stretch: Stretch, unaligned: tuple[bool, ...], sizes: Sizes) -> list[tuple[int, Step]]:
        """Bound only once it is reached, since the sizes in a branch that is not taken may be nonsense."""
        counts, known = [sizes[symbol] for symbol in stretch.measured], self._bound.get((stretch, unaligned))
        if known is None or known[0] != counts:
            steps = stretch.steps(self._executable.facts(sizes, unaligned), sizes, self._places)
            known = self._bound[stretch, unaligned] = counts, steps
        return known[1]

    def _run(self, steps: list[tuple[int, Step]], bases: list[Any], room: Any, seconds: list[float] | None) -> None:
        gpu, stream = self._gpu, self._gpu.stream()
        for number, step in steps:
            if seconds is None or gpu.is_capturing():
                step.run(bases, stream)
            else:
                seconds[number] += gpu.seconds(functools.partial(step.run, bases, stream))
            if fault := self._executable.kernels[number].fault:
                if gpu.is_capturing():  # only the host can raise an error, and a replay has none
                    gpu.assert_zero(room.data_ptr(), fault)
                elif room[0].item():
                    raise InvalidArgument(fault)

    def _follow(self, number: int, sizes: dict[Symbol, int], room: Any) -> int:
        """Does what that marker says, and returns the number of the kernel that the plan goes on after."""
        match marker := self._executable.kernels[number]:
            case Require() if evaluate(marker.gap, sizes) < 0:
                raise InvalidArgument(marker.fault)
            case Measure():
                sizes[marker.symbol] = size = self._word(marker, room)
                if size > evaluate(marker.most, sizes):
                    raise OverCapacity(*symbols([marker.most]), size)
            case If() | While() if self._word(marker, room):
                return number
        return self._executable.jumps.get(number, number)

    def _word(self, marker: Marker, room: Any) -> int:
        """Waits for the kernels before it."""
        _, start = self._places[marker.word]
        return int.from_bytes(room[start : start + 8].tolist(), "little", signed=True)

    def _bases(self, arrays: Sequence[Data]) -> tuple[list[Any], list[Any]]:
        """Also gives the memory that was made for single numbers from the host."""
        bases, held = [], []
        for data, is_scalar in zip(arrays, self._is_scalar):
            if isinstance(data, Memory):
                bases.append(data.address)
            elif is_scalar:
                bases.append(data.item())
            else:
                held.append(devices.filled(np.asarray(data), self._gpu.name))
                bases.append(held[-1].data_ptr())
        return bases, held
