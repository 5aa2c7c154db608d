"""Deconvolution, and the gradient of a convolution's weights: the convolution's own taps, used the other two ways."""

import numpy as np

from tilewright.core.arrays import Array
from tilewright.primitives.conv.backward_weights import ConvWeights
from tilewright.primitives.conv.conv import Deconv
from tilewright.reference import windows
from tilewright.reference.formulas import compute
from tilewright.reference.operands import Operands


def _grouped(array: Array, groups: int) -> Array:
    """(group, image, *pixel, channel)"""
    return np.moveaxis(array.reshape(len(array), groups, array.shape[1] // groups, *array.shape[2:]), (1, 2), (0, -1))


def _pixels(array: Array) -> Array:
    return array.reshape(len(array), int(np.prod(array.shape[1:-1])), array.shape[-1])


def _by_tap(weights: Array, tap: tuple[int, ...]) -> Array:
    found: Array = np.moveaxis(weights, range(-len(tap), 0), range(len(tap)))[tap]
    return found


def _axes(op: Deconv | ConvWeights, read: Operands, *shapes: tuple[int, ...]) -> list[windows.Axis]:
    """`shapes` are those of the convolution's input, result and weights."""
    settings = zip(*(shape[2:] for shape in shapes), op.stride, op.dilation, *zip(*op.padding))
    return [windows.Axis(*map(read.size, setting)) for setting in settings]


@compute.register
def _deconv(op: Deconv, read: Operands) -> Array:
    src, weights = read(op.src), read(op.weights)
    x, w = _grouped(src, op.groups), weights.reshape(op.groups, len(weights) // op.groups, *weights.shape[1:])
    total = np.zeros(read.shape, np.result_type(x, w))
    for tap, results, positions in windows.taps(_axes(op, read, read.shape, src.shape, weights.shape)):
        part = x[:, :, *results]
        _grouped(total, op.groups)[:, :, *positions] += (_pixels(part) @ _by_tap(w, tap)).reshape(
            *part.shape[:-1], w.shape[2]
        )
    return total if op.bias is None else total + read(op.bias).reshape(-1, *[1] * (total.ndim - 2))


@compute.register
def _conv_weights(op: ConvWeights, read: Operands) -> Array:
    src, diff = read(op.src), read(op.diff)
    x, y, total = _grouped(src, op.groups), _grouped(diff, op.groups), np.zeros(read.shape)
    for tap, results, positions in windows.taps(_axes(op, read, src.shape, diff.shape, read.shape)):
        _by_tap(total, tap)[...] = (_pixels(y[:, :, *results]).mT @ _pixels(x[:, :, *positions])).reshape(
            read.shape[:2]
        )
    return total
