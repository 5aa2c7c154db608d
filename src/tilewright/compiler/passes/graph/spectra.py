"""Giving a Fourier transform the product before it and the magnitude after it, so that neither goes through memory.

The kernel passes cannot do it, since they see only what a Serial reads and writes.
"""

from collections import Counter
from dataclasses import replace

from tilewright.compiler.autodiff.steps import changed
from tilewright.core.tree import leaves
from tilewright.primitives.base.graph import Graph, Node, Value, needed
from tilewright.primitives.elementwise.eltwise import Binary
from tilewright.primitives.fourier.transform import Fourier
from tilewright.primitives.movement.views import Aliases


def fuse_spectra(graph: Graph) -> Graph:
    if not any(isinstance(node.operation, Fourier) for node in graph.nodes):
        return graph
    nodes, aliases = needed(graph.nodes, graph.outputs)[0], Aliases(graph.nodes)
    uses = Counter([*graph.outputs, *(value for node in nodes for value in leaves(node.operation).values())])
    products, transforms, found = dict[Value, list[Value]](), dict[tuple[Value, ...], Fourier](), []
    for node in nodes:
        operation, result = node.operation, node.result
        operands = [*leaves(operation).values()]
        is_movable = aliases.is_never_written(result, *node.extras, *operands)
        if isinstance(operation, Fourier):
            if operation.imag is None and operation.real in products and operation.real.dtype is result.dtype:
                real, window = sorted(products[operation.real], key=lambda factor: factor.shape != operands[0].shape)
                operation = changed(operation, real=real, window=window)
            if is_movable and uses[result] == uses[node.extras[0]] == 1:
                transforms[result, *node.extras] = operation
            node = node._replace(operation=operation)
        elif _is_plain(node, "mul"):
            if is_movable and uses[result] == 1 and result.shape in [factor.shape for factor in operands]:
                products[result] = operands
        elif _is_plain(node, "hypot") and (transform := transforms.get(tuple(operands))):
            node = Node(changed(transform, is_magnitude=True), result, extras=transform.extra_results(result))
        found.append(node)
    return replace(graph, nodes=found)


def _is_plain(node: Node, algorithm: str) -> bool:
    """Whether it is that operation, on numbers and on arrays of its result's type."""
    op = node.operation
    if type(op) is not Binary or op.algorithm != algorithm or not op.is_bare or node.in_place:
        return False
    return all(isinstance(x, Value) and (x.is_weak or x.dtype is node.result.dtype) for x in (op.a, op.b))
