"""`np.pad`."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.core.dims import Dim, Shape, evaluate, maximum, product
from tilewright.core.dtypes import F64, S64
from tilewright.kernels.formula import Affine, Expr, const, index, loop, masked, size
from tilewright.kernels.plan import moved
from tilewright.primitives.base import pointwise
from tilewright.primitives.base.checks import MAX_SETTING, Checker
from tilewright.primitives.base.graph import Operand, Value
from tilewright.primitives.base.indices import identity, replaced
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.base.operation import Gradients, Operation, Tape, first_type
from tilewright.primitives.elementwise.iota import Iota
from tilewright.primitives.movement.gather import GatherBackward

MODES = ("constant", "edge", "reflect", "symmetric", "wrap")
_LONG = 64  # elements


@dataclass(eq=False)
class Pad(Operation):
    """A Map that finds where each element of the result comes from. Negative padding cuts."""

    name, operands = "pad", ("src",)
    src: Operand
    padding: Any
    mode: str
    value: Any

    def check(self, ask: Checker) -> Shape:
        shape, given = self.src.shape, self.padding
        ask.choice("mode", self.mode, MODES)
        self.value = _read_value(ask, self.value)
        is_listed = isinstance(given, tuple | list) and len(given) == len(shape)
        if not is_listed or not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in given):
            raise ask.error("padding", f"a pair (before, after) for each of {len(shape)} axes", given)
        self.padding = tuple(ask.sizes("padding", pair, -MAX_SETTING) for pair in given)
        for extent, (before, after) in zip(shape, self.padding):
            ask.at_most(0, before + extent + after, "padding", f"to cut at most what {shape} has", given)
            if self.mode != "constant" and (before, after) != (0, 0):
                ask.at_most(1, extent, "src", f"elements to repeat, in mode {self.mode}", shape)
        return tuple(before + extent + after for extent, (before, after) in zip(shape, self.padding))

    def lower(self, plan: Lowering) -> None:
        dst, padded = plan.result(like=[self.src]), self._padded()
        value, axis = self._formula(plan, padded), dst.desc.order[-1] if padded else 0
        if not padded or not self._is_worth_splitting(axis):
            self.store_result(plan, dst, value)
            return
        (before, after), extent = self.padding[axis], self.src.shape[axis]
        middle = self._formula(plan, [each for each in padded if each[0] != axis])
        for formula, start, length in ((value, 0, before), (middle, before, extent), (value, before + extent, after)):
            at = replaced(identity(dst.desc.ndim), axis, loop(axis) + start)
            plan.add_map(replaced(dst.shape, axis, length), *moved(self.finish(plan, dst, formula), at))

    def _is_worth_splitting(self, axis: int) -> bool:
        """Into its ends and its middle, which then needs no remainder and no gather."""
        grows = all(isinstance(n, int) and n >= 0 for n in self.padding[axis]) and any(self.padding[axis])
        return grows and self.mode != "constant" and evaluate(self.src.shape[axis]) >= _LONG

    def _formula(self, plan: Lowering, padded: list[tuple[int, Dim, Dim]]) -> Expr:
        at: list[Affine | Expr] = [loop(axis) + -before for axis, (before, _) in enumerate(self.padding)]
        inside = []
        for axis, before, extent in padded:
            position = index(axis) - size(before)
            if self.mode == "constant":
                inside.append((position >= 0) & (position < size(extent)))
            else:
                at[axis] = _source_position(position, extent, self.mode)
        value = plan.read_at(self.src, at)
        if inside:
            valid = functools.reduce(Expr.__and__, inside)
            is_whole = self.value % 1 == 0 and S64.limits[0] <= self.value <= S64.limits[1]
            real = plan.real if value.dtype.is_float else F64  # which holds every s32
            fill = const(self.value, S64 if is_whole and not value.dtype.is_float else real)
            value = pointwise.select(valid, masked(value, valid), fill, real)
        return value

    def gradient(self, tape: Tape, diff: Value) -> Gradients:
        if self.mode == "constant":
            return {"src": tape(Pad(diff, [(-before, -after) for before, after in self.padding], "constant", 0))}
        for axis, _, extent in self._padded():
            sources = tape(Pad(tape(Iota((extent,), 0)), [self.padding[axis]], self.mode, 0))
            like = Value(replaced(diff.shape, axis, extent), diff.dtype)
            diff = tape(GatherBackward(like, sources, axis, diff), first_type(diff))
        return {"src": diff}

    def _padded(self) -> list[tuple[int, Dim, Dim]]:
        """(axis, before, extent) for the axes that have padding."""
        pairs = enumerate(zip(self.padding, self.src.shape))
        return [(axis, pair[0], extent) for axis, (pair, extent) in pairs if pair != (0, 0)]


@dataclass(eq=False)
class PadToOne(Pad):
    """Of axes that hold one element or none, so that they broadcast. Its formula is short enough to fuse anywhere."""

    tag = "pad to one"

    def lower(self, plan: Lowering) -> None:
        dst, padded = plan.result(like=[self.src]), {axis: extent for axis, _, extent in self._padded()}
        at = [Affine() if axis in padded else loop(axis) for axis in range(dst.desc.ndim)]
        value, is_there = plan.read_at(self.src, at), size(product(padded.values())) > 0
        self.store_result(plan, dst, masked(value, is_there) if padded else value)


def _read_value(ask: Checker, value: Any) -> float:
    """An integer keeps all its bits, and NaN is a value like any other."""
    if isinstance(value, int | np.integer | np.bool) and S64.limits[0] <= int(value) <= S64.limits[1]:
        return int(value)
    return math.nan if isinstance(value, float | np.floating) and math.isnan(value) else ask.number("value", value)


def _source_position(position: Expr, extent: Dim, mode: str) -> Expr:
    """From a position anywhere to one inside."""
    if mode == "edge":
        return position.clamp(0, size(extent - 1))
    period = size(maximum({"wrap": extent, "reflect": 2 * extent - 2, "symmetric": 2 * extent}[mode], 1))
    if mode == "wrap":
        return (position < 0).select(period - 1 - (abs(position + 1) % period), abs(position) % period)
    if mode == "symmetric":
        phase = position.maximum(-1 - position) % period
        return phase.minimum(period - 1 - phase)
    phase = abs(position) % period
    return phase.minimum(period - phase)
