"""Reductions over any axes, and their gradients."""

import math
from dataclasses import dataclass
from typing import Any

from tilewright.core.desc import Desc
from tilewright.core.dims import Shape, is_static
from tilewright.core.dtypes import F32, F64, S32, S64, DType
from tilewright.kernels import functions
from tilewright.kernels.formula import Expr, accumulator, const, index, loop, size
from tilewright.kernels.plan import Reduction, moved
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.graph import Operand, Value, is_integral, stored
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.base.operation import Gradients, Operation, Tape, first_type
from tilewright.primitives.base.space import PendingReduce, Space

NORMS = ("norm_lp_max", "norm_lp_sum", "norm_lp_power_p_max", "norm_lp_power_p_sum")
SEARCHES = ("argmax", "argmin")
ALGORITHMS = ("max", "min", "sum", "mul", "mean", *NORMS, *SEARCHES)
HEADROOM = 2.0**40  # more than any sum has terms


@dataclass(eq=False)
class ReduceOp(Operation):
    """Once checked, `axis` is a sorted tuple. argmax gives the first row-major position among the reduced axes."""

    name, operands = "reduce", ("src",)
    src: Operand
    algorithm: str
    axis: Any = None
    keepdims: bool = False
    p: float = 2.0
    eps: float = 0.0
    has_headroom: bool = False  # for a mean of floats: where their sum overflows, that of smaller ones takes over
    allows_empty: bool = False  # for max and min, which then give the least and the greatest value of the type

    def check(self, ask: Checker) -> Shape:
        shape, given = self.src.shape, self.axis
        ask.choice("algorithm", self.algorithm, ALGORITHMS)
        listed = range(len(shape)) if given is None else given if isinstance(given, tuple | list) else [given]
        self.axis = tuple(sorted({ask.axis(axis, len(shape)) for axis in listed}))
        if len(self.axis) != len(listed):
            raise ask.error("axis", "each axis at most once", given)
        self.keepdims = ask.flag("keepdims", self.keepdims)
        self.p, self.eps = ask.number("p", self.p), ask.number("eps", self.eps)
        if not 1 <= self.p < float("inf"):
            raise ask.error("p", "a finite number of at least 1", self.p)
        if self.algorithm in ("max", "min", *SEARCHES) and not self.allows_empty:
            for axis in self.axis:
                ask.at_most(1, shape[axis], "src", f"an element to take the {self.algorithm} of", shape)
        return tuple(1 if axis in self.axis else shape[axis] for axis in self.shown)

    @property
    def shown(self) -> list[int]:
        """The axes of `src` that the result has."""
        return [axis for axis in range(len(self.src.shape)) if self.keepdims or axis not in self.axis]

    def result_type(self) -> DType:
        if self.algorithm in SEARCHES:
            return S64
        if not is_integral(self.src) or self.algorithm in ("max", "min"):
            return super().result_type()
        if self.algorithm in ("sum", "mul"):
            return S64 if stored(self.src).dtype is S64 else S32
        return F32

    def lower(self, plan: Lowering) -> None:
        space, shown, result = Space.of(plan, self.src), self.shown, plan.node.result
        dst = plan.result(Desc.dense(result.shape, result.dtype, [shown.index(a) for a in space.order if a in shown]))
        last, value = (self._search if self.algorithm in SEARCHES else self._reduce)(space, space.read(self.src))
        last.store(moved(self.finish(plan, dst, value), [loop(axis) for axis in shown]))

    def _reduce(self, space: Space, x: Expr) -> tuple[PendingReduce, Expr]:
        real, is_whole = space.plan.real, not x.dtype.is_float
        if self.algorithm in NORMS:
            last, [norm] = space.reduction(self.axis, [Reduction("sum", _powers(x.to(real), self.p))])
            norm = norm.maximum(self.eps) if self.algorithm.endswith("max") else norm + self.eps
            return last, norm if "power" in self.algorithm else functions.power(norm, 1 / self.p)
        if self.has_headroom:
            last, sums = space.reduction(self.axis, [Reduction("sum", x), Reduction("sum", x * (1 / HEADROOM))])
            plain, small = (value / size(space.count(self.axis)).to(value.dtype) for value in sums)
            return last, (abs(plain) < math.inf).select(plain, small * HEADROOM)
        if is_whole and self.algorithm == "mul" and space.plan.node.result.dtype is not S64:
            # Exact wherever the result fits, and it saturates where integers would wrap. NaN is infinity times 0.
            last, [value] = space.reduction(self.axis, [Reduction("mul", x.to(F64))])
            return last, value.ne(value).select(0, value)
        if is_whole and self.algorithm not in ("max", "min"):
            x = x.to(F64 if self.algorithm == "mean" and x.dtype is S64 else S64)  # a mean's sum must not wrap
        op = "sum" if self.algorithm == "mean" else self.algorithm
        last, [value] = space.reduction(self.axis, [Reduction(op, x)])
        if self.algorithm == "mean":
            value = value.to(F64 if is_whole else real) / size(space.count(self.axis)).to(F64 if is_whole else real)
        elif self.allows_empty and is_whole and self.algorithm in ("max", "min"):
            value = value.clamp(*stored(self.src).dtype.limits)
        return last, value

    def _search(self, space: Space, x: Expr) -> tuple[PendingReduce, Expr]:
        count = space.count(self.axis)
        dtype = S32 if is_static(count) and count < 1 << 31 else S64
        position = const(0, dtype)
        for axis in self.axis:
            position = position * size(space.shape[axis]).to(dtype) + index(axis).to(dtype)
        best, first = accumulator(x.dtype, 0), accumulator(dtype, 1)

        def reductions(x: Expr, position: Expr) -> list[Reduction]:
            candidate = (x.eq(best) | x.ne(x)).select(position, dtype.limits[1])
            return [Reduction(self.algorithm.removeprefix("arg"), x), Reduction("min", candidate)]

        if split := space.partials(self.axis, lambda _: (reductions(x, position), [best, first])):
            space, [x, position] = split
        return PendingReduce(space, self.axis, reductions(x, position)), first

    def gradient(self, tape: Tape, diff: Value) -> Gradients:
        if self.algorithm in SEARCHES:
            return {}
        return {"src": tape(ReductionGradient(diff, self.src, self.algorithm, self.axis, self.p, self.eps))}


@dataclass(eq=False)
class ReductionGradient(Operation):
    """Equal maxima or minima share the gradient evenly."""

    name, operands = "reduce_backward", ("diff", "src")
    diff: Value
    src: Operand
    algorithm: str
    axis: tuple[int, ...]
    p: float
    eps: float

    def check(self, ask: Checker) -> Shape:
        return self.src.shape

    def result_type(self) -> DType:
        return first_type(self.src, self.diff)

    def lower(self, plan: Lowering) -> None:
        space, dst = Space.of(plan, self.src), plan.result(like=[self.src])
        is_kept = len(self.diff.shape) == len(space.shape)
        at = [loop(axis) for axis in range(len(space.shape)) if is_kept or axis not in self.axis]
        value = plan.read_at(self.diff, at).to(plan.real)
        if self.algorithm == "mean":
            value = value * (1 / size(space.count(self.axis)).to(plan.real))
        elif self.algorithm != "sum":
            value = value * self._derivative(space, plan.read(self.src).to(plan.real))
        self.store_result(plan, dst, value)

    def _derivative(self, space: Space, x: Expr) -> Expr:
        def over(op: str, term: Expr) -> Expr:
            last, results = space.reduction(self.axis, [Reduction(op, term)])
            return last.saved(results)[0]

        if self.algorithm in ("max", "min"):
            chosen = x.eq(over(self.algorithm, x))
            return chosen.to(x.dtype) / over("sum", chosen.to(S32)).to(x.dtype)
        if self.algorithm == "mul":
            # The product of the others. Zeros and infinities cannot be divided out, so they are counted apart.
            is_zero, is_infinite = x.eq(0), abs(x).eq(math.inf)
            factor = (is_zero | is_infinite).select(functions.copysign(x.lift(1), x), x).to(F64)
            others = over("mul", factor) / factor
            for is_special, special in (is_zero.to(S32), 0), (is_infinite.to(S32), math.inf):
                others = (over("sum", is_special) > is_special).select(others * special, others)
            return others.to(x.dtype)
        norm = over("sum", _powers(x, self.p))
        held = norm.maximum(self.eps) if self.algorithm.endswith("max") else norm + self.eps
        outer = x.lift(self.p) if "power" in self.algorithm else functions.power(held, 1 / self.p - 1)
        [outer] = space.saved([(norm < self.eps).select(0, outer) if self.algorithm.endswith("max") else outer])
        return x.eq(0).select(0, functions.copysign(_powers(x, self.p - 1), x) * outer)


def _powers(x: Expr, p: float) -> Expr:
    return functions.power(x if p % 2 == 0 else abs(x), p)
