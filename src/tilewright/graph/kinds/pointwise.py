"""Ops on each element alone."""

from functools import partial
from typing import Any

from tilewright.api import backward, norms, operations, post
from tilewright.core.desc import Desc
from tilewright.core.errors import invalid
from tilewright.graph.attributes import Attribute, one_of
from tilewright.graph.kinds.kind import DATA_FORMAT, OpContext, kind, require_shape
from tilewright.ops.shapes import along, reshaped
from tilewright.primitives.base.dropout import Dropout
from tilewright.primitives.base.pointwise import USE_DST

_NUMBER = Attribute("f32")
_BROADCAST = one_of("numpy", "none")


def _unary(name: str, algorithm: str, gradient: str = "", /, **parameters: Attribute) -> None:
    """`parameters` are the algorithm's alpha and beta. `gradient` says what the backward op, if any, may read."""

    def settings(ctx: OpContext) -> list[Any]:
        return [ctx["mode"]] if "mode" in parameters else [algorithm, *(ctx[key] for key in parameters)]

    def differentiate(ctx: OpContext, at: Any, diff: Any) -> Any:
        if not ctx["use_dst"]:
            return backward.eltwise(diff, at, *settings(ctx))
        return backward.eltwise(diff, Desc(at.shape, at.dtype), algorithm + USE_DST, *settings(ctx)[1:], dst=at)

    kind(name, **parameters)(lambda ctx, src: operations.eltwise(src, *settings(ctx), dtype=ctx.dtype))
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
def _pow(ctx: OpContext, src: Any) -> Any:
    return operations.eltwise(src, "pow", 1, ctx["beta"], dtype=ctx.dtype)


@kind("Reciprocal")
def _reciprocal(ctx: OpContext, src: Any) -> Any:
    return operations.binary(1.0, src, "div", dtype=ctx.dtype)


def _operands(ctx: OpContext, *operands: Any) -> tuple[Any, ...]:
    shapes = [operand.shape for operand in operands]
    if ctx["auto_broadcast"] == "none":
        for shape in shapes[1:]:
            require_shape(shape, shapes[0], invalid("inputs", "equal shapes, since auto_broadcast is none", shapes))
    return operands


def _not_enlarged(dst: Any, name: str, operand: Any, *others: Any) -> Any:
    """Refuses an operand that has made `dst` larger than the others would."""
    for axis in range(-dst.ndim, 0):
        sizes = {other.shape[axis] for other in others if other.ndim >= -axis}
        if not sizes or (sizes == {1} and dst.shape[axis] != 1):
            raise invalid(name, "a shape that does not enlarge the result", operand.shape)
    return dst


def _binary(algorithm: str, ctx: OpContext, a: Any, b: Any) -> Any:
    a, b = _operands(ctx, a, b)
    return operations.binary(a, b, algorithm, dtype=ctx.dtype or ("bool" if algorithm == "ge" else None))


for _name in "Add", "Subtract", "Multiply", "Divide", "Maximum", "Minimum":
    kind(_name, 2, auto_broadcast=_BROADCAST)(partial(_binary, _name[:3].lower()))
kind("GreaterEqual", 2, auto_broadcast=_BROADCAST)(partial(_binary, "ge"))


@kind("SquaredDifference", 2, auto_broadcast=_BROADCAST)
def _squared_difference(ctx: OpContext, a: Any, b: Any) -> Any:
    a, b = _operands(ctx, a, b)
    return operations.binary(a, b, "sub", post=[post.eltwise("square")], dtype=ctx.dtype)


@kind("Select", 3, auto_broadcast=_BROADCAST)
def _select(ctx: OpContext, condition: Any, a: Any, b: Any) -> Any:
    dst = operations.select(*_operands(ctx, condition, a, b), dtype=ctx.dtype)
    return _not_enlarged(dst, "cond", condition, a, b)


def _on_channels(ctx: OpContext, vector: Any, src: Any) -> Any:
    return vector if ctx.is_channels_last or vector.ndim != 1 else along(vector, 0, max(src.ndim - 1, 1))


@kind("BiasAdd", 2, data_format=DATA_FORMAT)
def _bias_add(ctx: OpContext, src: Any, bias: Any) -> Any:
    if bias.ndim != 1 or src.ndim < 2:
        raise invalid("inputs", "a src with channels, and a bias with one axis", [src.shape, bias.shape])
    dst = operations.binary(src, _on_channels(ctx, bias, src), "add", dtype=ctx.dtype)
    return _not_enlarged(dst, "bias", bias, src)


@kind("BiasAddBackward", data_format=DATA_FORMAT)
def _bias_add_backward(ctx: OpContext, diff: Any) -> Any:
    return norms.reduce(ctx.to_ncx(diff), "sum", (0, *range(2, diff.ndim)), dtype=ctx.dtype)


@kind("PReLU", 2, data_format=DATA_FORMAT, per_channel_broadcast=Attribute("bool", True))
def _prelu(ctx: OpContext, src: Any, slope: Any) -> Any:
    ctx.ignore("data_format")  # without per_channel_broadcast
    weights = _on_channels(ctx, slope, src) if ctx["per_channel_broadcast"] else slope
    return _not_enlarged(operations.prelu(src, weights, dtype=ctx.dtype), "slope", slope, src)


@kind("PReLUBackward", 3, 2, data_format=DATA_FORMAT)
def _prelu_backward(ctx: OpContext, src: Any, slope: Any, diff: Any) -> Any:
    diff_src, diff_slope = backward.prelu(diff, src, _on_channels(ctx, slope, src))
    return diff_src, reshaped(diff_slope, slope.shape)


@kind("Dropout", 4, (1, 2))
def _dropout(ctx: OpContext, src: Any, *scalars: Any) -> Any:
    seed, offset, p = (reshaped(scalar, ()) for scalar in scalars)
    mask = operations.binary(src, src, "eq", dtype="u8") if len(ctx.outputs) > 1 else None  # a place to fill
    return operations.eltwise(src, "linear", dropout=Dropout(p, seed, offset, mask), dtype=ctx.dtype), mask
