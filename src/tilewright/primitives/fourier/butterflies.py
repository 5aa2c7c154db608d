"""Complex formulas: roots of unity, and the transforms of a few points."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tilewright.core.dtypes import F64, S32
from tilewright.kernels import functions
from tilewright.kernels.formula import Expr


@dataclass(frozen=True)
class Pair:
    real: Expr
    imag: Expr

    def __iter__(self) -> Iterator[Expr]:
        return iter((self.real, self.imag))

    def map(self, function: Callable[[Expr], Expr]) -> "Pair":
        return Pair(function(self.real), function(self.imag))

    def __add__(self, other: "Pair") -> "Pair":
        return Pair(other.real.plus(self.real), other.imag.plus(self.imag))

    def __sub__(self, other: "Pair") -> "Pair":
        return Pair(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: "Pair | Expr | float") -> "Pair":
        if not isinstance(other, Pair):
            return Pair(self.real * other, self.imag * other)
        return self.times_minus_i() * -other.imag + self * other.real

    def times_minus_i(self) -> "Pair":
        return Pair(self.imag, -self.real)

    def conjugate(self) -> "Pair":
        return Pair(self.real, -self.imag)

    def swapped(self) -> "Pair":
        """Done before and after a transform, it reverses the direction."""
        return Pair(self.imag, self.real)

    def where(self, condition: Expr, otherwise: "Pair") -> "Pair":
        return Pair(condition.select(self.real, otherwise.real), condition.select(self.imag, otherwise.imag))


Series = Callable[[Expr], Pair]  # by position


def root_of_unity(power: Expr, order: Expr) -> Pair:
    """`exp(-2πi power / order)` in f64. Quarter turns are taken off first, which is exact for whole numbers."""
    quarters, whole = power.to(F64) * 4, order.to(F64)
    quadrant = functions.round_even(quarters / whole)
    angle = (quarters - quadrant * whole) / whole * (math.pi / 2)
    root = Pair(functions.cos(angle), -functions.sin(angle))
    root = root.where((quadrant.to(S32) & 1).eq(0), root.times_minus_i())
    return root.where((quadrant.to(S32) & 2).eq(0), root * -1)


def butterfly(x: Sequence[Pair], hold: Callable[[Pair], Pair]) -> list[Pair]:
    """The transform of 2, 4 or an odd number of points. `hold` keeps a value that is used twice in a variable."""
    radix, x = len(x), [*map(hold, x)]
    if radix == 2:
        return [x[0] + x[1], x[0] - x[1]]
    if radix == 4:
        a, b, c, d = map(hold, (x[0] + x[2], x[0] - x[2], x[1] + x[3], x[1] - x[3]))
        return [a + c, b + d.times_minus_i(), a - c, b - d.times_minus_i()]
    # The roots of j and -j are conjugates, so the sums need only cosines, and the differences only sines.
    half = range(1, radix // 2 + 1)
    sums, differences = [hold(x[j] + x[-j]) for j in half], [hold(x[j] - x[-j]) for j in half]
    results = [sum(sums, x[0])] * radix
    for k in half:
        angles = [math.tau * math.remainder(j * k, radix) / radix for j in half]
        even = hold(sum((z * math.cos(angle) for z, angle in zip(sums, angles)), x[0]))
        odd = hold(functools.reduce(Pair.__add__, (z * math.sin(angle) for z, angle in zip(differences, angles))))
        results[k], results[-k] = even + odd.times_minus_i(), even - odd.times_minus_i()
    return results
