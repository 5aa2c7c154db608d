"""The Fourier transform."""

import numpy as np

from tilewright.core.arrays import Array
from tilewright.primitives.fourier.transform import Fourier
from tilewright.reference.formulas import compute
from tilewright.reference.operands import Operands


@compute.register
def _fourier(op: Fourier, read: Operands) -> tuple[Array, Array]:
    signal, length = read(op.real).astype(np.complex128), read.size(op.length)
    if op.imag is not None:
        signal.imag = read(op.imag)
    whole = np.fft.ifft(signal, length, op.axis, "forward") if op.is_inverse else np.fft.fft(signal, length, op.axis)
    terms = np.arange(read.size(op.count))
    kept = whole.take(terms, op.axis) / length**op.norm
    if op.imag is None:
        np.moveaxis(kept.imag, op.axis, 0)[terms * 2 % length == 0] = 0
    return kept.real, kept.imag
