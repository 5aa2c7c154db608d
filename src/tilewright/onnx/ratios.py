"""Sizes that pass through floats, as in `floor(height * 0.5)`. They stay symbolic while no step rounds."""

from dataclasses import dataclass
from typing import Any

from tilewright.core.dims import Dim, is_static
from tilewright.onnx.bounds import assume_natural, lower_bound, maximum
from tilewright.ops.tracing import require

_WHOLE = 2**24  # up to here, f32 holds every integer
_PLAIN = 2**12  # of a constant's numerator and denominator


class Undecided(Exception):
    """No Dim holds the result, so kernels compute it."""


@dataclass(frozen=True)
class Ratio:
    """The float that is nearest to it, provided that f32 holds each of `steps`. The denominator is positive."""

    numerator: Dim
    denominator: Dim = 1
    steps: tuple[Dim, ...] = ()

    def __post_init__(self) -> None:
        if any(isinstance(part, int) and abs(part) > _WHOLE for part in self.parts):
            raise Undecided

    @property
    def parts(self) -> tuple[Dim, ...]:
        return self.numerator, self.denominator, *self.steps


def exact(number: Any) -> Ratio:
    """An operand that has not been rounded."""
    if not isinstance(number, Ratio):
        if not abs(number) <= _WHOLE:
            raise Undecided
        number = Ratio(*float(number).as_integer_ratio())
        if number.denominator > 1 and max(map(abs, number.parts)) > _PLAIN:
            raise Undecided
    if not isinstance(number.denominator, int) or number.denominator.bit_count() != 1:
        raise Undecided
    return number  # type: ignore[no-any-return]


def _steps(a: Ratio, b: Ratio) -> tuple[Dim, ...]:
    return (*dict.fromkeys((*a.parts, *b.parts)),)


def add(first: Any, second: Any, sign: int = 1) -> Ratio:
    a, b = exact(first), exact(second)
    common = maximum(a.denominator, b.denominator)
    total = a.numerator * (common // a.denominator) + sign * b.numerator * (common // b.denominator)
    return Ratio(total, common, _steps(a, b))


def multiply(first: Any, second: Any) -> Ratio:
    a, b = exact(first), exact(second)
    if min(lower_bound(a.numerator), lower_bound(b.numerator)) < 0:  # a zero would have a sign
        raise Undecided
    return Ratio(a.numerator * b.numerator, a.denominator * b.denominator, _steps(a, b))


def divide(first: Any, second: Any) -> Ratio:
    a, b = exact(first), exact(second)
    if lower_bound(b.numerator) < is_static(b.numerator):
        raise Undecided
    return Ratio(a.numerator * b.denominator, a.denominator * b.numerator, _steps(a, b))


def _quotient(number: Any) -> Ratio:
    """A call that would divide by zero is refused."""
    a = number if isinstance(number, Ratio) else exact(number)
    assume_natural(a.denominator - 1)
    return a


def rounded(number: Any, is_up: bool) -> Ratio:
    """A quotient of integers that f32 holds never rounds across an integer."""
    a = _quotient(number)
    return Ratio((a.numerator + (a.denominator - 1) * is_up) // a.denominator, 1, a.parts)


def truncated(a: Dim, b: Dim) -> Dim:
    """The quotient, towards zero. `b` is not negative."""
    return a // b if a // b * b == a else maximum(a, 0) // b - maximum(-a, 0) // b


def integer(number: Any) -> Dim:
    """As a cast gives it."""
    a = _quotient(number)
    for part in dict.fromkeys(part for part in a.parts if not is_static(part)):
        require(
            maximum(part, -part),
            _WHOLE,
            f"run: expected the size {part}, which passes through a float, to be at most 2**24",
        )
    return truncated(a.numerator, a.denominator)
