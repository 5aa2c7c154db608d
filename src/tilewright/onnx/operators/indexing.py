"""Gathering, scattering and selecting by position."""

from collections.abc import Callable
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.api.submit import submit
from tilewright.core.dims import is_static
from tilewright.core.errors import invalid
from tilewright.onnx.arguments import Type
from tilewright.onnx.arithmetic import integer_mean, ordered, wrapped
from tilewright.onnx.bounds import assume_equal, assume_natural
from tilewright.onnx.node import Node, operator, read_axis
from tilewright.onnx.values import INT64, Tensor, in_type, is_float
from tilewright.ops.numpy.indexing import parse
from tilewright.ops.numpy.operands import cast, widened
from tilewright.ops.numpy.taking import along_axis, unraveled
from tilewright.ops.shapes import along, flattened, indexed
from tilewright.ops.tracing import non_negative
from tilewright.primitives.serial.compaction import Compaction

_REDUCTIONS = {"none": "set", "add": "add", "mul": "mul", "max": "max", "min": "min", "mean": "mean"}


@operator("Gather")
def _gather(node: Node) -> Any:
    x, position = node[0], node.constant(1)
    axis = node.axis(x.ndim)
    if isinstance(position, int) and node.raw(1).ndim == 0:
        return indexed(x, axis, position)
    indices, extent = node.raw(1), x.shape[axis]
    if isinstance(indices, np.ndarray) and indices.dtype.kind == "i" and isinstance(extent, int):
        for index in indices[(indices < -extent) | (indices >= extent)][:1]:  # now, so that only its branch fails
            raise invalid("indices", f"positions within an axis of size {extent}", int(index))
    return tw.gather(x, node[1], axis)


def looked_up(table: Any, ids: Any) -> Any:
    """Rows of a table, for the operators that take a negative id for an error."""
    return tw.gather(table, non_negative(ids, table.shape[0], ids.dtype))


@operator("GatherElements")
def _gather_elements(node: Node) -> Any:
    return tw.gather_elements(node[0], node[1], node.attribute("axis"))


@operator("ScatterElements", "Scatter")
def _scatter_elements(node: Node) -> Any:
    algorithm = node.choice("reduction", _REDUCTIONS, "none")
    return scattered(node[0], node[1], node[2], node.attribute("axis"), algorithm, node.dtype())


def scattered(x: Any, positions: Any, updates: Any, axis: int, algorithm: str, dtype: Type) -> Any:
    """`tw.scatter_elements` of values of ONNX's `dtype`, which also takes "mean"."""

    def combined(x: Any, updates: Any, algorithm: str = "add", **keywords: Any) -> Any:
        return tw.scatter_elements(x, positions, updates, axis, algorithm, **keywords)

    return _reduced(combined, x, updates, algorithm, dtype)


def _reduced(combined: Callable[..., Any], x: Any, updates: Any, algorithm: str, dtype: Type) -> Any:
    """`combined` scatters into a copy, as `tw.scatter_elements` does."""
    if algorithm in ("max", "min"):
        return ordered(combined(ordered(x, dtype), ordered(updates, dtype), algorithm), dtype)
    if algorithm == "mean":
        counts = combined(tw.broadcast_to(1, x.shape, dtype="s64"), 1)
        if is_float(dtype):
            return tw.binary(combined(x, updates, dtype="f64"), counts, "div", dtype=dtype)
        return integer_mean(combined, [x, updates], counts, dtype, truncates=False).data
    if algorithm == "set" or dtype.kind not in "iu":
        return combined(x, updates, algorithm)
    return wrapped(combined(x, updates, algorithm, dtype="s64"), dtype).data


def _coordinates(indices: Any, depth: int, batches: int = 0) -> list[Any]:
    """An index for each of the axes that the last axis of `indices` counts, after those of the batch."""
    shape = indices.shape[:-1]
    assume_equal(indices.shape[-1], depth, "the last size of the indices")
    if depth < 1:
        raise invalid("indices", "a last axis of size 1 or more", indices.shape)
    own = [along(tw.iota(shape[axis]), axis, len(shape)) for axis in range(batches)]
    return [*own, *(indices[..., axis] for axis in range(depth))]


@operator("GatherND")
def _gather_slices(node: Node) -> Any:
    [depth] = node.static(node[1].shape[-1:])  # it decides the rank
    return parse(node[0], _coordinates(node[1], depth, node.get("batch_dims", 0))).picked().read()


@operator("ScatterND")
def _scatter_slices(node: Node) -> Any:
    index = _coordinates(node[1], node[0].ndim + node[1].ndim - 1 - node[2].ndim)

    def combined(x: Any, updates: Any, algorithm: str = "add", dtype: Any = None) -> Any:
        wide = cast(x, dtype) if dtype else x if algorithm == "set" else widened(x)
        return cast(parse(wide, index).picked().updated(updates, algorithm), dtype or x.dtype)

    return _reduced(combined, node[0], node[2], node.choice("reduction", _REDUCTIONS, "none"), node.dtype())


@operator("TensorScatter")
def _update_cache(node: Node) -> Any:
    cache, update = node[0], node[1]
    axis = node.axis(cache.ndim)
    positions = along(tw.iota(update.shape[axis]), axis, cache.ndim)
    positions = positions + along(node[2], 0, cache.ndim) if node.has(2) else positions
    if node.choice("mode", {"linear": False, "circular": True}):
        positions = tw.binary(positions, cache.shape[axis], "mod")
    return along_axis(cache, positions, axis, "TensorScatter").updated(update)


@operator("OneHot")
def _one_hot(node: Node) -> Tensor:
    indices, axis = in_type(node[0], INT64), node.axis(node[0].ndim + 1)
    [depth] = [node.scope.size(in_type(node[1], INT64))] if is_float(node.dtype(1)) else node.sizes(1)
    indices = indices if node.dtype().kind == "u" else tw.select(indices < 0, indices + depth, indices)
    indices = indexed(indices, axis, None)
    is_hot = indices == along(tw.iota(depth), axis, indices.ndim)
    return Tensor(tw.select(is_hot, node[2][1], node[2][0]), node.dtype(2))


@operator("ReverseSequence")
def _reverse(node: Node) -> Any:
    x, axis = node[0], node.attribute("time_axis")
    time, lengths = tw.iota(x.shape, axis), along(node[1], node.attribute("batch_axis"), x.ndim)
    return tw.gather_elements(x, tw.select(time < lengths, lengths - 1 - time, time), axis)


@operator("TopK")
def _top(node: Node) -> tuple[Any, Tensor]:
    x, [count] = node[0], node.sizes(1) if node.has(1) else [node.attribute("k")]
    axis = node.axis(x.ndim)
    node.ignore("sorted")  # any order will do without it
    if is_static(count, x.shape[axis]) and not 0 <= count <= x.shape[axis]:
        raise invalid("k", f"from 0 to {x.shape[axis]}", count)
    assume_natural(count, x.shape[axis] - count)
    values, chosen = tw.top_k(ordered(x, node.dtype()), count, axis, largest=bool(node.get("largest", 1)))
    return ordered(values, node.dtype()), Tensor(chosen, INT64)


def _true_positions(node: Node, condition: Any) -> Any:
    """In row-major order."""
    padded, count = submit(Compaction(flattened(condition)), {})
    return padded[: node.scope.size(count)]


@operator("NonZero")
def _non_zero(node: Node) -> Tensor:
    return Tensor(np.stack(unraveled(_true_positions(node, node[0]), node[0].shape)), INT64)


@operator("Compress")
def _compress(node: Node) -> Any:
    x, axis = node[0], node.get("axis")
    x, axis = (flattened(x), 0) if axis is None else (x, read_axis(axis, x.ndim))
    return tw.gather(x, _true_positions(node, node[1]), axis)
