"""NumPy's real ufuncs, with the types that NumPy gives them."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tilewright.compiler.tracing import arithmetic
from tilewright.compiler.tracing.traced import Traced
from tilewright.core.dtypes import BOOL, F16, F64, S32, S64, U8
from tilewright.ops.numpy.operands import cast, loop_types, operand, recorded, traced, type_of, widened
from tilewright.ops.numpy.registry import COVERED, implements
from tilewright.ops.tracing import current_trace
from tilewright.primitives.elementwise.eltwise import Binary, Eltwise
from tilewright.reference.numbers import float_info

_ELTWISE = "exp exp2 expm1 log log2 log10 log1p sqrt sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
_ELTWISE += " cbrt ceil floor trunc"


def _binary(algorithm: str, a: Any, b: Any) -> Any:
    trace = current_trace()
    return Traced(trace, arithmetic.binary(trace, algorithm, operand(a), operand(b), narrows=False))


def in_loop_types(ufunc: np.ufunc, function: Callable[..., Any], *inputs: Any) -> Any:
    return function(*map(cast, inputs, loop_types(ufunc, inputs)))


def _eltwise(algorithm: str, x: Any) -> Any:
    return recorded(Eltwise(x, algorithm), type_of(x))


def _scaled(factor: float, x: Any) -> Any:
    return cast(widened(x) * factor, x.dtype)


@implements(np.power)
def _power(x: Any, exponent: Any) -> Any:
    trace = current_trace()
    exponent = traced(exponent) if isinstance(exponent, list | tuple | range) else exponent
    return Traced(trace, arithmetic.power(trace, operand(x), exponent, narrows=False))


def _logical(algorithm: str, a: Any, b: Any) -> Any:
    return _binary(algorithm, cast(a, BOOL), cast(b, BOOL))


def _of_two(algorithm: str, a: Any, b: Any) -> Any:
    return recorded(Binary(a, b, algorithm), type_of(a))


def _log_add_exp(exp: np.ufunc, factor: float, a: Any, b: Any) -> Any:
    x, y = widened(a), widened(b)
    gap = np.where(x == y, 0, abs(x - y))  # of equal infinities too
    return cast(np.maximum(x, y) + np.log1p(exp(-gap)) * factor, a.dtype)


def _frexp(x: Any) -> tuple[Any, Any]:
    exponent = cast(np.where(np.isfinite(x) & (x != 0), _eltwise("logb", widened(x)) + 1, 0), S32)
    return np.ldexp(x, -exponent), exponent


def _modf(x: Any) -> tuple[Any, Any]:
    return np.copysign(np.where(np.isinf(x), 0, x - np.trunc(x)), x), np.trunc(x)


def _nextafter(a: Any, b: Any) -> Any:
    x, y, info = widened(a), widened(b), float_info(type_of(a))

    def gap_above(size: Any) -> Any:
        return _of_two("ldexp", cast(1, x.dtype), np.maximum(_eltwise("logb", size), info.minexp) - info.nmant)

    size = abs(x)
    smaller = np.where(size == math.inf, float(info.max), size - gap_above(size - gap_above(size)))
    grows = (x == 0) | ((y > x) == (x > 0))
    moved = np.copysign(np.where(grows, size + gap_above(size), smaller), np.where(x == 0, y, x))
    return cast(np.where((x == y) | np.isnan(y), y, moved), a.dtype)


def _spacing(x: Any) -> Any:
    """Away from zero, except in f16."""
    end = cast(math.inf, x.dtype)
    return np.where(np.isinf(x), math.nan, _nextafter(x, end if type_of(x) is F16 else np.where(x < 0, -end, end)) - x)


def _lcm(a: Any, b: Any) -> Any:
    x, y = cast(a, S64), cast(b, S64)
    return cast(abs(x // np.gcd(x, y)) * abs(y), a.dtype)


def _bitwise_count(x: Any) -> Any:
    """Sums the bits of pairs, then of nibbles and of bytes. A product adds up those."""
    bits = abs(cast(x, S64))
    for width, mask in (1, 0x5555555555555555), (2, 0x3333333333333333), (4, 0x0F0F0F0F0F0F0F0F):
        bits = (bits & mask) + (bits >> width & mask)
    return cast(bits * 0x0101010101010101 >> 56, U8)


# Their operands come in the types of NumPy's loop.
_FORMULAS: dict[np.ufunc, Callable[..., Any]] = {
    **{getattr(np, name): partial(_eltwise, name) for name in _ELTWISE.split()},
    np.rint: partial(_eltwise, "round"),
    np.sign: lambda x: np.where(x == 0, 0, _eltwise("sign", x)),  # of -0.0 too
    np.absolute: abs,
    np.fabs: abs,
    np.negative: lambda x: -x,
    np.positive: lambda x: +x,
    np.conjugate: lambda x: +x,
    np.invert: lambda x: ~x,
    np.square: lambda x: x**2,
    np.reciprocal: lambda x: 1 / x if type_of(x).is_float else cast(1 / cast(x, F64), x.dtype),
    np.isnan: lambda x: x != x,
    np.isinf: lambda x: abs(x) == math.inf,
    np.isfinite: lambda x: abs(x) < math.inf,
    np.logical_not: lambda x: x == 0,
    np.fmax: lambda a, b: np.where(np.isnan(a), b, np.where(np.isnan(b), a, np.maximum(a, b))),
    np.fmin: lambda a, b: np.where(np.isnan(a), b, np.where(np.isnan(b), a, np.minimum(a, b))),
    **{getattr(np, name): partial(_of_two, name) for name in ("atan2", "hypot", "copysign", "ldexp", "gcd")},
    np.logaddexp: partial(_log_add_exp, np.exp, 1),
    np.logaddexp2: partial(_log_add_exp, np.exp2, 1 / math.log(2)),
    np.signbit: lambda x: np.copysign(1, x) < 0,
    np.frexp: _frexp,
    np.modf: _modf,
    np.nextafter: _nextafter,
    np.spacing: _spacing,
    np.lcm: _lcm,
    np.bitwise_count: _bitwise_count,
    np.heaviside: lambda x, at_zero: np.where(x == 0, at_zero, np.maximum(np.sign(x), 0)),
    **dict.fromkeys((np.deg2rad, np.radians), partial(_scaled, math.pi / 180)),
    **dict.fromkeys((np.rad2deg, np.degrees), partial(_scaled, 180 / math.pi)),
}
COVERED.update({ufunc: partial(in_loop_types, ufunc, formula) for ufunc, formula in _FORMULAS.items()})
COVERED.update({ufunc: partial(_binary, name) for name, ufunc in arithmetic.BINARY.items() if name != "pow"})
COVERED.update({getattr(np, f"logical_{name}"): partial(_logical, name) for name in ("and", "or", "xor")})
COVERED[np.divmod] = lambda a, b: (_binary("floor_div", a, b), _binary("mod", a, b))
COVERED[np.float_power] = lambda a, b: _binary("pow", cast(a, F64), cast(b, F64))
