"""Letting a product or a pool read quantized values as they are stored, where the graph dequantizes them first.

What follows the operation, a quantization included, then becomes its epilogue like any other Map.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tilewright.compiler.autodiff.steps import changed
from tilewright.core.devices import HOST
from tilewright.core.dims import Dim, product
from tilewright.core.dtypes import BF16, F16, F32, DType
from tilewright.core.memory import device_of, moved
from tilewright.core.quantized import Quantized
from tilewright.core.tree import leaves, map_leaves
from tilewright.primitives.base.graph import Graph, Node, Operand, Value, stored
from tilewright.primitives.base.operation import Operation
from tilewright.primitives.conv.conv import Conv, Deconv
from tilewright.primitives.elementwise.quantize import Dequantize
from tilewright.primitives.elementwise.reorder import Reorder
from tilewright.primitives.matmul.matmul import InnerProduct, Matmul
from tilewright.primitives.movement.views import Aliases, Reshape, Transpose, ViewOperation
from tilewright.primitives.windows.pool import Pool

_PRODUCTS = Matmul, InnerProduct, Conv, Deconv


class _Source(NamedTuple):
    quantized: Quantized
    origin: Quantized  # before any view
    casts: frozenset[DType] = frozenset()  # that rounded it on the way


def keep_quantized(graph: Graph) -> Graph:
    aliases, sources, nodes = Aliases(graph.nodes), dict[Value, _Source](), list[Node]()
    for node in graph.nodes:
        operation = node.operation
        if node.result.dtype in (F32, BF16, F16) and operation.is_bare and not node.in_place:
            source = _source(node, sources, nodes)
            if source and aliases.is_never_written(node.result, *leaves(operation).values()):
                sources[node.result] = source
        if sources and type(operation) in (*_PRODUCTS, Pool):
            node = node._replace(operation=_reading(operation, sources, graph))
        nodes.append(node)
    return replace(graph, nodes=nodes)


def _source(node: Node, sources: dict[Value, _Source], nodes: list[Node]) -> _Source | None:
    """What the node's result stands for. Views of the stored values join `nodes`."""
    operation, dtype = node.operation, node.result.dtype
    if isinstance(operation, Dequantize) and isinstance(operation.q, Quantized):
        return _Source(operation.q, operation.q)
    if isinstance(operation, Reorder) and operation.src.shape == node.result.shape:
        src = operation.src
        source = _Source(src, src) if isinstance(src, Quantized) else sources.get(src)
        return source and source._replace(casts=source.casts | {dtype} - {F32})
    if not isinstance(operation, ViewOperation) or (source := sources.get(operation.src)) is None:
        return None
    q = source.quantized

    def viewed(part: Value, _: str) -> Value:
        view, shape = changed(operation, src=part), node.result.shape
        if part is not q.values and product(part.shape) == 1:
            view, shape = Reshape(part, ()), ()
        elif isinstance(operation, Transpose):
            shape = tuple(part.shape[axis] for axis in operation.axes)
        nodes.append(Node(view, Value(shape, part.dtype, part.is_weak)))
        return nodes[-1].result

    if isinstance(operation, Transpose):
        group = q.group and tuple(q.group[axis] for axis in operation.axes)
    elif all(product(part.shape) == 1 for part in (q.scale, q.zero_point) if part is not None):
        group = None
    else:
        return None
    return source._replace(quantized=Quantized(*map_leaves(viewed, (q.values, q.scale, q.zero_point)), group=group))


def _reading(operation: Operation, sources: dict[Value, _Source], graph: Graph) -> Operation:
    reads, origins = {}, {name: getattr(operation, name) for name in operation.operands}
    for name in operation.operands:
        operand = getattr(operation, name)
        if not isinstance(operand, Value) or (source := sources.get(operand)) is None:
            continue
        # Only an operation whose `fpmath` allows that type may skip a cast to it.
        if operation.fpmath != "any" and any(dtype != operation.fpmath for dtype in source.casts):
            continue
        tried = origins | {name: source.origin}
        if name == "bias" or (source.origin.values.dtype.bits <= 8 and not _may_overflow(operation, tried, graph)):
            reads[name], origins = source.quantized, tried
    return changed(operation, **reads)


def _may_overflow(operation: Operation, operands: dict[str, Operand], graph: Graph) -> bool:
    """Whether the sum would change from floats to integers that may not hold it."""
    if not isinstance(operation, _PRODUCTS):
        return False
    factors = operands["src"], operands["weights"]
    if any(isinstance(factor, Value) and factor.dtype.is_float for factor in factors):
        return False
    taps = product(operation.weights.shape[2:])
    k: Dim = operation.src.shape[-1] if isinstance(operation, Matmul) else operation.src.shape[1] * taps
    return not isinstance(k, int) or k * math.prod(_reach(factor, graph) for factor in factors) >= 1 << 31


def _reach(operand: Operand, graph: Graph) -> float:
    """How far a value may lie from its zero point. One that comes at run time is taken to lie among the values."""
    if not (dtype := stored(operand).dtype).is_float and dtype.bits > 8:
        return math.inf
    if not isinstance(operand, Quantized) or operand.zero_point not in graph.constants:
        return 255
    middle = 127.5 if operand.values.dtype.kind == "unsigned" else -0.5
    data = graph.constants[operand.zero_point]
    zero_points = np.asarray(data if device_of(data) == HOST else moved(data, HOST)).astype(float)
    return float(127.5 + abs(zero_points - middle).max(initial=127.5))
