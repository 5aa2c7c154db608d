"""A pointwise function inside an op: a few operations that a kernel applies to values which are never stored."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.core.desc import Desc
from tilewright.core.dims import Shape
from tilewright.core.dtypes import F32, DType
from tilewright.core.quantized import Quantized
from tilewright.core.tree import Composite, leaves, map_leaves
from tilewright.kernels.conversion import decode
from tilewright.kernels.formula import Expr, reindex
from tilewright.kernels.view import View
from tilewright.primitives.base.graph import Node, Operand, Value, needed
from tilewright.primitives.base.indices import identity
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.base.operation import Operation, Pointwise
from tilewright.primitives.elementwise.quantize import Dequantize, Quantize
from tilewright.primitives.elementwise.reorder import Reorder


@dataclass(eq=False)
class Function(Composite):
    """Values go by number: the arguments, then what is `captured`, then each step's result. The last is the outcome."""

    captured: tuple[Any, ...]
    steps: tuple[tuple[Operation, Shape, DType, bool], ...]  # an operation on numbers, and the fields of its result

    parts = variadic = ("captured",)

    @staticmethod
    def can_hold(node: Node) -> bool:
        is_pure = not node.overwritten and node.operation.seed is None
        return is_pure and isinstance(node.operation, Pointwise | Reorder | Quantize)

    @staticmethod
    def of(nodes: Sequence[Node], arguments: Sequence[Value], result: Value) -> "Function":
        """Those of `nodes` that lead to `result`, in order. Whatever else they read is captured."""
        nodes = needed(nodes, [result])[0] or [Node(Reorder(result), Value(result.shape, result.dtype))]
        own = {*arguments, *(node.result for node in nodes)}
        read = (value for node in nodes for value in leaves(node.operation).values())
        captured = tuple(dict.fromkeys(value for value in read if value not in own))
        numbers = {value: n for n, value in enumerate((*arguments, *captured, *(node.result for node in nodes)))}
        steps = (
            (map_leaves(lambda value, _: numbers[value], operation), made.shape, made.dtype, made.is_weak)
            for operation, made, *_ in nodes
        )
        return Function(captured, tuple(steps))

    def nodes(self, *arguments: Value) -> list[Node]:
        """Its operations, on new values."""
        values, nodes = [*arguments, *self.captured], []
        for operation, shape, dtype, is_weak in self.steps:
            values.append(Value(shape, dtype, is_weak))
            nodes.append(Node(map_leaves(lambda number, _: values[number], operation), values[-1]))
        return nodes

    def formula(self, plan: Lowering, shape: Shape, *arguments: Expr) -> Expr:
        """The arguments and the outcome are formulas of the axes of `shape`."""
        inner, last = self._lowered(plan, shape, arguments)
        return inner.read_at(last.result, identity(len(shape))).to(plan.real)

    @property
    def dequantized(self) -> Quantized | None:
        """What its last step dequantizes to f32, if that is all that the step does."""
        operation, result, *_ = self.nodes(Value((), F32))[-1]
        if isinstance(operation, Dequantize) and operation.is_bare and result.dtype is F32:
            return operation.q if isinstance(operation.q, Quantized) else None
        return None

    def unscaled(self, plan: Lowering, shape: Shape, argument: Expr) -> Expr:
        """The formula of `dequantized`'s values less their zero point."""
        inner, last = self._lowered(plan, shape, [argument])
        assert isinstance(last.operation, Dequantize)
        at = identity(len(shape))[len(shape) - len(last.result.shape) :]
        return reindex([inner.centred(last.operation.q)], at)[0]

    def _lowered(self, plan: Lowering, shape: Shape, arguments: Sequence[Expr]) -> tuple[Lowering, Node]:
        values = [Value(shape, plan.real) for _ in arguments]
        inner = _Unstored(plan, dict(zip(values, arguments)))
        nodes = self.nodes(*values)
        for node in nodes:
            inner.lower(node)
        return inner, nodes[-1]


class _Unstored(Lowering):
    """The same plan, where some values are formulas."""

    def __init__(self, plan: Lowering, formulas: dict[Value, Expr]) -> None:
        vars(self).update(vars(plan))
        self.formulas = formulas

    def read(self, operand: Operand) -> Expr:
        if isinstance(operand, Value) and operand in self.formulas:
            return self.formulas[operand]
        return super().read(operand)

    def lower(self, node: Node) -> None:
        self.node, operation, dtype = node, node.operation, node.result.dtype
        operands = [getattr(operation, name) for name in operation.operands]
        if isinstance(operation, Quantize):
            target = Quantized(node.result, operation.scale, operation.zero_point, group=operation.group)
            value = operation.quantized(self, self.read(operation.src), target)
        elif isinstance(operation, Pointwise):
            value = operation.formula(self, *map(self.broadcast, operands))
        else:
            value = self.broadcast(operands[0])
        is_cast = not isinstance(operation, Pointwise) or operation.post or operation.dst_scale or operation.dropout
        if is_cast or not dtype.is_float:
            [store] = operation.finish(self, View.new(Desc.dense(node.result.shape, dtype)), value)
            value = decode(store.value, dtype)
        self.formulas[node.result] = value.to(self.real) if dtype.is_float else value
