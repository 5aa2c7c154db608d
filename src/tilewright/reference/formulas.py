"""What each operation and post-op computes, before rounding."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.core.arrays import Array
from tilewright.core.dims import Dim
from tilewright.core.errors import Unsupported, invalid
from tilewright.core.quantized import Quantized
from tilewright.core.tree import map_leaves
from tilewright.primitives.base.graph import Operand, Value
from tilewright.primitives.base.operation import Operation
from tilewright.primitives.base.post import PostBinary, PostEltwise, PostOp, PostPrelu, PostSelect, PostSum
from tilewright.primitives.conv.conv import Conv
from tilewright.primitives.elementwise.calibration import Scale, ZeroPoint
from tilewright.primitives.elementwise.eltwise import Binary, Eltwise, Prelu, Select
from tilewright.primitives.elementwise.iota import Iota
from tilewright.primitives.elementwise.quantize import Dequantize, Quantize
from tilewright.primitives.elementwise.reorder import Reorder, Size
from tilewright.primitives.matmul.matmul import GroupedMatmul, InnerProduct, Matmul
from tilewright.primitives.matmul.sparse import SparseMatmul
from tilewright.primitives.movement.gather import Gather
from tilewright.primitives.reductions.softmax import Softmax
from tilewright.primitives.windows.pool import Pool
from tilewright.primitives.windows.window import Sliding
from tilewright.reference import pointwise, products, quantization, windows
from tilewright.reference.numbers import largest, lowest, matmul, spread
from tilewright.reference.operands import Operands


@functools.singledispatch
def compute(op: Operation, read: Operands) -> Array | tuple[Array, ...]:
    """The result, and any further ones after it. Each family of operations registers its own."""
    dtype = read.node.result.dtype
    match op:
        case Eltwise():
            return pointwise.eltwise(read(op.src), op.algorithm, op.alpha, op.beta)
        case Binary():
            return pointwise.binary(read(op.a), read(op.b), op.algorithm)
        case Select():
            return pointwise.select(read(op.condition), read(op.a), read(op.b))
        case Prelu():
            return pointwise.prelu(read(op.src), read(op.weights))
        case Reorder():
            return read(op.src)
        case Dequantize():
            return read(op.q)
        case Quantize():
            scale, zero_point = read.parameters(op.scale, op.zero_point, read.shape, op.group)
            return quantization.quantized(read(op.src), scale, zero_point, dtype)
        case Scale():
            return quantization.scale(read(op.src), op.group, op.target, op.symmetric, dtype)
        case ZeroPoint():
            return quantization.zero_point(read(op.src), op.group, read(op.scale), dtype)
        case Size():
            return np.array(read.size(op.dim), np.int64)
        case Gather():
            return read(op.src).take(within(read(op.indices), read.size(op.src.shape[op.axis])), op.axis)
        case Softmax():
            x = read(op.src).astype(np.float64)
            result = _softmax(x, op.axis, op.inf_as_zero, op.log)
            return (result, _log_sum_exp(x, op.axis, op.inf_as_zero)) if op.has_stats else result
        case Iota():
            return np.indices(read.shape, sparse=True)[op.axis]
        case Matmul():
            return _with_bias(matmul(read(op.src), read(op.weights)), op.bias, read)
        case GroupedMatmul():
            bias = None if op.bias is None else read(op.bias)
            return products.grouped(read(op.src), read(op.weights), bias, read(op.group_ends))
        case SparseMatmul():
            matrix = map_leaves(lambda part, _: read(part), op.sparse)
            return _with_bias(products.sparse(matrix, read(op.dense), op.side), op.bias, read)
        case InnerProduct():
            src, weights = (x.reshape(len(x), math.prod(x.shape[1:])) for x in (read(op.src), read(op.weights)))
            return _with_bias(matmul(src, weights.T), op.bias, read)
        case Conv():
            total = windows.conv(read(op.src), read(op.weights), op.groups, window_axes(op, op.weights.shape[2:], read))
            return np.moveaxis(_with_bias(np.moveaxis(total, 1, -1), op.bias, read), -1, 1)
        case Pool(src=Quantized() as q, keeps_values=True):
            src, axes, sign = read(q.values), window_axes(op, op.kernel, read), np.where(read(q.scale) < 0, -1, 1)
            sign = spread(sign, src.shape, q.group)
            high = windows.max_pool(src, axes, lowest(dtype))
            low = -windows.max_pool(-src, axes, -(largest(dtype) if dtype.is_float else dtype.limits[1]))
            peaks = np.where(sign < 0, low, high)
            return (peaks, windows.winners(src, peaks, axes, op.last_nan_wins)) if read.node.extras else peaks
        case Pool(algorithm="max"):
            if_empty = lowest(op.src.dtype if isinstance(op.src, Value) else read.real)
            src, axes = read(op.src), window_axes(op, op.kernel, read)
            peaks = windows.max_pool(src, axes, if_empty)
            return (peaks, windows.winners(src, peaks, axes, op.last_nan_wins)) if read.node.extras else peaks
        case Pool():
            return windows.average_pool(
                read(op.src), window_axes(op, op.kernel, read), op.algorithm == "avg_include_padding"
            )
    raise Unsupported(f"{op.name}: the reference engine has no formula for it")


def apply(step: PostOp, value: Array, read: Operands) -> Array:
    match step:
        case PostEltwise():
            return pointwise.eltwise(value, step.algorithm, step.alpha, step.beta)
        case PostBinary():
            return pointwise.binary(value, read(step.other), step.algorithm)
        case PostPrelu():
            return pointwise.prelu(value, read(step.weights))
        case PostSelect():
            return pointwise.select(read(step.condition), value, read(step.other))
        case PostSum():
            held = pointwise.eltwise(read(read.node.result) - step.zero_point, "linear", step.scale, 0)
            return pointwise.binary(value, held, "add")
    raise Unsupported(f"post: the reference engine has no formula for {type(step).__name__}")


def _with_bias(total: Array, bias: Operand | None, read: Operands) -> Array:
    return total if bias is None else total + read(bias)


def window_axes(op: Sliding, kernel: Sequence[Dim], read: Operands, result: Sequence[int] = ()) -> list[windows.Axis]:
    """`result` is the forward pass's shape, where that is not the node's."""
    settings = zip(op.src.shape[2:], (result or read.shape)[2:], kernel, op.stride, op.dilation, *zip(*op.padding))
    return [windows.Axis(*map(read.size, setting)) for setting in settings]


def within(indices: Array, extent: int) -> Array:
    outside = indices[(indices < -extent) | (indices >= extent)]
    if outside.size:
        raise invalid("gather: indices", f"each from -n to n - 1, for an axis of size n = {extent}", int(outside[0]))
    return indices


def _log_sum_exp(x: Array, axis: int, inf_as_zero: bool) -> Array:
    peak = x.max(axis, keepdims=True, initial=-np.inf)
    found = peak + np.log(np.exp(x - peak).sum(axis, keepdims=True))
    return np.where(peak == -np.inf, 0 if inf_as_zero else -np.inf, found)


def _softmax(x: Array, axis: int, inf_as_zero: bool, log: bool) -> Array:
    peak = x.max(axis, keepdims=True, initial=-np.inf)
    powers = np.exp(x - peak)
    mass = powers.sum(axis, keepdims=True)
    result: Any = x - peak - np.log(mass) if log else powers / mass
    return np.where(inf_as_zero & (peak == -np.inf), -np.inf if log else 0, result)
