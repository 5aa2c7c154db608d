"""How large a size can be, where it depends on the data. Memory is planned for that."""

import functools
from collections.abc import Iterable, Mapping

from tilewright.core.dims import Call, Dim, Symbol, Symbolic, extremes, maximum, minimum, of_atom, symbols

_Range = tuple[Dim, Dim]
CAPACITY = "capacity "


def capacities(dims: Iterable[Dim]) -> list[Symbol]:
    """The symbols that stand in for a bound, where a size has none. A program raises them as its calls need."""
    return sorted(symbol for symbol in symbols(dims) if symbol.name.startswith(CAPACITY))


def upper_bound(dim: Dim, most: Mapping[Symbol, Dim]) -> Dim:
    """In the other symbols, when each of these lies between 0 and its `most`, which has none of them."""
    return _range(dim, most)[1] if most else dim


def upper_bounds(limits: Iterable[tuple[Symbol, Dim]]) -> dict[Symbol, Dim]:
    """A `most` for symbols whose limits may have the earlier ones in them."""
    most: dict[Symbol, Dim] = {}
    for symbol, limit in limits:
        most[symbol] = upper_bound(limit, most)
    return most


def _range(dim: Dim, most: Mapping[Symbol, Dim]) -> _Range:
    if not isinstance(dim, Symbolic) or most.keys().isdisjoint(symbols([dim])):
        return dim, dim
    low: Dim = 0
    high: Dim = 0
    for atoms, factor in dim.terms.items():
        first, last = functools.reduce(_product, [_atom(atom, most) for atom in atoms] or [(1, 1)])
        low, high = low + factor * (first if factor > 0 else last), high + factor * (last if factor > 0 else first)
    return low, high


def _atom(atom: Symbol | Call, most: Mapping[Symbol, Dim]) -> _Range:
    own = of_atom(atom)
    if most.keys().isdisjoint(symbols([own])):
        return own, own
    if isinstance(atom, Symbol):
        return 0, most[atom]
    (low, high), (least, greatest) = _range(atom.left, most), _range(atom.right, most)
    if atom.function == "broadcast":
        return 0, maximum(high, greatest)
    if atom.function != "//":
        choose = minimum if atom.function == "min" else maximum
        return choose(low, least), choose(high, greatest)
    if least == greatest and _is_natural(least):
        return low // least, high // least
    reach = maximum(high, -low)
    return (0, high) if _is_natural(low) and _is_natural(least) else (-reach, reach)


def _product(a: _Range, b: _Range) -> _Range:
    if _is_natural(a[0]) and _is_natural(b[0]):
        return a[0] * b[0], a[1] * b[1]
    corners = {x * y: None for x in a for y in b}
    return functools.reduce(minimum, corners), functools.reduce(maximum, corners)


def _is_natural(dim: Dim) -> bool:
    return extremes(dim)[0] >= 0
