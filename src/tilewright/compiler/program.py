"""A compiled function."""

import functools
import os
import time
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np

from tilewright.compiler.call.binding import Binder
from tilewright.compiler.call.engines import Arrays, BoundCall, CompiledEngine, Engine, ReferenceEngine
from tilewright.compiler.call.interface import Interface
from tilewright.compiler.call.shortcuts import NOTHING, Shortcut
from tilewright.compiler.timeline import Timeline, recording
from tilewright.compiler.tracing.active import Handle, active
from tilewright.compiler.tracing.signature import Signature
from tilewright.core import devices, verbose
from tilewright.core.arrays import addressable, is_addressable, refuse_masked
from tilewright.core.dims import Sizes, Symbolic
from tilewright.core.errors import InvalidArgument, OverCapacity, Unsupported, invalid, invalid_kind
from tilewright.core.lifetimes import fewer_full_collections
from tilewright.core.locks import cached_property, imported, importing
from tilewright.core.memory import (
    Data,
    Memory,
    announce_writes,
    as_float,
    device_of,
    hand_back,
    is_number,
    is_own_memory,
    layout_of,
    take_in,
)
from tilewright.core.tensors import is_torch
from tilewright.core.tree import refill
from tilewright.engine import progress
from tilewright.engine.machine import KernelInfo, Machine, machine_for
from tilewright.primitives.base.graph import Value

if TYPE_CHECKING:
    from os import PathLike

    from tilewright.compiler.build import Build
    from tilewright.compiler.verbose.running import Log

BINDINGS, POSITIONS = 256, 16  # sets of sizes and layouts that the long way remembers, without slice bounds and with
Made = TypeVar("Made")
alive: "weakref.WeakValueDictionary[int, Program]" = weakref.WeakValueDictionary()


class Program:
    """A compiled function, as `tw.compile` makes it. It can be pickled, and called from several threads at once.

    `inputs` and `outputs` are its Descs, with every layout "any" resolved for this processor.
    Users never make one directly: `tw.compile` traces the `signature`, and passes on `engine` and `tune`.
    """

    @fewer_full_collections()
    @progress.shown()
    def __init__(self, signature: Signature, engine: str | None = None, tune: bool = False) -> None:
        with importing:  # a stored program starts without the compiler
            from tilewright.compiler.build import built

        self._signature, self._engine_name = signature, (engine := engine or signature.device)
        machine = machine_for(devices.HOST if engine == "reference" else engine)
        start, loaded = time.time(), machine.statistics.copy()
        self._build: Build = built(signature, machine, engine != "reference", tune)
        interface, executable = self._build.interface, self._build.executable
        self._open(interface, machine, CompiledEngine(interface, machine, executable) if executable else None)
        if verbose.options().flags & verbose.AT_CREATION and self._log:
            self._log.created(start, loaded)

    def _open(self, interface: Interface, machine: Machine, engine: CompiledEngine | None) -> None:
        self._interface, self._machine, self._written = interface, machine, interface.written
        self._engine: Engine = engine or ReferenceEngine(interface, machine)
        signature, graph = interface.signature, interface.signature.graph
        resolved = (own if desc.is_any else desc for own, desc in zip(interface.descs, graph.inputs.values()))
        self.inputs: tuple[Any, ...] = refill(signature.inputs, resolved)
        descs = [trimmed or desc for trimmed, desc in zip(interface.trimmed, interface.descs)]
        outputs = refill((interface.trimming or signature).outputs, descs[interface.count :])
        self.outputs: tuple[Any, ...] = outputs if isinstance(outputs, tuple) else () if outputs is None else (outputs,)
        self._scalars = {number: value for number, value in enumerate(graph.inputs) if value.is_weak}
        self._bounds = {number: graph.bounds[value] for number, value in self._scalars.items() if value in graph.bounds}
        self._capacities: Sizes = interface.least_capacities
        self._binder = Binder(interface, copies_all=engine is None)
        self._runs: dict[Any, Callable[[Arrays], list[Data]]] = {}
        self._shortcut: Shortcut | None = None  # for arrays like the last call's, at any sizes
        alive[id(self)] = self

    def __call__(self, *arrays: Any, out: Any = None) -> Any:
        """Runs on `arrays`, nested as the function takes them. Returns its results, in `out` if that is given."""
        try:
            if (shortcut := self._shortcut) and (result := shortcut(arrays, out)) is not None:
                return None if result is NOTHING else result
        except MemoryError:  # it allocates for the last call's sizes before it looks at this one's, and nothing has run
            self._shortcut = None
        except OverCapacity as lack:
            self._grow(lack)
        signature, trimming = self._interface.signature, self._interface.trimming
        if trimming and out is not None:
            raise Unsupported("program: out: the shape of a result depends on the data, so none can be given")
        given = signature.flat_inputs(arrays) + ([] if out is None else signature.flat_outputs(out))
        if (trace := active.get()) and any(isinstance(item, Handle | Symbolic) for item in given):
            return imported("tilewright.compiler.tracing.nesting").call_traced(trace, self._signature, arrays, out)
        results = self._within_capacity(self._run, given)
        return out if out is not None else trimming.trim(results) if trimming else refill(signature.outputs, results)

    @cached_property
    def kernels(self) -> tuple[KernelInfo, ...]:
        """The kernels that a call runs, in order."""
        return self._build.executable.kernel_infos() if self._build.executable else ()

    def explain(self) -> str:
        """Returns a table of the kernels, with the operations that each one computes."""
        return self._build.explain()

    def profile(self, *arrays: Any, trace: "str | PathLike[str] | None" = None) -> str:
        """Returns a table of each kernel's best time on `arrays`. A program that writes to its inputs runs once.

        `trace` is a file to write, which shows in Perfetto what each thread did in the last run.
        """
        if not isinstance(trace, str | os.PathLike | None):
            raise invalid_kind("profile: trace", "a path, or None", trace)
        given, timeline = self._interface.signature.flat_inputs(arrays), None if trace is None else Timeline()
        _, sizes, seconds = self._within_capacity(self._timed, given, 1 if self._written else 7, timeline)
        if timeline and trace is not None:
            timeline.save(trace)
        return self._build.profile(sizes, seconds)

    def export(self, folder: "str | PathLike[str]", name: str = "model", *, isa: str | None = None) -> None:
        """Writes a C library that runs this program without Python, with its header and its weights.

        Args:
            folder: gets the library, `NAME.h`, `NAME.weights` and a manifest for `tw.load`. It may be moved.
            name: a C identifier, which the library's functions start with.
            isa: the instruction set that the library needs, such as "avx2". The default is this processor's.
        """
        imported("tilewright.export.writing").export(self, folder, name, isa)

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (*imported("tilewright.compiler.saved").encode(self._signature), self._engine_name)

    def __repr__(self) -> str:
        return f"Program(inputs={self.inputs}, outputs={self.outputs})"

    @cached_property
    def _log(self) -> "Log | None":
        with importing:
            from tilewright.compiler.verbose.running import Log  # only a process that logs pays for the import

        plan, executable, interface = self._build
        if not executable:
            return None
        return Log(self._signature, plan, executable, CompiledEngine(interface, self._machine, executable))

    def _forget_bindings(self) -> None:
        self._shortcut, self._runs = None, {}

    def _within_capacity(self, run: Callable[..., Made], *arguments: Any) -> Made:
        """Starts `run` again until the capacities are enough. Those of earlier calls may be too much for this one.

        They are this call's own until it has succeeded, so that no other thread can set it back.
        """
        capacities = kept = self._capacities
        may_shrink = any(kept.values())
        while True:
            try:
                made = run(capacities, *arguments)
            except OverCapacity as lack:
                capacities, self._shortcut = _grown(capacities, lack), None
            except (MemoryError, InvalidArgument):
                if kept:
                    self._shortcut = None  # it has this call's capacities
                if not may_shrink:
                    raise
                capacities, may_shrink = self._interface.least_capacities, False
            else:
                if capacities is not kept:
                    self._capacities = capacities
                return made

    def _grow(self, lack: OverCapacity) -> None:
        self._capacities, self._shortcut = _grown(self._capacities, lack), None

    def _run(self, capacities: Sizes, given: list[Any]) -> list[Any]:
        """`given` has the inputs' leaves, then those of `out`."""
        if (timeline := recording.get()) and len(given) == self._interface.count and self._engine_name == devices.HOST:
            return self._timed(capacities, given, 1, timeline)[0]
        data, wants_torch = self._take(given), any(map(is_torch, given))
        run = self._prepared(data, wants_torch, capacities)
        self._announce_writes(given)
        results = run(data)
        if len(given) > self._interface.count:
            return given[self._interface.count :]
        originals = {id(data[number]): given[number] for number in self._written}
        return [originals[id(item)] if id(item) in originals else hand_back(item, wants_torch) for item in results]

    def _timed(
        self, capacities: Sizes, given: list[Any], runs: int, timeline: Timeline | None
    ) -> tuple[Arrays, Sizes, list[float]]:
        """The results, the sizes, and each kernel's best time. The last run joins the timeline."""
        data, build = self._take(given), self._build
        run = self._prepared(copies := _addressable(data), any(map(is_torch, given)), capacities)
        if not isinstance(run, BoundCall):
            raise Unsupported("profile: the reference engine has no kernels to time")
        if timeline and self._machine.device != devices.HOST:
            raise Unsupported("profile: trace: only a program on the CPU has threads to show")
        self._announce_writes(given)
        run.separate(taken := run.take(copies))
        times = [run.bound.time_steps(taken) for _ in range(runs - bool(timeline))]
        if timeline:
            timeline.add(build, spans := cast(Any, run.bound).spans(taken, timeline.room))
            times.append(spans.seconds)
        _copy_back(copies, data, self._written)
        return [taken[number] for number in run.engine.results], run.binding.sizes, [*map(min, zip(*times))]

    def _announce_writes(self, given: Sequence[Any]) -> None:
        places, numbers = self._interface.signature.places, (*self._written, *range(self._interface.count, len(given)))
        if targets := [(places[n], given[n]) for n in numbers if type(given[n]) is not np.ndarray]:
            announce_writes(targets)

    def _take(self, given: Sequence[Any]) -> Arrays:
        places = self._interface.signature.places
        if self._scalars:
            given = [_scalar(item, self._scalars.get(number), places[number]) for number, item in enumerate(given)]
        data = [
            x if type(x) is np.ndarray or is_own_memory(x) else take_in(x, place) for x, place in zip(given, places)
        ]
        for number in (*self._written, *range(self._interface.count, len(data))):
            item = data[number]
            if (
                device_of(item) == devices.HOST
                and not (item.buffer if isinstance(item, Memory) else item).flags.writeable
            ):
                raise InvalidArgument(f"{places[number]}: expected an array that can be written, got a read-only one")
        return data

    def _prepared(self, data: Arrays, for_torch: bool, capacities: Sizes) -> Callable[[Arrays], list[Data]]:
        bounds = {symbol: int(np.asarray(data[number])) for number, symbol in self._bounds.items()}
        bounds.update(capacities)
        layouts = (self._machine.threads(), for_torch or self._machine.device != devices.HOST, *map(layout_of, data))
        if (run := self._runs.get((layouts, *bounds.values()))) is None:
            if self._engine_name != "reference":
                self._check_devices(data)
            if len(self._runs) >= (POSITIONS if bounds else BINDINGS):
                self._runs.clear()
            with verbose.checking("exec"):
                run = self._bind(data, layouts, bounds)
        if isinstance(run, BoundCall) and not recording.get() and run.shortcut:
            self._shortcut = run.shortcut
        return run

    def _bind(self, data: Arrays, layouts: tuple[Any, ...], bounds: Sizes) -> Callable[[Arrays], list[Data]]:
        log = self._log if verbose.EXEC in verbose.options().flags else None
        threads, for_torch = layouts[:2]
        binding = self._binder.bind(data, bounds)._replace(for_torch=for_torch)
        run: Callable[[Arrays], list[Data]] = (log or self._engine).prepare(binding, threads)
        if not all(isinstance(item, Memory) or is_addressable(item) for item in data):
            run = functools.partial(_through_copies, run, self._written, self._interface.count)
        if binding.unseen:
            run = functools.partial(self._binder.run_if_apart, binding.unseen, run)
        self._runs[(layouts, *bounds.values())] = run
        return run

    def _check_devices(self, data: Arrays) -> None:
        """A GPU takes single numbers from the host too."""
        own = self._machine.device
        for number, (item, place) in enumerate(zip(data, self._interface.signature.places)):
            is_scalar = item.shape == () and number < self._interface.count and number not in self._written
            if (found := device_of(item)) not in (own, devices.HOST if is_scalar else own):
                raise InvalidArgument(f"{place}: expected data on {own}, where the rest is computed, got it on {found}")


def set_verbose(flags: int | str | None) -> None:
    """Turns the verbose log on or off. `flags` is a value of ONEDNN_VERBOSE, or None to follow that variable again."""
    if not isinstance(flags, int | str | None):
        raise invalid("set_verbose: flags", 'a level, or flags such as "profile_exec,filter=matmul"', flags)
    text = flags if flags is None or isinstance(flags, str) else str(int(flags))
    if problem := verbose.parsed(text or "").problem:
        raise invalid("set_verbose: flags", problem, text)
    verbose.chosen = text
    for reference in alive.valuerefs():  # a copy made in one step, while other threads may be compiling
        if program := reference():
            program._forget_bindings()


def restore(version: int, stored: Any, engine: str) -> Program:
    """Pickles name this function, so it stays where it is."""
    return Program(imported("tilewright.compiler.saved").decode(version, stored), engine)


def _grown(capacities: Sizes, lack: OverCapacity) -> Sizes:
    symbol, size = lack.args
    return {**capacities, symbol: max(capacities[symbol], min(size + size // 2, 2**63 - 1))}


def _scalar(item: Any, declared: Value | None, place: str) -> Any:
    if declared is None:
        return item
    number = item
    if not is_number(item) and getattr(item, "shape", None) == ():
        refuse_masked(item, place)
        number = item.item()
    if not (is_number(number) if declared.dtype.is_float else isinstance(number, int)):
        raise invalid(place, "a number" if declared.dtype.is_float else "an integer", item)
    if declared.dtype.is_float:
        return as_float(number, place)
    return bool(number) if declared.dtype == "bool" else int(number)


def _addressable(data: Arrays) -> Arrays:
    return [item if isinstance(item, Memory) else addressable(item) for item in data]


def _copy_back(copies: Arrays, data: Arrays, written: list[int]) -> None:
    for number in written:
        if copies[number] is not data[number]:
            np.asarray(data[number])[...] = copies[number]


def _through_copies(run: Callable[[Arrays], list[Data]], written: list[int], count: int, data: Arrays) -> list[Data]:
    """For byte-swapped arrays, and those whose strides cut an element."""
    copies = _addressable(data)
    results = run(copies)
    _copy_back(copies, data, [*written, *range(count, len(data))])
    return [next((item for item, copy in zip(data, copies) if copy is result), result) for result in results]
