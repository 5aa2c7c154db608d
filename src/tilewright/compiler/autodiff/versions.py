"""Functionalisation: turning a function's writes to its own results into new values, which have gradients."""

from tilewright.compiler.tracing.trace import Trace
from tilewright.core.desc import Desc
from tilewright.core.dtypes import BOOL
from tilewright.primitives.base.graph import Node, Value, made_by
from tilewright.primitives.base.post import PostSum
from tilewright.primitives.elementwise.eltwise import Select
from tilewright.primitives.elementwise.reorder import Reorder
from tilewright.primitives.movement.advanced import ViewAt
from tilewright.primitives.movement.views import Aliases, Reshape, Slice, SliceBackward, Transpose, ViewOperation


def remove_writes(trace: Trace, start: int) -> None:
    """Among the nodes from `start` on. A value's last version keeps its name, since traced values still hold that."""
    nodes = trace.graph.nodes[start:]
    if not any(node.in_place for node in nodes):
        return
    del trace.graph.nodes[start:]
    versions = _Versions(trace, nodes)
    for node in nodes:
        versions.record(node)
    last = {value: versions.current(value) for value in versions.producers}
    swap = last | {new: old for old, new in last.items()}
    trace.graph.nodes[start:] = [node.renamed(lambda v: swap.get(v, v)) for node in trace.graph.nodes[start:]]


class _Versions:
    def __init__(self, trace: Trace, nodes: list[Node]) -> None:
        self.trace, self.base = trace, Aliases(nodes).base
        self.producers: dict[Value, Node] = {}  # of each value so far
        self.latest: dict[Value, Value] = {}
        self.views: dict[Value, ViewOperation] = {}
        self.shown: dict[Value, Value] = {}  # of each view: the version of its base that its own latest shows

    def record(self, node: Node) -> None:
        adds = any(isinstance(step, PostSum) for step in node.operation.post)
        if node.in_place and self.base(node.result) in self.producers and not adds:
            written = Value(node.result.shape, node.result.dtype)
            self.trace.graph.nodes.append(node._replace(result=written, in_place=False).renamed(self.current))
            self._replace(node.result, written)
        else:
            self.trace.graph.nodes.append(node.renamed(self.current))
        self.producers |= dict.fromkeys(made_by(node), node)
        if isinstance(node.operation, ViewOperation):
            self.views[node.result], self.shown[node.result] = node.operation, self.current(self.base(node.result))

    def current(self, value: Value) -> Value:
        """A view is taken again, if its base has a newer version."""
        base, stale = self.base(value), []
        version, view = self.latest.get(base, base), value
        while self.shown.get(view, version) is not version:
            stale.append(view)
            view = self.views[view].src
        for view in reversed(stale):
            self.latest[view], self.shown[view] = Value(view.shape, view.dtype), version
            self.trace.graph.nodes.append(self.producers[view].renamed(lambda v: self.latest.get(v, v)))
        return self.latest.get(value, value)

    def _replace(self, target: Value, new: Value) -> None:
        """Goes from a view out to its base."""
        record, true = self.trace.record, self.trace.value(True, "vjp")
        while target in self.shown:
            view = self.views[target]
            if isinstance(view, Transpose):
                new = record(Transpose(new, view.inverse))
            elif isinstance(view, Reshape):
                new = record(Reshape(new, view.src.shape))
            elif isinstance(view, ViewAt):
                new = record(view.put_back(self.current(view.src), new))
            else:
                assert isinstance(view, Slice)
                parts = record(Reorder(true, Desc(new.shape, BOOL, "any"))), new
                is_written, placed = (record(SliceBackward(part, view.src.shape, view.index)) for part in parts)
                new = record(Select(is_written, placed, self.current(view.src)))
            target = view.src
        self.latest[target] = new
