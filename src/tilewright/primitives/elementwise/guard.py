"""A check of the data, for front ends whose framework raises an error where our operations give a value."""

from dataclasses import dataclass

from tilewright.core.dims import Shape
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.graph import Operand, Value
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.base.operation import Gradients, Pointwise, Tape


@dataclass(eq=False)
class Guard(Pointwise):
    """`src` as it is, unless `fault` holds anywhere. The program then stops with `message`."""

    name, operands = "guard", ("src", "fault")
    src: Operand
    fault: Operand
    message: str

    def check(self, ask: Checker) -> Shape:
        ask.stretches("fault", self.fault.shape, self.src.shape)
        return self.src.shape

    def lower(self, plan: Lowering) -> None:
        plan.refuse(plan.read(self.fault).ne(0), self.fault.shape, self.message)
        super().lower(plan)

    def gradient(self, tape: Tape, diff: Value) -> Gradients:
        return {"src": diff}
