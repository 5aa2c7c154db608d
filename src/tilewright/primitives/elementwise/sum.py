"""The sum of several arrays, each times a number."""

from dataclasses import dataclass
from typing import Any

from tilewright.core.dims import Shape
from tilewright.core.dtypes import DType
from tilewright.primitives.base import pointwise
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.graph import Operand, Value
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.base.operation import Gradients, Operation, Tape, first_type
from tilewright.primitives.elementwise.eltwise import scaled

STREAMS = 16  # sources that one kernel reads; with more, addresses spill and prefetching fails


@dataclass(eq=False)
class Sum(Operation):
    name, operands, variadic = "sum", ("srcs",), ("srcs",)
    srcs: tuple[Operand, ...]
    scales: Any = None

    def check(self, ask: Checker) -> Shape:
        shape, scales = self.srcs[0].shape, (1,) * len(self.srcs) if self.scales is None else self.scales
        for number, src in enumerate(self.srcs):
            ask.shape(f"srcs[{number}]", src.shape, shape, f"the shape of srcs[0], {shape}")
        if not isinstance(scales, tuple | list) or len(scales) != len(self.srcs):
            raise ask.error("scales", f"a list of {len(self.srcs)} numbers, one for each of srcs", scales)
        self.scales = tuple(ask.number("scales", scale) for scale in scales)
        return shape

    def result_type(self) -> DType:
        return first_type(*self.srcs)

    def lower(self, plan: Lowering) -> None:
        dst = plan.result(like=self.srcs)
        pairs = zip(map(plan.read, self.srcs), self.scales)
        value, *terms = (x if c == 1 else pointwise.eltwise(x, "linear", c, 0, plan.real) for x, c in pairs)
        for count, term in enumerate(terms, 1):
            if count % STREAMS == 0:
                value = plan.stash(value, dst.shape, value.dtype, dst.desc.order).read()
            value = pointwise.binary(value, term, "add", plan.real)
        self.store_result(plan, dst, value)

    def gradient(self, tape: Tape, diff: Value) -> Gradients:
        return {"srcs": tuple(scaled(tape, diff, scale, src) for src, scale in zip(self.srcs, self.scales))}
