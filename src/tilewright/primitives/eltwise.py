"""Operations on each element alone: eltwise, binary, select and PReLU."""

from dataclasses import dataclass
from typing import Any

from tilewright.core.dims import Shape
from tilewright.core.dtypes import DType
from tilewright.kernels.formula import Expr
from tilewright.primitives import pointwise
from tilewright.primitives.checks import Checker
from tilewright.primitives.graph import Operand
from tilewright.primitives.lowering import Lowering
from tilewright.primitives.operation import Pointwise, first_type


@dataclass(eq=False)
class Eltwise(Pointwise):
    name, operands = "eltwise", ("src",)
    src: Operand
    algorithm: str
    alpha: Any = None
    beta: Any = None

    def check(self, ask: Checker) -> Shape:
        self.algorithm, self.alpha, self.beta = pointwise.read_eltwise(ask, self.algorithm, self.alpha, self.beta)
        return self.src.shape

    def formula(self, plan: Lowering, *operands: Expr) -> Expr:
        return pointwise.eltwise(operands[0], self.algorithm, self.alpha, self.beta, plan.real)


@dataclass(eq=False)
class Binary(Pointwise):
    name, operands = "binary", ("a", "b")
    a: Operand
    b: Operand
    algorithm: str

    def check(self, ask: Checker) -> Shape:
        ask.choice("algorithm", self.algorithm, pointwise.BINARY)
        return super().check(ask)

    def result_type(self) -> DType:
        return first_type(self.a, self.b)

    def formula(self, plan: Lowering, *operands: Expr) -> Expr:
        return pointwise.binary(operands[0], operands[1], self.algorithm, plan.real)


@dataclass(eq=False)
class Select(Pointwise):
    name, operands = "select", ("a", "b", "condition")
    condition: Operand
    a: Operand
    b: Operand

    def result_type(self) -> DType:
        return first_type(self.a, self.b)

    def formula(self, plan: Lowering, *operands: Expr) -> Expr:
        a, b, condition = operands
        return pointwise.select(condition, a, b, plan.real)


@dataclass(eq=False)
class Prelu(Pointwise):
    name, operands = "prelu", ("src", "weights")
    src: Operand
    weights: Operand

    def formula(self, plan: Lowering, *operands: Expr) -> Expr:
        return pointwise.prelu(operands[0], operands[1], plan.real)
