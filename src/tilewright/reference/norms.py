"""Reductions and normalisations."""

import math
from typing import Any

import numpy as np

from tilewright.core.arrays import Array
from tilewright.core.dtypes import S64
from tilewright.primitives.reduce import Reduction, ReductionGradient
from tilewright.reference import formulas
from tilewright.reference.numbers import is_exact
from tilewright.reference.operands import Operands


def _rows(x: Array, axes: tuple[int, ...]) -> Array:
    """With `axes` as one last axis."""
    kept = [n for axis, n in enumerate(x.shape) if axis not in axes]
    return np.moveaxis(x, axes, range(-len(axes), 0)).reshape(*kept, math.prod(x.shape[axis] for axis in axes))


@formulas.compute.register
def _reduce(op: Reduction, read: Operands) -> Array:
    x = _rows(read(op.src), op.axis)
    result: Any
    match op.algorithm:
        case "mean":
            result = x.sum(-1) / np.float64(x.shape[-1])
        case "mul" if is_exact(x) and read.node.result.dtype is not S64:
            result = np.where(x.all(-1), x.prod(-1, np.float64), 0)
        case "mul":
            result = x.prod(-1)
        case "sum" | "max" | "min" | "argmax" | "argmin":
            result = getattr(x, op.algorithm)(-1)
        case _:
            mass = (abs(x.astype(np.float64)) ** op.p).sum(-1)
            mass = np.maximum(mass, op.eps) if op.algorithm.endswith("max") else mass + op.eps
            result = mass if "power" in op.algorithm else mass ** (1 / op.p)
    return np.reshape(result, read.shape)


@formulas.compute.register
def _reduce_gradient(op: ReductionGradient, read: Operands) -> Array:
    x = read(op.src).astype(np.float64)
    diff = read(op.diff).reshape([1 if axis in op.axis else n for axis, n in enumerate(x.shape)])
    slope: Any
    match op.algorithm:
        case "sum":
            slope = 1
        case "mean":
            slope = 1 / np.float64(math.prod(x.shape[axis] for axis in op.axis))
        case "max" | "min":
            chosen = x == getattr(x, op.algorithm)(op.axis, keepdims=True)
            slope = chosen / chosen.sum(op.axis, keepdims=True)
        case "mul":
            zeros, rest = (x == 0).sum(op.axis, keepdims=True), x.prod(op.axis, keepdims=True, where=x != 0)
            slope = np.where(zeros == 0, rest / x, np.where((zeros == 1) & (x == 0), rest, 0))
        case _:
            mass = (abs(x) ** op.p).sum(op.axis, keepdims=True)
            slope = op.p * abs(x) ** (op.p - 1) * np.sign(x)
            is_max = op.algorithm.endswith("max")
            if "power" not in op.algorithm:
                slope = slope / op.p * (mass if is_max else mass + op.eps) ** (1 / op.p - 1)
            slope = np.where((x == 0) | (is_max & (mass < op.eps)), 0, slope)
    return np.asarray(diff * slope)
