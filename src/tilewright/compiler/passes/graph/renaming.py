"""Making `x += y` a new value where nobody can tell, so that it fuses like `x + y`."""

from dataclasses import replace

from tilewright.core.tree import map_leaves
from tilewright.primitives.base.graph import Graph, Node, Value
from tilewright.primitives.base.operation import Pointwise
from tilewright.primitives.elementwise.reorder import Reorder
from tilewright.primitives.movement.views import Aliases


def rename_updates(graph: Graph) -> Graph:
    if not any(node.in_place for node in graph.nodes):
        return graph
    bases = Aliases(graph.nodes).bases
    fixed = (node.result for node in graph.nodes if isinstance(node.operation, Reorder) and node.operation.desc)
    kept = {*graph.inputs, *bases, *bases.values(), *fixed}  # in the caller's memory, a view's, or a chosen layout
    names, nodes = dict[Value, Value](), []
    for node in graph.nodes:
        old, operation = node.result, node.operation
        is_update = node.in_place and old not in kept and isinstance(operation, Pointwise) and operation.is_bare
        is_update = is_update and any(getattr(operation, name) is old for name in operation.operands[:1])
        operation = map_leaves(lambda value, _: names.get(value, value), operation)
        if is_update:
            names[old] = replace(old)
        nodes.append(Node(operation, names.get(old, old), node.in_place and not is_update, node.extras))
    return replace(graph, nodes=nodes, outputs=[names.get(value, value) for value in graph.outputs])
