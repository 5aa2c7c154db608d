"""NumPy's reductions."""

from typing import Any

import numpy as np

from tilewright.core.dtypes import S64
from tilewright.ops.numpy.operands import array, axes_of, recorded, type_of
from tilewright.ops.numpy.registry import implements
from tilewright.primitives.reductions.reduce import ReduceOp


@implements(np.sum)
def _sum(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    x = array(a)
    dtype = type_of(x) if type_of(x).is_float else S64
    return recorded(ReduceOp(x, "sum", axes_of(axis, x.ndim, "sum"), keepdims), dtype)


@implements(np.max)
def _max(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    x = array(a)
    return recorded(ReduceOp(x, "max", axes_of(axis, x.ndim, "max"), keepdims), type_of(x))


@implements(np.min)
def _min(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    x = array(a)
    return recorded(ReduceOp(x, "min", axes_of(axis, x.ndim, "min"), keepdims), type_of(x))
