"""Greedy non-maximum suppression."""

from dataclasses import dataclass

from tilewright.core.dims import Shape
from tilewright.core.dtypes import BOOL, S64
from tilewright.kernels.formula import Expr, size
from tilewright.kernels.steps import Steps
from tilewright.primitives.base import pointwise
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.graph import Operand, Value
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.serial.box_grid import MOST_BOXES, Box, BoxGrid
from tilewright.primitives.serial.compaction import Selection
from tilewright.primitives.serial.keys import sort_key
from tilewright.primitives.serial.merging import Item, Items

BAD_THRESHOLD = "non_max_suppression: iou_threshold: expected 0 or more, got a negative number or NaN"
BAD_COUNT = "non_max_suppression: max_count: expected 0 or more, got a negative number"


@dataclass(eq=False)
class Suppression(Selection):
    name, operands = "non_max_suppression", ("boxes", "scores", "iou_threshold", "score_threshold", "max_count")
    optional = (*Selection.optional, "score_threshold", "max_count")
    boxes: Operand
    scores: Operand
    iou_threshold: Value
    score_threshold: Value | None
    max_count: Value | None

    def check(self, ask: Checker) -> Shape:
        shape = self.boxes.shape
        ask.shape("boxes", shape, (shape[0] if shape else 0, 4), "shape (n, 4)")
        ask.at_most(shape[0], MOST_BOXES, "boxes", f"at most {MOST_BOXES} of them", shape)
        ask.shape("scores", self.scores.shape, shape[:1], f"shape {shape[:1]}, one for each box")
        for name in self.operands[2:]:
            if (setting := getattr(self, name)) is not None:
                ask.scalar(name, setting, whole=name == "max_count")
        return shape[:1]

    def lower(self, plan: Lowering) -> None:
        [n], threshold = plan.node.result.shape, plan.read(self.iou_threshold).to(plan.real)
        limit = size(n) if self.max_count is None else plan.read(self.max_count).to(S64)
        plan.refuse(~(threshold >= 0), (), BAD_THRESHOLD)
        if self.max_count is not None:
            plan.refuse(limit < 0, (), BAD_COUNT)

        s, dst = Steps((), n), plan.result().element()
        items, count = self._ranked(plan, s)
        most, turn, kept = s.variable(limit.minimum(count)), s.variable(0), s.variable(0)
        grid = BoxGrid(s, s.variable(threshold), most, n)
        with s.while_((turn < count) & (kept < most)):
            position = items[turn].position
            corners = (plan.read_at(self.boxes, [position, position.lift(number)]) for number in range(4))
            box, is_clear = Box(*(s.variable(x.to(plan.real)) for x in corners)), s.variable(True, BOOL)
            with s.when(box.is_proper):
                grid.search(box, is_clear)
                with s.when(is_clear):
                    grid.add(box)
            s.row(dst, 0)[kept] = position
            s.set(kept, kept + is_clear.to(S64))
            s.set(turn, turn + 1)
        s.store(plan.extra(0).element(), kept)
        plan.add(s.kernel(cycles=300))

    def _ranked(self, plan: Lowering, s: Steps) -> tuple[Items, Expr]:
        """The boxes that take part, best first, and their number."""
        [n], score = plan.node.result.shape, plan.read(self.scores)
        keys = s.row(sort_key(score, descending=True), 0)
        items, count = Items(s, keys.formula.dtype, n), s.variable(n if self.score_threshold is None else 0)
        if self.score_threshold is None:
            with s.parallel(n) as i:
                items[i] = Item.of(keys[i], i)
        else:
            passes = s.row(pointwise.binary(score, plan.read(self.score_threshold), "gt", plan.real).ne(0), 0)
            with s.loop(n) as i, s.when(passes[i]):
                items[count] = Item.of(keys[i], i)
                s.set(count, count + 1)
        items.sort(count)
        return items, count
