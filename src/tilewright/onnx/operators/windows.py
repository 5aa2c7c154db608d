"""Convolution and pooling."""

import itertools
from typing import Any

import tilewright as tw
from tilewright.core.dims import ceil_div, is_static, maximum, product
from tilewright.core.errors import invalid
from tilewright.onnx.arithmetic import FLOAT64
from tilewright.onnx.bounds import assume_equal
from tilewright.onnx.node import MS, Node, operator
from tilewright.onnx.operators.indexing import scattered
from tilewright.onnx.operators.products import activated
from tilewright.onnx.operators.reductions import norm
from tilewright.onnx.values import INT64, Tensor, in_type, wide
from tilewright.ops.shapes import along, flattened
from tilewright.ops.tracing import non_negative

_SAME = {"NOTSET": None, "": None, "VALID": 0, "SAME_UPPER": "same", "SAME_LOWER": "same_lower"}


def window(node: Node, count: int) -> dict[str, Any]:
    """The keywords for this many spatial axes."""
    pads, padding = node.get("pads") or [0] * 2 * count, node.choice("auto_pad", _SAME, "NOTSET")
    dilations = None if node.kind == MS + "QLinearAveragePool" else node.get("dilations")  # that one has none
    return {
        "stride": node.get("strides") or [1] * count,
        "dilation": dilations or [1] * count,
        "padding": [*zip(pads[:count], pads[count:], strict=True)] if padding is None else padding,
    }


def _convolving(node: Node, weights: Any) -> dict[str, Any]:
    """The keywords of a convolution, whose attributes must agree with each other and with its weights."""
    taps = weights.shape[2:]
    for given, own in zip(node.get("kernel_shape") or taps, taps, strict=True):
        assume_equal(given, own, "kernel_shape")
    if node.get("auto_pad") not in (None, "", "NOTSET") and any(node.get("pads", ())):
        raise invalid("pads", "none, beside auto_pad", node.get("pads"))
    return {"groups": node.get("group", 1), **window(node, len(taps))}


def conv(node: Node, x: Any, weights: Any, bias: Any = None, **keywords: Any) -> Any:
    return tw.conv(x, weights, bias, **_convolving(node, weights), **keywords)


@operator("Conv")
def _conv(node: Node) -> Any:
    return conv(node, node[0], node[1], node.optional(2))


@operator(MS + "FusedConv")
def _fused_conv(node: Node) -> Any:
    result = conv(node, node[0], node[1], node.optional(2), dtype=wide(node.dtype()))
    result = activated(node, result + node[3] if node.has(3) else result, node.get("activation_params", []))
    return in_type(result, node.dtype())


@operator("ConvTranspose")
def _deconv(node: Node) -> Any:
    x, weights = node[0], node[1]
    settings, extra = _convolving(node, weights), node.get("output_padding") or [0] * (x.ndim - 2)
    wanted = node.get("output_shape", [])[2 - x.ndim :]
    if wanted or isinstance(settings["padding"], str):
        is_upper, spares = settings["padding"] == "same", list[tuple[Any, Any]]()
        axes = zip(x.shape[2:], weights.shape[2:], settings["stride"], settings["dilation"])
        for axis, (extent, taps, stride, dilation) in enumerate(axes):
            whole = (extent - 1) * stride + (taps - 1) * dilation + 1 + extra[axis]
            spare = whole - (wanted[axis] if wanted else extent * stride)
            before = maximum(spare, 0) // 2 if is_upper else ceil_div(maximum(spare, 0), 2)
            spares.append((before, spare - before))
        if not is_static(*itertools.chain(*spares)):  # a kernel's padding is fixed
            settings["padding"] = 0
            whole = tw.deconv(x, weights, output_padding=extra, **settings)
            result = tw.pad(whole, [(0, 0), (0, 0), *((-before, -after) for before, after in spares)])
            return result + along(node[2], 1, x.ndim) if node.has(2) else result
        settings["padding"] = [(before, max(after, 0)) for before, after in spares]
        extra = [own + max(-after, 0) for own, (_, after) in zip(extra, spares)]
    return tw.deconv(x, weights, node.optional(2), output_padding=extra, **settings)


def pooled(node: Node, x: Any, algorithm: str, **keywords: Any) -> Any:
    settings = window(node, len(x.shape) - 2)
    ceil_mode = bool(node.get("ceil_mode")) and not isinstance(settings["padding"], str)
    return tw.pool(x, algorithm, node.attribute("kernel_shape"), ceil_mode=ceil_mode, **settings, **keywords)


@operator("AveragePool")
def _average(node: Node) -> Any:
    return pooled(node, node[0], "avg_include_padding" if node.get("count_include_pad") else "avg_exclude_padding")


def mean_of_taps(node: Node, x: Any) -> Any:
    """Every tap counts, even one that `ceil_mode` puts beyond the padding."""
    settings, kernel = window(node, x.ndim - 2), node.attribute("kernel_shape")
    if node.get("ceil_mode") and not isinstance(settings["padding"], str):
        pairs = zip(settings["padding"] or [(0, 0)] * len(kernel), settings["stride"])
        settings["padding"] = [(before, after + stride - 1) for (before, after), stride in pairs]
    mean = tw.pool(x, "avg_include_padding", kernel, **settings)
    return mean[(..., *map(slice, pooled(node, x, "max").shape[2:]))] if node.get("ceil_mode") else mean


@operator("LpPool", "GlobalLpPool")
def _norm_pool(node: Node) -> Any:
    x, p = node[0], node.attribute("p")
    if node.kind == "GlobalLpPool":
        return in_type(norm(x, p, range(2, x.ndim)), x.dtype)
    total = mean_of_taps(node, abs(in_type(x, FLOAT64)) ** p) * product(node.attribute("kernel_shape"))
    return tw.eltwise(total, "pow", 1, 1 / p, dtype=x.dtype)


@operator("Col2Im")
def _col2im(node: Node) -> Any:
    x, extents, block = node[0], node.sizes(1), node.sizes(2)
    settings, rank = window(node, len(block)), len(block)
    padded = [extent + before + after for extent, (before, after) in zip(extents, settings["padding"], strict=True)]
    flat: Any = 0
    axes = zip(padded, block, settings["stride"], settings["dilation"])
    for axis, (extent, taps, stride, dilation) in enumerate(axes):
        starts = tw.iota((extent - (taps - 1) * dilation - 1) // stride + 1) * stride
        flat = flat * extent + along(tw.iota(taps) * dilation, axis, 2 * rank) + along(starts, rank + axis, 2 * rank)
    images = x.shape[0], x.shape[1] // product(block)
    updates, zeros = x.reshape(*images, flat.size), tw.broadcast_to(0, (*images, product(padded)), dtype=x.dtype)
    sums = scattered(zeros, tw.broadcast_to(flat.reshape(flat.size), updates.shape), updates, 2, "add", node.dtype())
    spans = (slice(before, before + extent) for extent, (before, _) in zip(extents, settings["padding"]))
    return sums.reshape(*images, *padded)[(..., *spans)]


@operator("MaxPool")
def _max_pool(node: Node) -> Any:
    x = node[0]
    if not node.wants(1):
        node.ignore("storage_order")  # of the indices
        return pooled(node, x, "max")
    maxima, winners = pooled(node, x, "max", return_stats=True)
    settings, kernel, extents = window(node, x.ndim - 2), node.attribute("kernel_shape"), x.shape[2:]
    if isinstance(settings["padding"], str):
        axes = zip(maxima.shape[2:], settings["stride"], kernel, settings["dilation"], extents)
        spares = [maximum((n - 1) * step + (taps - 1) * gap + 1 - extent, 0) for n, step, taps, gap, extent in axes]
        settings["padding"] = [((spare + (settings["padding"] != "same")) // 2, None) for spare in spares]
    flat = (tw.iota(maxima.shape, 0, dtype="s64") * x.shape[1] + tw.iota(maxima.shape, 1)) * product(extents)
    for axis, taps in enumerate(kernel):
        tap = tw.binary(tw.binary(winners, product(kernel[axis + 1 :]), "floor_div", dtype="s64"), taps, "mod")
        start = along(tw.iota(maxima.shape[axis + 2]), axis + 2, x.ndim) * settings["stride"][axis]
        position = start + tap * settings["dilation"][axis] - (settings["padding"] and settings["padding"][axis][0])
        flat = flat + position * product(extents[:axis] if node.get("storage_order") else extents[axis + 1 :])
    return maxima, Tensor(flat, INT64)


@operator("MaxUnpool")
def _unpool(node: Node) -> Any:
    x, kernel = node[0], node.attribute("kernel_shape")
    pads, strides = node.get("pads") or [0] * 2 * len(kernel), node.get("strides") or [1] * len(kernel)
    axes = zip(x.shape[2:], kernel, strides, pads[: len(kernel)], pads[len(kernel) :], strict=True)
    usual = [*x.shape[:2], *((n - 1) * stride + taps - before - after for n, taps, stride, before, after in axes)]
    shape = node.sizes(2) if node.has(2) else usual
    zeros, places = tw.broadcast_to(0, (product(shape),), dtype=x.dtype), node[1].reshape(x.size)
    return tw.scatter_elements(zeros, non_negative(places, zeros.size, INT64), flattened(x), 0).reshape(shape)


def over_space(x: Any, algorithm: str) -> Any:
    spatial = x.shape[2:]
    if len(spatial) > 3:
        return tw.reduce(x, algorithm, tuple(range(2, len(x.shape))), keepdims=True)
    return tw.pool(x, "avg_include_padding" if algorithm == "mean" else algorithm, spatial)


@operator("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(node: Node) -> Any:
    return over_space(node[0], "max" if node.kind == "GlobalMaxPool" else "mean")
