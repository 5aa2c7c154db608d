"""The derivatives of the eltwise and binary algorithms. Each takes the result's gradient, `dy`, to an operand's."""

import math
from collections.abc import Callable

from tilewright.kernels import functions as f
from tilewright.kernels.formula import Expr
from tilewright.primitives.base.pointwise import BINARY, GELU_CUBIC, GELU_SCALE, gated

Rule = Callable[[Expr, Expr, float, float], Expr]  # of dy, the source or the result, alpha and beta


def _relu(dy: Expr, x: Expr, alpha: float, _: float) -> Expr:
    return (x > 0).select(dy, dy * alpha if alpha else 0)


def _between(dy: Expr, x: Expr, low: float, high: float) -> Expr:
    return ((x > low) & (x < high)).select(dy, 0)


def _bell(x: Expr) -> Expr:
    """The derivative of the logistic function, in a form that does not cancel."""
    e = f.exp(-abs(x))
    return e / ((e + 1) * (e + 1))


def _gelu_erf(dy: Expr, x: Expr, *_: float) -> Expr:
    a, bell, ratio = f.normal_tail(x)
    derivative = bell * a.fma(-math.sqrt(0.5 / math.pi), ratio)  # at -a
    return dy * (x > 0).select(1 - derivative, derivative)


def _times_sigmoid(u: Expr, x_du: Expr) -> Expr:
    """The derivative of `x * sigmoid(u)`, given x times the derivative of u."""
    e = f.exp(-abs(u))
    near = 1 / (e + 1)
    return (u < 0).select(e * near, near) + gated(x_du, e * near * near)


def _gelu_tanh(dy: Expr, x: Expr, *_: float) -> Expr:
    u, x_du = (x * (x * x).fma(n * GELU_CUBIC * GELU_SCALE, GELU_SCALE) for n in (1, 3))
    return dy * _times_sigmoid(u, x_du)


def _mish(dy: Expr, x: Expr, *_: float) -> Expr:
    x = x.minimum(f.SATURATED)
    e = f.exp(x)
    n = e * (e + 2)
    scale = 1 / (n + 2)
    return dy * n.fma(scale, gated(x, e * (e + 1) * scale * (scale * 4)))


def _hardswish(dy: Expr, x: Expr, alpha: float, beta: float) -> Expr:
    u = x.fma(alpha, beta)
    return (u <= 0).select(0, (u >= 1).select(dy, dy * x.fma(2 * alpha, beta)))


FROM_SOURCE: dict[str, Rule] = {
    "abs": lambda dy, x, a, b: (x > 0).select(dy, (x < 0).select(-dy, 0)),
    "clip": lambda dy, x, a, b: ((x > a) & (x <= b)).select(dy, 0),
    "clip_v2": _between,
    "elu": lambda dy, x, a, b: (x > 0).select(dy, dy * (f.exp(x) * a)),
    "exp": lambda dy, x, a, b: dy * f.exp(x),
    "gelu_erf": _gelu_erf,
    "gelu_tanh": _gelu_tanh,
    "hardsigmoid": lambda dy, x, a, b: _between(dy * a, x.fma(a, b), 0, 1),
    "hardswish": _hardswish,
    "log": lambda dy, x, a, b: dy / x,
    "logistic": lambda dy, x, a, b: dy * _bell(x),
    "mish": _mish,
    "pow": lambda dy, x, a, b: dy * (f.power(x, b - 1) * (a * b)) if b else dy.lift(0),
    "relu": _relu,
    "soft_relu": lambda dy, x, a, b: dy * f.sigmoid(x * a),
    "sqrt": lambda dy, x, a, b: dy / (x.sqrt() * 2),
    "square": lambda dy, x, a, b: dy * (x * 2),
    "swish": lambda dy, x, a, b: dy * _times_sigmoid(x * a, x * a) if a else dy * 0.5,
    "tanh": lambda dy, x, a, b: dy * (_bell(x * 2) * 4),
    "atan": lambda dy, x, a, b: dy / x.fma(x, 1),
    "cos": lambda dy, x, a, b: -dy * f.sin(x),
    "erf": lambda dy, x, a, b: dy * (f.exp(-x * x) * (2 / math.sqrt(math.pi))),
    "expm1": lambda dy, x, a, b: dy * f.exp(x),
    "log1p": lambda dy, x, a, b: dy / (x + 1),
    "sin": lambda dy, x, a, b: dy * f.cos(x),
    "tan": lambda dy, x, a, b: dy * f.tan(x).fma(f.tan(x), 1),
    "asin": lambda dy, x, a, b: dy / ((1 - x) * (1 + x)).sqrt(),
    "acos": lambda dy, x, a, b: -dy / ((1 - x) * (1 + x)).sqrt(),
    "sinh": lambda dy, x, a, b: dy * f.cosh(x),
    "cosh": lambda dy, x, a, b: dy * f.sinh(x),
    "asinh": lambda dy, x, a, b: dy / (abs(x) > 2.0**28).select(abs(x), x.fma(x, 1).sqrt()),
    "acosh": lambda dy, x, a, b: dy / ((x - 1).sqrt() * (x + 1).sqrt()),
    "atanh": lambda dy, x, a, b: dy / ((1 - x) * (1 + x)),
    "cbrt": lambda dy, x, a, b: dy / (f.cbrt(x) * f.cbrt(x) * 3),
    "exp2": lambda dy, x, a, b: dy * (f.exp2(x) * math.log(2)),
    "log2": lambda dy, x, a, b: dy * (1 / math.log(2)) / x,
    "log10": lambda dy, x, a, b: dy * (1 / math.log(10)) / x,
    **dict.fromkeys(("ceil", "floor", "isnan", "logb", "round", "sign", "trunc"), lambda dy, x, a, b: dy.lift(0)),
}
FROM_RESULT: dict[str, Rule] = {
    "clip_v2": _between,
    "elu": lambda dy, y, a, b: (y > 0).select(dy, dy * (y + a)),
    "exp": lambda dy, y, a, b: dy * y,
    "logistic": lambda dy, y, a, b: dy * (y * (1 - y)),
    "relu": _relu,
    "sqrt": lambda dy, y, a, b: dy / (y * 2),
    "tanh": lambda dy, y, a, b: dy * (-y).fma(y, 1),
}


def _of_extremum(dy: Expr, loses: Expr, ties: Expr) -> Expr:
    """A tie shares the gradient equally, as in PyTorch."""
    return loses.select(0, ties.select(dy * 0.5, dy))


def _over_length(value: Expr, x: Expr, y: Expr) -> Expr:
    """It is 0 at the origin."""
    return value.eq(0).select(0, value / f.hypot(x, y))


# Of dy, the operand whose gradient this is, and the other one.
OF_BINARY: dict[str, Callable[[Expr, Expr, Expr], Expr]] = {
    "divisor": lambda dy, x, other: -dy * (other / x / x),
    "max": lambda dy, x, other: _of_extremum(dy, x < other, x.eq(other)),
    "min": lambda dy, x, other: _of_extremum(dy, x > other, x.eq(other)),
    "base": lambda dy, x, other: other.eq(0).select(0, dy * (other * f.power_of(x, other - 1))),
    "exponent": lambda dy, x, other: (other.eq(0) & (x >= 0)).select(0, dy * (f.power_of(other, x) * f.log(other))),
    "mod": lambda dy, x, other: -dy * BINARY["floor_div"](other, x),
    "fmod": lambda dy, x, other: -dy * BINARY["trunc_div"](other, x),
    "rise": lambda dy, x, other: dy * _over_length(_over_length(other, x, other), x, other),
    "run": lambda dy, x, other: -dy * _over_length(_over_length(other, x, other), x, other),
    "hypot": lambda dy, x, other: dy * _over_length(x, x, other),
    "copysign": lambda dy, x, other: FROM_SOURCE["abs"](dy * f.copysign(x.lift(1), other), x, 0, 0),
    "ldexp": lambda dy, x, other: f.ldexp(dy, other),
    "prelu src": lambda dy, x, other: (x > 0).select(dy, dy * other),
    "prelu weights": lambda dy, x, other: (other > 0).select(0, dy * other),
}
