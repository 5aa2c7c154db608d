"""Reading and writing through indices and masks."""

from typing import Any

import numpy as np

from tilewright.core.arrays import Array
from tilewright.core.dims import Dim
from tilewright.core.errors import invalid
from tilewright.primitives.base.graph import Operand
from tilewright.primitives.movement.advanced import Index, IndexPut, PutMask, ViewAt
from tilewright.primitives.movement.elements import GatherElements, ScatterElements
from tilewright.primitives.movement.gather import Gather, GatherBackward
from tilewright.reference.formulas import compute
from tilewright.reference.numbers import cast
from tilewright.reference.operands import Operands

_COMBINE = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def _checked(read: Operands, operand: Operand, size: Dim) -> Array:
    indices, extent = read(operand), read.size(size)
    outside = indices[(indices < -extent) | (indices >= extent)]
    if outside.size:
        where = f"{read.node.operation.name.removesuffix('_backward')}: indices"
        raise invalid(where, f"each from -n to n - 1, for an axis of size n = {extent}", int(outside[0]))
    return indices


def _indices(op: Gather, read: Operands) -> Array:
    return _checked(read, op.indices, op.src.shape[op.axis])


@compute.register
def _gather(op: Gather, read: Operands) -> Array:
    return read(op.src).take(_indices(op, read), op.axis)


@compute.register
def _gather_backward(op: GatherBackward, read: Operands) -> Array:
    result = np.zeros(read.shape)
    where: Any = (*[slice(None)] * op.axis, _indices(op, read))
    np.add.at(result, where, read(op.diff_dst))
    return result


def _element_indices(op: GatherElements, read: Operands) -> Any:
    indices = _indices(op, read)
    return tuple(indices if axis == op.axis else own for axis, own in enumerate(np.indices(indices.shape)))


@compute.register
def _gather_elements(op: GatherElements, read: Operands) -> Array:
    return np.asarray(read(op.src)[_element_indices(op, read)])


@compute.register
def _scatter_elements(op: ScatterElements, read: Operands) -> Array:
    result = read(op.src).astype(np.result_type(read(op.src), read(op.updates)))
    return _scattered(result, _element_indices(op, read), read(op.updates), op.algorithm)


def _scattered(result: Array, where: Any, updates: Array, algorithm: str) -> Array:
    """As vectors, since NumPy goes through the indices in the order in which they lie in memory."""
    *indices, updates = map(np.ravel, np.broadcast_arrays(*where, updates))
    if algorithm == "set":
        result[tuple(indices)] = updates
    else:
        _COMBINE[algorithm].at(result, tuple(indices), updates)
    return result


def _coordinates(op: Index, read: Operands) -> Any:
    given, rank = iter(op.indices), len(op.indices[0].shape)
    return tuple(
        _checked(read, next(given), size)
        if axis is None
        else np.arange(read.size(size)).reshape(read.size(size), *[1] * (rank - 1 - axis))
        for axis, size in zip(op.axes, op.src.shape)
    )


@compute.register
def _index(op: Index, read: Operands) -> Array:
    return np.asarray(read(op.src)[_coordinates(op, read)])


def view_at(op: ViewAt, read: Operands) -> Array:
    pairs = zip(op.axes, _coordinates(op, read))
    return read.arrays[op.src][*(position.item() if axis is None else slice(None) for axis, position in pairs), ...]


@compute.register
def _index_put(op: IndexPut, read: Operands) -> Array:
    """In the array's own type."""
    src, updates = read(op.src), read(op.updates)
    result = _scattered(cast(src, read.node.result.dtype), _coordinates(op, read), updates, op.algorithm)
    return result.astype(src.dtype)


@compute.register
def _put_mask(op: PutMask, read: Operands) -> Array:
    return np.where(read(op.mask), read(op.updates), read(op.src))
