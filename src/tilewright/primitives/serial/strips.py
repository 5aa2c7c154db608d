"""Cutting an axis into strips. Each is a point of a Serial kernel, whose elements are a parallel loop's turns."""

from typing import NamedTuple

from tilewright.core.dims import Dim, ceil_div
from tilewright.kernels.formula import Expr, index, size

STRIP = 512  # elements, whose state stays in the first cache


class Strips(NamedTuple):
    number: Dim
    first: Expr  # the position of this one's first element
    length: Expr

    @staticmethod
    def of(extent: Dim, axis: int) -> "Strips":
        first = index(axis) * STRIP
        return Strips(ceil_div(extent, STRIP), first, (size(extent) - first).minimum(STRIP))
