"""Gathering and scattering along one axis, with an index for each element."""

from dataclasses import dataclass
from typing import Any, ClassVar

from tilewright.core.desc import Desc
from tilewright.core.dims import Shape
from tilewright.core.dtypes import S64, DType
from tilewright.kernels.formula import loop, reindex
from tilewright.kernels.plan import Reduce, Store
from tilewright.kernels.view import View
from tilewright.primitives.base import pointwise
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.graph import Operand, Value
from tilewright.primitives.base.indices import element_at, identity, replaced
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.base.operation import Gradients, Operation, Tape, first_type
from tilewright.primitives.elementwise.broadcast import Broadcast
from tilewright.primitives.movement.gather import Gather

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

    def lower(self, plan: Lowering) -> None:
        position, dst = self.positions(plan), plan.result(like=[self.indices])
        self.store_result(plan, dst, plan.read_at(self.src, replaced(identity(dst.desc.ndim), self.axis, position)))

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
        counts, axis, dst = self.indices.shape, self.axis, plan.result(like=[self.src])
        rank, start = len(counts), plan.read(self.src)
        # The copy has no stride of 0, along which the elements would look loop-invariant and be loaded only once.
        positions = plan.stash(self.positions(plan), counts, S64, along=range(rank)).read()
        own = [*map(loop, range(axis)), loop(rank - 1), *map(loop, range(axis, rank - 1))]  # `axis` comes last
        update = plan.read_at(self.updates, own)
        dtype = plan.real if start.dtype.is_float or update.dtype.is_float else S64
        held = View.new(Desc.dense(dst.shape, dtype, dst.desc.order))
        plan.add_map(dst.shape, held.write(start))

        # With room for two, an axis of size 1 still names its index, so that its stores repeat.
        wide = held.restrided(replaced(dst.shape, axis, 2), held.desc.strides)
        place = element_at(wide, replaced(own, axis, *reindex([positions], own)))
        value = update if self.algorithm == "set" else pointwise.binary(place, update, self.algorithm, plan.real)
        plan.add(
            Reduce(sizes=(*replaced(counts, axis), counts[axis]), reduced=1, stores=(Store(place, value.to(dtype)),))
        )
        self.store_result(plan, dst, held.read())

    def gradient(self, tape: Tape, diff: Value) -> Gradients:
        """Where indices repeat under "set", each gets the gradient, as in PyTorch."""
        if self.algorithm not in ("set", "add"):
            return Operation.gradient(self, tape, diff)
        kept = diff if self.algorithm == "add" else tape(ScatterElements(diff, self.indices, self.axis, _ZERO, "set"))
        return {"src": kept, "updates": tape(GatherElements(diff, self.indices, self.axis))}
