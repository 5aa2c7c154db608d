"""NumPy's sums, products, extremes and truths over axes, and the `reduce` of its ufuncs."""

import math
from functools import partial
from typing import Any

import numpy as np

from tilewright.core.dtypes import BOOL, S64, DType
from tilewright.core.errors import InvalidArgument
from tilewright.ops.numpy.operands import array, axes_of, axis_of, cast, loop_types, recorded, type_of, widened
from tilewright.ops.numpy.registry import implements
from tilewright.ops.tracing import guarded
from tilewright.primitives.reductions.reduce import ReduceOp

_LOSERS = {"max": -math.inf, "min": math.inf}


def reduced(x: Any, algorithm: str, axis: Any, keepdims: Any, dtype: DType | None = None, **settings: Any) -> Any:
    """By default in the type of `x`. The axes are NumPy's, to which a scalar has an axis 0."""
    axes = () if not x.ndim and axis in (0, -1) else axes_of(axis, x.ndim, algorithm)
    return recorded(ReduceOp(x, algorithm, axes, keepdims, **settings), dtype or type_of(x))


def masked(x: Any, where: Any, identity: Any) -> Any:
    """With `identity` for the elements that `where` leaves out."""
    return x if where is True else np.where(np.broadcast_to(array(where), x.shape), x, cast(identity, type_of(x)))


def _total(
    ufunc: np.ufunc,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    keepdims: Any = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    """A sum or a product."""
    x = masked(array(a) if dtype is None else cast(array(a), dtype), where, ufunc.identity)
    result = reduced(x, "sum" if ufunc is np.add else "mul", axis, keepdims, None if type_of(x).is_float else S64)
    result = result if dtype is None else cast(result, dtype)
    return result if initial is None else ufunc(result, cast(initial, result.dtype))


def _extreme(
    algorithm: str, a: Any, axis: Any = None, *, keepdims: Any = False, initial: Any = None, where: Any = True
) -> Any:
    x = array(a)
    if initial is None:
        if where is not True:
            raise InvalidArgument(f"{algorithm}: initial: expected a value beside where, got none")
        return reduced(x, algorithm, axis, keepdims)
    initial = cast(initial, x.dtype)
    found = reduced(widened(masked(x, where, initial)), algorithm, axis, keepdims, allows_empty=True)
    return cast((np.maximum if algorithm == "max" else np.minimum)(found, initial), x.dtype)


def _truth(algorithm: str, a: Any, axis: Any = None, *, keepdims: Any = False, where: Any = True) -> Any:
    return reduced(masked(cast(a, BOOL), where, algorithm == "min"), algorithm, axis, keepdims, allows_empty=True)


def _position(algorithm: str, a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    x = array(a)
    return reduced(x, algorithm, None if axis is None else axis_of(axis, x.ndim or 1, algorithm), keepdims, S64)


def without_nan(a: Any, identity: float) -> Any:
    x = array(a)
    return np.where(np.isnan(x), identity, x) if type_of(x).is_float else x


def _nan_total(ufunc: np.ufunc, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False) -> Any:
    return _total(ufunc, without_nan(a, ufunc.identity), axis, dtype, keepdims=keepdims)


def _nan_extreme(algorithm: str, a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    x = array(a)
    found = reduced(without_nan(widened(x), _LOSERS[algorithm]), algorithm, axis, keepdims)
    if not type_of(x).is_float:
        return found
    return cast(np.where(np.all(np.isnan(x), axis, keepdims=keepdims), math.nan, found), x.dtype)


def _nan_position(algorithm: str, a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    x = widened(array(a))
    found = _position(algorithm, without_nan(x, _LOSERS[algorithm[3:]]), axis, keepdims=keepdims)
    is_all_nan = np.all(np.isnan(x), axis, keepdims=keepdims)
    return guarded(found, is_all_nan, f"nan{algorithm}: a: expected a number in each slice, got only NaN")


@implements(np.ptp)
def _ptp(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return _extreme("max", a, axis, keepdims=keepdims) - _extreme("min", a, axis, keepdims=keepdims)


@implements(np.count_nonzero)
def _count_nonzero(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return reduced(cast(a, BOOL), "sum", axis, keepdims, S64)


def _parity(a: Any, axis: Any, *, keepdims: Any = False) -> Any:
    return _count_nonzero(a, axis, keepdims=keepdims) & 1 == 1


def log_sum_exp(a: Any, axis: Any, *, keepdims: Any = False) -> Any:
    x = cast(a, loop_types(np.exp, [a])[0])
    largest = reduced(widened(x), "max", axis, True, allows_empty=True)
    shift = np.where(np.isfinite(largest), largest, 0)
    total = reduced(np.exp(widened(x) - shift), "sum", axis, keepdims)
    return cast(np.log(total) + shift.reshape(total.shape), x.dtype)


_REDUCTIONS: list[tuple[Any, ...]] = [  # a composite, and what it stands for. A ufunc stands for its `reduce`
    (partial(_total, np.add), np.sum, np.add),
    (partial(_total, np.multiply), np.prod, np.multiply),
    (partial(_extreme, "max"), np.max, np.amax, np.maximum),
    (partial(_extreme, "min"), np.min, np.amin, np.minimum),
    (partial(_truth, "max"), np.any, np.logical_or),
    (partial(_truth, "min"), np.all, np.logical_and),
    (partial(_position, "argmax"), np.argmax),
    (partial(_position, "argmin"), np.argmin),
    (partial(_nan_total, np.add), np.nansum),
    (partial(_nan_total, np.multiply), np.nanprod),
    (partial(_nan_extreme, "max"), np.nanmax, np.fmax),
    (partial(_nan_extreme, "min"), np.nanmin, np.fmin),
    (partial(_nan_position, "argmax"), np.nanargmax),
    (partial(_nan_position, "argmin"), np.nanargmin),
    (_parity, np.logical_xor),
    (log_sum_exp, np.logaddexp),
]
for _composite, *_originals in _REDUCTIONS:
    implements(*((each, "reduce") if isinstance(each, np.ufunc) else each for each in _originals))(_composite)
