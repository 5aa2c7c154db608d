"""NumPy's real ufuncs, with the types that NumPy gives them."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.compiler.tracing import arithmetic
from tilewright.compiler.tracing.traced import Traced
from tilewright.core.dtypes import BOOL, F64
from tilewright.ops.numpy.operands import cast, loop_types, operand, recorded, traced, type_of
from tilewright.ops.numpy.registry import COVERED, implements
from tilewright.ops.tracing import current_trace
from tilewright.primitives.elementwise.eltwise import Eltwise

_ELTWISE = "exp exp2 expm1 log log2 log10 log1p sqrt sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
_ELTWISE += " ceil floor trunc sign"


def _binary(algorithm: str, a: Any, b: Any) -> Any:
    trace = current_trace()
    return Traced(trace, arithmetic.binary(trace, algorithm, operand(a), operand(b), narrows=False))


def _in_loop_types(ufunc: np.ufunc, function: Callable[..., Any], *inputs: Any) -> Any:
    return function(*map(cast, inputs, loop_types(ufunc, inputs)))


def _eltwise(algorithm: str, x: Any) -> Any:
    return recorded(Eltwise(x, algorithm), type_of(x))


def _scaled(factor: float, x: Any) -> Any:
    return recorded(Eltwise(x, "linear", factor), type_of(x))


@implements(np.power)
def _power(x: Any, exponent: Any) -> Any:
    trace = current_trace()
    exponent = traced(exponent) if isinstance(exponent, list | tuple | range) else exponent
    return Traced(trace, arithmetic.power(trace, operand(x), exponent, narrows=False))


def _logical(algorithm: str, a: Any, b: Any) -> Any:
    return _binary(algorithm, cast(a, BOOL), cast(b, BOOL))


# Their operands come in the types of NumPy's loop.
_FORMULAS: dict[np.ufunc, Callable[..., Any]] = {
    **{getattr(np, name): functools.partial(_eltwise, name) for name in _ELTWISE.split()},
    np.rint: functools.partial(_eltwise, "round"),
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
    np.heaviside: lambda x, at_zero: np.where(x == 0, at_zero, np.maximum(np.sign(x), 0)),
    **dict.fromkeys((np.deg2rad, np.radians), functools.partial(_scaled, math.pi / 180)),
    **dict.fromkeys((np.rad2deg, np.degrees), functools.partial(_scaled, 180 / math.pi)),
}
COVERED.update({ufunc: functools.partial(_in_loop_types, ufunc, formula) for ufunc, formula in _FORMULAS.items()})
COVERED.update({ufunc: functools.partial(_binary, name) for name, ufunc in arithmetic.BINARY.items() if name != "pow"})
COVERED.update({getattr(np, f"logical_{name}"): functools.partial(_logical, name) for name in ("and", "or", "xor")})
COVERED[np.divmod] = lambda a, b: (_binary("floor_div", a, b), _binary("mod", a, b))
COVERED[np.float_power] = lambda a, b: _binary("pow", cast(a, F64), cast(b, F64))
