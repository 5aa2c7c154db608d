"""Making post-ops of what follows a convolution that Winograd's method may serve.

Its last kernel stores a tile of results at each point, block by block, so no Map can be fused into it afterwards.
"""

from collections import Counter
from dataclasses import replace

from tilewright.compiler.autodiff.steps import changed
from tilewright.core.dtypes import F32
from tilewright.core.tree import leaves
from tilewright.primitives.base.graph import Graph, Node, Value, needed
from tilewright.primitives.base.operation import Operation
from tilewright.primitives.base.post import PostBinary, PostEltwise, PostOp
from tilewright.primitives.conv import winograd
from tilewright.primitives.conv.conv import Conv, Deconv
from tilewright.primitives.elementwise.eltwise import Binary, Eltwise
from tilewright.primitives.movement.views import Aliases

MAX_POST_OPS = 4  # each is emitted once for every result of a tile


def make_post_ops(graph: Graph) -> Graph:
    if not any(_is_candidate(node.operation) for node in graph.nodes):
        return graph
    nodes, aliases = needed(graph.nodes, graph.outputs)[0], Aliases(graph.nodes)
    uses = Counter([*graph.outputs, *(value for node in nodes for value in leaves(node.operation).values())])
    layers, found = dict[Value, Operation](), []
    for node in nodes:
        if node.result.dtype is F32 and aliases.is_never_written(node.result, *leaves(node.operation).values()):
            for source, step in _steps(node.operation):
                if source in layers and source.shape == node.result.shape:
                    post = *layers[source].post, step, *node.operation.post
                    node = Node(changed(layers[source], post=post), node.result)
                    break
            operation = node.operation
            is_open = _has_only_post_ops(operation) and len(operation.post) < MAX_POST_OPS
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
    is_f32 = all(x.dtype is F32 or x.is_weak for x in leaves(operation).values())
    if not is_f32 or not _has_only_post_ops(operation):
        return []
    if type(operation) is Eltwise and isinstance(operation.src, Value):
        return [(operation.src, PostEltwise(operation.algorithm, operation.alpha, operation.beta))]
    if type(operation) is Binary and operation.algorithm in ("add", "mul"):
        pairs = (operation.a, operation.b), (operation.b, operation.a)
        return [(own, PostBinary(other, operation.algorithm)) for own, other in pairs if isinstance(own, Value)]
    return []
