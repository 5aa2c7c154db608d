"""Telling what each product of a region is, and writing the ops that do the same."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright.compiler.passes.graph.attention.axes import (
    Axes,
    Axis,
    Labelled,
    NoMatch,
    broadcast,
    finest,
    new_axis,
    of_result,
    rearranges,
)
from tilewright.compiler.passes.graph.attention.builder import Builder
from tilewright.compiler.passes.graph.attention.chain import Chain
from tilewright.compiler.passes.graph.attention.region import Region, epilogue_of
from tilewright.core.dtypes import DType
from tilewright.core.tree import leaves
from tilewright.primitives.base.graph import Node, Operand, Value, needed, stored
from tilewright.primitives.elementwise.eltwise import Binary
from tilewright.primitives.matmul.matmul import Matmul
from tilewright.primitives.movement.views import Transpose
from tilewright.primitives.reductions.reduce import ReduceOp


class Sink(NamedTuple):
    """A product that consumes a value of the region."""

    node: Node
    weights: Labelled  # that value
    other: Labelled
    summed: Axis
    width: Axis  # of `other`, which the result keeps
    axes: Axes  # of the result


class Pair(NamedTuple):
    """The operands of a product that makes a value of the region."""

    of_queries: Labelled
    of_keys: Labelled
    head_dim: Axis


class Match:
    """A region, seen as attention whose keys are the factors `keys`. Its ops have the order of `layout`.

    With `lifts_scale`, a scalar that multiplies the keys becomes `key_scale`, which spares a copy of a cache.
    """

    def __init__(self, region: Region, layout: Axes, keys: Axis, lifts_scale: bool) -> None:
        self._lifts_scale = lifts_scale
        self.key_scale: Value | None = None
        self.region, self.editor, self.keys = region, region.editor, finest(keys)
        self.old = list(region.nodes)
        self.builder = Builder(region.editor, region.real, max(map(self.editor.places.__getitem__, self.old)))
        if not self.keys:
            raise NoMatch
        self._whole = finest(*region.axes[region.sources[0].result][-2:], keys)
        self.pairs = [self._pair(node) for node in region.sources]
        self.query, self.key, self.head_dim = self.pairs[0]
        self.sinks = [self._sink(node) for node in region.sinks]

        with_keys = [*(pair.of_keys for pair in self.pairs), *(s.other for s in self.sinks if self.sums_keys(s))]
        shared = {factor for labelled in with_keys for factor in labelled.factors}
        others = [factor for factor in finest(*layout) if factor not in self.keys]
        self.rows = tuple(factor for factor in others if factor not in shared)[-1:]
        self.batch: Axes = tuple((factor,) for factor in others if factor not in self.rows)
        self.chain = Chain(region, self.builder, (*self.batch, self.rows, self.keys))
        modes = {node.operation.fpmath for node in (*region.sources, *region.sinks)}
        self.fpmath = modes.pop() if len(modes) == 1 else "strict"

    def sums_keys(self, sink: Sink) -> bool:
        return set(finest(sink.summed)) == set(self.keys)

    def by_query(self, last: Axis) -> Axes:
        return *self.batch, self.rows, last

    def by_key(self, last: Axis) -> Axes:
        return *self.batch, self.keys, last

    def weights(self, sink: Sink) -> Value:
        return self.chain.name(*sink.weights)

    def is_same(self, sink: Sink, ours: Labelled, head_dim: Axis) -> bool:
        """Whether the sink's other operand is this one, which runs over `head_dim` where that runs over its width."""
        theirs = sink.other
        if len(sink.width) != len(head_dim) or _identity(theirs.operand) != _identity(ours.operand):
            return False
        names = dict(zip(sink.width, head_dim))
        return [tuple(names.get(f, f) for f in finest(axis)) for axis in theirs.axes] == [*map(finest, ours.axes)]

    def last_of(self, sink: Sink, kept: Sequence[Axis]) -> tuple[Node, Axes]:
        """The sink, or the sum after it by which only factors of `kept` are left. And the axes of its result."""
        node, axes = sink.node, sink.axes
        while not set(finest(*axes)) <= set(finest(*kept)):
            users = [*self.editor.users[node.result]]
            if len(users) != 1 or node.result in self.editor.outputs or not _is_only_a_sum(node):
                raise NoMatch
            source, [node] = node.result, users
            operation = node.operation
            is_copy = self.builder.copied(node) is source and source.shape == node.result.shape
            if is_copy or rearranges(operation):
                axes = of_result(operation, axes, node.result)
            elif isinstance(operation, ReduceOp) and operation.algorithm == "sum" and isinstance(operation.src, Value):
                if not set(finest(*(axes[axis] for axis in operation.axis))).isdisjoint(finest(self.keys, sink.width)):
                    raise NoMatch
                axes = tuple(() if axis in operation.axis else axes[axis] for axis in operation.shown)
            else:
                raise NoMatch
            self.old.append(node)
        return node, axes

    def type_for(self, node: Node) -> DType:
        """Of the op's result that takes the place of this node's."""
        return node.result.dtype if _is_only_a_sum(node) else self.region.real

    def deliver(self, value: Value, axes: Axes, node: Node, target: Axes) -> None:
        """Makes the node's result from an op's, and does what was fused into the node."""
        builder, wanted = self.builder, set(finest(*target))
        varying = enumerate(zip(axes, value.shape))
        if summed := tuple(n for n, (axis, size) in varying if size != 1 and wanted.isdisjoint(finest(axis))):
            value = builder.add(ReduceOp(value, "sum", summed, True), value.dtype)
        value = builder.shaped(builder.arranged(value, axes, target), node.result.shape)
        if _is_only_a_sum(node) and self.editor.aliases.is_never_written(node.result):
            builder.keep(Node(Transpose(value, tuple(range(len(value.shape)))), node.result))
            return
        if isinstance(node.operation, Matmul) and node.operation.bias is not None:
            value = builder.add(Binary(value, node.operation.bias, "add"), self.region.real)
        builder.keep(Node(epilogue_of(node.operation, value), node.result, node.in_place))

    def commit(self, early: Node | None = None, its_results: Sequence[Value] = ()) -> None:
        """The new nodes run where the last old one did, but for those that take the place of `early`."""
        editor, nodes = self.editor, self.builder.nodes
        last = max(map(editor.places.__getitem__, self.old))
        for node in self.old:
            if not editor.can_wait(node, last) or (node.overwritten and editor.places[node] != last):
                raise NoMatch
        if not all(editor.can_wait(node, last) for node in self.builder.skipped):
            raise NoMatch
        parts = [(last, nodes)]
        if early is not None and editor.places[early] != last:
            first = set(needed(nodes, its_results)[0])
            if any(node.overwritten for node in first):
                raise NoMatch
            parts = [(editor.places[early], [node for node in nodes if node in first])]
            parts.append((last, [node for node in nodes if node not in first]))
        editor.replace(set(self.old), parts)

    def _pair(self, node: Node) -> Pair:
        product: Any = node.operation
        *batch, rows, columns = self.region.axes[node.result]
        head_dim = new_axis(product.src.shape[-1])
        a = Labelled(product.src, broadcast((*batch, rows, head_dim), product.src.shape))
        b = Labelled(product.weights, broadcast((*batch, head_dim, columns), product.weights.shape))
        if set(self.keys) <= set(finest(rows)):
            a, b = b, a
        elif not set(self.keys) <= set(finest(columns)):
            raise NoMatch
        a = self.builder.origin(a, (*self._whole, *head_dim))
        repeated = tuple(factor for factor in a.factors if factor not in head_dim)
        b = self.builder.origin(b, (*self._whole, *head_dim), repeated)
        if self._lifts_scale and (unscaled := self.builder.unscaled(b)):
            b, self.key_scale = unscaled
            b = self.builder.origin(b, (*self._whole, *head_dim), repeated)
        return Pair(a, b, head_dim)

    def _sink(self, node: Node) -> Sink:
        product: Any = node.operation
        is_left = stored(product.src) in self.region.axes
        weights, other = (product.src, product.weights) if is_left else (product.weights, product.src)
        axes = self.region.axes[stored(weights)]
        batch = ((),) * (len(node.result.shape) - len(axes)) + axes[:-2]
        if any(size != 1 and not axis for axis, size in zip(batch, node.result.shape)):
            raise NoMatch  # the weights are repeated
        kept, summed = axes[-2:] if is_left else axes[:-3:-1]
        width = new_axis(other.shape[-1 if is_left else -2])
        own = broadcast((*batch, *((summed, width) if is_left else (width, summed))), other.shape)
        has_keys = not set(finest(summed)).isdisjoint(self.keys)
        if has_keys and set(finest(summed)) != set(self.keys):
            raise NoMatch
        repeated = tuple(factor for factor in self.query.factors if has_keys and factor not in self.head_dim)
        labelled = self.builder.origin(Labelled(other, own), (*self._whole, *width), repeated)
        result = *batch, *((kept, width) if is_left else (width, kept))
        return Sink(node, Labelled(weights, axes), labelled, summed, width, result)


def _is_only_a_sum(node: Node) -> bool:
    """In a float type, with nothing fused into it."""
    is_sum = node.operation.is_bare and getattr(node.operation, "bias", None) is None
    return is_sum and not node.in_place and node.result.dtype.is_float


def _identity(operand: Operand) -> tuple[Any, ...]:
    return *leaves(operand).items(), getattr(operand, "group", None)
