"""The operators on how values are stored: BitCast, packed codes, and GGUF's blocks."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.api.submit import submit
from tilewright.core.dims import Dim, ceil_div
from tilewright.core.errors import invalid
from tilewright.onnx.arguments import Type, carrier
from tilewright.onnx.arithmetic import wrapped
from tilewright.onnx.bounds import assume_equal
from tilewright.onnx.node import Node, operator
from tilewright.onnx.reading import element_type
from tilewright.onnx.values import INT64, Tensor, in_type, is_float, limits
from tilewright.ops.shapes import flattened, swapped
from tilewright.primitives.elementwise.reorder import Bitcast


def _width(dtype: Type) -> int:
    return 8 if dtype == np.bool else int(limits(dtype).bits)


def _values(dtype: Type) -> Any:
    """What each code stands for, in a float whose own bits no kernel sees. For any other type, None."""
    is_coded = is_float(dtype) and (dtype != carrier(dtype) or _width(dtype) < 8)
    return np.arange(2 ** _width(dtype), dtype=np.uint8).view(dtype).astype(np.float32) if is_coded else None


def _bitcast(x: Any, dtype: Any) -> Any:
    return submit(Bitcast(x), {"dtype": dtype})


@operator("BitCast")
def _reinterpret(node: Node) -> Tensor:
    x, own, dtype = node[0], node.dtype(), element_type(node.attribute("to"))
    if _width(own) != _width(dtype):
        raise invalid("to", f"a type of {_width(own)} bits", dtype.name)
    if (table := _values(own)) is not None:
        x = in_type(x, table.dtype)[..., None]
        bits = np.argmax(tw.select(x != x, np.isnan(table), _bitcast(x, "s32") == table.view(np.int32)), -1)
    else:
        bits = _bitcast(x, INT64) if is_float(own) else in_type(x, INT64)
    if (table := _values(dtype)) is not None:
        return Tensor(tw.gather(table, bits & len(table) - 1).astype(carrier(dtype)), dtype)
    if dtype == np.bool:
        return Tensor(bits != 0, dtype)
    if is_float(dtype):
        return Tensor(_bitcast(bits, dtype), dtype)
    span = limits(dtype)
    return wrapped(((bits - span.min) & 2**span.bits - 1) + span.min if span.bits < 8 else bits, dtype)


def _digits(x: Any, radix: int, count: int) -> Any:
    """So many of each number along the last axis, the lowest first."""
    return flattened(in_type(x, INT64)[..., None] // radix ** np.arange(count) % radix, -2)


def _numbers(digits: Any, radix: int, count: int, length: Dim | None = None) -> Any:
    """The inverse. The digits are cut or padded to make `length` numbers."""
    *rows, extent = digits.shape
    length = ceil_div(extent, count) if length is None else length
    padded = tw.pad(in_type(digits, INT64), [*[(0, 0)] * len(rows), (0, length * count - extent)])
    return (padded.reshape(*rows, length, count) * radix ** np.arange(count)).sum(-1)


@operator("Pack", "Unpack")
def _pack(node: Node) -> Tensor:
    bits, radix, group = map(node.get, ("bits", "radix", "group_size"))
    if bits in range(1, 9) and radix is None and group is None:
        radix, group = 2**bits, 1
    elif bits is not None or radix not in range(2, 257) or group not in range(1, 63) or radix**group >= 2**63:
        raise tw.InvalidArgument("expected bits from 1 to 8, or a radix from 2 to 256 and a group_size that fits int64")
    axis, width = node.axis(node[0].ndim), (radix**group - 1).bit_length()
    x = swapped(node[0], axis)
    if node.kind == "Pack":
        dtype = element_type(node.choice("output_type", {2, 12}))
        return wrapped(swapped(_numbers(_digits(_numbers(x, radix, group), 2, width), 2, _width(dtype)), axis), dtype)
    [count], word = node.sizes(1), _width(node.dtype())
    assume_equal(x.shape[-1], ceil_div(ceil_div(count, group) * width, word), "the size of the axis")
    codes = _digits(_numbers(_digits(x, 2, word), 2, width, ceil_div(count, group)), radix, group)
    return wrapped(swapped(codes[..., :count], axis), np.dtype(np.uint8))


# Each function below takes the bytes as (blocks, bytes), and gives (blocks, values).


def _half(b: Any, at: int) -> Any:
    return _bitcast(b[:, at : at + 1] | b[:, at + 1 : at + 2] << 8, "f16").astype(np.float32)


def _signed(b: Any) -> Any:
    return (b ^ 128) - 128


def _fields(b: Any, bits: int, run: int) -> Any:
    """Each run of so many bytes has its first values in the lowest bits of each byte, and the next ones above them."""
    runs = b.reshape(len(b), b.shape[1] // run, 1, run)
    return flattened(runs >> np.arange(0, 8, bits, dtype=np.int32)[:, None] & 2**bits - 1, 1)


def _affine(codes: Any, scales: Any, shifts: Any = None) -> Any:
    """Each scale and shift serves an equal share of the block."""
    shares = codes.reshape(*scales.shape, codes.shape[1] // scales.shape[1]).astype(np.float32) * scales[..., None]
    return flattened(shares if shifts is None else shares + shifts[..., None], 1)


def _five_bits(b: Any) -> Any:
    return _fields(b[:, 4:], 4, 16) | _fields(b[:, :4], 1, 1) << 4


def _with_minima(b: Any, codes: Any) -> Any:
    """Eight scales and eight minima of 6 bits. The last four of each keep their top bits above the first four."""
    first, low = b[:, 4:12].reshape(len(b), 2, 4), _fields(b[:, 12:16], 4, 4).reshape(len(b), 2, 4)
    factors = tw.concat([first & 63, low | first >> 6 << 4], 2).astype(np.float32)
    return _affine(codes, _half(b, 0) * factors[:, 0], -_half(b, 2) * factors[:, 1])


def _times(b: Any, at: int, factors: Any) -> Any:
    return _half(b, at) * factors.astype(np.float32)


def _nonlinear(b: Any) -> Any:
    levels = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32)
    return tw.gather(levels, _fields(b, 4, 16))


def _q3_k(b: Any) -> Any:
    scales = (_fields(b[:, 96:104], 4, 8) | _fields(b[:, 104:108], 2, 4) << 4) - 32
    return _affine((_fields(b[:, 32:96], 2, 32) | _fields(b[:, :32], 1, 32) << 2) - 4, _times(b, 108, scales))


def _q6_k(b: Any) -> Any:
    codes = (_fields(b[:, :128], 4, 64) | _fields(b[:, 128:192], 2, 32) << 4) - 32
    return _affine(codes, _times(b, 208, _signed(b[:, 192:208])))


def _iq4_xs(b: Any) -> Any:
    scales = (_fields(b[:, 4:8], 4, 1) | _fields(b[:, 2:4], 2, 1) << 4) - 32
    return _affine(_nonlinear(b[:, 8:]), _times(b, 0, scales))


def _mxfp4(b: Any) -> Any:
    levels = tw.gather(_values(np.dtype("float4_e2m1fn")) * 2 + 0.0, _fields(b[:, 1:], 4, 16))
    return _affine(levels, tw.gather(np.ldexp(np.float32(1), np.arange(-128, 128)), b[:, :1]))


# The values and the bytes of a block, and its decoder.
_FORMATS: dict[str, tuple[int, int, Callable[[Any], Any]]] = {
    "q1_0": (128, 18, lambda b: _times(b, 0, _fields(b[:, 2:], 1, 1) * 2 - 1)),
    "q2_0": (64, 18, lambda b: _times(b, 0, _fields(b[:, 2:], 2, 1) - 1)),
    "q4_0": (32, 18, lambda b: _times(b, 0, _fields(b[:, 2:], 4, 16) - 8)),
    "q4_1": (32, 20, lambda b: _times(b, 0, _fields(b[:, 4:], 4, 16)) + _half(b, 2)),
    "q5_0": (32, 22, lambda b: _times(b, 0, _five_bits(b[:, 2:]) - 16)),
    "q5_1": (32, 24, lambda b: _times(b, 0, _five_bits(b[:, 4:])) + _half(b, 2)),
    "q8_0": (32, 34, lambda b: _times(b, 0, _signed(b[:, 2:]))),
    "q8_1": (32, 36, lambda b: _times(b, 0, _signed(b[:, 4:]))),
    "q2_k": (
        256,
        84,
        lambda b: _affine(_fields(b[:, 16:80], 2, 32), _times(b, 80, b[:, :16] & 15), -_times(b, 82, b[:, :16] >> 4)),
    ),
    "q3_k": (256, 110, _q3_k),
    "q4_k": (256, 144, lambda b: _with_minima(b, _fields(b[:, 16:], 4, 32))),
    "q5_k": (256, 176, lambda b: _with_minima(b, _fields(b[:, 48:], 4, 32) | _fields(b[:, 16:48], 1, 32) << 4)),
    "q6_k": (256, 210, _q6_k),
    "q8_k": (256, 292, lambda b: _affine(_signed(b[:, 4:260]), _bitcast(_numbers(b[:, :4], 256, 4), "f32"))),
    "iq4_nl": (32, 18, lambda b: _times(b, 0, _nonlinear(b[:, 2:]))),
    "iq4_xs": (256, 136, _iq4_xs),
    "tq2_0": (256, 66, lambda b: _times(b, 64, _fields(b[:, :64], 2, 32) - 1)),
    "mxfp4": (32, 17, _mxfp4),
}


@operator("DequantizePacked")
def _decode(node: Node) -> Tensor:
    values, nbytes, decode = node.choice("format", {f"gguf:{name}": each for name, each in _FORMATS.items()})
    shape, dtype = node.attribute("shape"), element_type(node.choice("output_dtype", {1, 10, 11, 16}))
    if not shape or shape[-1] % values:
        raise invalid("shape", f"a last size that is a multiple of {values}", shape)
    blocks = node[0].reshape(math.prod(shape) // values, nbytes).astype(np.int32)
    return Tensor(decode(blocks).astype(np.float32).reshape(shape).astype(dtype), dtype)
