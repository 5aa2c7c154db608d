"""Sequences and optionals, which never leave a model. A sequence is a Tensor of a list of Tensors, or of `Rows`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.core.dims import Dim, Symbolic
from tilewright.core.errors import invalid
from tilewright.onnx.bounds import assume_equal, assume_natural
from tilewright.onnx.dependence import Undetermined
from tilewright.onnx.node import Node, operator, read_axis
from tilewright.onnx.values import BOOL, INT64, Rows, Tensor, is_sequence
from tilewright.ops.shapes import indexed, joined, split


def stacked(node: Node, parts: Sequence[Tensor], axis: int) -> Tensor:
    axis = read_axis(axis, parts[0].data.ndim + 1)
    return Tensor(tw.concat([indexed(node.scope.traced(x), axis, None) for x in parts], axis), parts[0].dtype)


def whole(node: Node, sequence: Tensor) -> Tensor:
    """Its items along a new first axis."""
    if isinstance(rows := sequence.data, list):
        return stacked(node, rows, 0)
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
    x = whole(node, sequence).data
    node.scope.spend(count := node.static(x.shape[:1])[0])
    return [Tensor(x[number], sequence.dtype) for number in range(count)]


@operator("SequenceEmpty", "SequenceConstruct")
def _construct(node: Node) -> Tensor:
    node.ignore("dtype")  # each item has its own
    return Tensor(node.tensors(), INT64)


@operator("SequenceAt")
def _item(node: Node) -> Tensor:
    sequence, [position] = _sequence(node), node.integers(1)
    if isinstance(sequence.data, list) and (isinstance(position, int) or not _are_alike(sequence.data)):
        return items(node)[node.static(node.known(1).ravel().tolist())[0]]
    x, dtype = whole(node, sequence)
    return Tensor(x[node[1].reshape(()) if isinstance(position, Symbolic) else position], dtype)


def _are_alike(parts: Sequence[Tensor]) -> bool:
    return len({tuple(x.data.shape) for x in parts}) == 1


@operator("SequenceLength")
def _length(node: Node) -> Tensor:
    sequence = _sequence(node)
    count: Dim = len(sequence.data) if isinstance(sequence.data, list) else whole(node, sequence).data.shape[0]
    return Tensor(np.array(count, object), INT64)


@operator("SequenceInsert")
def _insert(node: Node) -> Tensor:
    if isinstance(rows := node.raw(), Rows) and not node.has(2):
        item = node.tensor(1)
        if rows.array is None or item.data.shape == rows.array.shape[1:]:
            return Tensor(replace(rows, appended=(*rows.appended, item)), item.dtype)
    found = items(node)
    [position] = node.static(node.known(2).ravel().tolist()) if node.has(2) else [len(found)]
    if abs(position) > len(found):
        raise invalid("position", f"from {-len(found)} to {len(found)}", position)
    found.insert(position, node.tensor(1))
    return Tensor(found, INT64)


@operator("SequenceErase")
def _erase(node: Node) -> Tensor:
    found = items(node)
    del found[node.static(node.known(1).ravel().tolist())[0] if node.has(1) else -1]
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
        extent, each = node.static([x.shape[axis], *lengths])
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
