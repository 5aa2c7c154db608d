"""Reductions over any axes, in any layout. A long one is split into partial reductions, which threads share out."""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tilewright.core.desc import Desc
from tilewright.core.dims import Dim, Shape, ceil_div, evaluate, is_static, product
from tilewright.core.dtypes import F64
from tilewright.kernels.formula import Affine, Expr, accumulator, index, loop, reindex, size
from tilewright.kernels.plan import Reduce, Reduction, Store, moved
from tilewright.kernels.view import View
from tilewright.primitives.base.graph import Operand, stored
from tilewright.primitives.base.indices import element_at, identity, replaced, varying
from tilewright.primitives.base.lowering import Lowering

# From a group's number of terms: its reductions, and the formulas of their accumulators to save.
Work = Callable[[Expr], tuple[Sequence[Reduction], Sequence[Expr]]]

# In elements. No split depends on the number of threads, so no result does.
PARTIAL_SIZE = 1 << 14
LONGEST = 1 << 17  # what a second pass still finds in the cache
STRIP = 1 << 10  # of neighbouring results, which are reduced side by side
LEAST_TERMS = 64  # in a partial reduction, so that the partial results are few beside the data
ROWS = 32  # that one thread adds up as it goes
SHORT = 32  # too few neighbours to reduce with vectors
ENOUGH_STRIPS = 32  # to keep the threads busy without a split


class LoopPart(NamedTuple):
    """The main part or the tail of a strip-mined loop: `groups` of one `length`."""

    first: Dim  # the number of its first group
    groups: Dim
    start: Dim  # the position of its first element
    length: Dim


def strip_mined(extent: Dim, length: int) -> list[LoopPart]:
    """The whole groups, then the tail. Apart, each is a plain loop that vectors can run along. -1 is one group."""
    if length == -1:
        return [LoopPart(0, 1, 0, extent)]
    whole = extent // length
    tail = LoopPart(whole, ceil_div(extent, length) - whole, whole * length, extent % length)
    return [part for part in (LoopPart(0, whole, 0, length), tail) if part.groups != 0]


@dataclass(frozen=True, eq=False)
class Space:
    """An iteration space: the axes that formulas are of, and their `order` in memory, outermost first."""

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

    def reduced(self, axes: Collection[int]) -> "Space":
        return replace(self, shape=tuple(1 if axis in axes else extent for axis, extent in enumerate(self.shape)))

    def scratch(self, formulas: Sequence[Expr]) -> list[View]:
        return [View.new(Desc.dense(self.shape, formula.dtype, self.order)) for formula in formulas]

    def saved(self, formulas: Sequence[Expr], along: Collection[int] = ()) -> list[Expr]:
        """Computed into scratch memory, once along the axes that none varies on, `along` aside."""
        small = replace(self, shape=varying(formulas, self.shape, along))
        views = small.scratch(formulas)
        self.plan.add_map(small.shape, *map(View.write_bits, views, formulas))
        return [view.element() for view in views]

    def reduction(self, axes: Collection[int], reductions: Sequence[Reduction]) -> tuple["PendingReduce", list[Expr]]:
        """For reductions that do not read each other. Returns their last kernel, and their results in it."""
        results = [accumulator(reduction.term.dtype, number) for number, reduction in enumerate(reductions)]
        if (split := self.partials(axes, lambda _: (reductions, results))) is None:
            return PendingReduce(self, axes, reductions), results
        space, parts = split
        merges = [Reduction(op, x.to(F64) if x.dtype.is_float else x) for (op, _), x in zip(reductions, parts)]
        merged = [accumulator(merge.term.dtype, n).to(part.dtype) for n, (merge, part) in enumerate(zip(merges, parts))]
        return PendingReduce(space, axes, merges), merged

    def partials(self, axes: Collection[int], work: Work) -> tuple["Space", list[Expr]] | None:
        """Returns the space of the partial reductions and what they saved; or None where one kernel does better."""
        if (lengths := self.split_lengths(axes)) is None:
            return None
        space = replace(self, shape=tuple(1 if n == -1 else ceil_div(e, n) for e, n in zip(self.shape, lengths)))
        views = space.scratch(work(size(1))[1])
        self.reduce_groups(lengths, work, views)
        return space, [view.element() for view in views]

    def reduce_groups(self, lengths: Sequence[int], work: Work, views: Sequence[View]) -> None:
        """Reduces each group of these `lengths` into one element of each view."""
        rank = len(self.shape)
        for parts in itertools.product(*map(strip_mined, self.shape, lengths)):
            at = [loop(a) * part.length + loop(rank + self.order.index(a)) + part.start for a, part in enumerate(parts)]
            sizes = (*(part.groups for part in parts), *(parts[axis].length for axis in self.order))
            reductions, results = work(size(product(part.length for part in parts)))
            stores = moved([*map(View.write_bits, views, results)], [loop(a) + p.first for a, p in enumerate(parts)])
            self.plan.add(Reduce(sizes=sizes, reduced=rank, reductions=_moved(reductions, at), stores=stores))

    def live(self) -> list[int]:
        """The axes whose size is not 1, outermost first."""
        return [axis for axis in self.order if self.shape[axis] != 1]

    def split_lengths(self, axes: Collection[int]) -> list[int] | None:
        """A partial reduction's length along each axis, -1 for all of it."""

        def hint(some: Iterable[int]) -> int:
            return evaluate(self.count(some))

        if hint(self.order) == 0:
            return None
        outwards = self.live()[::-1]
        reduced = [axis for axis in outwards if axis in axes]
        inner = [*itertools.takewhile(lambda axis: axis in axes, outwards)]
        # As with a group's channels in a channels-last image: they are kept apart at first, and fill the vectors.
        is_deferred = bool(inner) and hint(inner) < SHORT and hint(reduced[len(inner) :]) >= 4
        reduced = reduced[len(inner) :] if is_deferred else reduced
        strip = min(hint(itertools.takewhile(lambda axis: axis not in reduced, outwards)), STRIP)
        room, terms = max(PARTIAL_SIZE // strip, LEAST_TERMS), hint(reduced)
        is_shared = hint(outwards) // terms >= ENOUGH_STRIPS * strip and terms * strip <= LONGEST
        if not is_deferred and (is_shared or (is_static(self.count(reduced)) and terms <= 2 * room)):
            return None
        lengths = [1] * len(self.shape)
        for axis in reduced:
            extent = self.shape[axis]
            if not isinstance(extent, int) or extent > room:
                factor = extent if isinstance(extent, int) else math.gcd(*extent.terms.values())
                lengths[axis] = next((n for n in range(room, room // 2, -1) if factor % n == 0), room)
                break
            lengths[axis], room = -1, room // extent
        return lengths


class PendingReduce(NamedTuple):
    """A Reduce kernel that waits for its stores."""

    space: Space
    axes: Collection[int]
    reductions: Sequence[Reduction]

    def store(self, stores: Sequence[Store], in_order: bool = False) -> None:
        order = sorted(self.space.order, key=lambda axis: axis in self.axes)
        sizes = tuple(self.space.shape[axis] for axis in order)
        at = [loop(order.index(axis)) for axis in range(len(order))]
        reductions, stores = _moved(self.reductions, at), moved(stores, at)
        kernel = Reduce(sizes=sizes, reduced=len(self.axes), reductions=reductions, stores=stores, in_order=in_order)
        self.space.plan.add(kernel)

    def saved(self, formulas: Sequence[Expr], stores: Sequence[Store] = ()) -> list[Expr]:
        """Formulas of the accumulators, for later kernels to read. `stores` are made too."""
        views = self.space.reduced(self.axes).scratch(formulas)
        self.store([*stores, *map(View.write_bits, views, formulas)])
        return [view.element() for view in views]

    @property
    def has_rows(self) -> bool:
        """Whether it reduces long rows, and many of them lie one after another."""
        inner = self.space.live()[-2:]
        is_long = all(evaluate(self.space.shape[axis]) >= ROWS for axis in inner)
        return len(inner) == 2 and [*self.axes] == inner[1:] and is_long

    def store_and_sum(self, stores: Sequence[Store], terms: Sequence[Expr]) -> tuple[Space, list[Expr]]:
        """Also sums `terms` down each group of rows, which spares a pass. Returns the groups' space, and the sums."""
        plan, shape, order = self.space.plan, self.space.shape, self.space.order
        row, within, same = self.space.live()[-2], len(shape), identity(len(shape))
        space = Space(plan, replaced(shape, row, ceil_div(shape[row], ROWS)), order)
        sums = space.scratch(terms)
        for part in strip_mined(shape[row], ROWS):
            at = replaced(same, row, loop(row) * part.length + loop(within) + part.start)
            places = (element_at(view, replaced(same, row, loop(row) + part.first)) for view in sums)
            additions = [Store(p, p.only_where(index(within) > 0) + x) for p, x in zip(places, reindex(terms, at))]
            split = Space(plan, (*replaced(shape, row, part.groups), part.length), [*order, within])
            kernel = PendingReduce(split, self.axes, _moved(self.reductions, at))
            kernel.store([*moved(stores, at), *additions], in_order=True)
        return space, [view.element() for view in sums]


def _moved(reductions: Sequence[Reduction], at: Sequence[Affine]) -> tuple[Reduction, ...]:
    return tuple(Reduction(op, *reindex([term], at)) for op, term in reductions)
