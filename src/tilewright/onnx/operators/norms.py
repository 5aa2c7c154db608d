"""Normalisations."""

from typing import Any

import numpy as np

import tilewright as tw
from tilewright.core.dims import is_static, product
from tilewright.onnx.arguments import Type
from tilewright.onnx.arithmetic import FLOAT64
from tilewright.onnx.node import MS, Node, operator, read_axis
from tilewright.onnx.operators.indexing import looked_up
from tilewright.onnx.operators.reductions import mean_of, rescaled_norm
from tilewright.onnx.reading import element_type
from tilewright.onnx.values import in_type, wide
from tilewright.ops.numpy.operands import widened
from tilewright.ops.shapes import along, flattened, reshaped


@operator("BatchNormalization")
def _batch_norm(node: Node) -> Any:
    x, scale, shift, mean, variance = node.all()
    eps, momentum = node.attribute("epsilon"), node.attribute("momentum")
    node.choice("spatial", {1}, 1)
    if not node.get("training_mode") and node.get("is_test", 1):
        return tw.batch_norm(x, scale, shift, mean=mean, variance=variance, eps=eps)
    result, *found = tw.batch_norm(x, scale, shift, eps=eps, return_stats=True)
    return result, *(tw.sum([old, new], [momentum, 1 - momentum]) for old, new in zip((mean, variance), found))


def _stashed(node: Node, x: Any) -> tuple[Any, Type]:
    """`x`, in f64 if `stash_type` asks for that, and the statistics' type. They are computed in f32 at least."""
    dtype = element_type(node.get("stash_type") or 1)
    return in_type(x, dtype) if dtype == np.float64 else x, dtype


@operator("InstanceNormalization", "GroupNormalization")
def _group_norm(node: Node) -> Any:
    (x, _), scale, shift = _stashed(node, node[0]), node[1], node[2]
    if not is_static(groups := node.get("num_groups", scale.shape[0])):
        parts = (along(part, 1, x.ndim) for part in (scale, shift))
        return _normalised(x, 2, node.attribute("epsilon"), True, node.dtype(), *parts)[0]
    if node.kind == "InstanceNormalization":
        x = reshaped(x, (x.shape[0], groups, *x.shape[2:]))
    if scale.shape == (groups,):  # opset 18 has one for each group
        scale, shift = (tw.broadcast_to(p[:, None], (groups, x.shape[1] // groups)).reshape(-1) for p in (scale, shift))
    return tw.group_norm(x, groups, scale, shift, eps=node.attribute("epsilon"), dtype=node.dtype())


def _normalised(
    x: Any, axis: int, eps: float, is_centred: bool, dtype: Type, scale: Any, shift: Any = None
) -> tuple[Any, ...]:
    """Over `axis` and the later ones: the result, the mean, and 1 / the standard deviation."""
    rows, stats = flattened(x, axis), (*x.shape[:axis], *[1] * (x.ndim - axis))
    fits = all(part is None or part.shape == x.shape[axis:] for part in (scale, shift))
    parts = [flattened(part) if fits and part is not None else None for part in (scale, shift)]
    settings: dict[str, Any] = {"eps": eps, "return_stats": True, "dtype": dtype if fits else wide(x.dtype)}
    if is_centred:
        result, mean, variance = tw.layer_norm(rows, *parts, **settings)
    else:
        result, variance = tw.rms_norm(rows, parts[0], **settings)
        mean = tw.broadcast_to(0.0, variance.shape)
    result = reshaped(result, x.shape)
    if not fits:
        result = in_type(result * scale if shift is None else result * scale + shift, dtype)
    return result, mean.reshape(stats), ((variance + eps) ** -0.5).reshape(stats)


@operator("LayerNormalization")
def _layer_norm(node: Node) -> Any:
    (x, stash), eps = _stashed(node, node[0]), node.get("epsilon", 1e-5)
    result, *stats = _normalised(x, node.axis(x.ndim, -1), eps, True, node.dtype(), node[1], node.optional(2))
    return result, *(in_type(each, stash) for each in stats)


@operator("RMSNormalization", "SimplifiedLayerNormalization")
def _rms_norm(node: Node) -> Any:
    (x, stash), eps = _stashed(node, node[0]), node.get("epsilon", 1e-5)
    result, _, rstd = _normalised(x, node.axis(x.ndim, -1), eps, False, node.dtype(1), node[1])
    return result, in_type(rstd, stash)


@operator(MS + "SkipLayerNormalization", MS + "SkipSimplifiedLayerNormalization")
def _skip_norm(node: Node) -> Any:
    is_centred, x, dtype = "Simplified" not in node.kind, widened(node[0]), node.dtype()
    bias, shift = (node.optional(4), node.optional(3)) if is_centred else (node.optional(3), None)
    x = (x if bias is None else x + bias) + node[1]
    results = _normalised(x, x.ndim - 1, node.get("epsilon", 1e-12), is_centred, dtype, node[2], shift)
    return *results, in_type(x, dtype)


@operator(MS + "EmbedLayerNormalization")
def _embed(node: Node) -> Any:
    node.ignore("mask_index_type")  # it only says whether the second output is wanted
    tokens, dtype = node[0], node.dtype(2)
    positions = looked_up(node[3], node[8]) if node.has(8) else tw.gather(node[3], tw.iota(tokens.shape[1]))
    x = widened(looked_up(node[2], tokens)) + positions
    x = x + looked_up(node[4], node[1]) if node.has(1) else x
    lengths = tw.reduce(node[7] == 1, "sum", 1, dtype="s32") if node.has(7) else tw.iota(tokens.shape[0]) * 0
    result = tw.layer_norm(x, node[5], node[6], eps=node.get("epsilon", 1e-12), dtype=dtype)
    return result, lengths, in_type(x, dtype)


@operator("MeanVarianceNormalization")
def _standardised(node: Node) -> Any:
    """Its definitions before opset 29 subtract the mean's square from that of the squares, which cancels."""
    x = widened(node[0])
    axes = {read_axis(axis, x.ndim) for axis in node.get("axes") or range(x.ndim)}
    centred = x - mean_of(x, axes)
    return in_type(centred / (mean_of(centred**2, axes) ** 0.5 + node.get("epsilon", 1e-9)), node.dtype())


@operator("LpNormalization")
def _unit_length(node: Node) -> Any:
    x = node[0]
    length, factor = rescaled_norm(x, node.attribute("p"), [node.axis(x.ndim)])
    return tw.select(length == 0, 0, x * factor / in_type(length, factor.dtype), dtype=x.dtype)


@operator("LRN")
def _lrn(node: Node) -> Any:
    """In f64, which holds the square of any narrower float."""
    x, size, alpha, beta, k = in_type(node[0], FLOAT64), *map(node.attribute, ("size", "alpha", "beta", "bias"))
    if size % 2:
        return tw.lrn(x, size, alpha=alpha, beta=beta, k=k, dtype=node.dtype())
    squares = (x**2).reshape(x.shape[0], 1, x.shape[1], product(x.shape[2:]))
    level = tw.pool(squares, "avg_include_padding", (size, 1), stride=1, padding="same")
    return in_type(x * (level.reshape(x.shape) * alpha + k) ** -beta, node.dtype())
