"""Which sizes a graph's requirements make equal, and one way to write each."""

import functools
import itertools
import math
from typing import Any

from tilewright.core import dims
from tilewright.core.dims import Call, Dim, Symbol, Symbolic, broadcast_parts, of_atom, symbols
from tilewright.primitives.base.graph import Graph, Requirement

_Atom = Symbol | Call
MAX_ROUNDS, MAX_TRIES = 4, 256


class Equalities:
    """It solves each equation for one atom, if that is easy. What it misses costs speed, and never a result."""

    def __init__(self, graph: Graph) -> None:
        self._requirements, self._count = graph.requirements, 0  # which it has read
        given = (symbol for value in graph.inputs for size in value.shape for symbol in sorted(symbols([size])))
        self._ranks = {symbol: rank for rank, symbol in enumerate(dict.fromkeys(given))}
        self._gaps: set[Dim] = set()
        self._equations: list[Dim] = []  # each is 0
        self._solved: dict[_Atom, Dim] = {}
        self._stretch_to: dict[Dim, frozenset[Dim]] = {}  # for a size, those that are 1 or the same
        self._simplified: dict[Dim, Dim] = {}

    def __copy__(self) -> "Equalities":
        """For a branch or a loop, whose requirements hold only inside it."""
        other = object.__new__(Equalities)
        vars(other).update({name: item if name == "_count" else item.copy() for name, item in vars(self).items()})
        other._requirements = self._requirements
        return other

    def require(self, low: Dim, high: Dim, message: str) -> None:
        self._requirements.append(Requirement(low, high, message))

    def require_equal(self, a: Dim, b: Dim, message: str) -> None:
        self.require(a, b, message)
        self.require(b, a, message)

    def update(self) -> None:
        """Reads the new requirements."""
        while self._count < len(self._requirements):
            (low, high, _), self._count = self._requirements[self._count], self._count + 1
            if (gap := high - low) not in self._gaps:
                self._gaps.add(gap)
                if -gap in self._gaps:
                    self._equations.append(gap)
                    self._solve(gap)

    def settle(self) -> None:
        """A later equation may have made an earlier one easy, or changed what that was solved for."""
        self.update()
        for _ in range(MAX_ROUNDS):
            count = len(self._solved)
            for gap in [*self._equations]:
                self._solve(gap)
                self.update()
            if len(self._solved) == count:
                break

    def simplified(self, dim: Dim) -> Dim:
        if isinstance(dim, int):
            return dim
        if dim not in self._simplified:
            self._simplified[dim] = dims.map_atoms(self._atom, dim)
        return self._simplified[dim]

    def broadcast(self, sizes: list[Dim]) -> Dim:
        parts = {part for size in sizes for part in broadcast_parts(self.simplified(size))}
        for part in sorted(parts, key=repr):
            if part in parts:
                parts -= self._stretch_to.get(part, frozenset()) - {part}
        return self._looked_up(dims.broadcast(parts))

    def _atom(self, atom: _Atom) -> Dim:
        if atom in self._solved or isinstance(atom, Symbol):
            return self._solved.get(atom, of_atom(atom))
        if atom.function == "broadcast":
            return self.broadcast([atom.left, atom.right])
        return self._looked_up(dims.applied(atom.function, self.simplified(atom.left), self.simplified(atom.right)))

    def _looked_up(self, dim: Dim) -> Dim:
        return dims.map_atoms(lambda atom: self._solved.get(atom, of_atom(atom)), dim)

    def _solve(self, gap: Dim) -> None:
        if not isinstance(gap := self.simplified(gap), Symbolic):
            return
        step = math.gcd(*gap.terms.values())
        gap = Symbolic({atoms: factor // step for atoms, factor in gap.terms.items()})
        lone = [(atoms[0], factor) for atoms, factor in gap.terms.items() if len(atoms) == 1 and abs(factor) == 1]
        solutions = {atom: of_atom(atom) - gap * factor for atom, factor in lone}
        usable = [atom for atom, value in solutions.items() if self._can_replace(atom, value)]
        if usable:
            atom = max(usable, key=self._expendability)
            self._replace(atom, solutions[atom])
        elif not lone:
            for size, own in _unstretched(gap).items():
                self.require_equal(size, own, f"reshape: expected the size {own} not to have been stretched to {size}")

    def _can_replace(self, atom: _Atom, value: Dim) -> bool:
        """A size from the data is known only from some point on. A difference would have a misleading hint."""
        own, others = symbols([of_atom(atom)]), symbols([value])
        if (isinstance(atom, Symbol) and atom not in self._ranks) or not others - self._ranks.keys() <= own:
            return False
        terms = value.terms if isinstance(value, Symbolic) else {(): value}
        is_sum = all(factor > 0 for atoms, factor in terms.items() if atoms) and dims.evaluate(value) >= 0
        return (is_sum or value in broadcast_parts(of_atom(atom))) and atom not in _atoms(value)

    def _expendability(self, atom: _Atom) -> tuple[Any, ...]:
        return (1, self._ranks[atom]) if isinstance(atom, Symbol) else (0, len(_atoms(of_atom(atom))), repr(atom))

    def _replace(self, atom: _Atom, value: Dim) -> None:
        self._solved[atom], self._simplified = value, {}
        if len(parts := broadcast_parts(of_atom(atom))) > 1:
            self._stretch_to[value] = self._stretch_to.get(value, frozenset()) | {*parts}
            stale = [*self._solved]
        else:
            stale = [other for other, known in self._solved.items() if atom in _atoms(known)]
        self._solved |= {other: self.simplified(self._solved[other]) for other in stale}
        self._simplified = {}


@functools.lru_cache(1024)
def _atoms(dim: Dim) -> frozenset[_Atom]:
    own = [atom for atoms in dim.terms for atom in atoms] if isinstance(dim, Symbolic) else []
    return frozenset(own).union(*(_atoms(side) for a in own if isinstance(a, Call) for side in (a.left, a.right)))


def _unstretched(gap: Symbolic) -> dict[Dim, Dim]:
    """If `gap` says that a broadcast has added no elements, as a reshape back does: each size, and what it was.

    That also holds for any array with no elements. Stretching one of those and reshaping it back is refused.
    """
    found = {of_atom(atom): {*broadcast_parts(of_atom(atom))} for atoms in gap.terms for atom in atoms}
    for sign in 1, -1:
        terms = [atoms for atoms, factor in gap.terms.items() if factor * sign > 0]
        others = {atom for atoms, factor in gap.terms.items() if factor * sign < 0 for atom in atoms}
        own = [atom for atom in dict.fromkeys(terms[0] if terms else ()) if atom not in others]
        own = [atom for atom in own if len(found[of_atom(atom)]) > 1 and all(atom in atoms for atoms in terms)]
        choices = [
            [*sorted(parts, key=repr), *(size for size, fewer in found.items() if fewer < parts and len(fewer) > 1)]
            for parts in (found[of_atom(atom)] for atom in own)
        ]
        for sizes in itertools.islice(itertools.product(*choices), MAX_TRIES if own else 0):
            if dims.substitute(gap, dict(zip(own, sizes))) == 0:
                return dict(zip(map(of_atom, own), sizes))
    return {}
