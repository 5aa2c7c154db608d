"""Cutting a graph into connected sets of supported ops that make no cycle. Ops are numbers, in topological order."""

from collections.abc import Iterator, Sequence
from graphlib import TopologicalSorter

Edges = dict[int, set[int]]


def fused(sources: Sequence[set[int]], supported: Sequence[bool]) -> list[list[int]]:
    """`sources` has the ops that feed each. No two of the sets can be joined, and they come in an order that runs."""
    groups = _Groups(sources)
    links = [(a, b) for b, feeding in enumerate(sources) for a in sorted(feeding) if supported[a] and supported[b]]

    # A path through an unsupported op raises the depth, so ops of one depth join without a search.
    depths: list[int] = []
    for feeding in sources:
        depths.append(max((depths[source] + (not supported[source]) for source in feeding), default=0))
    for a, b in links:
        if depths[a] == depths[b]:
            groups.join(a, b)
    while True:
        left = []
        for a, b in links:
            if groups.has_indirect_path(a, b):
                left.append((a, b))
            else:
                groups.join(a, b)
        if len(left) == len(links):
            break
        links = left

    members: dict[int, list[int]] = {}
    for op in range(len(sources)):
        members.setdefault(groups.of(op), []).append(op)
    return [members[group] for group in TopologicalSorter({g: groups.before[g] for g in members}).static_order()]


class _Groups:
    """A union-find of ops, with the edges between its sets."""

    def __init__(self, sources: Sequence[set[int]]) -> None:
        self._parents = list(range(len(sources)))
        self.before: Edges = {op: set(feeding) for op, feeding in enumerate(sources)}
        self.after: Edges = {op: set() for op in self.before}
        for op, feeding in enumerate(sources):
            for source in feeding:
                self.after[source].add(op)

    def of(self, op: int) -> int:
        parents = self._parents
        while parents[op] != op:
            parents[op] = parents[parents[op]]
            op = parents[op]
        return op

    def join(self, a: int, b: int) -> None:
        small, large = sorted(map(self.of, (a, b)), key=lambda group: len(self.before[group]) + len(self.after[group]))
        if small == large:
            return
        self._parents[small] = large
        for edges, reverse in ((self.before, self.after), (self.after, self.before)):
            for other in edges.pop(small):
                reverse[other].discard(small)
                if other != large:
                    reverse[other].add(large)
                    edges[large].add(other)

    def has_indirect_path(self, a: int, b: int) -> bool:
        """Whether a's set also feeds b's through a third. It searches from both ends, until either search is over."""
        a, b = self.of(a), self.of(b)
        return a != b and any(map(any, zip(_search(self.after, a, b), _search(self.before, b, a))))


def _search(edges: Edges, start: int, goal: int) -> Iterator[bool]:
    """For each set that it reaches from `start` without passing `goal`, whether that leads to `goal`."""
    queue, seen = [start], {start, goal}
    for group in queue:
        for other in edges[group]:
            if other not in seen:
                seen.add(other)
                queue.append(other)
                yield goal in edges[other]
