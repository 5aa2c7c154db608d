"""Softmax and its logarithm."""

import math
from dataclasses import dataclass

from tilewright.core.dims import Shape
from tilewright.core.dtypes import F32, DType
from tilewright.kernels import functions
from tilewright.kernels.formula import loop, reindex, total
from tilewright.kernels.plan import Fold, Reduce
from tilewright.primitives.checks import Checker
from tilewright.primitives.graph import Operand, is_integral
from tilewright.primitives.lowering import Lowering
from tilewright.primitives.operation import Operation


@dataclass(eq=False)
class Softmax(Operation):
    name, operands = "softmax", ("src",)
    src: Operand
    axis: int
    inf_as_zero: bool = False
    log: bool = False

    def check(self, ask: Checker) -> Shape:
        self.axis = ask.axis(self.axis, len(self.src.shape))
        self.inf_as_zero = ask.flag("inf_as_zero", self.inf_as_zero)
        return self.src.shape

    def result_type(self) -> DType:
        return F32 if is_integral(self.src) else super().result_type()

    def lower(self, plan: Lowering) -> None:
        dst = plan.result(like=[self.src])
        x, peak, mass = plan.read(self.src).to(plan.real), total(plan.real, 0), total(plan.real, 1)
        shifted = x - (peak.eq(-math.inf).select(0, peak) if self.inf_as_zero else peak)
        if self.log:
            value = shifted - functions.log(mass)
        else:
            value = functions.exp(shifted) * (mass.eq(0).select(0, 1 / mass) if self.inf_as_zero else 1 / mass)
        kernel = Reduce(
            sizes=dst.shape,
            reduced=1,
            folds=(Fold("max", x), Fold("sum", functions.exp(shifted))),
            stores=self.finish(plan, dst, value),
        )
        order = sorted(range(dst.desc.ndim), key=lambda axis: axis == self.axis)
        at = [loop(order.index(axis)) for axis in range(len(order))]
        plan.add(kernel.rewritten(lambda formulas: reindex(formulas, at), sizes=tuple(dst.shape[a] for a in order)))
