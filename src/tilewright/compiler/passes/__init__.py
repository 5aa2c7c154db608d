"""From a traced graph to the plan that an engine runs.

A pass returns a new graph or plan, and changes no record that it was given: pickles and the reference engine use those.
"""

from collections.abc import Callable

from tilewright.compiler.lower import Plan, lower
from tilewright.cpu.isa import Isa
from tilewright.primitives.graph import Graph

# For what needs the operations' meaning, in order. Nodes that a pass leaves unread are never lowered.
ON_RECORDS: list[Callable[[Graph], Graph]] = []


def planned(graph: Graph, isa: Isa) -> Plan:
    if len(graph.nodes) <= 1:  # a direct call, which its primitive has fused already
        return lower(graph, isa)
    for rewrite in ON_RECORDS:
        graph = rewrite(graph)
    return lower(graph, isa)
