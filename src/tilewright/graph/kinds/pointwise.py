"""Ops on each element alone."""

from functools import partial
from typing import Any

from tilewright.api import backward, norms, operations, post
from tilewright.core.desc import Desc
from tilewright.core.errors import invalid
from tilewright.graph.attributes import Attribute, one_of
from tilewright.graph.kinds.kind import DATA_FORMAT, OpContext, kind, require_shape, reshaped
from tilewright.primitives.base.dropout import Dropout
from tilewright.primitives.base.pointwise import USE_DST

_NUMBER = Attribute("f32")
_BROADCAST = one_of("numpy", "none")


def _unary(name: str, algorithm: str, gradient: str = "", /, **parameters: Attribute) -> None:
    """`parameters` are the algorithm's alpha and beta. `gradient` says what the backward op, if any, may read."""

    def settings(call: OpContext) -> list[Any]:
        return [call["mode"]] if "mode" in parameters else [algorithm, *(call[key] for key in parameters)]

    def differentiate(call: OpContext, at: Any, diff: Any) -> Any:
        if not call["use_dst"]:
            return backward.eltwise(diff, at, *settings(call))
        return backward.eltwise(diff, Desc(at.shape, at.dtype), algorithm + USE_DST, *settings(call)[1:], dst=at)

    kind(name, **parameters)(lambda call, src: operations.eltwise(src, *settings(call), dtype=call.dtype))
    if gradient:
        choice = {"use_dst": Attribute("bool", True)} if "dst" in gradient else {}
        kind(f"{name}Backward", 2, **parameters, **choice)(differentiate)


_unary("Abs", "abs", "src")
_unary("Clamp", "clip_v2", "src or dst", min=_NUMBER, max=_NUMBER)
_unary("Elu", "elu", "src or dst", alpha=_NUMBER)
_unary("Exp", "exp")
_unary("GELU", "gelu_erf", "src", mode=one_of("gelu_erf", "gelu_tanh"))
_unary("HardSigmoid", "hardsigmoid", "src", alpha=_NUMBER, beta=_NUMBER)
_unary("HardSwish", "hardswish", "src")
_unary("LeakyReLU", "relu", alpha=_NUMBER)
_unary("Log", "log")
_unary("Mish", "mish", "src")
_unary("ReLU", "relu", "src or dst")
_unary("Round", "round")
_unary("Sigmoid", "logistic", "src or dst")
_unary("SoftPlus", "soft_relu", "src", beta=Attribute("f32", 1.0))
_unary("Sqrt", "sqrt", "src or dst")
_unary("Square", "square")
_unary("Tanh", "tanh", "src or dst")


@kind("Pow", beta=_NUMBER)
def _pow(call: OpContext, src: Any) -> Any:
    return operations.eltwise(src, "pow", 1, call["beta"], dtype=call.dtype)


@kind("Reciprocal")
def _reciprocal(call: OpContext, src: Any) -> Any:
    return operations.binary(1.0, src, "div", dtype=call.dtype)


def _operands(call: OpContext, *operands: Any) -> tuple[Any, ...]:
    shapes = [operand.shape for operand in operands]
    if call["auto_broadcast"] == "none":
        for shape in shapes[1:]:
            require_shape(shape, shapes[0], invalid("inputs", "equal shapes, since auto_broadcast is none", shapes))
    return operands


def _unstretched(dst: Any, name: str, operand: Any, *others: Any) -> Any:
    """Refuses an operand that has made `dst` larger than the others would."""
    for axis in range(-dst.ndim, 0):
        sizes = {other.shape[axis] for other in others if other.ndim >= -axis}
        if not sizes or (sizes == {1} and dst.shape[axis] != 1):
            raise invalid(name, "a shape that does not enlarge the result", operand.shape)
    return dst


def _binary(algorithm: str, call: OpContext, a: Any, b: Any) -> Any:
    a, b = _operands(call, a, b)
    return operations.binary(a, b, algorithm, dtype=call.dtype or ("bool" if algorithm == "ge" else None))


for _name, _algorithm in {
    "Add": "add",
    "Subtract": "sub",
    "Multiply": "mul",
    "Divide": "div",
    "Maximum": "max",
    "Minimum": "min",
    "GreaterEqual": "ge",
}.items():
    kind(_name, 2, auto_broadcast=_BROADCAST)(partial(_binary, _algorithm))


@kind("SquaredDifference", 2, auto_broadcast=_BROADCAST)
def _squared_difference(call: OpContext, a: Any, b: Any) -> Any:
    a, b = _operands(call, a, b)
    return operations.binary(a, b, "sub", post=[post.eltwise("square")], dtype=call.dtype)


@kind("Select", 3, auto_broadcast=_BROADCAST)
def _select(call: OpContext, condition: Any, a: Any, b: Any) -> Any:
    dst = operations.select(*_operands(call, condition, a, b), dtype=call.dtype)
    return _unstretched(dst, "cond", condition, a, b)


def _on_channels(call: OpContext, vector: Any, src: Any) -> Any:
    return (
        vector if call.is_channels_last or vector.ndim != 1 else reshaped(vector, vector.shape + (1,) * (src.ndim - 2))
    )


@kind("BiasAdd", 2, data_format=DATA_FORMAT)
def _bias_add(call: OpContext, src: Any, bias: Any) -> Any:
    if bias.ndim != 1 or src.ndim < 2:
        raise invalid("inputs", "a src with channels, and a bias with one axis", [src.shape, bias.shape])
    return _unstretched(
        operations.binary(src, _on_channels(call, bias, src), "add", dtype=call.dtype), "bias", bias, src
    )


@kind("BiasAddBackward", data_format=DATA_FORMAT)
def _bias_add_backward(call: OpContext, diff: Any) -> Any:
    return norms.reduce(call.to_ncx(diff), "sum", (0, *range(2, diff.ndim)), dtype=call.dtype)


@kind("PReLU", 2, data_format=DATA_FORMAT, per_channel_broadcast=Attribute("bool", True))
def _prelu(call: OpContext, src: Any, slope: Any) -> Any:
    if call["per_channel_broadcast"]:
        weights = _on_channels(call, slope, src)
    else:
        call.pass_over("data_format")
        weights = slope
    return _unstretched(operations.prelu(src, weights, dtype=call.dtype), "slope", slope, src)


@kind("PReLUBackward", 3, 2, data_format=DATA_FORMAT)
def _prelu_backward(call: OpContext, src: Any, slope: Any, diff: Any) -> Any:
    diff_src, diff_slope = backward.prelu(diff, src, _on_channels(call, slope, src))
    return diff_src, reshaped(diff_slope, slope.shape)


@kind("Dropout", 4, (1, 2))
def _dropout(call: OpContext, src: Any, *scalars: Any) -> Any:
    seed, offset, p = (reshaped(scalar, ()) for scalar in scalars)
    mask = operations.binary(src, src, "eq", dtype="u8") if len(call.outputs) > 1 else None  # a place to fill
    return operations.eltwise(src, "linear", dropout=Dropout(p, seed, offset, mask), dtype=call.dtype), mask
