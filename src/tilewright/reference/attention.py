"""Attention and its gradient, with the whole matrix of scores."""

import math
from dataclasses import replace

import numpy as np

from tilewright.core.arrays import Array
from tilewright.core.dtypes import F64
from tilewright.primitives.attention.attention import Attention, AttentionGradient, Scored
from tilewright.primitives.attention.function import Function
from tilewright.primitives.base.graph import Operand, Value
from tilewright.reference import engine
from tilewright.reference.formulas import compute
from tilewright.reference.operands import Operands


class _Scores:
    def __init__(self, op: Scored, read: Operands) -> None:
        self.op, self.read, self.shape = op, read, tuple(map(read.size, op.scores()))
        self.query, self.key, self.value = map(self._for_each_head, (op.query, op.key, op.value))
        self.scale = 1 / math.sqrt(self.query.shape[-1] or 1) if op.scale is None else read(op.scale).item()
        self.scaled = self.query @ self.key.mT * self.scale
        self.masked, self.sees = self._mask(self.apply(op.score, self.scaled))

    def _for_each_head(self, operand: Operand) -> Array:
        array = self.read(operand).astype(np.float64)
        if array.ndim > 2 and array.shape[-3] not in (1, self.shape[-3]):
            array = array.repeat(self.shape[-3] // array.shape[-3], -3)
        return np.broadcast_to(array, self.shape[:-2] + array.shape[-2:])

    def _mask(self, scores: Array) -> tuple[Array, Array]:
        """The masked scores, and which keys each query sees."""
        op, (queries, keys) = self.op, self.shape[-2:]
        sees = (scores != -np.inf) | (op.score is None)
        if op.mask is not None:
            mask = self.read(op.mask)
            sees &= mask != (0 if op.has_boolean_mask else -np.inf)
            scores = scores if op.has_boolean_mask else scores + mask
        if op.causal:
            reach = 0 if op.causal == "top_left" else keys - queries
            ahead = np.arange(keys) - np.arange(queries)[:, None]
            sees &= ahead <= (reach if op.reach is None else self.read(op.reach).item())
        return np.where(sees, scores, -np.inf), sees

    def statistics(self) -> tuple[Array, Array, Array]:
        """Each row's largest score, e^(score - that), and the sum of those."""
        row_max = self.masked.max(-1, keepdims=True, initial=-np.inf)
        powers = np.exp(self.masked - np.where(row_max == -np.inf, 0, row_max))
        return row_max, powers, powers.sum(-1, keepdims=True)

    def apply(self, function: Function | None, *arguments: Array) -> Array:
        """Without a function, the last argument."""
        if function is None:
            return arguments[-1]
        values = [Value(self.op.scores(), F64) for _ in arguments]
        arrays = self.read.arrays | dict(zip(values, arguments))
        for node in function.nodes(*values):
            read = replace(self.read, node=node, arrays=arrays)
            arrays[node.result] = engine.result_of(node.operation, read)
        return np.broadcast_to(read(node.result), self.shape).astype(np.float64)

    def dropped(self, values: Array) -> Array:
        if (dropout := self.op.inner_dropout) is None:
            return values
        values, keeps = engine.dropped(values, dropout, self.read)
        if dropout.mask is not None:
            self.read.arrays[dropout.mask][...] = keeps
        return values

    def weights(self, probabilities: Array) -> Array:
        return self.apply(self.op.probabilities, self.dropped(probabilities))

    def over_shared_heads(self, gradient: Array) -> Array:
        for axis, kept in enumerate(map(self.read.size, self.op.shared())):
            before, (extent, *after) = gradient.shape[:axis], gradient.shape[axis:]
            gradient = gradient.reshape(*before, kept, extent // max(kept, 1), *after).sum(axis + 1)
        return gradient


@compute.register
def _forward(op: Attention, read: Operands) -> tuple[Array, ...]:
    scores = _Scores(op, read)
    row_max, powers, row_sum = scores.statistics()
    probabilities = np.where((row_sum == 0) & op.inf_as_zero, 0, powers / row_sum)
    probabilities = np.where(np.isnan(probabilities) & op.nan_as_zero, 0, probabilities)
    stats = (row_max, row_sum) if op.splits_stats else (row_max + np.log(row_sum),)
    is_empty = (row_sum == 0) & (not op.inf_as_zero)  # its NaNs are the result
    is_term = scores.sees | is_empty | (op.probabilities is not None)
    return _product(scores.weights(probabilities), scores.value, is_term), *(part[..., 0] for part in stats)


@compute.register
def _backward(op: AttentionGradient, read: Operands) -> tuple[Array, ...]:
    scores, diff, stats = _Scores(op, read), read(op.diff), read(op.stats)[..., None]
    probabilities = np.exp(scores.masked - np.where(stats == -np.inf, 0, stats))
    if not op.has_exact_stats:  # where they are these scores' own, their rounding is no part of the formula
        row_max, powers, row_sum = scores.statistics()
        is_own = abs(row_max + np.log(row_sum) - stats) <= abs(stats) * 2.0 ** (-52 if op.stats.dtype is F64 else -23)
        probabilities = np.where(is_own & np.isfinite(stats), powers / row_sum, probabilities)
    is_term = scores.sees | (not op.keeps_zeros or op.probabilities is not None)
    diff_scores = probabilities * (scores.dropped(diff @ scores.value.mT) - read(op.row_sums)[..., None])
    diff_scaled = scores.apply(op.slope, scores.scaled, diff_scores)
    unscaled = _product(diff_scaled, scores.key, is_term)
    diff_key = _product(diff_scaled.mT, scores.query, is_term.mT) * scores.scale
    diff_value = _product(scores.weights(probabilities).mT, diff, is_term.mT)
    shared = map(scores.over_shared_heads, (diff_key, diff_value))
    return unscaled * scores.scale, *shared, np.where(is_term, diff_scores, 0), *[unscaled] * op.gives_unscaled


def _product(a: Array, b: Array, is_term: Array) -> Array:
    """`a @ b`, without the other terms."""
    if np.isfinite(b).all():
        return np.asarray(np.where(is_term, a, 0) @ b)
    terms = (np.where(is_term[..., [n]], a[..., [n]] * b[..., [n], :], 0) for n in range(a.shape[-1]))
    return np.asarray(sum(terms))
