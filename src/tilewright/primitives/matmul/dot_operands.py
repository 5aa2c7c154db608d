"""The two operands of a sum of products, in the types of the fastest dot instruction that holds them exactly.

What cannot go through the instruction is applied later: a scale after the sum or after its group, and a zero point as a
correction to the sum.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tilewright.core.dims import Shape, ceil_div, evaluate, is_static, product
from tilewright.core.dtypes import BF16, E8M0, F32, F64, S8, S32, S64, DType
from tilewright.core.quantized import Quantized
from tilewright.kernels.conversion import computed_as, encode, truncated
from tilewright.kernels.formula import Affine, Expr, Index, Load, axes_of, const, index, loop, nodes_of, reindex
from tilewright.kernels.plan import Dot, Span, WindowAxis
from tilewright.primitives.base.graph import Operand, is_integral, stored
from tilewright.primitives.base.indices import element_at, identity
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.matmul.overflow import sums_in_32_bits

LEAST_GROUP = 16  # smaller groups are scaled element by element
SMALL_M = 4  # up to here, computing bf16 from low-precision weights takes longer than its dot instruction saves
_SAMPLE = 4096  # weights
_MOST_SPLIT = 0.04  # of the steps of K, beyond which it is quicker to widen the bytes


class Loops(NamedTuple):
    """A Contract's loops, and where each tensor's axes stand in them. In `src`, a window's axis is a position in it."""

    sizes: Shape
    batches: int
    reduced: int
    src: Sequence[Affine]
    weights: Sequence[Affine]
    dst: Sequence[Affine]
    window_axes: tuple[WindowAxis, ...] = ()
    spans: tuple[Span, ...] = ()

    @property
    def kept(self) -> int:
        return len(self.sizes) - self.reduced

    @property
    def n_axis(self) -> int:
        return self.kept - 1

    @property
    def k_axis(self) -> int:
        return len(self.sizes) - 1

    @property
    def m(self) -> int:
        return evaluate(product(self.sizes[self.batches : self.n_axis]))

    @property
    def has_taps(self) -> bool:
        return product(self.sizes[self.kept : -1]) != 1 or any(s.meets_padding(self.sizes) for s in self.window_axes)

    @property
    def src_sizes(self) -> Shape:
        extents = {along.axis: along.extent for along in self.window_axes}
        return tuple(extents.get(axis, extent) for axis, extent in enumerate(self.sizes))

    def through_window(self, formula: Expr) -> Expr:
        """From positions in `src` to results and taps."""
        positions = {along.axis: along.position for along in self.window_axes}
        return reindex([formula], [positions.get(axis, loop(axis)) for axis in range(len(self.sizes))])[0]


@dataclass
class DotOperand:
    """An operand is `(values - zero) * scale`, with formulas of the loops. Its values are not read until `formula`."""

    operand: Operand
    at: Sequence[Affine]
    dtype: DType
    zero: Expr | None = None
    scale: Expr | None = None
    limits: tuple[int, int] | None = None  # of the integers that are left to multiply
    inner_zero: Expr | None = None  # subtracted from each value,
    inner_scale: Expr | None = None  # which is then multiplied by this
    shift: int = 0  # added to each value, and to `zero`

    def subtract_zero_first(self) -> None:
        if self.zero is not None and isinstance(self.operand, Quantized):
            self.inner_zero, self.zero, dtype = self.zero, None, self.operand.zero_point.dtype
            if self.limits:
                low, high = self.limits
                self.limits = None if dtype.is_float else (low - dtype.limits[1], high - dtype.limits[0])

    def scale_first(self) -> None:
        self.subtract_zero_first()
        self.inner_scale, self.scale, self.limits = self.scale, None, None

    def shift_into(self, dtype: DType) -> int | None:
        """What to add for its values to fit, if anything does."""
        least, greatest = dtype.limits
        if self.limits is None or self.limits[1] - self.limits[0] > greatest - least:
            return None
        return 0 if least <= self.limits[0] and self.limits[1] <= greatest else least - self.limits[0]

    def extremes(self, plan: Lowering, shift: int) -> tuple[int, int]:
        """Of the shifted integers. A constant's may lie well inside its type's, as those quantized to 7 bits do."""
        assert self.limits
        low, high = (self.inner_zero is None and plan.extremes(stored(self.operand))) or self.limits
        return min(low, 0) + shift, max(high, 0) + shift

    def is_exact_in(self, dtype: DType) -> bool:
        """Of the 16-bit floats."""
        if self.limits:
            return dtype.bits == 16 and max(map(abs, self.limits)) <= (256 if dtype is BF16 else 2048)
        is_plain = self.inner_zero is None and self.inner_scale is None and dtype.bits == 16
        return is_plain and (self.dtype is dtype or (self.dtype.bits <= 8 and self.dtype is not E8M0))

    def exact(self, plan: Lowering, dtype: DType) -> Expr:
        """Its part of each product, in a type that formulas compute in."""
        value = plan.read_at(stored(self.operand), self.at)
        if self.inner_zero is not None:
            common = F64 if dtype is F32 and self.dtype in (S32, S64) else dtype  # they may cancel
            value = value.to(common) - self.inner_zero.to(common)
        value = value.to(dtype)
        value = value if self.inner_scale is None else value * self.inner_scale.to(dtype)
        return value + self.shift if self.shift else value

    def formula(self, plan: Lowering, dtype: DType) -> Expr:
        """The same, as a dot instruction takes it."""
        view = plan.view(stored(self.operand))
        if view.dtype is dtype and not self.shift and self.inner_zero is None and self.inner_scale is None:
            return element_at(view, self.at)
        value = self.exact(plan, computed_as(dtype))
        if dtype is BF16:
            return truncated(value) if self.is_exact_in(BF16) else encode(value, BF16)
        return value.to(dtype)


class DotOperands(NamedTuple):
    src: DotOperand
    weights: DotOperand
    dot: Dot
    group_scale: Expr | None  # where it changes along K
    group_start: Expr | None = None  # what each group's sum starts from


def choose_dot(
    plan: Lowering,
    loops: Loops,
    src: Operand,
    weights: Operand,
    dots: Sequence[Dot],
    fpmath: str | None,
    wraps: bool,
    may_repack: bool = False,
) -> DotOperands:
    """With `wraps`, only the low 32 bits of a sum of integers matter. With `may_repack`, the weights will be B."""
    a, b = _dot_operand(plan, src, loops.src), _dot_operand(plan, weights, loops.weights)
    inner = {*range(loops.kept, len(loops.sizes)), *(along.axis for along in loops.window_axes)}
    if plan.real is F32 and (grouped := _in_integer_groups(plan, loops, replace(a), replace(b), dots)):
        return grouped
    group_scale = None
    if b.scale is not None and _is_grouped(b.scale, loops):
        b.subtract_zero_first()
        group_scale, b.scale = b.scale, None
    for operand in (a, b):
        if operand.scale is not None and axes_of(operand.scale) & inner:
            operand.scale_first()
        if operand.zero is not None and (axes_of(operand.zero) & inner or operand.zero.dtype.is_float):
            operand.subtract_zero_first()

    count = product(loops.sizes[loops.kept :]) if group_scale is None else _group(group_scale, loops)
    fits = bool(a.limits and b.limits) and (wraps or sums_in_32_bits(plan, count, src, weights))
    options = []
    for dot in (dot for dot in dots if fits and not dot.acc.is_float):
        shifts = a.shift_into(dot.a), b.shift_into(dot.b)
        if shifts[0] is None or shifts[1] is None or (shifts[1] and group_scale is not None):
            continue
        is_exact = not dot.widening or dot.stays_exact(a.extremes(plan, shifts[0]), b.extremes(plan, shifts[1]))
        if is_exact or (may_repack and group_scale is None and dot.b is S8 and _seldom_saturates(plan, loops, b)):
            order = -dot.k_pack, not is_exact, bool(shifts[1]), bool(shifts[0])
            options.append((*order, shifts[0], shifts[1], dot._replace(may_saturate=not is_exact)))
    if options and plan.real is F32:
        *_, a.shift, b.shift, dot = min(options)
        for operand in (a, b):
            if operand.shift:
                operand.zero = (
                    const(operand.shift, S32) if operand.zero is None else operand.zero.to(S32) + operand.shift
                )
        return DotOperands(a, b, dot, group_scale)

    a.subtract_zero_first()
    b.subtract_zero_first()
    common = plan.real if not (a.limits and b.limits) else S32 if fits else wide_sum(plan, src, weights)
    is_in_a_table = b.dtype.bits == 4 and b.is_exact_in(BF16) and max(b.limits or [0]) < 16
    for dot in (dot for dot in dots if dot.acc is common is F32):
        is_exact = (a.is_exact_in(dot.a) and b.is_exact_in(dot.b)) or dot.may_round(fpmath)
        if is_exact and (b.dtype is dot.b or loops.m > SMALL_M or dot.k_pack <= 1 + is_in_a_table):
            return DotOperands(a, b, dot, group_scale)
    return DotOperands(a, b, Dot(common, common, common), group_scale)


def _seldom_saturates(plan: Lowering, loops: Loops, weights: DotOperand) -> bool:
    """Whether few pairs of constant weights sum past 128, as in trained ones. An engine can then rewrite those pairs.

    It slows down where two such pairs meet in a panel, and reads more bytes, which few rows would not repay.
    """
    data, n = plan.constant(stored(weights.operand)), evaluate(loops.sizes[loops.n_axis])
    if data is None or data.size < 2 or weights.dtype is not S8 or weights.inner_zero is not None or loops.m <= SMALL_M:
        return False
    if not is_static(*stored(weights.operand).shape, *loops.sizes[loops.n_axis :]):  # a slice, cut at each call
        return False
    sample = data.flat[:: ceil_div(data.size, _SAMPLE) | 1].astype(int)
    share = (abs(sample[1:] + sample[:-1]) > 128).mean()
    return bool(2 * share**2 * plan.target_info.width(S32, n) < _MOST_SPLIT) and 0 not in loops.sizes


def _in_integer_groups(
    plan: Lowering, loops: Loops, a: DotOperand, b: DotOperand, dots: Sequence[Dot]
) -> DotOperands | None:
    """For a source whose scale changes along K, if an integer dot holds both operands."""
    if a.scale is None or not _is_grouped(a.scale, loops):
        return None
    scale, a.scale = a.scale, None
    if b.scale is not None and loops.k_axis in axes_of(b.scale):
        if not _is_grouped(b.scale, loops):
            return None
        scale, b.scale = scale * b.scale, None
    group = _group(scale, loops)
    a.subtract_zero_first()
    b.subtract_zero_first()
    integer_dots = (dot for dot in dots if not dot.acc.is_float and a.shift_into(dot.a) == 0)
    options = [
        (-dot.k_pack, shift, dot)
        for dot in integer_dots
        if (shift := b.shift_into(dot.b)) is not None
        and (not dot.widening or dot.stays_exact(a.extremes(plan, 0), b.extremes(plan, shift)))
    ]
    if not options or loops.sizes[-1] % group != 0 or not sums_in_32_bits(plan, group, a.operand, b.operand):
        return None
    _, b.shift, dot = min(options)
    if not b.shift:
        return DotOperands(a, b, dot, scale)
    outer = identity(loops.k_axis)
    [term] = reindex([a.exact(plan, S32) * -b.shift], [*outer, loop(loops.k_axis) * group + loop(loops.k_axis + 1)])
    excess = plan.summed(term, (*loops.sizes[:-1], loops.sizes[-1] // group, group), 1)
    return DotOperands(a, b, dot, scale, reindex([excess], [*outer, index(loops.k_axis) // group])[0])


def _dot_operand(plan: Lowering, operand: Operand, at: Sequence[Affine]) -> DotOperand:
    dtype = stored(operand).dtype
    found = DotOperand(operand, at, dtype, limits=None if dtype.is_float else dtype.limits)
    if isinstance(operand, Quantized):
        [found.scale] = reindex([plan.parameter(operand, operand.scale).to(plan.real)], at)
        if operand.zero_point is not None:
            [found.zero] = reindex([plan.parameter(operand, operand.zero_point)], at)
    return found


def wide_sum(plan: Lowering, *operands: Operand) -> DType:
    """For integers that 32 bits may not hold. f64 is the quicker, and never wraps, but is exact only up to 2**53."""
    is_whole = not plan.node.result.dtype.is_float and plan.node.operation.dst_scale is None
    return S64 if is_whole or (all(map(is_integral, operands)) and S64 in (stored(x).dtype for x in operands)) else F64


def _group(scale: Expr, loops: Loops) -> int:
    """How many neighbours along K share it."""
    return math.gcd(*(n for load in nodes_of(Load, scale) for n in load.divisors(loops.k_axis)))


def _is_grouped(scale: Expr, loops: Loops) -> bool:
    """Whether it holds for whole K-packed words, and for long enough to wait until after their sum."""
    terms = [term for load in nodes_of(Load, scale) for term in load.terms if term.axis == loops.k_axis]
    is_plain = loops.reduced == 1 and not nodes_of(Index, scale) and all(s.axis != loops.k_axis for s in loops.spans)
    return is_plain and bool(terms) and all(term.divisor % LEAST_GROUP == 0 for term in terms)
