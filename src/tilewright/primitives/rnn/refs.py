"""References to parts of tensors, and the kernels that copy and multiply those."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright.core.desc import Desc
from tilewright.core.dims import Dim, Shape
from tilewright.core.dtypes import DType
from tilewright.core.quantized import Quantized
from tilewright.kernels.formula import Affine, Expr, const
from tilewright.kernels.plan import Store
from tilewright.primitives.base.graph import Operand, Value, stored
from tilewright.primitives.base.indices import element_at
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.matmul.dot_operands import Loops
from tilewright.primitives.matmul.matmul import Matmul

Position = Affine | Dim


class Ref(NamedTuple):
    """An operand, and where each of its axes stands in a kernel's loops."""

    operand: Operand
    at: Sequence[Affine]

    def read(self, plan: Lowering) -> Expr:
        return plan.read_at(self.operand, self.at).to(plan.real)

    def write(self, plan: Lowering, value: Expr) -> Store:
        if isinstance(self.operand, Quantized):  # with one scale, so that its formula is the same in any loops
            value = plan.node.operation.quantized(plan, value, self.operand)
        view = plan.view(stored(self.operand))
        return Store(element_at(view, self.at), view.write(value).value)


def at(operand: Operand, *positions: Position) -> Ref:
    return Ref(operand, [Affine() + position for position in positions])


def scratch(plan: Lowering, shape: Shape, dtype: DType) -> Value:
    value = Value(shape, dtype)
    plan.views[value] = plan.scratch(Desc.dense(shape, dtype))
    return value


def packable(plan: Lowering, weights: Operand) -> Operand:
    """The same weights, which the first product with them may lay out as it likes: once, and not at every step."""
    values = stored(weights)
    if values in plan.movable or plan.views[values].desc.is_any:
        return weights
    alias = Value(values.shape, values.dtype)
    plan.views[alias] = plan.views[values]
    plan.movable.add(alias)
    return replace(weights, values=alias) if isinstance(weights, Quantized) else alias


def store(plan: Lowering, sizes: Shape, *stores: tuple[Ref, Expr]) -> None:
    plan.add_map(sizes, *(target.write(plan, value) for target, value in stores))


def copy(plan: Lowering, sizes: Shape, target: Ref, source: Ref | None) -> None:
    """Zeros, without a source."""
    store(plan, sizes, (target, source.read(plan) if source else const(0, plan.real)))


def multiply(
    plan: Lowering, sizes: Shape, src: Ref, weights: Ref, dst: Ref, addend: Ref | None, reduced: int = 1
) -> None:
    """`dst = src @ weights + addend`. The loops are a batch, then those of M, N and K."""
    product = Matmul(src=src.operand, weights=weights.operand, bias=addend.operand if addend else None)
    product.fpmath = plan.node.operation.fpmath
    if isinstance(dst.operand, Quantized):
        product.dst_scale, product.dst_zero_point = dst.operand.scale, dst.operand.zero_point
    loops = Loops(sizes, 1, reduced, src.at, weights.at, dst.at)
    product.contract(plan, plan.view(stored(dst.operand)), loops, addend.at if addend else ())
