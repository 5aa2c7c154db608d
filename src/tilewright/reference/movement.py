"""Resampling and the ops that only move values, with their gradients."""

import math
from fractions import Fraction
from typing import Any

import numpy as np

from tilewright.core.arrays import Array
from tilewright.primitives.base.operation import Operation
from tilewright.primitives.elementwise.reorder import Bitcast
from tilewright.primitives.movement.advanced import ViewAt
from tilewright.primitives.movement.concat import Concat
from tilewright.primitives.movement.pad import Pad
from tilewright.primitives.movement.shuffle import Shuffle
from tilewright.primitives.movement.strided import Diagonal, Expand, SlidingWindows
from tilewright.primitives.movement.views import Ravel, Reshape, Slice, SliceBackward, Transpose
from tilewright.primitives.windows.resample import Resample, ResampleBackward
from tilewright.reference.formulas import compute
from tilewright.reference.numbers import is_exact
from tilewright.reference.operands import Operands
from tilewright.reference.scatter import view_at


def view(op: Operation, read: Operands) -> Array:
    """Of the stored values, and in their memory."""
    match op:
        case Transpose():
            return read.arrays[op.src].transpose(op.axes)
        case Ravel() if not op.must_share:
            return read.arrays[op.src].ravel()
        case Reshape():
            return read.arrays[op.src].reshape(read.shape, copy=False if op.must_share else None)
        case Slice():
            return np.asarray(read.arrays[op.src][read.index(op.index)])
        case ViewAt():
            return view_at(op, read)
        case Expand():
            return np.broadcast_to(read.arrays[op.src], read.shape)
        case Diagonal():
            return read.arrays[op.src].diagonal(0, -2, -1)
        case SlidingWindows():
            return np.lib.stride_tricks.sliding_window_view(read.arrays[op.src], read.shape[-1], op.axis)
    raise AssertionError(op.name)


def _blend(extent: int, size: int, op: Resample) -> list[tuple[int, int, float]]:
    """(result, source, weight) for each weight that is not zero."""
    entries = []
    for result in range(size):
        u = (result + Fraction(1, 2)) * extent / size - Fraction(1, 2)
        u = Fraction(result * (extent - 1), max(size - 1, 1)) if op.align_corners else u
        u = Fraction(math.floor(u + Fraction(1, 2))) if op.algorithm == "nearest" else u
        u = min(max(u, Fraction(0)), Fraction(extent - 1))
        entries += [(result, source, float(1 - abs(u - source))) for source in {math.floor(u), math.ceil(u)}]
    return entries


def _along(x: Array, axis: int, length: int, entries: list[tuple[int, int, float]]) -> Array:
    x = np.moveaxis(x, axis, 0)
    result = np.zeros((length, *x.shape[1:]), x.dtype)
    for target, source, weight in entries:
        result[target] += x[source] if weight == 1 else weight * x[source]
    return np.moveaxis(result, 0, axis)


@compute.register
def _resample(op: Resample, read: Operands) -> Array:
    x = read(op.src).astype(np.float64) if op.algorithm == "linear" else read(op.src)
    for axis, size in enumerate(read.shape[2:], 2):
        x = _along(x, axis, size, _blend(x.shape[axis], size, op))
    return x


@compute.register
def _resample_backward(op: ResampleBackward, read: Operands) -> Array:
    x = read(op.diff_dst).astype(np.float64)
    for axis, extent in enumerate(read.shape[2:], 2):
        x = _along(x, axis, extent, [(b, a, weight) for a, b, weight in _blend(extent, x.shape[axis], op)])
    return x


@compute.register
def _shuffle(op: Shuffle, read: Operands) -> Array:
    extent = read.shape[op.axis]
    order = np.arange(extent).reshape(op.groups, extent // op.groups).T.ravel()
    return read(op.src).take(np.argsort(order) if op.inverse else order, op.axis)


@compute.register
def _concat(op: Concat, read: Operands) -> Array:
    return np.concatenate([*map(read, op.srcs)], op.axis)


@compute.register
def _pad(op: Pad, read: Operands) -> Array:
    x, pairs = read(op.src), [[*map(read.size, pair)] for pair in op.padding]
    fill = int(op.value) if is_exact(x) and op.value % 1 == 0 and abs(op.value) < 2**63 else op.value
    more: Any = {"mode": op.mode} | ({"constant_values": fill} if op.mode == "constant" else {})
    x = np.pad(x.astype(np.result_type(x, fill)), np.maximum(pairs, 0), **more) if pairs else x
    return x[tuple(slice(max(-before, 0), max(-before, 0) + n) for (before, _), n in zip(pairs, read.shape))]


@compute.register
def _slice_backward(op: SliceBackward, read: Operands) -> Array:
    result = np.zeros(read.shape)
    result[read.index(op.index)] = read(op.diff_dst)
    return result


@compute.register
def _bitcast(op: Bitcast, read: Operands) -> Array:
    x, dtype = read.arrays[op.src], read.node.result.dtype.numpy
    return x.view(f"u{x.itemsize}").astype(f"u{dtype.itemsize}").view(dtype)
