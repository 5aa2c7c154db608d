"""Resize, GridSample and RoiAlign. The usual forms are `resample`; any other gathers its taps, and weights them."""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.core.arrays import Array
from tilewright.core.dims import is_static, product
from tilewright.core.errors import invalid
from tilewright.onnx.arithmetic import FLOAT64, real, saturated
from tilewright.onnx.node import Node, operator, read_axis
from tilewright.onnx.sizes import assume_natural
from tilewright.onnx.values import INT64, Tensor, in_type, is_float, wide
from tilewright.ops.numpy.operands import widened
from tilewright.ops.shapes import along, raveled

MAX_TABLE = 1 << 24  # of positions along an axis
_TRANSFORMS = """
    half_pixel half_pixel_symmetric pytorch_half_pixel align_corners asymmetric tf_half_pixel_for_nn tf_crop_and_resize
"""
_NEAREST = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@dataclass
class _Axis:
    number: int
    extent: Any
    size: Any
    scale: float | None = None  # where it is not `size / extent`
    region: tuple[float, float] = (0, 1)

    @property
    def factor(self) -> float:
        return self.scale or int(self.size) / int(self.extent)


@operator("Resize", "Upsample")
def _resize(node: Node) -> Any:
    x, axes, dtype = node[0], _axes(node), node.dtype()
    mode = node.choice("mode", {"nearest": "nearest", "linear": "linear", "bilinear": "linear", "cubic": "cubic"})
    transform = node.choice("coordinate_transformation_mode", _TRANSFORMS.split(), "asymmetric")
    node.choice("nearest_mode", _NEAREST, "floor")
    # Each of these is for some modes alone, and for axes that change.
    node.ignore("antialias", "cubic_coeff_a", "exclude_outside", "extrapolation_value")
    changed = [axis for axis in axes if axis.size != axis.extent or axis.scale or axis.region != (0, 1)]
    if changed and mode != "nearest" and not is_float(dtype) and dtype.itemsize > 1:
        x = real(x, dtype)
    if changed and 3 <= x.ndim <= 5 and all(_is_plain(node, axis, mode, transform) for axis in changed):
        sizes = {axis.number: axis.size for axis in changed}
        spatial = [sizes.get(number, x.shape[number]) for number in range(2, x.ndim)]
        x = tw.resample(x, spatial, mode, align_corners=transform == "align_corners")
    else:
        x = _by_taps(node, x, changed, mode, transform)
    if is_float(x.dtype) and not is_float(dtype):
        return saturated(tw.eltwise(x, "round"), dtype)
    return in_type(x, node[0].dtype)


def _by_taps(node: Node, x: Any, changed: list[_Axis], mode: str, transform: str) -> Any:
    inside = []
    for axis in changed:
        if (mode, transform, node.get("nearest_mode"), axis.scale) == ("nearest", "asymmetric", "floor", None):
            sources = tw.binary(tw.iota(axis.size, dtype="s64") * axis.extent, axis.size, "floor_div")
            x = tw.gather(x, sources, axis.number)
            continue
        if max(node.static([axis.extent, axis.size])) > MAX_TABLE:
            raise tw.Unsupported(f"in this form, an axis of more than {MAX_TABLE} is not supported")
        at = _positions(node, axis)
        inside.append(along((at >= 0) & (at <= axis.extent - 1), axis.number, x.ndim))
        x = _nearest(node, x, axis, at) if mode == "nearest" else _interpolated(node, x, axis, at, mode == "cubic")
    for mask in inside if transform == "tf_crop_and_resize" else ():
        fill = node.get("extrapolation_value")
        x = tw.select(mask, x, fill if is_float(x.dtype) else int(fill))
    return x


def _axes(node: Node) -> list[_Axis]:
    shape, has_region = node[0].shape, node.kind == "Resize" and node.opset > 10
    numbers = [read_axis(axis, len(shape)) for axis in node.get("axes", range(len(shape)))]
    axes = [_Axis(number, shape[number], shape[number]) for number in numbers]
    if node.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        region = node.sizes(1)
        for axis, start, end in zip(axes, region[: len(axes)], region[len(axes) :], strict=True):
            axis.region = start, end
    elif has_region:
        node.ignore(1)
    if scales := node.setting("scales", 1 + has_region):
        node.ignore("keep_aspect_ratio_policy")  # it is for sizes
        if node.has(3) and node.raw(3).size != 0:
            raise tw.InvalidArgument("expected scales or sizes, got both")
        if min(scales) <= 0:
            raise invalid("scales", "positive numbers", scales)
        for axis, scale in zip(axes, scales, strict=True):
            if scale % 1 == 0:
                axis.size = axis.extent * int(scale)
            else:  # in f32, the scale's own type, where 10 * 0.7 is 7 and no less
                size = float(np.float32(node.static([axis.extent])[0] * scale))
                axis.size, axis.scale = math.floor(size), scale if size % 1 else None
        return axes
    for axis, size in zip(axes, node.sizes(3), strict=True):
        axis.size = size
    policies = {"stretch": None, "not_larger": min, "not_smaller": max}
    if choose := node.choice("keep_aspect_ratio_policy", policies, "stretch"):
        scale = choose(axis.factor for axis in axes)
        for axis in axes:
            axis.size, axis.scale = math.floor(axis.extent * scale + 0.5), scale
    return axes


def _is_plain(node: Node, axis: _Axis, mode: str, transform: str) -> bool:
    if axis.number < 2 or axis.scale or mode == "cubic" or node.get("antialias"):
        return False
    is_centred = transform == "half_pixel" or (transform == "pytorch_half_pixel" and axis.size != 1)
    if transform == "pytorch_half_pixel" and not is_static(axis.size):
        assume_natural(axis.size - 2)
    if mode == "linear":
        return is_centred or transform == "align_corners"
    repeats = axis.extent != 0 and is_static(axis.size // axis.extent) and axis.size % axis.extent == 0
    rounding = node.get("nearest_mode", "floor")
    is_floor = (transform, rounding) == ("asymmetric", "floor")
    return repeats and (rounding.startswith("round") if is_centred else is_floor)


def _positions(node: Node, axis: _Axis) -> Array:
    """Where in the source each result stands."""
    steps, scale, (start, end) = np.arange(axis.size, dtype=np.float64), axis.factor, axis.region
    length, last = axis.size, axis.extent - 1
    exact = np.float32 if axis.scale and node.get("mode") == "nearest" else np.float64  # hides the scale's own rounding
    middle = axis.extent / 2 * (1 - length / (axis.extent * scale))
    places = steps / scale, (steps + 0.5) / scale, (steps + 0.5) / scale + middle
    corners, centres, symmetric = (each.astype(exact).astype(np.float64) for each in places)
    centred, share = centres - 0.5, steps / (length - 1) if length != 1 else steps * 0
    choices = {
        "half_pixel": centred,
        "half_pixel_symmetric": symmetric - 0.5,
        "pytorch_half_pixel": centred if length > 1 else steps * 0,
        "align_corners": share * last,
        "asymmetric": corners,
        "tf_half_pixel_for_nn": centres,
        "tf_crop_and_resize": (start + (end - start) * (share if length != 1 else share + 0.5)) * last,
    }
    return np.asarray(choices[node.get("coordinate_transformation_mode", "asymmetric")])


def _nearest(node: Node, x: Any, axis: _Axis, at: Array) -> Any:
    chosen = node.choice("nearest_mode", _NEAREST, "floor" if axis.factor >= 1 else "ceil")(at.round(9))
    return tw.gather(x, chosen.clip(0, axis.extent - 1).astype(np.int64), axis.number)


def _cubic(gap: Any, a: float) -> tuple[Any, Any]:
    """The weight of a tap that is less than 1 away, and of one that is from 1 to 2."""
    return ((a + 2) * gap - a - 3) * gap**2 + 1, a * (gap - 1) * (gap - 2) ** 2


def _interpolated(node: Node, x: Any, axis: _Axis, at: Array, is_cubic: bool) -> Any:
    squeeze = min(axis.factor, 1) if node.get("antialias") else 1
    radius = math.ceil((2 if is_cubic else 1) / squeeze)
    node.scope.spend(2 * radius)
    taps = np.floor(at).astype(np.int64) + np.arange(1 - radius, radius + 1)[:, None]
    gap, a = abs(taps - at) * squeeze, node.get("cubic_coeff_a", -0.75)
    near, far = _cubic(gap, a)
    weights = np.select([gap < 1, gap < 2], [near, far]) if is_cubic else np.maximum(1 - gap, 0)
    if node.get("exclude_outside"):
        weights = weights * ((taps >= 0) & (taps < axis.extent))
    with np.errstate(invalid="ignore"):  # a result that lies wholly outside is replaced anyway
        weights = (weights / weights.sum(0)).astype(np.float64 if x.dtype == np.float64 else np.float32)
    rows = zip(taps.clip(0, axis.extent - 1), weights)
    return tw.sum([_weighted(tw.gather(x, row, axis.number), along(share, axis.number, x.ndim)) for row, share in rows])


def _weighted(x: Any, weight: Any) -> Any:
    """A tap of no weight is not read, so an infinity or a NaN there does not show."""
    return x * weight if isinstance(weight, np.ndarray) and weight.all() else tw.select(weight == 0, 0, x * weight)


@operator("GridSample")
def _sample(node: Node) -> Any:
    x, grid, dtype = node[0], node[1], node.dtype()
    (batch, channels, *extents), points = x.shape, product(grid.shape[1:-1])
    places = in_type(grid.reshape(batch, 1, points, len(extents)), FLOAT64 if dtype == FLOAT64 else wide(grid.dtype))
    taps = [_taps(node, places[..., -1 - axis], extent) for axis, extent in enumerate(node.static(extents))]
    rows, terms, is_nearest = x.reshape(batch, channels, product(extents)), [], node.get("mode") == "nearest"
    node.scope.spend(math.prod(map(len, taps)) * len(taps))
    for corner in itertools.product(*taps):
        positions, weights = zip(*corner)
        found = tw.gather_elements(rows, tw.broadcast_to(raveled(positions, extents), (batch, channels, points)), 2)
        weight = functools.reduce(lambda a, b: a * b, weights)
        if is_float(dtype) or not is_nearest:
            terms.append(_weighted(found if is_float(dtype) else real(found, dtype), weight))
        else:
            terms.append(tw.select(weight > 0, found, 0))
    result = tw.sum(terms).reshape(batch, channels, *grid.shape[1:-1])
    return in_type(result, x.dtype) if is_float(dtype) or is_nearest else saturated(result, dtype)


def _taps(node: Node, place: Any, extent: int) -> list[tuple[Any, Any]]:
    """Along one axis, from places between -1 and 1: each tap's position, and its weight."""
    low, span = (0, extent - 1) if node.get("align_corners") else (-0.5, extent)
    at, padding = (place + 1) * (span / 2) + low, node.choice("padding_mode", {"zeros", "border", "reflection"})
    mode = node.choice("mode", {"nearest": 1, "linear": 2, "bilinear": 2, "cubic": 4, "bicubic": 4})

    def inside(at: Any) -> Any:
        if padding == "reflection" and span:
            at = low + span - abs(tw.binary(at - low, 2 * span, "mod") - span)
        return tw.eltwise(at, "clip", 0, extent - 1)

    at = at if padding == "zeros" or mode == 4 else inside(at)
    first, taps = tw.eltwise(at, "round" if mode == 1 else "floor"), []
    for step in (0,) if mode == 1 else range(1 - mode // 2, 1 + mode // 2):
        tap, gap = first + step, abs(first + step - at)
        weight = gap * 0 + 1 if mode == 1 else 1 - gap if mode == 2 else _cubic(gap, -0.75)[step not in (0, 1)]
        weight = tw.select((tap < 0) | (tap >= extent), 0, weight) if padding == "zeros" else weight
        taps.append((tw.reorder(inside(tap), dtype="s32"), weight))
    return taps


@operator("RoiAlign")
def _align(node: Node) -> Any:
    (batch, channels, height, width), boxes = node[0].shape, widened(node[1]) * node.attribute("spatial_scale")
    is_max = node.choice("mode", {"avg": False, "max": True})
    rows, of_rows = _bins(node, boxes[:, 1], boxes[:, 3], height, node.attribute("output_height"))
    columns, of_columns = _bins(node, boxes[:, 0], boxes[:, 2], width, node.attribute("output_width"))
    down, across = np.s_[:, :, None, :, None], np.s_[:, None, :, None, :]
    pixels = node[0].transpose(0, 2, 3, 1).reshape(batch * height * width, channels)
    found = tw.gather(pixels, (along(node[2], 0, 5) * height + rows[down]) * width + columns[across])
    terms = _weighted(found, (of_rows[down] * of_columns[across])[..., None])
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
