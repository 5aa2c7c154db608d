"""MatMul, and the convolutions with their gradients."""

from typing import Any

from tilewright.api import backward, operations
from tilewright.api.keywords import ACCUMULATION_MODES
from tilewright.graph.attributes import Attribute, one_of
from tilewright.graph.kinds.kind import OpContext, kind
from tilewright.graph.kinds.shape_inputs import with_shape
from tilewright.graph.kinds.windows import WINDOW, padding, per_axis
from tilewright.ops.shapes import permuted, swapped

_FLAG, _SIZES = Attribute("bool", False), Attribute("s64[]", None)
_SHARED = {**WINDOW, "dilations": Attribute("s64[]"), "groups": Attribute("s64", 1)}
_CONV = {**_SHARED, "weights_format": one_of("XIO", "OIX")}
_DECONV = {**_SHARED, "weights_format": one_of("XOI", "IOX", "OIX")}


@kind("MatMul", (2, 3), transpose_a=_FLAG, transpose_b=_FLAG, accumulation_mode=one_of(*ACCUMULATION_MODES))
def _matmul(ctx: OpContext, src: Any, weights: Any, bias: Any = None) -> Any:
    a, b = (swapped(x) if ctx[flag] else x for x, flag in ((src, "transpose_a"), (weights, "transpose_b")))
    return operations.matmul(a, b, bias, dtype=ctx.dtype, fpmath=ctx.fpmath, accumulation=ctx["accumulation_mode"])


def _weights_axes(ctx: OpContext, rank: int, ours: str) -> list[int]:
    """Where the axes that we have, in the order `ours`, lie in the op's weights."""
    letters = ctx["weights_format"].replace("X", "X" * (rank - 2))
    return [axis for letter in ours for axis in range(rank) if letters[axis] == letter]


def _weights(ctx: OpContext, weights: Any, ours: str) -> Any:
    return permuted(weights, _weights_axes(ctx, weights.ndim, ours))


def _settings(ctx: OpContext, data: Any) -> dict[str, Any]:
    steps = {"stride": ctx["strides"], "dilation": per_axis(ctx, "dilations", data, 1)}
    return {**steps, "padding": padding(ctx), "groups": ctx["groups"], "fpmath": ctx.fpmath}


@kind("Convolution", (2, 3), **_CONV)
def _conv(ctx: OpContext, src: Any, weights: Any, bias: Any = None, ours: str = "OIX") -> Any:
    weights = _weights(ctx, weights, ours)
    return ctx.from_ncx(operations.conv(ctx.to_ncx(src), weights, bias, dtype=ctx.dtype, **_settings(ctx, src)))


@kind("ConvTranspose", (2, 3), output_padding=_SIZES, **_DECONV)
def _deconv(ctx: OpContext, src: Any, weights: Any, bias: Any = None, ours: str = "IOX") -> Any:
    weights, settings = _weights(ctx, weights, ours), _settings(ctx, src)
    if ctx["auto_pad"].startswith("SAME"):  # not ONNX's rule, which is ours: it leaves output_padding out of account
        axes = zip(weights.shape[2:], settings["dilation"], settings["stride"])
        totals = [max(0, (taps - 1) * dilation + 1 - stride) for taps, dilation, stride in axes]
        settings["padding"] = [(n // 2, n - n // 2)[:: 1 if ctx["auto_pad"] == "SAME_UPPER" else -1] for n in totals]
    settings["output_padding"] = per_axis(ctx, "output_padding", src, 0)
    return ctx.from_ncx(operations.deconv(ctx.to_ncx(src), weights, bias, dtype=ctx.dtype, **settings))


@kind("ConvolutionBackwardData", (2, 3), output_padding=_SIZES, dst_shape=_SIZES, **_CONV)
def _conv_data(ctx: OpContext, diff: Any, weights: Any, shape: Any = None) -> Any:
    if shape is None and ctx.stated_shape("dst_shape") is None:
        return _deconv(ctx, diff, weights, ours="OIX")
    src, weights = ctx.to_ncx(ctx.result_like("dst_shape", diff)), _weights(ctx, weights, "OIX")
    ctx.ignore("output_padding")  # the shape includes it
    found = backward.conv_data(ctx.to_ncx(diff), src, weights, **_settings(ctx, diff))
    return with_shape(ctx, ctx.from_ncx(found), "dst_shape", shape)


@kind("ConvTransposeBackwardData", 2, **_DECONV)
def _deconv_data(ctx: OpContext, diff: Any, weights: Any) -> Any:
    return _conv(ctx, diff, weights, ours="IOX")


@kind("ConvolutionBackwardWeights", (2, 3), weights_shape=_SIZES, **_CONV)
def _conv_weights(ctx: OpContext, src: Any, diff: Any, shape: Any = None, ours: str = "OIX") -> Any:
    weights, axes = ctx.result_like("weights_shape", src), _weights_axes(ctx, src.ndim, ours)
    found = backward.conv_weights(ctx.to_ncx(diff), ctx.to_ncx(src), permuted(weights, axes), **_settings(ctx, src))
    return with_shape(ctx, permuted(found, [axes.index(axis) for axis in range(src.ndim)]), "weights_shape", shape)


@kind("ConvTransposeBackwardWeights", (2, 3), weights_shape=_SIZES, **_DECONV)
def _deconv_weights(ctx: OpContext, src: Any, diff: Any, shape: Any = None) -> Any:
    return _conv_weights(ctx, diff, src, shape, ours="IOX")
