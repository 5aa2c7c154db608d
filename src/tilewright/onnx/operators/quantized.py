"""QDQ, the integer and QLinear operators, dynamic quantization and 4-bit weights."""

import functools
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

import tilewright as tw
from tilewright.api.submit import submit
from tilewright.core.dims import ceil_div, is_static, product
from tilewright.core.dtypes import U8
from tilewright.core.errors import invalid
from tilewright.onnx.arguments import Type, carrier
from tilewright.onnx.arithmetic import narrowed
from tilewright.onnx.node import MS, Node, operator, read_axis
from tilewright.onnx.operators import windows
from tilewright.onnx.operators.products import gemm, scaled
from tilewright.onnx.operators.reductions import over_rows
from tilewright.onnx.reading import element_type
from tilewright.onnx.values import Tensor, in_type, is_float, limits
from tilewright.ops.shapes import along, channels_first, channels_last
from tilewright.ops.tracing import constant
from tilewright.primitives.elementwise.calibration import Scale, ZeroPoint

UINT8, FLOAT32 = np.dtype(np.uint8), np.dtype(np.float32)
INT8_ACCURACY = 4  # the `accuracy_level` that lets activations be quantized by blocks


def _parameter(node: Node, place: int | None, axis: int, rank: int) -> Any:
    """A scale or a zero point, with no axes or the values' number."""
    if place is None or not node.has(place):
        return None
    part = node[place]
    if part.size == 1:
        return part.reshape(())
    return along(part, read_axis(axis, rank), rank) if part.ndim == 1 else part


def _zero_point(node: Node, place: int | None, axis: int, rank: int) -> Any:
    data = node.raw(place) if place is not None and node.has(place) else None
    return None if isinstance(data, np.ndarray) and not data.any() else _parameter(node, place, axis, rank)


def operand(
    node: Node, values: int, scale: int | None, zero_point: int | None, axis: int = 1, block: int = 0
) -> tw.Quantized:
    """From the inputs at these places. A vector of scales or zero points lies along `axis`, and so do blocks."""
    x = node[values]
    group = tuple(block if each == read_axis(axis, x.ndim) else 1 for each in range(x.ndim)) if block else None
    factor = 1 if scale is None else _parameter(node, scale, axis, x.ndim)
    return tw.Quantized(x, factor, _zero_point(node, zero_point, axis, x.ndim), group=group)


def _rounded(x: Any, scale: Any, zero_point: Any, dtype: Type, saturates: bool = True) -> Tensor:
    """ONNX rounds before it adds the zero point, which decides ties otherwise than `tw.quantize` does."""
    steps: list[Any] = [] if is_float(dtype) else ["round"]
    steps += [] if zero_point is None else [tw.post.binary(zero_point, "add")]
    if dtype != carrier(dtype) and is_float(dtype):
        return narrowed(tw.binary(x, scale, "div", post=steps, dtype="f32"), dtype, saturates)
    if dtype != carrier(dtype) or (is_float(dtype) and dtype.itemsize == 1 and saturates):
        steps.append(tw.post.eltwise("clip", float(limits(dtype).min), float(limits(dtype).max)))
    return Tensor(tw.binary(x, scale, "div", post=steps, dtype=carrier(dtype)), dtype)


def _requantized(node: Node, x: Any, scale: int, axis: int = 1, dtype: Type | None = None) -> Tensor:
    """By the scale at this place, and the zero point after it."""
    parts = _parameter(node, scale, axis, x.ndim), _zero_point(node, scale + 1, axis, x.ndim)
    return _rounded(x, *parts, node.dtype(scale + 1) if node.has(scale + 1) else dtype or node.dtype())


def _type(node: Node, attribute: str, default: Type) -> Type:
    return element_type(node.get(attribute)) if node.get(attribute) else default


@operator("QuantizeLinear")
def _quantize(node: Node) -> Tensor:
    x, axis, dtype = node[0], node.get("axis", 1), _type(node, "output_dtype", node.dtype(2) if node.has(2) else UINT8)
    if node.has(2) and node.dtype(2) != dtype:
        raise invalid("output_dtype", f"the zero point's type, {node.dtype(2)}", dtype.name)
    parts = [_parameter(node, 1, axis, x.ndim), _zero_point(node, 2, axis, x.ndim)]
    if block := node.get("block_size"):
        blocks = tw.binary(tw.iota(x.shape[axis]), block, "floor_div")
        parts = [part if part is None or part.ndim == 0 else tw.gather(part, blocks, axis) for part in parts]
    scale, zero_point = parts
    if node.opset >= 23:  # the division has a type of its own
        precision = _type(node, "precision", scale.dtype if scale.dtype.name in ("float16", "bfloat16") else FLOAT32)
        x, scale = in_type(x, precision), in_type(scale, precision)
        if precision.itemsize < 4:
            x, scale = tw.binary(x, scale, "div", dtype="f32").astype(precision), 1.0
    return _rounded(x, scale, zero_point, dtype, node.get("saturate", 1))


@operator("DequantizeLinear")
def _dequantize(node: Node) -> Tensor:
    dtype = _type(node, "output_dtype", node.dtype(1))
    return Tensor(tw.dequantize(operand(node, 0, 1, 2, node.get("axis", 1), node.get("block_size", 0)), dtype), dtype)


@operator(MS + "QuantizeLinear")
def _quantize_plainly(node: Node) -> Tensor:
    return _requantized(node, node[0], 1, node.get("axis", 1), UINT8)


@operator(MS + "DequantizeLinear")
def _dequantize_plainly(node: Node) -> Any:
    return tw.dequantize(operand(node, 0, 1, 2, node.get("axis", 1)), node.dtype(1))


def dynamic(x: Any) -> tw.Quantized:
    """Each step is rounded to f32, as ONNX has it. That decides the zero point where the range is symmetric."""
    scale = submit(Scale(src=x, group=None, target=U8, symmetric=False, rounds_steps=True), {"dtype": "f32"})
    zero_point = submit(ZeroPoint(src=x, group=None, scale=scale, rounds_steps=True), {"dtype": "u8"})
    return tw.Quantized(_rounded(x, scale, zero_point, UINT8).data, scale, zero_point)


@operator("DynamicQuantizeLinear")
def _dynamic(node: Node) -> tuple[Any, ...]:
    q = dynamic(node[0])
    return q.values, q.scale, q.zero_point


def _wrapping(k: Any, multiply: Callable[..., Any]) -> Any:
    """A sum of `k` products of bytes, in int32. Ours would saturate."""
    return multiply(dtype="s32") if is_static(k) and k * 255**2 < 2**31 else multiply(dtype="s64").astype("s32")


@operator("MatMulInteger")
def _matmul_integer(node: Node) -> Any:
    a, b = operand(node, 0, None, 2, -2), operand(node, 1, None, 3, -1)
    return _wrapping(a.shape[-1], functools.partial(tw.matmul, a, b))


@operator("ConvInteger")
def _conv_integer(node: Node) -> Any:
    x, weights = operand(node, 0, None, 2), operand(node, 1, None, 3, 0)
    return _wrapping(product(weights.shape[1:]), functools.partial(windows.conv, node, x, weights))


@operator("QLinearMatMul")
def _linear_matmul(node: Node) -> Tensor:
    return _requantized(node, tw.matmul(operand(node, 0, 1, 2, -2), operand(node, 3, 4, 5, -1)), 6, -2)


@operator("QLinearConv")
def _linear_conv(node: Node) -> Tensor:
    bias = tw.Quantized(node[8], (node[1] * node[4]).reshape(-1)) if node.has(8) else None
    return _requantized(node, windows.conv(node, operand(node, 0, 1, 2), operand(node, 3, 4, 5, 0), bias), 6)


@operator(MS + "QGemm")
def _linear_gemm(node: Node) -> Any:
    a, b = operand(node, 0, 1, 2), operand(node, 3, 4, 5, 0 if node.get("transB") else 1)
    result = scaled(gemm(node, a, b, FLOAT32), node.get("alpha", 1))
    if node.has(6):
        result = result + tw.binary(node[6], node[1] * node[4] * node.get("alpha", 1), "mul")
    return _requantized(node, result, 7, dtype=node.dtype(8)) if node.has(7) else result


@operator(MS + "DynamicQuantizeMatMul")
def _dynamic_matmul(node: Node) -> Any:
    return tw.matmul(dynamic(node[0]), operand(node, 1, 2, 3, -1), node.optional(4))


@operator(MS + "MatMulIntegerToFloat")
def _matmul_to_float(node: Node) -> Any:
    """A vector of scales is for the result's columns, even in the first operand's place."""
    of_a, of_b = (3, 2) if node[2].ndim == 1 and node[2].size != 1 else (2, 3)
    if of_a == 3 and node[3].size != 1:
        raise tw.Unsupported("a vector for a_scale, beside several values of b_scale, is not supported")
    a, b = operand(node, 0, of_a, 4, -2), operand(node, 1, of_b, 5, -1)
    return tw.matmul(a, b, node.optional(6), dtype=node.dtype(2))


@operator(MS + "QLinearAdd", MS + "QLinearMul")
def _linear_binary(node: Node) -> Tensor:
    return _requantized(node, tw.binary(operand(node, 0, 1, 2), operand(node, 3, 4, 5), node.kind[-3:].lower()), 6)


@operator(MS + "QLinearConcat")
def _linear_concat(node: Node) -> Tensor:
    parts = [operand(node, place, place + 1, place + 2) for place in range(2, len(node.inputs), 3)]
    return _requantized(node, tw.concat(parts, node.attribute("axis")), 0)


def _pool(node: Node, x: Any) -> Any:
    return channels_last(_average(node, channels_first(x))) if node.get("channels_last") else _average(node, x)


def _average(node: Node, x: Any) -> Any:
    """Unlike AveragePool, it counts what `ceil_mode` adds as padding."""
    if "Global" in node.kind:
        return windows.over_space(x, "mean")
    counts_padding = node.get("count_include_pad")
    return windows.mean_of_taps(node, x) if counts_padding else windows.pooled(node, x, "avg_exclude_padding")


_UNARY: dict[str, Callable[[Node, Any], Any]] = {
    MS + "QLinearAveragePool": _pool,
    MS + "QLinearGlobalAveragePool": _pool,
    MS + "QLinearLeakyRelu": lambda node, x: tw.eltwise(x, "relu", node.get("alpha", 0.01)),
    MS + "QLinearSigmoid": lambda _, x: tw.sigmoid(x),
    MS + "QLinearSoftmax": lambda node, x: over_rows(tw.softmax, x, node.get("axis", -1), node.attribute("opset")),
}


@operator(*_UNARY)
def _linear_unary(node: Node) -> Tensor:
    return _requantized(node, _UNARY[node.kind](node, tw.dequantize(operand(node, 0, 1, 2))), 3)


def _columns(packed: Any, rows: int, columns: int, bits: int) -> tw.Memory:
    """A matrix whose columns lie one after another, each padded alike."""
    data = np.ascontiguousarray(packed).reshape(columns, -1)
    desc = tw.Desc((rows, columns), f"u{bits}", strides=(1, data.shape[1] * 8 // bits))
    return tw.Memory(desc, data.reshape(-1)[: desc.nbytes])


@operator(MS + "MatMulNBits")
def _matmul_n_bits(node: Node) -> Any:
    k, n, block = map(node.attribute, ("K", "N", "block_size"))
    bits, blocks = node.choice("bits", {4, 8}, 4), ceil_div(k, block)
    node.refuse("weight_prepacked")
    x = node[0]
    if node.choice("accuracy_level", range(5), 0) == INT8_ACCURACY:  # the others allow floats, narrower or not
        x = tw.quantize(x, "s8", group=(*[1] * (x.ndim - 1), block))
    zero_point: Any = np.array(1 << bits - 1, np.uint8 if bits == 8 else ml_dtypes.uint4)
    if node.has(3):
        is_packed = node.dtype(3) == UINT8
        zero_point = _columns(node.known(3), blocks, n, bits) if is_packed else node[3].reshape(n, blocks).T
    scale = node[2].reshape(n, blocks).T
    weights = tw.Quantized(_columns(node.known(1), k, n, bits), scale, zero_point, group=(block, 1))
    return tw.matmul(x, weights, node.optional(5), dtype=node.dtype())


@operator(MS + "GatherBlockQuantized")
def _gather_quantized(node: Node) -> Any:
    """Bytes may hold two values each, along the last axis."""
    axis, block, scale = read_axis(node.get("quantize_axis", 1), node[2].ndim), node.get("block_size", 128), node[2]
    bits = node.choice("bits", {4, 8}, 4) if node.dtype() == UINT8 else node.get("bits")

    def unpacked(place: int, length: int) -> Any:
        if node.dtype(place) != UINT8 or bits == 8:
            return node[place]
        *outer, count = node.raw(place).shape
        data = np.ascontiguousarray(node.known(place)).reshape(-1)
        return constant(tw.Memory(tw.Desc((*outer, 2 * count), "u4"), data))[..., :length]

    values = unpacked(0, 2 * node.raw().shape[-1])
    zero_point = unpacked(3, scale.shape[-1]) if node.has(3) else 1 << bits - 1 if node.dtype() == UINT8 else None
    group = tuple((block or -1) if each == axis else 1 for each in range(scale.ndim))
    table = tw.Quantized(values, scale, zero_point, group=group)
    picked = read_axis(node.get("gather_axis", 0), scale.ndim)
    inside = (node[1] >= -values.shape[picked]) & (node[1] < values.shape[picked])  # any other index gives zeros
    rows = tw.gather(table, tw.select(inside, node[1], 0), picked, dtype=scale.dtype)
    return tw.select(inside.reshape(*inside.shape, *[1] * (scale.ndim - picked - 1)), rows, 0)
