"""The scale and the zero point that fit each group of the data into a low-precision type."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from tilewright.core.desc import Desc
from tilewright.core.dims import Shape, ceil_div, evaluate
from tilewright.core.dtypes import E8M0, F32, F64, DType
from tilewright.core.quantized import read_group
from tilewright.kernels.conversion import LARGEST, SMALL_FLOATS
from tilewright.kernels.formula import Expr, accumulator
from tilewright.kernels.functions import FORMATS
from tilewright.kernels.plan import Reduction
from tilewright.kernels.view import View
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.graph import Operand, Value
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.base.operation import Operation
from tilewright.primitives.base.space import PendingReduce, Space

_LEAST_ROW = 256  # elements, which repay comparing the lanes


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

    def maxima(self, plan: Lowering, dst: View, *formulas: Expr) -> list[Expr]:
        """Each formula's greatest value in each group, and at least 0, in f64."""
        space, integer = Space.of(plan, self.src), FORMATS[plan.real].integer
        # Positive floats are ordered as their bits are, with NaN on top, and integers compare in one instruction.
        terms, lengths = [x.bitcast(integer) for x in formulas], self.group or [-1] * len(space.shape)
        results = [accumulator(integer, number).maximum(0) for number in range(len(terms))]
        if set(lengths) == {-1} and (row := _row(space)):  # so that threads share the one group
            terms = PendingReduce(space, row, [Reduction("max", x) for x in terms]).saved(results)
            space = space.reduced(row)
        views = [View.new(Desc.dense(dst.shape, integer, dst.desc.order)) for _ in terms]
        space.reduce_groups(lengths, lambda _: ([Reduction("max", x) for x in terms], results), views)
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
            [spread] = self.maxima(plan, dst, abs(x))
            top = LARGEST[self.target] if self.target.is_float else 2 ** (self.target.bits - 1) - 1
        else:
            above, below = self.maxima(plan, dst, x, -x)
            spread, top = above + below, 2**self.target.bits - 1
        if self.rounds_steps:
            plan.add_map(dst.shape, dst.write(spread.eq(0).select(1, spread.to(F32) / top)))
            return
        # MX rounds both down to a power of two, and gives zeros the least scale.
        scale = spread / 2.0 ** math.floor(math.log2(top)) if dtype is E8M0 else spread.eq(0).select(1, spread / top)
        scale = (spread < math.inf).select(scale.clamp(_least(dtype), LARGEST[dtype]), math.nan)
        plan.add_map(dst.shape, dst.write(scale))


@dataclass(eq=False, kw_only=True)
class ZeroPoint(Calibration):
    """It puts a group's least value, or else 0, at the bottom of the result's type."""

    tag = "zero point"
    operands: ClassVar[tuple[str, ...]] = ("src", "scale")
    scale: Value

    def lower(self, plan: Lowering) -> None:
        dst, x = plan.result(like=[self.src]), plan.read(self.src).to(plan.real)
        _, below = self.maxima(plan, dst, x, -x)  # as the scale's kernels do, so that a program runs them once
        steps = below / plan.read(self.scale).to(F64)
        steps = steps.to(F32) if self.rounds_steps else steps
        plan.add_map(dst.shape, dst.write(steps + dst.dtype.limits[0]))


def _row(space: Space) -> list[int]:
    """The fewest inner axes that make a long row, unless that takes them all."""
    live = space.live()
    rows = (live[first:] for first in range(len(live) - 1, 0, -1))
    return next((row for row in rows if evaluate(space.count(row)) >= _LEAST_ROW), [])


def _least(dtype: DType) -> float:
    """Of the wide types, a normal value, which no floating-point mode flushes."""
    if small := SMALL_FLOATS.get(dtype):
        return 2.0 ** (1 - small.bias - small.mantissa)
    return {E8M0: 2.0**-127, F64: 2.0**-1022}.get(dtype, 2.0**-126)
