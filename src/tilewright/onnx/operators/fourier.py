"""Fourier transforms. The last axis has the real part, and perhaps the imaginary."""

from typing import Any

import numpy as np

import tilewright as tw
from tilewright.core.dims import Dim
from tilewright.core.errors import invalid
from tilewright.onnx.arithmetic import FLOAT64, converted, real
from tilewright.onnx.bounds import assume_equal, assume_natural, maximum
from tilewright.onnx.node import Node, operator, read_axis
from tilewright.onnx.reading import element_type
from tilewright.onnx.values import Tensor
from tilewright.ops.numpy import fourier
from tilewright.ops.numpy.complex import Complex
from tilewright.ops.numpy.operands import widened


def _transformed(node: Node, x: Any, length: Dim, axis: int) -> Any:
    """In f64, since ONNX's tests expect even the terms that cancel to be right in f32."""
    if isinstance(parts := x.shape[-1], int) and parts not in (1, 2):
        raise invalid("input 0", "a last axis of 1 or 2", parts)
    assume_natural(parts - 1, 2 - parts)
    x = x.astype("f64")
    x = x if isinstance(parts, int) else tw.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, 2 - parts)])
    signal = x[..., 0] if parts == 1 else Complex(x[..., 0], x[..., 1])
    if node.get("inverse") and node.get("onesided"):
        return fourier.irfft(signal, length, axis)[..., None].astype(node.dtype())
    transform = fourier.first_half if node.get("onesided") else fourier.ifft if node.get("inverse") else fourier.fft
    spectrum = transform(signal, length, axis)
    return tw.concat([spectrum.real[..., None], spectrum.imag[..., None]], -1, dtype=node.dtype())


@operator("DFT")
def _dft(node: Node) -> Any:
    x, [axis] = node[0], node.setting("axis", 2, -2)
    if (axis := read_axis(axis, x.ndim)) == x.ndim - 1:
        raise invalid("axis", "one before the last", axis)
    usual = 2 * (x.shape[axis] - 1) if node.get("inverse") and node.get("onesided") else x.shape[axis]
    [length] = node.sizes(1) if node.has(1) else [usual]
    return _transformed(node, x, length, axis)


@operator("STFT")
def _stft(node: Node) -> Any:
    x, [step] = node[0] if node[0].ndim == 3 else node[0][..., None], node.sizes(1)
    if isinstance(step, int) and step < 1:
        raise invalid("frame_step", "1 or more", step)
    assume_natural(step - 1)
    [length] = node.sizes(3) if node.has(3) else [node[2].shape[0] if node.has(2) else x.shape[1]]
    if node.has(2):
        assume_equal(length, node[2].shape[0], "frame_length")
        length = node[2].shape[0]
    starts = tw.iota((maximum((x.shape[1] - length) // step + 1, 0), 1)) * step
    frames = tw.gather(x, starts + tw.iota(length), 1)
    return _transformed(node, widened(frames) * node[2][:, None] if node.has(2) else frames, length, 2)


@operator("MelWeightMatrix")
def _mel_weights(node: Node) -> Tensor:
    """Triangles, whose corners are whole frequency bins."""
    [count], [length] = node.sizes(0), node.sizes(1)
    rate, low, high = (real(node[place], node.dtype(place)).reshape(()) for place in (2, 3, 4))
    first, last = np.log1p(low / 700), np.log1p(high / 700)  # mels, but for a factor
    hertz = 700 * np.expm1(tw.iota(count + 2, dtype=FLOAT64) * (last - first) / (count + 2) + first)
    corners, bins = np.floor(hertz * (length + 1) / rate), tw.iota((length // 2 + 1, 1), dtype=FLOAT64)
    left, centre, right = (corners[start : start + count] for start in range(3))
    slope = tw.select(bins < centre, (bins - left) / (centre - left), (right - bins) / (right - centre))
    return converted(tw.select(bins == centre, 1, np.maximum(slope, 0)), element_type(node.get("output_datatype")))
