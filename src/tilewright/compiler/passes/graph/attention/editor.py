"""Replacing some nodes of a graph with others, which read their operands later than the old ones did."""

import bisect
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TypeAlias

from tilewright.compiler.passes.graph.attention.axes import NoMatch
from tilewright.core.tree import leaves
from tilewright.primitives.base.graph import Graph, Node, Value, made_by, needed
from tilewright.primitives.movement.views import Aliases, ViewOperation

Place: TypeAlias = tuple[int, ...]  # in program order; what is put after a node extends that node's place


def read_by(node: Node) -> list[Value]:
    """With the value that it overwrites."""
    return [*dict.fromkeys((*leaves(node.operation).values(), *node.overwritten.values()))]


class Editor:
    def __init__(self, graph: Graph) -> None:
        nodes = needed(graph.nodes, graph.outputs)[0]
        self.graph, self.outputs = replace(graph, constants=dict(graph.constants)), set(graph.outputs)
        self.aliases = Aliases(nodes)
        self.places: dict[Node, Place] = {}
        self.producers: dict[Value, Node] = {}
        self.users = defaultdict[Value, dict[Node, None]](dict)
        self._writes = defaultdict[Value | None, list[Place]](list)  # by the memory written, and under None all
        for number, node in enumerate(nodes):
            self._add(node, (number,))
            for target in node.overwritten.values():
                self._writes[self.aliases.base(target)].append((number,))
                self._writes[None].append((number,))

    def finish(self) -> Graph:
        nodes = sorted(self.places, key=self.places.__getitem__)
        return replace(self.graph, nodes=needed(nodes, self.outputs)[0])

    def can_wait(self, node: Node, until: Place) -> bool:
        """Whether all that it reads and makes is still the same by then."""
        bases = map(self.aliases.base, (*leaves(node.operation).values(), *made_by(node)))
        return not any(self._is_written(base, self.places[node], until) for base in bases)

    def replace(self, old: Collection[Node], parts: Sequence[tuple[Place, Sequence[Node]]]) -> None:
        """Each part runs at its place, that of an old node. Readers of its results that came before then follow it."""
        followers = [self._early_readers(nodes, place, old) for place, nodes in parts]
        read: set[Value] = set()
        for (_, nodes), later in zip(parts, followers):
            for node in (*nodes, *later):
                if not read.isdisjoint(made_by(node)):
                    raise NoMatch  # a result is needed to compute an operand
                read.update(read_by(node) if node not in self.places else ())
        for node in old:
            self._remove(node)
        for (place, nodes), later in zip(parts, followers):
            for number, node in enumerate([*nodes, *later]):
                self._add(node, (*place, number))

    def _early_readers(self, nodes: Sequence[Node], place: Place, old: Collection[Node]) -> list[Node]:
        found: dict[Node, None] = {}
        pending = [value for node in nodes for value in made_by(node)]
        while pending:
            for user in self.users[pending.pop()]:
                if user not in found and user not in old and self.places[user] < place:
                    found[user] = None
                    pending += made_by(user)
        if any(node.overwritten or self._is_written(None, self.places[node], place) for node in found):
            raise NoMatch
        return sorted(found, key=self.places.__getitem__)

    def _is_written(self, base: Value | None, after: Place, before: Place) -> bool:
        writes = self._writes[base]
        return bisect.bisect_right(writes, after) < bisect.bisect_left(writes, before)

    def _add(self, node: Node, place: Place) -> None:
        self.places[node] = place
        self.producers |= dict.fromkeys(made_by(node), node)
        for value in read_by(node):
            self.users[value][node] = None
        if isinstance(node.operation, ViewOperation):
            self.aliases.bases[node.result] = self.aliases.base(node.operation.src)

    def _remove(self, node: Node) -> None:
        del self.places[node]
        for value in made_by(node):
            del self.producers[value]
        for value in read_by(node):
            del self.users[value][node]
