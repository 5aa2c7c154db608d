"""Folding a batch norm with given statistics into the layer before it, whose weights are constant.

Low-precision weights would be rounded a second time, so there the norm becomes an epilogue, like any other Map.
"""

from collections import Counter
from dataclasses import replace
from typing import Any

from tilewright.compiler.autodiff.steps import changed
from tilewright.compiler.tracing.trace import Trace
from tilewright.core.dims import evaluate, product
from tilewright.core.dtypes import F32, F64
from tilewright.core.tree import leaves
from tilewright.primitives.base.graph import Graph, Node, Value, needed
from tilewright.primitives.base.post import PostBinary, PostEltwise, PostOp
from tilewright.primitives.conv.conv import Conv, Deconv
from tilewright.primitives.elementwise.eltwise import Binary, Eltwise
from tilewright.primitives.matmul.contraction import Contraction
from tilewright.primitives.matmul.matmul import InnerProduct, Matmul
from tilewright.primitives.movement.views import Aliases, Reshape
from tilewright.primitives.reductions.norm import BatchNorm

# Scaled weights are a second copy, since a pickle needs the first. A sum this long is cheap to scale.
_LONG_SUM = 64


def fold_batch_norms(graph: Graph) -> Graph:
    if not any(isinstance(node.operation, BatchNorm) for node in graph.nodes):
        return graph
    nodes, aliases, trace = needed(graph.nodes, graph.outputs)[0], Aliases(graph.nodes), Trace()
    uses = Counter([*graph.outputs, *(value for node in nodes for value in leaves(node.operation).values())])
    constants, layers = set(graph.constants), dict[Value, Contraction]()
    for node in nodes:
        operation, operands = node.operation, [*leaves(node.operation).values()]
        is_fixed = aliases.is_never_written(node.result, *operands)
        if is_fixed and operands and constants.issuperset(operands):
            constants.add(node.result)
        elif is_fixed and isinstance(operation, Contraction) and operation.is_bare and uses[node.result] == 1:
            parameters = leaves((operation.weights, operation.bias)).values()
            is_wide = isinstance(operation.weights, Value) and operation.weights.dtype is node.result.dtype
            if is_wide and node.result.dtype in (F32, F64) and constants.issuperset(parameters):
                layers[node.result] = operation
        elif isinstance(operation, BatchNorm) and isinstance(operation.src, Value) and operation.src in layers:
            parameters = leaves((operation.scale, operation.shift, operation.mean, operation.variance)).values()
            is_given = operation.variance is not None and constants.issuperset(parameters)
            is_plain = not node.overwritten and operation.dst_scale is None and not any(map(uses.get, node.extras))
            if is_given and is_plain and (layer := _folded(trace, layers[operation.src], operation)):
                node = Node(layer, node.result)
        trace.graph.nodes.append(node)
    return replace(graph, nodes=trace.graph.nodes)


def _folded(trace: Trace, layer: Contraction, norm: BatchNorm) -> Contraction | None:
    """The layer with new parameters, which `trace` gets the operations for."""
    weights: Any = layer.weights
    if (axis := _output_axis(layer)) is None:
        return None

    def linear(src: Any, alpha: float, beta: float, *steps: PostOp) -> Value:
        post = tuple(step for step in steps if not isinstance(step, PostBinary) or step.other is not None)
        return trace.record(changed(Eltwise(src, "linear", alpha, beta), post=post), weights.dtype)

    gain = linear(norm.variance, 1, norm.eps, PostEltwise("pow", 1, -0.5), PostBinary(norm.scale, "mul"))
    steps = PostBinary(layer.bias, "add"), PostBinary(gain, "mul"), PostBinary(norm.shift, "add")
    bias = linear(norm.mean, -1, 0, *steps)

    def column(channels: Value, later_axes: int) -> Value:
        return trace.record(Reshape(channels, (*channels.shape, *[1] * later_axes)))

    if evaluate(product(weights.shape)) >= _LONG_SUM * evaluate(weights.shape[axis]):
        gain, bias = (column(each, len(norm.src.shape) - 2) for each in (gain, bias))
        post = PostBinary(gain, "mul"), PostBinary(bias, "add"), *norm.post
        return changed(layer, bias=None, post=post, seed=norm.seed)
    scaled = trace.record(Binary(weights, column(gain, len(weights.shape) - axis - 1), "mul"), weights.dtype)
    return changed(layer, weights=scaled, bias=bias, post=norm.post, seed=norm.seed)


def _output_axis(layer: Contraction) -> int | None:
    """Of the weights: the one that becomes the result's channels."""
    if type(layer) in (Conv, InnerProduct):
        return 0
    if isinstance(layer, Deconv):
        return 1 if layer.groups == 1 else None
    ranks = len(layer.src.shape), len(layer.weights.shape), len(layer.bias.shape) if layer.bias else 1
    return 1 if type(layer) is Matmul and ranks == (2, 2, 1) else None
