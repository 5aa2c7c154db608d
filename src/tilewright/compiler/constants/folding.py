"""Running once, at compile time, the kernels that read nothing but constants."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from tilewright.compiler.constants.copies import Copy, as_copy, gathering_from
from tilewright.compiler.constants.names import named
from tilewright.compiler.lower import Plan
from tilewright.compiler.passes.kernel.folding import can_fold, mark_constants
from tilewright.core.devices import HOST
from tilewright.core.dims import evaluate
from tilewright.core.memory import Fetched, Memory, bytes_of, device_of, moved
from tilewright.engine.machine import Machine
from tilewright.kernels.formula import Buffer
from tilewright.kernels.plan import FAULT, Kernel
from tilewright.primitives.base.graph import Graph

SMALL = 1024  # bytes, below which a second copy takes less room than the way to do without it
Names: TypeAlias = Mapping[Buffer, bytes]
Copies: TypeAlias = Mapping[bytes, Sequence[tuple[Copy, Buffer]]]  # those of each name, and where they go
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
    copies = _copies(early, names)
    _gather_from_copies(late, names, copies)

    packed = {value: view for value, (captured, view) in plan.constants.items() if view is not captured}
    read = [buffer for kernel in late for buffer in kernel.buffers() if buffer.is_constant]
    wanted = {names[buffer]: buffer for buffer in (*read, *(view.buffer for view in packed.values()))}
    owned = {names[b]: given[b] for b, x in held.items() if not isinstance(x, Fetched)}
    found = {name: _shared.get(name, owned.get(name)) for name in wanted}
    found |= _made({name: wanted[name] for name, data in found.items() if data is None}, given, early, machine)
    _shared.update(found)

    for value, (captured, view) in plan.constants.items():
        name, data, standing = names[captured.buffer], held[captured.buffer], None
        if evaluate(captured.buffer.nbytes) >= SMALL and name in found and device_of(data) == machine.device:
            standing = Memory(captured.desc, found[name])
        elif value in packed:
            standing = Memory(view.desc, found[names[view.buffer]])
        elif evaluate(captured.buffer.nbytes) >= SMALL and machine.device == HOST:
            standing = (fetch := _fetcher(name, found, names, copies)) and Fetched(captured.desc, fetch)
        for constants in graph.constants, plan.graph.constants:
            if standing and value in constants:
                constants[value] = standing
    return late, {buffer: found[names[buffer]] for buffer in read}


def _copies(early: Sequence[Kernel], names: Names) -> Copies:
    """Those that show the last state of their source, and that nothing overwrites."""
    copies, later = defaultdict[bytes, list[tuple[Copy, Buffer]]](list), set[Buffer]()
    for kernel in reversed(early):
        if (copy := as_copy(kernel)) and later.isdisjoint(buffers := kernel.buffers()) and len(buffers) == 2:
            [source], [target] = kernel.reads(), kernel.writes()
            copies[names[source]].append((copy, target))
        later |= kernel.writes()
    return dict(copies)


def _gather_from_copies(late: list[Kernel], names: Names, copies: Copies) -> None:
    """So an embedding table needs no place beside the packed weights that are tied to it."""
    readers = defaultdict[Buffer, list[int]](list)
    for number, kernel in enumerate(late):
        for buffer in kernel.reads():
            readers[buffer].append(number)
    for source, numbers in readers.items():
        for copy, target in copies.get(names.get(source, b""), ()):
            if target in readers and (changed := gathering_from(copy, source, target, [late[n] for n in numbers])):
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


def _fetcher(name: bytes, found: Mapping[bytes, Any], names: Names, copies: Copies) -> Callable[[], Any] | None:
    """How to get those bytes back from what the program holds, if copies alone lead there."""
    if name in found:
        return functools.partial(bytes_of, found[name])
    for copy, target in copies.get(name, ()):
        if fetch := _fetcher(names[target], found, names, copies):
            return functools.partial(_undone, copy, fetch)
    return None


def _undone(copy: Copy, fetch: Callable[[], Any]) -> Any:
    return copy.undone(fetch())
