"""The arithmetic that formulas and emitted code share, so that a function written once serves both."""

from collections.abc import Callable
from typing import Any, Self, TypeVar, cast

from tilewright.core.dtypes import BOOL, DType

V = TypeVar("V", bound="Operators")


def _binary(op: str, flipped: bool = False, dtype: DType | None = None) -> Callable[[V, Any], V]:
    def method(self: V, other: Any) -> V:
        other = self.lift(other)
        assert other.dtype is self.dtype, f"{op} of {self.dtype} and {other.dtype}"
        return self.apply(op, dtype or self.dtype, *((other, self) if flipped else (self, other)))

    return method


class Operators:
    """Operands of one type; a Python number takes that type. `//` and `%` are for operands that are not negative."""

    __slots__ = ()
    dtype: DType

    def apply(self, op: str, dtype: DType, *operands: Self) -> Self:
        raise NotImplementedError

    def constant(self, value: Any, dtype: DType) -> Self:
        raise NotImplementedError

    def lift(self, value: Any) -> Self:
        return cast(Self, value) if isinstance(value, Operators) else self.constant(value, self.dtype)

    __add__ = __radd__ = _binary("add")
    __mul__ = __rmul__ = _binary("mul")
    __sub__, __rsub__ = _binary("sub"), _binary("sub", flipped=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", flipped=True)
    __floordiv__, __mod__ = _binary("div"), _binary("rem")
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lshift__, __rshift__ = _binary("shl"), _binary("shr")
    __lt__, __gt__ = _binary("lt", dtype=BOOL), _binary("lt", True, BOOL)
    __le__, __ge__ = _binary("le", dtype=BOOL), _binary("le", True, BOOL)
    eq, ne = _binary("eq", dtype=BOOL), _binary("ne", dtype=BOOL)

    def __neg__(self) -> Self:
        return self.apply("neg", self.dtype, self) if self.dtype.is_float else self.lift(0) - self

    def __abs__(self) -> Self:
        return self.magnitude()

    def magnitude(self) -> Self:
        return self.apply("abs", self.dtype, self) if self.dtype.is_float else self.maximum(-self)

    def __invert__(self) -> Self:
        return self ^ (1 if self.dtype is BOOL else -1)

    def __bool__(self) -> bool:
        raise TypeError("its value exists only when the kernel runs")

    def sqrt(self) -> Self:
        return self.apply("sqrt", self.dtype, self)

    def fma(self, factor: Any, addend: Any) -> Self:
        """`self * factor + addend`, rounded once where the processor can."""
        if not self.dtype.is_float:
            return self * self.lift(factor) + self.lift(addend)
        return self.apply("fma", self.dtype, self, self.lift(factor), self.lift(addend))

    def plus(self, addend: Any) -> Self:
        """A sum that may drop the rounding of a product before it."""
        return self + self.lift(addend)

    def to(self, dtype: DType) -> Self:
        """As C converts: floats truncate towards zero, and must fit; integers wrap."""
        if dtype is BOOL and self.dtype is not BOOL:
            return self.ne(0)
        return self if dtype is self.dtype else self.apply("convert", dtype, self)

    def bitcast(self, dtype: DType) -> Self:
        return self if dtype is self.dtype else self.apply("bitcast", dtype, self)

    def select(self, if_true: Any, if_false: Any) -> Self:
        typed = cast(Self, if_true if isinstance(if_true, Operators) else if_false)
        return self.apply("select", typed.dtype, self, typed.lift(if_true), typed.lift(if_false))

    def maximum(self, other: Any) -> Self:
        """NaN if either is."""
        return self._unless_nan(other, (self < other).select(other, self))

    def minimum(self, other: Any) -> Self:
        return self._unless_nan(other, (self > other).select(other, self))

    def clamp(self, low: Any, high: Any) -> Self:
        return self.maximum(low).minimum(high)

    def _unless_nan(self, other: Any, result: Self) -> Self:
        cannot_be_nan = not self.dtype.is_float or (isinstance(other, int | float) and other == other)
        return result if cannot_be_nan else self.lift(other).ne(other).select(other, result)
