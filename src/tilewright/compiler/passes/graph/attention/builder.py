"""The nodes that replace a match: views that bring operands into the ops' axes, and results back out."""

from typing import Any, TypeGuard, TypeVar

import numpy as np

from tilewright.compiler.passes.graph.attention.axes import (
    Axes,
    Axis,
    Factor,
    Labelled,
    NoMatch,
    broadcast,
    extent,
    finest,
    of_source,
    rearranges,
)
from tilewright.compiler.passes.graph.attention.editor import Editor, Place
from tilewright.core.desc import MAX_RANK, Desc
from tilewright.core.dims import Dim, Shape, Symbolic, product
from tilewright.core.dtypes import F32, F64, S64, DType
from tilewright.core.errors import InvalidArgument
from tilewright.core.quantized import Quantized
from tilewright.core.tree import leaves
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.graph import Node, Operand, Value, made_by
from tilewright.primitives.base.operation import Operation
from tilewright.primitives.elementwise.broadcast import Broadcast
from tilewright.primitives.elementwise.eltwise import Binary
from tilewright.primitives.elementwise.quantize import Dequantize
from tilewright.primitives.elementwise.reorder import Reorder, Size
from tilewright.primitives.movement.strided import Expand, Stretch
from tilewright.primitives.movement.views import Reshape, Transpose, ViewOperation

Given = TypeVar("Given", bound=Operand)


def recorded(operation: Operation, dtype: DType, is_weak: bool = False) -> Node:
    """It must take every size that the graph takes: no head too large for the kernel, and no new requirement."""
    ask = Checker(operation.name, [])
    try:
        result = Value(operation.check(ask), dtype, is_weak)
    except InvalidArgument:
        raise NoMatch from None
    if ask.requirements or len(result.shape) > MAX_RANK:
        raise NoMatch
    return Node(operation, result, extras=operation.extra_results(result))


def is_scalar(operand: Operand) -> TypeGuard[Value]:
    return isinstance(operand, Value) and product(operand.shape) == 1


class Builder:
    def __init__(self, editor: Editor, real: DType, place: Place) -> None:
        self.editor, self.real, self.place = editor, real, place
        self.skipped: list[Node] = []  # whose operands the new nodes read, which must be the same by `place`
        self.nodes: list[Node] = []
        self.producers: dict[Value, Node] = {}  # of the new values, with those that only a Function holds
        self._arranged: dict[Any, Value] = {}

    def keep(self, node: Node) -> Node:
        self.nodes.append(node)
        self.producers |= dict.fromkeys(made_by(node), node)
        return node

    def add(self, operation: Operation, dtype: DType, is_weak: bool = False) -> Value:
        return self.keep(recorded(operation, dtype, is_weak)).result

    def view(self, operation: ViewOperation) -> Value:
        return self.add(operation, operation.src.dtype, operation.src.is_weak)

    def binary(self, a: Value, b: Value, algorithm: str, dtype: DType | None = None) -> Value:
        return self.add(Binary(a, b, algorithm), dtype or self.real)

    def scalar(self, number: float | Dim) -> Value:
        if isinstance(number, Symbolic):
            return self.add(Size(number), S64, is_weak=True)
        value = Value((), F64 if isinstance(number, float) else S64, is_weak=True)
        self.editor.graph.constants[value] = np.array(number, value.dtype.numpy)
        return value

    def stretched(self, operand: Given, shape: Shape, dtype: DType | None = None) -> Given | Value:
        own = operand.dtype if isinstance(operand, Value) else self.real
        if operand.shape == shape and dtype in (None, own):
            return operand
        return self.add(Reorder(operand, Desc(shape, dtype or own, "any")), dtype or own)

    def zeros(self, shape: Shape, dtype: DType = F32) -> Value:
        return self.add(Reorder(self.scalar(0.0), Desc(shape, dtype, "any")), dtype)

    def producer(self, value: Operand) -> Node | None:
        """If what it reads and makes never changes, so that it can be done later or not at all."""
        if not isinstance(value, Value):
            return None
        if value in self.producers:
            return self.producers[value]
        node = self.editor.producers.get(value)
        is_fixed = node and self.editor.aliases.is_never_written(value, *leaves(node.operation).values())
        return node if node and (is_fixed or isinstance(node.operation, Transpose)) else None

    def _skippable(self, value: Operand) -> Node | None:
        """Its producer, also where that reads a cache, if nothing writes to that between there and `place`."""
        node = self.editor.producers.get(value) if isinstance(value, Value) else None
        if (fixed := self.producer(value)) or not node or not self.editor.can_wait(node, self.place):
            return fixed
        self.skipped.append(node)
        return node

    def is_fixed_scalar(self, operand: Operand) -> TypeGuard[Value]:
        return is_scalar(operand) and self.editor.aliases.is_never_written(operand)

    def number(self, value: Operand) -> float | None:
        """Of a constant with one element."""
        while (node := self.producer(value)) and rearranges(node.operation):
            [value] = leaves(node.operation).values()
        data = self.editor.graph.constants.get(value) if isinstance(value, Value) else None
        return None if data is None or product(value.shape) != 1 else float(np.asarray(data).item())

    def copied(self, node: Node) -> Value | None:
        """The value that the node only copies or repeats, as a product with ones does."""
        sources: list[Operand] = []
        match node.operation:
            case Reorder(src) | Broadcast(src) | Expand(src) if not isinstance(node.operation, Stretch):
                sources = [src]
            case Binary(Value() as a, Value() as b, "mul"):
                constants = self.editor.graph.constants
                sources = [x for x, y in ((a, b), (b, a)) if y in constants and (np.asarray(constants[y]) == 1).all()]
        return next((x for x in sources if isinstance(x, Value) and x.dtype is node.result.dtype), None)

    def origin(self, labelled: Labelled, whole: Axis, repeated: Axis = ()) -> Labelled:
        """What a product's operand is a view, a copy or a dequantized form of. It may lack the `repeated` factors."""
        while (node := self._skippable(labelled.operand)) and (operation := node.operation).is_bare:
            dtype = node.result.dtype
            if isinstance(operation, ViewOperation) and rearranges(operation):
                try:
                    labelled = Labelled(operation.src, of_source(operation, labelled.axes, operation.src, whole))
                except NoMatch:
                    break
            elif isinstance(operation, Dequantize) and dtype.is_float and dtype.bits >= 16:
                labelled = Labelled(operation.q, labelled.axes)
            elif copied := self.copied(node):
                source = Labelled(copied, broadcast(labelled.axes, copied.shape))
                if not set(labelled.factors) <= {*source.factors, *finest(repeated)}:
                    break
                labelled = source
            else:
                break
        return labelled

    def unscaled(self, labelled: Labelled) -> tuple[Labelled, Value] | None:
        """If it is a product with a scalar: the other operand, and that."""
        node = self._skippable(labelled.operand)
        if node and isinstance(op := node.operation, Binary) and op.algorithm == "mul" and op.is_bare:
            for x, scale in (op.a, op.b), (op.b, op.a):
                is_like = isinstance(x, Value) and (x.shape, x.dtype) == (node.result.shape, node.result.dtype)
                if is_like and is_scalar(scale) and node.result.dtype.is_float and node.result.dtype.bits >= 16:
                    return Labelled(x, labelled.axes), scale
        return None

    def operand(self, labelled: Labelled, target: Axes) -> Operand:
        """With the axes of `target`, of size 1 where it does not vary."""
        operand, axes = labelled
        if isinstance(operand, Value):
            return self.arranged(operand, axes, target)
        try:
            parts = [getattr(operand, name) for name in operand.parts]
            parts = [part and self.arranged(part, axes, target) for part in parts]
        except NoMatch:
            return self.arranged(self.add(Dequantize(operand), self.real), axes, target)
        groups = dict(zip(map(finest, axes), operand.group or ()))
        return Quantized(*parts, group=operand.group and tuple(groups.get(finest(axis), 1) for axis in target))

    def arranged(self, value: Value, axes: Axes, target: Axes) -> Value:
        """Along an axis of one factor it may be shorter than that, as scales that groups share are."""
        if not value.shape:
            return value
        sizes: dict[Factor, Dim] = {}
        for axis, size in zip(map(finest, broadcast(axes, value.shape)), value.shape):
            if len(axis) > 1 and size != extent(axis):
                raise NoMatch
            sizes |= {factor: factor.size if len(axis) > 1 else size for factor in axis}
        groups = [[factor for factor in finest(axis) if factor in sizes] for axis in target]
        for group, axis in zip(groups, target):
            if len(finest(axis)) > 1 and group and product(sizes[factor] for factor in group) != extent(axis):
                raise NoMatch  # it would have to be repeated
        order = tuple([*sizes].index(factor) for factor in finest(*groups))
        shape = tuple(product(sizes[factor] for factor in group) for group in groups)
        if len(order) != len(sizes):
            raise NoMatch
        key = value, (*sizes.values(),), order, shape
        if key not in self._arranged:
            if order != tuple(sorted(order)):
                value = self.view(Transpose(self.shaped(value, (*sizes.values(),)), order))
            self._arranged[key] = self.shaped(value, shape)
        return self._arranged[key]

    def shaped(self, value: Value, shape: Shape) -> Value:
        return value if value.shape == shape else self.view(Reshape(value, shape))
