"""NumPy's means, variances and norms."""

import math
from functools import partial
from typing import Any

import numpy as np

from tilewright.core.dims import is_integer, maximum, product
from tilewright.core.dtypes import F64
from tilewright.core.errors import InvalidArgument, Unsupported, invalid
from tilewright.ops.numpy.operands import array, axes_of, cast, common_type, type_of, widened
from tilewright.ops.numpy.reductions import masked, reduced
from tilewright.ops.numpy.registry import implements
from tilewright.ops.numpy.sizes import checker
from tilewright.ops.tracing import guarded


def _real(a: Any, dtype: Any, name: str) -> Any:
    """In the type of the result."""
    x = cast(array(a), dtype) if dtype is not None else array(a) if type_of(a).is_float else cast(a, F64)
    if not type_of(x).is_float:
        raise Unsupported(f"compile: numpy.{name}: dtype: only a float type is supported for traced values")
    return x


def _count(x: Any, axis: Any, keepdims: Any, where: Any) -> Any:
    if where is True:
        return product(x.shape[each] for each in axes_of(axis, x.ndim, "mean"))
    return cast(np.count_nonzero(np.broadcast_to(array(where), x.shape), axis, keepdims=keepdims), x.dtype)


@implements(np.mean)
def _mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False, where: Any = True) -> Any:
    x = _real(a, dtype, "mean")
    if where is True:
        return reduced(x, "mean", axis, keepdims)
    total = reduced(masked(widened(x), where, 0), "sum", axis, keepdims)
    return cast(total / _count(widened(x), axis, keepdims, where), x.dtype)


def variance(x: Any, mean: Any, axis: Any, ddof: Any, keepdims: Any = False, where: Any = True) -> Any:
    """About a mean in f32 or f64 that broadcasts, and in its type."""
    freedom = _count(x, axis, keepdims, where) - ddof
    freedom = maximum(freedom, 0) if where is True and is_integer(ddof) else cast(np.maximum(freedom, 0), mean.dtype)
    return reduced(masked(x - mean, where, 0) ** 2, "sum", axis, keepdims) / freedom


def _spread(
    name: str,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: Any = 0,
    keepdims: Any = False,
    where: Any = True,
    mean: Any = None,
    correction: Any = None,
) -> Any:
    """`name` is "var", "std", "nanvar" or "nanstd"."""
    if correction is not None and ddof != 0:
        raise InvalidArgument(f"{name}: expected ddof or correction, got both")
    real, ddof = _real(a, dtype, name), ddof if correction is None else correction
    x, where = widened(real), _numbers(real, where) if name.startswith("nan") else where
    mean = _mean(x, axis, keepdims=True, where=where) if mean is None else cast(mean, x.dtype)
    result = variance(x, mean, axis, int(ddof) if is_integer(ddof) else ddof, keepdims, where)
    if name.startswith("nan") and type_of(a).is_float:
        result = np.where(_count(x, axis, keepdims, where) > ddof, result, math.nan)
    return cast(np.sqrt(result) if name.endswith("std") else result, real.dtype)


for _name in "var", "std", "nanvar", "nanstd":
    implements(getattr(np, _name))(partial(_spread, _name))


def _numbers(x: Any, where: Any) -> Any:
    return ~np.isnan(x) if where is True else ~np.isnan(x) & array(where)


@implements(np.nanmean)
def _nanmean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False, where: Any = True) -> Any:
    return _mean(a, axis, dtype, keepdims=keepdims, where=_numbers(array(a), where))


@implements(np.average)
def _average(a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: Any = False) -> Any:
    x = array(a, "average")
    if weights is None:
        result, scale = _mean(x, axis, keepdims=keepdims), _count(x, axis, keepdims, True)
    else:
        w = _along(array(weights, "average"), x, axis)
        w = cast(w, common_type(x, w) if type_of(x).is_float else F64)
        scale = reduced(w, "sum", axis, keepdims)
        scale = guarded(scale, scale == 0, "average: weights: expected a sum other than 0, got 0")
        result = reduced(x * w, "sum", axis, keepdims) / scale
    return (result, np.zeros_like(result) + scale) if returned else result


def _along(weights: Any, x: Any, axis: Any) -> Any:
    """They have the shape of `x`, or that of its averaged axes."""
    axes = axes_of(axis, x.ndim, "average")
    axes = tuple(range(x.ndim)) if weights.ndim == x.ndim and weights.shape == x.shape else axes
    axes = axes if weights.ndim == len(axes) else tuple(range(x.ndim))
    wanted = tuple(x.shape[each] for each in axes)
    checker("average").shape("weights", weights.shape, wanted, f"shape {wanted}")
    in_order = weights.transpose(sorted(range(len(axes)), key=axes.__getitem__))
    return in_order[tuple(slice(None) if each in axes else None for each in range(x.ndim))]


@implements(np.linalg.vector_norm)
def _vector_norm(x: Any, /, *, axis: Any = None, keepdims: Any = False, ord: Any = 2) -> Any:
    x = _real(x, None, "linalg.norm")
    if isinstance(ord, str):
        raise invalid("norm: ord", "a number, for vectors", ord)
    if ord == math.inf:
        return np.max(abs(x), axis, keepdims=keepdims, initial=0)
    if ord == -math.inf:
        return np.min(abs(x), axis, keepdims=keepdims)
    if ord == 0:
        return reduced(x != 0, "sum", axis, keepdims, type_of(x))
    if ord >= 1:
        return reduced(x, "norm_lp_sum", axis, keepdims, p=ord)
    return cast(reduced(abs(widened(x)) ** float(ord), "sum", axis, keepdims) ** float(1 / ord), x.dtype)


@implements(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Any:
    x = _real(x, None, "linalg.norm")
    axes = axes_of(axis, x.ndim, "norm")
    if len(axes) not in (1, 2) and (axis is not None or ord is not None):
        raise invalid("norm: axis", "one axis or two", axes)
    if ord is None or (len(axes) == 2 and ord in ("fro", "f")):
        return _vector_norm(x, axis=axes, keepdims=keepdims)
    if len(axes) == 1:
        return _vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
    if ord not in (1, -1, math.inf, -math.inf):
        raise Unsupported(f"compile: numpy.linalg.norm: ord={ord!r} is not supported for traced matrices")
    sums = reduced(abs(x), "sum", axes[abs(ord) != 1], True)
    return np.max(sums, axes, keepdims=keepdims, initial=0) if ord > 0 else np.min(sums, axes, keepdims=keepdims)


@implements(np.linalg.matrix_norm)
def _matrix_norm(x: Any, /, *, keepdims: Any = False, ord: Any = "fro") -> Any:
    return _norm(x, ord, (-2, -1), keepdims)
