"""Making post-ops of what follows a convolution that Winograd's method may serve.

Its last kernel stores a tile of results at each point, block by block, so no Map can be fused into it afterwards.
"""

import copy
from collections import Counter
from dataclasses import replace

from tilewright.core.dtypes import F32
from tilewright.core.tree import leaves
from tilewright.primitives.base.graph import Graph, Node, Value, needed
from tilewright.primitives.base.operation import Operation
from tilewright.primitives.base.post import PostBinary, PostEltwise, PostOp
from tilewright.primitives.conv import winograd
from tilewright.primitives.conv.conv import Conv, Deconv
from tilewright.primitives.elementwise.eltwise import Binary, Eltwise
from tilewright.primitives.movement.views import Aliases

MOST_STEPS = 4  # each is printed once for every result of a tile
_COMMUTING = "add", "mul"


def make_post_ops(graph: Graph) -> Graph:
    if not any(_is_candidate(node.operation) for node in graph.nodes):
        return graph
    nodes, aliases = needed(graph.nodes, graph.outputs)[0], Aliases(graph.nodes)
    uses = Counter([*graph.outputs, *(value for node in nodes for value in leaves(node.operation).values())])
    layers, found = dict[Value, Operation](), []
    for node in nodes:
        if node.result.dtype is F32 and aliases.is_steady(node.result, *leaves(node.operation).values()):
            for source, step in _steps(node.operation):
                if source in layers and source.shape == node.result.shape:
                    layer = copy.copy(layers[source])
                    layer.post = (*layer.post, step, *node.operation.post)
                    node = Node(layer, node.result)
                    break
            operation = node.operation
            is_open = _has_only_post_ops(operation) and len(operation.post) < MOST_STEPS
            if _is_candidate(operation) and is_open and uses[node.result] == 1:
                layers[node.result] = operation
        found.append(node)
    return replace(graph, nodes=found)


def _is_candidate(operation: Operation) -> bool:
    return isinstance(operation, Conv | Deconv) and winograd.applies(operation, operation.algorithm)


def _has_only_post_ops(operation: Operation) -> bool:
    return operation.dst_scale is None and operation.dropout is None and operation.seed is None


def _steps(operation: Operation) -> list[tuple[Value, PostOp]]:
    """The operands that it could be a post-op on."""
    if not _has_only_post_ops(operation) or any(
        x.dtype is not F32 and not x.is_weak for x in leaves(operation).values()
    ):
        return []
    if type(operation) is Eltwise and isinstance(operation.src, Value):
        return [(operation.src, PostEltwise(operation.algorithm, operation.alpha, operation.beta))]
    if type(operation) is Binary and operation.algorithm in _COMMUTING:
        pairs = (operation.a, operation.b), (operation.b, operation.a)
        return [(own, PostBinary(other, operation.algorithm)) for own, other in pairs if isinstance(own, Value)]
    return []
