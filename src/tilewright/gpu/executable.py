"""Kernels compiled for a GPU. A call puts them on the current stream, and does not wait for them."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from tilewright.core import devices, tensors
from tilewright.core.dims import Sizes, Symbolic, evaluate
from tilewright.core.errors import InvalidArgument
from tilewright.core.locks import cached_property
from tilewright.core.memory import Data, Memory
from tilewright.engine.machine import DONE, MISMATCH, OVERLAP, KernelInfo, Tuning
from tilewright.engine.memory_plan import MemoryPlan
from tilewright.gpu import rewrites, tuning
from tilewright.gpu.code import ALIGNMENT, Facts
from tilewright.gpu.device import Device, assembly
from tilewright.gpu.launch import Launch, Step
from tilewright.kernels.formula import Buffer
from tilewright.kernels.plan import Kernel
from tilewright.kernels.repeat import STEP, gathered, groups
from tilewright.kernels.view import View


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
        self.memory = MemoryPlan(kernels, arguments, resident)
        self.addresses = {buffer: self.address_of(data) for buffer, data in resident.items()}
        self.launches = [Launch(kernel, gpu) for kernel in kernels]

        expected = self.facts(None, [False] * len(arguments))
        facts = [launch.facts(expected, None) for launch in self.launches]
        with gpu.current():
            for launch, own in zip(self.launches, facts):
                if tune != "none":
                    tuning.tune(launch, own, tune == "all")
                launch.code(launch.schedules[0], own)
            if resident:  # calls may come on other streams than the one that packs the constants
                gpu.wait()
        with ThreadPoolExecutor() as pool:  # Triton's compiler leaves the GIL
            self._sources = [code.source for code in pool.map(Launch.compiled, self.launches, facts)]

    @staticmethod
    def address_of(flat: Any) -> int:
        return int(flat.data_ptr())

    def facts(self, sizes: Sizes | None, unaligned: Sequence[bool]) -> Facts:
        strides = (stride for view in self.arguments for stride in view.desc.strides if isinstance(stride, Symbolic))
        open_strides = {stride.symbol: evaluate(stride, sizes) for stride in strides if stride.symbol}
        aligned = frozenset(symbol for symbol, step in open_strides.items() if step > 0 and step % ALIGNMENT == 0)
        return Facts(self.scalars, frozenset(v.buffer for v, flag in zip(self.arguments, unaligned) if flag), aligned)

    def kernel_infos(self) -> tuple[KernelInfo, ...]:
        target = self.gpu.target
        return tuple(
            KernelInfo(kernel.name, kernel.ops, target.name, [source], functools.partial(assembly, target=target))
            for kernel, source in zip(self.kernels, self._sources)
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
        self._scratch_bytes = end if memory.live_ranges or any(kernel.fault for kernel in executable.kernels) else 0
        self._descs = [view.desc.at(sizes) for view in executable.arguments]
        self._is_scalar = [view.buffer in executable.scalars for view in executable.arguments]
        self._spans = [0 if is_scalar else desc.nbytes for desc, is_scalar in zip(self._descs, self._is_scalar)]
        self._pairs = [
            (a, b)
            for a, b in itertools.permutations(range(len(self._descs)), 2)
            if memory.is_written[a] and self._spans[a] and self._spans[b]
        ]
        self._steps: dict[tuple[bool, ...], list[tuple[int, Step]]] = {}  # by which arguments are unaligned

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
        gpu, spans = self._gpu, self._spans
        if not may_overlap and any(
            0 <= given[a] - given[b] < spans[b] or 0 < given[b] - given[a] < spans[a] for a, b in self._pairs
        ):
            return OVERLAP
        unaligned = tuple([bool(span and base % ALIGNMENT) for base, span in zip(given, spans)])
        with gpu.current():
            steps = self._steps.get(unaligned) or self._steps.setdefault(unaligned, self._listed(unaligned))
            room = devices.empty(self._scratch_bytes, gpu.name) if self._scratch_bytes else None
            bases, stream = [0, 0 if room is None else room.data_ptr(), *given], gpu.stream()
            for number, step in steps:
                if seconds is None or gpu.is_capturing():
                    step.run(bases, stream)
                else:
                    seconds[number] += gpu.seconds(functools.partial(step.run, bases, stream))
                if (fault := self._executable.kernels[number].fault) and room is not None:
                    if gpu.is_capturing():  # only the host can raise an error, and a replay has none
                        gpu.assert_zero(room.data_ptr(), fault)
                    elif room[0].item():
                        raise InvalidArgument(fault)
        return DONE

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

    def _listed(self, unaligned: Sequence[bool]) -> list[tuple[int, Step]]:
        executable, sizes, steps = self._executable, self._sizes, []
        facts = executable.facts(sizes, unaligned)
        codes = [launch.compiled(launch.facts(facts, sizes)) for launch in executable.launches]
        for group in groups(executable.kernels):
            repeat = executable.kernels[group[0]].repeat
            for turn, number in itertools.product(range(evaluate(repeat.count, sizes) if repeat else 1), group):
                if step := executable.launches[number].step(codes[number], {**sizes, STEP: turn}, self._places):
                    steps.append((number, step))
        return steps
