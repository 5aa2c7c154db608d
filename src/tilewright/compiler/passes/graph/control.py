"""Laying the blocks of branches and loops out in line, between marks, once the other passes have been through each."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from tilewright.compiler.names import keeping_names
from tilewright.compiler.tracing.resizing import resized
from tilewright.core.desc import Desc
from tilewright.core.dims import symbols
from tilewright.core.dtypes import F32
from tilewright.engine import progress
from tilewright.kernels.control import Else, End, If, Loop, Marker, Require, While
from tilewright.primitives.base.graph import Graph, Node, Requirement, Value, gaps, needed
from tilewright.primitives.control.blocks import Block, Cond, Control, WhileLoop
from tilewright.primitives.control.marks import Empty, Mark
from tilewright.primitives.control.sizes import Measuring
from tilewright.primitives.elementwise.reorder import Reorder
from tilewright.primitives.movement.views import Aliases

Passes = Sequence[Callable[[Graph], Graph]]


def in_line(graph: Graph, passes: Passes) -> Graph:
    """A requirement on a measured size becomes a mark, just after that size is known. The others are left."""
    for rewrite in progress.each("rewriting the graph", passes):
        graph = keeping_names(graph, rewrite(graph))
    if not any(isinstance(node.operation, Control | Measuring) for node in graph.nodes):
        return graph
    nodes, wanted = needed(graph.nodes, graph.outputs)
    writer = _Writer(replace(graph, constants=dict(graph.constants), nodes=[]), Aliases(nodes), passes)
    places = {
        s: n for n, node in enumerate(nodes) if isinstance(node.operation, Measuring) for s in node.operation.most
    }
    after: dict[int, list[Requirement]] = {}
    for requirement in dict.fromkeys(graph.requirements):
        last = max((places.get(symbol, -1) for symbol in symbols(requirement[:2])), default=-1)
        after.setdefault(last, []).append(requirement)
    for number, node in enumerate(nodes):
        first = len(writer.nodes)
        if isinstance(op := node.operation, Cond):
            writer.cond(op, node.extras, wanted)
        elif isinstance(op, WhileLoop):
            writer.loop(op, node.extras)
        else:
            writer.nodes.append(node)
        writer.require(after.get(number, ()))
        writer.nodes[first:] = [own if own.name else own._replace(name=node.name) for own in writer.nodes[first:]]
    return replace(writer.graph, requirements=after.get(-1, []))


class _Writer:
    def __init__(self, graph: Graph, aliases: Aliases, passes: Passes) -> None:
        self.graph, self.nodes, self.aliases, self.passes = graph, graph.nodes, aliases, passes

    def cond(self, op: Cond, results: Sequence[Value], wanted: set[Value]) -> None:
        numbers = [number for number, result in enumerate(results) if result in wanted]
        self.nodes += [Node(Empty(), results[number]) for number in numbers]
        for block, marker, flag in zip(op.blocks, (If(), Else()), (op.predicate, None)):
            self._mark(marker, op.name, flag)
            found = self._block(op, block._replace(results=tuple(block.results[number] for number in numbers)))
            self.nodes += [Node(Reorder(value), results[n], in_place=True) for n, value in zip(numbers, found)]
        self._mark(End(), op.name)

    def loop(self, op: WhileLoop, state: Sequence[Value]) -> None:
        condition, body = op.blocks
        self.nodes += [Node(Reorder(start), value) for start, value in zip(op.state, state)]
        self._mark(Loop(), op.name)
        self._mark(While(), op.name, *self._block(op, condition, state))
        first, found = len(self.nodes), self._block(op, body, state)
        base, moves = Aliases(self.nodes[first:]).base, []
        for value, target in zip(found, state):
            if value is not target:
                if base(value) in state:  # which is about to be overwritten
                    self.nodes.append(Node(Reorder(value), value := replace(value)))
                moves.append(Node(Reorder(value), target, in_place=True))
        self.nodes += moves
        self._mark(End(), op.name)

    def require(self, requirements: Sequence[Requirement]) -> None:
        for gap, message in gaps(requirements).items():
            self._mark(Require(gap=gap, fault=message), "check")

    def _block(self, op: Control, block: Block, state: Sequence[Value] = ()) -> list[Value]:
        given, constants = (*state, *op.captured), self.graph.constants
        _, nodes, results, requirements = resized(block, {}, dict(zip(block.parameters, given)))
        inputs = {value: Desc(value.shape, value.dtype, "any") for value in given if value not in constants}
        own = {value: constants[value] for value in given if value in constants}
        # The passes take inputs to lie apart.
        bases = Counter(map(self.aliases.base, set(op.captured)))
        are_apart = all(bases[self.aliases.base(value)] == 1 for value in op.filled.values())
        graph = in_line(Graph(inputs, own, [*nodes], [*results], [*requirements]), self.passes if are_apart else ())
        constants |= graph.constants
        self.require(graph.requirements)
        self.nodes += graph.nodes
        return graph.outputs

    def _mark(self, marker: Marker, label: str, flag: Value | None = None) -> None:
        self.nodes.append(Node(Mark(marker, label, flag), Value((), F32)))
