"""Fourier transforms. The last axis has the real part, and perhaps the imaginary."""

from typing import Any

import tilewright as tw
from tilewright.core.dims import Dim
from tilewright.core.errors import invalid
from tilewright.onnx.bounds import maximum
from tilewright.onnx.node import Node, operator, read_axis
from tilewright.ops.numpy import fourier
from tilewright.ops.numpy.complex import Complex
from tilewright.ops.numpy.operands import widened


def _transformed(node: Node, x: Any, length: Dim, axis: int) -> Any:
    """In f64, since ONNX's tests expect even the terms that cancel to be right in f32."""
    if node.static(x.shape[-1:]) not in ([1], [2]):
        raise invalid("input 0", "a last axis of 1 or 2", x.shape[-1])
    x = x.astype("f64")
    signal = x[..., 0] if x.shape[-1] == 1 else Complex(x[..., 0], x[..., 1])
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
    [length] = node.setting("dft_length", 1, usual)
    return _transformed(node, x, length, axis)


@operator("STFT")
def _stft(node: Node) -> Any:
    x, [step] = node[0] if node[0].ndim == 3 else node[0][..., None], node.static(node.sizes(1))
    if step < 1:
        raise invalid("frame_step", "1 or more", step)
    [length] = node.setting("frame_length", 3, node[2].shape[0] if node.has(2) else x.shape[1])
    starts = tw.iota((maximum((x.shape[1] - length) // step + 1, 0), 1)) * step
    frames = tw.gather(x, starts + tw.iota(length), 1)
    return _transformed(node, widened(frames) * node[2][:, None] if node.has(2) else frames, length, 2)
