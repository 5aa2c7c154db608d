"""Keeping a NaN or an infinity out of the sums that a mask hides it from.

A hidden term is a product with 0, which is harmless until its other factor is not finite. Where that is noticed, the
micro-kernel gets zeros in place of such factors, and a plain loop adds those that are seen. So every finite sum has the
bits that it has without them, wherever a task starts or ends.
"""

from collections.abc import Callable

from tilewright.core.dtypes import BOOL
from tilewright.cpu.attention.parts import Extent, Gemm, Task
from tilewright.cpu.codegen.point import vectors
from tilewright.cpu.codegen.value import Value
from tilewright.kernels.attention import finite_or_zero, is_nonfinite
from tilewright.kernels.conversion import decode, stored_as
from tilewright.kernels.formula import Expr

_Terms = Callable[[Value, Value], tuple[Value, Value]]  # from M and K to where their PRODUCT and their A lie
_Acc = Callable[[Value, Value], Value]  # from M and N to where their accumulator lies


def are_in(task: Task, gemm: Gemm, b: Expr, lines: Extent, axis: int) -> Value:
    """Whether B has any in these rows or keys, each of which runs along `axis`."""
    e, lanes = task.e, gemm.tile.lanes
    found = [e.constant(0, BOOL, lanes)]
    with e.loop(lines.start, lines.start + lines.size, 1, found) as line:
        for first, count in task.vectors(task.sizes[axis], lanes, gemm.tile.vectors, found):
            point = task.point({lines.axis: line, axis: first}, axis, lanes, count)
            found[0] |= point.value_or(is_nonfinite(b, gemm.dot.b), 0)
    return found[0].any()


def remove(gemm: Gemm, panels: Value, nbytes: Value) -> None:
    """From a packed B."""
    e, lanes = panels.emitter, gemm.tile.lanes
    with e.loop(0, nbytes, lanes * gemm.element_bytes) as offset:
        e.store(panels.at(offset), finite_or_zero(e.load(panels.at(offset), stored_as(gemm.dot.b), lanes), gemm.dot.b))


def add_seen(task: Task, gemm: Gemm, b: Expr, axis: int, k: Extent, m: Extent, terms: _Terms, acc_at: _Acc) -> None:
    """Adds the terms that `remove` took away, where they are not hidden. N runs along `axis`."""
    e, dot, lanes, extent, sees = task.e, gemm.dot, gemm.tile.lanes, task.sizes[axis], task.scores.sees
    assert sees is not None
    with e.loop(0, k.size) as step:
        line = Extent(k.axis, k.start + step, e.constant(1))
        with e.when(are_in(task, gemm, b, line, axis)), e.loop(0, m.size) as row:
            product, a = terms(row, step)
            point = task.point({k.axis: line.start, m.axis: m.start + row})
            point.accs = [e.load(product, dot.acc)]
            with e.when(point.value(sees)):
                factor = decode(e.load(a, stored_as(dot.a)), dot.a)
                for [(first, count)] in vectors(e, e.constant(0), extent, lanes, 1, not extent.divisible_by(lanes)):
                    other = task.point({k.axis: line.start, axis: first}, axis, lanes, count).value(b)
                    old = e.load(acc_at(row, first), dot.acc, lanes)
                    new = is_nonfinite(other, dot.b).select(factor.fma(decode(other, dot.b), old), old)
                    e.store(acc_at(row, first), new)
