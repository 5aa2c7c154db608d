"""Reductions, softmax and normalisations, with their gradients."""

import math
from typing import Any

import numpy as np

from tilewright.core.arrays import Array
from tilewright.core.dtypes import S64
from tilewright.primitives.base.graph import Operand
from tilewright.primitives.reductions.lrn import Lrn, LrnGradient
from tilewright.primitives.reductions.norm import Norm
from tilewright.primitives.reductions.norm_gradient import NormGradient
from tilewright.primitives.reductions.reduce import ReduceOp, ReductionGradient
from tilewright.primitives.reductions.softmax import Softmax, SoftmaxGradient
from tilewright.reference.formulas import compute
from tilewright.reference.numbers import float_info, is_exact
from tilewright.reference.operands import Operands


def _rows(x: Array, axes: tuple[int, ...]) -> Array:
    """With `axes` as one last axis."""
    kept = [n for axis, n in enumerate(x.shape) if axis not in axes]
    return np.moveaxis(x, axes, range(-len(axes), 0)).reshape(*kept, math.prod(x.shape[axis] for axis in axes))


@compute.register
def _reduce(op: ReduceOp, read: Operands) -> Array:
    x = _rows(read(op.src), op.axis)
    result: Any
    match op.algorithm:
        case "mean":
            result = x.sum(-1, np.float64) / np.float64(x.shape[-1])
        case "mul" if is_exact(x) and read.node.result.dtype is not S64:
            result = np.where(x.all(-1), x.prod(-1, np.float64), 0)
        case "mul":
            result = x.prod(-1)
        case "max" | "min" if op.allows_empty:
            ends = read.node.result.dtype.limits if is_exact(x) else (-np.inf, np.inf)
            result = getattr(x, op.algorithm)(-1, initial=ends[op.algorithm == "min"])
        case "sum" | "max" | "min" | "argmax" | "argmin":
            result = getattr(x, op.algorithm)(-1)
        case _:
            norm = (abs(x.astype(np.float64)) ** op.p).sum(-1)
            norm = np.maximum(norm, op.eps) if op.algorithm.endswith("max") else norm + op.eps
            result = norm if "power" in op.algorithm else norm ** (1 / op.p)
    return np.reshape(result, read.shape)


@compute.register
def _reduce_gradient(op: ReductionGradient, read: Operands) -> Array:
    x = read(op.src).astype(np.float64)
    diff = read(op.diff).reshape([1 if axis in op.axis else n for axis, n in enumerate(x.shape)])
    derivative: Any
    match op.algorithm:
        case "sum":
            derivative = 1
        case "mean":
            derivative = 1 / np.float64(math.prod(x.shape[axis] for axis in op.axis))
        case "max" | "min":
            chosen = x == getattr(x, op.algorithm)(op.axis, keepdims=True) if x.size else x
            derivative = chosen / chosen.sum(op.axis, keepdims=True)
        case "mul":
            rows, ends = _rows(x, op.axis), range(-len(op.axis), 0)
            before, after = (np.cumulative_prod(r, axis=-1, include_initial=True) for r in (rows, rows[..., ::-1]))
            others = before[..., :-1] * after[..., :-1][..., ::-1]
            derivative = np.moveaxis(others.reshape(np.moveaxis(x, op.axis, ends).shape), ends, op.axis)
        case _:
            norm = (abs(x) ** op.p).sum(op.axis, keepdims=True)
            derivative = op.p * abs(x) ** (op.p - 1) * np.sign(x)
            is_max = op.algorithm.endswith("max")
            if "power" not in op.algorithm:
                derivative = derivative / op.p * (norm if is_max else norm + op.eps) ** (1 / op.p - 1)
            derivative = np.where((x == 0) | (is_max & (norm < op.eps)), 0, derivative)
    return np.asarray(diff * derivative)


class _Sets:
    """A norm's tensors with one last axis for each set of elements that shares statistics."""

    def __init__(self, op: Norm | NormGradient, read: Operands) -> None:
        self.op, self.read, self.shape = op, read, read.shape
        self.channel = 1 if op.kind in ("batch", "group") else len(self.shape) - 1

    def of(self, x: Array) -> Array:
        x = np.broadcast_to(x, self.shape).astype(np.float64)
        if self.op.kind == "batch":
            return _rows(x, (0, *range(2, x.ndim)))
        groups = self.op.groups
        return x.reshape(len(x), groups, math.prod(x.shape[1:]) // groups) if self.op.kind == "group" else x

    def restored(self, sets: Array) -> Array:
        if self.op.kind == "batch":
            return sets.reshape(self.shape[1], self.shape[0], *self.shape[2:]).swapaxes(0, 1)
        return sets.reshape(self.shape)

    def parameter(self, operand: Operand | None, default: float) -> Any:
        trailing = [1] * (len(self.shape) - 1 - self.channel)
        return default if operand is None else self.of(self.read(operand).reshape(self.shape[self.channel], *trailing))

    def statistic(self, operand: Operand | None) -> Any:
        return 0.0 if operand is None else self.read(operand).astype(np.float64)[..., None]

    def per_channel(self, sets: Array) -> Any:
        return self.restored(sets).sum(tuple(axis for axis in range(len(self.shape)) if axis != self.channel))


def _sum(sets: Array) -> Any:
    return sets.sum(-1, keepdims=True)


@compute.register
def _norm(op: Norm, read: Operands) -> tuple[Array, ...]:
    sets = _Sets(op, read)
    x = sets.of(read(op.src))
    mean, variance, count = sets.statistic(op.mean), sets.statistic(op.variance), np.float64(x.shape[-1])
    if op.variance is None:
        mean = 0.0 if op.kind == "rms" else _sum(x) / count
        variance = _sum((x - mean) ** 2) / count
    dst = (x - mean) / np.sqrt(variance + op.eps) * sets.parameter(op.scale, 1) + sets.parameter(op.shift, 0)
    return sets.restored(dst), *(part[..., 0] for part in ([variance] if op.kind == "rms" else [mean, variance]))


@compute.register
def _norm_gradient(op: NormGradient, read: Operands) -> tuple[Array, ...]:
    sets = _Sets(op, read)
    x, diff, mean = sets.of(read(op.src)), sets.of(read(op.diff)), sets.statistic(op.mean)
    count, deviation = np.float64(x.shape[-1]), np.sqrt(sets.statistic(op.variance) + op.eps)
    if not op.is_given:  # the true mean, if the saved one is a rounding of it
        slack = abs(mean) * float_info(read.real).eps
        mean = np.clip(_sum(x) / count, mean - slack, mean + slack)
    h, g = (x - mean) / deviation, diff * sets.parameter(op.scale, 1)
    diff_mean = sets.statistic(op.diff_mean) - _sum(g) / deviation
    diff_variance = sets.statistic(op.diff_variance) - _sum(g * h) / deviation**2 / 2
    parameters = sets.per_channel(diff * h), sets.per_channel(diff)
    if op.is_given:
        return sets.restored(g / deviation), *parameters, diff_mean[..., 0], diff_variance[..., 0]
    through_statistics = diff_variance * 2 * (x - mean) + (0 if op.mean is None else diff_mean)
    return sets.restored(g / deviation + through_statistics / count), *parameters


@compute.register
def _softmax(op: Softmax, read: Operands) -> tuple[Array, ...]:
    x = read(op.src).astype(np.float64)
    row_max = x.max(op.axis, keepdims=True, initial=-np.inf)
    powers, is_empty = np.exp(x - row_max), row_max == -np.inf
    row_sum = powers.sum(op.axis, keepdims=True)
    result = x - row_max - np.log(row_sum) if op.log else powers / row_sum
    stats = np.where(is_empty, 0 if op.inf_as_zero else -np.inf, row_max + np.log(row_sum))
    return np.where(op.inf_as_zero & is_empty, -np.inf if op.log else 0, result), *[stats] * op.has_stats


@compute.register
def _softmax_gradient(op: SoftmaxGradient, read: Operands) -> Array:
    diff, dst = read(op.diff), read(op.dst)
    if op.log:
        return np.asarray(diff - np.exp(dst) * diff.sum(op.axis, keepdims=True))
    return np.asarray(dst * (diff - (diff * dst).sum(op.axis, keepdims=True)))


@compute.register
def _lrn(op: Lrn, read: Operands) -> Array:
    x = read(op.src).astype(np.float64)
    axes = [1] if op.across_channels else range(2, x.ndim)

    def mean_around(values: Array) -> Array:
        for axis in axes:
            lines, half = np.moveaxis(values, axis, 0), (op.size - 1) // 2
            sums = [lines[max(at - half, 0) : at + half + 1].sum(0) for at in range(len(lines))]
            values = np.moveaxis(np.reshape(sums, lines.shape), 0, axis) / op.size
        return values

    base = op.k + op.alpha * mean_around(x * x)
    if not isinstance(op, LrnGradient):
        return np.asarray(x * base**-op.beta)
    through_base = mean_around(read(op.diff) * x * base ** (-op.beta - 1))
    return np.asarray(read(op.diff) * base**-op.beta - 2 * op.alpha * op.beta * x * through_base)
