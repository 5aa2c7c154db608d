"""Indexed writes, which every op that scatters lowers to. Repeated indices are applied in row-major order."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from tilewright.core.dims import Shape, ceil_div, evaluate, maximum, minimum, product
from tilewright.core.dtypes import DType
from tilewright.kernels.formula import Affine, Expr, Load, axes_of, index, loop, nodes_of, reindex, size
from tilewright.kernels.loops import rearranged
from tilewright.kernels.plan import Map, Store
from tilewright.kernels.steps import Steps
from tilewright.kernels.view import View
from tilewright.primitives.base import pointwise
from tilewright.primitives.base.indices import element_at
from tilewright.primitives.base.lowering import Lowering

BLOCK = 256  # neighbouring columns that one thread takes through all the indices
COLUMNS_PER_SHARE = 64  # which take about as long to write as a row takes to pass over
LEAST_SHARE = 1 << 16  # elements
_GOLDEN = 0x9E3779B97F4A7C15 - (1 << 64)  # for Fibonacci hashing

Combine = Callable[[Expr, Expr], Expr]  # from an element and its update to its new value


def _overwrite(_: Expr, update: Expr) -> Expr:
    return update


def combining(algorithm: str, real: DType) -> Combine:
    """For "set", or one of the binary algorithms."""
    return _overwrite if algorithm == "set" else lambda old, update: pointwise.binary(old, update, algorithm, real)


class Selection(NamedTuple):
    """Elements of an array, which make an array of this `shape`."""

    shape: Shape
    at: Sequence[Affine | Expr]  # on each of the array's axes: a loop of `shape`, or a checked index

    def read(self, formula: Expr) -> Expr:
        """From a formula of the array's axes to one of the selection's."""
        return reindex([formula], self.at)[0]

    def write(
        self, plan: Lowering, dst: View, updates: Expr, combine: Combine = _overwrite, start: Expr | None = None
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
    [store], block = points.stores, BLOCK if has_columns else 1
    kept, row = (*outer, ceil_div(width, block)), minimum(width, block)
    # Where that leaves cores idle, each goes through all the indices, and writes only its own share of the rows.
    most = min(plan.target_info.cores // max(evaluate(product(kept)), 1), evaluate(row) // COLUMNS_PER_SHARE)
    is_shared = most > 1 and last not in axes_of(store.place.further)
    shares = maximum(minimum(product(counts) * row // LEAST_SHARE, most), 1) if is_shared else 1
    steps = Steps((*kept, shares), ceil_div(product(counts) * row, shares))
    with ExitStack() as blocks:
        at: list[Affine | Expr] = [*map(loop, range(last + 1))]
        at += [blocks.enter_context(steps.loop(count)) for count in counts]
        if shares != 1:
            hashed = reindex([store.place.further], at)[0] * _GOLDEN >> 32 & 0xFFFF
            blocks.enter_context(steps.when((hashed * size(shares) >> 16).eq(index(last + 1))))
        if has_columns:
            first = index(last) * block
            at[last] = first + blocks.enter_context(steps.parallel((size(width) - first).minimum(block)))
        steps.store(*reindex(store, at))
    plan.add(steps.kernel(cycles=0.5 if has_columns else 4))
