"""Sequences and optionals, which never leave a model. A sequence is a Tensor of a list, `Rows` or `Ragged`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.core.dims import Symbolic, is_static
from tilewright.core.errors import invalid
from tilewright.onnx.bounds import assume_equal, assume_natural, minimum
from tilewright.onnx.control import ragged
from tilewright.onnx.dependence import Undetermined
from tilewright.onnx.node import Node, operator, read_axis
from tilewright.onnx.values import BOOL, INT64, Ragged, Rows, Tensor, is_sequence
from tilewright.ops.shapes import indexed, joined, split


def stacked(node: Node, parts: Sequence[Tensor], axis: int) -> Tensor:
    axis = read_axis(axis, parts[0].data.ndim + 1)
    return Tensor(tw.concat([indexed(node.scope.traced(x), axis, None) for x in parts], axis), parts[0].dtype)


def whole(node: Node, sequence: Tensor) -> Tensor:
    """Its items along a new first axis."""
    if isinstance(rows := sequence.data, list):
        return stacked(node, rows, 0)
    if isinstance(rows, Ragged):
        return Tensor(ragged.stack(rows), sequence.dtype)
    if rows.array is None:
        raise Undetermined
    return Tensor(joined([rows.array, *(node.scope.traced(x)[None] for x in rows.appended)], 0), sequence.dtype)


def _sequence(node: Node, place: int = 0) -> Tensor:
    if not is_sequence(sequence := node.tensor(place)):
        raise tw.InvalidArgument(f"input {place}: expected a sequence, got a tensor")
    return sequence


def items(node: Node, place: int = 0) -> list[Tensor]:
    if isinstance((sequence := _sequence(node, place)).data, list):
        return list(sequence.data)
    node.scope.spend(count := node.static([_count(sequence)])[0])
    return [_at(node, sequence, number) for number in range(count)]


def _count(sequence: Tensor) -> Any:
    if isinstance(rows := sequence.data, list):
        return len(rows)
    if rows.array is None:
        raise Undetermined
    return rows.array.shape[0] + (len(rows.appended) if isinstance(rows, Rows) else 0)


def _at(node: Node, sequence: Tensor, position: Any) -> Tensor:
    if isinstance(sequence.data, Ragged):
        return Tensor(ragged.item(sequence.data, position), sequence.dtype)
    x, dtype = whole(node, sequence)
    return Tensor(x[position], dtype)


@operator("SequenceEmpty", "SequenceConstruct")
def _construct(node: Node) -> Tensor:
    node.ignore("dtype")  # each item has its own
    return Tensor(node.tensors(), INT64)


@operator("SequenceAt")
def _item(node: Node) -> Tensor:
    sequence, [position] = _sequence(node), node.integers(1)
    if isinstance(sequence.data, list) and (
        isinstance(position, int) or len({x.data.ndim for x in sequence.data}) != 1
    ):
        return items(node)[node.static(node.elements(1))[0]]
    if isinstance(sequence.data, list) and not are_alike(sequence.data):
        sequence = ragged.ragged(sequence)
    return _at(node, sequence, node[1].reshape(()) if isinstance(position, Symbolic) else position)


def are_alike(parts: Sequence[Tensor]) -> bool:
    return len({tuple(x.data.shape) for x in parts}) == 1


@operator("SequenceLength")
def _length(node: Node) -> Tensor:
    return Tensor(np.array(_count(_sequence(node)), object), INT64)


@operator("SequenceInsert")
def _insert(node: Node) -> Tensor:
    sequence, item = _sequence(node), node.tensor(1)
    is_appended = isinstance(rows := sequence.data, Rows) and not node.has(2)
    if is_appended and (rows.array is None or item.data.shape == rows.array.shape[1:]):
        return Tensor(replace(rows, appended=(*rows.appended, item)), item.dtype)
    if isinstance(_count(sequence), Symbolic) and item.data.ndim == rows.array.ndim - 1:
        sequence = ragged.ragged(sequence)
        return ragged.inserted(sequence, item, *node.integers(2)) if node.has(2) else ragged.appended(sequence, item)
    found = items(node)
    [position] = node.static(node.elements(2)) if node.has(2) else [len(found)]
    if abs(position) > len(found):
        raise invalid("position", f"from {-len(found)} to {len(found)}", position)
    found.insert(position, item)
    return Tensor(found, INT64)


@operator("SequenceErase")
def _erase(node: Node) -> Tensor:
    if isinstance(_count(sequence := _sequence(node)), Symbolic):
        return ragged.erased(ragged.ragged(sequence), *node.integers(1) if node.has(1) else [-1])
    found = items(node)
    del found[node.static(node.elements(1))[0] if node.has(1) else -1]
    return Tensor(found, INT64)


@operator("ConcatFromSequence")
def _join(node: Node) -> Tensor:
    sequence, axis, is_new = _sequence(node), node.attribute("axis"), node.get("new_axis")
    if isinstance(parts := sequence.data, list):
        return (
            stacked(node, parts, axis)
            if is_new
            else Tensor(tw.concat([*map(node.scope.traced, parts)], axis), parts[0].dtype)
        )
    if isinstance(parts, Ragged) and not is_new:
        return Tensor(ragged.concatenated(parts, read_axis(axis, parts.array.ndim - 1)), sequence.dtype)
    x: Any = whole(node, sequence).data
    x = np.moveaxis(x, 0, axis := read_axis(axis, x.ndim - (not is_new)))
    before, after = x.shape[:axis], x.shape[axis + 2 :]
    return Tensor(x if is_new else x.reshape(*before, x.shape[axis] * x.shape[axis + 1], *after), sequence.dtype)


@operator("SplitToSequence")
def _split_to_sequence(node: Node) -> Tensor:
    x, lengths = node[0], node.sizes(1) if node.has(1) else [1]
    axis, keeps = node.axis(x.ndim), node.get("keepdims")
    if not node.has(1) or node.raw(1).ndim == 0:
        if lengths == [1]:  # ONNX Runtime heeds `keepdims` beside a `split` of 1 too, and torch's exports count on it
            x = np.moveaxis(x, axis, 0)
            return Tensor(Rows(indexed(x, axis + 1, None) if keeps else x), node.dtype())
        if not is_static(extent := x.shape[axis], each := lengths[0]):
            assume_natural(each - minimum(extent, 1))
            return Tensor(ragged.chunks(x, axis, each), node.dtype())
        node.scope.spend(len(starts := range(0, extent, each)))
        lengths = [min(each, extent - start) for start in starts]
    else:
        assume_natural(*lengths)
        assume_equal(sum(lengths), x.shape[axis], "the sum of the lengths")
    return Tensor([Tensor(part, node.dtype()) for part in split(x, axis, lengths)], INT64)


@operator("SequenceMap")
def _map(node: Node) -> tuple[Tensor, ...]:
    body, given, count = node.attribute("body"), node.tensors(), len(items(node))
    columns = [items(node, place) if is_sequence(x) else [x] * count for place, x in enumerate(given)]
    rows = [node.scope.run(body, row) for row in zip(*columns, strict=True)]
    return tuple(Tensor([row[place] for row in rows], INT64) for place in range(len(body.outputs)))


# An optional is what it holds. An empty one is None, like an input that is left out.


@operator("Optional", "OptionalGetElement")
def _held(node: Node) -> tuple[Tensor | None]:
    node.ignore("type")  # what it holds has its own
    return (node.tensor(0) if node.has(0) or node.kind != "Optional" else None,)


@operator("OptionalHasElement")
def _holds(node: Node) -> Tensor:
    node.ignore(0)
    return Tensor(np.array(node.has(0)), BOOL)
