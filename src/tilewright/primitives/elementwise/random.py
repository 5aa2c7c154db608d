"""Random numbers from dropout's stream. Each is a formula of its own position, so it fuses as any formula does."""

import math
from dataclasses import dataclass
from typing import Any

from tilewright.core.desc import Desc
from tilewright.core.dims import Shape
from tilewright.core.dtypes import BF16, F16, F32, F64, S32, S64, DType
from tilewright.kernels import functions
from tilewright.kernels.formula import Expr
from tilewright.kernels.plan import RUN
from tilewright.kernels.view import View
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.graph import Value
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.base.operation import Operation, Pointwise
from tilewright.primitives.base.stochastic import pair_of, row_major_index

_LOST_BITS = {BF16: 16, F16: 13}  # of an f32's mantissa
_LOW_BITS_STREAM = 2  # counters that dropout never uses


@dataclass(eq=False)
class _Random(Pointwise):
    operands = ("random_seed", "offset")  # `seed` is that of stochastic rounding
    shape: Any
    random_seed: Value
    offset: Value

    def check(self, ask: Checker) -> Shape:
        ask.scalar("seed", self.random_seed, whole=True)
        ask.scalar("offset", self.offset, whole=True)
        self.shape = shape = ask.sizes("shape", self.shape)
        for size in shape:
            ask.at_most(0, size, "shape", "sizes that are not negative", shape)
        return shape

    def check_result(self, ask: Checker, result: Value) -> None:
        ask.choice("dtype", result.dtype, (F32, F64, BF16, F16))

    def lower(self, plan: Lowering) -> None:
        number, seed, offset = row_major_index(self.shape), plan.read(self.random_seed), plan.read(self.offset)
        words = pair_of(number, seed, offset)
        if plan.real is F64:
            further = pair_of(number, seed, offset, _LOW_BITS_STREAM)
            fractions = [(high << 21 | low >> 11).to(F64) * 2.0**-53 for high, low in zip(words, further)]
        else:
            fractions = [(word >> 8).to(S32).to(F32) * 2.0**-24 for word in words]
        self.store_result(plan, plan.result(), self.formula(plan, (number & 1).eq(0), *fractions))


@dataclass(eq=False)
class RandomUniform(_Random):
    name = "random_uniform"

    def formula(self, plan: Lowering, *operands: Expr) -> Expr:
        is_even, first, second = operands
        fraction, lost = is_even.select(first, second), _LOST_BITS.get(plan.node.result.dtype)
        return (fraction.bitcast(S32) & -1 << lost).bitcast(F32) if lost else fraction  # rounding up could give 1


@dataclass(eq=False)
class RandomNormal(_Random):
    name = "random_normal"

    def formula(self, plan: Lowering, *operands: Expr) -> Expr:
        """The Box-Muller transform: two neighbours are the coordinates of one point."""
        is_even, first, second = operands
        radius, angle = (functions.log(1 - first) * -2).sqrt(), second * math.tau
        return radius * is_even.select(functions.cos(angle), functions.sin(angle))


@dataclass(eq=False)
class Draw(Operation):
    """For a framework whose generator is hidden, three s64 that differ each time that it runs.

    They are the program's earlier runs, a word of the system's entropy, and this run's earlier draws.
    """

    name, operands = "draw", ()

    def check(self, ask: Checker) -> Shape:
        return (3,)

    def result_type(self) -> DType:
        return S64

    def lower(self, plan: Lowering) -> None:
        words = View(RUN, Desc.dense((3,), S64))
        draws = words.restrided((), (), 2)
        plan.add_map((3,), plan.result().write(words.read()))
        plan.add_map((), draws.write(draws.read() + 1))
