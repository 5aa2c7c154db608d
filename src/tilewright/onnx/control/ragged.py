"""Sequences of any length whose items differ in shape, as two arrays, which branches and loops can carry."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.core.dims import Dim, Shape, ceil_div
from tilewright.onnx import bounds, values
from tilewright.onnx.arguments import Type, carrier
from tilewright.onnx.control.loops import Body, Loop, Turn
from tilewright.onnx.dependence import Undetermined
from tilewright.onnx.values import INT64, Ragged, Rows, Tensor, is_sequence
from tilewright.ops.tracing import guarded


def ragged(sequence: Tensor, like: Tensor | None = None) -> Tensor:
    """An empty list has no rank or type, and takes those of the sequence `like`."""
    if isinstance(data := sequence.data, Ragged):
        return sequence
    if isinstance(data, Rows) and data.array is not None:
        shapes = tw.broadcast_to(_vector(data.array.shape[1:]), (data.array.shape[0], data.array.ndim - 1))
        return functools.reduce(appended, data.appended, Tensor(Ragged(data.array, shapes), sequence.dtype))
    if not isinstance(data, list) or not (kind := _kind(sequence) or (like and _kind(like))):
        raise Undetermined
    return functools.reduce(appended, data, _empty(*kind))


def _kind(sequence: Tensor) -> tuple[int, Type] | None:
    """The rank and the type of its items, if it says."""
    if isinstance(data := sequence.data, list):
        return (data[0].data.ndim, data[0].dtype) if data else None
    return None if getattr(data, "array", None) is None else (data.array.ndim - 1, sequence.dtype)


def _empty(rank: int, dtype: Type) -> Tensor:
    array = tw.broadcast_to(0, (0,) * (rank + 1), dtype=carrier(dtype))
    return Tensor(Ragged(array, tw.broadcast_to(0, (0, rank), dtype="s64")), dtype)


def _vector(shape: Shape) -> Any:
    return values.traced(values.simplified(np.array(shape, object), INT64))


def appended(sequence: Tensor, item: Tensor) -> Tensor:
    rows, x = sequence.data, values.traced(item)[None]
    if x.ndim != rows.array.ndim:
        raise Undetermined
    room = [*map(bounds.maximum, rows.array.shape[1:], x.shape[1:])]
    padded = (tw.pad(a, [(0, 0), *((0, most - n) for most, n in zip(room, a.shape[1:]))]) for a in (rows.array, x))
    shapes = tw.concat([rows.shapes, _vector(x.shape[1:])[None]], 0)
    return Tensor(Ragged(tw.concat([*padded], 0), shapes), sequence.dtype)


def inserted(sequence: Tensor, item: Tensor, position: Any) -> Tensor:
    longer, count = appended(sequence, item), sequence.data.array.shape[0]
    places, own = tw.iota(count + 1), _place(position, count, count)
    return _taken(longer, tw.select(places == own, count, places - (places > own)))


def erased(sequence: Tensor, position: Any) -> Tensor:
    places = tw.iota(bounds.maximum((count := sequence.data.array.shape[0]) - 1, 0))
    return _taken(sequence, places + (places >= _place(position, count, count - 1)))


def _place(position: Any, count: Dim, last: Dim) -> Any:
    position = tw.broadcast_to(position, (), dtype="s64")
    position = position + (position < 0) * count
    return guarded(position, (position < 0) | (position > last), "run: expected a position within the sequence")


def _taken(sequence: Tensor, order: Any) -> Tensor:
    return of_parts(*(x._replace(data=tw.gather(x.data, order, 0)) for x in parts(sequence)))


def item(rows: Ragged, position: Any) -> Any:
    stops = (size if rows.axis in (None, axis) else None for axis, size in enumerate(rows.shapes[position]))
    return rows.array[position][(*map(slice, stops),)]


def chunks(x: Any, axis: int, length: Any) -> Ragged:
    """The last may be shorter."""
    count = ceil_div(extent := x.shape[axis], length)
    padded = tw.pad(x, [(0, count * length - extent if n == axis else 0) for n in range(x.ndim)])
    array = np.moveaxis(padded.reshape(*x.shape[:axis], count, length, *x.shape[axis + 1 :]), axis, 0)
    lengths = np.minimum(extent - tw.iota(count, dtype="s64") * length, length)
    return Ragged(array, tw.select(tw.iota(x.ndim) == axis, lengths[:, None], _vector(x.shape)), axis)


def stack(rows: Ragged, free: int | None = None) -> Any:
    """Its items along a new first axis. They must have one shape, but for the axis `free`."""
    x = rows.array
    for axis in range(x.ndim - 1):
        if axis != free and rows.axis in (None, axis):
            most = np.max(sizes := rows.shapes[:, axis], initial=0)
            most = guarded(most, np.any(sizes != most), "ConcatFromSequence: expected items whose shapes fit")
            x = x[(*[slice(None)] * (axis + 1), slice(most))]
    return x


def concatenated(rows: Ragged, axis: int) -> Any:
    x = np.moveaxis(stack(rows, axis), 0, axis)
    before, (count, room), after = x.shape[:axis], x.shape[axis : axis + 2], x.shape[axis + 2 :]
    is_used = tw.broadcast_to(tw.iota(room) < rows.shapes[:, axis, None], (count, room)).reshape(count * room)
    return tw.gather(x.reshape(*before, count * room, *after), np.nonzero(is_used)[0], axis)


def parts(sequence: Tensor, like: Tensor | None = None) -> list[Tensor]:
    rows, dtype = ragged(sequence, like)
    return [Tensor(rows.array, dtype), Tensor(rows.shapes, INT64)]


def of_parts(array: Tensor, shapes: Tensor) -> Tensor:
    return Tensor(Ragged(values.traced(array), values.traced(shapes)), array.dtype)


class _Filled(Exception):
    pass


def looped(body: Body, count: Any, condition: Tensor, state: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """A loop that may do anything to the sequences in its state. Each turn copies them."""
    first = [ragged(x) if is_sequence(x) and _kind(x) else x for x in state]

    def flat(tensors: Sequence[Tensor]) -> list[Tensor]:
        found = []
        for place, (old, new) in enumerate(zip(first, tensors, strict=True)):
            if not new or is_sequence(old) != is_sequence(new):
                raise Undetermined
            if isinstance(old.data, list) and (kind := _kind(new)):  # only a turn shows what an empty one will hold
                raise _Filled(place, kind)
            found += parts(new, old) if isinstance(old.data, Ragged) else [] if is_sequence(old) else [new]
        return found

    def nested(tensors: Sequence[Tensor]) -> list[Tensor]:
        rest = iter(tensors)
        return [
            of_parts(next(rest), next(rest)) if isinstance(x.data, Ragged) else x if is_sequence(x) else next(rest)
            for x in first
        ]

    def turn(number: Tensor, goes_on: Tensor, given: Sequence[Tensor]) -> Turn:
        made = body(number, goes_on, nested(given))
        return made._replace(state=flat(made.state))

    while True:
        try:
            last, columns = Loop(turn, count, condition, flat(first)).translated()
            return *nested(last), *columns
        except _Filled as filled:
            place, kind = filled.args
            first[place] = _empty(*kind)
