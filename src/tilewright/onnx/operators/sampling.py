"""The operators that read an image at places which are data."""

from typing import Any

import numpy as np

import tilewright as tw
from tilewright.core.dims import product
from tilewright.onnx.arithmetic import real, saturated
from tilewright.onnx.bounds import assume_equal
from tilewright.onnx.node import Node, operator
from tilewright.onnx.operators.indexing import looked_up
from tilewright.onnx.values import INT64, in_type, is_float
from tilewright.ops.numpy.operands import widened
from tilewright.ops.sampling import TAPS, grid_sample, sampled, weighted
from tilewright.ops.shapes import along, flattened, indexed

_DOWN, _ACROSS = np.s_[:, :, None, :, None], np.s_[:, None, :, None, :]  # from (boxes, bins, taps) on one axis


@operator("GridSample")
def _sample(node: Node) -> Any:
    x, dtype, mode = node[0], node.dtype(), node.choice("mode", {*TAPS, "bilinear", "bicubic"}).removeprefix("bi")
    settings = node.choice("padding_mode", {"zeros", "border", "reflection"}), bool(node.get("align_corners"))
    node.scope.spend(TAPS[mode] ** (x.ndim - 2) * x.ndim)
    if is_float(dtype) or mode == "nearest":
        return in_type(grid_sample(x, node[1], mode, *settings), x.dtype)
    return saturated(grid_sample(real(x, dtype), node[1], mode, *settings), dtype)


@operator("RoiAlign")
def _align(node: Node) -> Any:
    x, boxes = node[0], widened(node[1]) * node.attribute("spatial_scale")
    is_max = node.choice("mode", {"avg": False, "max": True})
    rows, of_rows = _bins(node, boxes[:, 1], boxes[:, 3], x.shape[2], node.attribute("output_height"))
    columns, of_columns = _bins(node, boxes[:, 0], boxes[:, 2], x.shape[3], node.attribute("output_width"))
    terms = weighted(_in_bins(x, node[2], rows, columns), (of_rows[_DOWN] * of_columns[_ACROSS])[..., None])
    return tw.reduce(terms, "max" if is_max else "sum", (3, 4), dtype=x.dtype).transpose(0, 3, 1, 2)


def _in_bins(x: Any, images: Any, rows: Any, columns: Any) -> Any:
    """Returns (boxes, bins down, bins across, taps down, taps across, channels)."""
    batch, channels, height, width = x.shape
    pixels = x.transpose(0, 2, 3, 1).reshape(batch * height * width, channels)
    return looked_up(pixels, (along(images, 0, 5) * height + rows[_DOWN]) * width + columns[_ACROSS])


def _most(node: Node, counts: Any) -> Any:
    """The greatest as a size, and at least 1."""
    return node.scope.size(tw.reduce(tw.pad(flattened(counts), [(1, 0)], value=1), "max", dtype="s64"))


def _bins(node: Node, start: Any, end: Any, extent: Any, count: int) -> tuple[Any, Any]:
    """Along one axis: the positions and the weights of the taps, as (boxes, bins, two for each sample)."""
    shifts = {"half_pixel": 0.5, "output_half_pixel": 0}
    shift = node.choice("coordinate_transformation_mode", shifts, "output_half_pixel")
    size = along(end - start if shift else tw.binary(end - start, 1, "max"), 0, 3) / count
    most = samples = node.attribute("sampling_ratio")
    if samples <= 0:  # one for each pixel of a bin
        samples = tw.eltwise(size, "ceil")
        most = _most(node, samples)
    taps = tw.iota((1, 1, 2 * most), 2)
    sample, side = (tw.binary(taps, 2, part, dtype=start.dtype) for part in ("floor_div", "mod"))
    shared = tw.binary(sample * 0 + samples, 1, "max")
    bins = tw.iota((count, 1)) + (tw.binary(sample, shared - 1, "min") + 0.5) / shared
    at = along(start - shift, 0, 3) + bins * size
    counts = (at >= -1) & (at <= extent) & (sample * (node.get("mode") == "avg") < samples)
    at = tw.binary(at, 0, "max", post=[tw.post.binary(extent - 1, "min")])
    tap = tw.eltwise(at, "floor") + side
    weights = tw.select(counts, 1 - abs(tap - at), 0)
    return tw.binary(tap, extent - 1, "min", dtype="s64"), weights / shared if node.get("mode") == "avg" else weights


@operator("MaxRoiPool")
def _pool_regions(node: Node) -> Any:
    x, boxes = node[0], widened(node[1])
    scaled = boxes[:, 1:] * node.attribute("spatial_scale")
    corners, (bins_down, bins_across) = np.trunc(scaled + np.copysign(0.5, scaled)), node.attribute("pooled_shape")
    rows, in_rows = _pixels(node, corners[:, 1], corners[:, 3], x.shape[2], bins_down)
    columns, in_columns = _pixels(node, corners[:, 0], corners[:, 2], x.shape[3], bins_across)
    found, is_inside = _in_bins(x, in_type(boxes[:, 0], INT64), rows, columns), in_rows[_DOWN] & in_columns[_ACROSS]
    largest = tw.reduce(tw.select(is_inside[..., None], found, -np.inf), "max", (3, 4))
    return tw.select(is_inside[..., 0, :1], largest, 0).transpose(0, 3, 1, 2)


def _pixels(node: Node, first: Any, last: Any, extent: Any, count: int) -> tuple[Any, Any]:
    """Along one axis: positions as (boxes, bins, the most that a bin has), and whether each is in its bin."""
    edges = tw.iota(count + 1, dtype=first.dtype) * (np.maximum(last - first + 1, 1) / count)[:, None]
    ends = np.floor(edges[:, :-1]), np.ceil(edges[:, 1:])
    start, stop = (np.clip(tw.reorder(end + first[:, None], dtype=INT64), 0, extent)[..., None] for end in ends)
    at = start + tw.iota(_most(node, stop - start))
    return np.minimum(at, extent - 1), at < stop


@operator("DeformConv")
def _deform(node: Node) -> Any:
    """The samples are the columns of a matrix product."""
    x, weights, offsets = node[0], node[1], widened(node[2])
    (batch, channels, *extents), (filters, _, *kernel), sizes = x.shape, weights.shape, offsets.shape[2:]
    for given, own in zip(node.get("kernel_shape") or kernel, kernel, strict=True):
        assume_equal(given, own, "kernel_shape")
    rank, groups, shares = len(kernel), node.attribute("group"), node.attribute("offset_group")
    pads, taps, points, at = node.get("pads") or [0] * 2 * rank, product(kernel), product(sizes), []
    offsets = offsets.reshape(batch * shares, *kernel, rank, *sizes)
    axes = zip(node.get("strides") or [1] * rank, node.get("dilations") or [1] * rank, extents, strict=True)
    for axis, (stride, dilation, extent) in enumerate(axes):
        spare = extent + pads[axis] + pads[rank + axis] - (kernel[axis] - 1) * dilation - 1
        assume_equal(sizes[axis], spare // stride + 1, "the size of the offsets")
        own = indexed(offsets, 1 + rank, axis)
        usual = tw.iota(own.shape, 1 + axis) * dilation + tw.iota(own.shape, 1 + rank + axis) * stride - pads[axis]
        at.append(flattened(own + usual.astype(own.dtype), 1))
    node.scope.spend(2**rank * x.ndim)
    columns = sampled(x.reshape(batch * shares, channels // shares, *extents), at, "linear")
    columns = columns * node[4].reshape(batch * shares, 1, taps * points) if node.has(4) else columns
    columns = columns.reshape(batch, groups, channels // groups * taps, points)
    result = (widened(weights).reshape(groups, filters // groups, -1) @ columns).reshape(batch, filters, *sizes)
    return in_type(result + along(node[3], 1, x.ndim) if node.has(3) else result, x.dtype)
