"""Parts of tensors as a recurrent network's kernels name them, and the kernels from one part to another."""

from collections.abc import Sequence
from typing import NamedTuple

from tilewright.core.desc import Desc
from tilewright.core.dims import Dim, Shape
from tilewright.core.dtypes import DType
from tilewright.core.quantized import Quantized
from tilewright.kernels.formula import Affine, Expr, const, reindex
from tilewright.kernels.plan import Map, Store
from tilewright.primitives.base.graph import Operand, Value, stored
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.matmul.dot_operands import Loops
from tilewright.primitives.matmul.matmul import Matmul

Position = Affine | Dim


class Place(NamedTuple):
    """An operand, and where each of its axes stands in a kernel's loops."""

    operand: Operand
    at: Sequence[Affine]

    def read(self, plan: Lowering) -> Expr:
        return plan.read_at(self.operand, self.at).to(plan.real)

    def write(self, plan: Lowering, value: Expr) -> Store:
        if isinstance(self.operand, Quantized):  # with one scale, so that its formula is the same in any loops
            value = plan.node.operation.quantized(plan, value, self.operand)
        view = plan.view(stored(self.operand))
        [place] = reindex([view.element()], self.at)
        return Store(place, view.write(value).value)


def at(operand: Operand, *positions: Position) -> Place:
    return Place(operand, [Affine() + position for position in positions])


def scratch(plan: Lowering, shape: Shape, dtype: DType) -> Value:
    value = Value(shape, dtype)
    plan.views[value] = plan.scratch(Desc.dense(shape, dtype))
    return value


def packable(plan: Lowering, weights: Operand) -> Operand:
    """The same weights, which the first product with them may lay out as it likes: once, and not at every step."""
    values = stored(weights)
    if values in plan.movable or plan.views[values].desc.is_any:
        return weights
    twin = Value(values.shape, values.dtype)
    plan.views[twin] = plan.views[values]
    plan.movable.add(twin)
    if isinstance(weights, Quantized):
        return Quantized(twin, weights.scale, weights.zero_point, group=weights.group)
    return twin


def store(plan: Lowering, sizes: Shape, *stores: tuple[Place, Expr]) -> None:
    plan.add(Map(sizes=sizes, stores=tuple(place.write(plan, value) for place, value in stores)))


def copy(plan: Lowering, sizes: Shape, target: Place, source: Place | None) -> None:
    """Zeros, without a source."""
    store(plan, sizes, (target, source.read(plan) if source else const(0, plan.real)))


def multiply(
    plan: Lowering, sizes: Shape, src: Place, weights: Place, dst: Place, addend: Place | None, reduced: int = 1
) -> None:
    """`dst = src @ weights + addend`. The loops are a batch, then rows, the columns, and those that are summed."""
    product = Matmul(src=src.operand, weights=weights.operand, bias=addend.operand if addend else None)
    product.fpmath = plan.node.operation.fpmath
    if isinstance(dst.operand, Quantized):
        product.dst_scale, product.dst_zero_point = dst.operand.scale, dst.operand.zero_point
    loops = Loops(sizes, 1, reduced, src.at, weights.at, dst.at)
    product.contract(plan, plan.view(stored(dst.operand)), loops, addend.at if addend else ())
