"""Constants, shapes, views, and what joins or repeats."""

import itertools
import math
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.core.dims import ceil_div, is_static, product
from tilewright.core.errors import invalid
from tilewright.onnx.arguments import carrier
from tilewright.onnx.node import Node, operator, read_axis
from tilewright.onnx.reading import element_type
from tilewright.onnx.sizes import MAX_SIZES, assume_equal, assume_natural, lower_bound
from tilewright.onnx.values import INT64, Tensor, is_float
from tilewright.ops.numpy.creation import count_of_steps, eye, ramp, triangle
from tilewright.ops.numpy.joining import tile
from tilewright.ops.numpy.shapes import with_matrices
from tilewright.ops.shapes import indexed, joined, split
from tilewright.ops.tracing import broadcast_size

ENDLESS = 2**31 - 1  # a slice bound from here on means the end of a symbolic axis


@operator("Constant")
def _constant(node: Node) -> Any:
    [name] = node.attributes
    value = node.attribute(name)
    if name != "value" and not name.startswith(("value_float", "value_int")):
        raise tw.Unsupported(f"a constant's {name} is not supported")
    array = value if name == "value" else np.array(value, np.float32 if "float" in name else np.int64)
    carrier(array.dtype)
    return array


@operator("Identity")
def _identity(node: Node) -> Tensor:
    return node.tensor(0)


@operator("Shape")
def _shape(node: Node) -> Tensor:
    return Tensor(np.array(node.raw().shape[node.get("start") : node.get("end")], object), INT64)


@operator("Size")
def _size(node: Node) -> Tensor:
    return Tensor(np.array(node.raw().size, object), INT64)


def _is_like_a_shape(x: Any, shape: list[Any]) -> bool:
    is_integral = isinstance(x, np.ndarray) and x.dtype.kind in "Oib"
    return is_integral and is_static(*shape) and math.prod(shape) <= MAX_SIZES


def _expanded(node: Node, x: Tensor, shape: list[Any]) -> Tensor:
    if tuple(shape) == x.data.shape:
        return x
    assume_natural(*shape)
    if _is_like_a_shape(x.data, shape):
        return Tensor(np.broadcast_to(x.data, shape), x.dtype)
    return Tensor(tw.broadcast_to(node.scope.traced(x), shape), x.dtype)


@operator("ConstantOfShape")
def _filled(node: Node) -> Tensor:
    value = node.get("value", np.zeros(1, np.float32))
    return _expanded(node, Tensor(value.reshape(()), value.dtype), node.sizes(0))


@operator("Expand")
def _expand(node: Node) -> Tensor:
    assume_natural(*(wanted := node.sizes(1)))
    pairs = itertools.zip_longest(node.raw().shape[::-1], wanted[::-1], fillvalue=1)
    return _expanded(node, node.tensor(0), [broadcast_size(*pair) for pair in pairs][::-1])


@operator("Range")
def _range(node: Node) -> Any:
    dtype, [start], [stop], [step] = node.dtype(), node.sizes(0), node.sizes(1), node.static(node.sizes(2))
    node.ignore("stash_type")  # f64 is as precise as any
    if is_float(dtype):
        return ramp(max(math.ceil((stop - start) / step), 0), start, step, "f64").astype(dtype)
    count = count_of_steps(start, stop, step)
    if is_static(start, count) and count <= MAX_SIZES:
        return np.array([start + n * step for n in range(int(count))], dtype)
    return ramp(count, start, step, carrier(dtype))


@operator("EyeLike")
def _eye(node: Node) -> Tensor:
    (rows, columns), dtype = node.raw().shape, element_type(node.get("dtype")) if node.get("dtype") else node.dtype()
    return Tensor(eye(rows, columns, node.get("k"), carrier(dtype)), dtype)


@operator("Trilu")
def _triangle(node: Node) -> Any:
    x, [offset] = with_matrices(node[0], "Trilu"), node.sizes(1) if node.has(1) else [0]
    return triangle(x, offset, is_upper=bool(node.get("upper")))


def _reshaped(node: Node, shape: list[Any]) -> Tensor:
    return Tensor((node.raw() if is_static(*shape) else node[0]).reshape(shape), node.dtype())


@operator("Reshape")
def _reshape(node: Node) -> Tensor:
    own, shape, copies = node.raw().shape, node.setting("shape", 1), not node.get("allowzero")
    for axis, size in enumerate(shape):  # 0 and -1 would mean other sizes
        if not is_static(size) and (size,) != own[axis : axis + 1]:
            assume_natural(size - 1 if copies else size)
    return _reshaped(node, [own[axis] if n == 0 and copies else n for axis, n in enumerate(shape)])


@operator("Flatten")
def _flatten(node: Node) -> Tensor:
    shape, axis = node.raw().shape, node.attribute("axis")
    axis = axis if axis == len(shape) else read_axis(axis, len(shape))
    return _reshaped(node, [product(shape[:axis]), product(shape[axis:])])


@operator("Squeeze")
def _squeeze(node: Node) -> Tensor:
    shape, axes = node.raw().shape, node.setting("axes", 1)
    axes = [read_axis(axis, len(shape)) for axis in axes or ()]
    axes = axes or [axis for axis, size in enumerate(node.static(shape)) if size == 1]
    return _reshaped(node, [size for axis, size in enumerate(shape) if axis not in axes])


@operator("Unsqueeze")
def _unsqueeze(node: Node) -> Tensor:
    shape, axes = list(node.raw().shape), node.setting("axes", 1)
    for axis in sorted([read_axis(axis, len(shape) + len(axes)) for axis in axes]):
        shape.insert(axis, 1)
    return _reshaped(node, shape)


@operator("Transpose")
def _transpose(node: Node) -> Tensor:
    return Tensor(node.raw().transpose(*node.get("perm", ())), node.dtype())


def _span(start: Any, stop: Any, step: int, extent: Any) -> slice:
    """ONNX clamps the bounds. Among symbolic sizes they are taken to be inside and in order, as each call checks."""
    if step == 0:
        raise invalid("steps", "numbers other than 0", step)
    if max(abs(n) for n in (start, stop, step) if is_static(n)) >= ENDLESS and not is_static(extent):
        assume_natural(ENDLESS - 1 - extent)

    def bound(value: Any, low: Any, high: Any) -> Any:
        if not is_static(value):
            is_from_end = lower_bound(-value) >= 0
            assume_natural(-value - 1 if is_from_end else value)
            return value + extent if is_from_end else value
        if is_static(extent):
            return min(max(value + extent if value < 0 else value, low), high)
        if abs(value) >= ENDLESS:
            return high if value > 0 else low
        return value + extent if value < 0 else value

    if step > 0:
        low, high = bound(start, 0, extent), bound(stop, 0, extent)
    else:
        low, high = bound(stop, -1, extent - 1) + 1, bound(start, 0, extent - 1) + 1
        if not is_static(high):  # a start before the first element is moved to that
            assume_natural(high - 1)
    if is_static(extent, low, high) and high <= low:
        return slice(0, 0)
    assume_natural(low, high - low, extent - high)
    stride = min(abs(step), max(extent, 1) if is_static(extent) else ENDLESS)
    return slice(low, high, stride) if step > 0 else slice(high - 1, None if low == 0 else low - 1, -stride)


@operator("Slice")
def _slice(node: Node) -> Tensor:
    shape, starts, stops = node.raw().shape, node.setting("starts", 1), node.setting("ends", 2)
    axes, steps = node.setting("axes", 3) or range(len(starts)), node.setting("steps", 4) or [1] * len(starts)
    if len({read_axis(axis, len(shape)) for axis in axes}) < len(axes):
        raise invalid("axes", "each at most once", axes)
    x = node.raw() if is_static(*starts, *stops) else node[0]
    for axis, start, stop, step in zip(axes, starts, stops, node.static(steps), strict=True):
        x = indexed(x, read_axis(axis, len(shape)), _span(start, stop, step, shape[axis]))
    return Tensor(x, node.dtype())


@operator("Split")
def _split(node: Node) -> tuple[Tensor, ...]:
    axis, count = node.axis(node.raw().ndim, 0), len(node.outputs)
    if node.get("num_outputs", count) != count:
        raise invalid("num_outputs", f"{count}, as many as the node has", node.get("num_outputs"))
    extent = node.raw().shape[axis]
    each = ceil_div(extent, count)
    lengths = node.setting("split", 1) or [*[each] * (count - 1), extent - each * (count - 1)]
    if is_static(extent, *lengths) and (sum(lengths) != extent or min(lengths) < 0):
        raise invalid("split", f"lengths that add up to {extent}", lengths)
    assume_natural(*lengths)
    assume_equal(sum(lengths), extent, "the sum of the lengths")
    parts = split(node.raw() if is_static(*lengths) else node[0], axis, lengths)
    return tuple(Tensor(part, node.dtype()) for part in parts)


@operator("Concat")
def _concat(node: Node) -> Any:
    return joined(node.all(), node.get("axis", 1))


@operator("Tile")
def _tile(node: Node) -> Any:
    x, counts = node[0], node.sizes(1)
    if len(counts) != x.ndim:
        raise invalid("repeats", f"a count for each of {x.ndim} axes", counts)
    return x if all(count == 1 for count in counts) else tile(x, counts)


@operator("Pad")
def _pad(node: Node) -> Any:
    x, amounts = node[0], node.setting("pads", 1) or node.get("paddings", [])
    axes = [read_axis(axis, x.ndim) for axis in node.setting("axes", 3, [*range(x.ndim)])]
    pairs = dict(zip(axes, zip(amounts[: len(axes)], amounts[len(axes) :], strict=True), strict=True))
    padding, mode = [pairs.get(axis, (0, 0)) for axis in range(x.ndim)], node.get("mode", "constant")
    if mode != "constant":
        assume_natural(*(n for n in amounts if not is_static(n)))
    if mode != "constant" and any(isinstance(n, int) and n < 0 for n in amounts):  # ONNX cuts first
        x = tw.pad(x, [[min(n, 0) for n in pair] for pair in padding])
        padding = [(max(before, 0), max(after, 0)) for before, after in padding]
    value = node.constant(2) if node.has(2) and node.raw(2).size != 0 else node.get("value", 0)
    if value is not None or mode != "constant":
        return tw.pad(x, padding, mode, 0 if value is None else np.array(value, node.dtype()).astype(x.dtype).item())
    inside = tw.pad(tw.broadcast_to(True, x.shape, dtype="bool"), padding)
    return tw.select(inside, tw.pad(x, padding), node[2].reshape(()))


@operator("DepthToSpace", "SpaceToDepth")
def _blocks(node: Node) -> Any:
    (batch, channels, height, width), side = node[0].shape, node.attribute("blocksize")
    is_depth_first = node.choice("mode", {"DCR": False, "CRD": True}, "DCR")
    if node.kind == "SpaceToDepth":
        x = node[0].reshape(batch, channels, height // side, side, width // side, side)
        x = x.transpose((0, 1, 3, 5, 2, 4) if is_depth_first else (0, 3, 5, 1, 2, 4))
        return x.reshape(batch, channels * side * side, height // side, width // side)
    channels //= side * side
    x = node[0].reshape(batch, *((channels, side, side) if is_depth_first else (side, side, channels)), height, width)
    x = x.transpose((0, 1, 4, 2, 5, 3) if is_depth_first else (0, 3, 4, 1, 5, 2))
    return x.reshape(batch, channels, height * side, width * side)
