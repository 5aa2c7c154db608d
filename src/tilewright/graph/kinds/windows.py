"""Pooling and interpolation, and the attributes that every sliding window has."""

from typing import Any

import numpy as np

from tilewright.api import backward, movement, operations
from tilewright.core.dims import is_static
from tilewright.core.errors import InvalidArgument, invalid
from tilewright.graph.attributes import Attribute, one_of
from tilewright.graph.kinds.kind import DATA_FORMAT, OpContext, kind
from tilewright.graph.kinds.shape_inputs import with_shape

_SIZES, _OPTIONAL_SIZES = Attribute("s64[]"), Attribute("s64[]", None)
_AUTOMATIC = {"SAME_UPPER": "same", "SAME_LOWER": "same_lower", "VALID": 0}
WINDOW = {
    **dict.fromkeys(("strides", "pads_begin", "pads_end"), _SIZES),
    "auto_pad": one_of("None", *_AUTOMATIC),
    "data_format": DATA_FORMAT,
}
_MAX = {**WINDOW, "kernel": _SIZES, "dilations": _OPTIONAL_SIZES}
_AVERAGE = {**WINDOW, "kernel": _SIZES, "exclude_pad": Attribute("bool")}
_ROUNDING = one_of("floor", "ceil")
_INTERPOLATE = {
    "mode": Attribute("string", choices=("nearest", "linear", "bilinear", "trilinear")),
    "sizes": _OPTIONAL_SIZES,
    "scales": Attribute("f32[]", None),
    "coordinate_transformation_mode": one_of("half_pixel", "align_corners"),
    "data_format": DATA_FORMAT,
}


def padding(ctx: OpContext) -> Any:
    if ctx["auto_pad"] in _AUTOMATIC:
        ctx.ignore("pads_begin", "pads_end")
        return _AUTOMATIC[ctx["auto_pad"]]
    if len(ctx["pads_begin"]) != len(ctx["pads_end"]):
        raise invalid("pads_end", f"as many as pads_begin, {ctx['pads_begin']}", ctx["pads_end"])
    return list(zip(ctx["pads_begin"], ctx["pads_end"]))


def per_axis(ctx: OpContext, name: str, data: Any, default: int) -> Any:
    """oneDNN writes such a default out for 12 axes, however many there are."""
    return (default,) * (data.ndim - 2) if set(ctx[name] or ()) <= {default} else ctx[name]


def _pooling(ctx: OpContext, data: Any) -> dict[str, Any]:
    algorithm = {None: "max", True: "avg_exclude_padding", False: "avg_include_padding"}[ctx["exclude_pad"]]
    settings = {"stride": ctx["strides"], "padding": padding(ctx), "dilation": per_axis(ctx, "dilations", data, 1)}
    if ctx["rounding_type"] == "ceil" and algorithm == "avg_include_padding":
        settings["ceil_mode"] = True
    elif ctx["rounding_type"] == "ceil" and not isinstance(settings["padding"], str):
        # Unlike ceil_mode, oneDNN keeps a last window that starts in the padding.
        pairs = settings["padding"] or [(0, 0)] * len(ctx["strides"])
        settings["padding"] = [(before, after + step - 1) for (before, after), step in zip(pairs, ctx["strides"])]
    return {"algorithm": algorithm, "kernel": ctx["kernel"], **settings}


@kind("MaxPool", rounding_type=_ROUNDING, **_MAX)
@kind("AvgPool", rounding_type=_ROUNDING, **_AVERAGE)
def _pool(ctx: OpContext, src: Any) -> Any:
    return ctx.from_ncx(operations.pool(ctx.to_ncx(src), dtype=ctx.dtype, **_pooling(ctx, src)))


@kind("MaxPoolBackward", 2, **_MAX)
def _pool_backward(ctx: OpContext, src: Any, diff: Any) -> Any:
    return ctx.from_ncx(backward.pool(ctx.to_ncx(diff), ctx.to_ncx(src), **_pooling(ctx, diff))[0])


@kind("AvgPoolBackward", (1, 2), src_shape=_OPTIONAL_SIZES, **_AVERAGE)
def _average_backward(ctx: OpContext, diff: Any, shape: Any = None) -> Any:
    return with_shape(ctx, _pool_backward(ctx, ctx.result_like("src_shape", diff), diff), "src_shape", shape)


def _resampling(ctx: OpContext) -> dict[str, Any]:
    corners = ctx["coordinate_transformation_mode"] == "align_corners"
    return {"algorithm": "nearest" if ctx["mode"] == "nearest" else "linear", "align_corners": corners}


def _scaled(data: Any, scales: Any) -> list[int]:
    if not scales or len(scales) != data.ndim - 2 or not all(0 < scale < 1 << 31 for scale in scales):
        raise invalid("scales", "sizes, or a positive scale for each spatial axis", scales)
    if not is_static(*data.shape[2:]):
        raise InvalidArgument("scales: expected a src whose spatial sizes are known")
    return [int(np.float32(extent) * np.float32(scale)) for extent, scale in zip(data.shape[2:], scales)]


@kind("Interpolate", (1, 2), **_INTERPOLATE)
def _interpolate(ctx: OpContext, src: Any, sizes: Any = None) -> Any:
    data = ctx.to_ncx(src)
    if ctx["sizes"] or sizes is not None:
        ctx.ignore("scales")
        size = ctx["sizes"] or ctx.to_ncx(ctx.result_like("sizes", src)).shape[2:]
    else:
        size = _scaled(data, ctx["scales"])
    dst = movement.resample(data, size, dtype=ctx.dtype, **_resampling(ctx))
    return with_shape(ctx, ctx.from_ncx(dst), "sizes", sizes)


@kind("InterpolateBackward", (2, 3), **_INTERPOLATE)
def _interpolate_backward(ctx: OpContext, src: Any, diff: Any, sizes: Any = None) -> Any:
    data, diff_dst = ctx.to_ncx(src), ctx.to_ncx(diff)
    size = ctx["sizes"] or diff_dst.shape[2:]
    if ctx["scales"] and not ctx["sizes"] and sizes is None and is_static(*data.shape[2:]):
        size = _scaled(data, ctx["scales"])  # which diff_dst must then have
    [diff_src] = backward.resample(diff_dst, data, size, **_resampling(ctx))
    return with_shape(ctx, ctx.from_ncx(diff_src), "sizes", sizes, like=diff)
