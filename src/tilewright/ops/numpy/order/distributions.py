"""NumPy's quantiles and histograms."""

import math
from functools import partial
from typing import Any

import numpy as np

from tilewright.core.dims import product
from tilewright.core.dtypes import BOOL, F64, S64
from tilewright.core.errors import Unsupported, invalid
from tilewright.ops.numpy.operands import array, axes_of, cast, common_type, traced, type_of, widened
from tilewright.ops.numpy.registry import implements
from tilewright.ops.numpy.sizes import checker, size_of
from tilewright.ops.shapes import flattened, reshaped
from tilewright.ops.tracing import guarded

_PICKS = {"lower": np.floor, "higher": np.ceil, "nearest": np.rint}


def _quantile(name: str, a: Any, q: Any, axis: Any = None, *, method: str = "linear", keepdims: Any = False) -> Any:
    """`name` says whether NaN is left out, and whether `q` is in hundredths."""
    x, whole = array(a, name), 100 if name.endswith("percentile") else 1
    if method not in ("linear", "midpoint", *_PICKS):
        raise Unsupported(f"compile: numpy.{name}: method={method!r} is not supported for traced values")
    method = "lower" if method == "linear" and whole == 1 and not type_of(q).is_float else method  # 0 or 1
    if type_of(x) is BOOL and method not in _PICKS:
        raise invalid(f"{name}: a", "numbers", BOOL)
    axes, shares = axes_of(axis, x.ndim, name), flattened(cast(q, F64)) / whole
    shares = guarded(shares, ~((shares >= 0) & (shares <= 1)), f"{name}: q: expected each from 0 to {whole}")
    kept = [each for each in range(x.ndim) if each not in axes]
    outer, length = [x.shape[each] for each in kept], product(x.shape[each] for each in axes)
    rows = np.sort(x.transpose(*kept, *axes).reshape(*outer, length))  # NaN is last
    count = np.sum(~np.isnan(rows), -1, keepdims=True)
    if name.startswith("nan") and type_of(x).is_float:  # so that a slice with no numbers has a NaN to give
        rows = np.concatenate([rows, np.full((*outer, 1), math.nan, x.dtype, like=x)], -1)
    else:
        checker(name).at_most(1, length, "a", "at least one element along the axes", x.shape)
    position = np.maximum(count - 1, 0) * shares

    def at(rounding: np.ufunc) -> Any:
        return np.take_along_axis(rows, cast(rounding(position), S64), -1)

    if method in _PICKS:
        found = at(_PICKS[method])
    else:
        dtype = common_type(x, traced(q), 1.0)
        low, high = (widened(cast(at(rounding), dtype)) for rounding in (np.floor, np.ceil))
        part = cast(position % 1 if method == "linear" else 0.5, low.dtype)
        found = cast(np.where(part < 0.5, low + (high - low) * part, high - (high - low) * (1 - part)), dtype)
    if type_of(x).is_float and not name.startswith("nan"):
        found = np.where(count < length, math.nan, found)
    shape = [1 if each in axes else size for each, size in enumerate(x.shape)] if keepdims else outer
    return reshaped(np.moveaxis(found, -1, 0), (*traced(q).shape, *shape))


for _name in "quantile", "percentile", "nanquantile", "nanpercentile":
    implements(getattr(np, _name))(partial(_quantile, _name))


@implements(np.nanmedian)
def _nanmedian(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    if not type_of(a).is_float:
        return np.median(a, axis, keepdims=keepdims)
    middle = [_quantile("nanquantile", a, 0.5, axis, method=side, keepdims=keepdims) for side in ("lower", "higher")]
    return np.mean(np.stack(middle), 0)


@implements(np.histogram_bin_edges)
def _edges(a: Any, bins: Any = 10, range: Any = None) -> Any:
    if isinstance(bins, str):
        raise Unsupported(f"compile: numpy.histogram: bins={bins!r} is not supported for traced values")
    x = array(a, "histogram")
    if traced(bins).ndim:
        if (edges := array(bins)).ndim != 1:
            raise invalid("histogram: bins", "a number of bins, or a vector of edges", edges.shape)
        return guarded(edges, np.any(edges[:-1] > edges[1:]), "histogram: bins: expected edges that never fall")
    checker("histogram").at_most(1, count := size_of(bins, "histogram: bins"), "bins", "at least one", count)
    dtype = common_type(x, *(() if range is None else range), 1.0)
    if range is None:
        x = cast(x, dtype)
        low, high = x.min(initial=math.inf), x.max(initial=-math.inf)
        low, high = np.where(low > high, 0, low), np.where(low > high, 1, high)  # of no elements
    else:
        low, high = (cast(end, F64) for end in range)
    is_valid = np.isfinite(low) & np.isfinite(high) & (low <= high)
    low = guarded(low, ~is_valid, "histogram: range: expected finite ends, the lower one first")
    margin = cast(low == high, low.dtype) / 2
    return cast(np.linspace(low - margin, high + margin, count + 1), dtype)


@implements(np.histogram)
def _histogram(a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> Any:
    x, edges = array(a, "histogram"), _edges(a, bins, range)
    weights = np.ones_like(x, np.int64) if weights is None else array(weights, "histogram")
    checker("histogram").shape("weights", weights.shape, x.shape, f"the shape of a, {x.shape}")
    x, count = flattened(x), edges.shape[0] - 1
    places = np.searchsorted(edges, x, "right") - (x == edges[-1])  # the last bin is closed
    totals = np.zeros_like(x, F64.numpy if type_of(weights).is_float else np.int64, shape=(count + 2,))
    np.add.at(totals, places, cast(flattened(weights), totals.dtype))  # the two ends take what no bin does
    totals = cast(totals[1:-1], weights.dtype)
    return (totals / cast(np.diff(edges), F64) / totals.sum() if density else totals), edges
