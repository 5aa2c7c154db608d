"""Quantizing with a given scale, and back."""

from dataclasses import dataclass
from typing import Any

from tilewright.core.dims import Shape
from tilewright.core.errors import InvalidArgument
from tilewright.core.quantized import Quantized, read_group
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.graph import Operand, Value
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.base.operation import Operation, Pointwise


@dataclass(eq=False)
class Quantize(Operation):
    """Gives the values alone."""

    name, operands = "quantize", ("src", "scale", "zero_point")
    optional = (*Operation.optional, "zero_point")
    src: Operand
    scale: Value
    zero_point: Value | None
    group: Any

    def check(self, ask: Checker) -> Shape:
        self.group = read_group(self.group, len(self.src.shape), "quantize: group")
        return self.src.shape

    def check_result(self, ask: Checker, result: Value) -> None:
        super().check_result(ask, result)
        target = Quantized(result, 1, group=self.group)
        target.sharing(self.scale, "quantize: scale")
        target.check_zero_point(self.zero_point, "quantize: zero_point")

    def lower(self, plan: Lowering) -> None:
        dst = plan.result(like=[self.src])
        target = Quantized(plan.node.result, self.scale, self.zero_point, group=self.group)
        self.store_result(plan, dst, self.quantized(plan, plan.read(self.src), target))


@dataclass(eq=False)
class Dequantize(Pointwise):
    name, operands = "dequantize", ("q",)
    q: Operand

    def check(self, ask: Checker) -> Shape:
        if not isinstance(self.q, Quantized):
            raise InvalidArgument("dequantize: q: expected a Quantized, got an array")
        return self.q.shape
