"""Reductions, running sums and softmax."""

import math
from collections.abc import Callable
from typing import Any

import tilewright as tw
from tilewright.core.dims import product
from tilewright.onnx.node import Node, counted, cut, operator
from tilewright.onnx.operators.pointwise import cast
from tilewright.onnx.values import INT64, Tensor, carrier, is_float

Fold = Callable[..., Any]  # of a tensor and an algorithm. It keeps the axes


def _log_sum_exp(x: Any, fold: Fold) -> Any:
    peak = fold(x, "max")
    peak = tw.select(abs(peak) < math.inf, peak, 0)
    return tw.eltwise(fold(tw.eltwise(x - peak, "exp"), "sum"), "log") + peak


_REDUCTIONS: dict[str, Callable[[Any, Fold], Any]] = {
    "ReduceL1": lambda x, fold: fold(abs(x), "sum"),
    "ReduceL2": lambda x, fold: fold(x**2, "sum") ** 0.5,
    "ReduceLogSum": lambda x, fold: tw.eltwise(fold(x, "sum"), "log"),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": lambda x, fold: fold(x, "max"),
    "ReduceMean": lambda x, fold: fold(x, "mean"),
    "ReduceMin": lambda x, fold: fold(x, "min"),
    "ReduceProd": lambda x, fold: fold(x, "mul"),
    "ReduceSum": lambda x, fold: fold(x, "sum"),
    "ReduceSumSquare": lambda x, fold: fold(x**2, "sum"),
}


@operator(*_REDUCTIONS)
def _reduce(node: Node) -> Any:
    x, dtype, given = node[0], node.dtype(), node.setting("axes", 1)
    usual = () if node.get("noop_with_empty_axes") else range(x.ndim)
    axes = {counted(axis, x.ndim) for axis in given or usual}

    def fold(x: Any, algorithm: str) -> Any:
        if algorithm in ("max", "min") and any(x.shape[axis] == 0 for axis in axes):
            shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
            neutral = math.inf if algorithm == "min" else 0 if x.dtype == bool else -math.inf
            return tw.broadcast_to(neutral, shape, dtype=x.dtype)
        return tw.reduce(x, algorithm, tuple(axes), keepdims=True) if axes else x

    is_rounded = not is_float(dtype) and node.kind in ("ReduceMean", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp")
    result = _REDUCTIONS[node.kind](x.astype("f64") if is_rounded else x, fold)
    if not node.get("keepdims", 1):
        result = result.reshape([size for axis, size in enumerate(x.shape) if axis not in axes])
    return result if result.dtype == carrier(dtype) else cast(result, dtype)


@operator("ArgMax", "ArgMin")
def _position(node: Node) -> Tensor:
    x, is_last = node[0], node.get("select_last_index")
    axis = node.axis(x.ndim)
    found = tw.reduce(
        cut(x, axis, None, None, -1) if is_last else x, node.kind.lower(), axis, keepdims=bool(node.get("keepdims"))
    )
    return Tensor(x.shape[axis] - 1 - found if is_last else found, INT64)


@operator("CumSum")
def _cumsum(node: Node) -> Any:
    x, [axis], reverse = node[0], node.sizes(1), bool(node.get("reverse"))
    axis = counted(axis, x.ndim)
    if node.get("exclusive"):
        x = tw.pad(x, [(0, 0) if each != axis else (-1, 1) if reverse else (1, -1) for each in range(x.ndim)])
    return tw.cumsum(x, axis, reverse=reverse)


def _hardmax(x: Any, axis: int) -> Any:
    return tw.binary(tw.iota(x.shape, axis), tw.reduce(x, "argmax", axis, keepdims=True), "eq", dtype=x.dtype)


def over_rows(function: Callable[[Any, int], Any], x: Any, axis: int, opset: int) -> Any:
    """Before opset 13, `axis` and all the later ones count as one."""
    axis = counted(axis, x.ndim)
    if opset >= 13 or axis == x.ndim - 1:
        return function(x, axis)
    return function(x.reshape(*x.shape[:axis], product(x.shape[axis:])), -1).reshape(x.shape)


@operator("Softmax", "LogSoftmax", "Hardmax")
def _softmax(node: Node) -> Any:
    functions: dict[str, Any] = {"Softmax": tw.softmax, "LogSoftmax": tw.log_softmax, "Hardmax": _hardmax}
    return over_rows(functions[node.kind], node[0], node.attribute("axis"), node.opset)
