"""Integers that are in the order in which NumPy sorts."""

from tilewright.kernels.formula import Expr, masked
from tilewright.kernels.functions import FORMATS
from tilewright.kernels.steps import Position, Row, Steps


def sort_key(x: Expr, descending: bool = False) -> Expr:
    """An s32 or s64 of `x`'s width. The two zeros are equal, and so are all NaNs, which are greater than any number."""
    if x.dtype.is_float:
        integer, mantissa, _ = FORMATS[x.dtype]
        bits, greatest = x.bitcast(integer), integer.limits[1]
        magnitude, infinity = bits & greatest, greatest >> mantissa << mantissa
        x = (magnitude > infinity).select(greatest, (bits < 0).select(-magnitude, magnitude))
    return ~x if descending else x


def value_of(key: Expr, element: Expr, descending: bool = False) -> Expr:
    """The element that has this key. It is loaded only for a zero or a NaN, whose keys do not tell all their bits."""
    key = ~key if descending else key
    if not element.dtype.is_float:
        return key
    least, greatest = key.dtype.limits
    is_unsure = key.eq(0) | key.eq(greatest)
    return is_unsure.select(masked(element, is_unsure), (key < 0).select(least - key, key).bitcast(element.dtype))


def group_minima(s: Steps, keys: Row, minima: Row, groups: Position, stop: Position, step: Position) -> None:
    """Deals `groups` keys from each start in `range(0, stop, step)` into as many groups, keeping each one's least."""
    with s.parallel(groups) as i:
        minima[i] = keys[i]
    with s.loop(stop, step, step) as start, s.parallel(groups) as i:
        minima[i] = minima[i].minimum(keys[start + i])
