"""Winograd's transforms along one axis, for three taps. They evaluate at 0, at pairs of points ±p, and at infinity."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from tilewright.kernels.formula import Expr

# By how many results a tile has. These points give a third of the error of the usual ±1 and ±2, and cost no more.
POINTS = {2: (1.0,), 4: (0.625, 1.5)}

Line = Sequence[Expr]


def of_source(d: Line) -> Line:
    points = POINTS[len(d) - 2]
    lines = [_combined(_vanishing(points), d[::2])]
    for point in points:
        others = _vanishing([other for other in points if other != point])
        even, odd = _combined(others, d[2::2]), _combined(others, d[1::2])
        lines += [_combined([sign * point, 1], [odd, even]) for sign in (1, -1)]
    return [*lines, _combined(_vanishing(points), d[1::2])]


def of_weights(size: int, g: Line) -> Line:
    points = POINTS[size]
    lines = [g[0] * (1 / _vanishing(points)[0])]
    for point in points:
        divisor = 2 * point**2 * np.prod([point**2 - other**2 for other in points if other != point])
        lines += [_combined([at**power / float(divisor) for power in range(3)], g) for at in (point, -point)]
    return [*lines, g[2]]


def of_products(m: Line) -> Line:
    size, pairs = len(m) - 2, list(zip(m[1:-1:2], m[2:-1:2]))
    parts = [a + b for a, b in pairs], [a - b for a, b in pairs]
    ends = {0: [m[0]], size - 1: [m[-1]]}
    return [
        _combined([*(point**power for point in POINTS[size]), 1], [*parts[power % 2], *ends.get(power, ())])
        for power in range(size)
    ]


def along_both(transform: Callable[[Line], Line], square: Sequence[Line]) -> list[Line]:
    columns = [transform(column) for column in zip(*square)]
    return [transform(row) for row in zip(*columns)]


def _vanishing(points: Sequence[float]) -> list[float]:
    """The product of x² - p² over them, in powers of x², lowest first."""
    return [*map(float, np.polynomial.polynomial.polyfromroots([point**2 for point in points]))]


def _combined(factors: Sequence[float], terms: Line) -> Expr:
    def added(acc: Expr, pair: tuple[float, Expr]) -> Expr:
        factor, term = pair
        return acc + term if factor == 1 else acc - term if factor == -1 else term.fma(factor, acc)

    *rest, (factor, last) = zip(factors, terms)
    return functools.reduce(added, rest, last if factor == 1 else last * factor)
