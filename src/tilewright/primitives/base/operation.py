"""The base class of ops. An op is one recorded call: its operands and settings, and how to check and lower them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol, TypeAlias

from tilewright.core.dims import Shape
from tilewright.core.dtypes import F32, DType
from tilewright.core.errors import Unsupported
from tilewright.core.quantized import Quantized
from tilewright.core.tree import Composite
from tilewright.kernels.conversion import LARGEST, cast
from tilewright.kernels.formula import Affine, Expr, accumulator
from tilewright.kernels.plan import Store, moved
from tilewright.kernels.view import View
from tilewright.primitives.base import dropout as dropping
from tilewright.primitives.base import pointwise
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.dropout import Dropout
from tilewright.primitives.base.graph import Node, Operand, Value, is_integral
from tilewright.primitives.base.indices import substituted
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.base.post import PostOp
from tilewright.primitives.base.stochastic import write_stochastically

# By the operand's field; a tuple for a field that holds several. Each may still have the shape that its operand was
# broadcast to, and any float type.
Gradients: TypeAlias = dict[str, Any]


class Tape(Protocol):
    """What a gradient rule records ops on. Those that nobody uses cost nothing, so a rule gives every gradient."""

    result: Value  # of the forward operation, before any post-op
    extras: tuple[Value, ...]
    extra_diffs: tuple[Value | None, ...]  # None for zeros

    def __call__(self, operation: "Operation", dtype: DType | None = None) -> Value:
        """Records an operation, whose operands are Values or Python numbers, and returns its result."""

    def all(self, operation: "Operation", dtype: DType | None = None) -> tuple[Value, ...]:
        """The same, with the further results."""

    def maker(self, value: Value) -> "Operation | None":
        """The operation that gave it, if any."""

    def through(self, nodes: list[Node], src: Value, diff: Value) -> tuple[list[Node], Value]:
        """For nodes that are not in the trace: they and those that take their last result's `diff` to `src`'s."""


@dataclass(eq=False, kw_only=True)
class Operation(Composite):
    """`operands` names the fields that hold an Operand. The others are as the user gave them until `check` runs."""

    name: ClassVar[str]
    tag: ClassVar[str]  # what pickles call it, where several ops have one name
    operands: ClassVar[tuple[str, ...]]

    optional: ClassVar[tuple[str, ...]] = ("bias", "dst_scale", "dst_zero_point", "dropout", "seed")
    composites: ClassVar[dict[str, type]] = {"dropout": Dropout}

    has_effect: ClassVar[bool] = False  # beyond its results and what it fills, so that it is never dead code
    has_float_result: ClassVar[bool] = False  # by default, even if its first operand holds integers
    divides_exactly: ClassVar[bool] = True  # by `dst_scale`; a sum has rounded anyway, and takes the quicker reciprocal

    # Set by keywords. Until then they stay out of the instance, where a direct call would pay for each.
    post: tuple[PostOp, ...] = field(default=(), init=False)
    fpmath: str | None = field(default=None, init=False)  # the environment's, once it is traced
    dst_scale: Value | None = field(default=None, init=False)
    dst_zero_point: Value | None = field(default=None, init=False)
    dst_group: tuple[int, ...] | None = field(default=None, init=False)
    dropout: Dropout | None = field(default=None, init=False)
    seed: Value | None = field(default=None, init=False)  # of stochastic rounding
    casts_as_numpy: bool = field(default=False, init=False)  # its result, as the operators of traced values do

    def __init_subclass__(cls) -> None:
        cls.parts = (*getattr(cls, "operands", ()), "post", "dst_scale", "dst_zero_point", "dropout", "seed")

    def check(self, ask: Checker) -> Shape:
        """Puts the arguments in their normal form, and returns the result's shape."""
        raise NotImplementedError

    def check_result(self, ask: Checker, result: Value) -> None:
        if self.dst_scale is not None:
            target = Quantized(result, 1, group=self.dst_group)
            target.sharing(self.dst_scale, f"{ask.operation}: dst_scale")
            target.check_zero_point(self.dst_zero_point, f"{ask.operation}: dst_zero_point")
        if self.dropout is not None:
            dropping.check(self.dropout, ask, result.shape)
            if self.dropout.mask is result:
                raise ask.error("dropout.mask", "an array of its own", "out")
        if self.seed is not None:
            ask.scalar("seed", self.seed, whole=True)

    @property
    def filled(self) -> dict[str, Value]:
        """The operands that it writes, by name."""
        return {} if self.dropout is None or self.dropout.mask is None else {"dropout.mask": self.dropout.mask}

    @property
    def is_bare(self) -> bool:
        """Whether its result is stored as it comes."""
        return not self.post and self.dst_scale is None and self.dropout is None and self.seed is None

    @property
    def labels(self) -> tuple[str, ...]:
        """What its kernels fuse."""
        steps = (getattr(step, "algorithm", step.name) for step in self.post)
        name = vars(self)["algorithm"] if self.name in ("eltwise", "binary") else self.name
        return name, *["dropout"] * (self.dropout is not None), *steps

    def result_type(self) -> DType:
        """When the user names none."""
        return (float_type if self.has_float_result else first_type)(getattr(self, self.operands[0]))

    def extra_results(self, result: Value) -> tuple[Value, ...]:
        """New values, for what it gives beside `result`."""
        return ()

    def possible_stats(self, extras: tuple[Value, ...]) -> list[tuple[Value, ...]]:
        """The sets of its further results that a caller may hand to its backward pass."""
        return [extras]

    def lower(self, plan: Lowering) -> None:
        """Adds the kernels that compute it."""
        raise NotImplementedError

    def gradient(self, tape: Tape, diff: Value) -> Gradients:
        """From the result's gradient to its operands'. Dropout and the post-ops have been gone through already."""
        raise Unsupported(f"vjp: {getattr(self, 'tag', self.name)} cannot be differentiated")

    def finish(self, plan: Lowering, dst: View, value: Expr) -> tuple[Store, ...]:
        """Takes a formula of the result's axes through dropout, the post-ops and quantization, and into `dst`."""
        further: tuple[Store, ...] = ()
        if self.dropout is not None:
            value, further = dropping.apply(self.dropout, plan, value)
        for step in self.post:
            value = step.apply(plan, value)
        if self.dst_scale is not None:
            target = Quantized(plan.node.result, self.dst_scale, self.dst_zero_point, group=self.dst_group)
            value = self.quantized(plan, value, target)
        if self.casts_as_numpy:
            value = cast(value, dst.dtype)
        store = dst.write(value) if self.seed is None else write_stochastically(dst, value, plan.read(self.seed))
        return store, *further

    def finish_at(self, plan: Lowering, dst: View, value: Expr, at: Sequence[Affine]) -> tuple[Store, ...]:
        """The same for a formula of a kernel's loops, in which the result's axes stand at `at`."""
        placeholder = accumulator(value.dtype)
        return substituted(moved(self.finish(plan, dst, placeholder), at), {placeholder: value})

    def store_result(self, plan: Lowering, dst: View, value: Expr) -> None:
        """`finish`, in a Map of its own."""
        plan.add_map(dst.shape, *self.finish(plan, dst, value))

    def quantized(self, plan: Lowering, value: Expr, target: Quantized) -> Expr:
        """What `target`'s values must be, before rounding, for it to stand for `value`."""
        value, scale = value.to(plan.real), plan.parameter(target, target.scale).to(plan.real)
        value = value / scale if self.divides_exactly else value * (1 / scale)
        if target.zero_point is not None:
            value = pointwise.binary(value, plan.parameter(target, target.zero_point), "add", plan.real)
        dtype = target.values.dtype
        return value.clamp(-LARGEST[dtype], LARGEST[dtype]) if dtype.is_float and dtype.bits <= 16 else value


@dataclass(eq=False, kw_only=True)
class Pointwise(Operation):
    """An operation that is one Map."""

    def formula(self, plan: Lowering, *operands: Expr) -> Expr:
        """Of one element of each operand. By default, it copies the first."""
        return operands[0]

    def check(self, ask: Checker) -> Shape:
        shape: Shape = ()
        for name in self.operands:
            shape = ask.broadcast(name, getattr(self, name).shape, shape)
        return shape

    def lower(self, plan: Lowering) -> None:
        operands = [getattr(self, name) for name in self.operands]
        dst = plan.result(like=operands)
        self.store_result(plan, dst, self.formula(plan, *map(plan.broadcast, operands)))


def first_type(*operands: Operand) -> DType:
    """The first floating array's type, else the first array's. A Quantized counts as f32, and a number last of all."""

    def rank(operand: Operand) -> tuple[bool, bool]:
        return (False, False) if isinstance(operand, Quantized) else (operand.is_weak, not operand.dtype.is_float)

    first = min(operands, key=rank)
    return F32 if isinstance(first, Quantized) or (first.is_weak and first.dtype.is_float) else first.dtype


def float_type(operand: Operand) -> DType:
    """Its own, or f32 for integers and for a Quantized."""
    return F32 if is_integral(operand) else first_type(operand)
