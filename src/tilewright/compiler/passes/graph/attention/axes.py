"""Following a tensor's axes through reshapes and transposes."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from tilewright.core.dims import Dim, Shape, product
from tilewright.primitives.base.graph import Operand, Value
from tilewright.primitives.base.operation import Operation
from tilewright.primitives.movement.indexing import Span
from tilewright.primitives.movement.views import Reshape, Slice, Transpose


class NoMatch(Exception):
    """The nodes at hand are no attention that the ops can express, and stay as they are."""


@dataclass(eq=False)
class Factor:
    """An axis, or a part of one, under whatever name and place the views give it. Its size is never 1."""

    size: Dim
    parts: tuple["Factor", ...] = ()  # once a reshape has cut it


Axis: TypeAlias = tuple[Factor, ...]  # outermost first
Axes: TypeAlias = tuple[Axis, ...]


class Labelled(NamedTuple):
    """An operand, and what each of its axes runs over."""

    operand: Operand
    axes: Axes

    @property
    def factors(self) -> Axis:
        return finest(*self.axes)


def new_axis(size: Dim) -> Axis:
    if size == 0:
        raise NoMatch
    return () if size == 1 else (Factor(size),)


def finest(*axes: Iterable[Factor]) -> Axis:
    return tuple(part for axis in axes for factor in axis for part in finest(factor.parts) or (factor,))


def extent(axis: Iterable[Factor]) -> Dim:
    return product(factor.size for factor in axis)


def broadcast(axes: Axes, shape: Shape) -> Axes:
    """Of an operand of this shape, which is broadcast to `axes`."""
    return tuple(() if size == 1 else axis for axis, size in zip(axes[len(axes) - len(shape) :], shape, strict=True))


def reshaped(axes: Axes, shape: Shape, whole: Iterable[Factor] = ()) -> Axes:
    """Cuts the factors that `shape` cuts, unless one of them must stay `whole`."""
    pending, result, cuts = [*finest(*axes)][::-1], [], dict[Factor, Axis]()
    for size in shape:
        axis = []
        while size != 1:
            if not pending:
                raise NoMatch
            factor = pending.pop()
            if not _divides(factor.size, size):
                if not _divides(size, factor.size):
                    raise NoMatch
                outer, inner = cuts[factor] = Factor(size), Factor(factor.size // size)
                factor = outer
                pending.append(inner)
            axis.append(factor)
            size //= factor.size
        result.append(tuple(axis))
    if pending or not cuts.keys().isdisjoint(finest(whole)):
        raise NoMatch
    for factor, parts in cuts.items():
        factor.parts = parts
    return tuple(result)


def rearranges(operation: Operation) -> bool:
    """Whether it is a view of every element."""
    if not isinstance(operation, Slice):
        return isinstance(operation, Reshape | Transpose)
    entries = (entry for entry in operation.index if entry is not None)
    return all(entry == Span(0, size, 1) or size == 1 for entry, size in zip(entries, operation.src.shape))


def of_result(operation: Operation, axes: Axes, result: Value) -> Axes:
    """From the axes of the source of an operation that keeps every element."""
    if isinstance(operation, Transpose):
        return tuple(axes[axis] for axis in operation.axes)
    return reshaped(axes, result.shape)


def of_source(operation: Operation, axes: Axes, source: Value, whole: Iterable[Factor] = ()) -> Axes:
    """The way back."""
    if isinstance(operation, Transpose):
        return tuple(axes[operation.axes.index(axis)] for axis in range(len(axes)))
    return reshaped(axes, source.shape, whole)


def _divides(divisor: Dim, size: Dim) -> bool:
    return divisor != 0 and bool(size // divisor * divisor == size)
