"""A region's steps in the axes of the ops, with no view between them."""

from collections.abc import Hashable, Sequence

from tilewright.compiler.autodiff.steps import changed
from tilewright.compiler.passes.graph.attention.axes import (
    Axes,
    Axis,
    NoMatch,
    broadcast,
    extent,
    finest,
    of_source,
    rearranges,
)
from tilewright.compiler.passes.graph.attention.builder import Builder, is_scalar, recorded
from tilewright.compiler.passes.graph.attention.region import Region, is_coarse
from tilewright.core.dtypes import F64, DType
from tilewright.core.quantized import Quantized
from tilewright.core.tree import leaves, map_leaves, outline
from tilewright.primitives.attention.function import Function
from tilewright.primitives.base.dropout import Dropout
from tilewright.primitives.base.graph import Node, Operand, Value
from tilewright.primitives.base.operation import Operation
from tilewright.primitives.elementwise.eltwise import Binary, Eltwise
from tilewright.primitives.elementwise.iota import Iota
from tilewright.primitives.elementwise.quantize import Dequantize
from tilewright.primitives.elementwise.reorder import Reorder
from tilewright.primitives.reductions.softmax import Softmax, SoftmaxGradient

MAX_MASK_DEPTH = 8  # in nodes: how much of the making of a mask moves into the kernel


class Chain:
    """`axes` are those of the scores: one for each factor of the batch, then the queries and the keys."""

    def __init__(self, region: Region, builder: Builder, axes: Axes) -> None:
        self.builder, self.axes, self.region = builder, axes, region
        self.products = [Value(tuple(map(extent, axes)), region.real) for _ in region.sources]
        self.made: dict[Value, Node] = {}  # in order
        self.names = {node.result: value for node, value in zip(region.sources, self.products)}
        self._held: dict[Hashable, Value] = {}
        self._masks: dict[tuple[Value, Axes], Value] = {}
        for node in region.steps:
            self.names[node.result] = self._step(node, region.axes[node.result], MAX_MASK_DEPTH)

    def name(self, operand: Operand, axes: Axes) -> Value:
        """Of an operand that is a value of the region, or one quantized."""
        if isinstance(operand, Value):
            return self.names[operand]
        return self._step(Node(Dequantize(operand), Value(operand.shape, self.region.real)), axes, MAX_MASK_DEPTH)

    def operation(self, value: Operand) -> Operation | None:
        node = self.made.get(value) if isinstance(value, Value) else None
        return node and node.operation

    def between(self, arguments: Sequence[Value], result: Value) -> list[Node]:
        """The nodes that take them to `result`, which must need no other value that is never stored."""
        wanted, nodes = {result}.difference(arguments), []
        for value, node in reversed(self.made.items()):
            if value in wanted:
                nodes.append(node)
                wanted |= set(leaves(node.operation).values()).difference(arguments)
        if not wanted.isdisjoint(self.products) or not all(map(Function.can_hold, nodes)):
            raise NoMatch
        return nodes[::-1]

    def function(self, arguments: Sequence[Value], result: Value) -> Function | None:
        """None where it would only return its last argument."""
        return None if result is arguments[-1] else Function.of(self.between(arguments, result), arguments, result)

    def comes_from(self, value: Value, source: Value) -> bool:
        reached = {source}
        for result, node in self.made.items():
            if not reached.isdisjoint(leaves(node.operation).values()):
                reached.add(result)
        return value in reached

    def uncast(self, value: Operand, dtype: DType) -> Operand:
        """As it was before any cast to `dtype`, which the kernel makes itself where its products need one."""
        while isinstance(cast := self.operation(value), Reorder) and cast.is_bare and dtype.is_float:
            if not isinstance(value, Value) or value.dtype is not dtype or dtype.bits < 16:
                break
            value = cast.src
        return value

    def undropped(self, value: Operand, dtype: DType) -> tuple[Operand, Dropout | None]:
        """The same, and before its dropout."""
        step = self.operation(value := self.uncast(value, dtype))
        if isinstance(step, Eltwise) and step.dropout and _is_identity(changed(step, dropout=None)):
            return self.uncast(step.src, dtype), step.dropout
        return value, None

    def hold(self, operation: Operation, dtype: DType) -> Value:
        """Equal steps are one, such as the softmax that a gradient computes again from before its dropout."""
        key = outline(operation), dtype, *leaves(operation).values()
        if key not in self._held or getattr(operation, "has_stats", False):
            node = recorded(operation, dtype)
            self.made[node.result] = self.builder.producers[node.result] = node
            self._held[key] = node.result
        return self._held[key]

    def _step(self, node: Node, axes: Axes, depth: int) -> Value:
        operation, dtype = node.operation, node.result.dtype
        if rearranges(operation):
            return self.names[leaves(operation)[".src"]]
        if operation.dropout is not None and finest(*axes) != finest(*self.axes):
            raise NoMatch  # its random numbers follow the elements' order
        if _has_groups(operation):
            raise NoMatch
        operation = map_leaves(lambda value, _: self._operand(value, axes, depth), operation)
        if isinstance(operation, Softmax | SoftmaxGradient):
            if set(finest(axes[operation.axis])) != set(finest(self.axes[-1])):
                raise NoMatch
            quantized = {name: x for name in operation.operands if isinstance(x := getattr(operation, name), Quantized)}
            plain = {name: self.hold(Dequantize(x), self.region.real) for name, x in quantized.items()}
            return self.hold(changed(operation, axis=-1, **plain), dtype)
        if isinstance(operation, Reorder):
            operation.desc = None
        if isinstance(operation, Reorder | Eltwise) and isinstance(source := operation.src, Value):
            may_round = isinstance(operation, Eltwise) or dtype in (self.region.real, F64)
            keeps_value = source.dtype is dtype or (may_round and source.dtype.is_float and dtype.is_float)
            if _is_identity(operation) and keeps_value:
                return source
        if isinstance(operation, Binary) and operation.algorithm == "div" and is_scalar(operation.b):
            operation = changed(operation, b=self._reciprocal(operation.b), algorithm="mul")
        return self.hold(operation, dtype)

    def _reciprocal(self, divisor: Operand) -> Value:
        """A division for each score would cost a good part of what its product does."""
        builder = self.builder
        if number := builder.number(divisor):
            return builder.scalar(1 / number)
        return builder.add(Binary(builder.scalar(1.0), divisor, "div"), self.region.real)

    def _operand(self, value: Value, axes: Axes, depth: int) -> Value:
        if value in self.names:
            return self.names[value]
        axes = tuple(map(finest, broadcast(axes, value.shape)))
        if (value, axes) not in self._masks:
            self._masks[value, axes] = self._mask(value, axes, depth)
        return self._masks[value, axes]

    def _mask(self, value: Value, axes: Axes, depth: int) -> Value:
        """One that varies with both the query and the key is computed in the kernel, where that can be done."""
        builder, node = self.builder, self.builder.producer(value)
        is_whole = all(extent(axis) == size for axis, size in zip(axes, value.shape))
        if node is None or not depth or not is_whole or not all(_meets(axes, axis) for axis in self.axes[-2:]):
            return builder.arranged(value, axes, self.axes)
        operation = node.operation
        try:
            if isinstance(operation, Iota):
                if not operation.is_bare:
                    raise NoMatch
                positions = builder.add(Iota((value.shape[operation.axis],), 0), value.dtype)
                return builder.arranged(positions, (axes[operation.axis],), self.axes)
            if rearranges(operation):
                source = leaves(operation)[".src"]
                return self._operand(source, of_source(operation, axes, source, finest(*axes)), depth - 1)
            if Function.can_hold(node) and operation.dropout is None and not is_coarse(value):
                return self._step(node, axes, depth - 1)
        except NoMatch:
            pass
        return builder.arranged(value, axes, self.axes)


def _meets(axes: Axes, axis: Axis) -> bool:
    return not axis or not set(finest(*axes)).isdisjoint(finest(axis))


def _is_identity(operation: Operation) -> bool:
    if isinstance(operation, Eltwise):
        return (operation.algorithm, operation.alpha, operation.beta) == ("linear", 1, 0) and operation.is_bare
    return operation.is_bare


def _has_groups(operation: Operation) -> bool:
    operands = [getattr(operation, name) for name in operation.operands]
    operands += [getattr(step, name) for step in operation.post for name in step.parts]
    return bool(operation.dst_group) or any(getattr(x, "group", None) for x in (operation, *operands))
