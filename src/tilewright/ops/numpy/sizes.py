"""Arguments that are sizes, and may come at run time. `where` is "function: argument"."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.core.clamps import clamped
from tilewright.core.dims import Dim, Shape, Symbolic, extremes, is_integer, minimum
from tilewright.core.errors import invalid
from tilewright.ops.tracing import current_trace
from tilewright.primitives.base.checks import Checker


def checker(name: str) -> Checker:
    """What it cannot decide now, each call checks."""
    return Checker(name, current_trace().graph.requirements)


def is_size(given: Any) -> bool:
    size = current_trace().bound(given)
    return isinstance(size, Symbolic) or is_integer(size)


def integer_of(given: Any, where: str) -> Dim:
    """One that a call knows without looking at any array's data."""
    if not is_size(given):
        raise invalid(where, "an integer, a size, or an integer input", given)
    size = current_trace().bound(given)
    return size if isinstance(size, Symbolic) else int(size)


def size_of(given: Any, where: str) -> Dim:
    name, _, argument = where.partition(": ")
    checker(name).at_most(0, size := integer_of(given, where), argument, "0 or more", size)
    return size


def listed(given: Any) -> list[Any]:
    """Of an argument that is one item or several."""
    return [*given] if isinstance(given, Sequence) or (isinstance(given, np.ndarray) and given.ndim) else [given]


def shape_of(given: Any, where: str) -> Shape:
    return tuple(size_of(size, where) for size in listed(given))


def least(a: Dim, b: Dim) -> Dim:
    """Of two sizes, in the simplest form."""
    if isinstance(a, int) or isinstance(b, int):
        return clamped(b, a) if isinstance(a, int) else clamped(a, int(b))
    low, high = extremes(a - b)
    return b if low >= 0 else a if high <= 0 else minimum(a, b)
