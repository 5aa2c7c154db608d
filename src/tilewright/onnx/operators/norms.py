"""Normalisations."""

from typing import Any

import tilewright as tw
from tilewright.core.dims import product
from tilewright.onnx.node import MS, Node, operator


@operator("BatchNormalization")
def _batch_norm(node: Node) -> Any:
    x, scale, shift, mean, variance = node.all()
    eps, keeps = node.attribute("epsilon"), node.attribute("momentum")
    node.choice("spatial", {1: None}, 1)
    if not node.get("training_mode"):
        return tw.batch_norm(x, scale, shift, mean=mean, variance=variance, eps=eps)
    result, *found = tw.batch_norm(x, scale, shift, eps=eps, return_stats=True)
    return result, *(tw.sum([old, new], [keeps, 1 - keeps]) for old, new in zip((mean, variance), found))


@operator("InstanceNormalization", "GroupNormalization")
def _group_norm(node: Node) -> Any:
    x, scale, shift = node.all()
    groups = node.get("num_groups", node.static(x.shape[1:2])[0])
    if scale.shape == (groups,):  # opset 18 has one for each group
        scale, shift = (tw.broadcast_to(p[:, None], (groups, x.shape[1] // groups)).reshape(-1) for p in (scale, shift))
    return tw.group_norm(x, groups, scale, shift, eps=node.attribute("epsilon"))


def _normalised(x: Any, axis: int, eps: float, is_centred: bool, scale: Any, shift: Any = None) -> tuple[Any, ...]:
    """Over `axis` and the later ones: the result, the mean, and one over the deviation."""
    tail, stats = x.shape[axis:], (*x.shape[:axis], *[1] * (x.ndim - axis))
    rows = x.reshape(*x.shape[:axis], product(tail)) if tail[1:] else x
    fits = all(part is None or part.shape == tail for part in (scale, shift))
    parts = [None if part is None or not fits else part.reshape(-1) if tail[1:] else part for part in (scale, shift)]
    if is_centred:
        result, mean, variance = tw.layer_norm(rows, *parts, eps=eps, return_stats=True)
    else:
        result, variance = tw.rms_norm(rows, parts[0], eps=eps, return_stats=True)
        mean = tw.broadcast_to(0.0, variance.shape)
    result = result.reshape(x.shape) if tail[1:] else result
    if not fits:
        result = result * scale if shift is None else result * scale + shift
    return result, mean.reshape(stats), ((variance + eps) ** -0.5).reshape(stats)


@operator("LayerNormalization")
def _layer_norm(node: Node) -> Any:
    x = node[0]
    return _normalised(x, node.axis(x.ndim, -1), node.get("epsilon", 1e-5), True, node[1], node.optional(2))


@operator("RMSNormalization", "SimplifiedLayerNormalization")
def _rms_norm(node: Node) -> Any:
    result, _, inverse = _normalised(node[0], node.axis(node[0].ndim, -1), node.get("epsilon", 1e-5), False, node[1])
    return result if result.dtype == node[1].dtype else result.astype(node[1].dtype), inverse


@operator(MS + "SkipLayerNormalization", MS + "SkipSimplifiedLayerNormalization")
def _skip_norm(node: Node) -> Any:
    is_centred = "Simplified" not in node.kind
    bias, shift = (node.optional(4), node.optional(3)) if is_centred else (node.optional(3), None)
    x = (node[0] if bias is None else node[0] + bias) + node[1]
    return *_normalised(x, x.ndim - 1, node.get("epsilon", 1e-12), is_centred, node[2], shift), x


@operator(MS + "EmbedLayerNormalization")
def _embed(node: Node) -> Any:
    tokens = node[0]
    x = tw.gather(node[2], tokens) + tw.gather(node[3], node[8] if node.has(8) else tw.iota(tokens.shape[1]))
    x = x + tw.gather(node[4], node[1]) if node.has(1) else x
    lengths = tw.reduce(node[7] == 1, "sum", 1, dtype="s32") if node.has(7) else tw.iota(tokens.shape[0]) * 0
    return tw.layer_norm(x, node[5], node[6], eps=node.get("epsilon", 1e-12)), lengths, x


@operator("LpNormalization")
def _unit_length(node: Node) -> Any:
    x = node[0]
    length = tw.reduce(x, "norm_lp_sum", node.attribute("axis"), p=node.attribute("p"), keepdims=True)
    return tw.select(length == 0, 0, x / length)


@operator("LRN")
def _lrn(node: Node) -> Any:
    x, size, alpha, beta, k = node[0], *map(node.attribute, ("size", "alpha", "beta", "bias"))
    if size % 2:
        return tw.lrn(x, size, alpha=alpha, beta=beta, k=k)
    squares = (x**2).reshape(x.shape[0], 1, x.shape[1], product(x.shape[2:]))
    mean = tw.pool(squares, "avg_include_padding", (size, 1), stride=1, padding="same")
    return x * (mean.reshape(x.shape) * alpha + k) ** -beta
