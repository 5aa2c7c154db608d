"""`np.searchsorted`, and NumPy's functions that rest on a sorted table."""

from typing import Any

import numpy as np

from tilewright.api.movement import iota, scatter_elements
from tilewright.api.submit import submit
from tilewright.core.dtypes import F64, S64
from tilewright.core.errors import invalid
from tilewright.ops.numpy.operands import array, cast
from tilewright.ops.numpy.order.ordering import in_order
from tilewright.ops.numpy.registry import implements
from tilewright.ops.numpy.selection import true_positions
from tilewright.ops.numpy.sizes import checker
from tilewright.ops.shapes import flattened, reshaped
from tilewright.ops.tracing import guarded, non_negative
from tilewright.primitives.serial.search import SearchSorted


def _table(x: Any, where: str) -> Any:
    if (x := array(x)).ndim != 1:
        raise invalid(where, "one axis", x.shape)
    return x


@implements(np.searchsorted)
def searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Any:
    ask, a, v = checker("searchsorted"), _table(a, "searchsorted: a"), array(v)
    if sorter is not None:
        ask.shape("sorter", (sorter := array(sorter)).shape, a.shape, f"shape {a.shape}")
        a = a[non_negative(sorter, a.shape[0], None)]
    is_right = ask.choice("side", side, ("left", "right")) == "right"
    return reshaped(submit(SearchSorted(a, flattened(v), is_right), {}), v.shape)


@implements(np.digitize)
def _digitize(x: Any, bins: Any, right: bool = False) -> Any:
    bins = _table(bins, "digitize: bins")
    rises, falls = np.any(bins[:-1] < bins[1:]), np.any(bins[:-1] > bins[1:])
    bins = guarded(bins, rises & falls, "digitize: bins: expected them to only rise or only fall, got both")
    found = searchsorted(np.where(falls, bins[::-1], bins), x, "left" if right else "right")
    return np.where(falls, bins.shape[0] - found, found)


@implements(np.interp)
def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    ask, x, xp, fp = checker("interp"), cast(x, F64), cast(_table(xp, "interp: xp"), F64), cast(fp, F64)
    ask.shape("fp", fp.shape, xp.shape, f"shape {xp.shape}")
    ask.at_most(1, xp.shape[0], "xp", "at least one point", xp.shape)
    after = searchsorted(xp, x, "right")
    low, high = np.maximum(after - 1, 0), np.minimum(after, xp.shape[0] - 1)
    x0, x1, y0, y1 = xp[low], xp[high], fp[low], fp[high]
    slope = (y1 - y0) / np.where(low == high, 1, x1 - x0)
    y = slope * (x - x0) + y0
    # Beside an infinity, that may be NaN where the line's other end still gives a value.
    y = np.where(y == y, y, np.where((x == x0) | (y0 == y1), y0, slope * (x - x1) + y1))
    y = y if left is None else np.where(x < x0, cast(left, F64), y)
    y = y if right is None else np.where(x > x1, cast(right, F64), y)
    return np.where((x != x) & (low > 0), x, y)


@implements(np.isin)
def _isin(element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False) -> Any:
    """`assume_unique` only permits a quicker way."""
    x, table = array(element), np.sort(flattened(array(test_elements)))
    is_found = (searchsorted(table, x) < searchsorted(table, x, "right")) & (x == x)
    return ~is_found if invert else is_found


@implements(np.unique)
def _unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    *,
    equal_nan: bool = True,
) -> Any:
    values, order = in_order("unique", ar, None)
    place, previous = iota(values.shape, dtype=S64), np.roll(values, 1)
    is_first = (place == 0) | (values != previous) & ((previous == previous) | (not equal_nan))
    starts, groups = true_positions(is_first), np.cumsum(is_first) - 1
    index, inverse = order[starts], reshaped(scatter_elements(groups, order, groups), ar.shape)
    counts = searchsorted(groups, iota(starts.shape, dtype=S64), "right") - starts
    further = [
        x for x, is_wanted in zip((index, inverse, counts), (return_index, return_inverse, return_counts)) if is_wanted
    ]
    return (values[starts], *further) if further else values[starts]
