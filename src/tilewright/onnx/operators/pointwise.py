"""Operators on each element alone."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

import tilewright as tw
from tilewright.onnx.node import MS, OPERATORS, Node, operator
from tilewright.onnx.reading import element_type
from tilewright.onnx.values import Tensor, Type, carrier, is_float, limits

_ELTWISE = "Abs Atan Ceil Cos Erf Exp Expm1 Floor Log Log1p Mish Relu Round Sigmoid Sign Sin Sqrt Tanh"
_COMPARISONS = {"Equal": "eq", "Less": "lt", "Greater": "gt", "LessOrEqual": "le", "GreaterOrEqual": "ge"}
_BITS = {name: name.removeprefix("Bitwise").lower() for op in ("And", "Or", "Xor") for name in (op, f"Bitwise{op}")}


def _asinh(x: Any) -> Any:
    a = abs(x)
    return tw.eltwise(x, "sign") * tw.eltwise(a + a / (1 / a + (1 + a**-2) ** 0.5), "log1p")


ACTIVATIONS: dict[str, Callable[[Any, Node], Any]] = {
    **{name: functools.partial(lambda name, x, _: tw.eltwise(x, name), name.lower()) for name in _ELTWISE.split()},
    "Acos": lambda x, _: tw.eltwise(((1 - x) / (1 + x)) ** 0.5, "atan") * 2,
    "Asin": lambda x, _: tw.eltwise(x / ((1 - x) * (1 + x)) ** 0.5, "atan"),
    "Acosh": lambda x, _: tw.eltwise(x + (x - 1) ** 0.5 * (x + 1) ** 0.5, "log"),
    "Asinh": lambda x, _: _asinh(x),
    "Atanh": lambda x, _: (tw.eltwise(x, "log1p") - tw.eltwise(-x, "log1p")) * 0.5,
    "Celu": lambda x, node: tw.eltwise(x / node.attribute("alpha"), "elu") * node.attribute("alpha"),
    "Cosh": lambda x, _: (tw.eltwise(x, "exp") + tw.eltwise(-x, "exp")) * 0.5,
    "Elu": lambda x, node: tw.eltwise(x, "elu", node.get("alpha")),
    "Gelu": lambda x, node: tw.eltwise(x, node.choice("approximate", {"none": "gelu", "tanh": "gelu_tanh"}, "none")),
    "HardSigmoid": lambda x, node: tw.eltwise(x, "hardsigmoid", node.get("alpha"), node.get("beta")),
    "HardSwish": lambda x, _: tw.eltwise(x, "hardswish"),
    "IsNaN": lambda x, _: tw.eltwise(x, "isnan", dtype="bool"),
    "LeakyRelu": lambda x, node: tw.eltwise(x, "relu", node.get("alpha", 0.01)),
    "Not": lambda x, _: ~x,
    "Reciprocal": lambda x, _: 1 / x,
    "Selu": lambda x, node: tw.eltwise(x, "elu", node.get("alpha")) * node.get("gamma"),
    "Sinh": lambda x, _: (tw.eltwise(x, "expm1") - tw.eltwise(-x, "expm1")) * 0.5,
    "Softplus": lambda x, _: tw.eltwise(x, "soft_relu"),
    "Softsign": lambda x, _: x / (abs(x) + 1),
    "Swish": lambda x, node: tw.eltwise(x, "swish", node.get("alpha")),
    "Tan": lambda x, _: tw.eltwise(x, "sin") / tw.eltwise(x, "cos"),
    "ThresholdedRelu": lambda x, node: tw.select(x > node.get("alpha", 1.0), x, 0),
    MS + "BiasGelu": lambda x, node: tw.gelu(x + node[1]),
    MS + "FastGelu": lambda x, node: tw.eltwise(x + node[1] if node.has(1) else x, "gelu_tanh"),
    MS + "Gelu": lambda x, _: tw.gelu(x),
    MS + "QuickGelu": lambda x, node: tw.eltwise(x, "swish", node.get("alpha", 1.702)),
}
OPERATORS.update(dict.fromkeys(ACTIVATIONS, lambda node: ACTIVATIONS[node.kind](node[0], node)))


def wrapped(x: Any, dtype: Type) -> Tensor:
    """From s64 to another integer type, as C converts."""
    span = limits(dtype)
    if span.bits < 64:
        x = tw.binary(x - span.min, (1 << span.bits) - 1, "and") + span.min
    return Tensor(x if x.dtype == carrier(dtype) else x.astype(carrier(dtype)), dtype)


def cast(x: Any, dtype: Type, saturates: bool = False) -> Tensor:
    target = carrier(dtype)
    if dtype.name in ("int4", "uint4") and is_float(x.dtype):  # out of range is 0, as in ml_dtypes
        span = limits(dtype)
        x = tw.select((x > span.min - 1) & (x < span.max + 1), x, 0)
    if dtype != np.bool and not is_float(dtype):
        return wrapped(tw.eltwise(x, "trunc", dtype="s64") if x.dtype != np.int64 else x, dtype)
    if saturates and is_float(dtype) and dtype.itemsize == 1:
        largest = float(limits(dtype).max)
        return Tensor(tw.eltwise(x, "clip", -largest, largest, dtype=target), dtype)
    return Tensor(x.astype(target), dtype)


@operator("Cast", "CastLike")
def _cast(node: Node) -> Tensor:
    to = node.get("to")
    to = onnx.TensorProto.DataType.Value(to) if isinstance(to, str) else to
    dtype = node.dtype(1) if node.kind == "CastLike" else element_type(to)
    node.ignore("saturate", "round_mode")  # except for the 8-bit floats
    if dtype == node.dtype():
        return node.tensor(0)
    if dtype.name != "float8_e8m0fnu":
        return cast(node[0], dtype, node.get("saturate", 1))
    x = tw.eltwise(node[0], "clip", 2.0**-127, 2.0**127, dtype="f32") if node.get("saturate") else node[0].astype("f32")
    below = tw.reorder(x, dtype=dtype).astype("f32")
    rises = node.choice("round_mode", {"up": x > below, "nearest": x >= below * 1.5, "down": False})
    return Tensor(tw.select(rises, below * 2, below, dtype=dtype), dtype)


def _operands(node: Node) -> tuple[Any, Any]:
    """Before opset 7, `axis` says where the second one's axes start."""
    a, b = node[0], node[1]
    broadcasts, axis = node.get("broadcast"), node.get("axis")
    if broadcasts and axis is not None:
        b = b.reshape(*b.shape, *[1] * (a.ndim - node.axis(a.ndim) - b.ndim))
    return a, b


def _arithmetic(node: Node, algorithm: str, a: Any, b: Any) -> Any:
    if is_float(node.dtype()):
        return tw.binary(a, b, algorithm)
    return wrapped(tw.binary(a, b, algorithm, dtype="s64"), node.dtype())


@operator("Add", "Sub", "Mul")
def _add(node: Node) -> Any:
    return _arithmetic(node, node.kind.lower(), *_operands(node))


@operator("Div")
def _div(node: Node) -> Any:
    return _arithmetic(node, "div" if is_float(node.dtype()) else "trunc_div", *_operands(node))


@operator("Mod")
def _mod(node: Node) -> Any:
    return _arithmetic(node, "fmod" if node.get("fmod") else "mod", node[0], node[1])


@operator("Neg")
def _neg(node: Node) -> Any:
    return _arithmetic(node, "mul", node[0], -1)


@operator("BitShift")
def _shift(node: Node) -> Any:
    return _arithmetic(node, node.choice("direction", {"LEFT": "shl", "RIGHT": "shr"}), node[0], node[1])


@operator("BitwiseNot")
def _invert(node: Node) -> Any:
    return _arithmetic(node, "xor", node[0], -1)


@operator(*_BITS)
def _bits(node: Node) -> Any:
    a, b = _operands(node)
    if a.dtype == np.bool and node.kind != "Xor":  # the form in which causal masks are recognised
        return a & b if node.kind == "And" else a | b
    return tw.binary(a, b, _BITS[node.kind])


@operator(*_COMPARISONS)
def _compare(node: Node) -> Any:
    return tw.binary(*_operands(node), _COMPARISONS[node.kind], dtype="bool")


@operator("Pow")
def _pow(node: Node) -> Any:
    (x, _), exponent = _operands(node), node.constant(1)
    if not is_float(node.dtype()):
        if is_float(node.dtype(1)):
            return cast(tw.binary(x, node[1], "pow", dtype="f64"), node.dtype())
        return _arithmetic(node, "pow", *_operands(node))
    if exponent is not None and math.isfinite(exponent) and node.raw(1).ndim <= x.ndim:
        return tw.eltwise(x, "square") if exponent == 2 else tw.eltwise(x, "pow", 1, exponent)
    return tw.binary(*_operands(node), "pow")


@operator("Max", "Min", "Sum", "Mean")
def _of_several(node: Node) -> Any:
    algorithm = node.kind.lower() if node.kind in ("Max", "Min") else "add"
    result = functools.reduce(lambda a, b: tw.binary(a, b, algorithm), node.all())
    return result / len(node.inputs) if node.kind == "Mean" else result


@operator("Clip")
def _clip(node: Node) -> Any:
    x, defaults = node[0], (node.get("min", -math.inf), node.get("max", math.inf))
    low, high = (node.constant(place) if node.has(place) else default for place, default in enumerate(defaults, 1))
    if is_float(node.dtype()) and low is not None and high is not None and low <= high:
        return tw.eltwise(x, "clip", low, high)
    for place, algorithm in ((1, "max"), (2, "min")):
        x = tw.binary(x, node[place], algorithm) if node.has(place) else x
    return x


@operator("IsInf")
def _is_infinite(node: Node) -> Any:
    signs = [sign for sign, name in ((1, "detect_positive"), (-1, "detect_negative")) if node.get(name)]
    return abs(node[0]) == math.inf if len(signs) == 2 else node[0] == (signs[0] * math.inf if signs else math.nan)


@operator("PRelu")
def _prelu(node: Node) -> Any:
    x, slope = node[0], node[1]
    is_by_channel = node.opset < 7 and slope.ndim == 1 and x.ndim > 2
    return tw.prelu(x, slope.reshape(-1, *[1] * (x.ndim - 2)) if is_by_channel else slope)


@operator("Shrink")
def _shrink(node: Node) -> Any:
    x, bias, reach = node[0], node.attribute("bias"), node.attribute("lambd")
    return cast(tw.select(x < -reach, x + bias, tw.select(x > reach, x - bias, 0)), node.dtype())


@operator("Where")
def _where(node: Node) -> Tensor:
    return Tensor(tw.select(node[0], node[1], node[2]), node.dtype(1))


@operator("Dropout")
def _dropout(node: Node) -> Any:
    node.ignore("seed", "ratio", 1)  # except in training
    is_training = not node.get("is_test", 1) or (node.has(2) and node.known(2).any())
    if is_training and node.setting("ratio", 1, 0.5) != [0]:
        raise tw.Unsupported("dropout in training mode is not supported")
    mask = tw.broadcast_to(1, node.raw().shape, dtype=node.dtype() if node.opset < 10 else "bool")
    return node.tensor(0), mask
