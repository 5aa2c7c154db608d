"""ONNX's Attention, and the operators that ONNX Runtime's optimiser and its model builder write."""

from collections.abc import Callable
from typing import Any

import tilewright as tw
from tilewright.core.dims import is_static, maximum
from tilewright.onnx.node import MS, Node, operator
from tilewright.onnx.operators import quantized


def _heads(x: Any, count: int) -> Any:
    """From (batch, tokens, hidden) to (batch, heads, tokens, size)."""
    return x if x.ndim == 4 else x.reshape(*x.shape[:2], count, x.shape[2] // count).transpose(0, 2, 1, 3)


def _joined(x: Any) -> Any:
    batch, heads, tokens, size = x.shape
    return x.transpose(0, 2, 1, 3).reshape(batch, tokens, heads * size)


def _thirds(x: Any, first: int, second: int) -> list[Any]:
    return [x[..., :first], x[..., first : first + second], x[..., first + second :]]


def _refuse_inputs(node: Node, *places: int) -> None:
    for place in filter(node.has, places):
        raise tw.Unsupported(f"input {place} is not supported")


def _capped(node: Node) -> Callable[[Any], Any] | None:
    return (lambda scores: tw.tanh(scores / cap) * cap) if (cap := node.get("softcap")) else None


@operator("Attention")
def _standard(node: Node) -> tuple[Any, ...] | None:
    """The rarer forms are left to its definition."""
    heads = [node.get(name) for name in ("q_num_heads", "kv_num_heads", "kv_num_heads")]
    query, key, value = (_heads(node[place], count) for place, count in enumerate(heads))
    causal: Any = bool(node.get("is_causal")) and ("bottom_right" if node.has(4) else True)
    is_rare = (
        node.has(6) or node.wants(3) or max(node.get(f"{side}_window_size", -1) for side in ("left", "right")) >= 0
    )
    if is_rare or (causal == "bottom_right" and query.shape[2] != key.shape[2]):
        return None
    if node.has(4):
        key, value = tw.concat([node[4], key], 2), tw.concat([node[5], value], 2)
    mask = node.optional(3)
    if mask is not None and is_static(mask.shape[-1], key.shape[2]) and mask.shape[-1] != key.shape[2]:
        return None
    result = tw.attention(query, key, value, mask=mask, causal=causal, scale=node.get("scale"), score=_capped(node))
    return result if node[0].ndim == 4 else _joined(result), key, value


def _attended(node: Node, query: Any, key: Any, value: Any, mask: Any, bias: Any) -> Any:
    """`mask` has each row's length, its end and start, or a 1 for each key that may be seen."""
    if mask is not None:
        if mask.ndim == 1:
            keys, batch = tw.iota(key.shape[2]), query.shape[0]
            seen = keys < mask[:batch, None]
            mask = seen if mask.shape[0] == batch else seen & (keys >= mask[batch : 2 * batch, None])
        hidden = tw.select(mask > 0, 0.0, node.get("mask_filter_value", -10000.0), dtype=query.dtype)
        hidden = hidden[:, None, None] if mask.ndim == 2 else hidden[:, None]
        bias = hidden if bias is None else bias + hidden
    causal: Any = "bottom_right" if node.get("unidirectional") else False
    return _joined(tw.attention(query, key, value, mask=bias, causal=causal, scale=node.get("scale") or None))


@operator(MS + "Attention", MS + "QAttention")
def _packed(node: Node) -> tuple[Any, Any]:
    node.refuse("do_rotary", "past_present_share_buffer")
    if node.kind == MS + "Attention":
        x, mask, past, bias = tw.matmul(node[0], node[1], node.optional(2)), *map(node.optional, (3, 4, 5))
    else:
        x = tw.matmul(quantized.operand(node, 0, 3, 6), quantized.operand(node, 1, 4, 7), node[2])
        mask, past, bias = node.optional(5), node.optional(8), None
    sizes = node.get("qkv_hidden_sizes") or [x.shape[2] // 3] * 3
    query, key, value = (_heads(part, node.attribute("num_heads")) for part in _thirds(x, *sizes[:2]))
    if past is not None:
        key, value = tw.concat([past[0], key], 2), tw.concat([past[1], value], 2)
    result = _attended(node, query, key, value, mask, bias)
    return result, tw.concat([key[None], value[None]], 0) if node.wants(1) else result


@operator(MS + "MultiHeadAttention")
def _multi_head(node: Node) -> tuple[Any, ...]:
    _refuse_inputs(node, 8, 9)
    if not node.has(2):
        raise tw.Unsupported("packed queries, keys and values are not supported")
    parts = [node[0], node[1], node[2]]
    if node.has(3):  # keys and values that have their heads apart already have their bias too
        biases = _thirds(node[3], parts[0].shape[2], parts[0].shape[2])
        parts = [part + bias if part.ndim == 3 else part for part, bias in zip(parts, biases)]
    query, key, value = (_heads(part, node.attribute("num_heads")) for part in parts)
    if node.has(6):
        key, value = tw.concat([node[6], key], 2), tw.concat([node[7], value], 2)
    return _attended(node, query, key, value, node.optional(4), node.optional(5)), key, value


def _rotated(x: Any, positions: Any, cos: Any, sin: Any, is_interleaved: bool) -> Any:
    """`x` is (batch, heads, tokens, size), and `positions` (batch, tokens)."""
    half = cos.shape[1]
    cos, sin = (tw.gather(table, positions)[:, None] for table in (cos, sin))
    turned = x[..., : 2 * half]
    a, b = (turned[..., ::2], turned[..., 1::2]) if is_interleaved else (turned[..., :half], turned[..., half:])
    pair = [a * cos - b * sin, a * sin + b * cos]
    if is_interleaved:
        pair = [tw.concat([part[..., None] for part in pair], 4).reshape(turned.shape)]
    return tw.concat(pair if x.shape[3] == 2 * half else [*pair, x[..., 2 * half :]], 3)


@operator(MS + "RotaryEmbedding")
def _rotary(node: Node) -> Any:
    node.refuse("is_packed_batching")
    x = _heads(node[0], node.get("num_heads") or node[0].shape[-1] // (2 * node[2].shape[1]))
    positions = node[1] if node[1].ndim == 2 else (tw.iota(x.shape[2]) + node[1])[None]
    result = _rotated(x, positions, node[2], node[3], node.get("interleaved"))
    return result if node[0].ndim == 4 else _joined(result)


@operator(MS + "GroupQueryAttention")
def _grouped(node: Node) -> tuple[Any, ...]:
    node.refuse("smooth_softmax", "qk_output")
    _refuse_inputs(node, 10, *range(11, len(node.inputs)))
    heads, shared = node.attribute("num_heads"), node.attribute("kv_num_heads")
    size = node[0].shape[2] // (heads + 2 * shared)
    parts = [node[0], node[1], node[2]] if node.has(1) else _thirds(node[0], heads * size, shared * size)
    query, key, value = map(_heads, parts, (heads, shared, shared))
    tokens, [total], last = query.shape[2], node.sizes(6), node[5].reshape(query.shape[0], 1)
    positions = tw.binary(last + 1 - tokens, 0, "max") + tw.iota(tokens)  # a first prompt is padded on the right
    if node.get("do_rotary"):
        turns = node[9] if node.has(9) else positions
        query, key = (_rotated(x, turns, node[7], node[8], node.get("rotary_interleaved")) for x in (query, key))

    def cached(place: int, new: Any) -> Any:
        if not node.has(place):
            return new
        past = node[place]
        room = tw.pad(past, [(0, 0), (0, 0), (0, maximum(total - past.shape[2], 0)), (0, 0)])
        return tw.scatter_elements(room, tw.broadcast_to(positions[:, None, :, None], new.shape), new, 2)

    key, value = cached(3, key), cached(4, value)
    keys, own = tw.iota(key.shape[2]), positions[:, None, :, None]
    seen = keys <= own
    if (reach := node.get("local_window_size", -1)) >= 0:
        seen = seen & (keys > own - reach)
    result = tw.attention(query, key, value, mask=seen, scale=node.get("scale") or None, score=_capped(node))
    return _joined(result), key, value
