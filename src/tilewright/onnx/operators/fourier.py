"""Fourier transforms, as products with the DFT matrix. The last axis has the real part, and perhaps the imaginary."""

import math
from typing import Any

import tilewright as tw
from tilewright.core.dims import maximum, minimum
from tilewright.core.errors import invalid
from tilewright.onnx.node import Node, operator, read_axis
from tilewright.onnx.values import widened
from tilewright.ops.shapes import along, swapped

MAX_LENGTH = 4096  # the matrix grows with its square


def _transformed(node: Node, x: Any, length: Any) -> Any:
    """Along the last axis but one. In f64, since these sums are longer than a fast transform's, and cancel."""
    [length], is_inverse = node.static([length]), node.get("inverse")
    if length < 1 or x.shape[-1] not in (1, 2):
        raise invalid("input 0", "a length of 1 or more, and a last axis of 1 or 2", (length, x.shape[-1]))
    if length > MAX_LENGTH:
        raise tw.Unsupported(f"a length of more than {MAX_LENGTH} is not supported")
    bins = length // 2 + 1 if node.get("onesided") else length
    steps, results = (bins, (length, 1 if node.get("onesided") else 2)) if is_inverse else (length, (bins, 2))
    x = x[..., : minimum(x.shape[-2], steps), :]
    sizes = *x.shape[-2:], *results
    step, part, result, result_part = (along(tw.iota(n, dtype="f64"), axis, 4) for axis, n in enumerate(sizes))
    phase = tw.binary(step * result, length, "mod") / (length if is_inverse else -length) + (part - result_part) / 4
    matrix = tw.eltwise(phase * (2 * math.pi), "cos") / (length if is_inverse else 1)
    if is_inverse and node.get("onesided"):  # each stands for its mirror image too
        matrix = tw.select((step == 0) | (step * 2 == length), matrix, matrix * 2)
    rows = x.reshape(*x.shape[:-2], sizes[0] * sizes[1]).astype("f64")
    spectrum = tw.matmul(rows, matrix.reshape(rows.shape[-1], math.prod(results)), dtype=node.dtype())
    return spectrum.reshape(*x.shape[:-2], *results)


@operator("DFT")
def _dft(node: Node) -> Any:
    x, [axis] = node[0], node.setting("axis", 2, -2)
    if (axis := read_axis(axis, x.ndim)) == x.ndim - 1:
        raise invalid("axis", "one before the last", axis)
    usual = 2 * (x.shape[axis] - 1) if node.get("inverse") and node.get("onesided") else x.shape[axis]
    [length] = node.setting("dft_length", 1, usual)
    return swapped(_transformed(node, swapped(x, axis, -2), length), axis, -2)


@operator("STFT")
def _stft(node: Node) -> Any:
    x, [step] = node[0] if node[0].ndim == 3 else node[0][..., None], node.static(node.sizes(1))
    if step < 1:
        raise invalid("frame_step", "1 or more", step)
    [length] = node.setting("frame_length", 3, node[2].shape[0] if node.has(2) else x.shape[1])
    starts = tw.iota((maximum((x.shape[1] - length) // step + 1, 0), 1)) * step
    frames = tw.gather(x, starts + tw.iota(length), 1)
    return _transformed(node, widened(frames) * node[2][:, None] if node.has(2) else frames, length)
