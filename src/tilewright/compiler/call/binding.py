"""The long way to take a call's arrays, on any engine: it says what is wrong with them, or which must be converted.

The outcome holds for every later call with the same layouts.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tilewright.compiler.call.interface import Interface
from tilewright.core.arrays import is_addressable, overlaps_itself
from tilewright.core.desc import Desc
from tilewright.core.dims import Dim, Sizes, Symbol, Symbolic, evaluate
from tilewright.core.errors import InvalidArgument, invalid
from tilewright.core.memory import Data, Memory, desc_of, is_own_memory, overlap

Pairs = Sequence[tuple[int, int]]


class Binding(NamedTuple):
    sizes: Sizes
    descs: list[Desc]  # what the kernels take: the inputs, then the outputs
    fits: list[bool]  # whether each came laid out that way
    unseen: Pairs = ()  # of written arrays, whose overlap the runner would miss since it gets a copy of one
    has_memory: bool = False  # whether an input came as a Memory
    for_torch: bool = False  # whether the call has tensors, so that its results are tensors


class Binder:
    def __init__(self, interface: Interface, copies_all: bool) -> None:
        """With `copies_all`, the engine works on copies of the arrays, and so sees no overlap between them."""
        self.interface, self.signature, self._copies_all = interface, interface.signature, copies_all

    def bind(self, data: Sequence[Data], bounds: Sizes) -> Binding:
        """`data` has the inputs, and then `out` if the caller gave one."""
        places = self.signature.places
        given = [*map(desc_of, data, places), *[None] * (len(places) - len(data))]
        binding = _bind(self.interface, given, dict(bounds))
        return binding._replace(
            unseen=self._check_written(data, binding.fits), has_memory=any(map(is_own_memory, data))
        )

    def run_if_apart(self, pairs: Pairs, run: Callable[[list[Data]], list[Data]], data: list[Data]) -> list[Data]:
        for a, b in pairs:
            if overlap(data[a], data[b]):
                raise written_twice(self.signature.places[a], self.signature.places[b])
        return run(data)

    def _check_written(self, data: Sequence[Data], fits: Sequence[bool]) -> Pairs:
        """Returns the pairs that each call must compare. An input that is handed back may lie in its own `out`."""
        same, count, firsts = self.interface.firsts, self.interface.count, dict[int, int]()
        written = [*self.interface.written, *range(count, len(data))]
        copied = []
        for number in written:
            item = data[number]
            if item.desc.overlaps_itself if isinstance(item, Memory) else overlaps_itself(item):
                expected = "strides that give each element a place of its own"
                layout = item.desc if isinstance(item, Memory) else f"strides of {item.strides} bytes"
                raise invalid(self.signature.places[number], expected, layout)
            is_taken = not self._copies_all and fits[number] and (isinstance(item, Memory) or is_addressable(item))
            if firsts.setdefault(same[number], number) != number or not is_taken:
                copied.append(number)
        pairs = {(min(a, b), max(a, b)) for a in copied for b in written if a != b}
        return sorted((a, b) for a, b in pairs if a >= count or same[a] != same[b])


def written_twice(first: str, second: str) -> InvalidArgument:
    other = first.partition(": ")[2]
    return InvalidArgument(f"{second}: expected memory of its own, got some of {other}, which is written too")


def _require(gaps: Iterable[tuple[Dim, str]], sizes: Sizes) -> None:
    for gap, message in gaps:
        if evaluate(gap, sizes) < 0:
            values = ", ".join(f"{symbol.name} = {size}" for symbol, size in sizes.items() if " " not in symbol.name)
            raise InvalidArgument(f"{message}, where {values}")


def _bind(interface: Interface, given: Sequence[Desc | None], sizes: dict[Symbol, int]) -> Binding:
    signature, count = interface.signature, interface.count
    declared = [*signature.graph.inputs.values(), *interface.descs[count:]]
    for name, want, got in zip(signature.places, declared, given):
        if got and got.ndim != want.ndim:
            raise invalid(name, f"shape {want.shape}", got.shape)
    for want, got in zip(declared[:count], given):
        for dim, size in zip(want.shape, got.shape if got else ()):
            if isinstance(dim, Symbolic) and dim.symbol:
                sizes.setdefault(dim.symbol, evaluate(size))
    for planned, want, got in zip(interface.descs[:count], declared, given):
        sizes |= _open_strides(planned, want.at(sizes), got or want, sizes)
    descs = [desc.at(sizes) for desc in interface.descs]
    checks = [functools.partial(_fits, *parts) for parts in zip(signature.places, declared, descs, given)]
    fits = [check() for check in checks[:count]]
    _require(interface.gaps.items(), sizes)
    fits += [check() for check in checks[count:]]

    for number, name, want, got, is_fit in zip(range(count), signature.places, descs, given, fits):
        if number in interface.written and not is_fit:
            raise invalid(name, f"the layout {want}, since the program writes to it", got)
        if not is_fit and want.overlaps_itself:
            raise invalid(name, f"the layout {want}, which repeats elements, so no other converts to it", got)
    return Binding(sizes, descs, fits)


def _open_strides(planned: Desc, declared: Desc, got: Desc, known: Sizes) -> dict[Symbol, int]:
    """The caller's, unless the data must be converted anyway."""
    names = [s.symbol if isinstance(s, Symbolic) and s.symbol not in known else None for s in planned.strides]
    axes = zip(names, declared.strides, got.strides, got.shape)
    is_usable = got.is_array and got.dtype is planned.dtype and all(name or a == b or n == 1 for name, a, b, n in axes)
    return {name: evaluate(stride) for name, stride in zip(names, (got if is_usable else declared).strides) if name}


def _fits(name: str, declared: Desc, want: Desc, got: Desc | None) -> bool:
    """Refuses another shape or type."""
    if got is None:
        return False
    if got.shape != want.shape:
        here = "" if declared.shape == want.shape else f", which is {want.shape} in this call"
        raise invalid(name, f"shape {declared.shape}{here}", got.shape)
    if got.dtype.logical is not want.dtype.logical:
        raise invalid(name, f"type {want.dtype.logical}", got.dtype.logical)
    return got.dtype is want.dtype and want.same_layout(got)
