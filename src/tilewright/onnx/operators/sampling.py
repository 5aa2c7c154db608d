"""The operators that read an image at places which are data."""

from typing import Any

import numpy as np

import tilewright as tw
from tilewright.onnx.arithmetic import real, saturated
from tilewright.onnx.node import Node, operator
from tilewright.onnx.values import INT64, Tensor, in_type, is_float
from tilewright.ops.numpy.operands import widened
from tilewright.ops.sampling import TAPS, grid_sample, weighted
from tilewright.ops.shapes import along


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
    (batch, channels, height, width), boxes = node[0].shape, widened(node[1]) * node.attribute("spatial_scale")
    is_max = node.choice("mode", {"avg": False, "max": True})
    rows, of_rows = _bins(node, boxes[:, 1], boxes[:, 3], height, node.attribute("output_height"))
    columns, of_columns = _bins(node, boxes[:, 0], boxes[:, 2], width, node.attribute("output_width"))
    down, across = np.s_[:, :, None, :, None], np.s_[:, None, :, None, :]
    pixels = node[0].transpose(0, 2, 3, 1).reshape(batch * height * width, channels)
    found = tw.gather(pixels, (along(node[2], 0, 5) * height + rows[down]) * width + columns[across])
    terms = weighted(found, (of_rows[down] * of_columns[across])[..., None])
    return tw.reduce(terms, "max" if is_max else "sum", (3, 4), dtype=pixels.dtype).transpose(0, 3, 1, 2)


def _bins(node: Node, start: Any, end: Any, extent: Any, count: int) -> tuple[Any, Any]:
    """Along one axis: the positions and the weights of the taps, as (boxes, bins, two for each sample)."""
    shifts = {"half_pixel": 0.5, "output_half_pixel": 0}
    shift = node.choice("coordinate_transformation_mode", shifts, "output_half_pixel")
    size = along(end - start if shift else tw.binary(end - start, 1, "max"), 0, 3) / count
    most = samples = node.attribute("sampling_ratio")
    if samples <= 0:  # one for each pixel of a bin
        samples = tw.eltwise(size, "ceil")
        largest = tw.reduce(tw.pad(samples.reshape(size.size), [(1, 0)], value=1), "max", dtype="s64")
        most = int(node.scope.known(Tensor(largest, INT64)))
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
