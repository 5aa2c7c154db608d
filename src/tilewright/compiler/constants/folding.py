"""Running once, at compile time, the kernels that read nothing but constants."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from tilewright.compiler.constants.copies import as_copy, gathering_from
from tilewright.compiler.constants.names import named
from tilewright.compiler.lower import Plan
from tilewright.compiler.passes.kernel.folding import can_fold, mark_constants
from tilewright.core.devices import HOST
from tilewright.core.dims import evaluate
from tilewright.core.memory import Data, Fetched, Memory, bytes_of, device_of, moved
from tilewright.engine.machine import Machine
from tilewright.kernels.formula import Buffer
from tilewright.kernels.plan import FAULT, Kernel, Undo
from tilewright.kernels.view import View
from tilewright.primitives.base.graph import Graph, Value

SMALL = 1024  # bytes, below which a second copy takes less room than the way to do without it
BATCH = 32 << 20  # bytes that are made before their originals are let go
Names: TypeAlias = Mapping[Buffer, bytes]
Uses: TypeAlias = Mapping[bytes, Sequence[Kernel]]  # that read only that name, and whose buffers then stay as they are
_shared: "weakref.WeakValueDictionary[bytes, Any]" = weakref.WeakValueDictionary()  # what programs hold, by name


class _Batch(NamedTuple):
    made: dict[bytes, Buffer]
    kernels: list[Kernel]
    given: dict[Buffer, Any]  # the captured constants that it needs


def fold(plan: Plan, graph: Graph, machine: Machine) -> tuple[list[Kernel], dict[Buffer, Any]]:
    """The kernels that are left, and the constants that they read, which stand in for the graph's where they can."""
    captured = {view.buffer: value for value, (view, _) in plan.constants.items()}
    given = {buffer: _bytes_on(machine, plan.graph.constants[value]) for buffer, value in captured.items()}
    early, late = _split(plan, machine)
    names = named(given, early, (machine.device, machine.folding.cache_key)) if given or early else {}
    last = _last_uses(early, names)
    _gather_from_copies(late, names, last)

    read = {buffer: names[buffer] for kernel in late for buffer in kernel.buffers() if buffer.is_constant}
    wanted = {name: buffer for buffer, name in read.items()}
    fetcher = functools.partial(_fetcher, names=names, last=last if machine.device == HOST else {})
    standing: dict[Value, View] = {}  # what each constant is to be held as
    for value, (first, view) in plan.constants.items():
        may_go = evaluate(first.buffer.nbytes) >= SMALL and device_of(plan.graph.constants[value]) == machine.device
        if options := [each for each in (view, first) if may_go and fetcher(names[each.buffer], wanted)]:
            standing[value] = options[0]
        elif view is not first:
            standing[value], wanted[names[view.buffer]] = view, view.buffer

    owned = (b for b, value in captured.items() if not isinstance(plan.graph.constants[value], Fetched))
    found = {names[buffer]: given[buffer] for buffer in owned if names[buffer] in wanted}
    found |= {name: data for name in wanted if (data := _shared.get(name)) is not None}
    batches = _batches({name: buffer for name, buffer in wanted.items() if name not in found}, given, early)
    del given  # so that each original goes as soon as its batch has run
    while batches:
        found |= _run(batches.pop(0), machine)
        _shared.update(found)
        for value, view in [*standing.items()]:
            if fetch := fetcher(name := names[view.buffer], found):
                data = Memory(view.desc, found[name]) if name in found else Fetched(view.desc, fetch)
                for constants in graph.constants, plan.graph.constants:
                    constants |= {value: data} if value in constants else {}
                del standing[value]
    return late, {buffer: found[name] for buffer, name in read.items()}


def _bytes_on(machine: Machine, data: Data) -> Any:
    return bytes_of(data if device_of(data) == machine.device else moved(data, machine.device))


def _split(plan: Plan, machine: Machine) -> tuple[list[Kernel], list[Kernel]]:
    """The kernels that run now, and those that run at each call."""
    mark_constants(plan, plan.kernels)
    kernels = [part for kernel in plan.kernels for part in machine.with_prepack(kernel)]
    mark_constants(plan, kernels)
    early, late = list[Kernel](), list[Kernel]()
    for kernel in kernels:
        is_early = can_fold(kernel) and all(buffer.is_constant for buffer in kernel.writes() - {FAULT})
        (early if is_early else late).append(kernel)
    return early, late


def _last_uses(early: Sequence[Kernel], names: Names) -> Uses:
    uses, later = defaultdict[bytes, list[Kernel]](list), set[Buffer]()
    for kernel in reversed(early):
        if len(sources := kernel.reads()) == 1 and later.isdisjoint(kernel.buffers()) and not sources & kernel.writes():
            uses[names[sources.pop()]].append(kernel)
        later |= kernel.writes()
    return dict(uses)


def _gather_from_copies(late: list[Kernel], names: Names, last: Uses) -> None:
    """So an embedding table needs no place beside the packed weights that are tied to it."""
    readers = defaultdict[Buffer, list[int]](list)
    for number, kernel in enumerate(late):
        for buffer in kernel.reads():
            readers[buffer].append(number)
    for source, numbers in readers.items():
        for packing in last.get(names.get(source, b""), ()):
            if not (copy := as_copy(packing)) or (target := packing.stores[0].place.buffer) not in readers:
                continue
            if changed := gathering_from(copy, source, target, [late[number] for number in numbers]):
                for number, kernel in zip(numbers, changed):
                    late[number] = kernel
                break


def _batches(missing: Mapping[bytes, Buffer], given: Mapping[Buffer, Any], early: Sequence[Kernel]) -> list[_Batch]:
    """Each has only the kernels that it needs. The first also has those that check something."""
    parts: list[dict[bytes, Buffer]] = [{}]
    room = BATCH
    for name, buffer in missing.items():
        if room <= 0:
            parts.append({})
            room = BATCH
        parts[-1][name], room = buffer, room - evaluate(buffer.nbytes)
    batches, writes = list[_Batch](), [kernel.writes() for kernel in early]
    for made in parts:
        needed, kernels = {*made.values(), *[FAULT] * (not batches)}, list[Kernel]()
        for kernel, written in zip(early[::-1], writes[::-1]):
            if not needed.isdisjoint(written):
                needed |= kernel.reads()
                kernels.append(kernel)
        batches.append(_Batch(made, kernels[::-1], {buffer: given[buffer] for buffer in given if buffer in needed}))
    return batches


def _run(batch: _Batch, machine: Machine) -> dict[bytes, Any]:
    made = dict(zip(batch.made.values(), machine.constants([evaluate(b.nbytes) for b in batch.made.values()])))
    for buffer in made.keys() & batch.given.keys():  # its bytes are another's
        made[buffer][:] = batch.given[buffer]
    if batch.kernels:
        machine.folding.executable(batch.kernels, [], batch.given | made).bind({}, machine.threads()).run_checked([])
    return dict(zip(batch.made, made.values()))


def _fetcher(name: bytes, found: Mapping[bytes, Any], names: Names, last: Uses) -> Callable[[], Any] | None:
    """How to get those bytes from what the program holds, if every step that led there can be undone."""
    if name in found:
        return functools.partial(bytes_of, found[name])
    for kernel in last.get(name, ()):
        undo = Undo(copy.undone, (*kernel.writes(),)) if (copy := as_copy(kernel)) else getattr(kernel, "undo", None)
        if undo and all(parts := [_fetcher(names[buffer], found, names, last) for buffer in undo.buffers]):
            return functools.partial(_undone, undo.function, *parts)
    return None


def _undone(function: Callable[..., Any], *parts: Any) -> Any:
    return function(*(fetch() for fetch in parts))
