"""Dense, grouped and sparse matrix products, and the inner product."""

import itertools
import math

import numpy as np

from tilewright.core.arrays import Array
from tilewright.core.errors import InvalidArgument, invalid
from tilewright.primitives.matmul.matmul import GroupedMatmul, InnerProduct, Matmul
from tilewright.primitives.matmul.sparse import SparseMatmul
from tilewright.reference.formulas import compute
from tilewright.reference.numbers import matmul
from tilewright.reference.operands import Operands


@compute.register
def _matmul(op: Matmul, read: Operands) -> Array:
    return read.plus(op.bias, matmul(read(op.src), read(op.weights)))


@compute.register
def _inner_product(op: InnerProduct, read: Operands) -> Array:
    src, weights = (x.reshape(len(x), math.prod(x.shape[1:])) for x in (read(op.src), read(op.weights)))
    return read.plus(op.bias, matmul(src, weights.T))


@compute.register
def _grouped(op: GroupedMatmul, read: Operands) -> Array:
    src, weights, ends = read(op.src), read(op.weights), read(op.group_ends).tolist()
    edges, extent = [0, *ends], src.shape[weights.ndim == 2]
    if edges != sorted(edges) or edges[-1] != extent:
        raise invalid("matmul: group_ends", f"ends that never fall, from 0 up to the last, which is {extent}", ends)
    groups = [slice(*pair) for pair in itertools.pairwise(edges)]
    biases = np.broadcast_to(0 if op.bias is None else read(op.bias), (len(ends), weights.shape[-1]))
    if weights.ndim == 2:
        return np.stack([matmul(src[:, group], weights[group]) + b for group, b in zip(groups, biases)])
    return np.concatenate([matmul(src[group], w) + b for group, w, b in zip(groups, weights, biases)])


@compute.register
def _sparse(op: SparseMatmul, read: Operands) -> Array:
    """What the matrix does not store meets no NaN."""
    matrix, dense, side = op.sparse, read(op.dense), op.side
    values, rows, columns = read(matrix.values), read(matrix.rows), read(matrix.columns)
    shape = tuple(map(read.size, matrix.shape))
    malformed = InvalidArgument(f"matmul: {side}: expected indices that fit its shape {shape}, got others")
    if matrix.format == "csr":
        if rows[0] != 0 or rows[-1] > len(values) or (np.diff(rows) < 0).any():
            raise malformed
        rows = np.repeat(np.arange(shape[0]), np.diff(rows))
    if any(((indices < 0) | (indices >= n)).any() for indices, n in zip((rows, columns), shape)):
        raise malformed
    columns = columns[: len(rows)]
    targets, sources, count = (rows, columns, shape[0]) if side == "src" else (columns, rows, shape[1])
    axis = -2 if side == "src" and dense.ndim > 1 else -1
    lines = np.moveaxis(dense, axis, 0).copy()
    result = np.zeros((count, *lines.shape[1:]), np.result_type(values, dense))
    order = np.argsort(targets)
    for target, (start, stop) in enumerate(itertools.pairwise(np.searchsorted(targets[order], np.arange(count + 1)))):
        result[target] = np.tensordot(values[order[start:stop]], lines[sources[order[start:stop]]], 1)
    return read.plus(op.bias, np.moveaxis(result, 0, axis))
