"""What matmul, inner product and convolution share: a sum of products, then scales, bias and post-ops."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tilewright.core.dims import Shape, ceil_div, evaluate, product
from tilewright.core.dtypes import F32, S32, S64, DType
from tilewright.core.quantized import Quantized
from tilewright.kernels.formula import Affine, Expr, axes_of, loop, reindex, rewrite, total
from tilewright.kernels.loops import rearranged
from tilewright.kernels.plan import Contract, Fold, Slide, Store, moved
from tilewright.kernels.view import View
from tilewright.primitives import pointwise
from tilewright.primitives.graph import Operand, is_integral, stored
from tilewright.primitives.lowering import Lowering
from tilewright.primitives.operation import Operation, first_type


class Loops(NamedTuple):
    """A Contract's loops, and where each tensor's axes stand in them."""

    sizes: Shape
    batches: int
    reduced: int
    src: Sequence[Affine]
    weights: Sequence[Affine]
    dst: Sequence[Affine]
    slides: tuple[Slide, ...] = ()

    @property
    def kept(self) -> int:
        return len(self.sizes) - self.reduced


class Factors(NamedTuple):
    """Formulas of the operands' own axes, and the scales, as formulas of the loops, that wait until after the sum."""

    src: Expr
    weights: Expr
    scales: list[Expr]


@dataclass(eq=False, kw_only=True)
class Contraction(Operation):
    operands = ("src", "weights", "bias")
    src: Operand
    weights: Operand
    bias: Operand | None

    def result_type(self) -> DType:
        if is_integral(self.src) and is_integral(self.weights):
            if isinstance(self.bias, Quantized):
                return F32
            return S64 if S64 in (stored(self.src).dtype, stored(self.weights).dtype) else S32
        return F32 if is_integral(self.src) else first_type(self.src)

    def prefer_panels(self, plan: Lowering, column: int, order: Sequence[int]) -> None:
        """Weights of layout "any" arrive packed. `order` has their axes as the loops take them."""
        columns = evaluate(self.weights.shape[column])
        panels = plan.panels(stored(self.src).dtype, stored(self.weights).dtype, columns)
        plan.prefer(self.weights, order, ((column, panels.width),))

    def factors(self, plan: Lowering, loops: Loops) -> Factors:
        sliding = {slide.axis for slide in loops.slides if slide.meets_padding(loops.sizes)}
        formulas, scales = [], []
        for operand, at in ((self.src, loops.src), (self.weights, loops.weights)):
            formula = plan.centred(operand)
            if isinstance(operand, Quantized):
                [scale] = reindex([plan.parameter(operand, operand.scale).to(plan.real)], at)
                if all(axis < loops.kept and axis not in sliding for axis in axes_of(scale)):
                    scales.append(scale)
                else:
                    formula = plan.read(operand)
            formulas.append(formula)
        common = pointwise.common_type(formulas[0], formulas[1], plan.real)
        return Factors(formulas[0].to(common), formulas[1].to(common), scales)

    def stores(self, plan: Lowering, dst: View, loops: Loops, factors: Factors, bias: Expr | None) -> tuple[Store, ...]:
        """`bias` is a formula of the result's axes."""
        summed = total(plan.real if factors.scales else factors.src.dtype)
        value = summed if bias is None else pointwise.binary(summed, bias, "add", plan.real)
        stores = moved(self.finish(plan, dst, value), loops.dst)
        if not factors.scales:
            return stores
        scaled = total(factors.src.dtype).to(plan.real) * functools.reduce(Expr.__mul__, factors.scales)
        return tuple(Store(*rewrite(store, lambda node: scaled if node is summed else node)) for store in stores)

    def contract(self, plan: Lowering, dst: View, loops: Loops, bias: Expr | None) -> None:
        factors = self.factors(plan, loops)
        stores = self.stores(plan, dst, loops, factors, bias)
        [a], [b] = reindex([factors.src], loops.src), reindex([factors.weights], loops.weights)

        def kernel(a: Expr) -> Contract:
            shape = {"sizes": loops.sizes, "batches": loops.batches, "reduced": loops.reduced, "slides": loops.slides}
            return Contract(folds=(Fold("sum", a * b),), stores=stores, **shape)  # type: ignore[arg-type]

        depth = len(loops.sizes) - 1
        has_taps = product(loops.sizes[loops.kept : depth]) != 1 or any(
            s.meets_padding(loops.sizes) for s in loops.slides
        )
        if a.op == b.op == "load" and not has_taps and (turned := _transposed(plan, kernel(a))):
            plan.add(turned)
        elif _is_ready(a, loops):
            plan.add(kernel(a))
        elif has_taps:
            order = sorted(range(len(loops.src)), key=lambda axis: depth in dict(loops.src[axis].factors))
            plan.add(kernel(reindex([plan.stash(factors.src, self.src.shape, a.dtype, order).read()], loops.src)[0]))
        else:
            plan.add(kernel(plan.stash(a, loops.sizes, a.dtype).read()))


def _is_ready(a: Expr, loops: Loops) -> bool:
    """Whether the left operand can be read where it lies: no arithmetic, and no cache line fetched for one element."""
    depth = len(loops.sizes) - 1
    if a.op != "load" or axes_of(a.operands[0]) or any(a.detail.divisors(axis) for axis in range(len(loops.sizes))):
        return False
    return a.detail.stride(depth) == 1 or loops.sizes[depth] == 1 or evaluate(loops.sizes[loops.kept - 1]) <= 16


def _transposed(plan: Lowering, kernel: Contract) -> Contract | None:
    """With the operands' roles swapped, if that is cheaper: vectors then run along the result's contiguous rows."""
    batches, column, rank = kernel.batches, kernel.column, len(kernel.sizes)
    groups = [range(batches), range(batches, column), [column], range(kernel.kept, rank)]
    kernel, (batches, rows, _, _) = rearranged(kernel, groups, [0, 1, 1, 1])
    last_row, column, depth = batches + rows - 1, batches + rows, batches + rows + 1
    place = kernel.stores[0].place.detail
    if (
        kernel.reduced > 1
        or place.stride(column) == 1
        or place.stride(last_row) != 1
        or kernel.b.detail.divisors(depth)
    ):
        return None
    if axes_of(kernel.b.operands[0]):
        return None

    def waste(axis: int) -> float:
        count = max(evaluate(kernel.sizes[axis]), 1)
        width = plan.panels(kernel.a.dtype, kernel.a.dtype, count).width
        return float(ceil_div(count, width) * width / count)

    # In multiply-adds for each element of the result: storing it alone costs about as much as 32.
    products = evaluate(kernel.sizes[depth])
    if products * waste(last_row) > products * waste(column) + 32:
        return None
    at = [loop(column if axis == last_row else last_row if axis == column else axis) for axis in range(depth + 1)]
    sizes = (*kernel.sizes[:last_row], kernel.sizes[column], kernel.sizes[last_row], kernel.sizes[depth])
    swapped = replace(kernel, folds=(Fold("sum", kernel.b * kernel.a),))
    return swapped.rewritten(lambda formulas: reindex(formulas, at), sizes=sizes, batches=last_row)
