"""Running sums, products, maxima and minima along an axis, and their gradients."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar

from tilewright.core.dims import Shape, evaluate, minimum
from tilewright.core.dtypes import F32, F64, S32, S64, DType
from tilewright.kernels.formula import Expr, accumulator, const, index, rewrite, size
from tilewright.kernels.plan import Reduction
from tilewright.kernels.steps import Steps, at
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.graph import Operand, Value
from tilewright.primitives.base.indices import replaced
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.base.operation import Gradients, Operation, Tape, first_type
from tilewright.primitives.base.space import Space
from tilewright.primitives.serial.strips import STRIP, Strips

FEWEST_COLUMNS = 8  # that are worth a vector


@dataclass(eq=False)
class Scan(Operation):
    """Each result combines an element with the result before it, or with `reverse` the one after it."""

    operands = ("src",)
    algorithm: ClassVar[str]  # of a Reduction
    src: Operand
    axis: int
    reverse: bool

    def check(self, ask: Checker) -> Shape:
        self.axis, self.reverse = ask.axis(self.axis, len(self.src.shape)), ask.flag("reverse", self.reverse)
        return self.src.shape

    def result_type(self) -> DType:
        own = first_type(self.src)
        return own if own.is_float or own is S64 or self.algorithm in ("max", "min") else S32

    def lower(self, plan: Lowering) -> None:
        dst, space = plan.result(like=[self.src]), Space.of(plan, self.src)
        x = space.read(self.src)
        wide = S64 if not x.dtype.is_float else F64 if self.algorithm == "sum" else x.dtype
        reduction, result = Reduction(self.algorithm, x.to(wide)), accumulator(wide)
        start = -0.0 if self.algorithm == "sum" else reduction.identity()  # 0.0 would take the sign from a first -0.0
        stores = self.finish(plan, dst, result.to(plan.real) if wide.is_float else result)
        with _stepping(space, self.axis, self.reverse, const(start, wide)) as (s, here, total):
            s.set(total, reduction.combine(total, here(reduction.term)))
            for store in stores:
                s.store(*rewrite([*map(here, store)], given={result: total}))

    def gradient(self, tape: Tape, diff: Value) -> Gradients:
        own = first_type(self.src)
        exact = F64 if own is F64 else F32
        unrounded = (
            tape.result if tape.result.dtype is exact else tape(type(self)(self.src, self.axis, self.reverse), exact)
        )
        return {"src": tape(ScanBackward(self.src, unrounded, diff, self.algorithm, self.axis, self.reverse), own)}


class Cumsum(Scan):
    name, algorithm = "cumsum", "sum"

    def gradient(self, tape: Tape, diff: Value) -> Gradients:
        return {"src": tape(Cumsum(diff, self.axis, not self.reverse))}


class Cumprod(Scan):
    name, algorithm = "cumprod", "mul"


class Cummax(Scan):
    name, algorithm = "cummax", "max"


class Cummin(Scan):
    name, algorithm = "cummin", "min"


@dataclass(eq=False)
class ScanBackward(Operation):
    """Goes back step by step, so a product needs no division. Of equal extremes the latest counts, as in PyTorch."""

    name, operands = "scan_backward", ("src", "dst", "diff")
    src: Operand
    dst: Value
    diff: Value
    algorithm: str
    axis: int
    reverse: bool  # of the forward scan

    def check(self, ask: Checker) -> Shape:
        return self.src.shape

    def lower(self, plan: Lowering) -> None:
        target, space, axis = plan.result(like=[self.src]), Space.of(plan, self.src), self.axis
        x, y, diff = (space.read(operand).to(plan.real) for operand in (self.src, self.dst, self.diff))
        with _stepping(space, axis, not self.reverse, const(0, F64)) as (s, here, later):
            total = s.variable(later + here(diff).to(F64))  # the gradient of this step's result
            if self.algorithm == "mul":
                position = (index(axis) + (1 if self.reverse else -1)).clamp(0, size(space.shape[axis] - 1))
                before = position.eq(index(axis)).select(1, at(y, axis, position))
                own, passed = total * here(before).to(F64), total * here(x).to(F64)
            else:
                is_chosen = here(x.eq(y) | x.ne(x))
                own, passed = is_chosen.select(total, 0), is_chosen.select(0, total)
            place, value = target.write(own)
            s.store(here(place), value)
            s.set(later, passed)


@contextlib.contextmanager
def _stepping(
    space: Space, axis: int, reverse: bool, start: Expr
) -> Iterator[tuple[Steps, Callable[[Expr], Expr], Expr]]:
    """Adds a kernel that runs the body for each element along `axis`, in order.

    The body gets a function that takes a formula to that element, and the variable that is carried to the next.
    """
    extent, sizes = space.shape[axis], replaced(space.shape, axis, 1)
    inner = space.order[space.order.index(axis) + 1 :]
    across = next((a for a in reversed(inner) if evaluate(sizes[a]) >= FEWEST_COLUMNS), None)

    def along(formula: Expr, step: Expr) -> Expr:
        return at(formula, axis, size(extent - 1) - step if reverse else step)

    if across is None:
        s = Steps(sizes, extent)
        carried = s.variable(start)
        with s.loop(extent) as step:
            yield s, lambda formula: along(formula, step), carried
    else:
        strips = Strips.of(sizes[across], across)
        s = Steps(replaced(sizes, across, strips.number), extent * minimum(sizes[across], STRIP))
        state = s.array(start.dtype, STRIP)
        with s.parallel(strips.length) as column:
            state[column] = start
        with s.loop(extent) as step, s.parallel(strips.length) as column:
            carried = s.variable(state[column])
            yield s, lambda formula: at(along(formula, step), across, strips.first + column), carried
            state[column] = carried
    space.plan.add(s.kernel(cycles=3 if across is None else 0.5))
