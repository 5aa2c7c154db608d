"""Resize. An axis that is resized in a usual way goes to `resample`. Any other gathers its taps, and weights them."""

import functools
import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.core.dims import Dim, is_static, minimum
from tilewright.core.errors import invalid
from tilewright.onnx.arithmetic import FLOAT64, real, saturated
from tilewright.onnx.node import Node, operator, read_axis
from tilewright.onnx.values import INT64, Tensor, in_type, is_float, wide
from tilewright.ops.sampling import cubic, weighted
from tilewright.ops.shapes import along, indexed
from tilewright.ops.tracing import guarded

MAX_TABLE = 1 << 24  # of fixed positions or taps along an axis, which are worked out at load
_TRANSFORMS = """
    half_pixel half_pixel_symmetric pytorch_half_pixel align_corners asymmetric tf_half_pixel_for_nn tf_crop_and_resize
"""
_NEAREST: dict[str, Any] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _traced(number: Any) -> Any:
    return tw.broadcast_to(number, (), dtype=FLOAT64)


@dataclass
class _Axis:
    """`scale` and `region` hold numbers, or traced scalars."""

    number: int
    extent: Dim
    size: Dim
    scale: Any = None  # where it may not be `size / extent`
    region: Any = None

    @property
    def factor(self) -> Any:
        return _traced(self.size) / self.extent if self.scale is None else _traced(self.scale)


@operator("Resize", "Upsample")
def _resize(node: Node) -> Any:
    x, axes, dtype = node[0], _axes(node), node.dtype()
    mode = node.choice("mode", {"nearest": "nearest", "linear": "linear", "bilinear": "linear", "cubic": "cubic"})
    transform = node.choice("coordinate_transformation_mode", _TRANSFORMS.split(), "asymmetric")
    node.choice("nearest_mode", _NEAREST, "floor")
    # Each of these is for some modes alone, and for axes that change.
    node.ignore("antialias", "cubic_coeff_a", "exclude_outside", "extrapolation_value")
    changed = [axis for axis in axes if axis.size != axis.extent or axis.scale is not None or axis.region]
    plain = {axis.number: axis.size for axis in changed if x.ndim <= 5 and _is_plain(node, axis, mode, transform)}
    others = [axis for axis in changed if axis.number not in plain]
    if changed and mode != "nearest" and (others or (not is_float(dtype) and dtype.itemsize > 1)):
        x = in_type(x, wide(dtype)) if is_float(dtype) else real(x, dtype)
    if plain:
        x = _resampled(x, plain, mode, transform)
    x = _by_taps(node, x, others, mode, transform)
    if is_float(x.dtype) and not is_float(dtype):
        return saturated(tw.eltwise(x, "round"), dtype)
    return in_type(x, node[0].dtype)


def _axes(node: Node) -> list[_Axis]:
    shape, has_region = node[0].shape, node.kind == "Resize" and node.opset > 10
    numbers = [read_axis(axis, len(shape)) for axis in node.get("axes", range(len(shape)))]
    axes = [_Axis(number, shape[number], shape[number]) for number in numbers]
    if node.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        region = _numbers(node, 1, 2 * len(axes))
        for axis, *ends in zip(axes, region, region[len(axes) :]):
            axis.region = None if all(isinstance(end, float) for end in ends) and ends == [0, 1] else ends
    elif has_region:
        node.ignore(1)
    has_sizes, place = node.has(3) and node.raw(3).size != 0, 1 + has_region
    if has_sizes and node.has(place) and is_static(node.raw(place).size) and node.raw(place).size != 0:
        raise tw.InvalidArgument("expected scales or sizes, got both")
    if not has_sizes:
        node.ignore("keep_aspect_ratio_policy")  # it is for sizes
        for axis, scale in zip(axes, node.get("scales") or _numbers(node, place, len(axes)), strict=True):
            axis.size, axis.scale = _scaled(node, axis.extent, scale)
        return axes
    node.ignore(place)
    for axis, size in zip(axes, node.sizes(3), strict=True):
        axis.size = size
    policies = {"stretch": None, "not_larger": np.minimum, "not_smaller": np.maximum}
    if choose := node.choice("keep_aspect_ratio_policy", policies, "stretch"):
        scale = functools.reduce(choose, (axis.factor for axis in axes))
        for axis in axes:
            axis.size, axis.scale = node.scope.size(in_type(scale * axis.extent + 0.5, INT64)), scale
    return axes


def _numbers(node: Node, place: int, count: int) -> list[Any]:
    """An input's floats: numbers where they are constant, and otherwise traced."""
    data, dtype = node.tensor(place)
    parts = np.split(data.ravel(), count) if data.dtype == object else [data]
    found = [number for part in parts for number in node.scope.integers(Tensor(part, dtype))]
    if len(found) != count:
        raise invalid(f"input {place}", f"{count} numbers", len(found))
    return found


def _scaled(node: Node, extent: Dim, scale: Any) -> tuple[Dim, Any]:
    """The size, and the scale unless that size tells it. The product is in f32, where 10 * 0.7 is 7 and no less."""
    if not isinstance(scale, int | float):
        scale = guarded(scale, ~((scale > 0) & (scale < math.inf)), "Resize: scales: expected positive numbers")
    elif not 0 < scale < math.inf:
        raise invalid("scales", "positive numbers", scale)
    elif scale % 1 == 0:
        return extent * int(scale), None
    elif isinstance(extent, int):
        size = float(np.float32(extent * scale))
        return math.floor(size), scale if size % 1 else None
    elif (ratio := Fraction(scale).limit_denominator(4096)).numerator <= 64 and -1 < (1 - ratio / scale) * 2**25 < 2:
        whole, rest = divmod(extent * ratio.numerator, ratio.denominator)  # f32 would hide so small an error
        return whole, None if rest == 0 else float(ratio)
    exact = (_traced(scale) * extent).astype(np.float32).astype(FLOAT64)
    is_whole = (exact % 1 == 0) & (exact > 0)
    return node.scope.size(exact.astype(INT64)), tw.select(is_whole, exact / extent, _traced(scale))


def _is_plain(node: Node, axis: _Axis, mode: str, transform: str) -> bool:
    if axis.number < 2 or axis.scale is not None or mode == "cubic" or node.get("antialias"):
        return False
    is_centred = transform in ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric")
    if mode == "linear":
        return is_centred or transform == "align_corners"
    repeats = axis.extent != 0 and is_static(axis.size // axis.extent) and axis.size % axis.extent == 0
    rounding = node.get("nearest_mode", "floor")
    is_floor = (transform, rounding) == ("asymmetric", "floor")
    return repeats and (rounding.startswith("round") if is_centred else is_floor)


def _resampled(x: Any, sizes: dict[int, Dim], mode: str, transform: str) -> Any:
    for number, size in sizes.items() if transform == "pytorch_half_pixel" else ():
        extent = x.shape[number]
        if size == 1 or not (is_static(size) or size % extent == 0):  # a lone result reads the first element
            x = indexed(x, number, slice(0, minimum(extent, 1 + (size - 1) * extent)))
    spatial = [sizes.get(number, x.shape[number]) for number in range(2, x.ndim)]
    return tw.resample(x, spatial, mode, align_corners=transform == "align_corners")


def _by_taps(node: Node, x: Any, axes: list[_Axis], mode: str, transform: str) -> Any:
    inside = []
    for axis in axes:
        if (mode, transform, node.get("nearest_mode")) == ("nearest", "asymmetric", "floor") and axis.scale is None:
            sources = tw.binary(tw.iota(axis.size, dtype="s64") * axis.extent, axis.size, "floor_div")
            x = tw.gather(x, sources, axis.number)
            continue
        _check_table(axis.size)
        at = _positions(axis, mode, transform)
        inside.append(along((at >= 0) & (at <= axis.extent - 1), axis.number, x.ndim))
        x = _nearest(node, x, axis, at) if mode == "nearest" else _interpolated(node, x, axis, at, mode == "cubic")
    for mask in inside if transform == "tf_crop_and_resize" else ():
        fill = node.get("extrapolation_value")
        x = tw.select(mask, x, fill if is_float(x.dtype) else int(fill))
    return x


def _check_table(size: Dim) -> None:
    if isinstance(size, int) and size > MAX_TABLE:
        raise tw.Unsupported(f"in this form, an axis of more than {MAX_TABLE} is not supported")


def _positions(axis: _Axis, mode: str, transform: str) -> Any:
    """Where in the source each result stands."""
    steps, scale, length = tw.iota(axis.size, dtype=FLOAT64), axis.factor, _traced(axis.size)
    if transform in ("align_corners", "tf_crop_and_resize"):
        start, end = axis.region or (0, 1)
        share = tw.select(length > 1, steps / (length - 1), 0.0 if transform == "align_corners" else 0.5)
        return (share * (_traced(end) - start) + start) * (axis.extent - 1)
    at = (steps if transform == "asymmetric" else steps + 0.5) / scale
    if transform == "half_pixel_symmetric":
        at = at + (axis.extent - length / scale) / 2
    if axis.scale is not None and mode == "nearest":  # hides the scale's own rounding
        at = at.astype(np.float32).astype(FLOAT64)
    if transform == "tf_half_pixel_for_nn":  # an axis that keeps its size stays where it is
        return tw.select(scale == 1, steps, at)
    if transform == "pytorch_half_pixel":
        return tw.select(length > 1, at - 0.5, 0)
    return at if transform == "asymmetric" else at - 0.5


def _picked(x: Any, axis: _Axis, taps: Any) -> Any:
    return tw.gather(x, tw.reorder(taps, dtype=INT64).clip(0, axis.extent - 1), axis.number)


def _nearest(node: Node, x: Any, axis: _Axis, at: Any) -> Any:
    at, rounding = np.rint(at * 1e9) / 1e9, node.get("nearest_mode")
    chosen = _NEAREST[rounding](at) if rounding else tw.select(axis.factor >= 1, np.floor(at), np.ceil(at))
    return _picked(x, axis, chosen)


def _interpolated(node: Node, x: Any, axis: _Axis, at: Any, is_cubic: bool) -> Any:
    radius: Any = 2 if is_cubic else 1
    squeeze: Any = 1
    if node.get("antialias"):
        squeeze = tw.select((axis.factor < 1) & (axis.factor > 0), axis.factor, 1)
        radius = node.scope.size(in_type(np.ceil(radius / squeeze), INT64))
        _check_table(radius)
    taps = np.floor(at)[:, None] + (tw.iota(2 * radius) + (1 - radius))
    gap = abs(taps - at[:, None]) * squeeze
    near, far = cubic(gap, node.get("cubic_coeff_a", -0.75))
    weights = tw.select(gap < 1, near, tw.select(gap < 2, far, 0)) if is_cubic else np.maximum(1 - gap, 0)
    if node.get("exclude_outside"):
        weights = tw.select((taps >= 0) & (taps < axis.extent), weights, 0)
    weights = in_type(weights / weights.sum(1, keepdims=True), x.dtype)
    shares = weights.reshape(*weights.shape, *[1] * (x.ndim - axis.number - 1))
    return tw.reduce(weighted(_picked(x, axis, taps), shares), "sum", axis.number + 1)
