"""NumPy's functions of neighbouring elements."""

from typing import Any

import numpy as np

from tilewright.core.dtypes import BOOL
from tilewright.core.errors import Unsupported, invalid
from tilewright.ops.numpy.joining import concatenate
from tilewright.ops.numpy.operands import array, axes_of, axis_of, cast, common_type, traced, type_of
from tilewright.ops.numpy.registry import implements
from tilewright.ops.numpy.shapes import broadcast_to, sliced
from tilewright.ops.numpy.sizes import checker
from tilewright.ops.shapes import along, indexed
from tilewright.primitives.base.indices import replaced


@implements(np.diff)
def _diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    x, count = array(a), checker("diff").integer("n", n, 0)
    axis = axis_of(axis, x.ndim, "diff")
    parts = [array(part) for part in (prepend, x, append) if part is not None]
    if count and len(parts) > 1:
        x = concatenate([part if part.ndim else broadcast_to(part, replaced(x.shape, axis, 1)) for part in parts], axis)
    for _ in range(count):
        later, earlier = sliced(x, axis, 1, None), sliced(x, axis, None, -1)
        x = later != earlier if type_of(x) is BOOL else later - earlier
    return x


@implements(np.gradient)
def _gradient(f: Any, *varargs: Any, axis: Any = None) -> Any:
    x = cast(f, common_type(array(f), 1.0))
    axes = axes_of(axis, x.ndim, "gradient")
    spacings = varargs * len(axes) if len(varargs) == 1 else varargs or (1,) * len(axes)
    if len(spacings) != len(axes):
        raise invalid("gradient: varargs", f"no spacing, one, or one for each of {len(axes)} axes", varargs)
    if any(traced(spacing).ndim for spacing in spacings):
        raise Unsupported("gradient: varargs: only even spacings are supported for traced values")
    slopes = tuple(_slopes(x, *pair) for pair in zip(axes, spacings))
    return slopes[0] if len(slopes) == 1 else slopes


def _slopes(x: Any, axis: int, spacing: Any) -> Any:
    """Central differences, and one-sided ones at the ends."""
    extent = x.shape[axis]
    checker("gradient").at_most(2, extent, "f", "at least 2 elements along each axis", x.shape)

    def slope(start: Any, count: Any, reach: int) -> Any:
        later, earlier = (indexed(x, axis, slice(first, first + count)) for first in (start + reach, start))
        return cast((later - earlier) / (spacing * reach), type_of(x))

    return concatenate([slope(0, 1, 1), slope(0, extent - 2, 2), slope(extent - 2, 1, 1)], axis)


@implements(np.trapezoid)
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    y = array(y)
    own = axis_of(axis, y.ndim, "trapezoid")
    if x is not None:
        dx = along(_diff(x), own, y.ndim) if array(x).ndim == 1 else _diff(x, axis=axis)
    return np.sum(np.divide(np.multiply(dx, sliced(y, own, 1, None) + sliced(y, own, None, -1)), 2.0), own)
