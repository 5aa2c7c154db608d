"""Integers that are in the order in which NumPy sorts."""

from tilewright.kernels.formula import Expr
from tilewright.kernels.functions import FORMATS


def sort_key(x: Expr, descending: bool = False) -> Expr:
    """An s32 or s64 of `x`'s width. The two zeros are equal, and so are all NaNs, which are greater than any number."""
    if x.dtype.is_float:
        integer, mantissa, _ = FORMATS[x.dtype]
        bits, greatest = x.bitcast(integer), integer.limits[1]
        magnitude, infinity = bits & greatest, greatest >> mantissa << mantissa
        x = (magnitude > infinity).select(greatest, (bits < 0).select(-magnitude, magnitude))
    return ~x if descending else x
