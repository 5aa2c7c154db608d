"""Reductions, running sums, determinants and softmax."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.api.submit import submit
from tilewright.core.dims import product
from tilewright.core.dtypes import S64, DType
from tilewright.onnx.arguments import Type
from tilewright.onnx.arithmetic import FLOAT64, fitted, integer_mean, ordered, real, saturated
from tilewright.onnx.bounds import assume_equal
from tilewright.onnx.node import Node, operator, read_axis
from tilewright.onnx.values import INT64, Tensor, in_type, is_float, limits, wide
from tilewright.ops.numpy.operands import widened
from tilewright.ops.numpy.reductions import log_sum_exp, reduced
from tilewright.ops.shapes import along, flattened, indexed
from tilewright.primitives.reductions.reduce import ReduceOp
from tilewright.primitives.serial.scan import Cumprod, Cumsum

Axes = Collection[int]  # the functions that take them keep them, with size 1


def _reduce(x: Any, algorithm: str, axes: Axes, dtype: DType | None = None) -> Any:
    """It may have no axes or no elements."""
    return reduced(x, algorithm, tuple(axes), True, dtype, allows_empty=True) if axes else x


def mean_of(x: Any, axes: Axes) -> Any:
    """Of floats, even where their sum overflows. That of f16 cannot, since it is taken in f32."""
    return submit(ReduceOp(x, "mean", tuple(axes), True, has_headroom=x.dtype != np.float16), {}) if axes else x


def rescaled_norm(x: Any, p: float, axes: Axes) -> tuple[Any, Any]:
    """The p-norm of `x * factor` in f64, and the factor: 1, unless the greatest power would overflow or vanish."""
    x = widened(x)
    largest, bound, tiny = _reduce(abs(x), "max", axes), 2 ** (80 / max(p, 1)), float(limits(x.dtype).tiny)
    factor = tw.select((largest > 1 / bound) & (largest < bound), 1, 1 / tw.eltwise(largest, "clip", tiny, 1 / tiny))
    return in_type(_reduce(abs(x * factor) ** p, "sum", axes), FLOAT64) ** (1 / p), factor


def norm(x: Any, p: float, axes: Axes) -> Any:
    length, factor = rescaled_norm(x, p, axes)
    return length / factor


def _extreme(x: Any, algorithm: str, axes: Axes, dtype: Type) -> Tensor:
    found = ordered(_reduce(ordered(x, dtype), algorithm, axes), dtype)
    return Tensor(tw.eltwise(found, "clip", 0, 2**32 - 1) if dtype == np.uint32 else found, dtype)  # of no elements


_OF_REALS: dict[str, Callable[[Any, Axes], Any]] = {
    "ReduceL2": lambda x, axes: norm(x, 2, axes),
    "ReduceLogSum": lambda x, axes: tw.eltwise(_reduce(in_type(x, FLOAT64), "sum", axes), "log"),
    "ReduceLogSumExp": lambda x, axes: log_sum_exp(x, tuple(axes), keepdims=True),
    "ReduceMean": mean_of,
}


def _reduced(kind: str, x: Any, axes: Axes, dtype: Type) -> Tensor:
    if kind in ("ReduceMax", "ReduceMin"):
        return _extreme(x, kind[-3:].lower(), axes, dtype)
    if kind == "ReduceMean" and not is_float(dtype):
        count = product(x.shape[axis] for axis in axes)
        return integer_mean(lambda x: _reduce(x, "sum", axes), [x], count, dtype, truncates=True)
    if kind in _OF_REALS and is_float(dtype):
        return fitted(dtype, _OF_REALS[kind](x, axes))
    if kind in _OF_REALS:
        return saturated(_OF_REALS[kind](real(x, dtype), axes), dtype)
    if kind == "ReduceProd":
        return fitted(dtype, _reduce(in_type(x, FLOAT64 if is_float(dtype) else INT64), "mul", axes))
    terms = widened(x) ** 2 if kind == "ReduceSumSquare" else abs(x) if kind == "ReduceL1" and dtype.kind != "u" else x
    return fitted(dtype, _reduce(terms, "sum", axes, None if is_float(dtype) else S64))


@operator(*_OF_REALS, "ReduceL1", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceSum", "ReduceSumSquare")
def _reduction(node: Node) -> Tensor:
    x, given = node[0], node.setting("axes", 1)
    usual = () if node.get("noop_with_empty_axes") else range(x.ndim)
    axes = {read_axis(axis, x.ndim) for axis in given or usual}
    result, dtype = _reduced(node.kind, x, axes, node.dtype())
    if not node.get("keepdims", 1):
        result = result.reshape([size for axis, size in enumerate(x.shape) if axis not in axes])
    return Tensor(result, dtype)


@operator("ArgMax", "ArgMin")
def _position(node: Node) -> Tensor:
    x, is_last = ordered(node[0], node.dtype()), node.get("select_last_index")
    axis = node.axis(x.ndim)
    x = indexed(x, axis, slice(None, None, -1)) if is_last else x
    found = tw.reduce(x, node.kind.lower(), axis, keepdims=bool(node.get("keepdims")))
    return Tensor(x.shape[axis] - 1 - found if is_last else found, INT64)


@operator("CumSum", "CumProd")
def _running(node: Node) -> Any:
    x, [axis], reverse = node[0], node.setting("axis", 1), bool(node.get("reverse"))
    axis, kind = read_axis(axis, x.ndim), Cumsum if node.kind == "CumSum" else Cumprod
    if node.get("exclusive"):
        shift = [(0, 0) if each != axis else (-1, 1) if reverse else (1, -1) for each in range(x.ndim)]
        x = tw.pad(x, shift, value=int(kind is Cumprod))
    return fitted(node.dtype(), submit(kind(x, axis, reverse), {"dtype": x.dtype if is_float(x.dtype) else INT64}))


@operator("LogCumSumExp")
def _running_log_sum(node: Node) -> Any:
    """Each turn doubles the number of elements that a result covers."""
    x = widened(node[0])
    axis = node.axis(x.ndim)

    def doubled(state: tuple[Any, Any]) -> tuple[Any, Any]:
        reach, y = state
        before = tw.iota(x.shape[axis]) - reach
        earlier = tw.gather(y, np.maximum(before, 0), axis)
        return reach * 2, tw.select(along(before >= 0, axis, x.ndim), np.logaddexp(y, earlier), y)

    return fitted(node.dtype(), tw.while_loop(lambda state: state[0] < x.shape[axis], doubled, (1, x))[1])


@operator("Det")
def _determinant(node: Node) -> Any:
    """Gaussian elimination with partial pivoting, in f64."""
    *batch, n, columns = node[0].shape
    assume_equal(columns, n, "the number of columns")
    rows = tw.iota((n, 1))

    def eliminated(state: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        k, a, total = state
        best = np.argmax(tw.select(rows[:, 0] < k, -1, abs(a[:, :, k])), 1)[:, None, None]
        row = np.take_along_axis(a, best, 1)
        a, pivot = tw.select(rows == best, a[:, k][:, None], a), row[:, :, k]
        factors = tw.select(pivot == 0, 0, a[:, :, k] / pivot)
        return k + 1, a - factors[..., None] * row, total * tw.select(best[:, 0] == k, pivot, -pivot)

    a = in_type(node[0], FLOAT64).reshape(product(batch), n, n)
    total = tw.broadcast_to(1, (a.shape[0], 1), dtype=FLOAT64)
    total = tw.while_loop(lambda state: state[0] < n, eliminated, (0, a, total))[2] if n != 0 else total
    return fitted(node.dtype(), total.reshape(batch))


@operator("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
def _loss(node: Node) -> tuple[Any, ...]:
    """By their definitions, whose sums a 16-bit float would not hold."""
    dtype = node.dtype()
    node.inputs = [x and Tensor(widened(node.scope.traced(x)), wide(x.dtype)) for x in node.inputs]
    return tuple(fitted(dtype, node.scope.traced(x)) for x in node.scope.call(node) if x is not None)


def _hardmax(x: Any, axis: int) -> Any:
    return tw.binary(tw.iota(x.shape, axis), tw.reduce(x, "argmax", axis, keepdims=True), "eq", dtype=x.dtype)


def over_rows(function: Callable[[Any, int], Any], x: Any, axis: int, opset: int) -> Any:
    """Before opset 13, `axis` and all the later ones count as one."""
    axis = read_axis(axis, x.ndim)
    if opset >= 13 or axis == x.ndim - 1:
        return function(x, axis)
    return function(flattened(x, axis), -1).reshape(x.shape)


@operator("Softmax", "LogSoftmax", "Hardmax")
def _softmax(node: Node) -> Any:
    functions: dict[str, Any] = {"Softmax": tw.softmax, "LogSoftmax": tw.log_softmax, "Hardmax": _hardmax}
    return over_rows(functions[node.kind], node[0], node.attribute("axis"), node.opset)
