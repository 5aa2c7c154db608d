"""`np.take`."""

from dataclasses import dataclass
from typing import ClassVar

from tilewright.core.desc import Desc
from tilewright.core.dims import Dim, Shape
from tilewright.core.dtypes import BOOL, S64
from tilewright.kernels.formula import Expr, const, reindex, size
from tilewright.kernels.view import View
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.graph import Operand, Value, is_integral, stored
from tilewright.primitives.base.indices import identity, replaced
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.base.operation import Gradients, Operation, Tape, first_type
from tilewright.primitives.movement.scatter import Selection


def check_integers(ask: Checker, indices: Operand) -> None:
    if not is_integral(indices) or stored(indices).dtype is BOOL:
        raise ask.error("indices", "integers", stored(indices).dtype)


def positions(plan: Lowering, indices: Operand, extent: Dim) -> Expr:
    """The indices into an axis of that size, checked and counted from its start."""
    given, name = plan.read(indices).to(S64), plan.node.operation.name.removesuffix("_backward")
    message = f"{name}: indices: expected each from -n to n - 1, for an axis of size n = {extent}, got one outside"
    plan.refuse((given < -size(extent)) | (given >= size(extent)), indices.shape, message)
    return (given < 0).select(given + size(extent), given)


@dataclass(eq=False)
class Gather(Operation):
    name = "gather"
    operands: ClassVar[tuple[str, ...]] = ("src", "indices")
    src: Operand
    indices: Operand
    axis: int

    def check(self, ask: Checker) -> Shape:
        self.axis = ask.axis(self.axis, len(self.src.shape))
        check_integers(ask, self.indices)
        return replaced(self.src.shape, self.axis, *self.indices.shape)

    def selection(self, plan: Lowering) -> Selection:
        shape = replaced(self.src.shape, self.axis, *self.indices.shape)
        loops, end = identity(len(shape)), self.axis + len(self.indices.shape)
        [position] = reindex([positions(plan, self.indices, self.src.shape[self.axis])], loops[self.axis : end])
        return Selection(shape, [*loops[: self.axis], position, *loops[end:]])

    def lower(self, plan: Lowering) -> None:
        selection, dst = self.selection(plan), plan.result(like=[self.src] * (len(self.indices.shape) == 1))
        self.store_result(plan, dst, selection.read(plan.read(self.src)))

    def gradient(self, tape: Tape, diff: Value) -> Gradients:
        return {"src": tape(GatherBackward(self.src, self.indices, self.axis, diff), first_type(self.src))}


@dataclass(eq=False)
class GatherBackward(Gather):
    """Adds each part of `diff_dst` to where it came from, in the order of the indices. `src` gives only a shape."""

    name, operands = "gather_backward", ("diff_dst", "indices")
    diff_dst: Value

    def check(self, ask: Checker) -> Shape:
        return self.src.shape

    def lower(self, plan: Lowering) -> None:
        selection, dst = self.selection(plan), plan.result(like=[self.diff_dst] * (len(self.indices.shape) == 1))
        sums = dst if dst.dtype is plan.real else View.new(Desc.dense(dst.shape, plan.real, dst.desc.order))
        selection.write(plan, sums, plan.read(self.diff_dst).to(plan.real), Expr.__add__, start=const(0, plan.real))
        if sums is not dst:
            plan.add_map(dst.shape, dst.write(sums.read()))

    def gradient(self, tape: Tape, diff: Value) -> Gradients:
        return {"diff_dst": tape(Gather(diff, self.indices, self.axis))}
