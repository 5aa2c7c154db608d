"""Keeping a NaN or an infinity, a *stray*, out of the sums that it is hidden from.

A hidden term is a product with 0, which is harmless until its other factor is a stray. Where one is noticed, the
micro-kernel gets zeros in place of the strays, and a plain loop adds those that are seen. So every finite sum has the
bits that it has without them, wherever a task starts or ends.
"""

from collections.abc import Callable

from tilewright.core.dtypes import BOOL
from tilewright.cpu.attention.parts import Extent, Gemm, Task, or_else
from tilewright.cpu.codegen.lanes import any_lane
from tilewright.cpu.codegen.point import vectors
from tilewright.cpu.codegen.value import Value
from tilewright.kernels.attention import is_stray, without_strays
from tilewright.kernels.conversion import decode, stored_as
from tilewright.kernels.formula import Expr


def are_in(task: Task, gemm: Gemm, b: Expr, lines: Extent, axis: int) -> Value:
    """Whether `b` has any in these rows or keys, each of which runs along `axis`."""
    e, lanes = task.e, gemm.tile.lanes
    found = [e.constant(0, BOOL, lanes)]
    with e.loop(lines.start, lines.start + lines.count, 1, found) as line:
        for group in task.vectors(task.sizes[axis], lanes, gemm.tile.vectors, found):
            for first, count in group:
                point = task.point({lines.axis: line, axis: first}, axis, lanes, count)
                found[0] |= or_else(point, is_stray(b, gemm.dot.b), 0)
    return any_lane(found[0])


def remove(gemm: Gemm, panels: Value, nbytes: Value) -> None:
    """From a `b` that is staged."""
    e, lanes = panels.emitter, gemm.tile.lanes
    with e.loop(0, nbytes, lanes * gemm.element_bytes) as offset:
        e.store(panels.at(offset), without_strays(e.load(panels.at(offset), stored_as(gemm.dot.b), lanes), gemm.dot.b))


def add_seen(
    task: Task,
    gemm: Gemm,
    b: Expr,
    axis: int,
    summed: Extent,
    kept: Extent,
    pair: Callable[[Value, Value], tuple[Value, Value]],
    sum_at: Callable[[Value, Value], Value],
) -> None:
    """Adds the terms that `remove` took away, where they are not hidden.

    `pair` takes a place among `kept` and one among `summed` to where their PRODUCT and their `a` lie. `sum_at` takes
    the first, and a place on `axis`, to where that sum lies.
    """
    e, dot, lanes, extent = task.e, gemm.dot, gemm.tile.lanes, task.sizes[axis]
    assert task.sees is not None
    with e.loop(0, summed.count) as step:
        line = Extent(summed.axis, summed.start + step, 1)
        with e.when(are_in(task, gemm, b, line, axis)), e.loop(0, kept.count) as place:
            product, a = pair(place, step)
            point = task.point({summed.axis: line.start, kept.axis: kept.start + place})
            point.totals = [e.load(product, dot.acc)]
            with e.when(point.value(task.sees)):
                factor = decode(e.load(a, stored_as(dot.a)), dot.a)
                for [(first, count)] in vectors(e, e.constant(0), extent, lanes, 1, not extent.divisible_by(lanes)):
                    other = task.point({summed.axis: line.start, axis: first}, axis, lanes, count).value(b)
                    old = e.load(sum_at(place, first), dot.acc, lanes)
                    new = is_stray(other, dot.b).select(factor.fma(decode(other, dot.b), old), old)
                    e.store(sum_at(place, first), new)
