"""Taking whole quarter turns off an angle of any size."""

import functools
import itertools
import math
from fractions import Fraction

from tilewright.core.dtypes import BOOL, F32, F64, S32, S64, U64
from tilewright.kernels.formula import Expr, const, iterate
from tilewright.kernels.functions.extended import Extended
from tilewright.kernels.functions.floats import FORMATS, nearest_integer

_PRECISION = 1400  # bits of π, which the largest f64 needs
_LARGE = 2.0**20


def _arctangent_of_inverse(n: int) -> int:
    """By Taylor's series, times 2^_PRECISION."""
    total, power, k = 0, (1 << _PRECISION) // n, 1
    while power:
        total, power, k = total + power // k * (2 - k % 4), power // (n * n), k + 2
    return total


@functools.cache
def _quarter_turn() -> Fraction:
    """π / 2, by Machin's formula."""
    return Fraction(8 * _arctangent_of_inverse(5) - 2 * _arctangent_of_inverse(239), 1 << _PRECISION)


def reduced(a: Expr) -> tuple[Expr, Expr]:
    """(q, r) with a = q π / 2 + r and |r| ≤ π / 4, for a ≥ 0. Only the last two bits of q count."""
    is_large = (a >= _LARGE) & (a < math.inf)
    quadrant, rest = _cody_waite(a)
    quadrant, rest = iterate(_once_more, is_large, [quadrant, is_large.select(a, rest)])
    return quadrant, rest


def _once_more(_: Expr, a: Expr) -> tuple[Expr, ...]:
    return const(False, BOOL), *_payne_hanek(a)


def _cody_waite(a: Expr) -> tuple[Expr, Expr]:
    """Subtracts π / 2 in parts of 33 bits, whose multiples are exact."""
    wide, left, parts = a.to(F64), _quarter_turn(), []
    turns, quadrant = nearest_integer(wide, 2 / math.pi)
    for bits in (32,) if a.dtype is F32 else (32, 65, 98):
        parts.append(Fraction(math.floor(left * 2**bits), 2**bits))
        left -= parts[-1]
    if a.dtype is F32:
        return quadrant.to(S32), turns.fma(-left, turns.fma(-parts[0], wide)).to(F32)
    first, second, third, fourth = (turns * -part for part in (*parts, left))
    return quadrant.to(S32), (Extended.sum(wide + first, second) + third + fourth).rounded()


def _payne_hanek(a: Expr) -> tuple[Expr, Expr]:
    """Multiplies the mantissa by the 192 bits of 1 / 2π that decide the fraction of a turn, in integers."""
    bits = a.to(F64).bitcast(U64)
    mantissa = bits & (1 << 52) - 1 | 1 << 52
    start = (bits >> 52) - (1023 + 52 - 64)  # of those bits, in a table that begins 64 bits before the point
    count = (FORMATS[a.dtype].bias + 12) // 64 + 4
    table = math.floor(2 ** (64 * count - 64) / (4 * _quarter_turn()))

    def word(offset: int) -> Expr:
        found = bits.lift(0)
        for number in range(count - 3):
            found = (start >> 6).eq(number).select(table >> 64 * (count - 1 - number - offset) & (1 << 64) - 1, found)
        return found

    shift, pairs = start & 63, itertools.pairwise(map(word, range(4)))
    first, second, third = (high << shift | low >> 1 >> 63 - shift for high, low in pairs)
    low = mantissa * second + _high_half(mantissa, third)
    high = mantissa * first + _high_half(mantissa, second) + (low < mantissa * second).to(U64)
    quadrant = high + (1 << 61) >> 62
    rest = (high - (quadrant << 62)).bitcast(S64)
    pieces = rest >> 20, (rest & 0xFFFFF) << 32 | (low >> 32).bitcast(S64), (low & 0xFFFFFFFF).bitcast(S64)
    top, middle, bottom = (piece.to(F64) * 2.0**-place for piece, place in zip(pieces, (42, 94, 126)))
    return quadrant.to(S32), ((Extended.sum(top, middle) + bottom) * _quarter_turn()).rounded().to(a.dtype)


def _high_half(a: Expr, b: Expr) -> Expr:
    """Of a product of 128 bits."""
    (a1, a0), (b1, b0) = ((x >> 32, x & 0xFFFFFFFF) for x in (a, b))
    middle = a1 * b0 + (a0 * b0 >> 32)
    return a1 * b1 + (middle >> 32) + (a0 * b1 + (middle & 0xFFFFFFFF) >> 32)
