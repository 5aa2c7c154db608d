"""NumPy's functions of each element that are not ufuncs."""

from typing import Any

import numpy as np

from tilewright.compiler.tracing import arithmetic
from tilewright.core.dtypes import BOOL
from tilewright.core.errors import InvalidArgument
from tilewright.ops.numpy.operands import array, cast, common_type, operand, recorded, traced, type_of
from tilewright.ops.numpy.registry import implements
from tilewright.primitives.elementwise.eltwise import Select


@implements(np.where)
def where(condition: Any, x: Any = None, y: Any = None) -> Any:
    condition = traced(condition, "where")
    if x is None and y is None:
        return np.nonzero(condition)
    if x is None or y is None:
        raise InvalidArgument("where: expected both x and y or neither, got one")
    dtype = common_type(x, y)
    a, b = (arithmetic.converted(condition._trace, operand(each), dtype, "where") for each in (x, y))
    return recorded(Select(cast(condition, BOOL), a, b), dtype)


@implements(np.clip)
def clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    if (a_min is not None or a_max is not None) and (min is not None or max is not None):
        raise InvalidArgument("clip: expected a_min and a_max, or min and max, got both")
    x, low, high = array(a, "clip"), min if a_min is None else a_min, max if a_max is None else a_max
    if type_of(x).kind in ("signed", "unsigned"):  # a Python integer beyond the type never acts
        least, greatest = type_of(x).limits
        low = None if type(low) is int and low <= least else low
        high = None if type(high) is int and high >= greatest else high
    if low is None and high is None:
        return x.astype(x.dtype)
    x = cast(x, common_type(*(each for each in (x, low, high) if each is not None)))
    x = x if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)
