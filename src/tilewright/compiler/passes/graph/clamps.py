"""Taking `min(n, 4)` for 4 where the program requires that many anyway, so that sizes are known and kernels fuse."""

from dataclasses import replace

from tilewright.compiler.tracing.resizing import resized
from tilewright.core.clamps import clamps
from tilewright.core.dims import Dim
from tilewright.primitives.base.graph import Graph, Value


def drop_idle_clamps(graph: Graph) -> Graph:
    least: dict[Dim, int] = {}
    for low, high, _ in graph.requirements:
        if isinstance(low, int):
            least[high] = max(low, least.get(high, 0))
    found = clamps({size for node in graph.nodes for size in node.result.shape}) if least else ()
    idle = {clamp: clamp.right for clamp in found if clamp.left in least and clamp.right <= least[clamp.left]}
    if not idle:
        return graph
    values: dict[Value, Value] = {value: value for value in (*graph.inputs, *graph.constants)}
    return replace(graph, nodes=resized(graph.nodes, idle, values), outputs=resized(graph.outputs, idle, values))
