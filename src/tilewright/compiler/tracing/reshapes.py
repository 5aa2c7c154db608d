"""Writes to the result of a reshape.

Whether a reshape shares its source's memory depends on the layout, which NumPy and we each choose. That cannot show
while the source is never looked at again. Otherwise the two must be certain to share it.
"""

from collections.abc import Iterable, Iterator

from tilewright.core.desc import Desc
from tilewright.core.errors import InvalidArgument
from tilewright.core.memory import desc_of
from tilewright.core.tree import leaves
from tilewright.primitives.base.graph import Graph, Node, Value
from tilewright.primitives.base.operation import Operation, Pointwise
from tilewright.primitives.elementwise.reorder import Reorder, Size
from tilewright.primitives.matmul.matmul import Matmul
from tilewright.primitives.movement.concat import Concat
from tilewright.primitives.movement.pad import Pad
from tilewright.primitives.movement.views import Reshape, Slice, Transpose, ViewOperation
from tilewright.primitives.reductions.reduce import ReduceOp

_KEEP_ORDER = Pointwise, Size, Slice, Reshape, Concat, Pad, ReduceOp, Matmul


class Reshapes:
    """Follows the nodes of `graph` as they come."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.prototypes: dict[Value, Value] = {}  # what NumPy lays a new array out like, as in `zeros_like`
        self._makers: dict[Value, Operation] = {}
        self._unsettled: dict[Value, set[Reshape]] = {}  # by base: those written through, which may be copies

    def add(self, node: Node) -> None:
        written = node.overwritten.values()
        if self._unsettled:
            self.look_at([*leaves(node.operation).values(), *written])
        for target in written:
            base, reshapes = self._origin(target)
            if reshapes:
                self._unsettled.setdefault(base, set()).update(reshapes)
                self.look_at([base] if base in self.graph.inputs else [])  # as the caller will
        if not node.in_place:
            self._makers[node.result] = node.operation

    def look_at(self, values: Iterable[Value]) -> None:
        for base, reshapes in map(self._origin, values):
            for reshape in self._unsettled.get(base, set()) - reshapes:
                if not self._is_row_major(reshape.src):
                    raise InvalidArgument(
                        "reshape: its result is written, and the layout decides whether its source changes too; "
                        "write to the source, or to a copy of the result"
                    )
                reshape.must_share = True
                self._unsettled[base].remove(reshape)

    def _origin(self, value: Value) -> tuple[Value, set[Reshape]]:
        """Its base, and the reshapes on the way there that may be copies."""
        reshapes = set()
        while isinstance(view := self._makers.get(value), ViewOperation):
            if isinstance(view, Reshape) and view.may_copy and not view.must_share:
                reshapes.add(view)
            value = view.src
        return value, reshapes

    def _is_row_major(self, value: Value) -> bool:
        """Whether NumPy is certain to lay its axes out in order, as it does where nothing was transposed."""
        for each in self._history(value):
            maker, declared = self._makers.get(each), self.graph.inputs.get(each)
            if each in self.graph.constants:
                declared = desc_of(self.graph.constants[each], "constant")
            if not (_is_in_order(declared) if declared else _keeps_order(maker)):
                return False
        return True

    def _history(self, value: Value) -> Iterator[Value]:
        """It and all that it was made from."""
        pending, seen = [value], {value}
        while pending:
            yield (value := pending.pop())
            sources = {*leaves(self._makers[value]).values()} if value in self._makers else set()
            sources.add(self.prototypes.get(value, value))
            pending += sources - seen
            seen |= sources


def _is_in_order(desc: Desc) -> bool:
    axes = [axis for axis in desc.order if desc.shape[axis] != 1]
    return not desc.is_any and not desc.blocks and axes == sorted(axes)


def _keeps_order(operation: Operation | None) -> bool:
    if isinstance(operation, Transpose):
        return operation.axes == tuple(sorted(operation.axes))
    if isinstance(operation, Reorder):
        return operation.desc is None or operation.desc.is_any or _is_in_order(operation.desc)
    return isinstance(operation, _KEEP_ORDER)
