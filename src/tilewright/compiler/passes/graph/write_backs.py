"""Making `y = x.copy(); y[i] = v; x[...] = y` a write of `v` alone, where `x` is an input or a slice of one.

That is how a framework without writes in place spells the update of a cache.
"""

from bisect import bisect_right
from collections import defaultdict
from dataclasses import replace

from tilewright.core.dims import is_static
from tilewright.core.tree import leaves
from tilewright.primitives.base.graph import Graph, Node, Value
from tilewright.primitives.elementwise.broadcast import Broadcast
from tilewright.primitives.elementwise.reorder import Reorder
from tilewright.primitives.movement.advanced import IndexPut
from tilewright.primitives.movement.elements import ScatterElements
from tilewright.primitives.movement.views import Aliases, Reshape, Slice, ViewOperation


def write_in_place(graph: Graph) -> Graph:
    """Each round reaches one level deeper into slices of slices."""
    while any(node.in_place and _is_copy(node) for node in graph.nodes) and (nodes := _Round(graph).rewritten()):
        graph = replace(graph, nodes=nodes)
    return graph


def _source(node: Node) -> Value | None:
    """What the node starts from, if it copies that, with or without some changes."""
    op, result = node.operation, node.result
    if not isinstance(op, Broadcast | Reorder | IndexPut | ScatterElements) or not isinstance(src := op.src, Value):
        return None
    is_plain = op.is_bare and not (isinstance(op, Reorder) and op.desc and not node.in_place)
    return src if is_plain and (src.shape, src.dtype, src.is_weak) == (result.shape, result.dtype, False) else None


def _is_copy(node: Node) -> bool:
    return isinstance(node.operation, Broadcast | Reorder) and _source(node) is not None


class _Round:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.nodes, self.base = graph, graph.nodes, Aliases(graph.nodes).base
        self.made = {node.result: number for number, node in enumerate(self.nodes) if not node.in_place}
        self.uses = defaultdict[Value, list[int]](list)  # the nodes that read or write each base
        self.reshaped, self.pinned = set[Value](), set[Value]()  # a layout decides what a reshape sees of a write
        for number, node in enumerate(self.nodes):
            self.pinned.update(self.reshaped.intersection(map(self.base, node.overwritten.values())))
            if isinstance(node.operation, Reshape):
                self.reshaped.add(self.base(node.result))
            if not isinstance(node.operation, Slice):
                for value in {*map(self.base, (*leaves(node.operation).values(), *node.overwritten.values()))}:
                    self.uses[value].append(number)
        self.pinned.update(map(self.base, graph.outputs))

    def rewritten(self) -> list[Node] | None:
        names, dropped = dict[Value, Value](), set[int]()
        for number, node in enumerate(self.nodes):
            desc = self.graph.inputs.get(self.base(node.result))
            if node.in_place and _is_copy(node) and desc and not desc.is_any and not desc.blocks:
                steps, target = self._steps(number)
                if steps and target:
                    names |= {step.result: target for step in steps}
                    dropped.add(number)
        found = []
        for number, node in enumerate(self.nodes):
            own = node.renamed(lambda value: names.get(value, value)) if names else node
            if node.result in names and not node.in_place:
                own = own._replace(in_place=True)
                if _is_copy(own) and (src := _source(own)):
                    own = own._replace(operation=Reorder(src))
                    dropped.update([number] * (src is own.result))
            found += [own] * (number not in dropped)
        return found if names else None

    def _steps(self, last: int) -> tuple[list[Node], Value | None]:
        """The copies that lead to this write and could be made in its target, and a name for that from before them."""
        target, value, steps = self.nodes[last].result, _source(self.nodes[last]), list[Node]()
        uses, end = self.uses[self.base(target)], last
        if is_reshaped := isinstance(view := self._view(value), Reshape):
            value = view.src
        while value in self.made and value not in self.pinned and self.uses[value][-1:] == [end]:
            start = self.made[value]
            if not (value := _source(self.nodes[start])) or uses[bisect_right(uses, start)] != last:
                break
            steps.append(self.nodes[end := start])
        root = _source(steps[-1]) if steps else None
        if is_reshaped:
            view, desc = self._view(root), self.graph.inputs.get(target)
            if not isinstance(view, Reshape) or view.src is not target or not desc:
                return [], None
            return steps, root if is_static(*desc.shape) and view.strides_in(desc) is not None else None
        return steps, target if target in self.graph.inputs else root if self._are_same(root, target) else None

    def _view(self, value: Value | None) -> ViewOperation | None:
        operation = self.nodes[self.made[value]].operation if value in self.made else None
        return operation if isinstance(operation, ViewOperation) else None

    def _are_same(self, a: Value | None, b: Value) -> bool:
        first, second = self._view(a), self._view(b)
        if isinstance(first, Slice) and isinstance(second, Slice):
            return first.index == second.index and self._are_same(first.src, second.src)
        return a is b and b in self.graph.inputs
