"""Folding over any axes of a tensor in any layout. Long folds are cut into pieces, which threads share out."""

import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from tilewright.core.desc import Desc
from tilewright.core.dims import Dim, Shape, ceil_div, evaluate, is_static, product
from tilewright.core.dtypes import F64
from tilewright.kernels.formula import Expr, accumulator, axes_of, index, loop, reindex, size
from tilewright.kernels.plan import Map, Reduce, Reduction, Store, moved
from tilewright.kernels.view import View
from tilewright.primitives.base.graph import Operand, stored
from tilewright.primitives.base.lowering import Lowering

T = TypeVar("T")

# In elements. No cut depends on the number of threads, so no result does.
PIECE = 1 << 14
LONGEST = 1 << 17  # what a second pass still finds in the cache
STRIP = 1 << 10  # of neighbouring results, which are folded side by side
LEAST_TERMS = 64  # in a piece, so that the pieces' totals are few beside the data
ROWS = 32  # that one thread adds up as it goes
SHORT = 32  # too few neighbours to fold with vectors
ENOUGH_STRIPS = 32  # to keep the threads busy without a cut


class Chunk(NamedTuple):
    """Neighbouring groups of one length, along one axis."""

    first: Dim
    groups: Dim
    start: Dim  # the position of their first element
    length: Dim


def runs_of(extent: Dim, length: int) -> list[Chunk]:
    """The whole groups, then the short one. Apart, each is a plain loop that vectors can run along."""
    if length == -1:
        return [Chunk(0, 1, 0, extent)]
    whole = extent // length
    runs = [Chunk(0, whole, 0, length), Chunk(whole, ceil_div(extent, length) - whole, whole * length, extent % length)]
    return [run for run in runs if run.groups != 0]


@dataclass(frozen=True, eq=False)
class Space:
    """The axes that formulas are of, and their `order` in memory, outermost first."""

    plan: Lowering
    shape: Shape
    order: Sequence[int]

    @staticmethod
    def of(plan: Lowering, operand: Operand) -> "Space":
        return Space(plan, operand.shape, plan.view(stored(operand)).desc.order)

    def read(self, operand: Operand) -> Expr:
        """An operand of this shape, from a copy if it lies in blocks or runs another way."""
        x, desc = self.plan.read(operand), self.plan.view(stored(operand)).desc
        inner = self.live()[-1:]
        runs_across = any(desc.strides[axis] not in (0, 1) and 1 in desc.strides for axis in inner)
        if desc.blocks or (runs_across and replace(self, order=desc.order).live()[-1:] != inner):
            [x] = self.saved([x])
        return x

    def count(self, axes: Iterable[int]) -> Dim:
        return product(self.shape[axis] for axis in axes)

    def folded(self, axes: Collection[int]) -> "Space":
        return replace(self, shape=tuple(1 if axis in axes else extent for axis, extent in enumerate(self.shape)))

    def scratch(self, formulas: Sequence[Expr]) -> list[View]:
        return [View.new(Desc.dense(self.shape, formula.dtype, self.order)) for formula in formulas]

    def store(self, stores: Sequence[Store]) -> None:
        self.plan.add(Map(sizes=self.shape, stores=tuple(stores)))

    def saved(self, formulas: Sequence[Expr], along: Collection[int] = ()) -> list[Expr]:
        """Computed into scratch memory, once along the axes that none varies on, `along` aside."""
        small = self.folded(set(self.order).difference(along, *map(axes_of, formulas)))
        views = small.scratch(formulas)
        small.store([*map(View.write_bits, views, formulas)])
        return [view.element() for view in views]

    def reduction(self, axes: Collection[int], reductions: Sequence[Reduction]) -> tuple["Folding", list[Expr]]:
        """For folds that do not read each other. Returns their last stage, and their totals in it."""
        totals = [accumulator(reduction.term.dtype, number) for number, reduction in enumerate(reductions)]
        if (cut := self.pieces(axes, lambda _: (reductions, totals))) is None:
            return Folding(self, axes, reductions), totals
        space, parts = cut
        merges = [Reduction(op, x.to(F64) if x.dtype.is_float else x) for (op, _), x in zip(reductions, parts)]
        merged = [accumulator(merge.term.dtype, n).to(part.dtype) for n, (merge, part) in enumerate(zip(merges, parts))]
        return Folding(space, axes, merges), merged

    def pieces(
        self, axes: Collection[int], work: Callable[[Expr], tuple[Sequence[Reduction], Sequence[Expr]]]
    ) -> tuple["Space", list[Expr]] | None:
        """From a piece's number of terms, `work` gives its folds, and the formulas of their totals to save.

        Returns the space of the pieces, and what was saved in it; or None where one kernel does better.
        """
        if (lengths := self._cuts(axes)) is None:
            return None
        space = replace(self, shape=tuple(1 if n == -1 else ceil_div(e, n) for e, n in zip(self.shape, lengths)))
        views, rank = space.scratch(work(size(1))[1]), len(self.shape)
        for runs in itertools.product(*map(runs_of, self.shape, lengths)):
            at = [loop(a) * run.length + loop(rank + self.order.index(a)) + run.start for a, run in enumerate(runs)]
            reductions, results = work(size(product(run.length for run in runs)))
            stores = map(View.write_bits, views, results)
            kernel = Reduce(
                sizes=(*(run.groups for run in runs), *(runs[axis].length for axis in self.order)),
                reduced=rank,
                reductions=tuple(Reduction(op, *reindex([term], at)) for op, term in reductions),
                stores=moved([*stores], [loop(axis) + run.first for axis, run in enumerate(runs)]),
            )
            self.plan.add(kernel)
        return space, [view.element() for view in views]

    def live(self) -> list[int]:
        """The axes whose size is not 1, outermost first."""
        return [axis for axis in self.order if self.shape[axis] != 1]

    def _cuts(self, axes: Collection[int]) -> list[int] | None:
        """A piece's length along each axis, -1 for all of it."""

        def hint(some: Iterable[int]) -> int:
            return evaluate(self.count(some))

        if hint(self.order) == 0:
            return None
        outwards = self.live()[::-1]
        folded = [axis for axis in outwards if axis in axes]
        inner = [*itertools.takewhile(lambda axis: axis in axes, outwards)]
        # As with a group's channels in a channels-last image: they are kept apart at first, and fill the vectors.
        is_deferred = bool(inner) and hint(inner) < SHORT and hint(folded[len(inner) :]) >= 4
        folded = folded[len(inner) :] if is_deferred else folded
        strip = min(hint(itertools.takewhile(lambda axis: axis not in folded, outwards)), STRIP)
        room, terms = max(PIECE // strip, LEAST_TERMS), hint(folded)
        is_shared = hint(outwards) // terms >= ENOUGH_STRIPS * strip and terms * strip <= LONGEST
        if not is_deferred and (is_shared or (is_static(self.count(folded)) and terms <= 2 * room)):
            return None
        lengths = [1] * len(self.shape)
        for axis in folded:
            extent = self.shape[axis]
            if not isinstance(extent, int) or extent > room:
                lengths[axis] = next((n for n in range(room, room // 2, -1) if extent % n == 0), room)
                break
            lengths[axis], room = -1, room // extent
        return lengths


class Folding(NamedTuple):
    """A kernel that waits for its stores."""

    space: Space
    axes: Collection[int]
    reductions: Sequence[Reduction]

    def store(self, stores: Sequence[Store], in_order: bool = False) -> None:
        order = sorted(self.space.order, key=lambda axis: axis in self.axes)
        sizes = tuple(self.space.shape[axis] for axis in order)
        kernel = Reduce(sizes=sizes, reduced=len(self.axes), reductions=tuple(self.reductions), stores=tuple(stores))
        kernel = replace(kernel, in_order=in_order)
        at = [loop(order.index(axis)) for axis in range(len(order))]
        self.space.plan.add(kernel.rewritten(lambda formulas: reindex(formulas, at)))

    def saved(self, formulas: Sequence[Expr], stores: Sequence[Store] = ()) -> list[Expr]:
        """Formulas of the totals, for later kernels to read. `stores` are made too."""
        views = self.space.folded(self.axes).scratch(formulas)
        self.store([*stores, *map(View.write_bits, views, formulas)])
        return [view.element() for view in views]

    @property
    def has_rows(self) -> bool:
        """Whether it folds long rows, and many of them lie one after another."""
        inner = self.space.live()[-2:]
        is_long = all(evaluate(self.space.shape[axis]) >= ROWS for axis in inner)
        return len(inner) == 2 and [*self.axes] == inner[1:] and is_long

    def store_and_sum(self, stores: Sequence[Store], terms: Sequence[Expr]) -> tuple[Space, list[Expr]]:
        """Also sums `terms` down each run of rows, which spares a pass. Returns the space of the runs, and the sums."""
        plan, shape, order = self.space.plan, self.space.shape, self.space.order
        row, within = self.space.live()[-2], len(shape)

        def with_row(entries: Sequence[T], entry: T) -> tuple[T, ...]:
            return *entries[:row], entry, *entries[row + 1 :]

        space = Space(plan, with_row(shape, ceil_div(shape[row], ROWS)), order)
        sums, same = [view.element() for view in space.scratch(terms)], [*map(loop, range(len(shape)))]
        for run in runs_of(shape[row], ROWS):
            at = with_row(same, loop(row) * run.length + loop(within) + run.start)
            additions = [
                Store(place, place.only_where(index(within) > 0) + term)
                for place, term in zip(reindex(sums, with_row(same, loop(row) + run.first)), reindex(terms, at))
            ]
            split = Space(plan, (*with_row(shape, run.groups), run.length), [*order, within])
            reductions = [Reduction(op, *reindex([term], at)) for op, term in self.reductions]
            Folding(split, self.axes, reductions).store([*moved(stores, at), *additions], in_order=True)
        return space, sums
