"""Quantizing and dequantizing, with scales that are attributes or inputs."""

from typing import Any

import numpy as np

from tilewright.api import quantization
from tilewright.core.errors import InvalidArgument, invalid
from tilewright.core.quantized import Quantized
from tilewright.graph.attributes import Attribute, one_of
from tilewright.graph.kinds.kind import OpContext, kind, read_axis, require_shape, reshaped

_DYNAMIC = {"qtype": one_of("per_tensor", "per_channel"), "axis": Attribute("s64", 1)}
_STATIC = {**_DYNAMIC, "scales": Attribute("f32[]"), "zps": Attribute("s64[]", None)}
_GROUPED = {"qtype": one_of("per_tensor", "per_channel", "per_group"), "group_shape": Attribute("s64[]", None)}


def _placed(call: OpContext, name: str, part: Any, src: Any) -> Any:
    """Scales or zero points, with the shape that a Quantized wants."""
    if part is None:
        return None
    if part.size == 1 or call["qtype"] != "per_channel":
        call.pass_over("axis")
    if part.size == 1:
        return part.item() if isinstance(part, np.ndarray) and part.itemsize > 1 else reshaped(part, ())
    if call["qtype"] == "per_tensor":
        require_shape((part.size,), (1,), invalid(name, "one value, since qtype is per_tensor", part.size))
        return reshaped(part, ())
    if call["qtype"] == "per_group":
        return part
    axis = read_axis(call, "axis", src.ndim)
    count = src.shape[axis]
    error = invalid(name, f"a value for each of the {count} places on axis {axis}", part.size)
    if isinstance(part, np.ndarray) and part.size != count:  # an attribute cannot take a run-time size
        raise error
    require_shape((part.size,), (count,), error)
    return reshaped(part, [count if other == axis else 1 for other in range(src.ndim)])


def _parameters(call: OpContext, src: Any, scales: Any = None, zps: Any = None) -> dict[str, Any]:
    if scales is None:
        if any(abs(zp) >= 1 << 31 for zp in call["zps"] or ()):
            raise invalid("zps", "32-bit integers", call["zps"])
        with np.errstate(over="ignore"):
            scales = np.array(call["scales"], np.float32)
        zps = np.array(call["zps"], np.int32) if any(call["zps"] or ()) else None
        if zps is not None and src.dtype in (np.int8, np.uint8) and np.array_equal(zps.astype(src.dtype), zps):
            zps = zps.astype(src.dtype)  # so that a sum of products knows how small the differences are
    group = call["group_shape"] if call["qtype"] == "per_group" else None
    return {"scale": _placed(call, "scales", scales, src), "zero_point": _placed(call, "zps", zps, src), "group": group}


@kind("Quantize", **_STATIC)
@kind("DynamicQuantize", (2, 3), **_DYNAMIC)
def _quantize(call: OpContext, src: Any, *parameters: Any) -> Any:
    if call.dtype is None:
        raise InvalidArgument("outputs: expected a tensor whose type is known")
    return quantization.quantize(src, call.dtype, **_parameters(call, src, *parameters)).values


@kind("Dequantize", **_STATIC)
@kind("DynamicDequantize", (2, 3), **_DYNAMIC | _GROUPED)
def _dequantize(call: OpContext, src: Any, *parameters: Any) -> Any:
    return quantization.dequantize(Quantized(src, **_parameters(call, src, *parameters)), call.dtype or "f32")
