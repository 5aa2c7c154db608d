"""Gathering, scattering and selecting by position."""

from typing import Any

import numpy as np

import tilewright as tw
from tilewright.core.dims import ceil_div, is_static, product
from tilewright.core.errors import invalid
from tilewright.onnx.arguments import Type
from tilewright.onnx.arithmetic import integer_mean, ordered, wrapped
from tilewright.onnx.node import Node, operator, read_axis
from tilewright.onnx.sizes import assume_natural
from tilewright.onnx.values import INT64, Tensor, in_type, is_float, limits
from tilewright.ops.shapes import along, flattened, indexed
from tilewright.ops.tracing import non_negative

MIN_CHUNK = 128  # of an axis that TopK cuts up
_REDUCTIONS = {"none": "set", "add": "add", "mul": "mul", "max": "max", "min": "min", "mean": "mean"}


@operator("Gather")
def _gather(node: Node) -> Any:
    x, position = node[0], node.constant(1)
    axis = node.axis(x.ndim)
    if isinstance(position, int) and node.raw(1).ndim == 0:
        return indexed(x, axis, position)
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


def _rows(x: Any, indices: Any, batches: int = 0) -> tuple[Any, Any]:
    """`x` with the axes that `indices` point into made one, and the positions along that."""
    depth, shape = batches + int(indices.shape[-1]), indices.shape[:-1]
    flat = tw.broadcast_to(0, shape, dtype="s64")
    for axis, extent in enumerate(x.shape[:depth]):
        # Gathering from the axis's own positions checks each index, and counts it from the start.
        own = tw.iota(shape, axis) if axis < batches else tw.gather(tw.iota(extent), indices[..., axis - batches])
        flat = flat * extent + own
    return x.reshape(product(x.shape[:depth]), *x.shape[depth:]), flat


@operator("GatherND")
def _gather_slices(node: Node) -> Any:
    return tw.gather(*_rows(node[0], node[1], node.get("batch_dims", 0)))


@operator("ScatterND")
def _scatter_slices(node: Node) -> Any:
    rows, flat = _rows(node[0], node[1])
    updates = node[2].reshape(flat.size, *rows.shape[1:])
    positions = tw.broadcast_to(along(flat, 0, rows.ndim), updates.shape)
    algorithm = node.choice("reduction", _REDUCTIONS, "none")
    return scattered(rows, positions, updates, 0, algorithm, node.dtype()).reshape(node[0].shape)


@operator("TensorScatter")
def _update_cache(node: Node) -> Any:
    cache, update = node[0], node[1]
    axis = node.axis(cache.ndim)
    positions = tw.iota(update.shape, axis) + (along(node[2], 0, cache.ndim) if node.has(2) else 0)
    if node.choice("mode", {"linear": False, "circular": True}):
        positions = tw.binary(positions, cache.shape[axis], "mod")
    return tw.scatter_elements(cache, positions, update, axis)


@operator("OneHot")
def _one_hot(node: Node) -> Tensor:
    indices, [depth] = in_type(node[0], INT64), node.sizes(1)
    axis, depth = node.axis(indices.ndim + 1), int(depth) if isinstance(depth, float) else depth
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
    x, [count] = node[0], node.setting("k", 1)
    axis = node.axis(x.ndim)
    node.ignore("sorted")  # any order will do without it
    if is_static(count, x.shape[axis]) and not 0 <= count <= x.shape[axis]:
        raise invalid("k", f"from 0 to {x.shape[axis]}", count)
    assume_natural(count, x.shape[axis] - count)
    chosen = _best(ordered(x, node.dtype()), axis, count, bool(node.get("largest", 1)))
    return tw.gather_elements(x, chosen, axis), Tensor(chosen, INT64)


def _best(key: Any, axis: int, count: Any, is_largest: bool) -> Any:
    """Their positions, in order. Ranking is quadratic, so a long axis is first thinned to the best of each chunk."""
    before, (extent, *after) = key.shape[:axis], key.shape[axis:]
    if not is_static(count, extent) or extent <= (chunk := max(4 * count, MIN_CHUNK)):
        return _ranked(key, axis, count, is_largest)
    chunks = ceil_div(extent, chunk)
    span = (-np.inf, np.nan) if is_float(key.dtype) else (limits(key.dtype).min, limits(key.dtype).max)
    padding = [(0, chunks * chunk - extent if each == axis else 0) for each in range(key.ndim)]
    key = tw.pad(key, padding, value=span[not is_largest])
    inside = _ranked(key.reshape(*before, chunks, chunk, *after), axis + 1, count, is_largest)
    kept = (inside + along(tw.iota(chunks) * chunk, axis, inside.ndim)).reshape(*before, chunks * count, *after)
    return tw.gather_elements(kept, _best(tw.gather_elements(key, kept, axis), axis, count, is_largest), axis)


def _exceeds(a: Any, b: Any) -> Any:
    """NaN is above every number."""
    return ~(a <= b) & (b == b) if is_float(a.dtype) else a > b


def _ranked(key: Any, axis: int, count: Any, is_largest: bool) -> Any:
    """Each element's rank is the number of those that come before it."""
    own, other = indexed(key, axis + 1, None), indexed(key, axis, None)
    is_earlier = along(tw.iota(key.shape[axis]), axis + 1, own.ndim) < along(tw.iota(key.shape[axis]), axis, own.ndim)
    high, low = (other, own) if is_largest else (own, other)
    is_before = tw.select(is_earlier, ~_exceeds(low, high), _exceeds(high, low))
    ranks, positions = tw.reduce(is_before, "sum", axis + 1, dtype="s32"), tw.iota(key.shape, axis, dtype="s64")
    return indexed(tw.scatter_elements(positions, ranks, positions, axis), axis, slice(count))


def _true_positions(node: Node, condition: Any) -> Any:
    """In row-major order. How many there are is a size, so it must be known."""
    is_true = flattened(condition) != 0
    count = int(node.scope.known(Tensor(tw.reduce(is_true, "sum", dtype="s64"), INT64)))
    places, spare = tw.select(is_true, tw.cumsum(is_true) - 1, count), tw.iota(count + 1, dtype="s64")
    return tw.scatter_elements(spare, places, tw.iota(condition.size))[:count]


@operator("NonZero")
def _non_zero(node: Node) -> Tensor:
    shape, flat = node[0].shape or (1,), _true_positions(node, node[0])[None]
    strides = [product(shape[axis + 1 :]) for axis in range(len(shape))]
    rows = [tw.binary(tw.binary(flat, stride, "floor_div"), extent, "mod") for stride, extent in zip(strides, shape)]
    return Tensor(tw.concat(rows, 0), INT64)


@operator("Compress")
def _compress(node: Node) -> Any:
    x, axis = node[0], node.get("axis")
    x, axis = (flattened(x), 0) if axis is None else (x, read_axis(axis, x.ndim))
    return tw.gather(x, _true_positions(node, node[1]), axis)
