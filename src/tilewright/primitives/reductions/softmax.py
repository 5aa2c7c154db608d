"""Softmax and its logarithm."""

import math
from dataclasses import dataclass

from tilewright.core.dims import Shape
from tilewright.core.dtypes import F32, F64
from tilewright.kernels import functions
from tilewright.kernels.formula import accumulator
from tilewright.kernels.plan import Reduction
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.graph import Node, Operand, Value
from tilewright.primitives.base.indices import replaced
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.base.operation import Gradients, Operation, Tape, first_type
from tilewright.primitives.base.space import PendingReduce, Space
from tilewright.primitives.elementwise.eltwise import Binary


@dataclass(eq=False)
class Softmax(Operation):
    name, operands, has_float_result = "softmax", ("src",), True
    src: Operand
    axis: int
    inf_as_zero: bool = False
    log: bool = False
    has_stats: bool = False  # a further result: the logarithm of the sum of exponentials, with `axis` kept

    def check(self, ask: Checker) -> Shape:
        self.axis = ask.axis(self.axis, len(self.src.shape))
        self.inf_as_zero = ask.flag("inf_as_zero", self.inf_as_zero)
        return self.src.shape

    def extra_results(self, result: Value) -> tuple[Value, ...]:
        shape = replaced(result.shape, self.axis, 1)
        return (Value(shape, F64 if Node(self, result).has_f64 else F32),) if self.has_stats else ()

    def lower(self, plan: Lowering) -> None:
        dst, x = plan.result(like=[self.src]), plan.read(self.src).to(plan.real)
        row_max, row_sum = accumulator(plan.real, 0), accumulator(plan.real, 1)
        shifted = x - (row_max.eq(-math.inf).select(0, row_max) if self.inf_as_zero else row_max)
        terms = [functions.decay(shifted)]
        if self.log:  # the maxima are counted apart, or their 1 would swallow small terms
            terms = [shifted.eq(0).select(0, terms[0]), shifted.eq(0).to(plan.real)]
            value = shifted - functions.log1p_of_finite(row_sum + (accumulator(plan.real, 2) - 1))
        else:
            value = terms[0] * (row_sum.eq(0).select(0, 1 / row_sum) if self.inf_as_zero else 1 / row_sum)
        reductions = Reduction("max", x), *(Reduction("sum", term) for term in terms)
        stores = self.finish(plan, dst, value)
        if self.has_stats and plan.wants(plan.node.extras[0]):
            stats = row_max.eq(-math.inf).select(0 if self.inf_as_zero else row_max, row_max + functions.log(row_sum))
            stores += (plan.extra(0, dst.desc.order).write(stats),)
        PendingReduce(Space(plan, dst.shape, dst.desc.order), [self.axis], reductions).store(stores)

    def gradient(self, tape: Tape, diff: Value) -> Gradients:
        op, dtype = SoftmaxGradient(diff, tape.result, self.axis, self.log), first_type(self.src, diff)
        if (diff_stats := next(iter(tape.extra_diffs), None)) is None:
            return {"src": tape(op, dtype)}
        wide = tape.extras[0].dtype
        through_stats = tape(Binary(tape.result, diff_stats, "mul"), wide)
        return {"src": tape(Binary(tape(op, wide), through_stats, "add"), dtype)}


class LogSoftmax(Softmax):
    """With `log` set, under the name that its errors give."""

    name = "log_softmax"


@dataclass(eq=False)
class SoftmaxGradient(Operation):
    name, operands = "softmax_backward", ("diff", "dst")
    diff: Value
    dst: Value
    axis: int
    log: bool

    def check(self, ask: Checker) -> Shape:
        return self.dst.shape

    def lower(self, plan: Lowering) -> None:
        space, target = Space.of(plan, self.dst), plan.result(like=[self.dst])
        diff, dst = space.read(self.diff).to(plan.real), space.read(self.dst).to(plan.real)
        row_sum = accumulator(plan.real)
        value = functions.exp(dst).fma(-row_sum, diff) if self.log else dst * (diff - row_sum)
        reductions = [Reduction("sum", diff if self.log else diff * dst)]
        PendingReduce(space, [self.axis], reductions).store(self.finish(plan, target, value))
