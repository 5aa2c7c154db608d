"""`np.take`."""

from dataclasses import dataclass

from tilewright.core.dims import Shape
from tilewright.core.dtypes import BOOL, S64
from tilewright.kernels.formula import Affine, Expr, loop, size
from tilewright.kernels.plan import Map
from tilewright.primitives.checks import Checker
from tilewright.primitives.graph import Operand, is_integral, stored
from tilewright.primitives.lowering import Lowering
from tilewright.primitives.operation import Operation


@dataclass(eq=False)
class Gather(Operation):
    name, operands = "gather", ("src", "indices")
    src: Operand
    indices: Operand
    axis: int

    def check(self, ask: Checker) -> Shape:
        self.axis = ask.axis(self.axis, len(self.src.shape))
        if not is_integral(self.indices) or stored(self.indices).dtype is BOOL:
            raise ask.error("indices", "integers", stored(self.indices).dtype)
        return (*self.src.shape[: self.axis], *self.indices.shape, *self.src.shape[self.axis + 1 :])

    def lower(self, plan: Lowering) -> None:
        extent, count = size(self.src.shape[self.axis]), len(self.indices.shape)
        given = plan.read(self.indices).to(S64)
        expected = f"each from -n to n - 1, for an axis of size n = {self.src.shape[self.axis]}"
        message = f"gather: indices: expected {expected}, got one outside"
        plan.refuse((given < -extent) | (given >= extent), self.indices.shape, message)

        dst = plan.result(like=[self.src] if count == 1 else [])
        position = plan.read_at(self.indices, [loop(self.axis + axis) for axis in range(count)]).to(S64)
        at: list[Affine | Expr] = [loop(axis) for axis in range(dst.desc.ndim)]
        at[self.axis : self.axis + count] = [(position < 0).select(position + extent, position)]
        plan.add(Map(sizes=dst.shape, stores=self.finish(plan, dst, plan.read_at(self.src, at))))
