"""`np.broadcast_to`, into an array of its own."""

from dataclasses import dataclass
from typing import Any

from tilewright.core.dims import Shape
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.graph import Operand, Value
from tilewright.primitives.base.operation import Gradients, Pointwise, Tape


@dataclass(eq=False)
class Broadcast(Pointwise):
    name, operands = "broadcast_to", ("src",)
    src: Operand
    shape: Any

    def check(self, ask: Checker) -> Shape:
        self.shape = shape = ask.sizes("shape", self.shape)
        ask.stretches("src", self.src.shape, shape)
        return shape

    def gradient(self, tape: Tape, diff: Value) -> Gradients:
        return {"src": diff}
