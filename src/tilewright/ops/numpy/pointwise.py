"""NumPy's functions of each element that are not ufuncs."""

import math
from typing import Any

import numpy as np

from tilewright.compiler.tracing import arithmetic
from tilewright.core.dims import is_integer, is_static
from tilewright.core.dtypes import BOOL, F64
from tilewright.core.errors import InvalidArgument, invalid
from tilewright.kernels.conversion import LARGEST
from tilewright.ops.numpy.operands import (
    array,
    cast,
    common_type,
    is_weak,
    operand,
    promoted,
    recorded,
    traced,
    type_of,
    widened,
)
from tilewright.ops.numpy.registry import implements
from tilewright.ops.numpy.sizes import checker
from tilewright.primitives.elementwise.eltwise import Select


@implements(np.where)
def where(condition: Any, x: Any = None, y: Any = None) -> Any:
    condition = traced(condition, "where")
    if x is None and y is None:
        return np.nonzero(condition)
    if x is None or y is None:
        raise InvalidArgument("where: expected both x and y or neither, got one")
    dtype = common_type(x, y)
    a, b = (arithmetic.converted(condition._trace, operand(each), dtype, "where") for each in (x, y))
    return recorded(Select(cast(condition, BOOL), a, b), dtype)


@implements(np.clip)
def clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    if (a_min is not None or a_max is not None) and (min is not None or max is not None):
        raise InvalidArgument("clip: expected a_min and a_max, or min and max, got both")
    x, low, high = array(a, "clip"), min if a_min is None else a_min, max if a_max is None else a_max
    if type_of(x).kind in ("signed", "unsigned"):  # a Python integer beyond the type never acts
        least, greatest = type_of(x).limits
        low = None if type(low) is int and low <= least else low
        high = None if type(high) is int and high >= greatest else high
    if low is None and high is None:
        return x.astype(x.dtype)
    x = cast(x, common_type(*(each for each in (x, low, high) if each is not None)))
    x = x if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)


@implements(np.select)
def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    if len(condlist) != len(choicelist) or not len(condlist):
        raise invalid("select: choicelist", f"one choice for each of {len(condlist)} conditions", len(choicelist))
    if any(type_of(condition) is not BOOL for condition in condlist):
        raise invalid("select: condlist", "booleans", [*map(type_of, condlist)])
    *choices, result = promoted(*choicelist, default)
    for condition, choice in reversed([*zip(condlist, choices)]):
        result = where(condition, choice, result)
    return result


@implements(np.round, np.around)
def _round(a: Any, decimals: int = 0) -> Any:
    if not is_integer(decimals):
        raise invalid("round: decimals", "an integer that is known when compiling", decimals)
    x = array(a, "round")
    if type_of(x).kind in ("signed", "unsigned"):
        return x.copy() if decimals >= 0 else cast(_round(cast(x, F64), decimals), x.dtype)
    if decimals == 0:
        return np.rint(x)
    factor = float(f"1e{abs(decimals)}")
    scaled = (x * factor if decimals > 0 else x / factor).copy()  # whose rounding fusion would drop
    return np.rint(scaled) / factor if decimals > 0 else np.rint(scaled) * factor


@implements(np.fix)
def _fix(x: Any) -> Any:
    return np.trunc(x)


@implements(np.real)
def _real(val: Any) -> Any:
    return val


@implements(np.imag)
def _imag(val: Any) -> Any:
    return np.zeros_like(val)


implements(np.isrealobj)(lambda x: True)
implements(np.iscomplexobj)(lambda x: False)


@implements(np.isposinf)
def _isposinf(x: Any) -> Any:
    return widened(x) == math.inf


@implements(np.isneginf)
def _isneginf(x: Any) -> Any:
    return widened(x) == -math.inf


@implements(np.nan_to_num)
def _nan_to_num(x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    result = x = array(x, "nan_to_num")
    if not type_of(x).is_float:
        return x.astype(x.dtype, copy=copy)
    largest = LARGEST[type_of(x)]
    ends = largest if posinf is None else posinf, -largest if neginf is None else neginf
    for is_special, value in zip((np.isnan(x), _isposinf(x), _isneginf(x)), (nan, *ends)):
        result = where(is_special, cast(value, x.dtype), result)
    return result if copy else np.positive(result, out=x)


@implements(np.isclose)
def _isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    x, y = traced(a, "isclose"), traced(b, "isclose")
    y = y if type_of(y).is_float else y * 1.0 if is_weak(y) else cast(y, F64)
    x = x if type_of(x).is_float or not is_weak(y) else cast(x, F64)
    is_close = (abs(x - y) <= atol + rtol * abs(y)) & np.isfinite(y) | (x == y)
    return is_close | np.isnan(x) & np.isnan(y) if equal_nan else is_close


@implements(np.allclose)
def _allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    return np.all(_isclose(a, b, rtol, atol, equal_nan))


@implements(np.array_equal)
def _array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Any:
    """Run-time sizes that differ stop the call."""
    x, y = array(a1, "array_equal"), array(a2, "array_equal")
    if x.ndim != y.ndim or any(is_static(m, n) and m != n for m, n in zip(x.shape, y.shape)):
        return False
    checker("array_equal").shape("a2", y.shape, x.shape, f"shape {x.shape}")
    return np.all((x == y) | np.isnan(x) & np.isnan(y) if equal_nan else x == y)


@implements(np.sinc)
def _sinc(x: Any) -> Any:
    angle = np.multiply(math.pi, x)
    safe = where(angle == 0, 1, angle)  # which keeps 0 / 0 out of the gradient too
    return where(angle == 0, 1, np.sin(safe) / safe)


@implements(np.polyval)
def _polyval(p: Any, x: Any) -> Any:
    x = array(x, "polyval")
    result = np.zeros_like(x)
    for coefficient in array(p, "polyval"):
        result = result * x + coefficient
    return result
