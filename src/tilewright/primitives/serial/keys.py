"""Integers that are in the order in which NumPy sorts."""

from tilewright.kernels.formula import Expr, Load, rewrite
from tilewright.kernels.functions import FORMATS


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
    loaded = rewrite([element], lambda x: x.only_where(is_unsure) if isinstance(x, Load) else x)[0]
    return is_unsure.select(loaded, (key < 0).select(least - key, key).bitcast(element.dtype))
