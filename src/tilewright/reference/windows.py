"""Convolution, deconvolution, pooling and their gradients, one tap at a time."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tilewright.core.arrays import Array
from tilewright.core.dims import Shape
from tilewright.core.quantized import Quantized
from tilewright.primitives.base.graph import Value
from tilewright.primitives.conv.backward_weights import ConvWeights
from tilewright.primitives.conv.conv import Conv, Deconv
from tilewright.primitives.windows.pool import Pool, PoolBackward
from tilewright.primitives.windows.window import Sliding
from tilewright.reference.formulas import compute
from tilewright.reference.numbers import largest, lowest, matmul, spread
from tilewright.reference.operands import Operands

Region = tuple[slice, ...]


class Axis(NamedTuple):
    """Result `o` reads, at tap `k`, position `o * stride + k * dilation - before` of `extent`."""

    extent: int
    size: int
    taps: int
    stride: int
    dilation: int
    before: int
    after: int

    def reads(self) -> Iterator[tuple[int, slice, slice]]:
        """Each tap that meets data, with the results that it serves and the positions that they read."""
        for tap in range(self.taps):
            positions = np.arange(self.size) * self.stride + tap * self.dilation - self.before
            [served] = np.nonzero((positions >= 0) & (positions < self.extent))
            if served.size:
                first, last = served[0], served[-1]
                yield tap, slice(first, last + 1), slice(positions[first], positions[last] + 1, self.stride)


def _axes(op: Sliding, read: Operands, *shapes: Shape) -> list[Axis]:
    """`shapes` are those of the forward pass's source, result and weights."""
    settings = zip(*(shape[2:] for shape in shapes), op.stride, op.dilation, *zip(*op.padding))
    return [Axis(*map(read.size, setting)) for setting in settings]


def _taps(axes: Sequence[Axis]) -> Iterator[tuple[tuple[int, ...], Region, Region]]:
    for reads in itertools.product(*(axis.reads() for axis in axes)):
        tap, results, positions = zip(*reads)
        yield tap, results, positions


def _grouped(array: Array, groups: int) -> Array:
    """(group, image, *pixel, channel), so that a tap is one matrix product for each group."""
    return np.moveaxis(array.reshape(len(array), groups, array.shape[1] // groups, *array.shape[2:]), (1, 2), (0, -1))


def _by_tap(weights: Array, leading: int) -> Array:
    return np.moveaxis(weights, range(leading), range(-leading, 0))


def _pixels(array: Array) -> Array:
    return array.reshape(len(array), math.prod(array.shape[1:-1]), array.shape[-1])


@compute.register
def _conv(op: Conv, read: Operands) -> Array:
    x, weights, outputs = _grouped(read(op.src), op.groups).copy(), read(op.weights), read.shape[1] // op.groups
    w = np.moveaxis(weights.reshape(op.groups, outputs, *weights.shape[1:]), (0, 2, 1), (-3, -2, -1)).copy()
    sums = np.zeros((*x.shape[:2], *read.shape[2:], outputs), np.result_type(x, w))
    for tap, results, positions in _taps(_axes(op, read, op.src.shape, read.shape, weights.shape)):
        part = x[:, :, *positions]
        sums[:, :, *results] += matmul(_pixels(part), w[tap]).reshape(*part.shape[:-1], outputs)
    return read.plus(op.bias, np.moveaxis(sums, (0, -1), (1, 2)).reshape(read.shape), len(op.spatial))


@compute.register
def _deconv(op: Deconv, read: Operands) -> Array:
    x, weights = _grouped(read(op.src), op.groups), read(op.weights)
    w = _by_tap(weights.reshape(op.groups, len(weights) // op.groups, *weights.shape[1:]), 3)
    sums = np.zeros(read.shape, np.result_type(x, w))
    for tap, results, positions in _taps(_axes(op, read, read.shape, op.src.shape, weights.shape)):
        part = x[:, :, *results]
        product = _pixels(part) @ w[tap]
        _grouped(sums, op.groups)[:, :, *positions] += product.reshape(*part.shape[:-1], w.shape[-1])
    return read.plus(op.bias, sums, len(op.spatial))


@compute.register
def _conv_weights(op: ConvWeights, read: Operands) -> Array:
    x, y, sums = _grouped(read(op.src), op.groups), _grouped(read(op.diff), op.groups), np.zeros(read.shape)
    for tap, results, positions in _taps(_axes(op, read, op.src.shape, op.diff.shape, read.shape)):
        _by_tap(sums, 2)[tap] = (_pixels(y[:, :, *results]).mT @ _pixels(x[:, :, *positions])).reshape(read.shape[:2])
    return sums


@compute.register
def _pool(op: Pool, read: Operands) -> Array | tuple[Array, Array]:
    axes, dtype = _axes(op, read, op.src.shape, read.shape, (1, 1, *op.kernel)), read.node.result.dtype
    if op.keeps_values and isinstance(q := op.src, Quantized):  # under a negative scale, the least value is the maximum
        src, greatest = read(q.values), largest(dtype) if dtype.is_float else dtype.limits[1]
        is_reversed = spread(read(q.scale), src.shape, q.group) < 0
        maxima = np.where(is_reversed, -_maxima(-src, axes, -greatest), _maxima(src, axes, lowest(dtype)))
    elif op.algorithm == "max":
        maxima = _maxima(src := read(op.src), axes, lowest(op.src.dtype if isinstance(op.src, Value) else read.real))
    else:
        return np.asarray(_reduced(np.add, 0, read(op.src), axes) / _divisor(op, axes))
    return (maxima, _argmax(src, maxima, axes, op.last_nan_wins)) if read.node.extras else maxima


@compute.register
def _pool_backward(op: PoolBackward, read: Operands) -> Array:
    diff, sums = read(op.diff_dst).astype(np.float64), np.zeros(read.shape)
    axes = _axes(op, read, read.shape, diff.shape, (1, 1, *op.kernel))
    shares, winners = (diff / _divisor(op, axes), None) if op.winners is None else (diff, read(op.winners))
    for tap, results, positions in _taps(axes):
        is_read = winners is None or winners[:, :, *results] == _number(tap, axes)
        sums[:, :, *positions] += np.where(is_read, shares[:, :, *results], 0)
    return sums


def _maxima(src: Array, axes: Sequence[Axis], if_empty: float) -> Array:
    least = -np.inf if src.dtype.kind == "f" else np.iinfo(np.int64).min
    return np.where(_count(axes) == 0, if_empty, _reduced(np.maximum, least, src, axes))


def _argmax(src: Array, maxima: Array, axes: Sequence[Axis], last_nan_wins: bool) -> Array:
    """The number of the first tap of each window that holds its maximum, or NaN."""
    found = np.zeros(maxima.shape, np.int64)
    for tap, results, positions in reversed([*_taps(axes)]):
        x = src[:, :, *positions]
        found[:, :, *results][(x == maxima[:, :, *results]) | np.isnan(x)] = _number(tap, axes)
    for tap, results, positions in _taps(axes) if last_nan_wins else ():
        found[:, :, *results][np.isnan(src[:, :, *positions])] = _number(tap, axes)
    return found


def _number(tap: Sequence[int], axes: Sequence[Axis]) -> int:
    return int(np.ravel_multi_index(tuple(tap), [axis.taps for axis in axes]))


def _divisor(op: Pool, axes: Sequence[Axis]) -> Array:
    if op.algorithm == "avg_include_padding":
        axes = [axis._replace(extent=axis.before + axis.extent + axis.after, before=0, after=0) for axis in axes]
    return np.maximum(_count(axes), 1)


def _reduced(function: np.ufunc, start: float, src: Array, axes: Sequence[Axis]) -> Array:
    acc = np.full((*src.shape[:2], *(axis.size for axis in axes)), start, src.dtype)
    for _, results, positions in _taps(axes):
        acc[:, :, *results] = function(acc[:, :, *results], src[:, :, *positions])
    return acc


def _count(axes: Sequence[Axis]) -> Array:
    """How many taps of each window meet data."""
    count = np.zeros([axis.size for axis in axes], np.int64)
    for _, results, _ in _taps(axes):
        count[results] += 1
    return count
