"""What matmul, inner product and convolution share: a sum of products, then scales, bias and post-ops."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from tilewright.core.desc import Desc
from tilewright.core.dims import Dim, ceil_div, evaluate, product
from tilewright.core.dtypes import F32, S32, S64, UNPACKED, DType
from tilewright.core.quantized import Quantized
from tilewright.kernels.formula import Affine, Expr, Load, accumulator, axes_of, index, loop, masked, reindex, size
from tilewright.kernels.loops import with_axes_merged
from tilewright.kernels.plan import Contract, Dot, Reduction, Store
from tilewright.kernels.view import View
from tilewright.primitives.base import pointwise
from tilewright.primitives.base.graph import Operand, Value, is_integral, stored
from tilewright.primitives.base.indices import element_at, varying
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.base.operation import Gradients, Operation, Tape, float_type
from tilewright.primitives.matmul import zero_points
from tilewright.primitives.matmul.dot_operands import DotOperands, Loops, choose_dot
from tilewright.primitives.matmul.padded_rows import with_padded_rows

_SHORT_SEGMENT = 8  # steps of K
_LEAST_READS, _LEAST_M = 6, 64
_LONG_ROW = 16  # elements, from which a mask for its padding would slow a copy


@dataclass(eq=False, kw_only=True)
class Contraction(Operation):
    operands: ClassVar[tuple[str, ...]] = ("src", "weights", "bias")
    divides_exactly = False
    src: Operand
    weights: Operand
    bias: Operand | None

    def result_type(self) -> DType:
        if is_integral(self.src) and is_integral(self.weights):
            if isinstance(self.bias, Quantized):
                return F32
            return S64 if S64 in (stored(self.src).dtype, stored(self.weights).dtype) else S32
        return float_type(self.src)

    def wraps(self, dtype: DType) -> bool:
        """Whether the sum may wrap in 32 bits, as in oneDNN and NumPy, since a result of this type is no more."""
        operands = filter(None, (self.src, self.weights, self.bias))
        is_plain = self.is_bare and all(is_integral(x) and stored(x).dtype is not S64 for x in operands)
        return is_plain and (dtype is S32 or (self.casts_as_numpy and dtype is not S64))

    def recorded(self, tape: Tape, **operations: Operation) -> Gradients:
        """Each operand's gradient, straight in that operand's type."""
        operands = {name: operand for name in operations if isinstance(operand := getattr(self, name), Value)}
        return {name: tape(operations[name], x.dtype) for name, x in operands.items() if x.dtype.is_float}

    def stores(
        self, plan: Lowering, dst: View, loops: Loops, chosen: DotOperands, bias_at: Sequence[Affine]
    ) -> tuple[Store, ...]:
        """The bias is broadcast to axes that stand at `bias_at` in the loops."""
        value = accumulator(chosen.dot.acc if chosen.group_scale is None else plan.real)
        value = zero_points.corrected(plan, value, loops, chosen)
        bias = None if self.bias is None else plan.read_at(self.bias, bias_at)
        scales = [x.scale for x in (chosen.src, chosen.weights) if x.scale is not None]
        are_integers = all(scale.op == "convert" and not scale.operands[0].dtype.is_float for scale in scales)
        if are_integers and not (value.dtype.is_float or dst.dtype.is_float):  # it stays exact
            for x in chosen.src, chosen.weights:
                if x.scale is not None and not _has_unit_scale(plan, x.operand):  # it would take 64 bits
                    value = pointwise.binary(value, x.scale.operands[0], "mul", plan.real)
            scales = []
        if scales:
            value, scale = value.to(plan.real), functools.reduce(Expr.__mul__, scales)
            value = value * scale if bias is None else value.fma(scale, bias.to(plan.real))
        elif bias is not None:
            value = pointwise.binary(value, bias, "add", plan.real)
        return self.finish_at(plan, dst, value, loops.dst)

    def contract(self, plan: Lowering, dst: View, loops: Loops, bias_at: Sequence[Affine]) -> None:
        is_transposed = self._pays_to_transpose(plan, dst, loops)
        if isinstance(self.weights, Quantized) and not is_transposed:
            for part in filter(None, (self.weights.scale, self.weights.zero_point)):
                if sum(extent != 1 for extent in part.shape) > 1:
                    _prefer_prepacked(plan, part, loops, plan.real, 1, UNPACKED.get(part.dtype))
        k_is_cut = any(span.axis == loops.k_axis for span in loops.spans)  # anywhere, so also within a K-packed word
        dots = [dot for dot in plan.target_info.dots if not k_is_cut or (dot.k_pack == 1 and dot.acc.is_float)]
        chosen = choose_dot(
            plan, loops, self.src, self.weights, dots, self.fpmath, self.wraps(dst.dtype), not is_transposed
        )
        dot, values = chosen.dot, stored(self.weights)
        may_hold_junk = bool(plan.views[values].desc.blocks) or plan.views[values].desc.is_any  # in its padding
        is_transposed = is_transposed and chosen.group_scale is None
        if not is_transposed:
            is_k_packed = values.dtype.bits == 4 or (dot.k_pack > 1 and values.dtype.bits <= dot.b.bits)
            k_pack = dot.k_pack if values.dtype.bits == dot.b.bits else 32 // values.dtype.bits
            _prefer_prepacked(plan, values, loops, dot.acc, k_pack if is_k_packed else 1)
        stores = self.stores(plan, dst, loops, chosen, bias_at)

        a, b = chosen.src.formula(plan, dot.a), chosen.weights.formula(plan, dot.b)
        if not is_transposed:
            a, b, loops = with_padded_rows(plan, a, b, loops, dot, self.weights)
        k = loops.sizes[-1]
        padded = loops._replace(sizes=(*loops.sizes[:-1], ceil_div(k, dot.k_pack) * dot.k_pack))
        if is_transposed:
            dot = next((d for d in dots if d.b is dot.a is not dot.b is d.a), dot)
            a, b = _operand_a(plan, b, padded._replace(window_axes=()), k, dot), loops.through_window(a)
        else:
            a = _operand_a(plan, a, padded, k, dot, meets_zeros=not may_hold_junk)
        scale = [part for part in (chosen.group_scale, chosen.group_start) if part is not None]
        kernel = Contract(
            sizes=padded.sizes,
            batches=loops.batches,
            reduced=loops.reduced,
            window_axes=loops.window_axes,
            spans=loops.spans,
            reductions=(Reduction.of_products(dot, a, _zero_beyond(b, padded, k, dot), *scale),),
            stores=stores,
        )
        plan.add(_transposed(kernel) if is_transposed else kernel)

    def _pays_to_transpose(self, plan: Lowering, dst: View, loops: Loops) -> bool:
        """Whether the operands should swap roles, for the vectors to run along the result's contiguous rows."""
        place, src = element_at(dst, loops.dst), plan.view(stored(self.src))
        if place.stride(loops.n_axis) in (0, 1) or loops.has_taps or loops.spans or src.desc.blocks:
            return False
        stores = (Store(place, loops.through_window(element_at(src, loops.src))),)
        probe = Contract(sizes=loops.sizes, batches=loops.batches, reduced=loops.reduced, stores=stores)
        probe = with_axes_merged(probe)
        if probe.stores[0].place.stride(probe.column - 1) != 1:
            return False

        def waste(axis: int) -> float:
            count = max(evaluate(probe.sizes[axis]), 1)
            width = plan.target_info.width(plan.real, count)
            return float(ceil_div(count, width) * width / count)

        # In multiply-adds for each element of the result: transposing it and `src` costs about as much as 32.
        products = evaluate(probe.sizes[-1])
        return products * waste(probe.column - 1) <= products * waste(probe.column) + 32 * 32 / src.dtype.bits


def _has_unit_scale(plan: Lowering, operand: Operand) -> bool:
    return isinstance(operand, Quantized) and plan.extremes(operand.scale) == (1, 1)


def _prefer_prepacked(
    plan: Lowering, value: Value, loops: Loops, summed_as: DType, k_pack: int, held_as: DType | None = None
) -> None:
    """For weights of layout "any" and constant ones, or their scales: panels, with the axes in the loops' order."""
    axes = [dict(position.factors) for position in loops.weights]
    n, k = ([axis for axis, used in enumerate(axes) if used == {own: 1}] for own in (loops.n_axis, loops.k_axis))
    if n and k and value.shape[n[0]] == loops.sizes[loops.n_axis]:
        order = sorted(range(len(axes)), key=lambda axis: max(axes[axis], default=-1))
        width = plan.target_info.width(summed_as, evaluate(loops.sizes[loops.n_axis]))
        if square := plan.target_info.square:
            is_scale = value.shape[k[0]] != loops.sizes[-1]
            width, k_pack = (square, 1) if is_scale else (square, square) if value.dtype.bits == 4 else (1, 1)
        plan.prefer(value, order, tuple(block for block in ((n[0], width), (k[0], k_pack)) if block[1] > 1), held_as)


def _operand_a(plan: Lowering, a: Expr, loops: Loops, k: Dim, dot: Dot, meets_zeros: bool = True) -> Expr:
    """The left operand where it lies, or a copy if it needs arithmetic, padding, or a cache line for each element.

    Integers beyond `k` may be anything, if each `meets_zeros` in the other operand.
    """
    read, axes = loops.through_window(a), range(len(loops.sizes))
    if isinstance(read, Load) and not axes_of(read.further) and not any(map(read.divisors, axes)):
        is_short = loops.sizes[-1] == 1 or (evaluate(loops.sizes[loops.n_axis]) <= 16 and _reads(loops) < _LEAST_READS)
        is_short |= plan.target_info.reads_any_stride and not loops.has_taps
        is_along_k = read.stride(loops.k_axis) == 1 and not _has_short_segments(plan, read, loops, dot)
        if (is_along_k or (is_short and dot.k_pack == 1 and read.stride(loops.k_axis) != 1)) and loops.sizes[-1] == k:
            return read
    a, sizes = (a, loops.src_sizes) if loops.has_taps else (read, loops.sizes)
    if loops.sizes[-1] != k and meets_zeros and not dot.acc.is_float and evaluate(k) >= _LONG_ROW:
        shape = varying([a], sizes, [loops.k_axis])
        copy = View.new(Desc.dense(shape, a.dtype))
        plan.add_map((*shape[:-1], k), copy.write_bits(a))
    else:
        copy = plan.stash(_zero_beyond(a, loops, k, dot), sizes, a.dtype, along=[loops.k_axis])
    return loops.through_window(copy.element()) if loops.has_taps else copy.element()


def _has_short_segments(plan: Lowering, a: Load, loops: Loops, dot: Dot) -> bool:
    """Whether other groups lie between a group's few channels, and it is read often enough to repay a copy."""
    if plan.target_info.reads_any_stride or not loops.has_taps or a.stride(0) == 0:
        return False
    is_short = evaluate(loops.sizes[-1]) < _SHORT_SEGMENT * dot.k_pack
    return is_short and _reads(loops) >= _LEAST_READS and loops.m >= _LEAST_M


def _reads(loops: Loops) -> float:
    """How many taps meet each element of the source."""
    return evaluate(product(loops.sizes[loops.kept : -1])) / evaluate(product(w.stride for w in loops.window_axes))


def _zero_beyond(formula: Expr, loops: Loops, k: Dim, dot: Dot) -> Expr:
    """For a K that was rounded up to a multiple of `k_pack`."""
    if loops.sizes[-1] == k:
        return formula
    inside = index(loops.k_axis) < size(k)

    def overruns(load: Load) -> bool:
        blocks = load.divisors(loops.k_axis)
        is_padded = bool(blocks) and all(block % dot.k_pack == 0 for block in blocks)
        return loops.k_axis in axes_of(load) and not is_padded

    formula = masked(formula, inside, overruns)
    return formula if isinstance(formula, Load) and loops.k_axis in axes_of(formula) else inside.select(formula, 0)


def _transposed(kernel: Contract) -> Contract:
    """Swaps the last axis of M with that of N. The other axes of M become batches."""
    kernel = with_axes_merged(kernel)
    row, column = kernel.column - 1, kernel.column
    order = [*range(row), column, row, column + 1]
    at = [loop(axis) for axis in order]
    return kernel.rewritten(lambda parts: reindex(parts, at), sizes=tuple(kernel.sizes[a] for a in order), batches=row)
