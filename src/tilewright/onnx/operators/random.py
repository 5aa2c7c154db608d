"""The operators that draw random numbers."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.api.submit import submit
from tilewright.core.dims import Dim
from tilewright.core.errors import invalid
from tilewright.onnx.arguments import Type
from tilewright.onnx.arithmetic import FLOAT64, converted
from tilewright.onnx.node import Node, operator
from tilewright.onnx.reading import element_type
from tilewright.onnx.values import Tensor, in_type, wide
from tilewright.ops.numpy.operands import widened
from tilewright.ops.tracing import guarded
from tilewright.primitives.elementwise.random import Draw

_SPACING = 0x5851F42D4C957F2D  # of the runs' seeds. It is odd, so none comes twice.


def _drawn(node: Node, function: Callable[..., Any], shape: Sequence[Dim], dtype: Type) -> Any:
    """New numbers in each run, and in each turn of a loop."""
    words, seed = submit(Draw(), {}), node.get("seed")
    first = words[1] if seed is None else np.float64(seed).view(np.int64).item()
    return function(shape, words[0] * _SPACING + first, words[2], dtype=dtype)


def _result_type(node: Node) -> Type:
    return node.dtype() if node.get("dtype") is None else element_type(node.get("dtype"))


def _shape(node: Node) -> Any:
    return node.raw().shape if node.kind.endswith("Like") else node.attribute("shape")


@operator("RandomNormal", "RandomNormalLike")
def _normal(node: Node) -> Tensor:
    dtype = _result_type(node)
    x = _drawn(node, tw.random_normal, _shape(node), wide(dtype))
    return Tensor(tw.eltwise(x, "linear", node.get("scale"), node.get("mean"), dtype=dtype), dtype)


@operator("RandomUniform", "RandomUniformLike")
def _uniform(node: Node) -> Tensor:
    dtype, low, high = _result_type(node), node.get("low"), node.get("high")
    x = _drawn(node, tw.random_uniform, _shape(node), dtype)
    return Tensor(tw.eltwise(x, "linear", high - low, low), dtype)


@operator("Bernoulli")
def _bernoulli(node: Node) -> Tensor:
    p = widened(node[0])
    return converted(_drawn(node, tw.random_uniform, p.shape, p.dtype) < p, _result_type(node))


@operator("Multinomial")
def _multinomial(node: Node) -> Tensor:
    """Each sample is the number of classes whose running total is no more than a uniform number."""
    if node[0].ndim != 2:
        raise invalid("input 0", "a shape (batch, classes)", node[0].shape)
    totals = tw.cumsum(tw.softmax(in_type(node[0], FLOAT64), 1), 1)
    levels = _drawn(node, tw.random_uniform, (totals.shape[0], node.attribute("sample_size")), FLOAT64) * totals[:, -1:]
    return converted(tw.reduce(totals[:, None] <= levels[..., None], "sum", 2, dtype="s64"), _result_type(node))


@operator("Dropout")
def _dropout(node: Node) -> Any:
    shape, mask_type = node.raw().shape, node.dtype() if node.opset < 10 else "bool"
    is_training = node.constant(2) if node.has(2) else not node.get("is_test", 1)
    if is_training is not None and not is_training:
        node.ignore("seed", "ratio", 1)
        return node.tensor(0), tw.broadcast_to(1, shape, dtype=mask_type)
    ratio = widened(node[1]) if node.has(1) else tw.broadcast_to(node.get("ratio", 0.5), (), dtype="f32")
    ratio = (tw.select(node[2], ratio, 0) if is_training is None else ratio).reshape(())
    ratio = guarded(ratio, ~((ratio >= 0) & (ratio < 1)), "Dropout: ratio: expected at least 0, and less than 1")
    keeps = _drawn(node, tw.random_uniform, shape, ratio.dtype) >= ratio
    return tw.select(keeps, widened(node[0]) / (1 - ratio), 0, dtype=node.dtype()), keeps.astype(mask_type)
