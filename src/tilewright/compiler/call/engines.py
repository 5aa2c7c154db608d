"""Running a plan on arrays that are known to fit it."""

import bisect
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from tilewright.compiler import constants
from tilewright.compiler.call.binding import Binding, written_twice
from tilewright.compiler.call.copying import copy
from tilewright.compiler.lower import Plan
from tilewright.compiler.tracing.signature import Signature
from tilewright.core import tensors, verbose
from tilewright.core.arrays import Array, aligned_bytes, strided
from tilewright.core.devices import HOST
from tilewright.core.dims import evaluate
from tilewright.core.locks import cached_property, importing
from tilewright.core.memory import Data, Memory, desc_of, moved, overlap, take_in
from tilewright.engine.machine import DONE, OVERLAP, Machine, Tuning
from tilewright.kernels.view import View

Arrays = list[Data]  # the inputs, then `out` if the caller gave one
# From a call's arguments and `out` to its result, or to None if the runner finds them unlike those it expects.
Shortcut = Callable[[tuple[Any, ...], Any], Any]


class Engine(Protocol):
    def prepare(self, binding: Binding, threads: int) -> Callable[[Arrays], list[Data]]:
        """A function from the arrays of a call to its results."""


class ReferenceEngine:
    """Takes only the results' layouts from the plan."""

    def __init__(self, signature: Signature, plan: Plan, machine: Machine) -> None:
        self.graph, self.plan, self.allocator = signature.graph, plan, machine.allocator

    def prepare(self, binding: Binding, threads: int) -> Callable[[Arrays], list[Data]]:
        with importing:
            from tilewright import reference  # few programs need it, and importing it takes time

        count = len(self.plan.inputs)

        def run(arrays: Arrays) -> list[Data]:
            inputs = [np.array(data) for data in arrays[:count]]
            values = [np.array(result) for result in reference.run(self.graph, inputs, binding.sizes)]
            for view, data, logical in zip(self.plan.inputs, arrays, inputs):
                if view.buffer in self.plan.overwritten:
                    _assign(data, logical)
            results = arrays[count:] or [
                arrays[self.plan.inputs.index(view)] if view in self.plan.inputs else self.allocator(desc)()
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


class CompiledEngine:
    def __init__(self, signature: Signature, plan: Plan, machine: Machine, tune: bool) -> None:
        self.machine, self.names, self.count = machine, signature.places, len(plan.inputs)
        kernels, resident = constants.fold(plan, signature.graph, machine)
        views = [*plan.inputs, *plan.outputs]
        firsts: dict[View, int] = {}
        numbers = [firsts.setdefault(view, number) for number, view in enumerate(views)]
        self.numbers = [*firsts.values()]  # which of those the runner takes
        self.results = [bisect.bisect_left(self.numbers, number) for number in numbers[self.count :]]
        scalars = [view.buffer for view, value in zip(plan.inputs, signature.graph.inputs) if value.is_weak]
        # Tuning runs kernels at the size hints of the run-time dimensions, where a slice may lie outside its array.
        may_run = all(evaluate(low) <= evaluate(high) for low, high, _ in signature.graph.requirements)
        tuning: Tuning = "none" if not may_run else "all" if tune else "large"
        self.executable = machine.executable(kernels, [views[n] for n in self.numbers], resident, scalars, tuning)

    def prepare(self, binding: Binding, threads: int) -> "BoundCall":
        return BoundCall(self, binding, threads)


class BoundCall:
    def __init__(self, engine: CompiledEngine, binding: Binding, threads: int) -> None:
        self.engine, self.binding, self.threads = engine, binding, threads
        # These come first, since they refuse a result that is too large, and binding may take time in proportion.
        self.allocators = {n: self._allocator(n) for n in engine.numbers if not binding.fits[n]}
        self.bound = engine.executable.bind(binding.sizes, threads)

    def __call__(self, arrays: Arrays) -> list[Data]:
        engine, taken = self.engine, self.take(arrays)
        self.execute(taken)
        results = [taken[number] for number in engine.results]
        for number, out in enumerate(arrays[engine.count :]):
            if out is not results[number]:
                # An input that is handed back may share memory with `out`.
                source = _duplicate(results[number]) if overlap(results[number], out) else results[number]
                results[number] = self.copy(source, out)
        return results

    def execute(self, taken: Arrays) -> None:
        if self.bound.run_checked(taken) == OVERLAP:
            self.separate(taken)
            self.bound.run_checked(taken, may_overlap=True)

    def copy(self, source: Data, target: Data) -> Data:
        return copy(source, target, self.engine.machine, self.threads)

    def take(self, arrays: Arrays) -> Arrays:
        """What the runner takes, converted or newly made where the caller's own will not do."""
        taken = []
        for number in self.engine.numbers:
            if number not in self.allocators:
                taken.append(arrays[number])
            elif number >= self.engine.count:
                taken.append(self._fresh(number))
            else:
                if verbose.warns("reorder"):
                    name, wanted = self.engine.names[number], self.binding.descs[number]
                    given = desc_of(arrays[number], name)
                    verbose.write("common", "warn", f"{name}: converted from {given} to {wanted}")
                taken.append(self.copy(arrays[number], self._fresh(number)))
        return taken

    def _allocator(self, number: int) -> Callable[[], Any]:
        for_torch = self.binding.for_torch and number >= self.engine.count
        return self.engine.machine.allocator(self.binding.descs[number], for_torch)

    def _fresh(self, number: int) -> Data:
        made = self.allocators[number]()
        return made if type(made) is np.ndarray else take_in(made, "result")

    @cached_property
    def shortcut(self) -> Shortcut | None:
        """For a program with one result."""
        if not self._takes_arrays:
            return None
        run, [place] = self._entry(), self.engine.results
        if place < self.engine.count:  # the result is an input, written in place
            return lambda arrays, out: arrays[place] if out is None and run(arrays) == DONE else None
        allocate = self._allocator(len(self.binding.descs) - 1)

        def shortcut(arrays: tuple[Any, ...], out: Any) -> Any:
            result = allocate() if out is None else out
            return result if run((*arrays, result)) == DONE else None

        return shortcut

    @cached_property
    def shortcut_to_many(self) -> Shortcut | None:
        """Its `out` and its result are lists."""
        engine, run = self.engine, self._entry()
        if not self._takes_arrays or not engine.results:
            return None
        count, places = engine.count, engine.results
        allocators = [*map(self._allocator, engine.numbers[count:])]
        are_distinct = places == [*range(count, count + len(places))]  # from the inputs, and from each other

        def shortcut(arrays: tuple[Any, ...], out: list[Any] | None) -> Any:
            if len(arrays) != count or not (out is None or are_distinct):
                return None
            taken = (*arrays, *(out or [allocate() for allocate in allocators]))
            return (out or [taken[place] for place in places]) if run(taken) == DONE else None

        return shortcut

    def _entry(self) -> Callable[[Sequence[Any]], int]:
        """Runs on the caller's own arrays."""
        run = self.bound.run
        if not self.binding.for_torch:
            return run
        lend = tensors.capsules() if self.engine.machine.device == HOST else tensors.ordinary
        return lambda arrays: run(lend(arrays))

    @property
    def _takes_arrays(self) -> bool:
        return all(desc.is_array for desc in self.binding.descs)

    def separate(self, taken: Arrays) -> None:
        """An input that is only read, and shares memory with something written, is read from a copy."""
        engine, is_written = self.engine, self.engine.executable.memory.is_written
        pairs = [(a, b) for a, b in itertools.permutations(range(len(taken)), 2) if is_written[a]]
        for a, b in sorted(pairs, key=lambda pair: not is_written[pair[1]]):
            if overlap(taken[a], taken[b]):
                if is_written[b]:
                    raise written_twice(*(engine.names[engine.numbers[n]] for n in (a, b)))
                taken[b] = _duplicate(taken[b])


def _duplicate(data: Data) -> Data:
    """With the same strides, whatever they are."""
    if isinstance(data, Memory):
        return Memory(data.desc, data.buffer.copy()) if data.device == HOST else moved(data, data.device)
    desc = desc_of(data, "copy")
    duplicate = strided(aligned_bytes(desc.nbytes), desc)
    duplicate[...] = data
    return duplicate
