"""Gathering and scattering along one axis, with an index for each element."""

from dataclasses import dataclass
from typing import Any, ClassVar

from tilewright.core.desc import Desc
from tilewright.core.dims import Shape, evaluate, product
from tilewright.core.dtypes import S64, DType
from tilewright.kernels.view import View
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.graph import Operand, Value
from tilewright.primitives.base.indices import identity, replaced
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.base.operation import Gradients, Operation, Tape, first_type
from tilewright.primitives.elementwise.broadcast import Broadcast
from tilewright.primitives.movement.gather import Gather, positions
from tilewright.primitives.movement.scatter import Selection, combining

ALGORITHMS = ("set", "add", "mul", "max", "min")
_ZERO: Any = 0.0


@dataclass(eq=False)
class GatherElements(Gather):
    name = "gather_elements"

    def check(self, ask: Checker) -> Shape:
        super().check(ask)
        given, expected = self.indices.shape, f"a shape within {self.src.shape}, except on axis {self.axis}"
        if len(given) != len(self.src.shape):
            raise ask.error("indices", expected, given)
        for axis, (count, extent) in enumerate(zip(given, self.src.shape)):
            if axis != self.axis:
                ask.at_most(count, extent, "indices", expected, given)
        return given

    def selection(self, plan: Lowering) -> Selection:
        shape, position = self.indices.shape, positions(plan, self.indices, self.src.shape[self.axis])
        return Selection(shape, replaced(identity(len(shape)), self.axis, position))

    def lower(self, plan: Lowering) -> None:
        selection, dst = self.selection(plan), plan.result(like=[self.indices])
        self.store_result(plan, dst, selection.read(plan.read(self.src)))

    def gradient(self, tape: Tape, diff: Value) -> Gradients:
        zeros = tape(Broadcast(_ZERO, self.src.shape))
        return {"src": tape(ScatterElements(zeros, self.indices, self.axis, diff, "add"), first_type(self.src))}


@dataclass(eq=False)
class ScatterElements(GatherElements):
    """A copy of `src`, with `updates` put in or combined with it, in the order of the indices."""

    name = "scatter_elements"
    operands: ClassVar[tuple[str, ...]] = ("src", "indices", "updates")
    updates: Operand
    algorithm: str

    def check(self, ask: Checker) -> Shape:
        ask.choice("algorithm", self.algorithm, ALGORITHMS)
        ask.stretches("updates", self.updates.shape, super().check(ask))
        return self.src.shape

    def result_type(self) -> DType:
        return first_type(self.src)

    def lower(self, plan: Lowering) -> None:
        selection, dst = self.selection(plan), plan.result(like=[self.src])
        start, updates = plan.read(self.src), plan.read_at(self.updates, identity(len(selection.shape)))
        combine = combining(self.algorithm, plan.real)
        wide = plan.real if start.dtype.is_float or updates.dtype.is_float else S64
        if self.is_bare and (self.algorithm == "set" or dst.dtype is wide):
            selection.write(plan, dst, updates, combine, start)
            return
        # The results wait in a wider type, so that each is rounded once.
        held, count = View.new(Desc.dense(dst.shape, wide, dst.desc.order)), product(dst.shape)
        if not self.is_bare or (isinstance(count, int) and count <= evaluate(product(selection.shape))):
            selection.write(plan, held, updates, combine, start)
            self.store_result(plan, dst, held.read())
        else:  # only the selected part of `held` is ever touched
            selection.write(plan, held, selection.read(start))
            selection.write(plan, held, updates, combine)
            selection.write(plan, dst, selection.read(held.read()), start=start)

    def gradient(self, tape: Tape, diff: Value) -> Gradients:
        """Where indices repeat under "set", each gets the gradient, as in PyTorch."""
        if self.algorithm not in ("set", "add"):
            return Operation.gradient(self, tape, diff)
        kept = diff if self.algorithm == "add" else tape(ScatterElements(diff, self.indices, self.axis, _ZERO, "set"))
        return {"src": kept, "updates": tape(GatherElements(diff, self.indices, self.axis))}
