"""MatMul, and the convolutions with their gradients."""

from typing import Any

from tilewright.api import backward, operations
from tilewright.api.keywords import ACCUMULATION_MODES
from tilewright.graph.attributes import Attribute, one_of
from tilewright.graph.kinds.kind import OpContext, kind, permuted
from tilewright.graph.kinds.shape_inputs import with_shape
from tilewright.graph.kinds.windows import WINDOW, padding, per_axis

_FLAG, _SIZES = Attribute("bool", False), Attribute("s64[]", None)
_SHARED = {**WINDOW, "dilations": Attribute("s64[]"), "groups": Attribute("s64", 1)}
_CONV = {**_SHARED, "weights_format": one_of("XIO", "OIX")}
_DECONV = {**_SHARED, "weights_format": one_of("XOI", "IOX", "OIX")}


@kind("MatMul", (2, 3), transpose_a=_FLAG, transpose_b=_FLAG, accumulation_mode=one_of(*ACCUMULATION_MODES))
def _matmul(call: OpContext, src: Any, weights: Any, bias: Any = None) -> Any:
    a, b = (
        permuted(x, (*range(x.ndim - 2), -1, -2)) if call[flag] and x.ndim > 1 else x
        for x, flag in ((src, "transpose_a"), (weights, "transpose_b"))
    )
    return operations.matmul(a, b, bias, dtype=call.dtype, fpmath=call.fpmath, accumulation=call["accumulation_mode"])


def _weights_axes(call: OpContext, rank: int, ours: str) -> list[int]:
    """Where the axes that we have, in the order `ours`, lie in the op's weights."""
    letters = call["weights_format"].replace("X", "X" * (rank - 2))
    return [axis for letter in ours for axis in range(rank) if letters[axis] == letter]


def _weights(call: OpContext, weights: Any, ours: str) -> Any:
    return permuted(weights, _weights_axes(call, weights.ndim, ours))


def _settings(call: OpContext, data: Any) -> dict[str, Any]:
    steps = {"stride": call["strides"], "dilation": per_axis(call, "dilations", data, 1)}
    return {**steps, "padding": padding(call), "groups": call["groups"], "fpmath": call.fpmath}


@kind("Convolution", (2, 3), **_CONV)
def _conv(call: OpContext, src: Any, weights: Any, bias: Any = None, ours: str = "OIX") -> Any:
    weights = _weights(call, weights, ours)
    return call.from_ncx(operations.conv(call.to_ncx(src), weights, bias, dtype=call.dtype, **_settings(call, src)))


@kind("ConvTranspose", (2, 3), output_padding=_SIZES, **_DECONV)
def _deconv(call: OpContext, src: Any, weights: Any, bias: Any = None, ours: str = "IOX") -> Any:
    weights, settings = _weights(call, weights, ours), _settings(call, src)
    if call["auto_pad"].startswith("SAME"):  # not ONNX's rule, which is ours: it leaves output_padding out of account
        axes = zip(weights.shape[2:], settings["dilation"], settings["stride"])
        totals = [max(0, (taps - 1) * dilation + 1 - stride) for taps, dilation, stride in axes]
        settings["padding"] = [(n // 2, n - n // 2)[:: 1 if call["auto_pad"] == "SAME_UPPER" else -1] for n in totals]
    settings["output_padding"] = per_axis(call, "output_padding", src, 0)
    return call.from_ncx(operations.deconv(call.to_ncx(src), weights, bias, dtype=call.dtype, **settings))


@kind("ConvolutionBackwardData", (2, 3), output_padding=_SIZES, dst_shape=_SIZES, **_CONV)
def _conv_data(call: OpContext, diff: Any, weights: Any, shape: Any = None) -> Any:
    if shape is None and call.stated_shape("dst_shape") is None:
        return _deconv(call, diff, weights, ours="OIX")
    src, weights = call.to_ncx(call.result_like("dst_shape", diff)), _weights(call, weights, "OIX")
    call.pass_over("output_padding")  # the shape includes it
    found = backward.conv_data(call.to_ncx(diff), src, weights, **_settings(call, diff))
    return with_shape(call, call.from_ncx(found), "dst_shape", shape)


@kind("ConvTransposeBackwardData", 2, **_DECONV)
def _deconv_data(call: OpContext, diff: Any, weights: Any) -> Any:
    return _conv(call, diff, weights, ours="IOX")


@kind("ConvolutionBackwardWeights", (2, 3), weights_shape=_SIZES, **_CONV)
def _conv_weights(call: OpContext, src: Any, diff: Any, shape: Any = None, ours: str = "OIX") -> Any:
    weights, axes = call.result_like("weights_shape", src), _weights_axes(call, src.ndim, ours)
    found = backward.conv_weights(call.to_ncx(diff), call.to_ncx(src), permuted(weights, axes), **_settings(call, src))
    return with_shape(call, permuted(found, [axes.index(axis) for axis in range(src.ndim)]), "weights_shape", shape)


@kind("ConvTransposeBackwardWeights", (2, 3), weights_shape=_SIZES, **_DECONV)
def _deconv_weights(call: OpContext, src: Any, diff: Any, shape: Any = None) -> Any:
    return _conv_weights(call, diff, src, shape, ours="IOX")
