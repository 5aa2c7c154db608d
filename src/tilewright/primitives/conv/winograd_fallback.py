"""Computing directly the results whose error by Winograd's method may be too large. Usually there are none."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright.core.desc import Desc
from tilewright.core.dims import Dim, Shape, ceil_div
from tilewright.core.dtypes import F32, S32, U8
from tilewright.kernels.formula import Affine, Expr, Load, accumulator, loop, nodes_of, reindex, size
from tilewright.kernels.plan import Map, Reduce, Reduction, Store, WindowAxis
from tilewright.kernels.view import View
from tilewright.primitives.base.indices import element_at, per_group
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.base.space import PendingReduce, Space

# The stores of a sum, at a position on the result's axes, made only where some conditions hold.
Finish = Callable[[Expr, Sequence[Affine], Sequence[Expr]], Iterable[Store]]


class Direct(NamedTuple):
    """A 3x3 convolution. Its operands are formulas of their own axes, and the source has its channels last."""

    source: Expr
    weights: Expr
    source_shape: Shape
    shape: Shape
    before: Sequence[Dim]
    has_constant_weights: bool

    def recompute(self, plan: Lowering, flags: View, side: int, finish: Finish) -> None:
        """`flags` has a byte for each image, row and column of tiles, and output channel.

        The loops are: image, row of results, column of tiles, output channel, row of taps, input channel. Each result
        of the row has a sum for each column of taps, so that those in the padding are left out afterwards.
        """
        (images, outputs, height, width), inputs, weights = self.shape, self.source_shape[1], self.weights
        if any(load.stride(1) != 1 for load in nodes_of(Load, weights)):
            weights = _with_inputs_last(plan, weights, outputs, inputs, None if self.has_constant_weights else flags)
        along = WindowAxis(1, 4, 1, 1, self.before[0], self.source_shape[2])
        wanted = [per_group(x.element(), (1, side, 1, 1)).ne(0) for x in (_any(plan, flags, (0, 1, 2)), flags)]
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
            stores += finish(functools.reduce(Expr.__add__, parts), [loop(0), loop(3), loop(1), at], conditions)
        sizes = images, height, ceil_div(width, side), outputs, 3, inputs
        kernel = Reduce(sizes=sizes, reduced=2, window_axes=(along,), reductions=(*reductions,), stores=(*stores,))
        plan.add(replace(kernel, is_rare=True))


def _any(plan: Lowering, flags: View, kept: Sequence[int]) -> View:
    """Over the other axes, which stay with size 1."""
    space, axes = Space(plan, flags.shape, range(4)), [axis for axis in range(4) if axis not in kept]
    found = View.new(Desc.dense(space.reduced(axes).shape, U8))
    PendingReduce(space, axes, [Reduction("max", flags.read())]).store([found.write(accumulator(S32))])
    return found


def _with_inputs_last(plan: Lowering, weights: Expr, outputs: Dim, inputs: Dim, flags: View | None) -> Expr:
    """With `flags`, it copies only the filters that will be read."""
    copy = View.new(Desc.dense((outputs, inputs, 3, 3), F32, (0, 2, 3, 1)))
    at = [[loop(0), loop(1), Affine((), row), Affine((), column)] for row in range(3) for column in range(3)]
    stores = [Store.of(*reindex(copy.write(weights), tap)) for tap in at]
    if flags:
        flag = element_at(_any(plan, flags, (3,)), [loop(0)] * 4)
        stores = [Store(place.only_where(flag.ne(0)), value) for place, value in stores]
    plan.add(Map(sizes=(outputs, inputs), stores=tuple(stores), is_rare=flags is not None))
    return copy.element()
