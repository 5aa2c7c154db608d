"""Running once, at compile time, the kernels that read nothing but constants."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from tilewright.compiler.constants.copies import as_copy, gathering_from
from tilewright.compiler.constants.names import named
from tilewright.compiler.lower import Plan
from tilewright.compiler.passes.kernel.folding import can_fold, mark_constants
from tilewright.core.devices import HOST
from tilewright.core.dims import evaluate
from tilewright.core.memory import Fetched, Memory, bytes_of, device_of, moved
from tilewright.engine.machine import Machine
from tilewright.kernels.formula import Buffer
from tilewright.kernels.plan import FAULT, Kernel, Undo
from tilewright.kernels.view import View
from tilewright.primitives.base.graph import Graph, Value

SMALL = 1024  # bytes, below which a second copy takes less room than the way to do without it
Names: TypeAlias = Mapping[Buffer, bytes]
Uses: TypeAlias = Mapping[bytes, Sequence[Kernel]]  # that read only that name, and whose buffers then stay as they are
_shared: "weakref.WeakValueDictionary[bytes, Any]" = weakref.WeakValueDictionary()  # what programs hold, by name


def fold(plan: Plan, graph: Graph, machine: Machine) -> tuple[list[Kernel], dict[Buffer, Any]]:
    """The kernels that are left, and the constants that they read, which stand in for the graph's where they can."""
    held = {captured.buffer: plan.graph.constants[value] for value, (captured, _) in plan.constants.items()}
    given = {b: bytes_of(x if device_of(x) == machine.device else moved(x, machine.device)) for b, x in held.items()}
    mark_constants(plan, plan.kernels)
    kernels = [part for kernel in plan.kernels for part in machine.with_prepack(kernel)]
    mark_constants(plan, kernels)
    is_early = [can_fold(kernel) and all(b.is_constant for b in kernel.writes() - {FAULT}) for kernel in kernels]
    early, late = ([kernel for kernel, flag in zip(kernels, is_early) if flag == when] for when in (True, False))
    names = named(given, early, machine.folding.cache_key) if given or early else {}
    last = _last_uses(early, names)
    _gather_from_copies(late, names, last)

    read = {buffer: names[buffer] for kernel in late for buffer in kernel.buffers() if buffer.is_constant}
    wanted = {name: buffer for buffer, name in read.items()}
    fetcher = functools.partial(_fetcher, names=names, last=last if machine.device == HOST else {})
    standing: dict[Value, View] = {}  # what each constant is held as from now on
    for value, (captured, view) in plan.constants.items():
        may_go = evaluate(captured.buffer.nbytes) >= SMALL and device_of(held[captured.buffer]) == machine.device
        if options := [each for each in (view, captured) if may_go and fetcher(names[each.buffer], wanted)]:
            standing[value] = options[0]
        elif view is not captured:
            standing[value], wanted[names[view.buffer]] = view, view.buffer

    owned = {names[b]: given[b] for b, x in held.items() if not isinstance(x, Fetched)}
    found = {name: _shared.get(name, owned.get(name)) for name in wanted}
    found |= _made({name: wanted[name] for name, data in found.items() if data is None}, given, early, machine)
    _shared.update(found)
    for value, view in standing.items():
        fetch = None if (name := names[view.buffer]) in found else fetcher(name, found)
        data = Fetched(view.desc, fetch) if fetch else Memory(view.desc, found[name])
        for constants in graph.constants, plan.graph.constants:
            constants |= {value: data} if value in constants else {}
    return late, {buffer: found[name] for buffer, name in read.items()}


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


def _made(
    missing: Mapping[bytes, Buffer], given: Mapping[Buffer, Any], early: Sequence[Kernel], machine: Machine
) -> dict[bytes, Any]:
    """Runs only the kernels that these need, and those that check something."""
    made = dict(zip(missing.values(), machine.constants([evaluate(buffer.nbytes) for buffer in missing.values()])))
    for buffer in made.keys() & given.keys():  # its bytes are another's
        made[buffer][:] = given[buffer]
    needed, kernels = {FAULT, *made}, list[Kernel]()
    for kernel in reversed(early):
        if not needed.isdisjoint(kernel.writes()):
            needed |= kernel.reads()
            kernels.append(kernel)
    if kernels:
        machine.folding.executable(kernels[::-1], [], {**given, **made}).bind({}, machine.threads()).run_checked([])
    return dict(zip(missing, made.values()))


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
