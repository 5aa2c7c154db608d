"""Sorting and top-k."""

import numpy as np

from tilewright.core.arrays import Array
from tilewright.primitives.serial.sort import Sort
from tilewright.reference.formulas import compute
from tilewright.reference.operands import Operands


@compute.register
def _sort(op: Sort, read: Operands) -> tuple[Array, Array]:
    x, axis = read(op.src), op.axis
    if op.descending:  # from the far end, so that equal values keep their order
        order = x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)
    else:
        order = np.argsort(x, axis, kind="stable")
    order = np.take(order, range(read.shape[axis]), axis)
    return np.take_along_axis(x, order, axis), order
