"""A compiled function."""

import contextlib
import functools
import time
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright.compiler import report, saved
from tilewright.compiler.call.binding import AHEAD, Binder, Foresight
from tilewright.compiler.call.engines import Arrays, BoundCall, CompiledEngine, Engine, ReferenceEngine, Shortcut
from tilewright.compiler.passes import planned
from tilewright.compiler.tracing.nesting import call_traced
from tilewright.compiler.tracing.signature import Signature
from tilewright.compiler.tracing.trace import Handle, active
from tilewright.core import devices, tensors, verbose
from tilewright.core.arrays import addressable, is_addressable, refuse_masked
from tilewright.core.dims import Sizes, Symbolic
from tilewright.core.errors import InvalidArgument, Unsupported, invalid
from tilewright.core.lifetimes import fewer_full_collections
from tilewright.core.locks import cached_property, importing
from tilewright.core.memory import (
    Data,
    Memory,
    announce_writes,
    as_float,
    device_of,
    hand_back,
    is_number,
    layout_of,
    take_in,
)
from tilewright.core.tensors import is_torch
from tilewright.core.tree import flattener, refill
from tilewright.engine.machine import KernelInfo, machine_for
from tilewright.primitives.base.graph import Value

if TYPE_CHECKING:
    from tilewright.compiler.verbose.running import Log

BINDINGS = 256  # sets of run-time dimensions and layouts that a program without slice bounds remembers
alive: "weakref.WeakValueDictionary[int, Program]" = weakref.WeakValueDictionary()


class Program:
    """A compiled function, as `tw.compile` makes it. It can be pickled, and called from several threads at once.

    `inputs` and `outputs` are its Descs, with every layout "any" resolved for this processor.
    Users never make one directly: `tw.compile` traces the `signature`, and passes on `engine` and `tune`.
    """

    @fewer_full_collections()
    def __init__(self, signature: Signature, engine: str | None = None, tune: bool = False) -> None:
        self._signature, self._engine_name = signature, (engine := engine or signature.device)
        self._machine = machine = machine_for(devices.HOST if engine == "reference" else engine)
        start, loaded = time.time(), machine.statistics.copy()
        self._plan = plan = planned(signature.graph, machine.target_info)
        self._engine: Engine = (
            ReferenceEngine(signature, plan, machine)
            if engine == "reference"
            else CompiledEngine(signature, plan, machine, tune)
        )
        graph = signature.graph
        resolved = (view.desc if desc.is_any else desc for view, desc in zip(plan.inputs, graph.inputs.values()))
        self.inputs: tuple[Any, ...] = refill(signature.inputs, resolved)
        outputs = refill(signature.outputs, (view.desc for view in plan.outputs))
        self.outputs: tuple[Any, ...] = outputs if isinstance(outputs, tuple) else () if outputs is None else (outputs,)
        self._scalars = {number: value for number, value in enumerate(graph.inputs) if value.is_weak}
        self._bounds = {number: graph.bounds[value] for number, value in self._scalars.items() if value in graph.bounds}
        self._written = [number for number, view in enumerate(plan.inputs) if view.buffer in plan.overwritten]
        self._binder, self._foresight = Binder(signature, plan, engine == "reference"), Foresight()
        self._runs: dict[Any, Callable[[Arrays], list[Data]]] = {}
        self._has_one_result = isinstance(signature.outputs, Value)
        self._is_flat = not self._scalars and all(isinstance(nest, Value) for nest in signature.inputs)
        self._flatten = flattener(signature.inputs, lambda value: _boxed if value.is_weak else None)
        self._shortcut: Shortcut | None = None  # for arrays like the last call's
        alive[id(self)] = self
        if verbose.options().flags & {verbose.CREATE, verbose.DISPATCH, verbose.DEBUG} and self._log:
            self._log.created(start, loaded)

    def __call__(self, *arrays: Any, out: Any = None) -> Any:
        """Runs on `arrays`, nested as the function takes them. Returns its results, in `out` if that is given."""
        try:
            if (shortcut := self._shortcut) and (result := shortcut(arrays, out)) is not None:
                return result
        except MemoryError:  # it allocates for the last call's sizes before it looks at this one's, and nothing has run
            self._shortcut = None
        signature = self._signature
        given = signature.flat_inputs(arrays) + ([] if out is None else signature.flat_outputs(out))
        if (trace := active.get()) and any(isinstance(item, Handle | Symbolic) for item in given):
            return call_traced(trace, signature, arrays, out)
        results = self._run(given)
        return out if out is not None else results[0] if self._has_one_result else refill(signature.outputs, results)

    @cached_property
    def kernels(self) -> tuple[KernelInfo, ...]:
        """The kernels that a call runs, in order."""
        return self._engine.executable.kernel_infos() if isinstance(self._engine, CompiledEngine) else ()

    def explain(self) -> str:
        """Returns a table of the kernels, with the operations that each one computes."""
        if not isinstance(self._engine, CompiledEngine):
            names = ", ".join(node.operation.name for node in self._signature.graph.nodes)
            return f"The reference engine runs: {names}"
        return "\n".join([report.explain(self._engine.executable), *dict.fromkeys(self._plan.notes)])

    def profile(self, *arrays: Any) -> str:
        """Returns a table of each kernel's best time on `arrays`. A program that writes to its inputs runs once."""
        data = self._take(given := self._signature.flat_inputs(arrays))
        run = self._prepared(copies := _addressable(data), any(map(is_torch, given)))
        if not isinstance(run, BoundCall):
            raise Unsupported("profile: the reference engine has no kernels to time")
        self._announce_writes(given)
        run.separate(taken := run.take(copies))
        times = [run.bound.time_steps(taken) for _ in range(1 if self._written else 7)]
        _copy_back(copies, data, self._written)
        return report.profile(run.engine.executable, run.binding.sizes, [*map(min, zip(*times))])

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (*saved.encode(self._signature), self._engine_name)

    def __repr__(self) -> str:
        return f"Program(inputs={self.inputs}, outputs={self.outputs})"

    @cached_property
    def _log(self) -> "Log | None":
        with importing:
            from tilewright.compiler.verbose.running import Log  # only a process that logs pays for the import

        return Log(self._signature, self._plan, self._engine) if isinstance(self._engine, CompiledEngine) else None

    def _forget_bindings(self) -> None:
        self._shortcut, self._runs = None, {}

    def _run(self, given: list[Any]) -> list[Any]:
        """`given` has the inputs' leaves, then those of `out`."""
        data, wants_torch = self._take(given), any(map(is_torch, given))
        run = self._prepared(data, wants_torch)
        self._announce_writes(given)
        results = run(data)
        if len(given) > len(self._plan.inputs):
            return given[len(self._plan.inputs) :]
        originals = {id(data[number]): given[number] for number in self._written}
        return [originals[id(item)] if id(item) in originals else hand_back(item, wants_torch) for item in results]

    def _announce_writes(self, given: Sequence[Any]) -> None:
        places, numbers = self._signature.places, (*self._written, *range(len(self._plan.inputs), len(given)))
        if targets := [(places[n], given[n]) for n in numbers if type(given[n]) is not np.ndarray]:
            announce_writes(targets)

    def _take(self, given: Sequence[Any]) -> Arrays:
        places = self._signature.places
        if self._scalars:
            given = [_scalar(item, self._scalars.get(number), places[number]) for number, item in enumerate(given)]
        data = [item if type(item) is np.ndarray else take_in(item, place) for item, place in zip(given, places)]
        for number in (*self._written, *range(len(self._plan.inputs), len(data))):
            item = data[number]
            if (
                device_of(item) == devices.HOST
                and not (item.buffer if isinstance(item, Memory) else item).flags.writeable
            ):
                raise InvalidArgument(f"{places[number]}: expected an array that can be written, got a read-only one")
        return data

    def _prepared(self, data: Arrays, for_torch: bool) -> Callable[[Arrays], list[Data]]:
        bounds = {symbol: int(np.asarray(data[number])) for number, symbol in self._bounds.items()}
        layouts = (self._machine.threads(), for_torch or self._machine.device != devices.HOST, *map(layout_of, data))
        if (run := self._runs.get((layouts, *bounds.values()))) is None:
            if self._engine_name != "reference":
                self._check_devices(data)
            if len(self._runs) >= (AHEAD if bounds else BINDINGS):
                self._runs.clear()
            with verbose.checking("exec"):
                run = self._bind(data, layouts, bounds)
            with contextlib.suppress(InvalidArgument):  # the end of a cache, which only a real call is told of
                for later in self._foresight.after(layouts, bounds):
                    self._bind(data, layouts, later)
        if not bounds and isinstance(run, BoundCall) and (quick := self._quick(run)):
            self._shortcut = quick if self._is_flat else functools.partial(_flattened, self._flatten, quick)
        return run

    def _quick(self, run: BoundCall) -> Shortcut | None:
        shortcut = run.shortcut if self._has_one_result else run.shortcut_to_many
        if shortcut and run.binding.for_torch:
            shortcut = functools.partial(_with_tensors, self._written, shortcut)
        return shortcut if self._has_one_result else shortcut and functools.partial(_nested, *self._nesting, shortcut)

    @cached_property
    def _nesting(self) -> tuple[Callable[..., bool], Callable[[list[Any]], Any]]:
        """From a nest like the results' to its leaves, and back."""
        model = self._signature.outputs
        is_flat = type(model) in (tuple, list) and all(isinstance(item, Value) for item in model)
        return flattener(model, lambda _: None), type(model) if is_flat else functools.partial(refill, model)

    def _bind(self, data: Arrays, layouts: tuple[Any, ...], bounds: Sizes) -> Callable[[Arrays], list[Data]]:
        log = self._log if verbose.EXEC in verbose.options().flags else None
        threads, for_torch = layouts[:2]
        binding = self._binder.bind(data, bounds)._replace(for_torch=for_torch)
        run: Callable[[Arrays], list[Data]] = (log or self._engine).prepare(binding, threads)
        if not all(isinstance(item, Memory) or is_addressable(item) for item in data):
            run = functools.partial(_through_copies, run, self._written, len(self._plan.inputs))
        if binding.unseen:
            run = functools.partial(self._binder.run_if_apart, binding.unseen, run)
        self._runs[(layouts, *bounds.values())] = run
        return run

    def _check_devices(self, data: Arrays) -> None:
        """A GPU takes single numbers from the host too."""
        own = self._machine.device
        for number, (item, place) in enumerate(zip(data, self._signature.places)):
            is_scalar = item.shape == () and number < len(self._plan.inputs) and number not in self._written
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
    return Program(saved.decode(version, stored), engine)


def _flattened(flatten: Callable[..., bool], shortcut: Shortcut, arrays: tuple[Any, ...], out: Any) -> Any:
    """No method, since a program that held itself would keep its weights until the collector ran."""
    found: list[Any] = []
    return shortcut(tuple(found), out) if flatten(arrays, found) else None


def _nested(
    flatten: Callable[..., bool], build: Callable[..., Any], shortcut: Shortcut, arrays: tuple[Any, ...], out: Any
) -> Any:
    if out is None:
        return (results := shortcut(arrays, None)) and build(results)
    found: list[Any] = []
    return out if flatten(out, found) and shortcut(arrays, found) else None


def _with_tensors(written: list[int], shortcut: Shortcut, arrays: tuple[Any, ...], out: Any) -> Any:
    """Leaves to the long way a call without tensors, whose results are arrays, and any write that torch refuses."""
    plain = tensors.plain_types()
    if out is None and plain.isdisjoint(map(type, arrays)):
        return None
    if out is None and not written:
        return shortcut(arrays, None)
    targets = [arrays[number] for number in written if number < len(arrays)]
    targets += () if out is None else out if type(out) is list else (out,)
    for target in targets:
        if type(target) not in plain or tensors.write_refusal(target):
            return None
    result = True  # so that a run that is cut short counts too
    try:
        return (result := shortcut(arrays, out))
    finally:
        if result is not None:
            tensors.count_writes(targets)


def _boxed(item: Any) -> Any:
    return np.array(item) if is_number(item) else item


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
