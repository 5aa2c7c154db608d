"""Indexed writes, which every op that scatters lowers to. Repeated indices are applied in row-major order."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from tilewright.core.dims import Shape, ceil_div, minimum, product
from tilewright.core.dtypes import DType
from tilewright.kernels.formula import Affine, Expr, Load, index, loop, nodes_of, reindex, size
from tilewright.kernels.loops import rearranged
from tilewright.kernels.plan import Map, Store
from tilewright.kernels.steps import Steps
from tilewright.kernels.view import View
from tilewright.primitives.base import pointwise
from tilewright.primitives.base.indices import element_at
from tilewright.primitives.base.lowering import Lowering

BLOCK = 256  # neighbouring columns that one thread takes through all the indices

Combine = Callable[[Expr, Expr], Expr]  # from an element and its update to its new value


def _replace(_: Expr, update: Expr) -> Expr:
    return update


def combining(algorithm: str, real: DType) -> Combine:
    """For "set", or one of the binary algorithms."""
    return _replace if algorithm == "set" else lambda old, update: pointwise.binary(old, update, algorithm, real)


class Selection(NamedTuple):
    """Elements of an array, which make an array of this `shape`."""

    shape: Shape
    at: Sequence[Affine | Expr]  # on each of the array's axes: a loop of `shape`, or a checked index

    def read(self, formula: Expr) -> Expr:
        """From a formula of the array's axes to one of the selection's."""
        return reindex([formula], self.at)[0]

    def write(
        self, plan: Lowering, dst: View, updates: Expr, combine: Combine = _replace, start: Expr | None = None
    ) -> None:
        """With `start`, that is first copied to `dst`, unless it is what `dst` holds."""
        at = [self._apart(plan, dst, position) if isinstance(position, Expr) else position for position in self.at]
        updates = self._apart(plan, dst, updates)
        if start is not None and start.to(plan.real) is not dst.read().to(plan.real):
            plan.add_map(dst.shape, dst.write(start))

        # No two points that differ along a free axis write one element. The other axes are taken in order.
        live = [at[axis] for axis in dst.desc.order if dst.shape[axis] != 1]
        free = [axis for position in live if isinstance(position, Affine) for axis, _ in position.factors]
        ordered = [axis for axis in range(len(self.shape)) if axis not in free]
        value = dst.write(combine(reindex([dst.read()], at)[0], updates)).value
        points = Map(sizes=self.shape, stores=(Store(element_at(dst, at), value),))
        has_columns = bool(live) and isinstance(live[-1], Affine)
        _add_serial(plan, rearranged(points, [free, ordered], [1, 1])[0], has_columns)

    def _apart(self, plan: Lowering, dst: View, formula: Expr) -> Expr:
        """From a copy, if writing `dst` may change it."""
        is_shared = any(place.buffer is dst.buffer for place in nodes_of(Load, formula))
        return plan.stash(formula, self.shape, formula.dtype).read() if is_shared else formula


def _add_serial(plan: Lowering, points: Map, has_columns: bool) -> None:
    """With `has_columns`, the last kept axis is the innermost in memory, and vectors run along blocks of it."""
    (*outer, width), counts, last = points.sizes[: points.kept], points.sizes[points.kept :], points.kept - 1
    block = BLOCK if has_columns else 1
    steps = Steps((*outer, ceil_div(width, block)), product(counts) * minimum(width, block))
    with ExitStack() as loops:
        taken = [loops.enter_context(steps.loop(count)) for count in counts]
        column: Affine | Expr = loop(last)
        if has_columns:
            first = index(last) * block
            column = first + loops.enter_context(steps.parallel((size(width) - first).minimum(block)))
        steps.store(*reindex(points.stores[0], [*map(loop, range(last)), column, *taken]))
    plan.add(steps.kernel(cycles=0.5 if has_columns else 4))
