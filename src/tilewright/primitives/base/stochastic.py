"""Random numbers that depend only on a seed and an element's row-major index, and stochastic rounding with them."""

from collections.abc import Sequence

from tilewright.core.desc import Desc
from tilewright.core.dims import Shape
from tilewright.core.dtypes import BF16, BOOL, E8M0, F32, F64, S64, U64
from tilewright.kernels.conversion import LARGEST, SMALL_FLOATS, truncated
from tilewright.kernels.formula import Affine, Expr, const
from tilewright.kernels.functions import FORMATS, copysign, round_even
from tilewright.kernels.plan import Store
from tilewright.kernels.view import View

_LOW = 0xFFFFFFFF
_NOISE_BITS = 62
# The bits of each mantissa, and the exponent below which the spacing stays the same.
_GRIDS = {dtype: (small.mantissa, 1 - small.bias) for dtype, small in SMALL_FLOATS.items()}
_GRIDS |= {F32: (23, -126), BF16: (7, -126), E8M0: (0, -127)}


def row_major_index(shape: Shape) -> Expr:
    """As a formula of the axes."""
    strides = Desc.dense(shape, S64).strides
    return Affine(tuple((axis, stride) for axis, stride in enumerate(strides) if shape[axis] != 1)).formula


def philox(first: Expr, second: Expr, seed: Expr) -> Sequence[Expr]:
    """Philox4x32-10: four words of 32 random bits, each in an s64, from the two 64-bit halves of a counter."""
    # Words stay in 64 bits, whose upper halves are ignored, so that a multiply needs no shuffle before or after.
    c0, c1, c2, c3, k0, k1 = (word for n in (first, second, seed) for word in (_unsigned(n), _unsigned(n) >> 32))
    for _ in range(10):
        a, b = (c0 & _LOW) * 0xD2511F53, (c2 & _LOW) * 0xCD9E8D57
        c0, c1, c2, c3 = b >> 32 ^ c1 ^ k0, b, a >> 32 ^ c3 ^ k1, a
        k0, k1 = k0 + 0x9E3779B9, k1 + 0xBB67AE85
    return [(word & _LOW).to(S64) for word in (c0, c1, c2, c3)]


def _unsigned(number: Expr) -> Expr:
    return number.to(S64).to(U64)


def pair_of(number: Expr, seed: Expr, offset: Expr, stream: int = 0) -> tuple[Expr, Expr]:
    """The words of the even and the odd element among which this one is. Four elements share a counter."""
    words = philox(offset, number & ~3 | stream if stream else number & ~3, seed)
    is_first = (number & 2).eq(0)
    return is_first.select(words[0], words[2]), is_first.select(words[1], words[3])


def write_stochastically(dst: View, value: Expr, seed: Expr) -> Store:
    """Rounds to the farther neighbour with a probability that makes the mean exact, wherever both are finite."""
    dtype = dst.dtype.logical
    if dtype in (BOOL, F64, value.dtype) or not (dtype.is_float or value.dtype.is_float):
        return dst.write(value)
    x, noise = value if value.dtype.is_float else value.to(F64), _noise(dst.shape, seed)
    if not dtype.is_float:
        return dst.write((abs(x) < 2.0**62).select(copysign(_whole(abs(x).minimum(2.0**62), noise), x), x))

    (mantissa, least), form = _GRIDS[dtype], FORMATS[x.dtype]
    is_inside = abs(x) < LARGEST[dtype]
    if dtype is E8M0:  # it has no zero
        is_inside &= x >= 2.0**least
    magnitude = is_inside.select(abs(x), 0)
    binade = (magnitude.bitcast(form.integer) & -1 << form.mantissa).bitcast(x.dtype).maximum(2.0**least)
    rounded = copysign(_whole(magnitude / binade * 2.0**mantissa, noise) * 2.0**-mantissa * binade, x)
    if dtype is BF16:  # the instruction that converts would flush subnormals
        return dst.write_bits(is_inside.select(truncated(rounded.to(F32)), dst.write(x).value))
    return dst.write(is_inside.select(rounded, x))


def _noise(shape: Shape, seed: Expr) -> Expr:
    # The second half of the other counters is even, so one seed may serve both.
    high, low, *_ = philox(row_major_index(shape), const(1, S64), seed)
    return high << _NOISE_BITS - 32 | low >> 64 - _NOISE_BITS


def _whole(magnitude: Expr, noise: Expr) -> Expr:
    nearest = round_even(magnitude)
    below = (nearest > magnitude).select(nearest - 1, nearest)
    fraction = (magnitude > below).select(magnitude - below, 0)  # NaN must not reach the conversion
    return (noise < (fraction * 2.0**_NOISE_BITS).to(S64)).select(below + 1, below)
