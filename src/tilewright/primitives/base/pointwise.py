"""The eltwise and binary algorithms, one formula each. Integers stay integers wherever that is exact."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from tilewright.core.dtypes import S32, S64, U64, DType
from tilewright.kernels import functions as f
from tilewright.kernels.formula import Expr, iterate
from tilewright.primitives.base.checks import Checker

GELU_CUBIC = 0.044715
GELU_SCALE = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 = sigmoid(2u)
USE_DST = "_use_dst_for_bwd"


def gated(x: Expr, gate: Expr) -> Expr:
    """`x * gate`, which is 0 wherever the gate is, even if x is infinite."""
    return gate.eq(0).select(0, x * gate)


def _relu(x: Expr, alpha: float, _: float) -> Expr:
    return x.maximum(0) if alpha == 0 else (x > 0).select(x, x * alpha)


def _soft_relu(x: Expr, alpha: float, _: float) -> Expr:
    y = x * alpha
    return (y.maximum(0) + f.log1p_of_finite(f.exp(-abs(y)))) * (1 / alpha)


def _mish(x: Expr, *_: float) -> Expr:
    e = f.exp(x.minimum(f.SATURATED))
    n = e * (e + 2)  # tanh(log(1 + e)) = n / (n + 2)
    return gated(x, n / (n + 2))


def _gelu_erf(x: Expr, *_: float) -> Expr:
    a, bell, ratio = f.normal_tail(x)
    return (-(a * bell)).fma(ratio, x.maximum(0))


def _gelu_tanh(x: Expr, *_: float) -> Expr:
    return f.times_sigmoid(x, x * (x * x).fma(GELU_CUBIC * GELU_SCALE, GELU_SCALE))


class Algorithm(NamedTuple):
    """A formula of x, alpha and beta, and the defaults of those two."""

    formula: Callable[[Expr, float, float], Expr]
    alpha: float = 0.0
    beta: float = 0.0
    on_integers: bool = False  # exact on integers, given whole alpha and beta


def _of_floats(function: Callable[[Expr], Expr]) -> Algorithm:
    return Algorithm(lambda x, *_: function(x))


def _rounding(function: Callable[[Expr], Expr]) -> Algorithm:
    return Algorithm(lambda x, *_: function(x) if x.dtype.is_float else x, on_integers=True)


ELTWISE = {
    "abs": Algorithm(lambda x, a, b: abs(x), on_integers=True),
    "clip": Algorithm(lambda x, a, b: x.clamp(a, b), 0, 1, on_integers=True),
    "elu": Algorithm(lambda x, a, b: (x > 0).select(x, f.expm1_of_negative(x.minimum(0)) * a), 1),
    "gelu_erf": Algorithm(_gelu_erf),
    "gelu_tanh": Algorithm(_gelu_tanh),
    "hardsigmoid": Algorithm(lambda x, a, b: x.fma(a, b).clamp(0, 1), 1 / 6, 0.5),
    "hardswish": Algorithm(lambda x, a, b: gated(x, x.fma(a, b).clamp(0, 1)), 1 / 6, 0.5),
    "linear": Algorithm(lambda x, a, b: x.fma(a, b) if b else x * a, 1, on_integers=True),
    "logistic": Algorithm(lambda x, a, b: f.sigmoid(x)),
    "mish": Algorithm(_mish),
    "pow": Algorithm(lambda x, a, b: f.power(x, b) * a, 1, 1),
    "relu": Algorithm(_relu, on_integers=True),
    "round": _rounding(f.round_even),
    "soft_relu": Algorithm(_soft_relu, 1),
    "sqrt": Algorithm(lambda x, a, b: x.sqrt()),
    "square": Algorithm(lambda x, a, b: x * x, on_integers=True),
    "swish": Algorithm(lambda x, a, b: f.times_sigmoid(x, x * a) if a else x * 0.5, 1),
    "ceil": _rounding(lambda x: -f.floor(-x)),
    "floor": _rounding(f.floor),
    "isnan": Algorithm(lambda x, a, b: x.ne(x).to(S32), on_integers=True),
    "sign": Algorithm(lambda x, a, b: (x > 0).select(1, (x < 0).select(-1, x)), on_integers=True),
    "trunc": _rounding(f.trunc),
}
_EXPONENTIAL = f.exp, f.exp2, f.expm1, f.log, f.log2, f.log10, f.log1p, f.logb, f.cbrt, f.erf
_CIRCULAR = f.sin, f.cos, f.tan, f.asin, f.acos, f.atan
_HYPERBOLIC = f.sinh, f.cosh, f.tanh, f.asinh, f.acosh, f.atanh
ELTWISE |= {function.__name__: _of_floats(function) for function in (*_EXPONENTIAL, *_CIRCULAR, *_HYPERBOLIC)}
ELTWISE["clip_v2"] = ELTWISE["clip"]  # they differ only in their gradients
_SHORT_FORMS = {"gelu": "gelu_erf", "silu": "swish", "sigmoid": "logistic"}

COMPARISONS: dict[str, Callable[[Expr, Expr], Expr]] = {
    **{name: getattr(operator, name) for name in ("ge", "gt", "le", "lt")},
    "eq": Expr.eq,
    "ne": Expr.ne,
}


def _divided(a: Expr, b: Expr, floors: bool) -> tuple[Expr, Expr]:
    """The whole quotient and the remainder, as NumPy has them. Integers that are divided by 0 give 0 for both."""
    if a.dtype.is_float:
        rest = f.fmod(a, b)
        quotient = (a - rest) / b
    else:
        whole = (abs(a).to(U64) // b.eq(0).select(1, abs(b)).to(U64)).to(S64)
        quotient = b.eq(0).select(0, ((a ^ b) < 0).select(-whole, whole))
        rest = b.eq(0).select(0, a - quotient * b)
    if floors:
        is_high = (rest < 0) & (b > 0) | (rest > 0) & (b < 0)
        quotient, rest = is_high.select(quotient - 1, quotient), is_high.select(rest + b, rest)
    if not a.dtype.is_float:
        return quotient, rest
    below = f.floor(quotient)  # the division may have rounded it off a whole number
    quotient = f.copysign(abs((quotient - below > 0.5).select(below + 1, below)), a / b)
    is_plain = b.eq(0) if floors else rest.ne(rest)
    return is_plain.select(a / b, quotient), f.copysign(abs(rest), b) if floors else rest


def _power(a: Expr, b: Expr) -> Expr:
    """Of integers, by squaring. Under a negative exponent only 1 and -1 leave a whole part."""
    if a.dtype.is_float:
        return f.power_of(a, b)

    def next_bit(result: Expr, square: Expr, exponent: Expr) -> tuple[Expr, ...]:
        return exponent > 1, (exponent & 1).ne(0).select(result * square, result), square * square, exponent >> 1

    exponent = (b < 0).select(b & 1, b)
    result, *_ = iterate(next_bit, exponent > 0, [a.lift(1), a, exponent])
    return ((b < 0) & abs(a).ne(1)).select(0, result)


def _gcd(a: Expr, b: Expr) -> Expr:
    """Euclid's."""
    a, b = abs(a).to(U64), abs(b).to(U64)

    def next_pair(a: Expr, b: Expr) -> tuple[Expr, ...]:
        rest = a % b.maximum(1)  # the lanes that have finished divide too
        return rest.ne(0), b, rest

    return iterate(next_pair, b.ne(0), [a, b])[0].to(S64)


OF_REALS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "div": operator.truediv,
    "atan2": f.atan2,
    "hypot": f.hypot,
    "copysign": lambda a, b: f.copysign(abs(a), b),
    "ldexp": f.ldexp,
}
OF_INTEGERS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": lambda a, b: (b & -64).eq(0).select(a << (b & 63), 0),
    "shr": lambda a, b: a >> (b < 0).select(63, b.minimum(63)),
    "gcd": _gcd,
}
_GROWING = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_WIDE = ("pow", "floor_div", "trunc_div", "mod", "fmod", "shl", "shr", "gcd")  # on integers these work in s64
BINARY = {
    **_GROWING,
    **OF_REALS,
    "max": Expr.maximum,
    "min": Expr.minimum,
    **COMPARISONS,
    "pow": _power,
    "floor_div": lambda a, b: _divided(a, b, floors=True)[0],
    "trunc_div": lambda a, b: _divided(a, b, floors=False)[0],
    "mod": lambda a, b: _divided(a, b, floors=True)[1],
    "fmod": lambda a, b: _divided(a, b, floors=False)[1],
    **OF_INTEGERS,
}
POST_BINARY = {name: BINARY[name] for name in BINARY if name not in OF_INTEGERS}  # for post-ops, which may meet floats


def read_eltwise(ask: Checker, algorithm: Any, alpha: Any, beta: Any) -> tuple[str, float, float]:
    if isinstance(algorithm, str):
        algorithm = algorithm.removesuffix(USE_DST)
        algorithm = _SHORT_FORMS.get(algorithm, algorithm)
    usual = ELTWISE[ask.choice("algorithm", algorithm, ELTWISE)]
    alpha = ask.number("alpha", usual.alpha if alpha is None else alpha)
    beta = ask.number("beta", usual.beta if beta is None else beta)
    if usual is ELTWISE["clip"] and beta < alpha:
        raise ask.error("beta", f"an upper bound of at least alpha, {alpha}", beta)
    if algorithm == "soft_relu" and alpha == 0:
        raise ask.error("alpha", "a number other than 0 for soft_relu", alpha)
    return algorithm, alpha, beta


def eltwise(x: Expr, algorithm: str, alpha: float, beta: float, real: DType) -> Expr:
    """`real` is the float type that the operation computes in."""
    chosen = ELTWISE[algorithm]
    if x.dtype.is_float or not chosen.on_integers:
        return chosen.formula(x.to(real), alpha, beta)
    if chosen is ELTWISE["clip"]:
        low, high = max(alpha, x.dtype.limits[0]), min(beta, x.dtype.limits[1])  # a bound beyond the type never acts
        is_exact = low <= high and low % 1 == high % 1 == 0
        return x.clamp(low, high) if is_exact else x.to(real).clamp(alpha, beta)
    factor, addend = alpha if algorithm in ("linear", "relu") else 0, beta if algorithm == "linear" else 0
    if factor % 1 or addend % 1 or abs(factor) >= 1 << 23 or abs(addend) > 1 << 53:  # s64 would wrap, and not saturate
        return chosen.formula(x.to(real), alpha, beta)
    cannot_grow = algorithm == "round" or (algorithm == "relu" and alpha == 0)
    return chosen.formula(x if cannot_grow else x.to(S64), alpha, beta)


def binary(a: Expr, b: Expr, algorithm: str, real: DType) -> Expr:
    common = real if algorithm in OF_REALS else common_type(a, b, real)
    if common is S32 and (algorithm in _WIDE or (algorithm in _GROWING and not (_is_byte(a) and _is_byte(b)))):
        common = S64
    result: Expr = BINARY[algorithm](a.to(common), b.to(common))
    return result.to(S32) if algorithm in COMPARISONS else result


def select(condition: Expr, a: Expr, b: Expr, real: DType) -> Expr:
    common = common_type(a, b, real)
    return condition.ne(0).select(a.to(common), b.to(common))


def prelu(x: Expr, slope: Expr, real: DType) -> Expr:
    return select(x > 0, x, binary(x, slope, "mul", real), real)


def common_type(a: Expr, b: Expr, real: DType) -> DType:
    return real if a.dtype.is_float or b.dtype.is_float else S64 if S64 in (a.dtype, b.dtype) else S32


def _is_byte(x: Expr) -> bool:
    return x.op == "convert" and x.operands[0].dtype.bits <= 8
