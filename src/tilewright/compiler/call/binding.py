"""Checking the arrays of a call against a plan. The outcome holds for every later call with the same layouts."""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from tilewright.compiler.lower import Plan
from tilewright.compiler.tracing.signature import Signature
from tilewright.core.arrays import is_addressable, overlaps_itself
from tilewright.core.desc import Desc
from tilewright.core.dims import Dim, Sizes, Symbol, Symbolic, evaluate, symbols
from tilewright.core.errors import InvalidArgument, invalid
from tilewright.core.memory import Data, Memory, desc_of, layout_of, overlap

AHEAD = 16  # the most positions that are bound before they come
Pairs = Sequence[tuple[int, int]]


class Binding(NamedTuple):
    sizes: Sizes
    descs: list[Desc]  # what the kernels take: the inputs, then the outputs
    fits: list[bool]  # whether each came laid out that way
    unseen: Pairs = ()  # of written arrays, whose overlap the runner would miss since it gets a copy of one
    for_torch: bool = False  # whether the call has tensors, so that its results are tensors


class Binder:
    """Slice bounds that shape no argument, such as a position in a cache, leave the checks of the arrays standing."""

    def __init__(self, signature: Signature, plan: Plan, copies_all: bool) -> None:
        """With `copies_all`, the engine works on copies of the arrays, and so sees no overlap between them."""
        self.signature, self.plan, self._copies_all = signature, plan, copies_all
        self.gaps: dict[Dim, str] = {}  # what must not be negative, and the first message that says so
        for low, high, message in dict.fromkeys((*signature.graph.requirements, *plan.requirements)):
            self.gaps.setdefault(high - low, message)
        descs = (view.desc for view in (*plan.inputs, *plan.outputs) if signature.graph.bounds)
        self._shaping = symbols(dim for desc in descs for dim in (*desc.shape, *(desc.strides or ())))
        self._latest: tuple[Hashable, Binding] | None = None

    def bind(self, data: Sequence[Data], bounds: Sizes) -> Binding:
        """`data` has the inputs, and then `out` if the caller gave one."""
        key = (*map(layout_of, data), *(size for symbol, size in bounds.items() if symbol in self._shaping))
        if (latest := self._latest) and latest[0] == key:
            sizes = {**latest[1].sizes, **bounds}
            _require(self.gaps.items(), sizes)
            return latest[1]._replace(sizes=sizes)
        places = self.signature.places
        binding = _bind(self, [*map(desc_of, data, places), *[None] * (len(places) - len(data))], dict(bounds))
        binding = binding._replace(unseen=self._check_written(data, binding.fits))
        self._latest = key, binding
        return binding

    def run_if_apart(self, pairs: Pairs, run: Callable[[list[Data]], list[Data]], data: list[Data]) -> list[Data]:
        for a, b in pairs:
            if overlap(data[a], data[b]):
                raise written_twice(self.signature.places[a], self.signature.places[b])
        return run(data)

    def _check_written(self, data: Sequence[Data], fits: Sequence[bool]) -> Pairs:
        """Returns the pairs that each call must compare. An input that is handed back may lie in its own `out`."""
        views, count = (*self.plan.inputs, *self.plan.outputs), len(self.plan.inputs)
        written = [n for n in range(len(data)) if n >= count or views[n].buffer in self.plan.overwritten]
        firsts: dict[Hashable, int] = {}
        copied = []
        for number in written:
            item = data[number]
            if item.desc.overlaps_itself if isinstance(item, Memory) else overlaps_itself(item):
                expected = "strides that give each element a place of its own"
                layout = item.desc if isinstance(item, Memory) else f"strides of {item.strides} bytes"
                raise invalid(self.signature.places[number], expected, layout)
            is_taken = not self._copies_all and fits[number] and (isinstance(item, Memory) or is_addressable(item))
            if firsts.setdefault(views[number].buffer, number) != number or not is_taken:
                copied.append(number)
        pairs = {(min(a, b), max(a, b)) for a in copied for b in written if a != b}
        return sorted((a, b) for a, b in pairs if a >= count or views[a].buffer is not views[b].buffer)


def written_twice(first: str, second: str) -> InvalidArgument:
    other = first.partition(": ")[2]
    return InvalidArgument(f"{second}: expected memory of its own, got some of {other}, which is written too")


class Foresight:
    """A decoder's weights sweep Python out of the caches, so binding one position costs as much as the next five."""

    def __init__(self) -> None:
        self._latest: tuple[Hashable, Sizes, int] = None, {}, 0

    def after(self, layouts: Hashable, bounds: Sizes) -> Sequence[Sizes]:
        """The bounds that will follow these, if they have been counting up: more of them, the longer that lasts."""
        earlier_layouts, earlier, count = self._latest
        steps = {symbol: size - earlier.get(symbol, size) for symbol, size in bounds.items()}
        is_counting = layouts == earlier_layouts and {*steps.values()} - {0} == {1}
        count = min(2 * count + 1, AHEAD) if is_counting else 0
        coming = [{symbol: size + n * steps[symbol] for symbol, size in bounds.items()} for n in range(1, count + 1)]
        self._latest = layouts, [bounds, *coming][-1], count
        return coming


def _require(gaps: Iterable[tuple[Dim, str]], sizes: Sizes) -> None:
    for gap, message in gaps:
        if evaluate(gap, sizes) < 0:
            values = ", ".join(f"{symbol.name} = {size}" for symbol, size in sizes.items() if " " not in symbol.name)
            raise InvalidArgument(f"{message}, where {values}")


def _bind(binder: Binder, given: Sequence[Desc | None], sizes: dict[Symbol, int]) -> Binding:
    signature, plan = binder.signature, binder.plan
    count, declared = len(plan.inputs), [*signature.graph.inputs.values(), *(view.desc for view in plan.outputs)]
    for name, want, got in zip(signature.places, declared, given):
        if got and got.ndim != want.ndim:
            raise invalid(name, f"shape {want.shape}", got.shape)
    for want, got in zip(declared[:count], given):
        for dim, size in zip(want.shape, got.shape if got else ()):
            if isinstance(dim, Symbolic) and dim.symbol:
                sizes.setdefault(dim.symbol, evaluate(size))
    for view, want, got in zip(plan.inputs, declared, given):
        sizes |= _open_strides(view.desc, want.at(sizes), got or want, sizes)
    descs = [view.desc.at(sizes) for view in (*plan.inputs, *plan.outputs)]
    checks = [functools.partial(_fits, *parts) for parts in zip(signature.places, declared, descs, given)]
    fits = [check() for check in checks[:count]]
    _require(binder.gaps.items(), sizes)
    fits += [check() for check in checks[count:]]

    for name, view, want, got, is_fit in zip(signature.places, plan.inputs, descs, given, fits):
        if view.buffer in plan.overwritten and not is_fit:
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
