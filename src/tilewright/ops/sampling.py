"""Reading an image between its pixels, at places that are data."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.core.dims import Dim, maximum, product
from tilewright.core.errors import invalid
from tilewright.ops.numpy.operands import widened
from tilewright.ops.numpy.taking import along_axis
from tilewright.ops.shapes import raveled

TAPS = {"nearest": 1, "linear": 2, "cubic": 4}  # along each axis


def cubic(gap: Any, a: float) -> tuple[Any, Any]:
    """The weight of a tap that is less than 1 away, and of one that is from 1 to 2."""
    return ((a + 2) * gap - a - 3) * gap**2 + 1, a * (gap - 1) * (gap - 2) ** 2


def weighted(x: Any, weight: Any) -> Any:
    """A tap of no weight is not read, so an infinity or a NaN there does not show."""
    return tw.select((weight == 0) & ~np.isfinite(x), 0, x) * weight


def grid_sample(x: Any, grid: Any, mode: str, padding: str, align_corners: bool, reads_idle: bool = False) -> Any:
    """The last axis of `grid` has a place from -1 to 1 for each spatial axis of `x`, the last one first.

    `mode` is one of `TAPS`, and `padding` is "zeros", "border" or "reflection". Unless it is nearest, the result is in
    f32 or f64. With `reads_idle`, a pixel of no weight is read too, so an infinity there gives NaN, as in torch.
    """
    (batch, _, *extents), points = x.shape, product(grid.shape[1:-1])
    if not extents or grid.ndim != x.ndim:
        raise invalid("grid", "as many axes as the image, which needs 3 or more", grid.shape)
    places = grid.reshape(batch, points, len(extents))
    places = places.astype(x.dtype) if x.dtype == np.float64 else widened(places)
    at = [places[..., -1 - axis] for axis in range(len(extents))]
    at = [(p + 1) * (n - 1) / 2 if align_corners else ((p + 1) * n - 1) / 2 for p, n in zip(at, extents)]
    return sampled(x, at, mode, padding, align_corners, reads_idle).reshape(*x.shape[:2], *grid.shape[1:-1])


def sampled(
    x: Any, at: Sequence[Any], mode: str, padding: str = "zeros", align_corners: bool = True, reads_idle: bool = False
) -> Any:
    """`at` has (batch, points) places in pixels for each spatial axis. Returns (batch, channels, points)."""
    batch, channels, *extents = x.shape
    rows, terms = x.reshape(batch, channels, product(extents)), []
    taps = (_taps(place[:, None], extent, TAPS[mode], padding, align_corners) for place, extent in zip(at, extents))
    for corner in itertools.product(*taps):
        positions, weights, flags = zip(*corner)
        found = along_axis(rows, raveled(positions, extents), 2, "grid_sample").read()
        weight = functools.reduce(operator.mul, weights)
        found = tw.select(functools.reduce(operator.and_, flags), found, np.zeros((), found.dtype))
        if mode == "nearest":
            return found
        terms.append(found * weight if reads_idle else weighted(found, weight))
    return tw.sum(terms)


def _taps(at: Any, extent: Dim, count: int, padding: str, align_corners: bool) -> list[tuple[Any, Any, Any]]:
    """Along one axis: each tap's position, its weight, and whether there is a pixel."""
    low, span = (0, maximum(extent - 1, 1)) if align_corners else (-0.5, extent)

    def inside(at: Any) -> Any:
        if padding == "reflection":
            at = -abs(tw.binary(at - low, 2 * span, "mod") - span) + span + low
        return tw.select(at <= 0, 0, tw.select(at >= extent - 1, extent - 1, at))  # an edge passes no gradient on

    at = at if padding == "zeros" or count == 4 else inside(at)
    first, taps = tw.eltwise(at, "round" if count == 1 else "floor"), []
    for step in (0,) if count == 1 else range(1 - count // 2, 1 + count // 2):
        tap, gap = first + step, first + step - at if step > 0 else at - first - step
        weight = 1 if count == 1 else 1 - gap if count == 2 else cubic(gap, -0.75)[step not in (0, 1)]
        is_there = ~((tap < 0) | (tap >= extent)) if padding == "zeros" or count == 2 else tap == tap
        weight = tw.select(is_there, weight, 0) if padding == "zeros" and count > 1 else weight
        taps.append((tw.reorder(inside(tap), dtype="s32"), weight, is_there))
    return taps
