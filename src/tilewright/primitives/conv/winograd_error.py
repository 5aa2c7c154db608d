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
from collections.abc import Iterable, Sequence

from tilewright.kernels.formula import Const, Expr
from tilewright.primitives.conv.winograd_transforms import POINTS, Line, along_both

PLANES = 2

# The limits, as multiples of the lower bound. On the hardest data that was found, they keep errors below 3e-5.
_MOST_ROOT = 64
_MOST_ROOT_BY_K = {2: 280, 4: 560}  # by the tile's size, and divided by √channels: long sums round more often
_MOST_ALIKE = {2: 2e4, 4: 8e5}  # for points³ / root²

_RIM = 1 / 16  # the weight in the energy of a tile's outer pixels, which the transform amplifies less
_RAISED = 2.0**16  # the root, so that small gradients do not underflow when they are squared
_TINY = 2.0**-126


def of_source(square: Sequence[Line], beyond: Sequence[Line]) -> Line:
    """`beyond` has, for each axis and result of the tile, 0 if it exists and else infinity."""
    windows = along_both(_threes, [[abs(x) for x in row] for row in square])
    rows, columns = beyond
    least = _least(_plus(_least(map(_plus, row, columns)), penalty) for row, penalty in zip(windows, rows))
    top, *middle, bottom = square
    rim = _squares(top) + _squares(bottom) + _squares([row[end] for row in middle for end in (0, -1)])
    return least, rim.fma(_RIM, _sum(_squares(row[1:-1]) for row in middle))


def of_weights(square: Sequence[Line], previous: Expr) -> Line:
    """`previous` is the centre tap of the input channel before.

    The bound is lowered where the estimate needs a margin: where the taps are of one size, so that it would be tight,
    and in a run of like filters, whose partial sums can grow large and then cancel unseen.
    """
    taps = [abs(tap) for row in square for tap in row]
    least, centre = _least([*taps, _sum(taps) * (1 / 36)]), square[1][1]
    is_in_a_run = abs(centre - previous) < abs(centre) * (1 / 64)
    return is_in_a_run.select(least * 0.25, least), _squares([tap * _RAISED for tap in taps])


def needs_fallback(square: Sequence[Line], planes: Line, inputs: int) -> Expr:
    """It does wherever a NaN or an infinity has reached a point, or the energy has overflowed."""
    size, (bound, energy) = len(square) - 2, planes
    gains = [1, *(max(point, 1) ** (size - 1) for point in POINTS[size] for _ in "+-"), 1]  # from a point to a result
    by_gain: dict[float, list[Expr]] = {}
    for down, row in zip(gains, square):
        for across, point in zip(gains, row):
            by_gain.setdefault(down * across, []).append(abs(point))
    points = _sum(_sum(group) if gain == 1 else _sum(group) * gain for gain, group in by_gain.items())
    root = energy.sqrt() * (1 / _RAISED)
    likeness = points / (root + _TINY)
    independent = root * max(1 / _MOST_ROOT, math.sqrt(inputs) / _MOST_ROOT_BY_K[size])
    alike = points * (1 / _MOST_ALIKE[size]) * likeness * likeness
    return ~((bound - independent >= 0) & (bound - alike >= 0))


def _threes(line: Line) -> Line:
    """The sums of three neighbours, which share a pair two by two."""
    pairs = [a + b for a, b in zip(line[1::2], line[2::2])]
    return [pair + line[end] for number, pair in enumerate(pairs) for end in (2 * number, 2 * number + 3)]


def _plus(x: Expr, penalty: Expr) -> Expr:
    return x if isinstance(penalty, Const) else x + penalty


def _least(values: Iterable[Expr]) -> Expr:
    """A NaN shows in the points, so it need not be kept here."""
    return functools.reduce(lambda a, b: (a < b).select(a, b), values)


def _squares(line: Line) -> Expr:
    return functools.reduce(lambda acc, x: x.fma(x, acc), line[1:], line[0] * line[0])


def _sum(values: Iterable[Expr]) -> Expr:
    return functools.reduce(Expr.__add__, values)
