"""Running a plan on arrays that are known to fit it."""

import itertools
from collections.abc import Callable
from typing import Protocol

import numpy as np

from tilewright.compiler import constants
from tilewright.compiler.binding import Binding, allocator
from tilewright.compiler.copying import copy
from tilewright.compiler.executable import Executable
from tilewright.compiler.lower import Plan
from tilewright.compiler.signature import Signature
from tilewright.core.arrays import Array
from tilewright.core.desc import Desc
from tilewright.core.errors import InvalidArgument
from tilewright.core.memory import Data, Memory, desc_of
from tilewright.core.settings import note
from tilewright.cpu.isa import Isa
from tilewright.cpu.native import Bound
from tilewright.cpu.runner import OVERLAP

Arrays = list[Data]  # the inputs, then `out` if the caller gave one


class Engine(Protocol):
    def prepare(self, binding: Binding, threads: int) -> Callable[[Arrays], list[Data]]:
        """A function from the arrays of a call to its results."""


class ReferenceEngine:
    """Takes only the results' layouts from the plan."""

    def __init__(self, signature: Signature, plan: Plan) -> None:
        self.graph, self.plan = signature.graph, plan

    def prepare(self, binding: Binding, threads: int) -> Callable[[Arrays], list[Data]]:
        from tilewright import reference  # few programs need it, and importing it takes time

        count = len(self.plan.inputs)

        def run(arrays: Arrays) -> list[Data]:
            inputs = [np.array(data) for data in arrays[:count]]
            values = [np.array(result) for result in reference.run(self.graph, inputs, binding.sizes)]
            for view, data, logical in zip(self.plan.inputs, arrays, inputs):
                if view.buffer in self.plan.overwritten:
                    _assign(data, logical)
            results = arrays[count:] or [
                arrays[self.plan.inputs.index(view)] if view in self.plan.inputs else allocator(desc)()
                for view, desc in zip(self.plan.outputs, binding.descs[count:])
            ]
            return list(map(_assign, results, values))

        return run


def _assign(target: Data, values: Array) -> Data:
    if isinstance(target, Memory):
        target.assign(values)
    else:
        target[...] = values
    return target


class CpuEngine:
    def __init__(self, signature: Signature, plan: Plan, isa: Isa) -> None:
        self.isa, self.names, self.count = isa, signature.places, len(plan.inputs)
        kernels, resident = constants.fold(plan, signature.graph, isa)
        views = [*plan.inputs, *plan.outputs]
        self.numbers = sorted({views.index(view) for view in views})  # which of those the runner takes
        self.results = [self.numbers.index(views.index(view)) for view in plan.outputs]
        self.executable = Executable(kernels, [views[number] for number in self.numbers], resident, isa)

    def prepare(self, binding: Binding, threads: int) -> "CpuRun":
        return CpuRun(self, binding, self.executable.bind(binding.sizes, threads), threads)


class CpuRun:
    def __init__(self, engine: CpuEngine, binding: Binding, bound: Bound, threads: int) -> None:
        self.engine, self.binding, self.bound, self.threads = engine, binding, bound, threads
        self.allocators = {n: allocator(binding.descs[n]) for n in engine.numbers if not binding.fits[n]}
        self.shortcut: tuple[Bound, Callable[[], Data]] | None = None  # for a program of one result, a new array
        if engine.results == [engine.count] and all(desc.is_array for desc in binding.descs):
            self.shortcut = bound, allocator(binding.descs[-1])

    def __call__(self, arrays: Arrays) -> list[Data]:
        engine, taken = self.engine, self.take(arrays)
        if self.bound.run_checked(taken) == OVERLAP:
            self._separate(taken)
            self.bound.run_checked(taken, may_overlap=True)
        results = [taken[number] for number in engine.results]
        outs = zip(results, arrays[engine.count :])
        return [
            out if out is result else copy(result, out, engine.isa, self.threads) for result, out in outs
        ] or results

    def take(self, arrays: Arrays) -> Arrays:
        """What the runner takes, converted or newly made where the caller's own will not do."""
        taken = []
        for number in self.engine.numbers:
            if number not in self.allocators:
                taken.append(arrays[number])
            elif number >= self.engine.count:
                taken.append(self.allocators[number]())
            else:
                name = self.engine.names[number]
                note(f"{name}: converted from {desc_of(arrays[number], name)} to {self.binding.descs[number]}")
                taken.append(copy(arrays[number], self.allocators[number](), self.engine.isa, self.threads))
        return taken

    def _separate(self, taken: Arrays) -> None:
        """An input that is only read, and shares memory with something written, is read from a copy."""
        engine, is_written = self.engine, self.engine.executable.is_written
        pairs = [(a, b) for a, b in itertools.permutations(range(len(taken)), 2) if is_written[a]]
        for a, b in sorted(pairs, key=lambda pair: not is_written[pair[1]]):
            if _overlap(taken[a], taken[b]):
                if is_written[b]:
                    first, second = (engine.names[engine.numbers[n]] for n in (a, b))
                    other = first.partition(": ")[2]
                    raise InvalidArgument(
                        f"{second}: expected memory of its own, got some of {other}, which is written too"
                    )
                taken[b] = _duplicate(taken[b], self.binding.descs[engine.numbers[b]])


def _duplicate(data: Data, desc: Desc) -> Data:
    """With the same strides, whatever they are."""
    if isinstance(data, Memory):
        return Memory(desc, data.buffer.copy())
    before = sum((extent - 1) * -stride for extent, stride in zip(data.shape, data.strides) if stride < 0)
    twin = np.ndarray(data.shape, data.dtype, np.empty(desc.nbytes, np.uint8), before, data.strides)
    twin[...] = data
    return twin


def _overlap(*pair: Data) -> bool:
    a, b = (data.buffer if isinstance(data, Memory) else data for data in pair)
    try:
        return bool(np.shares_memory(a, b, max_work=100_000))
    except np.exceptions.TooHardError:
        return True
