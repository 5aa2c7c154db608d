"""Running a plan on arrays that are known to fit it."""

import itertools
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from tilewright.compiler.call.binding import Binding, written_twice
from tilewright.compiler.call.interface import Interface
from tilewright.compiler.call.shortcuts import Shortcut, shortcut
from tilewright.core import verbose
from tilewright.core.arrays import Array, aligned_bytes, strided
from tilewright.core.devices import HOST
from tilewright.core.locks import cached_property, imported, importing
from tilewright.core.memory import Data, Memory, desc_of, moved, overlap, take_in
from tilewright.engine.machine import OVERLAP, Machine, Runnable, Runs

Arrays = list[Data]  # the inputs, then `out` if the caller gave one


class Engine(Protocol):
    def prepare(self, binding: Binding, threads: int) -> Callable[[Arrays], list[Data]]:
        """A function from the arrays of a call to its results."""


class ReferenceEngine:
    """Takes only the results' layouts from the plan."""

    def __init__(self, interface: Interface, machine: Machine) -> None:
        self.interface, self.allocator, self.runs = interface, machine.allocator, Runs()

    def prepare(self, binding: Binding, threads: int) -> Callable[[Arrays], list[Data]]:
        with importing:
            from tilewright import reference  # few programs need it, and importing it takes time

        interface, count = self.interface, self.interface.count

        def run(arrays: Arrays) -> list[Data]:
            inputs = [np.array(data) for data in arrays[:count]]
            with self.runs.one() as words:
                values = [*map(np.array, reference.run(interface.signature.graph, inputs, binding.sizes, words))]
            for number in interface.written:
                assign(arrays[number], inputs[number])
            results = arrays[count:] or [
                arrays[first] if first < count else self.allocator(desc)()
                for first, desc in zip(interface.firsts[count:], binding.descs[count:])
            ]
            return list(map(assign, results, values))

        return run


def assign(target: Data, values: Array) -> Data:
    if isinstance(target, Memory):
        target.assign(values)
    else:
        target[...] = values
    return target


class CompiledEngine:
    has_shortcuts = True

    def __init__(self, interface: Interface, machine: Machine, executable: Runnable) -> None:
        self.interface, self.machine, self.executable = interface, machine, executable
        self.names, self.count, self.numbers = interface.signature.places, interface.count, interface.distinct
        self.results = interface.positions[self.count :]

    def prepare(self, binding: Binding, threads: int) -> "BoundCall":
        return BoundCall(self, binding, threads)

    def copy(self, source: Data, target: Data, threads: int) -> Data:
        copied: Data = imported("tilewright.compiler.call.copying").copy(source, target, self.machine, threads)
        return copied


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
                source = duplicate(results[number]) if overlap(results[number], out) else results[number]
                results[number] = self.copy(source, out)
        return results

    def execute(self, taken: Arrays) -> None:
        if self.bound.run_checked(taken) == OVERLAP:
            self.separate(taken)
            self.bound.run_checked(taken, may_overlap=True)

    def copy(self, source: Data, target: Data) -> Data:
        return self.engine.copy(source, target, self.threads)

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
        engine = self.engine
        if not engine.has_shortcuts or not all(desc.is_array for desc in self.binding.descs):
            return None
        return shortcut(engine.interface, engine.machine, engine.executable, self.binding, self.bound)

    def separate(self, taken: Arrays) -> None:
        """An input that is only read, and shares memory with something written, is read from a copy."""
        engine = self.engine
        is_written = [number >= engine.count or number in engine.interface.written for number in engine.numbers]
        pairs = [(a, b) for a, b in itertools.permutations(range(len(taken)), 2) if is_written[a]]
        for a, b in sorted(pairs, key=lambda pair: not is_written[pair[1]]):
            if overlap(taken[a], taken[b]):
                if is_written[b]:
                    raise written_twice(*(engine.names[engine.numbers[n]] for n in (a, b)))
                taken[b] = duplicate(taken[b])


def duplicate(data: Data) -> Data:
    """With the same strides, whatever they are."""
    if isinstance(data, Memory):
        return Memory(data.desc, data.buffer.copy()) if data.device == HOST else moved(data, data.device)
    desc = desc_of(data, "copy")
    duplicate = strided(aligned_bytes(desc.nbytes), desc)
    duplicate[...] = data
    return duplicate
