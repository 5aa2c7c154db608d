"""The graph that runs: torch's own nodes, with a call of a segment between each two stages of them."""

import functools
from collections.abc import Callable, Iterable
from operator import getitem
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_leaves

from tilewright.core.dims import Dim, Symbol, evaluate, symbols
from tilewright.core.tags import Order
from tilewright.torch.partition import Partition
from tilewright.torch.segment import Segment
from tilewright.torch.sizes import example_of, laid_out
from tilewright.torch.weights import can_be_prepacked


class Assembly:
    """`run` takes the graph's inputs. `loose` ones may come in another layout than torch expects of them."""

    def __init__(self, module: GraphModule, partition: Partition, weights: set[Node], loose: dict[Node, Order]) -> None:
        self.partition, self.weights, self.loose = partition, set(filter(can_be_prepacked, weights)), loose
        self.graph, self.helpers = Graph(), list[Callable[..., Any]]()
        self._helpers = self.graph.placeholder("helpers")  # FX's code can name no other object
        self._places = {node: place for place, node in enumerate(partition.graph.nodes)}
        self._copies = {node: self.graph.node_copy(node) for node in partition.graph.find_nodes(op="placeholder")}

        output, stages = partition.graph.output_node(), dict[int, list[Node]]()
        self._leaving, self._exact = set(partition.bases(output)), set[Node]()
        for node in output.all_input_nodes:
            if node in partition.visible or node in partition.views:
                self._exact.add(partition.views.get(node, node))
        for node, stage in partition.stages.items():
            stages.setdefault(stage, []).append(node)
            self._leaving.update(base for base in partition.bases(node) if partition.stages[base] != stage)
            self._exact.update(() if partition.is_ours(node) else partition.bases(node))

        for stage, nodes in sorted(stages.items()):
            if stage % 2:
                self._add_segment(nodes)
            else:
                self._add_to_torch(node for node in nodes if node.op != "placeholder")
        self._add_to_torch([output])
        self.run = functools.partial(GraphModule(module, self.graph).forward, self.helpers)

    def _add_to_torch(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            for item in self._with_views([node]):
                if item not in self._copies:
                    self._copies[item] = self.graph.node_copy(item, self._for_torch)

    def _for_torch(self, node: Node) -> Node:
        if node in self.partition.size_nodes and node not in self._copies:
            dim = self.partition.sizes.dim(node.meta["val"])
            names = sorted(symbols([dim]))
            self._copies[node] = self._call(functools.partial(_evaluated, dim, names), *map(self._size, names))
        if node in self.loose:
            self._copies[node] = self._call(functools.partial(laid_out, self.loose.pop(node)), self._copies[node])
        return self._copies[node]

    def _add_segment(self, own: list[Node]) -> None:
        partition, members = self.partition, set(own)
        nodes, outputs = self._with_views(own), [node for node in own if node in self._leaving]
        writes = [partition.writes[node] for node in own if node in partition.writes]
        if not outputs and not writes:
            return
        held = {new: self._copies[old] for old, new in writes if new in outputs and self._can_stand_for(old, new)}
        outputs = [node for node in outputs if node not in held]
        self._copies |= held
        operands = dict.fromkeys(base for node in own for base in partition.bases(node) if base not in members)
        weights = [node for node in operands if node in self.weights]
        inputs = [node for node in operands if node not in self.weights]
        names = sorted(self._symbols([*nodes, *(item for node in nodes for item in node.all_input_nodes)]))
        exact = [node in self._exact for node in outputs]
        segment = Segment(nodes, inputs, weights, names, dict(zip(outputs, exact)), partition.sizes, partition.device)
        given = [[self._copies[node] for node in part] for part in (inputs, weights)]
        results = self._call(segment, *given, [*map(self._size, segment.symbols)])
        self._copies |= {node: self.graph.call_function(getitem, (results, n)) for n, node in enumerate(outputs)}

    def _can_stand_for(self, written: Node, new: Node) -> bool:
        """Whether later stages may read an input's new value from the input. The caller must get memory of its own."""
        is_alike = example_of(written.meta["val"]).same_layout(example_of(new.meta["val"]))
        return is_alike and not self.partition.is_returned(new)

    def _with_views(self, nodes: list[Node]) -> list[Node]:
        """And the views that they read, in the graph's order."""
        found, waiting = set(nodes), list(nodes)
        while waiting:
            views = [item for item in waiting.pop().all_input_nodes if item in self.partition.views]
            waiting += [view for view in views if view not in found]
            found.update(views)
        return sorted(found, key=self._places.__getitem__)

    def _symbols(self, nodes: list[Node]) -> set[Symbol]:
        values, sizes = tree_leaves([node.meta.get("val") for node in nodes]), self.partition.sizes
        found = [size for value in values for size in (value.shape if isinstance(value, torch.Tensor) else [value])]
        return symbols(sizes.dim(size) for size in found if sizes.is_dim(size))

    def _size(self, symbol: Symbol) -> Node:
        node, axis = self.partition.sizes.sources[symbol]
        return self._copies[node] if axis is None else self.graph.call_method("size", (self._copies[node], axis))

    def _call(self, helper: Callable[..., Any], *arguments: Any) -> Node:
        self.helpers.append(helper)
        found = self.graph.call_function(getitem, (self._helpers, len(self.helpers) - 1))
        return self.graph.call_method("__call__", (found, *arguments))


def _evaluated(dim: Dim, names: list[Symbol], *sizes: int) -> int:
    return evaluate(dim, dict(zip(names, sizes)))
