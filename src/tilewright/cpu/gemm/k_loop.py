"""Going down the depth of `b`, so that what several steps share is loaded and worked out once."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from tilewright.cpu.codegen.emitter import Carried, Emitter
from tilewright.cpu.codegen.point import Point
from tilewright.cpu.codegen.value import Value
from tilewright.cpu.gemm import k_packed
from tilewright.kernels.formula import Access, Expr, Index, nodes_of


class KLoop(NamedTuple):
    unroll: int
    period: int = 1  # steps that share a word. Every range starts at a multiple of it.
    group: int = 0  # steps that share a scale, or 0

    @staticmethod
    def of(b: Expr, scale: Expr | None, depth: int, unroll: int) -> "KLoop":
        places, period = nodes_of(Access, *([] if scale is None else [scale])), k_packed.period(b, depth)
        return KLoop(max(unroll, period), period, math.gcd(*(n for place in places for n in place.divisors(depth))))

    def groups(self, e: Emitter, start: Value, stop: Value) -> Iterator[tuple[Value, Value]]:
        """Emits the loop over the groups, if there are any, and yields the part of [start, stop) in each."""
        if not self.group:
            yield start, stop
            return
        with e.loop(start // self.group * self.group, stop, self.group) as first:
            yield first.maximum(start), (first + self.group).minimum(stop)

    def steps(self, e: Emitter, start: Value, stop: Value, carried: Carried | None = None) -> Iterator[list[Value]]:
        """Emits an unrolled loop and then a plain one, and yields the depths in each one's body."""
        middle = start + (stop - start & -self.unroll)
        with e.loop(start, middle, self.unroll, carried) as depth:
            depth.multiple = self.period
            yield [depth + step for step in range(self.unroll)]
        if self.unroll > 1:
            with e.loop(middle.maximum(start), stop, 1, carried) as depth:
                yield [depth]

    def steady(self, b: Expr, point: Point) -> dict[Expr, Value]:
        """The loads that hold for the whole group that `point` is in, such as a zero point's."""
        depth = len(point.indices) - 1

        def holds(place: Expr) -> bool:
            divisors = [term.divisor for term in place.terms if term.axis == depth]
            return all(n % self.group == 0 for n in divisors) and not nodes_of(Index, *place.operands)

        places = nodes_of(Access, b) if self.group else []
        return {place: point.value(place) for place in places if holds(place) and len(nodes_of(Access, place)) == 1}
