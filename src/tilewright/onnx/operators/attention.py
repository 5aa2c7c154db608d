"""ONNX's Attention, and the attention operators that ONNX Runtime's optimiser writes."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.core.dims import is_static
from tilewright.core.errors import invalid
from tilewright.onnx.arithmetic import real
from tilewright.onnx.bounds import assume_equal, assume_natural, equal
from tilewright.onnx.node import MS, Node, operator
from tilewright.onnx.operators import quantized
from tilewright.onnx.reading import element_type
from tilewright.onnx.values import is_float, wide
from tilewright.ops.shapes import along


def split_heads(x: Any, count: int) -> Any:
    """From (batch, tokens, hidden) to (batch, heads, tokens, head_dim)."""
    return x if x.ndim == 4 else x.reshape(*x.shape[:2], count, x.shape[2] // count).transpose(0, 2, 1, 3)


def join_heads(x: Any) -> Any:
    batch, heads, tokens, head_dim = x.shape
    return x.transpose(0, 2, 1, 3).reshape(batch, tokens, heads * head_dim)


def split_qkv(x: Any, first: int, second: int) -> list[Any]:
    return [x[..., :first], x[..., first : first + second], x[..., first + second :]]


def softcap(node: Node) -> Callable[[Any], Any] | None:
    return (lambda scores: tw.tanh(scores / cap) * cap) if (cap := node.get("softcap", 0)) > 0 else None


@operator("Attention")
def _standard(node: Node) -> tuple[Any, ...] | None:
    """Its definition gives the scores as an output, and a softmax in a type of its own."""
    if node.wants(3) or element_type(node.get("softmax_precision") or 1) not in (np.float32, node.dtype()):
        return None
    node.ignore("qk_matmul_output_mode")
    heads = [node.get(name) for name in ("q_num_heads", "kv_num_heads", "kv_num_heads")]
    query, key, value = (split_heads(node[place], count) for place, count in enumerate(heads))
    is_even = not node.has(6) and (not node.has(4) or query.shape[2] == key.shape[2])
    if node.has(4):
        key, value = tw.concat([node[4], key], 2), tw.concat([node[5], value], 2)
    causal: Any = bool(node.get("is_causal")) and is_even and ("bottom_right" if node.has(4) else True)
    mask = _padded_mask(node, key.shape[2]) if node.has(3) else None
    for seen in _position_masks(node, query.shape[2], key.shape[2], node.get("is_causal") and not is_even):
        mask = _within(seen, mask)
    result = tw.attention(query, key, value, mask=mask, causal=causal, scale=node.get("scale"), score=softcap(node))
    return result if node[0].ndim == 4 else join_heads(result), key, value


def _position_masks(node: Node, tokens: Any, count: Any, is_causal: bool) -> Iterator[Any]:
    """Which of `count` keys each query may see, by each rule on their positions."""
    left, right = (node.get(f"{side}_window_size", -1) for side in ("left", "right"))
    keys, lengths = tw.iota(count, dtype="s64"), along(node[6], 0, 4) if node.has(6) else None
    past = node[4].shape[2] if node.has(4) else 0 if lengths is None else lengths - tokens
    ahead = keys - (tw.iota((tokens, 1), dtype="s64") + past)
    if lengths is not None:
        yield keys < lengths
    if left >= 0:
        yield ahead >= -left
    if is_causal or right >= 0:
        yield ahead <= (0 if is_causal else right)


def _within(seen: Any, mask: Any) -> Any:
    """A boolean or added mask, or none, that also hides what is not `seen`."""
    if mask is None:
        return seen
    return mask & seen if mask.dtype == np.bool else tw.select(seen, mask, -math.inf)


def _padded_mask(node: Node, keys: Any) -> Any:
    """A short one hides the keys beyond it, except that opset 23 broadcasts a length of 1."""
    mask, dtype = node[3], node.dtype(3)
    mask = mask if dtype == np.bool or is_float(dtype) else real(mask, dtype, wide(node.dtype()))
    length = mask.shape[-1]
    if length == keys or (length == 1 and node.opset < 24):
        return mask
    if not is_static(length) and node.opset < 24:
        length += (keys - 1) * equal(length, 1)
        mask = tw.broadcast_to(mask, (*mask.shape[:-1], length))
    if is_static(keys, length) and length > keys:
        raise invalid("attn_mask", f"a last axis of at most {keys}", mask.shape)
    assume_natural(keys - length)
    padding = [*[(0, 0)] * (mask.ndim - 1), (0, keys - length)]
    return tw.pad(mask, padding, value=0 if mask.dtype == np.bool else -math.inf)


def _key_mask(mask: Any, batch: Any, keys: Any) -> Any:
    """`mask` has a 1 for each key that may be seen, or each row's length, or each row's end and then its start."""
    if mask.ndim > 3:
        raise tw.Unsupported("a mask of more than 3 axes is not supported")
    if mask.ndim > 1:
        return mask[:, None] > 0 if mask.ndim == 3 else mask[:, None, None] > 0
    positions, bounds = tw.iota(keys), mask[:, None, None, None]
    if mask.shape[0] == 2 * batch:
        return (positions < bounds[:batch]) & (positions >= bounds[batch:])
    if mask.shape[0] == 3 * batch + 2:  # the rest says where each row would start if they were packed
        return positions < bounds[:batch]
    assume_equal(mask.shape[0], batch, "the mask's length")
    return positions < bounds


def _attended(node: Node, query: Any, key: Any, value: Any, mask: Any, bias: Any, past: Any) -> Any:
    """`past` is how many of the keys are older than the first query."""
    (batch, _, tokens, _), keys = query.shape, key.shape[2]
    penalty = node.get("mask_filter_value", -10000.0)
    if mask is not None and mask.shape[1:] != (1,):  # one for a whole row hides no key more than another
        hidden = tw.select(_key_mask(mask, batch, keys), 0.0, penalty, dtype="f32")
        bias = hidden if bias is None else bias + hidden
    causal: Any = "bottom_right" if node.get("unidirectional") else False
    if causal and past + tokens != keys:  # ONNX Runtime hides nothing from the last query
        own = tw.iota((tokens, 1))
        seen = (tw.iota(keys) <= own + past) | (own == tokens - 1)
        causal, bias = False, _within(seen, bias)
    return join_heads(tw.attention(query, key, value, mask=bias, causal=causal, scale=node.get("scale") or None))


@operator(MS + "Attention")
def _projected(node: Node) -> tuple[Any, ...]:
    node.ignore("rotary_embedding_dim", 6)  # they go with what `_packed` refuses
    x = tw.matmul(node[0], node[1], node.optional(2))
    return _packed(node, x, node.get("qkv_hidden_sizes"), *map(node.optional, (3, 4, 5)))


@operator(MS + "QAttention")
def _projected_in_integers(node: Node) -> tuple[Any, ...]:
    x = tw.matmul(quantized.operand(node, 0, 3, 6), quantized.operand(node, 1, 4, 7), node[2], dtype=node.dtype(2))
    return _packed(node, x, None, node.optional(5), node.optional(8), None)


def _packed(node: Node, x: Any, sizes: list[int] | None, mask: Any, past: Any, bias: Any) -> tuple[Any, ...]:
    node.refuse("do_rotary", "past_present_share_buffer")
    first, second, third = sizes or [x.shape[2] // 3] * 3
    assume_equal(x.shape[2], first + second + third, "the weights' columns")
    query, key, value = (split_heads(part, node.attribute("num_heads")) for part in split_qkv(x, first, second))
    if past is not None:
        key, value = tw.concat([past[0], key], 2), tw.concat([past[1], value], 2)
    result = _attended(node, query, key, value, mask, bias, key.shape[2] - query.shape[2])
    return (result, tw.concat([key[None], value[None]], 0)) if node.wants(1) else (result,)


@operator(MS + "MultiHeadAttention")
def _multi_head(node: Node) -> tuple[Any, ...]:
    if not node.has(2):
        raise tw.Unsupported("packed queries, keys and values are not supported")
    parts = [node[0], node[1], node[2]]
    if node.has(3):  # keys and values that have their heads apart already have their bias too
        biases = split_qkv(node[3], parts[0].shape[2], parts[0].shape[2])
        parts = [part + bias if part.ndim == 3 else part for part, bias in zip(parts, biases)]
    query, key, value = (split_heads(part, node.attribute("num_heads")) for part in parts)
    past = node[6].shape[2] if node.has(6) else 0
    if node.has(6):
        key, value = tw.concat([node[6], key], 2), tw.concat([node[7], value], 2)
    return _attended(node, query, key, value, node.optional(4), node.optional(5), past), key, value
