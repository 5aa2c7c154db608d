"""Each element's own position along an axis."""

from dataclasses import dataclass
from typing import Any

from tilewright.core.dims import Shape
from tilewright.core.dtypes import S32, DType
from tilewright.kernels.formula import Expr, index
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.base.operation import Pointwise


@dataclass(eq=False)
class Iota(Pointwise):
    name, operands = "iota", ()
    shape: Any
    axis: int

    def check(self, ask: Checker) -> Shape:
        self.shape = shape = ask.sizes("shape", self.shape)
        self.axis = ask.axis(self.axis, len(shape))
        return shape

    def result_type(self) -> DType:
        return S32

    def formula(self, plan: Lowering, *operands: Expr) -> Expr:
        position = index(self.axis)
        return position.to(S32) if plan.node.result.dtype is S32 else position
