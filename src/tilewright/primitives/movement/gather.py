"""`np.take`."""

from dataclasses import dataclass
from typing import ClassVar

from tilewright.core.desc import Desc
from tilewright.core.dims import Shape
from tilewright.core.dtypes import BOOL, S64
from tilewright.kernels.formula import Expr, accumulator, const, loop, reindex, size
from tilewright.kernels.plan import Reduce, Reduction, Store
from tilewright.kernels.view import View
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.graph import Operand, Value, is_integral, stored
from tilewright.primitives.base.indices import element_at, identity, replaced
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.base.operation import Gradients, Operation, Tape, first_type


@dataclass(eq=False)
class Gather(Operation):
    name = "gather"
    operands: ClassVar[tuple[str, ...]] = ("src", "indices")
    src: Operand
    indices: Operand
    axis: int

    def check(self, ask: Checker) -> Shape:
        self.axis = ask.axis(self.axis, len(self.src.shape))
        if not is_integral(self.indices) or stored(self.indices).dtype is BOOL:
            raise ask.error("indices", "integers", stored(self.indices).dtype)
        return replaced(self.src.shape, self.axis, *self.indices.shape)

    def lower(self, plan: Lowering) -> None:
        count = len(self.indices.shape)
        [position] = reindex([self.positions(plan)], [loop(self.axis + axis) for axis in range(count)])
        dst = plan.result(like=[self.src] if count == 1 else [])
        at = identity(dst.desc.ndim)
        self.store_result(plan, dst, plan.read_at(self.src, [*at[: self.axis], position, *at[self.axis + count :]]))

    def gradient(self, tape: Tape, diff: Value) -> Gradients:
        return {"src": tape(GatherBackward(self.src, self.indices, self.axis, diff), first_type(self.src))}

    def positions(self, plan: Lowering) -> Expr:
        """The indices, checked and counted from the start."""
        extent, given = size(self.src.shape[self.axis]), plan.read(self.indices).to(S64)
        expected = f"each from -n to n - 1, for an axis of size n = {self.src.shape[self.axis]}"
        message = f"{self.name.removesuffix('_backward')}: indices: expected {expected}, got one outside"
        plan.refuse((given < -extent) | (given >= extent), self.indices.shape, message)
        return (given < 0).select(given + extent, given)


@dataclass(eq=False)
class GatherBackward(Gather):
    """Adds each part of `diff_dst` to where it came from, in the order of the indices. `src` gives only a shape."""

    name, operands = "gather_backward", ("diff_dst", "indices")
    diff_dst: Value

    def check(self, ask: Checker) -> Shape:
        return self.src.shape

    def lower(self, plan: Lowering) -> None:
        dst, counts = plan.result(like=[self.diff_dst] * (len(self.indices.shape) == 1)), self.indices.shape
        sums = dst if dst.dtype is plan.real else View.new(Desc.dense(dst.shape, plan.real, dst.desc.order))
        # The copy has no stride of 0, along which the sums would look loop-invariant and be loaded only once.
        positions = plan.stash(self.positions(plan), counts, S64, along=range(len(counts))).read()
        plan.add_map(sums.shape, sums.write(const(0, plan.real)))

        kept = replaced(dst.shape, self.axis)
        loops = identity(len(kept) + len(counts))
        before, after, entry = loops[: self.axis], loops[self.axis : len(kept)], loops[len(kept) :]
        place = element_at(sums, [*before, *reindex([positions], entry), *after])
        term = plan.read_at(self.diff_dst, [*before, *entry, *after]).to(plan.real)
        is_one_sum = dst.shape[self.axis] == 1  # the place then names no index, so a store would not repeat
        reductions, value = ((Reduction("sum", term),), accumulator(plan.real)) if is_one_sum else ((), place + term)
        plan.add(Reduce(sizes=kept + counts, reduced=len(counts), reductions=reductions, stores=(Store(place, value),)))
        if sums is not dst:
            plan.add_map(dst.shape, dst.write(sums.read()))

    def gradient(self, tape: Tape, diff: Value) -> Gradients:
        return {"diff_dst": tape(Gather(diff, self.indices, self.axis))}
