"""Greedy non-maximum suppression."""

from dataclasses import dataclass

from tilewright.core.dims import Dim, Shape
from tilewright.core.dtypes import S32, S64
from tilewright.kernels.formula import ALWAYS, Expr, const, size
from tilewright.kernels.steps import Row, Steps, at
from tilewright.primitives.base import pointwise
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.graph import Operand, Value
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.serial.box_grid import MOST_BOXES, Box, BoxGrid
from tilewright.primitives.serial.compaction import Selection
from tilewright.primitives.serial.keys import group_minima, sort_key
from tilewright.primitives.serial.radix import Item, Sorter

BAD_THRESHOLD = "non_max_suppression: iou_threshold: expected 0 or more, got a negative number or NaN"
BAD_COUNT = "non_max_suppression: max_count: expected 0 or more, got a negative number"
_AHEAD = 3  # boxes, to prefetch


@dataclass(eq=False)
class Suppression(Selection):
    """Takes the boxes from the best score down. Each that is not marked is kept, and marks those that it overlaps."""

    name, operands = "non_max_suppression", ("boxes", "scores", "iou_threshold", "score_threshold", "max_count")
    optional = (*Selection.optional, "score_threshold", "max_count")
    boxes: Operand
    scores: Operand
    iou_threshold: Value
    score_threshold: Value | None
    max_count: Value | None
    batch_axes: int = 0  # that come first in both arrays. The boxes broadcast along them

    def check(self, ask: Checker) -> Shape:
        shape, rank = self.boxes.shape, self.batch_axes
        ask.shape("boxes", shape[rank:], (n := shape[rank] if shape[rank:] else 0, 4), "shape (n, 4)")
        ask.at_most(n, MOST_BOXES, "boxes", f"at most {MOST_BOXES} of them", shape)
        ask.shape("scores", self.scores.shape[rank:], (n,), f"shape {(n,)}, one for each box")
        ask.stretches("boxes", shape[:rank], self.scores.shape[:rank])
        for name in self.operands[2:]:
            if (setting := getattr(self, name)) is not None:
                ask.scalar(name, setting, whole=name == "max_count")
        return *self.scores.shape[:rank], n

    def lower(self, plan: Lowering) -> None:
        n, threshold = plan.node.result.shape[-1], plan.read(self.iou_threshold).to(plan.real)
        limit = size(n) if self.max_count is None else plan.read(self.max_count).to(S64)
        plan.refuse(~(threshold >= 0), (), BAD_THRESHOLD)
        if self.max_count is not None:
            plan.refuse(limit < 0, (), BAD_COUNT)

        s, axis = Steps(plan.node.result.shape[:-1], n), self.batch_axes
        keys, takes_part, dst = (s.row(x, axis) for x in (*self._keys(plan), plan.result().element()))
        positions, ranking = s.array(S32, n), s.array(S32, n)  # of the candidates, and their numbers from the best down
        sorter = Sorter(s, keys.formula.dtype, n)

        def item(number: Expr) -> Item:
            return Item.of(keys[positions[number].to(S64)], number)

        def put(rank: Expr, item: Item) -> None:
            ranking[rank] = item.position.to(S32)

        def candidate(number: Expr) -> Box:
            corners = s.row(at(plan.read(self.boxes).to(plan.real), axis, positions[number].to(S64)), axis + 1)
            return Box(*(corners[const(k, S64)] for k in range(4)))

        # A small limit is usually reached among the best few boxes. If it is not, all is done again with more.
        most, kept = s.variable(limit.minimum(size(n))), s.variable(0)
        groups, goes_on = s.variable((most // 48 + 1) * 16), s.variable(most > 0)
        with s.while_(goes_on):
            bound, count = _bound(s, keys, n, groups), s.variable(0)
            with s.loop(n) as i, s.when(takes_part[i] & (keys[i] <= bound)):
                positions[count] = i.to(S32)
                s.set(count, count + 1)
            sorter.sort(count, item, put)
            grid, rank = BoxGrid(s, candidate, count, n, s.variable(threshold)), s.variable(0)
            s.set(kept, 0)
            with s.while_((rank < count) & (kept < most)):
                with s.when(~grid.is_marked(number := s.variable(ranking[rank].to(S64)))):
                    dst[kept] = positions[number].to(S64)
                    s.set(kept, kept + 1)
                    grid.prefetch(ranking[(rank + _AHEAD).minimum(count - 1)].to(S64))
                    grid.mark_overlapping(number)
                s.set(rank, rank + 1)
            s.set(goes_on, (kept < most) & (bound < bound.dtype.limits[1]))
            s.set(groups, groups * 8)
        s.store(plan.extra(0).element(), kept)
        plan.add(s.kernel(cycles=200))

    def _keys(self, plan: Lowering) -> tuple[Expr, Expr]:
        """A box's key, which is least for the best and greatest if it takes no part; and whether it takes part."""
        score = plan.read(self.scores)
        key = sort_key(score, descending=True)
        if self.score_threshold is None:
            return key, ALWAYS
        takes_part = pointwise.binary(score, plan.read(self.score_threshold), "gt", plan.real).ne(0)
        return takes_part.select(key, key.dtype.limits[1]), takes_part


def _bound(s: Steps, keys: Row, length: Dim, groups: Expr) -> Expr:
    """The greatest of the minima of that many groups of keys. About `groups * log(groups)` keys are within it.

    Where that would be a good part of them, it is the greatest key there can be.
    """
    dtype = keys.formula.dtype
    minima, bound = s.array(dtype, length // 16), s.variable(dtype.limits[1], dtype)
    with s.when(groups * 16 <= size(length)):
        group_minima(s, keys, minima, groups, size(length + 1) - groups, groups)
        s.set(bound, dtype.limits[0])
        with s.parallel(groups) as i:
            s.accumulate(bound, "max", minima[i])
    return bound
