"""Inverting an index map: at which point does one kernel touch the element that another touches at a given point?

This sees through any reshape, transpose or slice between the two, since those only change index maps.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.core.clamps import unless_empty
from tilewright.core.dims import Dim, Shape, ceil_div, evaluate
from tilewright.kernels.formula import Affine, Expr, Index, Load, Term, index, load, loop, nodes_of, reindex, rewrite
from tilewright.kernels.loops import rearranged
from tilewright.kernels.plan import Kernel, Map, Store


class RowMajorMap(NamedTuple):
    """A Map whose points and a buffer's elements go one to one, in row-major order."""

    kernel: Kernel
    strides: list[Dim]

    @staticmethod
    def of(kernel: Kernel, place: Load) -> "RowMajorMap | None":
        """With the loops in the order in which `place` runs through its buffer, and merged where they can be."""
        if type(kernel) is not Map or not is_affine(place) or place.offset != 0 or 0 in kernel.sizes:
            return None
        left, order = [axis for axis, extent in enumerate(kernel.sizes) if extent != 1], list[int]()
        count: Dim = 1
        while left:
            if (axis := next((axis for axis in left if place.stride(axis) == count), None)) is None:
                return None
            left.remove(axis)
            order.insert(0, axis)
            count *= kernel.sizes[axis]
        if count * (place.dtype.bits // 8) != place.buffer.nbytes:
            return None
        probed = Map(sizes=kernel.sizes, stores=(Store(place, place), *kernel.stores))
        merged, _ = rearranged(probed, [order], [0], reducing=0)
        strides = [merged.stores[0].place.stride(axis) for axis in range(len(merged.sizes))]
        return RowMajorMap(Map(sizes=merged.sizes, stores=merged.stores[1:], ops=kernel.ops), strides)


class Position(NamedTuple):
    """A RowMajorMap's indices, as sums of another kernel's indices and of their `quotients`, which are further axes."""

    at: list[Affine]
    rank: int
    quotients: list[tuple[int, int]]  # an axis and a divisor

    def moved(self, formulas: Sequence[Expr]) -> list[Expr]:
        def divided(term: Term) -> Term:
            axis, divisor = self.quotients[term.axis - self.rank] if term.axis >= self.rank else (term.axis, 1)
            return Term(axis, divisor * term.divisor, term.stride)

        def change(node: Expr) -> Expr:
            if isinstance(node, Index) and node.axis >= self.rank:
                axis, divisor = self.quotients[node.axis - self.rank]
                return index(axis) // divisor
            if not isinstance(node, Load):
                return node
            return load(node.dtype, node.buffer, node.offset, map(divided, node.terms), *node.operands)

        found = reindex(formulas, self.at)
        return rewrite(found, change) if self.quotients else found


def is_affine(place: Load) -> bool:
    """Whether its address is a sum of indices times strides, in whole bytes."""
    return place.is_regular and all(term.divisor == 1 for term in place.terms) and place.dtype.bits >= 8


def position(row_major: RowMajorMap, place: Load, sizes: Shape) -> Position | None:
    """Where `row_major` meets the element that loops of these `sizes` find at `place`, if that can be proved."""
    if not is_affine(place) or 0 in sizes:
        return None
    if backwards := [term.axis for term in place.terms if evaluate(term.stride) < 0]:
        flips = [loop(n) * -1 + (extent - 1) if n in backwards else loop(n) for n, extent in enumerate(sizes)]
        [flipped] = nodes_of(Load, *reindex([place], flips))
        found = position(row_major, flipped, sizes)
        if found is None or found.quotients:
            return None
        return found._replace(at=[sum((flips[n] * f for n, f in at.factors), Affine((), at.shift)) for at in found.at])
    extents, strides = row_major.kernel.sizes, row_major.strides
    room = functools.partial(unless_empty, sizes=sizes)
    at, rest = list[Affine](), place.offset
    for stride in strides:
        shift = rest // stride
        if not _is_natural(shift) and (at or shift * stride != rest):
            shift = 0
        at.append(Affine((), shift))
        rest -= shift * stride
    if rest != 0:
        return None
    highest, quotients = [start.shift for start in at], list[tuple[int, int]]()
    for own, _, step in place.terms:
        axis, count, divisor = own, sizes[own], 1
        while count != 1:
            digit = next((n for n, stride in enumerate(strides) if _is_multiple(step, stride, n == 0)), None)
            if digit is None:
                return None
            factor = step // strides[digit]
            at[digit] += loop(axis) * factor
            period = extents[digit] // factor  # after so many steps, it would run on into the next axis
            fits = _is_natural(period - count) or _is_natural(room(extents[digit] - 1 - (count - 1) * factor))
            if fits or digit == 0 or not isinstance(period, int):
                highest[digit] += (count - 1) * factor
                break
            if period < 2 or period * factor != extents[digit]:
                return None
            axis, count, divisor = len(sizes) + len(quotients), ceil_div(count, period), divisor * period
            quotients.append((own, divisor))
            at[digit] += loop(axis) * -extents[digit]
            highest[digit] += (period - 1) * factor
            step = strides[digit - 1]
    # No index carries into the next. The first needs no proof, since `place` stays inside the buffer.
    is_proved = all(_is_natural(room(extent - 1 - high)) for extent, high in zip(extents[1:], highest[1:]))
    return Position(at, len(sizes), quotients) if is_proved else None


def split_for(kernel: Kernel, found: Position) -> Kernel | None:
    """A Map with one more loop, which spares it a quotient."""
    for axis, divisor in found.quotients if type(kernel) is Map else ():
        if kernel.sizes[axis] % divisor == 0:
            at = [loop(n) if n != axis else loop(n) * divisor + loop(found.rank) for n in range(found.rank)]
            sizes = (*(extent // divisor if n == axis else extent for n, extent in enumerate(kernel.sizes)), divisor)
            return kernel.rewritten(lambda formulas: reindex(formulas, at), sizes=sizes)  # noqa: B023
    return None


def _is_multiple(step: Dim, stride: Dim, any_sign: bool) -> bool:
    factor = step // stride
    signs = [factor] if isinstance(factor, int) else factor.terms.values()
    return (any_sign or min(signs) > 0) and factor * stride == step


def _is_natural(dim: Dim) -> bool:
    return isinstance(dim, int) and dim >= 0
