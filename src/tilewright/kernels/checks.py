"""Putting a plan's checks before its writes, so that a call that fails has changed nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tilewright.core.dims import Symbol, symbols
from tilewright.kernels.control import Else, End, If, Loop, Measure, Require, While, measured
from tilewright.kernels.formula import Buffer
from tilewright.kernels.plan import FAULT, Kernel
from tilewright.kernels.repeat import groups


@dataclass
class _Uses:
    """Of buffers, and of sizes that depend on the data."""

    reads: set[Buffer | Symbol] = field(default_factory=set)
    writes: set[Buffer | Symbol] = field(default_factory=set)

    def conflicts(self, other: "_Uses") -> bool:
        return bool(self.writes & other.reads or self.writes & other.writes or self.reads & other.writes)

    def add(self, other: "_Uses") -> None:
        self.reads |= other.reads
        self.writes |= other.writes


def checks_first(kernels: Sequence[Kernel], inputs: set[Buffer]) -> list[Kernel]:
    """A check that needs no kernel goes first. Any other goes before the first write to `inputs`, if it can."""
    sizes, written = set(measured(kernels)), {buffer for kernel in kernels for buffer in kernel.writes()}
    return _before_writes(_before_writes(kernels, written - {FAULT}, sizes), inputs, sizes)


def _before_writes(kernels: Sequence[Kernel], targets: set[Buffer], sizes: set[Symbol]) -> list[Kernel]:
    """Each check, with what it needs, goes before the first write to `targets`, unless it depends on such a write.

    A branch or a loop moves as a whole, and no check leaves one.
    """
    if not any(kernel.fault for kernel in kernels) or all(targets.isdisjoint(kernel.writes()) for kernel in kernels):
        return list(kernels)
    units = [_ordered_inside(unit, targets, sizes) for unit in _units(kernels)]
    uses = [_uses(unit, sizes) for unit in units]
    first = next(number for number, own in enumerate(uses) if own.writes & targets)
    waiting, free = _Uses(reads={*targets}), []
    for number, own in enumerate(uses[first:], first):
        if not own.conflicts(waiting):
            free.append(number)
            continue
        if isinstance(units[number][0], Require):  # all that follows relies on it
            break
        waiting.add(own)
        if units[number][0].fault:  # those that read what it checks rely on it
            waiting.writes |= own.reads
    needed, early = _Uses(), set(range(first))
    for number in reversed(free):
        if any(kernel.fault for kernel in units[number]) or uses[number].conflicts(needed):
            needed.add(uses[number])
            early.add(number)
    return [kernel for number in sorted(range(len(units)), key=lambda n: n not in early) for kernel in units[number]]


def _units(kernels: Sequence[Kernel]) -> Iterator[list[Kernel]]:
    """Each branch, loop and Repeat, and each other kernel by itself."""
    start = depth = 0
    for group in groups(kernels):
        depth += isinstance(kernels[group.start], If | Loop) - isinstance(kernels[group.start], End)
        if not depth:
            yield list(kernels[start : group.stop])
            start = group.stop


def _ordered_inside(unit: list[Kernel], targets: set[Buffer], sizes: set[Symbol]) -> list[Kernel]:
    if not isinstance(unit[0], If | Loop):
        return unit
    found, part = unit[:1], list[Kernel]()
    for inner in (*_units(unit[1:-1]), unit[-1:]):
        if isinstance(inner[0], Else | While | End):
            found, part = [*found, *_before_writes(part, targets, sizes), *inner], []
        else:
            part += inner
    return found


def _uses(unit: list[Kernel], sizes: set[Symbol]) -> _Uses:
    uses = _Uses()
    for kernel in unit:
        own = [kernel.gap] if isinstance(kernel, Require) else [kernel.most] if isinstance(kernel, Measure) else []
        uses.reads |= {*kernel.reads(), *(symbols([*kernel.dims(), *own]) & sizes if sizes else ())}
        uses.writes |= {kernel.symbol} if isinstance(kernel, Measure) else {*kernel.writes()} - {FAULT}
    return uses
