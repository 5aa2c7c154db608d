"""Whether a tile's results by Winograd's method are within 1e-4 of the sum of the absolute products in their windows.

The method mixes a whole tile, so its rounding errors grow with the tile's largest values, wherever those lie. Two more
planes ride through the product beside the tile's points, and give for each tile and output channel:

- a lower bound of that sum in any window: over the input channels, the least window of |x| times the least tap of |w|;
- the energy of the terms: over the input channels, the sum of x² times the sum of w².

The error is like the root of the energy while the terms round independently. Terms that are alike round alike, and
they show as points that are large beside that root.
"""

import functools
import math
import operator
from collections.abc import Iterable, Sequence

from tilewright.kernels.formula import Expr
from tilewright.primitives.winograd_points import POINTS, Line, along_both

PLANES = 2

# By tile size, how many times the lower bound the root may be: with few input channels, and times √channels with many.
# Then likewise for points³ / root². The bound first fails at twice these, in the cases of `tests/test_winograd.py`.
_MOST_ROOT = {2: (256, 640), 4: (64, 640)}
_MOST_ALIKE = {2: 2e4, 4: 2e5}
_RAISED = 2.0**16  # the root, so that small gradients do not underflow when they are squared
_TINY = 2.0**-126


def of_source(square: Sequence[Line], beyond: Sequence[Line]) -> Line:
    """`beyond` has, for each axis and result of the tile, 0 if it exists and else infinity."""
    windows = along_both(_threes, [[abs(x) for x in row] for row in square])
    rows, columns = beyond
    least = _least(_plus(_least(map(_plus, row, columns)), penalty) for row, penalty in zip(windows, rows))
    return least, _sum(map(_squares, square))


def of_weights(taps: Sequence[Line]) -> Line:
    raised = [tap * _RAISED for row in taps for tap in row]
    return _least(abs(tap) for row in taps for tap in row), _squares(raised)


def is_doubtful(square: Sequence[Line], planes: Line, inputs: int) -> Expr:
    """It is wherever a NaN or an infinity has reached a point, or the energy has overflowed."""
    size, (bound, energy) = len(square) - 2, planes
    gains = [1, *(max(point, 1) ** (size - 1) for point in POINTS[size] for _ in "+-"), 1]  # from a point to a result
    by_gain: dict[float, list[Expr]] = {}
    for down, row in zip(gains, square):
        for across, point in zip(gains, row):
            by_gain.setdefault(down * across, []).append(abs(point))
    points = _sum(_sum(group) if gain == 1 else _sum(group) * gain for gain, group in by_gain.items())
    root = energy.sqrt() * (1 / _RAISED)
    alike = points / (root + _TINY)
    few, many = _MOST_ROOT[size]
    room = (
        bound - root * max(1 / few, math.sqrt(inputs) / many),
        bound - points * (1 / _MOST_ALIKE[size]) * alike * alike,
    )
    return ~((room[0] >= 0) & (room[1] >= 0))


def _threes(line: Line) -> Line:
    """The sums of three neighbours, which share a pair two by two."""
    pairs = [a + b for a, b in zip(line[1::2], line[2::2])]
    return [pair + line[end] for number, pair in enumerate(pairs) for end in (2 * number, 2 * number + 3)]


def _plus(x: Expr, penalty: Expr) -> Expr:
    return x if penalty.op == "const" else x + penalty


def _least(values: Iterable[Expr]) -> Expr:
    """A NaN shows in the points, so it need not be kept here."""
    return functools.reduce(lambda a, b: (a < b).select(a, b), values)


def _squares(line: Line) -> Expr:
    return functools.reduce(lambda total, x: x.fma(x, total), line[1:], line[0] * line[0])


def _sum(values: Iterable[Expr]) -> Expr:
    return functools.reduce(operator.add, values)
