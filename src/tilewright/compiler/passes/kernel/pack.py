"""Packing a small operand that a Map or a Reduce reads many times with a stride, as a GEMM packs B.

So `y` in `x[:, None] - y`, summed over a few coordinates, is transposed once, and not for each row of `x`.
"""

from dataclasses import replace

from tilewright.compiler.lower import Plan
from tilewright.compiler.passes.kernel.folding import can_fold
from tilewright.compiler.passes.kernel.fusing import MIN_RUN, is_contiguous, is_large, is_plain, is_reused, unit_axis
from tilewright.compiler.passes.kernel.inverse import is_affine
from tilewright.core.desc import Desc
from tilewright.core.dims import evaluate, minimum
from tilewright.kernels.formula import Expr, Load, axes_of, rewrite
from tilewright.kernels.plan import Kernel, Map
from tilewright.kernels.view import View


def pack_operands(plan: Plan) -> Plan:
    return replace(plan, kernels=[each for kernel in plan.kernels for each in _with_copies(kernel)])


def _with_copies(kernel: Kernel) -> list[Kernel]:
    if not (is_plain(kernel) and is_large(kernel)) or any(buffer.is_constant for buffer in kernel.writes()):
        return [kernel]
    # Vectors may run along the result's rows, or else along the reduction.
    for axis in unit_axis(kernel.stores[0].place, kernel.sizes), len(kernel.sizes) - 1 if kernel.reduced else None:
        if axis is None or evaluate(kernel.sizes[axis]) < MIN_RUN:
            continue
        strided = [place for place in kernel.loads() if is_affine(place) and not is_contiguous(place, axis)]
        if all(is_reused(kernel, place) for place in strided):
            copies = [_copy(kernel, place, axis) for place in strided]
            given: dict[Expr, Expr] = {place: copy.stores[0].place for place, copy in zip(strided, copies)}
            return [*copies, kernel.rewritten(lambda formulas: rewrite(formulas, given=given))]  # noqa: B023
    return [kernel]


def _copy(kernel: Kernel, place: Load, inner: int) -> Kernel:
    """If the kernel has no points, it has none either, since `place` may then lie outside its buffer."""
    shape = tuple(extent if axis in axes_of(place) else 1 for axis, extent in enumerate(kernel.sizes))
    packed = View.new(Desc.dense(shape, place.dtype, sorted(range(len(shape)), key=lambda axis: axis == inner)))
    sizes = tuple(extent if axis in axes_of(place) else minimum(extent, 1) for axis, extent in enumerate(kernel.sizes))
    copy = Map(sizes=sizes, stores=(packed.write_bits(place),), ops=kernel.ops[:1])
    packed.buffer.is_constant = can_fold(copy)
    return copy
