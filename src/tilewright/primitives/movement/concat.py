"""Joining arrays along an axis."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.core.dims import Dim, Shape
from tilewright.core.dtypes import DType
from tilewright.kernels.formula import accumulator, loop, rewrite
from tilewright.kernels.plan import Map, Store, moved
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.graph import Operand, Value
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.base.operation import Operation, first_type
from tilewright.primitives.base.tape import Gradients, Tape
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
        for place, src in enumerate(self.srcs):
            wanted = (*first[:axis], *src.shape[axis : axis + 1], *first[axis + 1 :])
            expected = f"the shape of srcs[0], {first}, except on axis {axis}"
            if len(src.shape) != len(first):
                raise ask.error(f"srcs[{place}]", expected, src.shape)
            ask.shape(f"srcs[{place}]", src.shape, wanted, expected)
        *_, end = self._starts()
        return (*first[:axis], end, *first[axis + 1 :])

    def result_type(self) -> DType:
        return first_type(*self.srcs)

    def lower(self, plan: Lowering) -> None:
        dst = plan.result(like=self.srcs)
        for src, start in zip(self.srcs, self._starts()):
            value = plan.read(src)
            stand_in = accumulator(value.dtype)  # for the value, which is a formula of its own axes already
            at = [loop(axis) + (start if axis == self.axis else 0) for axis in range(dst.desc.ndim)]
            stores = moved(self.finish(plan, dst, stand_in), at)
            stores = tuple(Store.of(*rewrite(store, given={stand_in: value})) for store in stores)
            plan.add(Map(sizes=src.shape, stores=stores))

    def gradient(self, tape: Tape, diff: Value) -> Gradients:
        spans = (Span(start, src.shape[self.axis], 1) for src, start in zip(self.srcs, self._starts()))
        whole = [Span(0, extent, 1) for extent in diff.shape]
        return {"srcs": tuple(tape(Slice(diff, (*whole[: self.axis], s, *whole[self.axis + 1 :]))) for s in spans)}

    def _starts(self) -> Iterator[Dim]:
        """Where each source starts, and then where the last ends."""
        return itertools.accumulate((src.shape[self.axis] for src in self.srcs), initial=0)
