"""Making it cost nothing that run-time sizes may broadcast.

A stretch between two ops would keep them from fusing. Many are idle, since later requirements make the sizes equal.
The others move towards the inputs, as far as all readers of a value ask for the same.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from tilewright.compiler.tracing.equalities import Equalities
from tilewright.compiler.tracing.resizing import resized
from tilewright.core.dims import Shape, Symbol, product, symbols
from tilewright.core.tree import leaves, map_leaves
from tilewright.primitives.base.graph import Graph, Node, Value, needed
from tilewright.primitives.base.indices import replaced
from tilewright.primitives.base.operation import Operation
from tilewright.primitives.control.blocks import Control
from tilewright.primitives.control.sizes import measured
from tilewright.primitives.conv.direct import Convolution
from tilewright.primitives.elementwise.broadcast import Broadcast
from tilewright.primitives.elementwise.eltwise import Binary, Eltwise, Select
from tilewright.primitives.elementwise.quantize import Dequantize, Quantize
from tilewright.primitives.elementwise.reorder import Reorder
from tilewright.primitives.matmul.matmul import Matmul
from tilewright.primitives.movement.concat import Concat
from tilewright.primitives.movement.gather import Gather
from tilewright.primitives.movement.indexing import Span
from tilewright.primitives.movement.strided import Stretch
from tilewright.primitives.movement.views import Aliases, Reshape, Slice, Transpose
from tilewright.primitives.reductions.norm import Norm
from tilewright.primitives.reductions.reduce import ReduceOp
from tilewright.primitives.reductions.softmax import Softmax


def settle_stretches(graph: Graph) -> Graph:
    return _Hoister(_with_equal_sizes(graph)).finish() if _has_stretches(graph.nodes) else graph


def _has_stretches(nodes: Iterable[Node]) -> bool:
    return any(
        isinstance(op, Stretch) or (isinstance(op, Control) and any(_has_stretches(each.nodes) for each in op.blocks))
        for op, *_ in nodes
    )


def _with_equal_sizes(graph: Graph) -> Graph:
    """Sizes that must be equal are written alike. A slice of all of an input gives it those."""
    graph = replace(graph, requirements=[*graph.requirements])
    equalities, nodes = Equalities(graph), []
    equalities.settle()
    values = {value: value for value in (*graph.inputs, *graph.constants)}
    for value in graph.inputs:
        if (shape := tuple(map(equalities.simplified, value.shape))) != value.shape:
            values[value] = replace(value, shape=shape)
            nodes.append(Node(Slice(value, tuple(Span(0, size, 1) for size in shape)), values[value]))
    nodes += resized(needed(graph.nodes, graph.outputs)[0], equalities.simplified, values)
    return replace(graph, nodes=nodes, outputs=[x if x in graph.inputs else values[x] for x in graph.outputs])


class _Hoister:
    """It goes backwards, so that when it comes to a node it knows each shape in which its result is read."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.aliases = graph, Aliases(graph.nodes)
        self.sources: dict[Value, Value] = {}  # of the stretches
        self.wanted = defaultdict[Value, dict[Shape, Value]](dict)
        self.unknown: set[Symbol] = set()  # the sizes that are measured later
        for operation, result, *_ in graph.nodes:
            if isinstance(operation, Stretch) and self.aliases.is_never_written(result):
                self.sources[result] = self.sources.get(operation.src, operation.src)

    def finish(self) -> Graph:
        outputs = [self._read(value, value.shape) for value in self.graph.outputs]
        kept = [self._rewritten(node) for node in reversed(self.graph.nodes) if node.result not in self.sources]
        stretches = {
            view: Node(Stretch(value, shape), view)
            for value, views in self.wanted.items()
            for shape, view in views.items()
            if view is not value
        }
        nodes = []
        for node in reversed(kept):
            nodes += [stretches.pop(value) for value in leaves(node.operation).values() if value in stretches]
            nodes.append(node)
        return replace(self.graph, nodes=[*nodes, *stretches.values()], outputs=outputs)

    def _read(self, value: Value, shape: Shape) -> Value:
        value = self.sources.get(value, value)
        return self.wanted[value].setdefault(shape, value if shape == value.shape else replace(value, shape=shape))

    def _rewritten(self, node: Node) -> Node:
        operation, result = node.operation, node.result
        self.unknown.update(measured([node]))
        shapes, shape = {path: value.shape for path, value in leaves(operation).items()}, result.shape
        for axis, sizes in enumerate(map(set, zip(*self.wanted[result]))):
            size = sizes.pop()
            if sizes or shape[axis] in (1, size) or not self.unknown.isdisjoint(symbols([size])):
                continue
            if self._can_change(node) and (axes := _operand_axes(operation, result.shape, axis)) is not None:
                shape = replaced(shape, axis, size)
                shapes |= {path: replaced(shapes[path], own, size) for path, own in axes.items()}
        operation = map_leaves(lambda value, path: self._read(value, shapes[path]), operation)
        if shape == result.shape:
            return node._replace(operation=operation)
        views = self.wanted.pop(result)
        result = views.get(shape) or replace(result, shape=shape)
        self.wanted[result] = views
        _set_shape(operation, shape)
        return node._replace(operation=operation, result=result, extras=operation.extra_results(result))

    def _can_change(self, node: Node) -> bool:
        operation = node.operation
        is_plain = operation.is_bare and not any(self.wanted[extra] for extra in node.extras)
        return is_plain and self.aliases.is_never_written(node.result, *leaves(operation).values())


def _operand_axes(op: Operation, shape: Shape, axis: int) -> dict[str, int] | None:
    """If the op does the same at each place along this axis of its result: where that is in the operands."""
    operands, back = leaves(op), axis - len(shape)

    def matching(**axes: int) -> dict[str, int] | None:
        """From an axis of these fields, counted from the end. A scale that groups share has none to match."""
        found = {}
        for path, value in operands.items():
            own = axes.get(path.split(".")[1].partition("[")[0])
            if own is not None and len(value.shape) >= -own and value.shape[own] != 1:
                if value.shape[own] != shape[axis]:
                    return None
                found[path] = own + len(value.shape)
        return found

    match op:
        case Eltwise() | Binary() | Select() | Broadcast() | Quantize() | Dequantize() | Reorder(desc=None):
            return matching(**dict.fromkeys(op.operands, back))
        case Softmax() if axis != op.axis:
            return matching(src=back)
        case Norm(kind="layer" | "rms", variance=None) if back != -1:
            return matching(src=back)
        case Concat() if axis != op.axis:
            return matching(srcs=back)
        case ReduceOp() if op.shown[axis] not in op.axis:
            return matching(src=op.shown[axis] - len(op.src.shape))
        case Matmul() if min(len(op.src.shape), len(op.weights.shape)) >= 2:
            names = {-1: ["weights"], -2: ["src"]}.get(back, ["src", "weights"])
            return matching(**dict.fromkeys([*names, "bias"], back))
        case Convolution() if axis == 0:
            return matching(src=back)
        case Gather() if type(op) is Gather and 0 <= axis - op.axis < len(op.indices.shape):
            return matching(indices=axis - op.axis - len(op.indices.shape))
        case Transpose():
            return {".src": op.axes[axis]}
        case Reshape():
            source, run = op.src.shape, (shape[axis], product(shape[:axis]), product(shape[axis + 1 :]))
            runs = [(size, product(source[:n]), product(source[n + 1 :])) for n, size in enumerate(source)]
            return {".src": runs.index(run)} if run in runs else None
        case Slice():
            place = _places(op)[axis]
            own = sum(entry is not None for entry in op.index[:place])
            return {".src": own} if op.index[place] == Span(0, op.src.shape[own], 1) else None
    return None


def _places(op: Slice) -> list[int]:
    """Of the result's axes in the index."""
    return [place for place, entry in enumerate(op.index) if isinstance(entry, Span | None)]


def _set_shape(op: Any, shape: Shape) -> None:
    if isinstance(op, Reshape | Broadcast):
        op.shape = shape
    elif isinstance(op, Slice):
        sizes = dict(zip(_places(op), shape))
        op.index = tuple(e._replace(length=sizes[n]) if isinstance(e, Span) else e for n, e in enumerate(op.index))
