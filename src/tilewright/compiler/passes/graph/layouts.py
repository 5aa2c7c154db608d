"""Running a network of convolutions and pools channels-last inside, whatever the layout at its edges.

A result is laid out like its source, so it is enough to transpose what enters such a network, and what leaves it.
"""

import functools
from dataclasses import replace

from tilewright.core.tree import leaves, map_leaves
from tilewright.primitives.base.graph import Graph, Node, Value
from tilewright.primitives.conv.conv import Conv, Deconv
from tilewright.primitives.elementwise.reorder import Reorder
from tilewright.primitives.matmul.contraction import Contraction
from tilewright.primitives.movement.views import Aliases, Arrange, Slice, ViewOperation
from tilewright.primitives.windows.pool import Pool
from tilewright.primitives.windows.window import channels_last

_SLIDING = Conv, Deconv, Pool


def choose_layouts(graph: Graph) -> Graph:
    if sum(isinstance(node.operation, _SLIDING) for node in graph.nodes) < 2:
        return graph
    images = [_images(node) for node in graph.nodes]
    leads_to_window: set[Value] = set()
    for node, operands in zip(reversed(graph.nodes), reversed(images)):
        if isinstance(node.operation, _SLIDING) or node.result in leads_to_window:
            leads_to_window.update(operands.values())

    nodes: list[Node] = []
    origins: dict[Value, Value] = {}  # each value inside, and the one that it came from outside

    def arranged(operation: Arrange) -> Value:
        nodes.append(Node(operation, Value(operation.src.shape, operation.src.dtype)))
        return nodes[-1].result

    def transposed(operands: dict[str, Value], value: Value, path: str) -> Value:
        return arranged(Arrange(value, channels_last(len(value.shape)))) if path in operands else value

    for node, operands in zip(graph.nodes, images):
        enters = isinstance(node.operation, _SLIDING) and node.result in leads_to_window
        if operands and (enters or not origins.keys().isdisjoint(operands.values())):
            first = next(iter(operands.values()))
            origins[node.result] = origins.get(first, first)
            if not isinstance(node.operation, ViewOperation):
                node = node._replace(operation=map_leaves(functools.partial(transposed, operands), node.operation))
        nodes.append(node)
    leaving = origins.keys() - leads_to_window
    outputs = [arranged(Arrange(value, origins[value])) if value in leaving else value for value in graph.outputs]
    return replace(graph, nodes=nodes, outputs=outputs)


def arrange_results(graph: Graph) -> Graph:
    """A reorder that only fixes a result's layout is no copy where the result has that layout anyway."""
    aliases, outputs, nodes = Aliases(graph.nodes), set(graph.outputs), []
    for node in graph.nodes:
        operation = node.operation
        if node.result in outputs and type(operation) is Reorder and operation.is_bare:
            src, desc = operation.src, operation.desc
            if isinstance(src, Value) and desc and not desc.is_any and desc.is_array and desc.is_dense:
                is_made = aliases.base(src) not in graph.inputs and aliases.base(src) not in graph.constants
                is_same = (src.shape, src.dtype) == (node.result.shape, node.result.dtype)
                if is_made and is_same and aliases.is_never_written(src, node.result):
                    node = Node(Arrange(src, desc.order), node.result)
        nodes.append(node)
    return replace(graph, nodes=nodes)


def _images(node: Node) -> dict[str, Value]:
    """The operands whose layout the result should share, by their path in the op."""
    operation, shape = node.operation, node.result.shape
    is_window = isinstance(operation, _SLIDING)
    is_fixed = isinstance(operation, Reorder) and operation.desc is not None and not operation.desc.is_any
    if node.overwritten or is_fixed or not 3 <= len(shape) <= 5:
        return {}
    if isinstance(operation, Contraction | ViewOperation) and not is_window and not isinstance(operation, Slice):
        return {}
    found = {}
    for place, (path, value) in enumerate(leaves(operation).items()):
        is_parameter = path.startswith((".weights", ".dst_")) or path.endswith((".scale", ".zero_point"))
        is_alike = value.shape[2:] == shape[2:] and value.shape[:1] == shape[:1]
        if len(value.shape) == len(shape) and not is_parameter and (is_alike or (place == 0 and is_window)):
            found[path] = value
    return found
