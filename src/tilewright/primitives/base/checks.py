"""Reading an operation's arguments, with errors that name them."""

import math
import numbers
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import numpy as np

from tilewright.core.clamps import calls, clamped, clamps, unclamped
from tilewright.core.dims import Call, Dim, Shape, Symbolic, is_integer, is_static, minimum
from tilewright.core.errors import InvalidArgument, invalid, invalid_kind
from tilewright.core.memory import as_float
from tilewright.primitives.base.graph import Operand, Requirement, Value

MAX_SETTING = 1 << 31  # for strides, padding and the like, so that no index overflows


@dataclass
class Checker:
    """Checks one op's arguments. What depends on the run-time dimensions joins `requirements`."""

    operation: str
    requirements: list[Requirement]
    stretched: set[Dim] = field(default_factory=set)  # sizes such as `min(n, 1)` that were taken for 1

    def error(self, argument: str, expected: str, got: object) -> InvalidArgument:
        return invalid(f"{self.operation}: {argument}", expected, got)

    def at_most(self, low: Dim, high: Dim, argument: str, expected: str, got: object) -> None:
        gap = high - low
        if not isinstance(gap, int):
            self.requirements.append(Requirement(low, high, str(self.error(argument, expected, got))))
        elif gap < 0:
            raise self.error(argument, expected, got)

    def equal(self, a: Dim, b: Dim, argument: str, expected: str, got: object) -> None:
        self.at_most(a, b, argument, expected, got)
        self.at_most(b, a, argument, expected, got)
        for clamp in _redundant_clamps(a, b):  # said outright, for the pass that drops it
            self.at_most(clamp.right, clamp.left, argument, expected, got)

    def shape(self, argument: str, got: Shape, wanted: Shape, expected: str) -> None:
        if len(got) != len(wanted):
            raise self.error(argument, expected, got)
        for a, b in zip(got, wanted):
            self.equal(a, b, argument, expected, got)

    def broadcast(self, argument: str, got: Shape, other: Shape) -> Shape:
        """As NumPy does, except that a run-time dimension stretches only where a slice has cut it to one element."""
        pairs = list(zip_longest(got[::-1], other[::-1], fillvalue=1))[::-1]
        shape = tuple(_broadcast_size(a, b) for a, b in pairs)
        for operand in (got, other):
            self._stretches(argument, operand, shape, f"a shape that broadcasts with {other}", got)
        return shape

    def stretches(self, argument: str, got: Shape, shape: Shape) -> None:
        self._stretches(argument, got, shape, f"a shape that broadcasts to {shape}", got)

    def _stretches(self, argument: str, operand: Shape, shape: Shape, expected: str, got: Shape) -> None:
        if len(operand) > len(shape):
            raise self.error(argument, expected, got)
        for a, b in zip(operand[::-1], shape[::-1]):
            if a in (1, b):
                continue
            if unclamped(a) != 1:
                self.equal(a, b, argument, expected, got)
                continue
            self.stretched.add(a)
            if is_static(b) and b:
                self.equal(a, 1, argument, expected, got)
            else:
                self.at_most(a, 1, argument, expected, got)
                self.at_most(clamped(b, 1), a, argument, expected, got)

    def choice(self, argument: str, value: object, choices: Collection[str]) -> str:
        if not isinstance(value, str) or value not in choices:
            raise self.error(argument, "one of " + ", ".join(choices), value)
        return value

    def flag(self, argument: str, value: Any) -> bool:
        if not isinstance(value, int | np.bool) or value not in (0, 1):
            raise self.error(argument, "True or False", value)
        return bool(value)

    def number(self, argument: str, value: object) -> float:
        number = as_float(value, f"{self.operation}: {argument}") if isinstance(value, numbers.Real) else math.nan
        if math.isnan(number):
            raise self.error(argument, "a number", value)
        return number

    def scalar(self, argument: str, operand: Operand, whole: bool = False) -> None:
        """An operand of one element."""
        expected = "one integer" if whole else "one number"
        if not isinstance(operand, Value):
            raise invalid_kind(f"{self.operation}: {argument}", expected, operand)
        if any(n != 1 for n in operand.shape) or (whole and operand.dtype.kind not in ("signed", "unsigned")):
            raise self.error(argument, expected, (operand.dtype, operand.shape))

    def integer(self, argument: str, value: Any, least: int = -MAX_SETTING) -> int:
        if not is_integer(value) or not least <= value <= MAX_SETTING:
            raise self.error(argument, f"an integer from {least} to {MAX_SETTING}", value)
        return int(value)

    def sizes(self, argument: str, value: Any, least: int = 0) -> Shape:
        sizes = value if isinstance(value, tuple | list) else (value,)
        return tuple(n if isinstance(n, Symbolic) else self.integer(argument, n, least) for n in sizes)

    def axis(self, value: Any, rank: int) -> int:
        if not is_integer(value) or not -rank <= value < rank:
            raise self.error("axis", f"an axis of an array that has {rank}", value)
        return int(value) % rank

    def per_axis(self, argument: str, value: Any, count: int) -> Sequence[Any]:
        if not isinstance(value, tuple | list):
            return [value] * count
        if len(value) != count:
            raise self.error(argument, f"one value, or one for each of {count} spatial axes", value)
        return value


def _broadcast_size(a: Dim, b: Dim) -> Dim:
    if a == 1 or b == 1:
        return a * b
    if unclamped(a) == 1:
        return minimum(a, b) if unclamped(b) == 1 else b
    return b if is_static(b) else a


def _redundant_clamps(a: Dim, b: Dim) -> set[Call]:
    """The clamps that cut nothing off wherever the two sizes are equal."""
    found = calls([gap := a - b])
    if not found or not found <= clamps([gap]) or unclamped(gap) != 0:
        return set()
    return found if len(found) == 1 or is_static(a) or is_static(b) else set()
