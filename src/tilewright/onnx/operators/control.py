"""Branches and loops. Only the branch that is taken is translated, and a loop is unrolled."""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np

import tilewright as tw
from tilewright.core.errors import invalid
from tilewright.onnx import limits
from tilewright.onnx.node import Node, operator, read_axis
from tilewright.onnx.sizes import assume_equal, assume_natural
from tilewright.onnx.values import INT64, Tensor
from tilewright.ops.shapes import indexed, split

MAX_ITERATIONS = 1024


@operator("If")
def _if(node: Node) -> tuple[Tensor, ...]:
    [condition] = node.sizes(0)
    then, otherwise = node.attribute("then_branch"), node.attribute("else_branch")
    return tuple(node.scope.run(then if condition else otherwise, []))


@operator("Loop")
def _loop(node: Node) -> tuple[Tensor, ...]:
    [count] = node.static(node.sizes(0)) if node.has(0) else [None]
    condition = node.tensor(1) if node.has(1) else Tensor(np.array(True), np.dtype(bool))
    state, scans = node.tensors(2), list[Sequence[Tensor]]()
    body, start = node.attribute("body"), node.scope.spend(0)
    while (count is None or len(scans) < count) and (not node.has(1) or node.scope.known(condition).all()):
        _check_iterations(len(scans) + 1)
        condition, *results = node.scope.run(body, [Tensor(np.array(len(scans)), INT64), condition, *state])
        state = results[: len(state)]
        scans.append(results[len(state) :])
        if len(scans) == 1 and count is not None and count <= MAX_ITERATIONS:  # the others will cost as much
            limits.check_nodes(start + (node.scope.spend(0) - start) * count)
    if not scans and any(node.outputs[len(state) :]):  # only the body knows the shapes of what it would have left
        results = node.scope.run(body, [Tensor(np.array(0), INT64), condition, *state])
        return *state, *(Tensor(node.scope.traced(x)[None][:0], x.dtype) for x in results[1 + len(state) :])
    return *state, *(stacked(node, column, 0) for column in zip(*scans))


@operator("Scan")
def _scan(node: Node) -> tuple[Tensor, ...]:
    if node.opset >= 9:
        return _scanned(node, node.tensors())
    if node.has(0):
        raise tw.Unsupported("the input sequence_lens is not supported")
    rows = zip(*(_unstacked(node, x, 0) for x in node.tensors(1)), strict=True)
    return tuple(stacked(node, column, 0) for column in zip(*(_scanned(node, row) for row in rows)))


def _scanned(node: Node, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    def setting(name: str) -> Iterable[int]:
        return node.get(name) or itertools.repeat(0)

    body, kept = node.attribute("body"), len(inputs) - node.attribute("num_scan_inputs")
    state, scans = inputs[:kept], []
    ways = zip(inputs[kept:], setting("scan_input_axes"), node.get("directions") or setting("scan_input_directions"))
    for items in zip(*(_unstacked(node, x, axis)[:: -1 if is_back else 1] for x, axis, is_back in ways), strict=True):
        results = node.scope.run(body, [*state, *items])
        state = results[:kept]
        scans.append(results[kept:])
    if not scans and any(node.outputs[kept:]):
        raise tw.Unsupported("scan outputs of no iterations are not supported")
    columns = zip(zip(*scans), setting("scan_output_axes"), setting("scan_output_directions"))
    return *state, *(stacked(node, column[:: -1 if is_back else 1], axis) for column, axis, is_back in columns)


def _unstacked(node: Node, tensor: Tensor, axis: int) -> list[Tensor]:
    x = node.scope.traced(tensor)
    axis = read_axis(axis, x.ndim)
    [count] = node.static([x.shape[axis]])
    _check_iterations(count)
    return [Tensor(indexed(x, axis, position), tensor.dtype) for position in range(count)]


def _check_iterations(count: int) -> None:
    if count > MAX_ITERATIONS:
        raise tw.Unsupported(f"a loop of more than {MAX_ITERATIONS} iterations is not supported")


def stacked(node: Node, parts: Sequence[Tensor], axis: int) -> Tensor:
    axis = read_axis(axis, parts[0].data.ndim + 1)
    return Tensor(tw.concat([indexed(node.scope.traced(x), axis, None) for x in parts], axis), parts[0].dtype)


# A sequence is a Tensor whose data is a list of Tensors. It never leaves the model.


def _items(node: Node) -> list[Tensor]:
    if not isinstance(items := node.raw(), list):
        raise tw.InvalidArgument("input 0: expected a sequence, got a tensor")
    return list(items)


@operator("SequenceEmpty", "SequenceConstruct")
def _sequence(node: Node) -> Tensor:
    node.ignore("dtype")  # each item has its own
    return Tensor(node.tensors(), INT64)


@operator("SequenceAt")
def _item(node: Node) -> Tensor:
    return _items(node)[node.static(node.sizes(1))[0]]


@operator("SequenceLength")
def _length(node: Node) -> Tensor:
    return Tensor(np.array(len(_items(node))), INT64)


@operator("SequenceInsert")
def _insert(node: Node) -> Tensor:
    items = _items(node)
    [position] = node.static(node.sizes(2)) if node.has(2) else [len(items)]
    if abs(position) > len(items):
        raise invalid("position", f"from {-len(items)} to {len(items)}", position)
    items.insert(position, node.tensor(1))
    return Tensor(items, INT64)


@operator("SequenceErase")
def _erase(node: Node) -> Tensor:
    items = _items(node)
    del items[node.static(node.sizes(1))[0] if node.has(1) else -1]
    return Tensor(items, INT64)


@operator("ConcatFromSequence")
def _join(node: Node) -> Tensor:
    items, axis = _items(node), node.attribute("axis")
    if node.get("new_axis"):
        return stacked(node, items, axis)
    return Tensor(tw.concat([*map(node.scope.traced, items)], axis), items[0].dtype)


@operator("SplitToSequence")
def _split_to_sequence(node: Node) -> Tensor:
    x, lengths = node[0], node.sizes(1) if node.has(1) else [1]
    axis = node.axis(x.ndim)
    if not node.has(1) or node.raw(1).ndim == 0:
        extent, each = node.static([x.shape[axis], *lengths])
        node.scope.spend(len(starts := range(0, extent, each)))
        lengths = [min(each, extent - start) for start in starts]
    else:
        assume_natural(*lengths)
        assume_equal(sum(lengths), x.shape[axis], "the sum of the lengths")
    keeps = node.get("keepdims") or node.has(1)
    parts = split(x, axis, lengths) if keeps else (indexed(x, axis, n) for n in range(len(lengths)))
    return Tensor([Tensor(part, node.dtype()) for part in parts], INT64)
