"""Sharing a graph's nodes out between torch and as few programs as their order allows."""

from operator import getitem
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from tilewright.core.dims import is_static
from tilewright.torch.operators import has_rule
from tilewright.torch.sizes import Sizes, order_of
from tilewright.torch.translation import is_operand, refusal

_ALIASES = torch.ops.aten.alias.default, torch.ops.aten.detach.default
_EMPTIES = torch.ops.aten.empty.memory_format, torch.ops.aten.empty_like.default, torch.ops.aten.new_empty.default
_COPY = torch.ops.aten.copy_.default


class Partition:
    """Torch runs the even `stages`, and a program each odd one.

    Two kinds of node have no stage, because whoever needs one works it out: `size_nodes` and `views`. So a
    view that leaves a program is torch's own, and shares memory as it would in eager mode.

    Torch's tracing leaves one write for each input that changes, at the end. Ours are in `writes`, with the input and
    its new value.
    """

    def __init__(self, graph: Graph, visible: int | None) -> None:
        self.graph, self.sizes = graph, Sizes(graph)
        for node in graph.find_nodes(op="call_function", target=_COPY):  # its result is the input itself
            graph.output_node().replace_input_with(node, node.all_input_nodes[0])
        self.visible = {item for item in tree_leaves(graph.output_node().args)[:visible] if isinstance(item, Node)}
        for node in graph.nodes:
            if node.target in _ALIASES and node not in self.visible:
                node.replace_all_uses_with(node.args[0])
                graph.erase_node(node)
        tensors = [value for node in graph.nodes if isinstance(value := node.meta.get("val"), torch.Tensor)]
        self.device = next((tensor.device for tensor in tensors if tensor.is_cuda), torch.device("cpu"))
        self._reads_storage = any("as_strided" in str(node.target) for node in graph.nodes)
        self.size_nodes: set[Node] = set()
        self.views: dict[Node, Node] = {}  # and what each is a view of, in the end
        self.stages: dict[Node, int] = {}
        self.writes: dict[Node, list[Node]] = {}
        self._reasons: dict[Node, str] = {}
        self._sharers = {node: node for node in graph.find_nodes(op="placeholder")}  # each with the input it shows
        self._readers = {node: list[Node]() for node in self._sharers}
        self._place_early()
        self._delay_ours()

    def is_ours(self, node: Node) -> bool:
        return self.stages.get(node, 0) % 2 == 1

    def bases(self, node: Node) -> list[Node]:
        """The nodes with a stage that it reads."""
        return [self.views.get(item, item) for item in node.all_input_nodes if item not in self.size_nodes]

    def is_returned(self, node: Node) -> bool:
        """Itself, or a view of it."""
        views = (user for user in node.users if self._is_view(user) or user.target is getitem)
        return self.graph.output_node() in node.users or any(map(self.is_returned, views))

    def written_early(self) -> set[Node]:
        """The inputs that may have changed by the time that the last program runs."""
        last = max((stage for stage in self.stages.values() if stage % 2), default=0)
        writes = (node for node, stage in self.stages.items() if stage < last and self._is_write(node))
        return {node.all_input_nodes[0] for node in writes}

    def left(self) -> list[tuple[str, str]]:
        """The operator of each node that stays with torch, and why. Arithmetic on Python's numbers is not listed."""
        return [
            (str(node.target), reason)
            for node, reason in self._reasons.items()
            if any(isinstance(value, torch.Tensor) for value in tree_leaves(node.meta.get("val")))
        ]

    def _place_early(self) -> None:
        ordered = 0  # the stage of the latest node that draws random numbers or has another effect
        for node in self.graph.nodes:
            first: Any = node.args[0] if node.args else None
            if node.op == "output":
                continue
            if self._is_view(node) or (node.target is getitem and self._is_view(first)):
                self._sharers |= {node: self._sharers[first]} if first in self._sharers else {}
            if self.sizes.is_dim(node.meta.get("val")):
                self.size_nodes.add(node)
            elif node.op in ("placeholder", "get_attr"):
                self.stages[node] = 0
            elif node.target is getitem and first in self.views:
                self.views[node] = self.views[first]
            elif node.target is getitem:
                self.stages[node] = self.stages[first]
            elif node.target is _COPY and self._can_write(node):
                self.writes[node] = node.all_input_nodes
                self.stages[node] = self._after(node, parity=1)
            elif reason := self._refusal(node):
                self._reasons[node] = reason
                stage = self._after(node, parity=0)
                if node.is_impure():
                    stage = ordered = max(stage, ordered)
                self.stages[node] = stage
            elif self._is_view(node):
                self.views[node] = self.views.get(first, first)
            else:
                self.stages[node] = self._after(node, parity=1)
            for item in node.all_input_nodes if node in self.stages else ():
                self._readers.get(self._sharers.get(item, node), []).append(node)

    def _can_write(self, node: Node) -> bool:
        """A program takes an input with gaps only if its sizes are fixed."""
        if node.users or len(operands := node.all_input_nodes) != 2 or operands[0] not in self._readers:
            return False
        old, new = (item.meta["val"] for item in operands)
        if order_of(old) is None and not (is_static(*old.shape, *old.stride()) and 0 not in old.stride()):
            return False
        if not all(is_operand(value, self.sizes, self.device) for value in (old, new)):
            return False
        return (old.dtype, self.sizes.shape(old.shape)) == (new.dtype, self.sizes.shape(new.shape))

    def _refusal(self, node: Node) -> str | None:
        if node.target in _EMPTIES and not all(
            has_rule(user.target) or self.sizes.is_dim(user.meta.get("val")) for user in node.users
        ):
            return "it only allocates memory"  # for torch, which needs no zeros in it
        if reason := refusal(node, self.sizes, self.device):
            return reason
        if self._is_view(node):
            return "a bound is known only at run time" if self.bases(node)[1:] else None
        value = node.meta["val"]
        if self._reads_storage and isinstance(value, torch.Tensor):
            offset = value.storage_offset()
            if order_of(value) is None or not isinstance(offset, int) or offset:
                return "its result has gaps, which as_strided may count on"
        return None

    def _awaited(self, node: Node) -> list[Node]:
        """A write to an input also waits for all that read the old values."""
        written = self._sharers.get(node.all_input_nodes[0], node) if self._is_write(node) else node
        return [*self.bases(node), *(reader for reader in self._readers.get(written, ()) if reader < node)]

    def _after(self, node: Node, parity: int) -> int:
        stage = max((self.stages[other] for other in self._awaited(node)), default=0)
        return stage + (stage % 2 != parity)

    def _delay_ours(self) -> None:
        """Next to its first reader, a mask or a cast of weights is fused or folded, and does not pass through torch."""
        last = max(self.stages.values(), default=0) | 1
        last -= 2 * (last > 1 and last not in self.stages.values())
        needed_by: dict[Node, int] = {}
        for node in reversed(self.stages):
            if self.is_ours(node) and node.target is not getitem and node not in self.writes:
                self.stages[node] = needed_by.get(node, last)
            is_part = self.is_ours(node) and node.target is getitem
            stage = needed_by.get(node, last) if is_part else self.stages[node]
            for base in self._awaited(node):
                needed_by[base] = min(needed_by.get(base, last), stage - (stage % 2 == 0))
        for node in self.stages:
            if node.target is getitem:
                self.stages[node] = self.stages[node.all_input_nodes[0]]

    @staticmethod
    def _is_view(node: Node) -> bool:
        return node.target is torch.ops.aten._unsafe_view.default or bool(getattr(node.target, "is_view", False))

    @staticmethod
    def _is_write(node: Node) -> bool:
        return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable
