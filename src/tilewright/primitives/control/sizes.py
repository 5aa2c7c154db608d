"""Sizes that depend on the data: where they come from, and how they leave a program."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar

from tilewright.core.desc import Desc
from tilewright.core.dims import Dim, Shape, Symbol, Symbolic, ceil_div, symbols
from tilewright.core.dtypes import S64
from tilewright.kernels.control import Measure, Reserve
from tilewright.kernels.formula import Expr, size
from tilewright.kernels.ranges import upper_bounds
from tilewright.primitives.base.graph import Node, Value
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.base.operation import Operation
from tilewright.primitives.control.blocks import Control

NEGATIVE = "run: expected a size that follows from the data to be 0 or more"


@dataclass(eq=False)
class Measuring(Operation):
    has_effect = True

    @property
    def most(self) -> dict[Symbol, Dim]:
        """The symbols that it gives values to, and the most that each can be."""
        raise NotImplementedError


@dataclass(eq=False)
class MeasureSize(Measuring):
    """Gives the symbol `length` the value of `src`, which nothing bounds but `capacity`."""

    name, tag, operands = "measure", "measure_size", ("src",)
    src: Value
    length: Symbolic
    capacity: Symbolic

    @property
    def most(self) -> dict[Symbol, Dim]:
        return dict.fromkeys(symbols([self.length]), self.capacity)

    def lower(self, plan: Lowering) -> None:
        plan.result()
        markers = [Reserve(symbol=symbol, most=most) for symbol, most in self.most.items()]
        plan.refuse((count := plan.read(self.src).to(S64)) < 0, (), NEGATIVE)
        plan.mark(markers, [count.maximum(0)])


@dataclass(eq=False)
class MeasureSlice(Measuring):
    """Gives the symbols `length` and `first` their values, for `slice(start, stop, step)` of an axis as in Python.

    Without `first`, the slice is known to start at 0.
    """

    name, operands = "measure", ("start", "stop")
    optional: ClassVar[tuple[str, ...]] = (*Operation.optional, "start", "stop")
    start: Value | None
    stop: Value | None
    step: int
    extent: Dim
    length: Symbolic
    first: Symbolic | None

    @property
    def most(self) -> dict[Symbol, Dim]:
        bounds = (self.length, ceil_div(self.extent, abs(self.step))), (self.first, self.extent)
        return {dim.symbol: most for dim, most in bounds if dim is not None and dim.symbol}

    def lower(self, plan: Lowering) -> None:
        extent, is_backward = size(self.extent), int(self.step < 0)

        def edge(bound: Value | None, default: Expr) -> Expr:
            """The number of elements before it."""
            if bound is None:
                return default
            given = plan.read(bound).to(S64)
            return ((given < 0).select(given + extent, given.minimum(extent)) + is_backward).clamp(0, extent)

        lower, upper = (self.stop, self.start) if is_backward else (self.start, self.stop)
        low, high = edge(lower, size(0)), edge(upper, extent)
        values = ceil_div((high - low).maximum(0), abs(self.step)), (high - 1).maximum(0) if is_backward else low
        markers = [Measure(symbol=symbol, most=most) for symbol, most in self.most.items()]
        plan.result()
        plan.mark(markers, values[: len(markers)])


@dataclass(eq=False)
class Flatten(Operation):
    """The elements of `src` in row-major order, at the start of a longer vector."""

    name, operands = "flatten", ("src",)
    src: Value

    def lower(self, plan: Lowering) -> None:
        shape = self.src.shape
        part = plan.result().restrided(shape, Desc.dense(shape, self.src.dtype).strides)
        plan.add_map(shape, part.write_bits(plan.view(self.src).element()))


@dataclass(eq=False)
class Shapes(Operation):
    """Sizes, as a vector."""

    name, operands = "shapes", ()
    dims: Shape

    def lower(self, plan: Lowering) -> None:
        dst = plan.result()
        plan.add_map((), *(dst.restrided((), (), place).write(size(dim)) for place, dim in enumerate(self.dims)))


def measured(nodes: Iterable[Node]) -> dict[Symbol, Dim]:
    """The sizes that these nodes and their blocks measure, with the most that each can be."""
    return upper_bounds(limits_in(nodes))


def limits_in(nodes: Iterable[Node]) -> Iterator[tuple[Symbol, Dim]]:
    """As `measured`, but each may be in terms of the earlier ones."""
    for operation, *_ in nodes:
        if isinstance(operation, Measuring):
            yield from operation.most.items()
        elif isinstance(operation, Control):
            yield from limits_in(node for block in operation.blocks for node in block.nodes)
