"""Letting a convolution pad for itself, where the graph pads its source with zeros first, as TensorFlow's do."""

from dataclasses import replace

from tilewright.compiler.autodiff.steps import changed
from tilewright.core.tree import leaves
from tilewright.primitives.base.graph import Graph, Value
from tilewright.primitives.conv.conv import Conv
from tilewright.primitives.movement.pad import Pad
from tilewright.primitives.movement.views import Aliases


def absorb_padding(graph: Graph) -> Graph:
    if not any(isinstance(node.operation, Pad) for node in graph.nodes):
        return graph
    aliases, pads, nodes = Aliases(graph.nodes), dict[Value, Pad](), []
    for node in graph.nodes:
        operation = node.operation
        if isinstance(operation, Pad) and _adds_only_zeros(operation, node.result):
            if aliases.is_never_written(node.result, *leaves(operation).values()):
                pads[node.result] = operation
        elif type(operation) is Conv and isinstance(operation.src, Value) and (pad := pads.get(operation.src)):
            padding = tuple((a + c, b + d) for (a, b), (c, d) in zip(operation.padding, pad.padding[2:]))
            node = node._replace(operation=changed(operation, src=pad.src, padding=padding))
        nodes.append(node)
    return replace(graph, nodes=nodes)


def _adds_only_zeros(pad: Pad, result: Value) -> bool:
    """To the spatial axes."""
    is_plain = pad.is_bare and isinstance(pad.src, Value) and pad.src.dtype is result.dtype
    grows = all(isinstance(n, int) and n >= 0 for pair in pad.padding for n in pair)
    return is_plain and grows and (pad.mode, pad.value) == ("constant", 0) and pad.padding[:2] == ((0, 0), (0, 0))
