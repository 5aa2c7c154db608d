"""Attention and its gradient, with the whole matrix of scores."""

import math
from dataclasses import replace

import numpy as np

from tilewright.core.arrays import Array
from tilewright.core.dtypes import F64
from tilewright.primitives.attention import Attention, AttentionGradient, Scored
from tilewright.primitives.attention_function import Function
from tilewright.primitives.graph import Operand, Value
from tilewright.reference import engine, formulas
from tilewright.reference.operands import Operands


class _Scores:
    def __init__(self, op: Scored, read: Operands) -> None:
        self.op, self.read, self.shape = op, read, tuple(map(read.size, op.scores()))
        self.query, self.key, self.value = map(self._for_each_head, (op.query, op.key, op.value))
        self.scale = 1 / math.sqrt(self.query.shape[-1] or 1) if op.scale is None else read(op.scale).item()
        self.scaled = self.query @ self.key.mT * self.scale
        self.masked = self._mask(self.apply(op.score, self.scaled))

    def _for_each_head(self, operand: Operand) -> Array:
        array = self.read(operand).astype(np.float64)
        if array.ndim > 2 and array.shape[-3] not in (1, self.shape[-3]):
            array = array.repeat(self.shape[-3] // array.shape[-3], -3)
        return np.broadcast_to(array, self.shape[:-2] + array.shape[-2:])

    def _mask(self, scores: Array) -> Array:
        op, (queries, keys) = self.op, self.shape[-2:]
        if op.mask is not None:
            mask = self.read(op.mask)
            allowed = mask != (0 if op.has_boolean_mask else -np.inf)
            scores = np.where(allowed, scores if op.has_boolean_mask else scores + mask, -np.inf)
        if op.causal:
            reach = 0 if op.causal == "top_left" else keys - queries
            ahead = np.arange(keys) - np.arange(queries)[:, None]
            scores = np.where(ahead <= (reach if op.reach is None else self.read(op.reach).item()), scores, -np.inf)
        return scores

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


@formulas.compute.register
def _forward(op: Attention, read: Operands) -> tuple[Array, ...]:
    scores = _Scores(op, read)
    peak = scores.masked.max(-1, keepdims=True, initial=-np.inf)
    powers = np.exp(scores.masked - np.where(peak == -np.inf, 0, peak))
    mass = powers.sum(-1, keepdims=True)
    probabilities = np.where((mass == 0) & op.inf_as_zero, 0, powers / mass)
    stats = (peak, mass) if op.splits_stats else (peak + np.log(mass),)
    return scores.weights(probabilities) @ scores.value, *(part[..., 0] for part in stats)


@formulas.compute.register
def _backward(op: AttentionGradient, read: Operands) -> tuple[Array, ...]:
    scores, diff, stats = _Scores(op, read), read(op.diff), read(op.stats)[..., None]
    probabilities = np.exp(scores.masked - np.where(stats == -np.inf, 0, stats))
    diff_scores = probabilities * (scores.dropped(diff @ scores.value.mT) - read(op.row_sums)[..., None])
    slope = scores.apply(op.slope, scores.scaled, diff_scores) * scores.scale
    shared = slope.mT @ scores.query, scores.weights(probabilities).mT @ diff
    return slope @ scores.key, *map(scores.over_shared_heads, shared), diff_scores
