"""What is known of a symbolic size, from what the program requires of each call anyway. It keeps sizes simple."""

import math

from tilewright.core import dims
from tilewright.core.dims import Call, Dim, Symbol, Symbolic, is_static
from tilewright.core.errors import invalid
from tilewright.ops.tracing import current_trace, require
from tilewright.primitives.base.graph import Requirement


class _Facts:
    def __init__(self) -> None:
        self.least: dict[Dim, int] = {}  # of sizes without a constant term
        self._count = 0  # of the requirements that it has read

    def follow(self, requirements: list[Requirement]) -> None:
        for low, high, _ in requirements[self._count :]:
            self._note(high - low)
        self._count = len(requirements)

    def _note(self, natural: Dim) -> None:
        if not isinstance(natural, Symbolic):
            return
        part, least = _parted(natural)
        if self.least.get(part, -math.inf) >= least:
            return
        self.least[part] = least
        match [*part.terms.items()]:
            case [((Call("//", left, int(right)),), 1)] if right > 0:
                self._note(left - least * right)
            case [((Call("min", left, right),), 1)]:
                self._note(left - least)
                self._note(right - least)


def _parted(dim: Symbolic) -> tuple[Symbolic, int]:
    """Its symbolic terms over their common factor, and the least that they are where `dim` is not negative."""
    common = math.gcd(*(factor for atoms, factor in dim.terms.items() if atoms))
    part = Symbolic({atoms: factor // common for atoms, factor in dim.terms.items() if atoms})
    return part, -(dim.terms.get((), 0) // common)


def lower_bound(dim: Dim) -> float:
    if not isinstance(dim, Symbolic):
        return dim
    facts = (trace := current_trace()).remembered("facts", [], _Facts)  # each branch has its own
    facts.follow(trace.graph.requirements)
    return max(_least(dim, facts.least), dims.extremes(dim)[0])


def _least(dim: Dim, known: dict[Dim, int]) -> float:
    if not isinstance(dim, Symbolic):
        return dim
    total: float = 0
    for atoms, factor in dim.terms.items():
        bounds = [_least_of(atom, known) for atom in atoms]
        grows = factor > 0 and (len(bounds) == 1 or min(bounds, default=0) >= 0)
        total += factor * math.prod(bounds) if grows or not atoms else -math.inf
    part, _ = _parted(dim)
    atoms, factor = next(iter(part.terms.items()))
    return max(total, known.get(part, -math.inf) * (dim.terms[atoms] // factor) + dim.terms.get((), 0))


def _least_of(atom: Symbol | Call, known: dict[Dim, int]) -> float:
    own = dims.of_atom(atom)
    match atom:
        case Call("min" | "max", left, right):
            found = (min if atom.function == "min" else max)(_least(left, known), _least(right, known))
        case Call("//", left, int(right)) if right > 0:
            found = bound // right if (bound := _least(left, known)) > -math.inf else bound
        case Call("//", left, right) if _least(right, known) >= 0:
            found = min(_least(left, known), 0)
        case _:
            found = dims.extremes(own)[0]
    return max(found, known.get(own, -math.inf))


def minimum(a: Dim, b: Dim) -> Dim:
    """A number comes second, as in the clamps that the compiler knows."""
    if lower_bound(b - a) >= 0:
        return a
    if lower_bound(a - b) >= 0:
        return b
    return dims.minimum(b, a) if is_static(a) else dims.minimum(a, b)


def maximum(a: Dim, b: Dim) -> Dim:
    if lower_bound(b - a) >= 0:
        return b
    if lower_bound(a - b) >= 0:
        return a
    return dims.maximum(b, a) if is_static(a) else dims.maximum(a, b)


def less(a: Dim, b: Dim) -> Dim:
    """1 or 0."""
    return minimum(maximum(b - a, 0), 1)


def equal(a: Dim, b: Dim) -> Dim:
    """1 or 0."""
    return 1 - minimum(maximum(a - b, b - a), 1)


def assume_natural(*sizes: Dim) -> None:
    """A call that finds one negative is refused."""
    for size in sizes:
        if isinstance(size, int) and size < 0:
            raise invalid("a size that follows from its inputs", "0 or more", size)
        if lower_bound(size) < 0:
            require(0, size, f"run: expected the size {size} not to be negative")


def assume_equal(dim: Dim, wanted: Dim, what: str) -> None:
    if dim == wanted:
        return
    if is_static(dim - wanted):
        raise invalid(what, str(wanted), dim)
    for low, high in (dim, wanted), (wanted, dim):
        require(low, high, f"run: {what}: expected {wanted}, got {dim}")
