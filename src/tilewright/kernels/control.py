"""Markers, which stand among a plan's kernels and say which of them run, how often, and at what sizes.

    If ... Else ... End
    Loop ... While ... End

A marker computes nothing. What it reads is one s64 in scratch memory, which an earlier kernel has written.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from tilewright.core.dims import Dim, Shape, Symbol
from tilewright.kernels.formula import Buffer, Expr
from tilewright.kernels.plan import FAULT, Kernel, Store
from tilewright.kernels.ranges import upper_bounds


@dataclass(frozen=True, kw_only=True)
class Marker(Kernel):
    sizes: Shape = ()
    stores: tuple[Store, ...] = ()
    source: Expr | None = None  # a Load

    @property
    def word(self) -> Buffer:
        [buffer] = self.reads()
        return buffer

    def writes(self) -> set[Buffer]:
        """What follows may rely on it, as on a check."""
        return {FAULT}

    def rewritten(self, change: Callable[[list[Expr]], list[Expr]], **fields: Any) -> Self:
        return replace(self, source=next(iter(change(self._controls())), None), **fields)

    def _controls(self) -> list[Expr]:
        return [] if self.source is None else [self.source]


class Edge(Marker):
    """No pass moves a kernel across one."""


class If(Edge):
    """Goes on after its Else if the word is 0."""


class Else(Edge):
    """Goes on after its End."""


class Loop(Edge):
    """Where each turn starts."""


class While(Edge):
    """Goes on after its End if the word is 0."""


class End(Edge):
    """Of a Loop, it goes back there."""


@dataclass(frozen=True, kw_only=True)
class Measure(Marker):
    """The word, which lies between 0 and `most`, is the value of `symbol` from here on."""

    symbol: Symbol
    most: Dim


class Reserve(Measure):
    """Its `most` is a capacity. A greater word stops the plan, which the caller then runs again with more."""


@dataclass(frozen=True, kw_only=True)
class Require(Marker):
    """Stops the plan with its `fault` if `gap` is negative. Until then, the sizes of what follows may be nonsense."""

    gap: Dim


def jumps(kernels: Sequence[Kernel]) -> dict[int, int]:
    """For each marker that may jump, the number of the one that the plan goes on after."""
    found, waiting = dict[int, int](), list[int]()
    for number, kernel in enumerate(kernels):
        if isinstance(kernel, Else | End):
            found[opened := waiting.pop()] = number
            if isinstance(kernels[opened], While):
                found[number] = waiting.pop()
        if isinstance(kernel, If | Else | Loop | While):
            waiting.append(number)
    return found


def measured(kernels: Sequence[Kernel]) -> dict[Symbol, Dim]:
    """The sizes that depend on the data, with the most that each can be."""
    return upper_bounds((kernel.symbol, kernel.most) for kernel in kernels if isinstance(kernel, Measure))
