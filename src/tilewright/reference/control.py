"""Sizes that depend on the data."""

import numpy as np

from tilewright.core.arrays import Array
from tilewright.core.errors import InvalidArgument, OverCapacity
from tilewright.primitives.control.sizes import NEGATIVE, Flatten, MeasureSize, MeasureSlice, Measuring, Shapes
from tilewright.reference.formulas import compute
from tilewright.reference.operands import Operands


def measure(op: Measuring, read: Operands) -> list[int]:
    """The length, and a slice's first position."""
    if isinstance(op, MeasureSize):
        if (length := read(op.src).item()) < 0:
            raise InvalidArgument(NEGATIVE)
        if length > read.size(op.capacity):
            raise OverCapacity(op.capacity.symbol, length)
        return [length]
    assert isinstance(op, MeasureSlice)
    start, stop = (None if bound is None else read(bound).item() for bound in (op.start, op.stop))
    chosen = range(read.size(op.extent))[start : stop : op.step]
    return [len(chosen), max(chosen.start, 0)]


@compute.register
def _flatten(op: Flatten, read: Operands) -> Array:
    return np.resize(read(op.src), read.shape)


@compute.register
def _shapes(op: Shapes, read: Operands) -> Array:
    return np.array([*map(read.size, op.dims)], np.int64)
