"""Which of a model's own nodes each kernel computes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilewright.core.tree import leaves
from tilewright.kernels.plan import Kernel
from tilewright.primitives.base.graph import Graph, Node, Value, made_by, needed
from tilewright.primitives.base.lowering import Label
from tilewright.primitives.control.blocks import Control


def keeping_names(before: Graph, after: Graph) -> Graph:
    """A node that a pass has made takes the name of the one that it replaces, or else of the next."""
    if after is before or not any(node.name for node in before.nodes):
        return after
    known, name, nodes = {node.result: node.name for node in before.nodes}, "", []
    for node in reversed(after.nodes):
        name = node.name or known.get(node.result) or name
        nodes.append(node if node.name else node._replace(name=name))
    return replace(after, nodes=nodes[::-1])


def of_kernels(kernels: Sequence[Kernel], traced: Graph, final: Graph) -> list[tuple[str, ...]]:
    """In the model's order. A node that a pass has merged into another is counted with the node that read it."""
    kept = {node.name for node in needed(final.nodes, final.outputs)[0]}
    makers, merged = dict[Value, str](), dict[str, set[str]]()
    for node in _nested(traced.nodes):
        own = merged.setdefault(node.name, {node.name})
        for source in {makers.get(value, "") for value in leaves(node.operation).values()} - kept - {""}:
            own |= merged[source]
        makers |= dict.fromkeys(made_by(node), node.name)
    order = {name: place for place, name in enumerate(merged)}

    def names(kernel: Kernel) -> tuple[str, ...]:
        own = {label.node.name for label in kernel.ops if isinstance(label, Label)} - {""}
        return tuple(sorted({name for each in own for name in merged[each]}, key=order.__getitem__))

    return [*map(names, kernels)]


def _nested(nodes: Sequence[Node]) -> Iterator[Node]:
    for node in nodes:
        for block in node.operation.blocks if isinstance(node.operation, Control) else ():
            yield from _nested(block.nodes)
        yield node
