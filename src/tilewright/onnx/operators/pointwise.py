"""Operators on each element alone."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

import tilewright as tw
from tilewright.onnx import arithmetic
from tilewright.onnx.arguments import Type, carrier
from tilewright.onnx.arithmetic import FLOAT64, converted, fitted, ordered, real, wrapped
from tilewright.onnx.node import MS, OPERATORS, Node, operator
from tilewright.onnx.reading import element_type
from tilewright.onnx.values import INT64, Tensor, in_type, is_float, limits, wide
from tilewright.ops.numpy.operands import widened

_ELTWISE = """
    Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Exp Expm1 Floor HardSwish Log Log1p Mish Relu Round Sigmoid Sin
    Sinh Sqrt Tan Tanh
"""
_COMPARISONS = {"Equal": "eq", "Less": "lt", "Greater": "gt", "LessOrEqual": "le", "GreaterOrEqual": "ge"}
_BITS = {name: getattr(np, f"bitwise_{op.lower()}") for op in ("And", "Or", "Xor") for name in (op, f"Bitwise{op}")}

Unary = Callable[[Any, Node], Any]


def _rounded_once(function: Unary) -> Unary:
    """A 16-bit float is rounded once, at the end."""
    return lambda x, node: in_type(function(widened(x), node), x.dtype)


def _celu(x: Any, node: Node) -> Any:
    return tw.select(x > 0, x, tw.eltwise(x / node.attribute("alpha"), "expm1") * node.attribute("alpha"))


_UNARY: dict[str, Unary] = {
    **{name: functools.partial(lambda name, x, _: tw.eltwise(x, name), name.lower()) for name in _ELTWISE.split()},
    "Abs": lambda x, node: node.tensor(0) if node.dtype().kind == "u" else fitted(node.dtype(), abs(x)),
    "BitwiseNot": lambda x, node: wrapped(~x, node.dtype()),
    "Celu": _rounded_once(_celu),
    "Elu": lambda x, node: tw.eltwise(x, "elu", node.get("alpha")),
    "Gelu": lambda x, node: tw.eltwise(x, node.choice("approximate", {"none": "gelu", "tanh": "gelu_tanh"}, "none")),
    "HardSigmoid": lambda x, node: tw.eltwise(x, "hardsigmoid", node.get("alpha"), node.get("beta")),
    "IsNaN": lambda x, _: np.isnan(x),
    "LeakyRelu": lambda x, node: tw.eltwise(x, "relu", node.get("alpha", 0.01)),
    "Neg": lambda x, node: fitted(node.dtype(), -x),
    "Not": lambda x, _: ~x,
    "Reciprocal": lambda x, _: 1 / x,
    "Selu": _rounded_once(lambda x, node: tw.eltwise(x, "elu", node.get("alpha")) * node.get("gamma")),
    "Sign": lambda x, node: (x != 0).astype(INT64) if node.dtype() == np.uint64 else tw.eltwise(x, "sign"),
    "Softplus": lambda x, _: tw.eltwise(x, "soft_relu"),
    "Softsign": _rounded_once(lambda x, _: x / (abs(x) + 1)),
    "Swish": lambda x, node: tw.eltwise(x, "swish", node.get("alpha")),
    "ThresholdedRelu": lambda x, node: tw.select(x > node.get("alpha", 1.0), x, 0),
    MS + "BiasGelu": _rounded_once(lambda x, node: tw.gelu(x + node[1])),
    MS + "FastGelu": _rounded_once(lambda x, node: tw.eltwise(x + node[1] if node.has(1) else x, "gelu_tanh")),
    MS + "Gelu": lambda x, _: tw.gelu(x),
    MS + "QuickGelu": lambda x, node: tw.eltwise(x, "swish", node.get("alpha", 1.702)),
}
OPERATORS.update(dict.fromkeys(_UNARY, lambda node: _UNARY[node.kind](node[0], node)))


@operator("Cast", "CastLike")
def _cast(node: Node) -> Tensor:
    to = node.get("to")
    to = onnx.TensorProto.DataType.Value(to) if isinstance(to, str) else to
    dtype = node.dtype(1) if node.kind == "CastLike" else element_type(to)
    saturates = node.get("saturate", 1) and is_float(dtype) and dtype.itemsize == 1
    node.ignore("round_mode")  # except for e8m0
    if dtype == node.dtype() and not saturates:
        return node.tensor(0)
    x = real(node[0], node.dtype(), wide(dtype)) if node.dtype() == np.uint64 and is_float(dtype) else node[0]
    if dtype.name == "float8_e8m0fnu":
        return Tensor(_power_of_two(node, in_type(x, FLOAT64), dtype, saturates), dtype)
    if is_float(dtype) and dtype != carrier(dtype):
        return arithmetic.narrowed(x, dtype, saturates, node.opset < 24)
    if saturates:
        largest = float(limits(dtype).max)
        return Tensor(tw.eltwise(x, "clip", -largest, largest, dtype=carrier(dtype)), dtype)
    return converted(x, dtype)


def _power_of_two(node: Node, x: Any, dtype: Type, saturates: bool) -> Any:
    low, high = 2.0**-127, 2.0**127
    x = tw.eltwise(x, "clip", low, high) if saturates else tw.select((x < low) | (x > high), math.nan, x)
    below = tw.reorder(x, dtype=dtype).astype(FLOAT64)
    rises = node.choice("round_mode", {"up": x > below, "nearest": x >= below * 1.5, "down": False})
    return tw.select(rises, below * 2, below, dtype=dtype)


def _operands(node: Node) -> tuple[Any, Any]:
    """Before opset 7, `axis` says where the second one's axes start."""
    a, b = node[0], node[1]
    broadcasts, axis = node.get("broadcast"), node.get("axis")
    if broadcasts and axis is not None:
        b = b.reshape(*b.shape, *[1] * (a.ndim - node.axis(a.ndim) - b.ndim))
    return a, b


@operator("Add", "Sub", "Mul")
def _add(node: Node) -> Any:
    a, b = _operands(node)
    return fitted(node.dtype(), a + b if node.kind == "Add" else a - b if node.kind == "Sub" else a * b)


@operator("Div", "Mod")
def _div(node: Node) -> Any:
    a, b = _operands(node)
    algorithm = "div" if node.kind == "Div" else node.choice("fmod", {0: "mod", 1: "fmod"})
    if is_float(node.dtype()):
        return tw.binary(a, b, algorithm)
    return arithmetic.divided(a, b, algorithm.replace("div", "trunc_div"), node.dtype())


@operator("Erf")
def _erf(node: Node) -> Any:
    """Before opset 13 it takes integers too."""
    x, dtype = node[0], node.dtype()
    return tw.eltwise(x, "erf") if is_float(dtype) else converted(tw.eltwise(real(x, dtype), "erf"), dtype)


@operator("BitShift")
def _shift(node: Node) -> Any:
    if node.choice("direction", {"LEFT": False, "RIGHT": True}):
        return arithmetic.shifted_right(node[0], node[1], node.dtype())
    return wrapped(tw.binary(node[0], node[1], "shl", dtype="s64"), node.dtype())


@operator(*_BITS)
def _bits(node: Node) -> Any:
    return _BITS[node.kind](*_operands(node))


@operator(*_COMPARISONS)
def _compare(node: Node) -> Any:
    a, b = (ordered(x, node.dtype()) for x in _operands(node))
    return tw.binary(a, b, _COMPARISONS[node.kind], dtype="bool")


@operator("Pow")
def _pow(node: Node) -> Any:
    (x, exponent), dtype, other = _operands(node), node.dtype(), node.dtype(1)
    number = node.constant(1) if exponent.ndim <= x.ndim else None
    if not is_float(dtype) and is_float(other):
        return converted(tw.binary(x, exponent, "pow", dtype="f64"), dtype)
    if not is_float(dtype):
        is_plain = number is not None and 0 <= number < 64
        return wrapped(x**number if is_plain else arithmetic.power(x, exponent, other), dtype)
    if number is not None and math.isfinite(number):
        return tw.eltwise(x, "square") if number == 2 else tw.eltwise(x, "pow", 1, number)
    is_held = is_float(other) or other.itemsize < 4  # f32 would make large odd numbers even
    return tw.binary(x, exponent if is_held else real(exponent, other), "pow", dtype=dtype)


@operator("Max", "Min")
def _extreme(node: Node) -> Any:
    keys = (ordered(x, node.dtype()) for x in node.all())
    return ordered(functools.reduce(lambda a, b: tw.binary(a, b, node.kind.lower()), keys), node.dtype())


@operator("Sum", "Mean")
def _sum(node: Node) -> Any:
    terms = [*map(widened, node.all())]
    total = sum(terms[1:], terms[0])
    if node.kind == "Sum":
        return fitted(node.dtype(), total)
    shares = [x / len(terms) for x in terms]  # for a total that overflows
    return fitted(node.dtype(), tw.select(abs(total) < math.inf, total / len(terms), sum(shares[1:], shares[0])))


@operator("Clip")
def _clip(node: Node) -> Any:
    """A bound that is not given is the type's finite limit."""
    x, dtype = node[0], node.dtype()
    largest = float(limits(dtype).max) if is_float(dtype) else None
    usual = node.get("min", largest and -largest), node.get("max", largest)
    low, high = (node.constant(place) if node.has(place) else bound for place, bound in enumerate(usual, 1))
    if is_float(dtype) and low is not None and high is not None and low <= high:
        return tw.eltwise(x, "clip", low, high)
    x = ordered(x, dtype)
    for place, algorithm, bound in zip((1, 2), ("max", "min"), usual):
        bound = ordered(node[place], dtype) if node.has(place) else bound
        x = x if bound is None else tw.binary(x, bound, algorithm)
    return ordered(x, dtype)


@operator("IsInf")
def _is_infinite(node: Node) -> Any:
    signs = [sign for sign, name in ((1, "detect_positive"), (-1, "detect_negative")) if node.get(name)]
    x = widened(node[0])
    return abs(x) == math.inf if len(signs) == 2 else x == (signs[0] * math.inf if signs else math.nan)


@operator("PRelu")
def _prelu(node: Node) -> Any:
    x, slope = node[0], node[1]
    if node.opset < 7 and slope.ndim == 1 and x.ndim > 2:
        slope = slope.reshape(-1, *[1] * (x.ndim - 2))
    return node.tensor(0) if node.dtype().kind == "u" else tw.select(x < 0, x * slope, x)


@operator("Shrink")
def _shrink(node: Node) -> Any:
    dtype, bias, reach = node.dtype(), node.attribute("bias"), node.attribute("lambd")
    value = x = node[0] if is_float(dtype) else real(node[0], dtype)
    if not is_float(dtype) and bias % 1 == 0 and abs(bias) < 2**63:  # which stays exact
        x, bias = in_type(node[0], INT64), int(bias)
    result = tw.select(value < -reach, x + bias, tw.select(value > reach, x - bias, 0))
    return result if is_float(dtype) else converted(result, dtype)


@operator("Where")
def _where(node: Node) -> Tensor:
    return Tensor(tw.select(node[0], node[1], node[2]), node.dtype(1))
