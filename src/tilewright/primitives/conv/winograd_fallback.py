"""Computing directly the results that Winograd's method has left in doubt. Where there are none, it only looks."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tilewright.core.desc import Desc
from tilewright.core.dims import Dim, Shape, ceil_div
from tilewright.core.dtypes import F32, S32, U8
from tilewright.kernels.formula import Affine, Expr, Load, Term, accumulator, load, loop, nodes_of, reindex, size
from tilewright.kernels.plan import Map, Reduce, Reduction, Store, WindowAxis
from tilewright.kernels.view import View
from tilewright.primitives.base.lowering import Lowering

# The stores of a sum, at a position on the result's axes, made only where some conditions hold.
Finish = Callable[[Expr, Sequence[Affine], Sequence[Expr]], Iterable[Store]]


class Direct(NamedTuple):
    """A 3x3 convolution. Its operands are formulas of their own axes, and the source has its channels last."""

    source: Expr
    weights: Expr
    source_shape: Shape
    shape: Shape
    before: Sequence[Dim]
    has_steady_weights: bool

    def repair(self, plan: Lowering, doubts: View, side: int, finish: Finish) -> None:
        """`doubts` has a byte for each image, row and column of tiles, and output channel.

        The loops are: image, row of results, column of tiles, output channel, row of taps, input channel. Each result
        of the row has a sum for each column of taps, so that those in the padding are left out afterwards.
        """
        (images, outputs, height, width), inputs, weights = self.shape, self.source_shape[1], self.weights
        if any(place.stride(1) != 1 for place in nodes_of(Load, weights)):
            weights = _with_inputs_last(plan, weights, outputs, inputs, None if self.has_steady_weights else doubts)
        along = WindowAxis(1, 4, 1, 1, self.before[0], self.source_shape[2])
        wanted = [_of_rows(flags, side) for flags in (_any(plan, doubts, (0, 1, 2)), doubts)]
        reductions, stores = list[Reduction](), list[Store]()
        for column in range(side):
            at, parts = loop(2) * side + column, []
            for tap in range(3):
                position = (loop(2) * side + (column + tap - self.before[1])).formula
                clamped = position.clamp(0, size(self.source_shape[3] - 1))
                [x] = reindex([self.source], [loop(0), loop(5), along.position, clamped])
                [w] = reindex([weights], [loop(3), loop(5), loop(4), Affine((), tap)])
                parts.append(clamped.eq(position).select(accumulator(F32, len(reductions)), 0))
                reductions.append(Reduction("sum", x * w))
            conditions = [*wanted, at.formula < size(width)]
            stores += finish(functools.reduce(operator.add, parts), [loop(0), loop(3), loop(1), at], conditions)
        sizes = images, height, ceil_div(width, side), outputs, 3, inputs
        plan.add(
            Reduce(
                sizes=sizes,
                reduced=2,
                window_axes=(along,),
                reductions=tuple(reductions),
                stores=tuple(stores),
                is_rare=True,
            )
        )


def _of_rows(flags: View, side: int) -> Expr:
    """Read by a row of results, in place of a row of tiles."""
    node = flags.element()
    buffer, offset, terms = node.buffer, node.offset, node.terms
    return load(U8, buffer, offset, (Term(axis, side if axis == 1 else 1, stride) for axis, _, stride in terms)).ne(0)


def _any(plan: Lowering, doubts: View, kept: Sequence[int]) -> View:
    """Over the other axes, which stay with size 1."""
    order = [*kept, *(axis for axis in range(4) if axis not in kept)]
    found = View.new(Desc.dense(tuple(n if axis in kept else 1 for axis, n in enumerate(doubts.shape)), U8))
    term, *store = reindex(
        [doubts.read(), *found.write(accumulator(S32))], [loop(order.index(axis)) for axis in range(4)]
    )
    sizes = tuple(doubts.shape[axis] for axis in order)
    plan.add(
        Reduce(sizes=sizes, reduced=4 - len(kept), reductions=(Reduction("max", term),), stores=(Store.of(*store),))
    )
    return found


def _with_inputs_last(plan: Lowering, weights: Expr, outputs: Dim, inputs: Dim, doubts: View | None) -> Expr:
    """With `doubts`, it copies only the filters that will be read."""
    copy = View.new(Desc.dense((outputs, inputs, 3, 3), F32, (0, 2, 3, 1)))
    at = [[loop(0), loop(1), Affine((), row), Affine((), column)] for row in range(3) for column in range(3)]
    stores = [Store.of(*reindex(copy.write(weights), tap)) for tap in at]
    if doubts:
        [flag] = reindex([_any(plan, doubts, (3,)).element()], [loop(0)] * 4)
        stores = [Store(place.only_where(flag.ne(0)), value) for place, value in stores]
    plan.add(Map(sizes=(outputs, inputs), stores=tuple(stores), is_rare=doubts is not None))
    return copy.element()
