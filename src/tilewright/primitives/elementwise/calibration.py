"""The scale and the zero point that fit each group of the data into a narrow type."""

import itertools
import math
from dataclasses import dataclass
from typing import Any, ClassVar

from tilewright.core.desc import Desc
from tilewright.core.dims import Shape, ceil_div
from tilewright.core.dtypes import E8M0, F32, F64, DType
from tilewright.core.quantized import read_group
from tilewright.kernels.conversion import LARGEST, SMALL_FLOATS
from tilewright.kernels.formula import Expr, accumulator, loop, reindex
from tilewright.kernels.functions import FORMATS
from tilewright.kernels.plan import Map, Reduce, Reduction, moved
from tilewright.kernels.view import View
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.graph import Operand, Value, stored
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.base.operation import Operation
from tilewright.primitives.base.space import runs_of


@dataclass(eq=False, kw_only=True)
class Calibration(Operation):
    """Gives one value for each group; without `group`, a scalar."""

    name, tag = "quantize", "calibration"
    src: Operand
    group: Any
    rounds_steps: bool = False  # each to f32, and with no care for the edges of its range, as ONNX has it

    def check(self, ask: Checker) -> Shape:
        self.group = read_group(self.group, len(self.src.shape), "quantize: group")
        return tuple(1 if size == -1 else ceil_div(n, size) for n, size in zip(self.src.shape, self.group or ()))

    def peaks(self, plan: Lowering, dst: View, *formulas: Expr) -> list[Expr]:
        """Each formula's greatest value in each group, and at least 0, in f64."""
        rank, integer = len(self.src.shape), FORMATS[plan.real].integer
        order = plan.view(stored(self.src)).desc.order
        views = [View.new(Desc.dense(dst.shape, integer, dst.desc.order)) for _ in formulas]
        stores = [view.write(accumulator(integer, number).maximum(0)) for number, view in enumerate(views)]
        # Positive floats are ordered as their bits are, with NaN on top, and integers compare in one instruction.
        bits = [formula.bitcast(integer) for formula in formulas]
        for runs in itertools.product(*map(runs_of, self.src.shape, self.group or (-1,) * rank)):
            at = [loop(a) * run.length + loop(rank + order.index(a)) + run.start for a, run in enumerate(runs)]
            kernel = Reduce(
                sizes=(*(run.groups for run in runs), *(runs[axis].length for axis in order)),
                reduced=rank,
                reductions=tuple(Reduction("max", term) for term in reindex(bits, at)),
                stores=moved(stores, [loop(axis) + run.first for axis, run in enumerate(runs)]),
            )
            plan.add(kernel)
        return [view.read().bitcast(plan.real).to(F64) for view in views]


@dataclass(eq=False, kw_only=True)
class Scale(Calibration):
    """It is NaN for a group that holds a NaN or an infinity, and never 0."""

    tag, operands = "scale", ("src",)
    target: DType
    symmetric: bool

    def lower(self, plan: Lowering) -> None:
        dst, x = plan.result(like=[self.src]), plan.read(self.src).to(plan.real)
        dtype = plan.node.result.dtype
        if self.symmetric:
            [reach] = self.peaks(plan, dst, abs(x))
            room = LARGEST[self.target] if self.target.is_float else 2 ** (self.target.bits - 1) - 1
        else:
            above, below = self.peaks(plan, dst, x, -x)
            reach, room = above + below, 2**self.target.bits - 1
        if self.rounds_steps:
            plan.add(Map(sizes=dst.shape, stores=(dst.write(reach.eq(0).select(1, reach.to(F32) / room)),)))
            return
        # MX rounds both down to a power of two, and gives zeros the least scale.
        scale = reach / 2.0 ** math.floor(math.log2(room)) if dtype is E8M0 else reach.eq(0).select(1, reach / room)
        scale = (reach < math.inf).select(scale.clamp(_least(dtype), LARGEST[dtype]), math.nan)
        plan.add(Map(sizes=dst.shape, stores=(dst.write(scale),)))


@dataclass(eq=False, kw_only=True)
class ZeroPoint(Calibration):
    """It puts a group's least value, or else 0, at the bottom of the result's type."""

    tag = "zero point"
    operands: ClassVar[tuple[str, ...]] = ("src", "scale")
    scale: Value

    def lower(self, plan: Lowering) -> None:
        dst = plan.result(like=[self.src])
        [below] = self.peaks(plan, dst, -plan.read(self.src).to(plan.real))
        steps = below / plan.read(self.scale).to(F64)
        steps = steps.to(F32) if self.rounds_steps else steps
        plan.add(Map(sizes=dst.shape, stores=(dst.write(steps + dst.dtype.limits[0]),)))


def _least(dtype: DType) -> float:
    """Of the wide types, a normal value, which no floating-point mode flushes."""
    if small := SMALL_FLOATS.get(dtype):
        return 2.0 ** (1 - small.bias - small.mantissa)
    return {E8M0: 2.0**-127, F64: 2.0**-1022}.get(dtype, 2.0**-126)
