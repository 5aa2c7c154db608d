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


def padding(call: OpContext) -> Any:
    if call["auto_pad"] in _AUTOMATIC:
        call.pass_over("pads_begin", "pads_end")
        return _AUTOMATIC[call["auto_pad"]]
    if len(call["pads_begin"]) != len(call["pads_end"]):
        raise invalid("pads_end", f"as many as pads_begin, {call['pads_begin']}", call["pads_end"])
    return list(zip(call["pads_begin"], call["pads_end"]))


def per_axis(call: OpContext, name: str, data: Any, default: int) -> Any:
    """oneDNN writes such a default out for 12 axes, however many there are."""
    return (default,) * (data.ndim - 2) if set(call[name] or ()) <= {default} else call[name]


def _pooling(call: OpContext, data: Any) -> dict[str, Any]:
    algorithm = {None: "max", True: "avg_exclude_padding", False: "avg_include_padding"}[call["exclude_pad"]]
    settings = {"stride": call["strides"], "padding": padding(call), "dilation": per_axis(call, "dilations", data, 1)}
    if call["rounding_type"] == "ceil" and algorithm == "avg_include_padding":
        settings["ceil_mode"] = True
    elif call["rounding_type"] == "ceil" and not isinstance(settings["padding"], str):
        # Unlike ceil_mode, oneDNN keeps a last window that starts in the padding.
        pairs = settings["padding"] or [(0, 0)] * len(call["strides"])
        settings["padding"] = [(before, after + step - 1) for (before, after), step in zip(pairs, call["strides"])]
    return {"algorithm": algorithm, "kernel": call["kernel"], **settings}


@kind("MaxPool", rounding_type=_ROUNDING, **_MAX)
@kind("AvgPool", rounding_type=_ROUNDING, **_AVERAGE)
def _pool(call: OpContext, src: Any) -> Any:
    return call.from_ncx(operations.pool(call.to_ncx(src), dtype=call.dtype, **_pooling(call, src)))


@kind("MaxPoolBackward", 2, **_MAX)
def _pool_backward(call: OpContext, src: Any, diff: Any) -> Any:
    return call.from_ncx(backward.pool(call.to_ncx(diff), call.to_ncx(src), **_pooling(call, diff))[0])


@kind("AvgPoolBackward", (1, 2), src_shape=_OPTIONAL_SIZES, **_AVERAGE)
def _average_backward(call: OpContext, diff: Any, shape: Any = None) -> Any:
    return with_shape(call, _pool_backward(call, call.result_like("src_shape", diff), diff), "src_shape", shape)


def _resampling(call: OpContext) -> dict[str, Any]:
    corners = call["coordinate_transformation_mode"] == "align_corners"
    return {"algorithm": "nearest" if call["mode"] == "nearest" else "linear", "align_corners": corners}


def _scaled(data: Any, scales: Any) -> list[int]:
    if not scales or len(scales) != data.ndim - 2 or not all(0 < scale < 1 << 31 for scale in scales):
        raise invalid("scales", "sizes, or a positive scale for each spatial axis", scales)
    if not is_static(*data.shape[2:]):
        raise InvalidArgument("scales: expected a src whose spatial sizes are known")
    return [int(np.float32(extent) * np.float32(scale)) for extent, scale in zip(data.shape[2:], scales)]


@kind("Interpolate", (1, 2), **_INTERPOLATE)
def _interpolate(call: OpContext, src: Any, sizes: Any = None) -> Any:
    data = call.to_ncx(src)
    if call["sizes"] or sizes is not None:
        call.pass_over("scales")
        size = call["sizes"] or call.to_ncx(call.result_like("sizes", src)).shape[2:]
    else:
        size = _scaled(data, call["scales"])
    dst = movement.resample(data, size, dtype=call.dtype, **_resampling(call))
    return with_shape(call, call.from_ncx(dst), "sizes", sizes)


@kind("InterpolateBackward", (2, 3), **_INTERPOLATE)
def _interpolate_backward(call: OpContext, src: Any, diff: Any, sizes: Any = None) -> Any:
    data, diff_dst = call.to_ncx(src), call.to_ncx(diff)
    size = call["sizes"] or diff_dst.shape[2:]
    if call["scales"] and not call["sizes"] and sizes is None and is_static(*data.shape[2:]):
        size = _scaled(data, call["scales"])  # which diff_dst must then have
    [diff_src] = backward.resample(diff_dst, data, size, **_resampling(call))
    return with_shape(call, call.from_ncx(diff_src), "sizes", sizes, like=diff)
