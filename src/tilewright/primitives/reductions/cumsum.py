"""`np.cumsum`."""

from dataclasses import dataclass

from tilewright.core.desc import Desc
from tilewright.core.dims import Shape
from tilewright.core.dtypes import F64, S32, S64, DType
from tilewright.kernels.formula import Affine, const, loop, reindex
from tilewright.kernels.plan import Map, Reduce, Store
from tilewright.kernels.view import View
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.graph import Operand, Value, is_integral
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.base.operation import Gradients, Operation, Tape, first_type


@dataclass(eq=False)
class Cumsum(Operation):
    """Each element is added to a running sum in f64 or s64, which starts from a zero before the first."""

    name, operands = "cumsum", ("src",)
    src: Operand
    axis: int
    reverse: bool

    def check(self, ask: Checker) -> Shape:
        self.axis, self.reverse = ask.axis(self.axis, len(self.src.shape)), ask.flag("reverse", self.reverse)
        return self.src.shape

    def result_type(self) -> DType:
        own = first_type(self.src)
        return own if own.is_float or own is S64 else S32

    def lower(self, plan: Lowering) -> None:
        dst, axis, dtype = plan.result(like=[self.src]), self.axis, S64 if is_integral(self.src) else F64
        kept, extent = (*dst.shape[:axis], *dst.shape[axis + 1 :]), dst.shape[axis]
        if extent == 0:
            return
        sums = View.new(Desc.dense((extent + 1, *kept), dtype))
        loops = [loop(number) for number in range(len(kept))]
        [first] = reindex([sums.element()], [Affine(), *loops])
        plan.add(Map(sizes=kept, stores=(Store.of(first, const(0, dtype)),)))

        step = loop(len(kept))
        position = step * -1 + (extent - 1) if self.reverse else step
        term = plan.read_at(self.src, [*loops[:axis], position, *loops[axis:]]).to(dtype)
        before, after = (reindex([sums.element()], [step + n, *loops])[0] for n in (0, 1))
        plan.add(Reduce(sizes=(*kept, extent), reduced=1, stores=(Store.of(after, before + term),)))

        others = [loop(number) for number in range(len(dst.shape)) if number != axis]
        [value] = reindex([sums.read()], [loop(axis) * -1 + extent if self.reverse else loop(axis) + 1, *others])
        value = value.to(plan.real) if dtype is F64 else value
        plan.add(Map(sizes=dst.shape, stores=self.finish(plan, dst, value)))

    def gradient(self, tape: Tape, diff: Value) -> Gradients:
        return {"src": tape(Cumsum(diff, self.axis, not self.reverse))}
