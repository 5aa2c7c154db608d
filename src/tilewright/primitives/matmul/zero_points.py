"""Correcting a sum of products for zero points, so that the products are of the integers as they are stored.

    Σ (a - z)(b - y) = Σ ab - z Σ b - y Σ (a - z)

Each sum is over the taps that lie inside, so padding counts as a real zero. It is exact in 32 bits.
"""

import functools

from tilewright.core.dims import ceil_div, evaluate, is_static
from tilewright.core.dtypes import S32
from tilewright.kernels.formula import Affine, Expr, index, loop, reindex, size
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.matmul.dot_operands import DotOperands, Loops


def corrected(plan: Lowering, acc: Expr, loops: Loops, operands: DotOperands) -> Expr:
    a, b = operands.src, operands.weights
    if a.zero is not None:
        weights = b.exact(plan, S32).to(acc.dtype)
        weights = weights if operands.group_scale is None else weights * operands.group_scale
        acc = acc - a.zero.to(acc.dtype) * _sum_inside(plan, weights, loops)
    if b.zero is not None:
        centred = a.exact(plan, S32) if a.zero is None else a.exact(plan, S32) - a.zero.to(S32)
        sums = plan.summed(loops.through_window(centred), loops.sizes, loops.reduced, loops.window_axes)
        acc = acc - b.zero.to(S32) * sums
    return acc


def _sum_inside(plan: Lowering, weights: Expr, loops: Loops) -> Expr:
    """From a table with an entry for each way in which padding can cut a window."""
    window_axes = [along for along in loops.window_axes if along.meets_padding(loops.sizes)]
    if not window_axes:
        return plan.summed(weights, loops.sizes, loops.reduced)
    sizes, inside = list(loops.sizes[:-1]), []
    at: list[Affine | Expr] = [*map(loop, range(loops.kept))]
    for along in window_axes:
        taps = sizes[along.tap]
        reach = (sizes[along.axis] - 1) * along.stride + (taps - 1) * along.dilation + 1
        before, after = (
            1 + evaluate(taps) if not is_static(gap) else 1 + min(max(ceil_div(gap, along.dilation), 0), taps)
            for gap in (along.padding, reach - along.padding - along.extent)
        )
        first, last = along.taps(taps)
        sizes[along.axis], at[along.axis] = before * after, first * after + (size(taps) - last)
        case, tap = index(along.axis), index(along.tap)
        inside.append((tap >= case // after) & (tap < size(taps) - case % after))
    each_tap = plan.summed(weights, loops.sizes, 1)
    table = plan.summed(functools.reduce(Expr.__and__, inside).select(each_tap, 0), tuple(sizes), loops.reduced - 1)
    return reindex([table], at)[0]
