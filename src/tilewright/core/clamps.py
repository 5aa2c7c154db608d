"""Sizes such as `min(n, 4)`, which a constant slice bound leaves of a run-time dimension."""

from collections.abc import Iterable

from tilewright.core.dims import Call, Dim, Shape, Symbolic, extremes, minimum, of_atom, substitute


def clamped(extent: Dim, most: int) -> Dim:
    """`min(extent, most)`, in one form for all slices of an axis, so that their lengths add up and compare equal."""
    low, high = extremes(extent)
    if most <= max(low, 0):
        return most
    if high <= most:
        return extent
    for clamp in clamps([extent]):
        taken = of_atom(clamp)
        if extent == clamp.left - taken:
            return minimum(clamp.left, clamp.right + most) - taken
    return minimum(extent, most)


def clamps(dims: Iterable[Dim]) -> set[Call]:
    """The parts of these sizes that have the form `min(size, number)`."""
    found: set[Call] = set()
    for call in calls(dims):
        found |= clamps([call.left, call.right])
        if call.function == "min" and isinstance(call.right, int):
            found.add(call)
    return found


def calls(dims: Iterable[Dim]) -> set[Call]:
    """The `Call`s in these sizes that no other contains."""
    atoms = (atom for dim in dims if isinstance(dim, Symbolic) for product in dim.terms for atom in product)
    return {atom for atom in atoms if isinstance(atom, Call)}


def unclamped(dim: Dim) -> Dim:
    """`dim` where every axis is long enough that no clamp binds."""
    found = clamps([dim])
    return substitute(dim, {clamp: clamp.right for clamp in found}) if found else dim


def unless_empty(dim: Dim, sizes: Shape) -> Dim:
    """`dim` where none of `sizes` is 0: `n - min(n, 4)` among them makes that clamp 4."""
    idle = {clamp: clamp.right for clamp in clamps([dim]) if clamp.left - of_atom(clamp) in sizes}
    return substitute(dim, idle) if idle else dim
