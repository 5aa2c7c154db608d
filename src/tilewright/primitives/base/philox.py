"""Random numbers that depend only on a seed and an element's row-major index: Philox4x32-10."""

from collections.abc import Sequence

from tilewright.core.desc import Desc
from tilewright.core.dims import Shape
from tilewright.core.dtypes import S64, U64
from tilewright.kernels.formula import Affine, Expr

_LOW = 0xFFFFFFFF


def row_major_index(shape: Shape) -> Expr:
    """As a formula of the axes."""
    strides = Desc.dense(shape, S64).strides
    return Affine(tuple((axis, stride) for axis, stride in enumerate(strides) if shape[axis] != 1)).formula


def philox(first: Expr, second: Expr, seed: Expr) -> Sequence[Expr]:
    """Four words of 32 random bits, each in an s64, from the two 64-bit halves of a counter."""
    # Words stay in 64 bits, whose upper halves are ignored, so that a multiply needs no shuffle before or after.
    c0, c1, c2, c3, k0, k1 = (word for n in (first, second, seed) for word in (_unsigned(n), _unsigned(n) >> 32))
    for _ in range(10):
        a, b = (c0 & _LOW) * 0xD2511F53, (c2 & _LOW) * 0xCD9E8D57
        c0, c1, c2, c3 = b >> 32 ^ c1 ^ k0, b, a >> 32 ^ c3 ^ k1, a
        k0, k1 = k0 + 0x9E3779B9, k1 + 0xBB67AE85
    return [(word & _LOW).to(S64) for word in (c0, c1, c2, c3)]


def _unsigned(number: Expr) -> Expr:
    return number.to(S64).to(U64)
