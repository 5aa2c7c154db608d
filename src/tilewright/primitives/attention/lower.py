"""From the attention ops to their kernels."""

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tilewright.core.desc import Desc
from tilewright.core.dims import Dim
from tilewright.core.dtypes import BF16, E8M0, F32, S64, U16
from tilewright.core.quantized import Quantized
from tilewright.kernels import attention as kernels
from tilewright.kernels import functions
from tilewright.kernels.conversion import encode, truncated
from tilewright.kernels.formula import ZERO, Affine, Expr, accumulator, const, index, loop, reindex, rewrite, size
from tilewright.kernels.plan import Dot, Reduction, Span, Store, moved
from tilewright.kernels.view import View
from tilewright.primitives.base import dropout as dropping
from tilewright.primitives.base.graph import Operand
from tilewright.primitives.base.indices import identity
from tilewright.primitives.base.lowering import Lowering

if TYPE_CHECKING:
    from tilewright.primitives.attention.attention import Attention, AttentionGradient, Scored

FINE_STATS = 256  # up to this size, rounding a `log_sum_exp` changes the probabilities by less than 1e-5
STATS_ULPS = 16  # by which two ways to work one out may differ


class _Loops:
    """The kernel's axes, and where each tensor's stand in them. Formulas are of the scores' axes until `placed`."""

    def __init__(self, op: "Scored", plan: Lowering) -> None:
        self.op, self.plan, self.shape = op, plan, op.scores()
        pairs = list(enumerate(zip(self.shape, op.shared())))
        own = {axis: shared for axis, (_, shared) in pairs if shared != 1}
        sharing: dict[int, Dim] = {
            axis: n if shared == 1 else n // shared
            for axis, (n, shared) in pairs
            if n != shared and (shared == 1 or (isinstance(n, int) and isinstance(shared, int)))
        }
        self.batches, first = len(own), len(own) + len(sharing)
        self.sizes = (*own.values(), *sharing.values(), self.shape[-2], op.value.shape[-1], *op.key.shape[-2:])
        self.shared = [loop([*own].index(axis)) if axis in own else Affine() for axis, _ in pairs]
        self.leading = [
            at * sharing[axis] + loop(self.batches + [*sharing].index(axis)) if axis in sharing else at
            for axis, at in enumerate(self.shared)
        ]
        query, column, key, head_dim = map(loop, range(first, first + 4))
        self.of_rows, self.key_axis = [*self.leading, query], first + 2
        self.of_query, self.of_result, self.of_scores = ([*self.of_rows, last] for last in (head_dim, column, key))
        self.of_key, self.of_value = [*self.shared, key, head_dim], [*self.shared, key, column]

    def placed(self, formula: Expr) -> Expr:
        return reindex([formula], self.of_scores)[0]

    def dot(self, *operands: Operand) -> Dot:
        return self.plan.float_dot(self.op.fpmath, *operands)

    def dot_operand(self, operand: Operand, at: Sequence[Affine], dot: Dot) -> Expr:
        return reindex([self.plan.dot_operand(operand, dot.a)], at[len(at) - len(operand.shape) :])[0]

    def first_product(self) -> tuple[Reduction, Expr]:
        """The sum, and what its accumulator stands for. Small quantized values are exact in bf16, and scaled later."""
        op, product = self.op, accumulator(self.plan.real, kernels.PRODUCT)
        pairs = (op.query, self.of_query), (op.key, self.of_key)
        dot = self.dot(*(operand for operand, _ in pairs if not _has_small_values(operand, -1)))
        operands = []
        for operand, at in pairs:
            if dot.a is BF16 and isinstance(operand, Quantized) and _has_small_values(operand, -1):
                bits, scale = self.unscaled(operand, at)
                operands.append(bits)
                product = product * scale
            else:
                operands.append(self.dot_operand(operand, at, dot))
        return Reduction.of_products(dot, *operands), product

    def second_product(self, probability: Expr) -> tuple[Reduction, Expr]:
        """The same, where the probabilities are quantized too."""
        op, plan, acc = self.op, self.plan, accumulator(self.plan.real, kernels.ACC)
        if (function := op.probabilities) and (weights := function.dequantized) and isinstance(op.value, Quantized):
            is_small = _has_small_values(weights, -1) and _has_small_values(op.value, -2)
            if is_small and math.prod(weights.scale.shape) == 1 and (dot := self.dot()).a is BF16:
                weight = self.placed(truncated(function.unscaled(plan, self.shape, self.dropped(probability)).to(F32)))
                value, scale = self.unscaled(op.value, self.of_value)
                scale = scale * plan.read(weights.scale).to(plan.real)
                return Reduction.of_products(dot, weight, value), acc * scale
        dot = self.dot(op.query, op.value)
        weight = self.computed_operand(self.weight(probability), dot)
        return Reduction.of_products(dot, weight, self.dot_operand(op.value, self.of_value, dot)), acc

    def unscaled(self, operand: Quantized, at: Sequence[Affine]) -> list[Expr]:
        """Its small values in bf16, and its scale."""
        scale = self.plan.parameter(operand, operand.scale).to(self.plan.real)
        return reindex([truncated(self.plan.centred(operand).to(F32)), scale], at[len(at) - len(operand.shape) :])

    def computed_operand(self, formula: Expr, dot: Dot) -> Expr:
        """A NaN that arithmetic has made needs no care."""
        return self.placed(formula.to(BF16).bitcast(U16) if dot.a is BF16 else encode(formula, dot.a))

    def scale(self) -> Expr:
        if self.op.scale is not None:
            return self.plan.read(self.op.scale).to(self.plan.real)
        return 1 / size(self.op.key.shape[-1]).maximum(1).to(self.plan.real).sqrt()

    def scaled(self) -> Expr:
        return accumulator(self.plan.real, kernels.PRODUCT) * self.scale()

    def score(self) -> Expr:
        op, plan, score = self.op, self.plan, self.scaled()
        if op.score is not None:
            score = op.score.formula(plan, self.shape, score)
        if op.mask is None:
            return score
        mask = plan.read_at(op.mask, identity(len(self.shape)))
        if op.has_boolean_mask:
            return mask.ne(0).select(score, -math.inf)
        return mask.to(plan.real).ne(-math.inf).select(score.plus(mask.to(plan.real)), -math.inf)

    def unmasked(self, score: Expr) -> list[Expr]:
        """Under all of these, neither the mask nor the function hides a key. A product of -inf is data."""
        known = kernels.known_condition(score, -math.inf)
        return [*([] if known is None else [known]), *[score.ne(-math.inf)] * (self.op.score is not None)]

    def in_reach(self) -> list[Expr]:
        """The condition of `causal`, if there is one."""
        stop = self.causal_stop()
        return [] if stop is None else [index(len(self.shape) - 1) < stop]

    def sees(self, score: Expr) -> Expr | None:
        conditions = [*self.in_reach(), *self.unmasked(score)]
        return self.placed(functools.reduce(Expr.__and__, conditions)) if conditions else None

    def causal_stop(self) -> Expr | None:
        """The first key that a query does not see."""
        *_, queries, keys = self.shape
        if not self.op.causal or (self.op.causal, queries) == ("bottom_right", 1):
            return None
        reach = size(0 if self.op.causal == "top_left" else keys - queries)
        if self.op.reach is not None:
            reach = self.plan.read(self.op.reach).to(S64).clamp(-size(queries), size(keys))
        return (index(len(self.shape) - 2) + reach + 1).clamp(0, size(keys))

    def spans(self) -> tuple[Span, ...]:
        stop = self.causal_stop()
        return () if stop is None else (Span(self.key_axis, ZERO, self.placed(stop)),)

    def dropped(self, value: Expr) -> Expr:
        if self.op.inner_dropout is None:
            return value
        value, mask = dropping.apply(self.op.inner_dropout, self.plan, value, self.shape)
        if mask:
            self.plan.add_map(self.shape, *mask)
        return value

    def weight(self, probability: Expr) -> Expr:
        function, weight = self.op.probabilities, self.dropped(probability)
        return weight if function is None else function.formula(self.plan, self.shape, weight)


def forward(op: "Attention", plan: Lowering) -> None:
    loops, real, dst = _Loops(op, plan), plan.real, plan.result(like=[op.query])
    row_max, row_sum, power = (accumulator(real, n) for n in (kernels.ROW_MAX, kernels.ROW_SUM, kernels.POWER))
    first, product = loops.first_product()
    # A function of the probabilities needs their sum first. It may make something of a zero, so it sees every key.
    is_linear = op.probabilities is None
    share = row_sum.eq(0).select(0, 1 / row_sum)
    if not op.inf_as_zero:
        share = (row_sum.eq(0) & size(loops.shape[-1]).ne(0)).select(math.nan, share)
    second, acc = loops.second_product(power if is_linear else power * share)
    score = loops.score() if is_linear else _only_if(loops.in_reach(), loops.score(), -math.inf)
    sees, scaled = loops.sees(score) if is_linear else None, {accumulator(real, kernels.PRODUCT): product}
    maximum = Reduction("max", *rewrite([loops.placed(score)], given=scaled))
    result = acc * share if is_linear else acc
    stores = op.finish_at(plan, dst, (row_sum > 0).select(result, 0) if op.nan_as_zero else result, loops.of_result)
    for number, statistic in enumerate((row_max, row_sum) if op.splits_stats else (row_max + functions.log(row_sum),)):
        if plan.wants(plan.node.extras[number]):
            stores += moved([plan.extra(number).write(statistic)], loops.of_rows)
    kernel = kernels.Attention(
        sizes=loops.sizes,
        batches=loops.batches,
        reductions=(first, maximum, Reduction("sum", power), second),
        spans=loops.spans() if is_linear else (),
        stores=stores,
        sees=None if sees is None else rewrite([sees], given=scaled)[0],
        second_pass=not is_linear,
    )
    plan.add(kernel)


def _has_small_values(operand: Operand, summed: int) -> bool:
    """Whether bf16 holds them less their zero point, and one scale serves the whole axis `summed`."""
    if not isinstance(operand, Quantized) or (operand.scale.shape and operand.scale.shape[summed] != 1):
        return False
    dtype, zero_point = operand.values.dtype, operand.zero_point
    is_centred = zero_point is None or (zero_point.dtype is dtype and not dtype.is_float)
    return bool(dtype.bits <= 8 and dtype is not E8M0 and is_centred)


def _only_if(conditions: Sequence[Expr], formula: Expr, otherwise: float) -> Expr:
    """The first condition is the outermost."""
    for condition in reversed(conditions):
        formula = condition.select(formula, otherwise)
    return formula


def _normalised(op: "AttentionGradient", loops: _Loops, first: Reduction, score: Expr) -> Expr:
    """The logarithm of each probability.

    A row's largest score may swallow the logarithm of its sum, as -1e9 does. A kernel finds the two apart for those
    rows alone. They stand for `stats` only if they round to it, since it may cover keys that this call does not have.
    """
    plan, real, (*rows, keys) = loops.plan, loops.plan.real, loops.shape
    stats = plan.read(op.stats).to(real)
    given = stats.eq(-math.inf).select(0, stats)
    if op.has_exact_stats:
        return score - given
    row_max, row_sum, power = (accumulator(real, n) for n in (kernels.ROW_MAX, kernels.ROW_SUM, kernels.POWER))
    rest, views = functions.log(row_sum), [View.new(Desc.dense(tuple(rows), real)) for _ in range(2)]
    agrees = abs(row_max - given + rest) < abs(given) * (STATS_ULPS * 2.0 ** -functions.FORMATS[real].mantissa)
    stores = views[0].write(agrees.select(row_max, given)), views[1].write(agrees.select(rest, 0))
    stop = loops.causal_stop()
    stop = (abs(given) > FINE_STATS).select(size(keys) if stop is None else stop, 0)
    unread = Reduction("sum", first.term.on(*[const(0, first.term.operands[0].dtype)] * 2))
    kernel = kernels.Attention(
        sizes=(*loops.sizes[:-3], 0, *loops.sizes[-2:]),
        batches=loops.batches,
        reductions=(first, Reduction("max", loops.placed(score)), Reduction("sum", power), unread),
        spans=(Span(loops.key_axis, ZERO, loops.placed(stop)),),
        stores=moved(stores, loops.of_rows),
    )
    plan.add(kernel)
    return score - views[0].read() - views[1].read()


def backward(op: "AttentionGradient", plan: Lowering) -> None:
    loops, real, node = _Loops(op, plan), plan.real, plan.node
    dot = loops.dot(op.query, op.key, op.value, op.diff)
    query, key = loops.dot_operand(op.query, loops.of_query, dot), loops.dot_operand(op.key, loops.of_key, dot)
    value, diff = loops.dot_operand(op.value, loops.of_value, dot), loops.dot_operand(op.diff, loops.of_result, dot)
    keeps_zeros = op.keeps_zeros and op.probabilities is None
    sees_all = plan.wants(node.extras[2]) or not keeps_zeros
    first, score, row_sums = Reduction.of_products(dot, query, key), loops.score(), plan.read(op.row_sums).to(real)
    conditions = [*loops.in_reach() * sees_all, *loops.unmasked(score)]  # the span stands for what is left out

    probability = kernels.probability(_normalised(op, loops, first, score))
    if not keeps_zeros:
        probability = _only_if(loops.in_reach(), probability, 0)
    diff_score = probability * (loops.dropped(accumulator(real, kernels.DIFF_PRODUCT)) - row_sums)
    diff_scaled = diff_score if op.slope is None else op.slope.formula(plan, loops.shape, loops.scaled(), diff_score)
    diff_scaled, weight = (loops.computed_operand(formula, dot) for formula in (diff_scaled, loops.weight(probability)))
    if keeps_zeros:
        diff_scaled, weight = (_only_if([*map(loops.placed, conditions)], x, 0) for x in (diff_scaled, weight))
        diff_score = _only_if(conditions, diff_score, 0)
    pairs = (diff, value), (diff_scaled, key), (diff_scaled, query), (weight, diff)

    sums = [accumulator(real, n) for n in (kernels.DIFF_QUERY, kernels.DIFF_KEY, kernels.DIFF_VALUE)]
    stores: tuple[Store, ...] = ()
    if plan.wants(node.result):
        stores = moved(op.finish(plan, plan.result(like=[op.query]), sums[0] * loops.scale()), loops.of_query)
    extras = [(sums[1] * loops.scale(), loops.of_key), (sums[2], loops.of_value), (diff_score, loops.of_scores)]
    extras += [(sums[0], loops.of_query)] * op.gives_unscaled
    for number, (formula, at) in enumerate(extras):
        if plan.wants(node.extras[number]):
            stores += moved([plan.extra(number).write(formula)], at)
    kernel = kernels.AttentionBackward(
        sizes=loops.sizes,
        batches=loops.batches,
        reductions=(first, *(Reduction.of_products(dot, a, b) for a, b in pairs)),
        spans=() if sees_all else loops.spans(),
        stores=stores,
        sees=loops.sees(score) if keeps_zeros else None,
    )
    plan.add(kernel)
