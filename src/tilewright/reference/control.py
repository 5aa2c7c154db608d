"""Sizes that depend on the data."""

import numpy as np

from tilewright.core.arrays import Array
from tilewright.primitives.control.sizes import Flatten, MeasureSlice, Shapes
from tilewright.reference.formulas import compute
from tilewright.reference.operands import Operands


def measure(op: MeasureSlice, read: Operands) -> list[int]:
    """The length, and the first position."""
    start, stop = (None if bound is None else read(bound).item() for bound in (op.start, op.stop))
    chosen = range(read.size(op.extent))[start : stop : op.step]
    return [len(chosen), max(chosen.start, 0)]


@compute.register
def _flatten(op: Flatten, read: Operands) -> Array:
    return np.resize(read(op.src), read.shape)


@compute.register
def _shapes(op: Shapes, read: Operands) -> Array:
    return np.array([*map(read.size, op.dims)], np.int64)
