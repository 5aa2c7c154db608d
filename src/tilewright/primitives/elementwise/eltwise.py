"""Operations on each element alone: eltwise, binary, select and PReLU."""

from dataclasses import dataclass, field
from typing import Any

from tilewright.core.dims import Shape
from tilewright.core.dtypes import F32, F64, DType
from tilewright.kernels.formula import Expr
from tilewright.primitives.base import pointwise
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.graph import Operand, Value, is_integral
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.base.operation import Gradients, Pointwise, Tape, first_type
from tilewright.primitives.elementwise import derivatives


@dataclass(eq=False)
class Eltwise(Pointwise):
    name, operands = "eltwise", ("src",)
    src: Operand
    algorithm: str
    alpha: Any = None
    beta: Any = None
    use_dst: bool = field(default=False, init=False)  # whether the gradient must do without `src`

    def check(self, ask: Checker) -> Shape:
        if isinstance(self.algorithm, str) and self.algorithm.endswith(pointwise.USE_DST):
            self.use_dst = True
        self.algorithm, self.alpha, self.beta = pointwise.read_eltwise(ask, self.algorithm, self.alpha, self.beta)
        return self.src.shape

    def formula(self, plan: Lowering, *operands: Expr) -> Expr:
        return pointwise.eltwise(operands[0], self.algorithm, self.alpha, self.beta, plan.real)

    def gradient(self, tape: Tape, diff: Value) -> Gradients:
        if self.algorithm == "linear":
            return {"src": scaled(tape, diff, self.alpha, self.src)}
        from_result = self.use_dst or self._result_will_do(tape.result.dtype)
        at = tape.result if from_result else self.src
        op = EltwiseBackward(at, diff, self.algorithm, self.alpha, self.beta, from_result)
        return _recorded(self, tape, diff, op)

    def _result_will_do(self, dtype: DType) -> bool:
        """Whether the result gives the gradient as well as `src` does."""
        if self.algorithm == "relu":
            return bool(self.alpha == 0)
        is_precise = dtype.bits >= max(32, first_type(self.src).bits)
        return is_precise and self.algorithm in ("exp", "logistic", "sqrt", "tanh")


@dataclass(eq=False)
class EltwiseBackward(Pointwise):
    """`at` is the forward operation's source, or its result."""

    name, operands = "eltwise_backward", ("at", "diff_dst")
    at: Operand
    diff_dst: Operand
    algorithm: str
    alpha: float
    beta: float
    from_result: bool

    def check(self, ask: Checker) -> Shape:
        if self.from_result:
            ask.choice(f"algorithm, with {pointwise.USE_DST}", self.algorithm, derivatives.FROM_RESULT)
            if self.algorithm in ("relu", "elu") and self.alpha < 0:
                raise ask.error("alpha", "0 or more, so that dst has the sign of src", self.alpha)
        return super().check(ask)

    def formula(self, plan: Lowering, *operands: Expr) -> Expr:
        at, diff = (operand.to(plan.real) for operand in operands)
        rules = derivatives.FROM_RESULT if self.from_result else derivatives.FROM_SOURCE
        return rules[self.algorithm](diff, at, self.alpha, self.beta)


@dataclass(eq=False)
class Binary(Pointwise):
    name, operands = "binary", ("a", "b")
    a: Operand
    b: Operand
    algorithm: str

    def check(self, ask: Checker) -> Shape:
        ask.choice("algorithm", self.algorithm, pointwise.BINARY)
        for name in self.operands if self.algorithm in pointwise.OF_INTEGERS else ():
            if not is_integral(operand := getattr(self, name)):
                raise ask.error(name, f"integers or booleans for {self.algorithm}", first_type(operand))
        return super().check(ask)

    def result_type(self) -> DType:
        return first_type(self.a, self.b)

    def formula(self, plan: Lowering, *operands: Expr) -> Expr:
        return pointwise.binary(operands[0], operands[1], self.algorithm, plan.real)

    def gradient(self, tape: Tape, diff: Value) -> Gradients:
        a, b = self.a, self.b
        ops: tuple[Pointwise, Pointwise]
        match self.algorithm:
            case "add" | "sub":
                return {"a": diff, "b": scaled(tape, diff, 1 if self.algorithm == "add" else -1, b)}
            case "mul":
                ops = Binary(diff, b, "mul"), Binary(diff, a, "mul")
            case "div":
                ops = Binary(diff, b, "div"), BinaryBackward(b, a, diff, "divisor")
            case "max" | "min":
                ops = BinaryBackward(a, b, diff, self.algorithm), BinaryBackward(b, a, diff, self.algorithm)
            case "pow":
                ops = BinaryBackward(a, b, diff, "base"), BinaryBackward(b, a, diff, "exponent")
            case "atan2":
                ops = BinaryBackward(a, b, diff, "rise"), BinaryBackward(b, a, diff, "run")
            case "hypot":
                ops = BinaryBackward(a, b, diff, "hypot"), BinaryBackward(b, a, diff, "hypot")
            case "copysign" | "ldexp":
                return _recorded(self, tape, diff, BinaryBackward(a, b, diff, self.algorithm))
            case "mod" | "fmod":
                return {"a": diff, "b": tape(BinaryBackward(b, a, diff, self.algorithm), gradient_type(b, diff))}
            case _:  # the rest are piecewise constant
                return {}
        return _recorded(self, tape, diff, *ops)


@dataclass(eq=False)
class BinaryBackward(Pointwise):
    """The gradient of `own`, before any sum over the axes that it was broadcast along."""

    name, operands = "binary_backward", ("own", "other", "diff_dst")
    own: Operand
    other: Operand
    diff_dst: Operand
    rule: str

    def formula(self, plan: Lowering, *operands: Expr) -> Expr:
        own, other, diff = (operand.to(plan.real) for operand in operands)
        return derivatives.OF_BINARY[self.rule](diff, own, other)


@dataclass(eq=False)
class Select(Pointwise):
    name, operands = "select", ("a", "b", "condition")
    condition: Operand
    a: Operand
    b: Operand

    def result_type(self) -> DType:
        return first_type(self.a, self.b)

    def formula(self, plan: Lowering, *operands: Expr) -> Expr:
        a, b, condition = operands
        return pointwise.select(condition, a, b, plan.real)

    def gradient(self, tape: Tape, diff: Value) -> Gradients:
        zero: Any = 0.0
        return _recorded(self, tape, diff, Select(self.condition, diff, zero), Select(self.condition, zero, diff))


@dataclass(eq=False)
class Prelu(Pointwise):
    name, operands = "prelu", ("src", "weights")
    src: Operand
    weights: Operand

    def formula(self, plan: Lowering, *operands: Expr) -> Expr:
        return pointwise.prelu(operands[0], operands[1], plan.real)

    def gradient(self, tape: Tape, diff: Value) -> Gradients:
        x, w = self.src, self.weights
        ops = BinaryBackward(x, w, diff, "prelu src"), BinaryBackward(w, x, diff, "prelu weights")
        return _recorded(self, tape, diff, *ops)


def gradient_type(operand: Operand, diff: Value) -> DType:
    """The operand's own, unless the gradient has yet to be summed and so must not be rounded."""
    own = first_type(operand)
    if own.is_float and operand.shape == diff.shape:
        return own
    return F64 if F64 in (own, diff.dtype) else F32


def scaled(tape: Tape, diff: Value, factor: float, operand: Operand) -> Value:
    """The gradient of an operand that was multiplied by `factor`."""
    return diff if factor == 1 else tape(Eltwise(diff, "linear", factor, 0), gradient_type(operand, diff))


def _recorded(forward: Pointwise, tape: Tape, diff: Value, *ops: Pointwise) -> Gradients:
    """The gradients of the first operands, from an op for each."""
    pairs = zip(forward.operands, ops)
    return {name: tape(op, gradient_type(getattr(forward, name), diff)) for name, op in pairs}
