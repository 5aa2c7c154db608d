"""Joining arrays along an axis."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.core.dims import Dim, Shape
from tilewright.core.dtypes import DType
from tilewright.kernels.formula import loop
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.graph import Operand, Value
from tilewright.primitives.base.indices import identity, replaced
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.base.operation import Gradients, Operation, Tape, first_type
from tilewright.primitives.movement.indexing import Span
from tilewright.primitives.movement.views import Slice


@dataclass(eq=False)
class Concat(Operation):
    """One Map for each source."""

    name, operands, variadic = "concat", ("srcs",), ("srcs",)
    srcs: tuple[Operand, ...]
    axis: int

    def check(self, ask: Checker) -> Shape:
        first = self.srcs[0].shape
        self.axis = axis = ask.axis(self.axis, len(first))
        for number, src in enumerate(self.srcs):
            wanted = replaced(first, axis, src.shape[axis]) if len(src.shape) == len(first) else first
            ask.shape(f"srcs[{number}]", src.shape, wanted, f"the shape of srcs[0], {first}, except on axis {axis}")
        *_, end = self._starts()
        return replaced(first, axis, end)

    def result_type(self) -> DType:
        return first_type(*self.srcs)

    def lower(self, plan: Lowering) -> None:
        dst = plan.result(like=self.srcs)
        for src, start in zip(self.srcs, self._starts()):
            at = replaced(identity(dst.desc.ndim), self.axis, loop(self.axis) + start)
            plan.add_map(src.shape, *self.finish_at(plan, dst, plan.read(src), at))

    def gradient(self, tape: Tape, diff: Value) -> Gradients:
        spans = (Span(start, src.shape[self.axis], 1) for src, start in zip(self.srcs, self._starts()))
        whole = [Span(0, extent, 1) for extent in diff.shape]
        return {"srcs": tuple(tape(Slice(diff, replaced(whole, self.axis, span))) for span in spans)}

    def _starts(self) -> Iterator[Dim]:
        """Where each source starts, and then where the last ends."""
        return itertools.accumulate((src.shape[self.axis] for src in self.srcs), initial=0)
