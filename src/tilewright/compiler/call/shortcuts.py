"""The quick way to take a call's arrays: the runner checks them, and binds their sizes if those are new."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright.compiler.call.binding import Binding
from tilewright.compiler.call.interface import Interface
from tilewright.compiler.tracing import resizing
from tilewright.core import tensors
from tilewright.core.arrays import expect_to_free
from tilewright.core.desc import Desc
from tilewright.core.devices import HOST
from tilewright.core.dims import Sizes, Symbol, symbols, variable
from tilewright.core.errors import Error
from tilewright.core.memory import is_number, is_own_memory
from tilewright.core.tree import flattener, refill
from tilewright.engine.machine import DONE, Bound, Machine, Runnable
from tilewright.primitives.base.graph import Value

RECENT_BYTES = 1 << 18  # of bindings that a program keeps. A large one binds in a small part of a call's time.
# From a call's arguments and `out` to its result, or to None if they must take the long way.
Shortcut = Callable[[tuple[Any, ...], Any], Any]
NOTHING = object()  # what one gives for a function that returns None


class _State(NamedTuple):
    """For one set of sizes."""

    fits: Callable[[Sequence[Any]], bool]
    run: Callable[[Sequence[Any]], int]
    allocators: list[Callable[[], Any]]  # of the new results


def shortcut(interface: Interface, machine: Machine, runnable: Runnable, binding: Binding, bound: Bound) -> Shortcut:
    signature, count, model = interface.signature, interface.count, interface.signature.outputs
    places = interface.positions[count:]
    sizing = _Sizing(interface, machine, runnable, binding)
    state, has_one_result = sizing.state(bound, sizing.allocators(binding.sizes)), isinstance(signature.outputs, Value)
    if has_one_result:
        quick = _to_new_result(sizing, state) if places[0] >= count else _to_input(sizing, state, places[0])
    else:
        quick = _to_results(sizing, state, places)
    if binding.for_torch:
        quick = functools.partial(_with_tensors, interface.written, quick)
    if interface.trimming:
        quick = functools.partial(_new_results, interface.trimming.trim, quick)
    elif not places:
        quick = functools.partial(_new_results, lambda _: NOTHING if model is None else refill(model, ()), quick)
    elif not has_one_result:
        is_flat = type(model) in (tuple, list) and all(isinstance(item, Value) for item in model)
        build = type(model) if is_flat else functools.partial(refill, model)
        quick = functools.partial(_nested, flattener(model, lambda _: None), build, quick)
    # An input is handed back as it came.
    unwrap = _unwrapped if binding.has_memory and min(places, default=count) >= count else None
    if not unwrap and all(isinstance(nest, Value) and not nest.is_weak for nest in signature.inputs):
        return quick
    return functools.partial(_flattened, flattener(signature.inputs, lambda x: _boxed if x.is_weak else unwrap), quick)


class _Sizing:
    def __init__(self, interface: Interface, machine: Machine, runnable: Runnable, binding: Binding) -> None:
        self.count, self.machine, self.runnable, self.for_torch = interface.count, machine, runnable, binding.for_torch
        self.capacities = {symbol: binding.sizes[symbol] for symbol in interface.least_capacities}
        self.is_open, self.held = bool(binding.sizes), 0
        self.recent: dict[tuple[int, tuple[int, ...]], _State] = {}  # by threads and sizes
        kinds: dict[Desc, int] = {}  # a decoder's results are mostly alike, but for the names of their sizes
        self.results = []
        for desc in (interface.descs[n] for n in interface.distinct[self.count :]):
            own = sorted(symbols([*desc.shape, *desc.strides]))
            kind = resizing.resized(desc, {symbol: variable(Symbol(str(n))) for n, symbol in enumerate(own)}, {})
            self.results.append((desc, kinds.setdefault(kind, len(kinds)), own))
        self.lend = None if not self.for_torch else tensors.capsules() if machine.device == HOST else tensors.ordinary

    def allocators(self, sizes: Sizes) -> list[Callable[[], Any]]:
        made, each, nbytes = dict[tuple[int, ...], tuple[Callable[[], Any], int]](), [], 0
        for desc, kind, own in self.results:
            if (key := (kind, *[sizes[symbol] for symbol in own])) not in made:
                made[key] = self.machine.allocator(sized := desc.at(sizes), self.for_torch), sized.nbytes
            each.append(made[key][0])
            nbytes += made[key][1]
        if len(each) > 2:
            expect_to_free(nbytes)
        return each

    def state(self, bound: Bound, each: list[Callable[[], Any]]) -> _State:
        if lend := self.lend:
            return _State(lambda arrays: bound.fits(lend(arrays)), lambda arrays: bound.run(lend(arrays)), each)
        return _State(bound.fits, bound.run, each)

    def state_for(self, inputs: Sequence[Any]) -> _State | None:
        if not self.is_open or len(inputs) != self.count:
            return None
        if (values := self.runnable.solve(self.lend(inputs) if self.lend else inputs)) is None:
            return None
        if (state := self.recent.get(key := (threads := self.machine.threads(), values))) is None:
            if self.held > RECENT_BYTES:
                self.recent, self.held = {}, 0
            sizes = dict(zip(self.runnable.symbols, values)) | self.capacities
            try:
                allocators = self.allocators(sizes)  # first, since they refuse a result that is too large
                bound = self.runnable.bind(sizes, threads)
            except Error:  # the long way says why, in order
                return None
            state = self.recent[key] = self.state(bound, allocators)
            self.held += bound.nbytes + 1024
        return state if state.fits(inputs) else None


def _to_new_result(sizing: _Sizing, state: _State) -> Shortcut:
    """For the smallest calls, which it spares a look at the sizes. Threads may race, since the runner checks it all."""
    _, run, [allocate] = state

    def shortcut(arrays: tuple[Any, ...], out: Any) -> Any:
        nonlocal run, allocate
        result = allocate() if out is None else out
        if run((*arrays, result)) == DONE:
            return result
        if not (resized := sizing.state_for(arrays)):
            return None
        _, run, [allocate] = resized
        del result  # so that the next can have its memory
        result = allocate() if out is None else out
        return result if run((*arrays, result)) == DONE else None

    return shortcut


def _to_results(sizing: _Sizing, latest: _State, places: list[int]) -> Shortcut:
    """Its `out` and its result are lists."""
    count, looks_first = sizing.count, sizing.is_open and len(places) > 2  # before it allocates them all
    are_distinct = places == [*range(count, count + len(places))]  # from the inputs, and from each other

    def shortcut(arrays: tuple[Any, ...], out: list[Any] | None) -> Any:
        nonlocal latest
        if len(arrays) != count or not (out is None or are_distinct):
            return None
        if not looks_first or latest.fits(arrays):
            taken = (*arrays, *(out or [allocate() for allocate in latest.allocators]))
            if latest.run(taken) == DONE:
                return out or [taken[place] for place in places]
            del taken  # so that the next results can have their memory
        if not (resized := sizing.state_for(arrays)):
            return None
        _, run, allocators = latest = resized
        taken = (*arrays, *(out or [allocate() for allocate in allocators]))
        return (out or [taken[place] for place in places]) if run(taken) == DONE else None

    return shortcut


def _to_input(sizing: _Sizing, state: _State, place: int) -> Shortcut:
    """The one result is an input, written in place."""
    run = state.run

    def shortcut(arrays: tuple[Any, ...], out: Any) -> Any:
        nonlocal run
        if out is not None:
            return None
        if run(arrays) == DONE:
            return arrays[place]
        if not (resized := sizing.state_for(arrays)):
            return None
        run = resized.run
        return arrays[place] if run(arrays) == DONE else None

    return shortcut


def _flattened(flatten: Callable[..., bool], shortcut: Shortcut, arrays: tuple[Any, ...], out: Any) -> Any:
    found: list[Any] = []
    return shortcut(tuple(found), out) if flatten(arrays, found) else None


def _nested(
    flatten: Callable[..., bool], build: Callable[..., Any], shortcut: Shortcut, arrays: tuple[Any, ...], out: Any
) -> Any:
    if out is None:
        return (results := shortcut(arrays, None)) and build(results)
    found: list[Any] = []
    return out if flatten(out, found) and shortcut(arrays, found) else None


def _new_results(build: Callable[[list[Any]], Any], shortcut: Shortcut, arrays: tuple[Any, ...], out: Any) -> Any:
    return None if out is not None or (results := shortcut(arrays, None)) is None else build(results)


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


def _unwrapped(item: Any) -> Any:
    return item._opaque if is_own_memory(item) and item.desc.is_array else item
