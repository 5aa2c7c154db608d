"""The loop along K over panels of B, which loads and works out once what several steps share."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from tilewright.cpu.codegen.args import ArgLoad, Frame
from tilewright.cpu.codegen.emitter import Carried, Emitter
from tilewright.cpu.codegen.point import Point
from tilewright.cpu.codegen.value import Value
from tilewright.cpu.gemm.schedule import RegisterTile
from tilewright.kernels.formula import Expr, Index, nodes_of


def panel_points(
    frame: Frame, tile: RegisterTile, batch: list[Value], n: Value, columns: Value | None, k: Value
) -> list[Point]:
    """The vectors of a panel at step `k`. If only some `columns` exist, a vector beyond them lies on the first."""
    found = []
    for start in range(0, tile.nr, tile.lanes):
        if columns is None:
            first, count = n + start, None
        else:
            first, count = frame.e.assume_multiple((columns > start).select(n + start, n), tile.lanes), columns - start
        found.append(Point(frame, [*batch, first, k], len(batch), tile.lanes, count))
    return found


class KLoop(NamedTuple):
    unroll: int
    period: int = 1  # steps that share a word. Every range starts at a multiple of it.
    group: int = 0  # steps that share a scale, or 0
    multiple: int = 1  # that the length of every range is known to be of

    def groups(self, e: Emitter, start: Value, stop: Value) -> Iterator[tuple[Value, Value]]:
        """Emits the loop over the groups, if there are any, and yields the part of [start, stop) in each."""
        if not self.group:
            yield start, stop
            return
        with e.loop(start // self.group * self.group, stop, self.group) as first:
            yield first.maximum(start), (first + self.group).minimum(stop)

    def steps(
        self, b: Expr, points_at: Callable[[Value], list[Point]], start: Value, stop: Value, carried: Carried
    ) -> Iterator[tuple[list[Point], bool]]:
        """Emits an unrolled loop and then a plain one, within a group. Yields each step's points, and whether it is
        the first of the unrolled loop's body."""
        e, starts = start.emitter, [(point, self._invariants(b, point)) for point in points_at(start)]

        def at(k: Value) -> list[Point]:
            return [replace(p, indices=[*p.indices[:-1], k], values=dict(values), is_step=True) for p, values in starts]

        has_rest = self.multiple % self.unroll != 0
        middle = start + (stop - start & -self.unroll) if has_rest else stop
        with e.loop(start, middle, self.unroll, carried) as first:
            first = e.assume_multiple(first, self.period)
            for number, k in enumerate([first + step for step in range(self.unroll)]):
                yield at(k), number == 0
        if has_rest:
            with e.loop(middle.maximum(start), stop, 1, carried) as k:
                yield at(k), False

    def _invariants(self, b: Expr, point: Point) -> dict[Expr, Value]:
        """The loads that hold for the whole group that `point` is in, such as a zero point's."""

        def holds(place: ArgLoad) -> bool:
            divisors = (term.divisor for term in place.terms if term.axis == len(point.indices) - 1)
            is_plain = not nodes_of(Index, *place.operands) and not nodes_of(ArgLoad, *place.operands)
            return is_plain and all(divisor % self.group == 0 for divisor in divisors)

        return {place: point.value(place) for place in nodes_of(ArgLoad, b) if self.group and holds(place)}
