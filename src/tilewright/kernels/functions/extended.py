"""Double-double arithmetic, for the few steps of f64's functions that need more than its 53 bits."""

from dataclasses import dataclass
from fractions import Fraction

from tilewright.kernels.formula import Expr
from tilewright.kernels.functions.floats import halves


@dataclass(frozen=True)
class Extended:
    """The sum of two f64 values, the second far smaller. It has about 100 bits."""

    high: Expr
    low: Expr

    @staticmethod
    def sum(a: Expr, b: Expr) -> "Extended":
        """Knuth's two-sum."""
        high = a + b
        part = high - a
        return Extended(high, (a - (high - part)) + (b - part))

    @staticmethod
    def product(a: Expr, b: Expr) -> "Extended":
        """Dekker's, which needs no fused multiply-add."""
        high, (a1, a2), (b1, b2) = a * b, halves(a), halves(b)
        return Extended(high, a1 * b1 - high + a1 * b2 + a2 * b1 + a2 * b2)

    def rounded(self) -> Expr:
        return self.high + self.low

    def __add__(self, other: "Extended | Expr") -> "Extended":
        if isinstance(other, Expr):
            leading = Extended.sum(self.high, other)
            return Extended(leading.high, leading.low + self.low)
        leading = self + other.high
        return Extended(leading.high, leading.low + other.low)

    def __mul__(self, other: "Extended | Expr | Fraction") -> "Extended":
        if isinstance(other, Fraction):
            other = Extended(self.high.lift(other), self.high.lift(other - Fraction(float(other))))
        if isinstance(other, Expr):
            leading = Extended.product(self.high, other)
            return Extended(leading.high, self.low.fma(other, leading.low))
        leading = self * other.high
        return Extended(leading.high, self.high.fma(other.low, leading.low))
