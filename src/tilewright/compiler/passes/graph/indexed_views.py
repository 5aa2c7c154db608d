"""Making a copy of each view at a traced position, since no index map can say where it lies.

A write to the copy is put back at once, and after a write to the source the copy is taken again, if it is still needed.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilewright.core.tree import leaves
from tilewright.kernels.control import Marker, jumps
from tilewright.primitives.base.graph import Graph, Node, Value
from tilewright.primitives.control.marks import Mark
from tilewright.primitives.movement.advanced import Index, ViewAt
from tilewright.primitives.movement.views import Aliases


def copy_indexed_views(graph: Graph) -> Graph:
    """For a graph whose branches and loops lie in line."""
    views = {node.result: node.operation for node in graph.nodes if isinstance(node.operation, ViewAt)}
    if not views:
        return graph
    copies = {value: Node(Index(view.src, view.indices, view.axes), value) for value, view in views.items()}
    nodes = [copies[node.result] if isinstance(node.operation, ViewAt) else node for node in graph.nodes]
    base, holder = Aliases(graph.nodes).base, Aliases(nodes).base

    def outwards(value: Value) -> Iterator[Value]:
        """The copies that it is a part of."""
        while (value := holder(value)) in views:
            yield value
            value = views[value].src

    uses = [*([node.result, *leaves(node.operation).values()] for node in nodes), graph.outputs]
    spans = _live_ranges(nodes, [[copy for value in used for copy in outwards(value)] for used in uses])
    found = []
    for number, node in enumerate(nodes):
        found.append(node)
        for target in node.overwritten.values():
            changed = [*outwards(target)]
            found += [Node(views[copy].put_back(views[copy].src, copy), views[copy].src, True) for copy in changed]
            stale = (copy for copy in copies if number in spans[copy] and base(copy) is base(target))
            found += [copies[copy]._replace(in_place=True) for copy in stale if copy not in changed]
    return replace(graph, nodes=found)


def _live_ranges(nodes: Sequence[Node], uses: Sequence[Sequence[Value]]) -> dict[Value, range]:
    """The nodes after which each value is used again, be it in the next turn of a loop."""
    spans: dict[Value, range] = {}
    for number, used in enumerate(uses):
        spans |= {value: range(spans[value].start if value in spans else number, number) for value in used}
    markers = [node.operation.marker if isinstance(node.operation, Mark) else Marker() for node in nodes]
    for end, start in jumps(markers).items():
        spans |= {
            value: range(span.start, end) for value, span in spans.items() if span.start < start < span.stop < end
        }
    return spans
