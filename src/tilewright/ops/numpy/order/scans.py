"""NumPy's running sums, products, maxima and minima."""

from functools import partial
from typing import Any

import numpy as np

from tilewright.api.movement import pad
from tilewright.core.dtypes import BOOL, S64
from tilewright.core.errors import invalid
from tilewright.ops.numpy import operands
from tilewright.ops.numpy.operands import cast, recorded, type_of
from tilewright.ops.numpy.registry import implements
from tilewright.ops.shapes import flattened
from tilewright.primitives.serial.scan import Cummax, Cummin, Cumprod, Cumsum, Scan


def _accumulate(kind: type[Scan], array: Any, axis: Any = 0, dtype: Any = None) -> Any:
    x = operands.array(array) if dtype is None else cast(array, dtype)
    widens = dtype is None and kind in (Cumsum, Cumprod) and not type_of(x).is_float
    return recorded(kind(x, axis, False), S64 if widens else type_of(x))


def _logical(kind: type[Scan], array: Any, axis: Any = 0) -> Any:
    return _accumulate(kind, array, axis, BOOL)


def _flattening(kind: type[Scan], a: Any, axis: Any = None, dtype: Any = None) -> Any:
    a = operands.array(a)
    return _accumulate(kind, flattened(a) if axis is None or not a.ndim else a, 0 if axis is None else axis, dtype)


def _cumulative(kind: type[Scan], x: Any, *, axis: Any = None, dtype: Any = None, include_initial: bool = False) -> Any:
    if axis is None and np.ndim(x) > 1:
        raise invalid(f"{kind.name}: axis", "an axis, for an array that has several", axis)
    result = _flattening(kind, x, axis, dtype)
    padding = [(int(each == (axis or 0) % result.ndim), 0) for each in range(result.ndim)]
    return pad(result, padding, value=int(kind is Cumprod)) if include_initial else result


for _ufunc, _kind in (np.add, Cumsum), (np.multiply, Cumprod), (np.maximum, Cummax), (np.minimum, Cummin):
    implements((_ufunc, "accumulate"))(partial(_accumulate, _kind))
implements((np.logical_or, "accumulate"))(partial(_logical, Cummax))
implements((np.logical_and, "accumulate"))(partial(_logical, Cummin))
implements(np.cumsum)(partial(_flattening, Cumsum))
implements(np.cumprod)(partial(_flattening, Cumprod))
implements(np.cumulative_sum)(partial(_cumulative, Cumsum))
implements(np.cumulative_prod)(partial(_cumulative, Cumprod))
