"""NumPy's functions that keep the elements which pass a test. Their results' sizes depend on the data."""

from typing import Any

import numpy as np

from tilewright.api.operations import gather
from tilewright.api.submit import submit
from tilewright.core.errors import invalid
from tilewright.ops.numpy.operands import array, axis_of
from tilewright.ops.numpy.registry import implements
from tilewright.ops.numpy.taking import unraveled
from tilewright.ops.shapes import flattened
from tilewright.primitives.serial.compaction import Compaction


@implements(np.flatnonzero)
def true_positions(a: Any) -> Any:
    """The row-major positions of the elements that are not zero."""
    padded, count = submit(Compaction(flattened(array(a))), {})
    return padded[:count]


@implements(np.nonzero)
def nonzero(a: Any) -> tuple[Any, ...]:
    a = array(a)
    if not a.ndim:
        raise invalid("nonzero: a", "an array with at least one axis", a.shape)
    return unraveled(true_positions(a), a.shape)


@implements(np.argwhere)
def _argwhere(a: Any) -> Any:
    return np.stack(nonzero(a), 1) if a.ndim else true_positions(a)[:, None][:, :0]


@implements(np.compress)
def _compress(condition: Any, a: Any, axis: Any = None) -> Any:
    condition, a = array(condition), array(a)
    if condition.ndim != 1:
        raise invalid("compress: condition", "one axis", condition.shape)
    a, axis = (flattened(a), 0) if axis is None else (a, axis_of(axis, a.ndim, "compress"))
    return gather(a, true_positions(condition), axis)


@implements(np.extract)
def _extract(condition: Any, arr: Any) -> Any:
    return gather(flattened(array(arr)), true_positions(condition), 0)
