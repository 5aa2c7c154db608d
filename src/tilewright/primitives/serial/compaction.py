"""Stream compaction: the positions of the elements that are not zero."""

from dataclasses import dataclass

from tilewright.core.dims import Shape
from tilewright.core.dtypes import BOOL, S64, DType
from tilewright.kernels.formula import size
from tilewright.kernels.steps import Steps
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.graph import Value
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.base.operation import Operation

_BLOCK = 64  # elements, which are passed over together if all are zero


@dataclass(eq=False)
class Selection(Operation):
    """A row of the result has room for every position, and a further result says how many were chosen."""

    def result_type(self) -> DType:
        return S64

    def extra_results(self, result: Value) -> tuple[Value, ...]:
        return (Value(result.shape[:-1], S64),)


@dataclass(eq=False)
class Compaction(Selection):
    name, operands = "compaction", ("src",)
    src: Value

    def check(self, ask: Checker) -> Shape:
        if len(self.src.shape) != 1:
            raise ask.error("src", "one axis", self.src.shape)
        return self.src.shape

    def lower(self, plan: Lowering) -> None:
        [extent] = self.src.shape
        s = Steps((), extent)
        src, positions, count = s.row(plan.read(self.src), 0), s.row(plan.result().element(), 0), s.variable(0)
        with s.loop(extent, step=_BLOCK) as start:
            stop, has_any = s.variable((start + _BLOCK).minimum(size(extent))), s.variable(False, BOOL)
            with s.parallel(stop - start) as i:
                s.accumulate(has_any, "max", src[start + i].ne(0))
            with s.when(has_any), s.loop(stop, start) as i:
                positions[count] = i  # the next one overwrites it if need be, which costs less than a branch
                s.set(count, count + src[i].ne(0).to(S64))
        s.store(plan.extra(0).element(), count)
        plan.add(s.kernel(cycles=2))
