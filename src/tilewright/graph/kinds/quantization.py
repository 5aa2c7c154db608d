"""Quantizing and dequantizing, with scales that are attributes or inputs."""

from typing import Any

import numpy as np

from tilewright.api import quantization
from tilewright.core.errors import InvalidArgument, invalid
from tilewright.core.quantized import Quantized
from tilewright.graph.attributes import Attribute, one_of
from tilewright.graph.kinds.kind import OpContext, kind, read_axis, require_shape
from tilewright.ops.shapes import reshaped

_DYNAMIC = {"qtype": one_of("per_tensor", "per_channel"), "axis": Attribute("s64", 1)}
_STATIC = {**_DYNAMIC, "scales": Attribute("f32[]"), "zps": Attribute("s64[]", None)}
_GROUPED = {"qtype": one_of("per_tensor", "per_channel", "per_group"), "group_shape": Attribute("s64[]", None)}


def _placed(ctx: OpContext, name: str, part: Any, src: Any) -> Any:
    """Scales or zero points, with the shape that a Quantized wants."""
    if part is None:
        return None
    if part.size == 1 or ctx["qtype"] != "per_channel":
        ctx.ignore("axis")
    if part.size == 1:
        return part.item() if isinstance(part, np.ndarray) and part.itemsize > 1 else reshaped(part, ())
    if ctx["qtype"] == "per_tensor":
        require_shape((part.size,), (1,), invalid(name, "one value, since qtype is per_tensor", part.size))
        return reshaped(part, ())
    if ctx["qtype"] == "per_group":
        return part
    axis = read_axis(ctx, "axis", src.ndim)
    count = src.shape[axis]
    error = invalid(name, f"a value for each of the {count} places on axis {axis}", part.size)
    if isinstance(part, np.ndarray) and part.size != count:  # an attribute cannot take a run-time size
        raise error
    require_shape((part.size,), (count,), error)
    return reshaped(part, [count if other == axis else 1 for other in range(src.ndim)])


def _parameters(ctx: OpContext, src: Any, scales: Any = None, zps: Any = None) -> dict[str, Any]:
    if scales is None:
        if any(abs(zp) >= 1 << 31 for zp in ctx["zps"] or ()):
            raise invalid("zps", "32-bit integers", ctx["zps"])
        with np.errstate(over="ignore"):
            scales = np.array(ctx["scales"], np.float32)
        zps = np.array(ctx["zps"], np.int32) if any(ctx["zps"] or ()) else None
        if zps is not None and src.dtype in (np.int8, np.uint8) and np.array_equal(zps.astype(src.dtype), zps):
            zps = zps.astype(src.dtype)  # so that a sum of products knows how small the differences are
    group = ctx["group_shape"] if ctx["qtype"] == "per_group" else None
    return {"scale": _placed(ctx, "scales", scales, src), "zero_point": _placed(ctx, "zps", zps, src), "group": group}


@kind("Quantize", **_STATIC)
@kind("DynamicQuantize", (2, 3), **_DYNAMIC)
def _quantize(ctx: OpContext, src: Any, *parameters: Any) -> Any:
    if ctx.dtype is None:
        raise InvalidArgument("outputs: expected a tensor whose type is known")
    return quantization.quantize(src, ctx.dtype, **_parameters(ctx, src, *parameters)).values


@kind("Dequantize", **_STATIC)
@kind("DynamicDequantize", (2, 3), **_DYNAMIC | _GROUPED)
def _dequantize(ctx: OpContext, src: Any, *parameters: Any) -> Any:
    return quantization.dequantize(Quantized(src, **_parameters(ctx, src, *parameters)), ctx.dtype or "f32")
