"""Local response normalisation, forward and backward."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from tilewright.core.dims import Shape, minimum
from tilewright.core.dtypes import S32
from tilewright.kernels import functions
from tilewright.kernels.formula import Expr, accumulator, axes_of, index, loop, masked, reindex, size
from tilewright.kernels.plan import Reduction, Store, Window
from tilewright.kernels.view import View
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.graph import Operand, Value
from tilewright.primitives.base.indices import element_at, identity, replaced
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.base.operation import Gradients, Operation, Tape
from tilewright.primitives.base.space import Space


@dataclass(eq=False)
class Lrn(Operation):
    """`src * (k + alpha * mean of the squares around it) ** -beta`. An even `size` spans one less, as in oneDNN."""

    name, has_float_result = "lrn", True
    operands: ClassVar[tuple[str, ...]] = ("src",)
    src: Operand
    size: int
    alpha: float
    beta: float
    k: float
    across_channels: bool

    def check(self, ask: Checker) -> Shape:
        self.size = ask.integer("size", self.size, 1)
        self.alpha, self.beta, self.k = (ask.number(name, getattr(self, name)) for name in ("alpha", "beta", "k"))
        self.across_channels = ask.flag("across_channels", self.across_channels)
        if len(self.src.shape) < 2:
            raise ask.error("src", "a shape (batch, channels, *spatial)", self.src.shape)
        return self.src.shape

    @property
    def axes(self) -> Sequence[int]:
        return [1] if self.across_channels else range(2, len(self.src.shape))

    @property
    def weight(self) -> float:
        """Of each square. Padding counts."""
        return self.alpha / float(self.size) ** len(self.axes)

    def lower(self, plan: Lowering) -> None:
        space, dst = Space.of(plan, self.src), plan.result(like=[self.src])
        x = space.read(self.src).to(plan.real)
        self.around(space, x * x, self.finish(plan, dst, x * self.damping(self.base(plan))))

    def base(self, plan: Lowering) -> Expr:
        return accumulator(plan.real).fma(self.weight, self.k)

    def damping(self, base: Expr) -> Expr:
        if self.beta == 0.75:  # the usual value, which needs no logarithm
            return 1 / (base.sqrt() * base.sqrt().sqrt())
        return functions.power(base, -self.beta)

    def around(self, space: Space, term: Expr, stores: Sequence[Store]) -> None:
        """Makes `stores`, whose accumulator is the sum of `term` over the window. It is summed one axis at a time."""
        for axis in self.axes[:-1]:
            [view] = space.scratch([term])
            self._along(space, axis, term, [view.write_bits(accumulator(term.dtype))])
            term = view.element()
        self._along(space, max(self.axes, default=None), term, stores)

    def _along(self, space: Space, axis: int | None, term: Expr, stores: Sequence[Store]) -> None:
        # Guarded loads, and not a WindowAxis, so that vectors may run along the window's own axis.
        rank, radius = len(space.shape), 0 if axis is None else minimum((self.size - 1) // 2, space.shape[axis])
        if axis is not None:
            [term] = reindex([term], replaced(identity(rank), axis, loop(axis) + loop(rank) + -radius))
            # From a table, since comparing a vector of 64-bit positions costs more than all the rest of a tap.
            within = (index(0) >= size(radius)) & (index(0) < size(space.shape[axis] + radius))
            table = space.plan.stash(within.to(S32), (space.shape[axis] + 2 * radius,), S32)
            inside = element_at(table, [loop(axis) + loop(rank)]).ne(0)
            term = inside.select(masked(term, inside, lambda load: rank in axes_of(load)), 0)
        sizes = (*space.shape, 2 * radius + 1)
        space.plan.add(Window(sizes=sizes, reduced=1, reductions=(Reduction("sum", term),), stores=tuple(stores)))

    def gradient(self, tape: Tape, diff: Value) -> Gradients:
        op = LrnGradient(self.src, self.size, self.alpha, self.beta, self.k, self.across_channels, diff)
        return {"src": tape(op)}


@dataclass(eq=False)
class LrnGradient(Lrn):
    name, operands = "lrn_backward", ("src", "diff")
    diff: Value
    gradient = Operation.gradient  # it has none

    def lower(self, plan: Lowering) -> None:
        space, dst = Space.of(plan, self.src), plan.result(like=[self.src])
        x, diff, base = space.read(self.src).to(plan.real), space.read(self.diff).to(plan.real), self.base(plan)
        direct = diff * self.damping(base)
        parts = [direct, direct * x / base]
        views = space.scratch(parts)
        self.around(space, x * x, [*map(View.write_bits, views, parts)])
        direct, shared = (view.element() for view in views)
        value = (x * accumulator(plan.real)).fma(-2 * self.beta * self.weight, direct)
        self.around(space, shared, self.finish(plan, dst, value))
