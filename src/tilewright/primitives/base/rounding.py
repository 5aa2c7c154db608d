"""Stochastic rounding: to the farther neighbour with a probability that makes the mean exact."""

from tilewright.core.dims import Shape
from tilewright.core.dtypes import BF16, BOOL, E8M0, F32, F64, S64, U16, U32
from tilewright.kernels.conversion import LARGEST, SMALL_FLOATS
from tilewright.kernels.formula import Expr, const
from tilewright.kernels.functions import FORMATS, copysign, round_even
from tilewright.kernels.plan import Store
from tilewright.kernels.view import View
from tilewright.primitives.base.philox import philox, row_major_index

_NOISE_BITS = 62
# The bits of each mantissa, and the exponent below which the spacing stays the same.
_GRIDS = {dtype: (small.mantissa, 1 - small.bias) for dtype, small in SMALL_FLOATS.items()}
_GRIDS |= {F32: (23, -126), BF16: (7, -126), E8M0: (0, -127)}


def write_stochastically(dst: View, value: Expr, seed: Expr) -> Store:
    """A value with no finite neighbour on one side is converted as usual."""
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
        return dst.write_bits(is_inside.select((rounded.to(F32).bitcast(U32) >> 16).to(U16), dst.write(x).value))
    return dst.write(is_inside.select(rounded, x))


def _noise(shape: Shape, seed: Expr) -> Expr:
    # The second half of dropout's counters is a multiple of 4, so one seed may serve both.
    high, low, *_ = philox(row_major_index(shape), const(1, S64), seed)
    return high << _NOISE_BITS - 32 | low >> 64 - _NOISE_BITS


def _whole(magnitude: Expr, noise: Expr) -> Expr:
    nearest = round_even(magnitude)
    below = (nearest > magnitude).select(nearest - 1, nearest)
    fraction = (magnitude > below).select(magnitude - below, 0)  # NaN must not reach the conversion
    return (noise < (fraction * 2.0**_NOISE_BITS).to(S64)).select(below + 1, below)
