"""The operators that ONNX Runtime's model builder writes: rotary embeddings, and attention over a cache."""

import math
from typing import Any

import tilewright as tw
from tilewright.core.dims import maximum
from tilewright.core.errors import invalid
from tilewright.onnx.bounds import assume_equal, assume_natural
from tilewright.onnx.node import MS, Node, operator
from tilewright.onnx.operators.attention import join_heads, softcap, split_heads, split_qkv
from tilewright.onnx.operators.indexing import looked_up
from tilewright.ops.numpy.operands import widened
from tilewright.ops.shapes import along, flattened


def _rotated(x: Any, positions: Any, cos: Any, sin: Any, is_interleaved: bool) -> Any:
    """`x` is (batch, heads, tokens, head_dim), and `positions` (batch, tokens)."""
    half = cos.shape[1]
    assume_natural(x.shape[3] - 2 * half)
    cos, sin = (widened(looked_up(table, positions))[:, None] for table in (cos, sin))
    part = x[..., : 2 * half]
    a, b = (part[..., ::2], part[..., 1::2]) if is_interleaved else (part[..., :half], part[..., half:])
    pair = [tw.binary(a * cos, b * sin, "sub", dtype=x.dtype), tw.binary(a * sin, b * cos, "add", dtype=x.dtype)]
    if is_interleaved:
        pair = [tw.concat([each[..., None] for each in pair], 4).reshape(part.shape)]
    return tw.concat(pair if x.shape[3] == 2 * half else [*pair, x[..., 2 * half :]], 3)


@operator(MS + "RotaryEmbedding")
def _rotary(node: Node) -> Any:
    node.refuse("is_packed_batching")
    node.ignore("scale")  # as ONNX Runtime does
    cos, sin, ids, dim = node[2], node[3], node[1], node.get("rotary_embedding_dim", 0)
    if dim % 2 or dim < 0:
        raise invalid("rotary_embedding_dim", "an even number of 0 or more", dim)
    x = split_heads(node[0], node.get("num_heads") or node[0].shape[-1] // (2 * cos.shape[1]))
    # ONNX Runtime reads tables for the whole head as if their rows were shorter.
    if dim and 2 * cos.shape[1] == x.shape[3] > dim:
        cos, sin = (flattened(t)[: t.shape[0] * (dim // 2)].reshape(-1, dim // 2) for t in (cos, sin))
    assume_equal(2 * cos.shape[1], dim or x.shape[3], "twice the tables' columns")
    positions = ids if ids.ndim == 2 else (tw.iota(x.shape[2]) + ids.reshape(()))[None]
    assume_equal(positions.shape[1], x.shape[2], "the number of positions")
    result = _rotated(x, positions, cos, sin, node.get("interleaved"))
    return result if node[0].ndim == 4 else join_heads(result)


@operator(MS + "GroupQueryAttention")
def _grouped(node: Node) -> tuple[Any, ...]:
    query, key, value = _parts(node)
    (batch, _, tokens, _), [total] = query.shape, node.sizes(6)
    lengths = node[5].reshape(batch, 1) + 1
    # A first prompt is padded on the right. With `query_seqlens`, the total length is only a bound.
    is_first = tw.broadcast_to(1 if node.has(16) else total - tokens, (), dtype="s64") == 0
    added = node[16].reshape(batch, 1) if node.has(16) else tokens
    past = tw.select(is_first, 0, tw.binary(lengths - added, 0, "max"))
    positions = past + tw.iota(tokens)

    node.ignore("rotary_interleaved", 7, 8, 9)  # without do_rotary
    if node.get("do_rotary"):
        ids = tw.select(is_first, node[9][:1, :1] + tw.iota(tokens), node[9]) if node.has(9) else positions
        query, key = (_rotated(x, ids, node[7], node[8], node.get("rotary_interleaved")) for x in (query, key))

    if node.choice("sliding_window_cache", {0, 1}, 0):
        (key, value), keys, present = _sliding_cache(node, [key, value], past, lengths)
    else:
        key, value = present = [_cached(node, place, new, past, total) for place, new in ((3, key), (4, value))]
        keys = tw.iota((1, key.shape[2]), 1)
    mask = _mask(node, keys[:, None, None], positions[:, None, :, None], lengths[:, None, None])
    return join_heads(_attended(node, query, key, value, mask)), *present


def _parts(node: Node) -> list[Any]:
    """The queries, and the new keys and values."""
    node.refuse("qk_output", "kv_cache_bit_width")
    node.ignore("qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon")  # the norms' weights are refused
    for name in "k_quant_type", "v_quant_type":
        node.choice(name, {"NONE"}, "NONE")
    heads, kv_heads = node.attribute("num_heads"), node.attribute("kv_num_heads")
    head_dim = node[0].shape[2] // (heads + 2 * kv_heads)
    parts = [node[0], node[1], node[2]] if node.has(1) else split_qkv(node[0], heads * head_dim, kv_heads * head_dim)
    assume_equal(parts[1].shape[1], parts[0].shape[1], "the number of new keys")
    if node.has(3) and node.dtype(3) != node.dtype():
        raise tw.Unsupported(f"a cache of {node.dtype(3)} is not supported")
    return [*map(split_heads, parts, (heads, kv_heads, kv_heads))]


def _cached(node: Node, place: int, new: Any, past: Any, total: Any) -> Any:
    """The first `past` rows of a cache, then the new ones, and zeros."""
    if not node.has(place):
        assume_equal(total, new.shape[2], "total_sequence_length, without a past,")
        return new
    room = tw.pad(node[place], [(0, 0), (0, 0), (0, maximum(total - node[place].shape[2], 0)), (0, 0)])
    past = past[:, None, None]
    room = tw.select(along(tw.iota(room.shape[2]), 2, 4) < past, room, 0)
    return tw.scatter_elements(room, past + tw.iota(new.shape, 2), new, 2)


def _sliding_cache(node: Node, new: list[Any], past: Any, lengths: Any) -> tuple[list[Any], Any, list[Any]]:
    """For caches of the latest tokens: each with the new rows behind it, its rows' positions, and the next caches."""
    [capacity], window = node.static(node[3].shape[2:3]), node.get("local_window_size", -1)
    if not 0 < window <= capacity:
        raise invalid("local_window_size", f"from 1 to the cache's {capacity} rows", window)
    stride = capacity - window + 1  # so many rows are dropped at once

    def dropped(count: Any) -> Any:
        return tw.binary(tw.binary(count - capacity, 0, "max") + (stride - 1), stride, "floor_div") * stride

    old, kept = dropped(past) + tw.iota(capacity), dropped(lengths) + tw.iota(capacity)
    keys = tw.concat([tw.select(old < past, old, lengths), past + tw.iota(new[0].shape[2])], 1)
    rows = tw.select(kept < past, kept - dropped(past), tw.select(kept < lengths, kept - past + capacity, 0))
    caches = [tw.concat([node[place], x], 2) for place, x in enumerate(new, 3)]
    places = tw.broadcast_to(rows[:, None, :, None], node[3].shape)
    present = [tw.select((kept < lengths)[:, None, :, None], tw.gather_elements(x, places, 2), 0) for x in caches]
    return caches, keys, present


def _mask(node: Node, keys: Any, own: Any, lengths: Any) -> Any:
    """From the positions of the keys and of the queries."""
    seen, window = keys < lengths, node.get("local_window_size", -1)
    if node.choice("causal", {0, 1}, 1):
        seen = seen & (keys <= own)
    elif window >= 0:
        raise invalid("local_window_size", "-1, since causal is 0", window)
    if window >= 0:
        seen = seen & (own - keys < window)
    if not node.has(10):
        return seen
    bias = node[10]
    shape = (seen.shape[0], *bias.shape[1:3])
    columns = tw.broadcast_to(tw.select(keys < lengths, keys, 0), (*shape, keys.shape[3]))
    return tw.select(seen, tw.gather_elements(tw.broadcast_to(bias, (*shape, bias.shape[3])), columns, 3), -math.inf)


def _attended(node: Node, query: Any, key: Any, value: Any, mask: Any) -> Any:
    settings: dict[str, Any] = {"mask": mask, "scale": node.get("scale") or None, "score": softcap(node)}
    if node.get("smooth_softmax") != 1 and not node.has(11):
        return tw.attention(query, key, value, **settings)
    # A sink is one more score, whose value is zero.
    result, log_sum = tw.attention(query, key, value, return_stats=True, **settings)
    return tw.binary(result, tw.sigmoid(log_sum - node[11][:, None] if node.has(11) else log_sum)[..., None], "mul")
