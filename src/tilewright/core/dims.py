"""Sizes and strides that may be known only at run time."""

import functools
import math
import numbers
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias, Union

from tilewright.core.callers import is_user_asking
from tilewright.core.errors import InvalidArgument
from tilewright.core.locks import cached_property
from tilewright.core.undecided import Undecided, as_number

Dim: TypeAlias = Union[int, "Symbolic"]
Shape: TypeAlias = tuple[Dim, ...]
MAX_TERMS = 10_000  # a few products of sums would otherwise fill the memory


class Symbol(NamedTuple):
    name: str
    hint: int = 128  # stands in for the value where a choice is made at compile time

    @staticmethod
    def of_input(path: str, example: int) -> "Symbol":
        """For an integer that a call brings, which unlike a size may be negative."""
        return Symbol(f"<{path}>", example)


class Call(NamedTuple):
    """A "//", "min", "max" or "broadcast" that does not simplify, and so stands in a polynomial as a variable does.

    A pickled Desc names this class, so the name stays.
    """

    function: str
    left: Dim
    right: Dim


Sizes: TypeAlias = Mapping[Symbol, int]
_Product: TypeAlias = tuple[Symbol | Call, ...]
_FUNCTIONS: dict[str, Callable[[int, int], int]] = {"//": lambda a, b: a // b if b else 0, "min": min, "max": max}
_FUNCTIONS["broadcast"] = lambda a, b: max(a, b) * min(a, b, 1)


def _remainder(a: Dim, b: Dim) -> Dim:
    return a - a // b * b


def _arithmetic(name: str, function: Callable[[Dim, Dim], Dim]) -> tuple[Callable[["Symbolic", Dim], Dim], ...]:
    """The method and the reflected one."""

    def method(self: "Symbolic", other: Any, flipped: bool = False) -> Any:
        if isinstance(other, Symbolic):
            other = other._items
        elif isinstance(other, int) or is_integer(other):
            other = operator.index(other)
        else:
            return as_number(f"__r{name}__" if flipped else f"__{name}__")(self, other)
        return _result(function, other, self._items) if flipped else _result(function, self._items, other)

    return method, lambda self, other: method(self, other, flipped=True)


@functools.lru_cache(1024)  # the layers of a network repeat the same few sums
def _result(function: Callable[[Dim, Dim], Dim], *operands: int | tuple[tuple[_Product, int], ...]) -> Dim:
    return function(*(x if isinstance(x, int) else Symbolic(dict(x)) for x in operands))


def _terms(dim: Dim) -> Mapping[_Product, int]:
    return dim.terms if isinstance(dim, Symbolic) else {(): dim}


def _sum(terms: Iterable[tuple[_Product, int]]) -> Dim:
    total: dict[_Product, int] = {}
    for product, factor in terms:
        total[product] = total.get(product, 0) + factor
    kept = {product: factor for product, factor in total.items() if factor}
    return Symbolic(kept) if any(kept) else kept.get((), 0)


def _add(a: Dim, b: Dim) -> Dim:
    if type(b) is int and not b:
        return a
    return _sum([*_terms(a).items(), *_terms(b).items()])


def _multiply(a: Dim, b: Dim) -> Dim:
    if type(b) is int:
        return a if b == 1 else _sum((product, factor * b) for product, factor in _terms(a).items())
    if len(_terms(a)) * len(_terms(b)) > MAX_TERMS:
        raise InvalidArgument(f"compile: expected a product of run-time sizes to have at most {MAX_TERMS} terms")
    return _sum((tuple(sorted(p + q, key=repr)), f * g) for p, f in _terms(a).items() for q, g in _terms(b).items())


def _divide(a: Dim, b: Dim) -> Dim:
    """Takes out what divides exactly, so that equal sizes reached by different routes compare equal."""
    if a == b:
        return 1
    if type(b) is int and b == 1:
        return a
    quotient: Dim = 0
    if len(_terms(b)) == 1 and b != 0:
        [(divisor, scale)] = _terms(b).items()
        quotient = _sum(
            (tuple((Counter(product) - Counter(divisor)).elements()), factor // scale)
            for product, factor in _terms(a).items()
            if Counter(divisor) <= Counter(product) and (factor % scale == 0 or not product)
        )
    elif 1 < len(_terms(a)) == len(_terms(b)) <= 8:  # it may be a multiple of that short sum
        first = _sum([*_terms(b).items()][:1])
        quotient = next((q for term in _terms(a).items() if (q := _divide(_sum([term]), first)) * b == a), 0)
    rest = a - quotient * b
    if rest == 0 or (isinstance(rest, int) and isinstance(b, int)):
        return quotient
    return quotient + of_atom(Call("//", rest, b))


class Symbolic(Undecided):
    """A polynomial in run-time dimensions. `==` holds where two are provably equal, or one is the other's name.

    Where the answer depends on the call, a user gets a traced bool. Hashing would hide that, and so is an error.
    """

    def __init__(self, terms: Mapping[_Product, int]) -> None:
        self.terms, self._items = terms, tuple(terms.items())
        self.symbol = None
        if len(terms) == 1:
            [(product, factor)] = self._items
            if factor == 1 and len(product) == 1 and isinstance(product[0], Symbol):
                self.symbol = product[0]

    __add__, __radd__ = _arithmetic("add", _add)
    __mul__, __rmul__ = _arithmetic("mul", _multiply)
    __sub__, __rsub__ = _arithmetic("sub", lambda a, b: a + b * -1)
    __floordiv__, __rfloordiv__ = _arithmetic("floordiv", _divide)
    __mod__, __rmod__ = _arithmetic("mod", _remainder)

    def __neg__(self) -> Dim:
        return self * -1

    def __pos__(self) -> Dim:
        return self

    def __abs__(self) -> Dim:
        return self if extremes(self)[0] >= 0 else maximum(self, -self)

    def __divmod__(self, other: Any) -> tuple[Dim, Dim]:
        return self // other, self % other

    def __pow__(self, exponent: Any) -> Any:
        is_size = is_integer(exponent) and 0 <= exponent < 64
        return product([self] * exponent) if is_size else as_number("__pow__")(self, exponent)

    def __eq__(self, other: object) -> Any:
        if isinstance(other, Symbolic) and self.terms == other.terms:
            return True
        if isinstance(other, str):
            return self.symbol is not None and other == self.symbol.name
        if not is_user_asking():
            return False
        if not isinstance(other, Symbolic | numbers.Number):
            return NotImplemented  # an array or a traced value compares each element
        return False if _differs(self, other) else self._traced() == other

    def __ne__(self, other: object) -> Any:
        is_unequal = not self.__eq__(other)
        if not is_unequal or isinstance(other, str) or not is_user_asking():
            return is_unequal
        if not isinstance(other, Symbolic | numbers.Number):
            return NotImplemented
        return _differs(self, other) or self._traced() != other

    def __hash__(self) -> int:
        return self._undecided() if is_user_asking() else self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Symbolic, (self.terms,)  # without `_hash`, since each process hashes names its own way

    @cached_property
    def _hash(self) -> int:
        return hash(self.symbol.name if self.symbol else frozenset(self._items))

    def __repr__(self) -> str:
        def atom(a: Symbol | Call) -> str:
            if isinstance(a, Symbol):
                return a.name
            return f"(({a.left}) // {a.right})" if a.function == "//" else f"{a.function}({a.left}, {a.right})"

        products = ([str(factor)] * (factor != 1 or not p) + [*map(atom, p)] for p, factor in self.terms.items())
        return " + ".join("*".join(product) for product in products).replace("+ -", "- ")


class TracedShape(tuple[Dim, ...]):
    """A traced value's shape. One axis that differs for certain makes `==` false, even after an undecidable one."""

    __hash__ = tuple.__hash__

    def __eq__(self, other: object) -> bool:
        return self._equals(other, is_user_asking())

    def __ne__(self, other: object) -> bool:
        return not self._equals(other, is_user_asking())

    def _equals(self, other: object, must_be_certain: bool) -> bool:
        if not isinstance(other, tuple) or len(self) != len(other):
            return False
        unequal = [(a, b) for a, b in zip(self, other) if a != b]
        if must_be_certain and unequal and not any(_differs(a, b) for a, b in unequal):
            next(size for size in unequal[0] if isinstance(size, Symbolic))._undecided()
        return not unequal


def _differs(a: Dim, b: Any) -> bool:
    """Whether `a` and `b` differ at every call."""
    if not isinstance(b, Symbolic | numbers.Real):
        return bool(a != b)
    (low, high), number = (extremes(a - b), 0.0) if isinstance(b, Symbolic) else (extremes(a), float(b))
    return not low <= number <= high


def variable(symbol: Symbol) -> Symbolic:
    return of_atom(symbol)


def minimum(a: Dim, b: Dim) -> Dim:
    return _choose("min", a, b)


def maximum(a: Dim, b: Dim) -> Dim:
    return _choose("max", a, b)


def _choose(function: str, a: Dim, b: Dim) -> Dim:
    gap = a - b
    return b + _FUNCTIONS[function](gap, 0) if isinstance(gap, int) else of_atom(Call(function, a, b))


def broadcast(sizes: Iterable[Dim]) -> Dim:
    """The size that these stretch to, if each is that or 1. It has one form, in whatever order they have met."""
    parts = sorted({part for size in sizes for part in broadcast_parts(size)} - {1}, key=repr)
    if fixed := [part for part in parts if not may_be_one(part)]:
        return min(fixed, key=lambda part: not is_static(part))
    return functools.reduce(lambda a, b: of_atom(Call("broadcast", a, b)), parts) if parts else 1


def broadcast_parts(dim: Dim) -> list[Dim]:
    match [*_terms(dim).items()]:
        case [((Call("broadcast", left, right),), 1)]:
            return [*broadcast_parts(left), *broadcast_parts(right)]
    return [dim]


def may_be_one(dim: Dim) -> bool:
    low, high = extremes(dim)
    step = math.gcd(*(factor for atoms, factor in _terms(dim).items() if atoms)) or 1
    return low <= 1 <= high and (_terms(dim).get((), 0) - 1) % step == 0


def of_atom(atom: Symbol | Call) -> Symbolic:
    return Symbolic({(atom,): 1})


def ceil_div(a: Any, b: Any) -> Any:
    """For any kind of integer: plain, symbolic, in a formula or in emitted code."""
    return (a + (b - 1)) // b


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def evaluate(dim: Dim, sizes: Sizes | None = None) -> int:
    """Without `sizes`, every symbol takes its size hint."""
    if not isinstance(dim, Symbolic):
        return dim
    total = 0
    for product, factor in dim.terms.items():
        for atom in product:
            if isinstance(atom, Symbol):
                factor *= atom.hint if sizes is None else sizes[atom]
            else:
                factor *= _FUNCTIONS[atom.function](evaluate(atom.left, sizes), evaluate(atom.right, sizes))
        total += factor
    return total


def extremes(dim: Dim) -> tuple[float, float]:
    """A lower and an upper bound that hold at every call."""
    low: float = 0
    high: float = 0
    for atoms, factor in _terms(dim).items():
        bounds = [*map(_extremes_of, atoms)]
        if any(least < 0 for least, _ in bounds):
            return -math.inf, math.inf
        ends = [factor * math.prod(side) if all(side) else 0 for side in zip(*bounds)] or [factor]
        low, high = low + min(ends), high + max(ends)
    return low, high


def _extremes_of(atom: Symbol | Call) -> tuple[float, float]:
    if isinstance(atom, Symbol):
        return -math.inf if atom.name.startswith("<") else 0, math.inf
    (low, high), (least, most) = extremes(atom.left), extremes(atom.right)
    if atom.function == "broadcast":
        return max(low, least) if min(low, least) > 0 else 0, max(high, most)
    if atom.function != "//":
        choose: Any = _FUNCTIONS[atom.function]
        return choose(low, least), choose(high, most)
    if min(low, least) < 0:
        return -math.inf, math.inf
    return low // most if least > 0 and most < math.inf else 0, high // max(least, 1) if high < math.inf else high


def substitute(dim: Dim, dims: Mapping[Any, Dim]) -> Dim:
    """`dim` with its symbols and `Call`s replaced as `dims` says."""

    def atom(a: Symbol | Call) -> Dim:
        if a in dims:
            return dims[a]
        if isinstance(a, Symbol):
            return variable(a)
        return applied(a.function, substitute(a.left, dims), substitute(a.right, dims))

    return map_atoms(atom, dim)


def map_atoms(change: Callable[[Symbol | Call], Dim], dim: Dim) -> Dim:
    return sum(factor * product(map(change, atoms)) for atoms, factor in _terms(dim).items())


def applied(function: str, left: Dim, right: Dim) -> Dim:
    """A `Call`, simplified."""
    if function == "broadcast":
        return broadcast([left, right])
    return _choose(function, left, right) if function != "//" else 0 if right == 0 else left // right


def symbols(dims: Iterable[Dim]) -> set[Symbol]:
    found: set[Symbol] = set()
    for atom in (atom for dim in dims if isinstance(dim, Symbolic) for product in dim.terms for atom in product):
        found |= {atom} if isinstance(atom, Symbol) else symbols([atom.left, atom.right])
    return found


def is_static(*dims: Dim) -> bool:
    return not any(isinstance(dim, Symbolic) for dim in dims)


def is_integer(value: Any) -> bool:
    """Python's, NumPy's or torch's, and not a bool."""
    try:
        operator.index(value)
    except TypeError:
        return False
    return not isinstance(value, bool) and not getattr(value, "ndim", None)
