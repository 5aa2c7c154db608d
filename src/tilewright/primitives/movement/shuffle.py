"""Channel shuffle."""

from dataclasses import dataclass

from tilewright.core.dims import Shape, maximum
from tilewright.core.dtypes import S64
from tilewright.kernels.formula import index, loop, reindex, size
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.graph import Operand, Value
from tilewright.primitives.base.indices import identity, replaced
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.base.operation import Gradients, Operation, Tape


@dataclass(eq=False)
class Shuffle(Operation):
    """Sees the axis as a matrix of `groups` rows, or of that many columns if `inverse`, and transposes it."""

    name, operands = "shuffle", ("src",)
    src: Operand
    groups: int
    axis: int
    inverse: bool = False

    def check(self, ask: Checker) -> Shape:
        self.axis, self.groups = ask.axis(self.axis, len(self.src.shape)), ask.integer("groups", self.groups, 1)
        extent = self.src.shape[self.axis]
        ask.equal(extent % self.groups, 0, "groups", f"a divisor of the axis's size, {extent}", self.groups)
        return self.src.shape

    def lower(self, plan: Lowering) -> None:
        dst = plan.result(like=[self.src])
        extent = dst.shape[self.axis]
        rows, columns = size(self.groups), size(maximum(extent // self.groups, 1))
        if self.inverse:
            rows, columns = columns, rows
        order = plan.stash(index(0) % rows * columns + index(0) // rows, (extent,), S64).read()
        [position] = reindex([order], [loop(self.axis)])
        self.store_result(plan, dst, plan.read_at(self.src, replaced(identity(dst.desc.ndim), self.axis, position)))

    def gradient(self, tape: Tape, diff: Value) -> Gradients:
        return {"src": tape(Shuffle(diff, self.groups, self.axis, not self.inverse))}
