"""Post-ops: steps applied to an operation's result before it is rounded."""

from dataclasses import dataclass
from typing import Any, ClassVar

from tilewright.core.dims import Shape
from tilewright.core.errors import InvalidArgument, invalid
from tilewright.core.tree import Composite
from tilewright.kernels.formula import Expr
from tilewright.primitives.base import pointwise
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.lowering import Lowering


@dataclass(eq=False)
class PostOp(Composite):
    name: ClassVar[str]

    def check(self, ask: Checker, shape: Shape) -> None:
        for part in self.parts:
            ask.stretches(part, getattr(self, part).shape, shape)

    def apply(self, plan: Lowering, value: Expr) -> Expr:
        raise NotImplementedError


@dataclass(eq=False)
class PostEltwise(PostOp):
    name = "eltwise"
    algorithm: str
    alpha: Any = None
    beta: Any = None

    def check(self, ask: Checker, shape: Shape) -> None:
        self.algorithm, self.alpha, self.beta = pointwise.read_eltwise(ask, self.algorithm, self.alpha, self.beta)

    def apply(self, plan: Lowering, value: Expr) -> Expr:
        return pointwise.eltwise(value, self.algorithm, self.alpha, self.beta, plan.real)


@dataclass(eq=False)
class PostBinary(PostOp):
    other: Any
    algorithm: str
    name, parts = "binary", ("other",)

    def check(self, ask: Checker, shape: Shape) -> None:
        super().check(ask, shape)
        ask.choice("algorithm", self.algorithm, pointwise.POST_BINARY)

    def apply(self, plan: Lowering, value: Expr) -> Expr:
        return pointwise.binary(value, plan.broadcast(self.other), self.algorithm, plan.real)


@dataclass(eq=False)
class PostPrelu(PostOp):
    weights: Any
    name, parts = "prelu", ("weights",)

    def apply(self, plan: Lowering, value: Expr) -> Expr:
        return pointwise.prelu(value, plan.broadcast(self.weights), plan.real)


@dataclass(eq=False)
class PostSelect(PostOp):
    """Keeps the result where `condition` holds, and takes `other` elsewhere."""

    condition: Any
    other: Any
    name, parts = "select", ("condition", "other")

    def apply(self, plan: Lowering, value: Expr) -> Expr:
        return pointwise.select(plan.broadcast(self.condition), value, plan.broadcast(self.other), plan.real)


@dataclass(eq=False)
class PostSum(PostOp):
    """Adds `scale * (what out held - zero_point)`."""

    name = "sum"
    scale: Any = 1.0
    zero_point: Any = 0

    def check(self, ask: Checker, shape: Shape) -> None:
        self.scale, self.zero_point = ask.number("scale", self.scale), ask.integer("zero_point", self.zero_point)

    def apply(self, plan: Lowering, value: Expr) -> Expr:
        held = plan.read(plan.node.result)
        if self.zero_point:
            held = pointwise.eltwise(held, "linear", 1, -self.zero_point, plan.real)
        if self.scale != 1:
            held = pointwise.eltwise(held, "linear", self.scale, 0, plan.real)
        return pointwise.binary(value, held, "add", plan.real)


@dataclass(eq=False)
class PostDepthwise(PostOp):
    """Never part of an op: `tw.conv` splits its post-ops here, and records a second convolution."""

    weights: Any
    bias: Any
    stride: Any
    padding: Any
    dtype: Any
    name, parts, optional = "depthwise", ("weights", "bias"), ("bias",)

    def check(self, ask: Checker, shape: Shape) -> None:
        raise InvalidArgument(f"{ask.operation}: expected another step, got tw.post.depthwise, which only conv takes")

    def settings(self, src: Shape, number: int) -> dict[str, Any]:
        """Of the convolution, for a source of this shape."""
        shape = tuple(getattr(self.weights, "shape", ()))
        if len(shape) != len(src) or shape[:2] != (src[1], 1):
            expected = f"a shape ({src[1]}, 1, then taps on {len(src) - 2} axes), one filter for each channel"
            raise invalid(f"conv: post[{number}]: weights", expected, shape)
        padding = [taps // 2 for taps in shape[2:]] if self.padding is None else self.padding
        return {"stride": self.stride, "padding": padding, "groups": src[1]}
