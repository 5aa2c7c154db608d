"""Convolution and pooling, one tap at a time."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tilewright.core.arrays import Array
from tilewright.reference.numbers import matmul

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

    def with_padding_as_data(self) -> "Axis":
        return self._replace(extent=self.before + self.extent + self.after, before=0, after=0)


def taps(axes: Sequence[Axis]) -> Iterator[tuple[tuple[int, ...], Region, Region]]:
    for reads in itertools.product(*(axis.reads() for axis in axes)):
        tap, results, positions = zip(*reads)
        yield tap, results, positions


def conv(src: Array, weights: Array, groups: int, axes: Sequence[Axis]) -> Array:
    batch, outputs, inputs = len(src), len(weights) // groups, weights.shape[1]
    size = [axis.size for axis in axes]
    # Groups lead and channels come last, so that a tap is one matrix product for each group.
    x = np.moveaxis(src.reshape(batch, groups, inputs, *src.shape[2:]), (1, 2), (0, -1)).copy()
    w = np.moveaxis(weights.reshape(groups, outputs, *weights.shape[1:]), (0, 2, 1), (-3, -2, -1)).copy()
    total = np.zeros((groups, batch, *size, outputs), np.result_type(x, w))
    for tap, results, positions in taps(axes):
        pixels = x[:, :, *positions]
        product = matmul(pixels.reshape(groups, math.prod(pixels.shape[1:-1]), inputs), w[tap])
        total[:, :, *results] += product.reshape(*pixels.shape[:-1], outputs)
    return np.moveaxis(total, (0, -1), (1, 2)).reshape(batch, len(weights), *size)


def max_pool(src: Array, axes: Sequence[Axis], if_empty: float) -> Array:
    least = -np.inf if src.dtype.kind == "f" else np.iinfo(np.int64).min
    return np.where(_count(axes) == 0, if_empty, _fold(np.maximum, least, src, axes))


def average_pool(src: Array, axes: Sequence[Axis], include_padding: bool) -> Array:
    mean: Array = _fold(np.add, 0, src, axes) / _divisor(axes, include_padding)
    return mean


def winners(src: Array, peaks: Array, axes: Sequence[Axis], last_nan_wins: bool) -> Array:
    """The number of the first tap of each window that holds its maximum, or NaN."""
    found = np.zeros(peaks.shape, np.int64)
    for tap, results, positions in reversed([*taps(axes)]):
        x = src[:, :, *positions]
        found[:, :, *results][(x == peaks[:, :, *results]) | np.isnan(x)] = _number(tap, axes)
    for tap, results, positions in taps(axes) if last_nan_wins else ():
        found[:, :, *results][np.isnan(src[:, :, *positions])] = _number(tap, axes)
    return found


def max_pool_backward(diff: Array, winning: Array, axes: Sequence[Axis]) -> Array:
    total = np.zeros((*diff.shape[:2], *(axis.extent for axis in axes)))
    for tap, results, positions in taps(axes):
        total[:, :, *positions] += np.where(winning[:, :, *results] == _number(tap, axes), diff[:, :, *results], 0)
    return total


def average_pool_backward(diff: Array, axes: Sequence[Axis], include_padding: bool) -> Array:
    total, shares = np.zeros((*diff.shape[:2], *(axis.extent for axis in axes))), diff / _divisor(axes, include_padding)
    for _, results, positions in taps(axes):
        total[:, :, *positions] += shares[:, :, *results]
    return total


def _number(tap: Sequence[int], axes: Sequence[Axis]) -> int:
    return int(np.ravel_multi_index(tuple(tap), [axis.taps for axis in axes]))


def _divisor(axes: Sequence[Axis], include_padding: bool) -> Array:
    return np.maximum(_count([axis.with_padding_as_data() for axis in axes] if include_padding else axes), 1)


def _fold(function: np.ufunc, start: float, src: Array, axes: Sequence[Axis]) -> Array:
    total = np.full((*src.shape[:2], *(axis.size for axis in axes)), start, src.dtype)
    for _, results, positions in taps(axes):
        total[:, :, *results] = function(total[:, :, *results], src[:, :, *positions])
    return total


def _count(axes: Sequence[Axis]) -> Array:
    """How many taps of each window meet data."""
    count = np.zeros([axis.size for axis in axes], np.int64)
    for _, results, _ in taps(axes):
        count[results] += 1
    return count
