"""Constants, shapes, views, and what joins or repeats."""

import contextlib
import itertools
import math
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.compiler.tracing.traced import Traced
from tilewright.core.desc import MAX_ELEMENTS
from tilewright.core.dims import Dim, Shape, Symbolic, ceil_div, is_static, product, symbols
from tilewright.core.errors import invalid
from tilewright.onnx import ratios
from tilewright.onnx.arguments import carrier
from tilewright.onnx.arithmetic import FLOAT64
from tilewright.onnx.bounds import assume_equal, assume_natural, equal, less, lower_bound, maximum, minimum
from tilewright.onnx.dependence import Undetermined, undetermined
from tilewright.onnx.limits import MAX_SIZES
from tilewright.onnx.node import Node, operator, read_axis
from tilewright.onnx.reading import element_type
from tilewright.onnx.sizes import chosen
from tilewright.onnx.values import INT64, Tensor, in_type, is_float
from tilewright.ops.numpy.creation import eye, ramp, triangle
from tilewright.ops.numpy.joining import tile
from tilewright.ops.numpy.shapes import with_matrices
from tilewright.ops.shapes import indexed, joined, split
from tilewright.ops.tracing import broadcast_size, current_trace, guarded, require, size_of

ENDLESS = 2**31 - 1  # a slice bound from here on means the end of a symbolic axis
_NO_STEP = "run: expected a step other than 0"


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
    assume_natural(*node.raw().shape)  # which they are, and the arithmetic on them may now count on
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
    node.ignore("stash_type")  # f64 is as precise as any
    if is_float(dtype := node.dtype()):
        return _float_range(node).astype(dtype)
    [start], [stop], [step] = map(node.integers, range(3))
    if isinstance(step, int) and not isinstance(start, Traced) and not isinstance(stop, Traced):
        count = maximum(ceil_div(stop - start if step > 0 else start - stop, abs(step)), 0)
    else:
        first, last, stride = (in_type(node[place], INT64).reshape(()) for place in range(3))
        count = size_of(guarded(np.maximum(-((first - last) // stride), 0), stride == 0, _NO_STEP))
    if all(isinstance(n, int) for n in (start, step, count)) and count <= MAX_SIZES:
        return np.array([start + n * step for n in range(int(count))], dtype)
    return ramp(count, start, step, carrier(dtype))


def _float_range(node: Node) -> Any:
    with contextlib.suppress(Undetermined):
        start, stop, step = (node.known(place).item() for place in range(3))
        return ramp(max(math.ceil((stop - start) / step), 0), start, step, "f64")
    start, stop, step = (in_type(node[place], FLOAT64).reshape(()) for place in range(3))
    if not any(isinstance(node.raw(place), Traced) for place in range(3)):
        with contextlib.suppress(ratios.Undecided):
            first, last, stride = (node.raw(place).item() for place in range(3))
            steps = ratios.rounded(ratios.divide(ratios.add(last, first, -1), stride), is_up=True)
            return ramp(maximum(ratios.integer(steps), 0), start, step, "f64")
    count = np.maximum(np.ceil((stop - start) / step), 0).astype(INT64)
    return ramp(size_of(guarded(count, step == 0, _NO_STEP)), start, step, "f64")


@operator("EyeLike")
def _eye(node: Node) -> Tensor:
    (rows, columns), dtype = node.raw().shape, element_type(node.get("dtype")) if node.get("dtype") else node.dtype()
    return Tensor(eye(rows, columns, node.get("k"), carrier(dtype)), dtype)


@operator("Trilu")
def _triangle(node: Node) -> Any:
    x, [offset] = with_matrices(node[0], "Trilu"), node.integers(1) if node.has(1) else [0]
    return triangle(x, offset, is_upper=bool(node.get("upper")))


def _reshaped(node: Node, shape: list[Any]) -> Tensor:
    return Tensor((node.raw() if is_static(*shape) else node[0]).reshape(shape), node.dtype())


@operator("Reshape")
def _reshape(node: Node) -> Tensor:
    own, shape, copies = node.raw().shape, _integers(node, "shape", 1), not node.get("allowzero")
    if copies:
        shape = [_copied(size, own, axis) for axis, size in enumerate(shape)]
    if any(isinstance(size, Traced) for size in shape):
        is_open = any(isinstance(size, int) and size == -1 for size in shape)
        rest = np.maximum(abs(math.prod(shape)), 1)
        shape = [
            size_of(n if is_open else tw.select(n == -1, product(own) // rest, n)) if isinstance(n, Traced) else n
            for n in shape
        ]
    elif -1 not in shape and len(doubtful := [n for n in shape if lower_bound(n) < 0]) == 1:
        rest = product(n for n in shape if n is not doubtful[0])
        shape = [chosen(equal(n, -1), product(own) // rest, n) if n is doubtful[0] else n for n in shape]
    assume_natural(*(size for size in shape if not is_static(size)))
    return _reshaped(node, shape)


def _copied(size: Any, own: Shape, axis: int) -> Any:
    """A size of 0 stands for the axis's own. That of an array which the model computes on never was meant to."""
    if not isinstance(size, Traced) and is_static(size):
        return own[axis] if size == 0 else size
    if axis >= len(own):
        return size
    if isinstance(size, Traced):
        return tw.select(size == 0, own[axis], size)
    if lower_bound(size) > 0 or own[axis] // size * size == own[axis]:
        return size
    shapes = itertools.chain([own], (node.result.shape for node in current_trace().graph.nodes))
    if all(symbols([size]).isdisjoint(symbols(shape)) for shape in shapes):
        return chosen(equal(size, 0), own[axis], size)
    require(minimum(own[axis], 1), maximum(size, -size), f"run: Reshape: expected the size {size} not to be 0")
    return size


def _integers(node: Node, name: str, place: int) -> Any:
    return node.integers(place) if node.has(place) else node.setting(name, place)


@operator("Flatten")
def _flatten(node: Node) -> Tensor:
    shape, axis = node.raw().shape, node.attribute("axis")
    axis = axis if axis == len(shape) else read_axis(axis, len(shape))
    return _reshaped(node, [product(shape[:axis]), product(shape[axis:])])


@operator("Squeeze")
def _squeeze(node: Node) -> Tensor:
    shape, axes = node.raw().shape, node.setting("axes", 1)
    axes = [read_axis(axis, len(shape)) for axis in axes or ()]
    axes = axes or [axis for axis, size in enumerate(shape) if _is_one(node, size)]
    return _reshaped(node, [size for axis, size in enumerate(shape) if axis not in axes])


def _is_one(node: Node, size: Dim) -> bool:
    if not isinstance(truth := node.scope.truth(equal(size, 1)), bool):
        raise undetermined(flag=truth)
    return truth


@operator("Unsqueeze")
def _unsqueeze(node: Node) -> Tensor:
    shape, axes = list(node.raw().shape), node.setting("axes", 1)
    for axis in sorted([read_axis(axis, len(shape) + len(axes)) for axis in axes]):
        shape.insert(axis, 1)
    return _reshaped(node, shape)


@operator("Transpose")
def _transpose(node: Node) -> Tensor:
    return Tensor(node.raw().transpose(*node.get("perm", ())), node.dtype())


def _span(start: Dim, stop: Dim, step: int, extent: Dim) -> slice:
    """With ONNX's clamps."""

    def edge(bound: Dim, least: int) -> Dim:
        """The number of elements before it, or, going backwards, up to it."""
        if isinstance(bound, int) and abs(bound) >= ENDLESS and not is_static(extent):
            if abs(bound) < MAX_ELEMENTS:
                assume_natural(ENDLESS - 1 - extent)
            return extent if bound > 0 else minimum(least, extent)
        return minimum(maximum(bound + less(bound, 0) * extent + (step < 0), least), extent)

    low, high = (edge(start, 0), edge(stop, 0)) if step > 0 else (edge(stop, 0), edge(start, 1))
    if lower_bound(low - high) >= 0:
        return slice(0, 0)
    high, stride = maximum(high, low), min(abs(step), max(extent, 1) if isinstance(extent, int) else ENDLESS)
    return slice(low, high, stride) if step > 0 else slice(high - 1, None if low == 0 else low - 1, -stride)


def _sliced(x: Any, axis: int, start: Any, stop: Any, step: Any) -> Any:
    extent = x.shape[axis]
    if isinstance(step, int) and step == 0:
        raise invalid("steps", "numbers other than 0", step)
    if isinstance(step, int) and not isinstance(start, Traced) and not isinstance(stop, Traced):
        return indexed(x, axis, _span(start, stop, step, extent))
    start, stop = (tw.broadcast_to(n, (), dtype="s64") if isinstance(n, Symbolic) else n for n in (start, stop))
    if isinstance(step, int):
        start = start if step > 0 else np.maximum(tw.broadcast_to(start, (), dtype="s64"), -extent)
        return x[(*[slice(None)] * axis, slice(start, stop, min(max(step, -ENDLESS), ENDLESS)))]
    start, stop, step = (tw.broadcast_to(n, (), dtype="s64") for n in (start, stop, step))
    back, step = (step < 0).astype(INT64), guarded(np.clip(step, -MAX_ELEMENTS, MAX_ELEMENTS), step == 0, _NO_STEP)
    start, stop = (np.clip(n + (n < 0) * extent, least, extent - back) for n, least in ((start, 0), (stop, -back)))
    positions = ramp(extent, start, step, "s64")[: np.maximum(-((start - stop) // step), 0)]
    return tw.gather(x, positions, axis)


@operator("Slice")
def _slice(node: Node) -> Tensor:
    rank, starts, stops = node.raw().ndim, _integers(node, "starts", 1), _integers(node, "ends", 2)
    axes, steps = node.setting("axes", 3) or range(len(starts)), _integers(node, "steps", 4) or [1] * len(starts)
    if len({read_axis(axis, rank) for axis in axes}) < len(axes):
        raise invalid("axes", "each at most once", axes)
    x = node.raw() if all(isinstance(n, int) for n in (*starts, *stops, *steps)) else node[0]
    for axis, *bounds in zip(axes, starts, stops, steps, strict=True):
        x = _sliced(x, read_axis(axis, rank), *bounds)
    return Tensor(x, node.dtype())


@operator("Split")
def _split(node: Node) -> tuple[Tensor, ...]:
    axis, count = node.axis(node.raw().ndim, 0), len(node.outputs)
    if node.get("num_outputs", count) != count:
        raise invalid("num_outputs", f"{count}, as many as the node has", node.get("num_outputs"))
    extent = node.raw().shape[axis]
    each = ceil_div(extent, count)
    lengths = (node.sizes(1) if node.has(1) else node.get("split")) or [
        *[each] * (count - 1),
        extent - each * (count - 1),
    ]
    if is_static(extent, *lengths) and (sum(lengths) != extent or min(lengths) < 0):
        raise invalid("split", f"lengths that add up to {extent}", lengths)
    assume_natural(*lengths)
    assume_equal(sum(lengths), extent, "the sum of the lengths")
    parts = split(node.raw() if is_static(*lengths) else node[0], axis, lengths)
    return tuple(Tensor(part, node.dtype()) for part in parts)


@operator("Concat")
def _concat(node: Node) -> Any:
    whole = joined(node.all(), node.get("axis", 1))
    if whole.ndim == 1 and len(node.inputs) > 1 and all(x.data is not whole for x in node.tensors()):
        node.scope.note_parts(whole, node.tensors())
    return whole


@operator("Tile")
def _tile(node: Node) -> Any:
    x, counts = node[0], node.sizes(1)
    if len(counts) != x.ndim:
        raise invalid("repeats", f"a count for each of {x.ndim} axes", counts)
    return x if all(count == 1 for count in counts) else tile(x, counts)


@operator("Pad")
def _pad(node: Node) -> Any:
    x, given = node[0], _integers(node, "pads", 1) or node.get("paddings", [])
    amounts = [size_of(np.maximum(n, 0)) - size_of(np.maximum(-n, 0)) if isinstance(n, Traced) else n for n in given]
    axes = [read_axis(axis, x.ndim) for axis in node.setting("axes", 3, [*range(x.ndim)])]
    pairs = dict(zip(axes, zip(amounts[: len(axes)], amounts[len(axes) :], strict=True), strict=True))
    padding, mode = [pairs.get(axis, (0, 0)) for axis in range(x.ndim)], node.get("mode", "constant")
    if mode != "constant" and any(lower_bound(n) < 0 for n in amounts):  # ONNX cuts first
        x = tw.pad(x, [[minimum(n, 0) for n in pair] for pair in padding])
        padding = [(maximum(before, 0), maximum(after, 0)) for before, after in padding]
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
