"""Building positions in a kernel's loops, and moving formulas and stores to them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from tilewright.core.dims import Shape
from tilewright.kernels.formula import Affine, Expr, Load, Term, axes_of, load, loop, reindex, rewrite
from tilewright.kernels.plan import Store
from tilewright.kernels.view import View

T = TypeVar("T")


def identity(rank: int) -> list[Affine]:
    """Each axis on the loop of its own number."""
    return [*map(loop, range(rank))]


def replaced(items: Sequence[T], axis: int, *new: T) -> tuple[T, ...]:
    """With any number of entries in place of that of `axis`."""
    return *items[:axis], *new, *items[axis + 1 :]


def varying(formulas: Sequence[Expr], shape: Shape, also: Iterable[int]) -> Shape:
    """With size 1 on the axes along which they are loop-invariant, `also` aside."""
    axes = set(also).union(*map(axes_of, formulas))
    return tuple(extent if axis in axes else 1 for axis, extent in enumerate(shape))


def element_at(view: View, at: Sequence[Affine | Expr], padding: bool = False) -> Load:
    [element] = reindex([view.element(padding=padding)], at)
    assert isinstance(element, Load)
    return element


def per_group(formula: Expr, lengths: Sequence[int]) -> Expr:
    """From a formula of groups of these lengths to one of their elements."""

    def change(x: Expr) -> Expr:
        if not isinstance(x, Load):
            return x
        return load(x.dtype, x.buffer, x.offset, (Term(a, d * lengths[a], stride) for a, d, stride in x.terms))

    return rewrite([formula], change)[0]


def substituted(stores: Sequence[Store], given: Mapping[Expr, Expr]) -> tuple[Store, ...]:
    return tuple(Store.of(*rewrite(store, given=given)) for store in stores)
