"""A loop of ONNX's as one of the compiler's, whose state keeps its shapes.

An array whose sizes change from turn to turn is carried at the start of a larger one, beside those sizes. Only a turn
shows which do, and what it leaves behind, so the loop is traced again until it has taught nothing new.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

import tilewright as tw
from tilewright.compiler.tracing.control import Draft
from tilewright.compiler.tracing.traced import Traced
from tilewright.core.dims import Dim, Shape, Symbol, Symbolic, extremes, symbols
from tilewright.onnx import bounds, values
from tilewright.onnx.arguments import Type, carrier
from tilewright.onnx.dependence import Undetermined
from tilewright.onnx.values import BOOL, INT64, Rows, Tensor
from tilewright.ops.tracing import current_trace, guarded, size_of

TRUE = Tensor(np.array(True), BOOL)


class Turn(NamedTuple):
    goes_on: Tensor
    state: Sequence[Tensor]
    items: Sequence[Tensor]  # one for each scan output


Body = Callable[[Tensor, Tensor, Sequence[Tensor]], Turn]  # of the turn's number, the condition and the state


class Unsettled(Undetermined):
    """A turn changes a rank in the state. Often only the first does, as when a sum starts as a scalar."""


class _Learned(Exception):
    pass


@dataclass
class _Slot:
    """Where the loop keeps an array."""

    shape: Shape
    dtype: Type
    capacities: dict[int, Symbolic] = field(default_factory=dict)  # of the axes whose sizes change

    @property
    def room(self) -> list[Dim]:
        return [self.capacities.get(axis, size) for axis, size in enumerate(self.shape)]

    def fitted(self, tensor: Tensor) -> tuple[Any, list[Any]]:
        """The array, once it is known to fit, and its sizes that change."""
        x = values.traced(tensor)
        sizes = {axis: tw.broadcast_to(x.shape[axis], (), dtype="s64") for axis in self.capacities}
        shape = [size_of(sizes[axis], self.capacities[axis]) if axis in sizes else n for axis, n in enumerate(x.shape)]
        return x.reshape(shape) if sizes else x, [*sizes.values()]

    def packed(self, tensor: Tensor) -> tuple[Any, list[Any]]:
        x, sizes = self.fitted(tensor)
        return tw.pad(x, [(0, most - size) for most, size in zip(self.room, x.shape)]) if sizes else x, sizes

    def unpacked(self, x: Any, sizes: Sequence[Any], shared: dict[Symbolic, Dim]) -> Tensor:
        """`x` may have further axes in front. Axes that have one capacity have one size, which `shared` gathers."""
        for capacity, size in zip(self.capacities.values(), sizes):
            if capacity not in shared:
                shared[capacity] = size_of(size, capacity)
        stops = {axis: shared[capacity] for axis, capacity in self.capacities.items()}
        return Tensor(x[..., *(slice(stops.get(axis)) for axis in range(len(self.shape)))] if stops else x, self.dtype)


class Loop:
    """`count` is a size, a traced integer or None. A sequence in the state may only be appended to."""

    def __init__(self, body: Body, count: Any, condition: Tensor, state: Sequence[Tensor]) -> None:
        self.body, self.count, self.condition, self.state = body, count, condition, state
        self.slots = {n: _Slot(x.data.shape, x.dtype) for n, x in enumerate(state) if not values.is_sequence(x)}
        self.columns: list[_Slot] = []  # of the scan outputs, and then of what is appended
        self.appended: dict[int, int] = {}  # to each sequence, in a turn
        self.may_stop = count is None or not _is_true(condition)

    def translated(self) -> tuple[list[Tensor], list[Tensor]]:
        """The last state, in which a sequence is only what the turns appended, and the scan outputs."""
        while True:
            draft = Draft(current_trace(), "Loop")
            with contextlib.suppress(_Learned):
                with draft.recording():
                    state, columns = self._attempt()
                break
        draft.inline()
        for place, count in reversed(self.appended.items()):
            parts = [columns.pop() for _ in range(count)][::-1]
            x = tw.concat([part.data[:, None] for part in parts], 1)
            state[place] = Tensor(Rows(x.reshape(x.shape[0] * count, *x.shape[2:])), parts[0].dtype)
        return state, columns

    def _attempt(self) -> tuple[list[Tensor], list[Tensor]]:
        trace, columns, count = current_trace(), self.columns, self.count
        length: Any = 0
        if columns and self.may_stop:
            length = trace.new_capacity()
        elif columns:
            length = size_of(np.maximum(count, 0)) if isinstance(count, Traced) else bounds.maximum(count, 0)
        stacks = [tw.broadcast_to(0, (length, *slot.room), dtype=carrier(slot.dtype)) for slot in columns]
        zero = tw.broadcast_to(0, (), dtype="s64")
        known = trace.known_sizes()

        def turn(state: Any) -> Any:
            number, goes_on, carried, item_sizes = state
            given = [
                Tensor(Rows(None, (), n), x.dtype) if values.is_sequence(x) else x
                for n, x in enumerate(self._state(carried))
            ]
            condition = Tensor(goes_on, BOOL) if self.may_stop else TRUE
            goes, results, items = self.body(Tensor(number, INT64), condition, given)
            items = self._learn(given, Turn(goes, results, items), known)
            # Many at a time, since the run starts again whenever the capacity is too small.
            stop = size_of(np.maximum(number + 1, 64), length) if columns and self.may_stop else None
            sizes = []
            for slot, stack, item, before in zip(columns, stacks, items, item_sizes):
                x, own = slot.fitted(item)
                stack[(slice(stop), *map(slice, x.shape))][number] = x
                message = "Loop: expected a scan output to have the same shape in each turn"
                sizes.append([guarded(new, (new != old) & (number > 0), message) for new, old in zip(own, before)])
            carried = [slot.packed(results[place]) for place, slot in self.slots.items()]
            return number + 1, values.traced(goes).reshape(()) if self.may_stop else goes_on, carried, sizes

        start = [slot.packed(self.state[place]) for place, slot in self.slots.items()]
        unseen = [[_without_turns(x.shape[axis]) for axis in x.capacities] for x in columns]
        first = zero, values.traced(self.condition).reshape(()), start, unseen
        turns, _, carried, item_sizes = tw.while_loop(
            lambda s: s[1] if count is None else s[1] & (s[0] < count), turn, first
        )
        filled = (stack[:turns] if self.may_stop else stack for stack in stacks)
        return self._state(carried), [
            slot.unpacked(x, sizes, {}) for slot, x, sizes in zip(columns, filled, item_sizes)
        ]

    def _state(self, carried: Sequence[Any]) -> list[Tensor]:
        shared: dict[Symbolic, Dim] = {}
        own = {place: slot.unpacked(x, sizes, shared) for (place, slot), (x, sizes) in zip(self.slots.items(), carried)}
        return [own.get(place, x) for place, x in enumerate(self.state)]

    def _learn(self, given: Sequence[Tensor], turn: Turn, known: set[Symbol]) -> list[Tensor]:
        """Returns what the turn leaves behind, if it went as was expected. `known` has the sizes outside the loop."""
        is_news, items = False, [*turn.items]
        if len(turn.state) != len(given):
            raise tw.InvalidArgument(f"expected its body to give {len(given)} values of the state")
        if not self.may_stop and not _is_true(turn.goes_on):
            self.may_stop = is_news = True
        for place, (old, new) in enumerate(zip(given, turn.state)):
            if not new or values.is_sequence(old) != values.is_sequence(new):
                raise Undetermined
            if isinstance(old.data, Rows):
                items += self._appended(place, new.data, known)
            elif new.data.ndim != old.data.ndim:
                raise Unsettled
        is_news |= self._loosen(turn.state)
        shapes = [[n if symbols([n]) <= known else None for n in x.data.shape] for x in items]
        if shapes != [[None if n in x.capacities else size for n, size in enumerate(x.shape)] for x in self.columns]:
            self.columns, is_news = [_Slot(x.data.shape, x.dtype) for x in items], True
            for slot, shape in zip(self.columns, shapes):
                slot.capacities = {n: current_trace().new_capacity() for n, size in enumerate(shape) if size is None}
        if is_news:
            raise _Learned
        return items

    def _loosen(self, state: Sequence[Tensor]) -> bool:
        """Axes that start alike and change alike, as a decoder's caches do, share a capacity. True if any is new."""
        before = [{**slot.capacities} for slot in self.slots.values()]
        chosen: dict[tuple[Dim, Dim], Symbolic] = {}  # by the room so far, and the size after a turn
        for place, slot in self.slots.items():
            for axis, (room, size) in enumerate(zip(slot.room, state[place].data.shape)):
                if axis in slot.capacities or size != room:
                    if (room, size) not in chosen:
                        stays = axis in slot.capacities and room not in chosen.values()
                        chosen[room, size] = slot.capacities[axis] if stays else current_trace().new_capacity()
                    slot.capacities[axis] = chosen[room, size]
        return before != [slot.capacities for slot in self.slots.values()]

    def _appended(self, place: int, sequence: Any, known: set[Symbol]) -> Sequence[Tensor]:
        if not isinstance(sequence, Rows) or sequence.array is not None or sequence.place != place:
            raise Undetermined
        shapes = {tuple(x.data.shape) for x in sequence.appended}
        if len(shapes) > 1 or not all(symbols(shape) <= known for shape in shapes):  # a sequence may be ragged
            raise Undetermined
        self.appended |= {place: len(sequence.appended)} if shapes else {}
        return sequence.appended


def _without_turns(size: Dim) -> Any:
    """What a scan output's size is taken to be if no turn shows it. That of `x[i : i + 1]` is 1."""
    return tw.broadcast_to(int(extremes(size)[1] == 1), (), dtype="s64")


def _is_true(flag: Tensor) -> bool:
    return isinstance(flag.data, np.ndarray) and flag.data.dtype == bool and bool(flag.data.all())
