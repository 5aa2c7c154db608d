"""Nearest and linear resampling. Result `o` of `O` stands at `(o + 1/2) * I / O - 1/2` in a source of `I`.

With aligned corners it stands at `o * (I - 1) / (O - 1)`.
"""

import functools
import itertools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tilewright.core.dims import Dim, Shape, ceil_div, evaluate, maximum
from tilewright.core.dtypes import F64, DType
from tilewright.kernels.formula import Expr, index, loop, reindex, size
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.graph import Operand, Value, is_integral, stored
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.base.operation import Gradients, Operation, Tape, first_type
from tilewright.primitives.windows.window import add_gradient, channels_last, has_channels_last, read_channels_last


class Axis(NamedTuple):
    """Positions are worked out in whole numbers, so exactly, and once, into tables."""

    plan: Lowering
    extent: Dim
    size: Dim
    is_linear: bool
    align_corners: bool

    @property
    def line(self) -> tuple[Expr, Expr, Expr]:
        """Result `o` stands at `(step * o + offset) / (2 * half)`."""
        if self.align_corners:
            return size(2 * self.extent - 2), size(0), size(maximum(self.size - 1, 1))
        return size(2 * self.extent), size(self.extent - self.size), size(self.size)

    def taps(self, result: int, real: DType, halves: bool = False) -> list[tuple[Expr, Expr | None]]:
        """What the result on that loop reads, and with which weight."""
        step, offset, half = self.line
        unit, place = half * 2, index(0) * step + offset
        if not self.is_linear:
            return [(self._table((place + half) // unit, self.size, result), None)]
        place = place.clamp(0, unit * size(self.extent - 1))
        beyond = place % unit
        if halves:  # on a source, both taps read it. A weight of 0 would turn an infinity into NaN.
            beyond = beyond.eq(0).select(half, beyond)
        taps = (place // unit, unit - beyond), (ceil_div(place, unit), beyond)
        weighted = ((at, (share.to(F64) / unit.to(F64)).to(real)) for at, share in taps)
        return [(self._table(at, self.size, result), self._table(w, self.size, result)) for at, w in weighted]

    def readers(self, source: int) -> tuple[Expr, Expr]:
        """The range of results that give weight to the source on that loop."""
        step, offset, half = self.line
        centre, count = index(0) * 2 * half - offset, size(self.size)
        ends = (centre - half * 2 + 1, centre + half * 2) if self.is_linear else (centre - half, centre + half)
        start, stop = (ceil_div(end.maximum(0), step.maximum(1)).minimum(count) for end in ends)
        stop = step.eq(0).select(count, stop)  # every result reads a lone source
        return self._table(start, self.extent, source), self._table(stop, self.extent, source)

    def _table(self, formula: Expr, length: Dim, axis: int) -> Expr:
        return reindex([self.plan.stash(formula, (length,), formula.dtype).read()], [loop(axis)])[0]


@dataclass(eq=False)
class Resample(Operation):
    name, operands = "resample", ("src",)
    src: Operand
    size: Any
    algorithm: str
    align_corners: bool = field(default=False, kw_only=True)

    def check(self, ask: Checker) -> Shape:
        shape = self.src.shape
        expected = "a shape (batch, channels, then 1 to 3 spatial axes, none of them empty)"
        if not 3 <= len(shape) <= 5:
            raise ask.error("src", expected, shape)
        ask.choice("algorithm", self.algorithm, ("nearest", "linear"))
        self.align_corners = ask.flag("align_corners", self.align_corners)
        self.size = ask.sizes("size", ask.per_axis("size", self.size, len(shape) - 2), 1)
        for extent, count in zip(shape[2:], self.size):
            ask.at_most(1, extent, "src", expected, shape)
            ask.at_most(1, count, "size", "at least 1 on each axis", self.size)
        return (*shape[:2], *self.size)

    def lower(self, plan: Lowering) -> None:
        plan.prefer(self.src, channels_last(len(self.src.shape)))
        dst = plan.result(like=[self.src])
        real = F64 if is_integral(self.src) and stored(self.src).dtype.bits > 8 else plan.real
        # Vectors along a row would gather every tap. With enough channels, two transposes cost less.
        transposes = self.algorithm == "linear" and evaluate(dst.shape[1]) >= 8
        source = read_channels_last(plan, self.src) if transposes else plan.read(self.src)
        value, taps = None, [axis.taps(2 + n, real, halves=True) for n, axis in enumerate(self.axes(plan))]
        for corner in itertools.product(*taps):
            positions, weights = zip(*corner)
            [x] = reindex([source], [loop(0), loop(1), *positions])
            if self.algorithm == "nearest":
                value = x
            else:
                weight = functools.reduce(Expr.__mul__, weights)
                value = x.to(real) * weight if value is None else x.to(real).fma(weight, value)
        assert value is not None
        if transposes and not has_channels_last(dst):
            value = plan.stash(value, dst.shape, real, channels_last(dst.desc.ndim)).read()
        self.store_result(plan, dst, value)

    def gradient(self, tape: Tape, diff: Value) -> Gradients:
        op = ResampleBackward(self.src, self.size, self.algorithm, diff, align_corners=self.align_corners)
        return {"src": tape(op, first_type(self.src))}

    def axes(self, plan: Lowering) -> list[Axis]:
        is_linear = self.algorithm == "linear"
        return [Axis(plan, *pair, is_linear, self.align_corners) for pair in zip(self.src.shape[2:], self.size)]


@dataclass(eq=False)
class ResampleBackward(Resample):
    """`src` is no operand here: it gives only a shape."""

    name, operands = "resample_backward", ("diff_dst",)
    diff_dst: Value

    def check(self, ask: Checker) -> Shape:
        return self.src.shape

    def gradient(self, tape: Tape, diff: Value) -> Gradients:
        return {"diff_dst": tape(Resample(diff, self.size, self.algorithm, align_corners=self.align_corners))}

    def lower(self, plan: Lowering) -> None:
        dst, axes = plan.result(like=[self.diff_dst]), self.axes(plan)
        rank = dst.desc.ndim
        at = [loop(0), loop(1), *(loop(rank + n) for n in range(len(axes)))]
        term = reindex([read_channels_last(plan, self.diff_dst)], at)[0].to(plan.real)
        if self.algorithm == "linear":
            taps = (axis.taps(rank + n, plan.real) for n, axis in enumerate(axes))
            weights = (low.eq(index(2 + n)).select(near, far) for n, ((low, near), (_, far)) in enumerate(taps))
            term = term * functools.reduce(Expr.__mul__, weights)
        counts = tuple(ceil_div(axis.size * (1 + axis.is_linear), maximum(axis.extent, 1)) for axis in axes)
        add_gradient(plan, dst, term, [axis.readers(2 + n) for n, axis in enumerate(axes)], counts)
