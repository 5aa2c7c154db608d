"""Finding boxes that do not overlap, distinct elements, and n-grams."""

from typing import Any

import numpy as np

import tilewright as tw
from tilewright.api.submit import submit
from tilewright.onnx.arithmetic import ordered
from tilewright.onnx.node import Node, operator, read_axis
from tilewright.onnx.values import INT64, Tensor, in_type
from tilewright.ops.numpy.operands import traced, widened
from tilewright.ops.numpy.taking import unraveled
from tilewright.ops.shapes import flattened
from tilewright.primitives.serial.compaction import Compaction
from tilewright.primitives.serial.suppression import Suppression


@operator("NonMaxSuppression")
def _suppress(node: Node) -> Tensor:
    boxes = node[0].reshape(node[0].shape[0], 1, node[0].shape[1], 4)
    a, b = boxes[..., :2], boxes[..., 2:]
    is_centred = node.choice("center_point_box", {0: False, 1: True})
    corners = (a - b / 2, a + b / 2) if is_centred else (np.minimum(a, b), np.maximum(a, b))
    most, overlap, least = (node[place].reshape(()) if node.has(place) else None for place in (2, 3, 4))
    most, overlap = (traced(0 if each is None else each) for each in (most, overlap))
    operation = Suppression(tw.concat(corners, -1), node[1], overlap, least, np.maximum(most, 0), 2)
    padded, counts = submit(operation, {})
    if node.has(2) and (known := node.constant(2)) is not None:
        padded = padded[..., : max(int(known), 0)]
    filled, total = submit(Compaction(flattened(tw.iota(padded.shape, 2) < counts[..., None])), {})
    batch, kind, rank = unraveled(filled[: node.scope.size(total)], padded.shape)
    return Tensor(np.stack([batch, kind, padded[batch, kind, rank]], 1), INT64)


def _ranks(x: Any) -> Any:
    return np.searchsorted(np.sort(x), x)


def _row_ranks(rows: Any) -> Any:
    """Numbers that compare as the rows do, column by column."""

    def refined(state: tuple[Any, Any]) -> tuple[Any, Any]:
        column, ranks = state
        return column + 1, _ranks(ranks * rows.shape[0] + _ranks(rows[:, column]))

    start = 0, tw.broadcast_to(0, rows.shape[:1], dtype=INT64)
    return tw.while_loop(lambda state: state[0] < rows.shape[1], refined, start)[1]


@operator("Unique")
def _unique(node: Node) -> tuple[Any, ...]:
    x, axis = (flattened(node[0]), 0) if node.get("axis") is None else (node[0], node.get("axis"))
    axis, keys = read_axis(axis, x.ndim), widened(ordered(x, node.dtype()))
    keys = keys if x.ndim == 1 else _row_ranks(flattened(np.moveaxis(keys, axis, 0), 1))
    _, firsts, inverse, counts = np.unique(keys, True, True, True)
    if not node.get("sorted"):
        order = np.argsort(firsts)
        firsts, inverse, counts = firsts[order], np.argsort(order)[inverse], counts[order]
    return Tensor(tw.gather(x, firsts, axis), node.dtype()), *(
        Tensor(each, INT64) for each in (firsts, inverse, counts)
    )


@operator("TfIdfVectorizer")
def _count_grams(node: Node) -> Any:
    """Each n-gram of the pool is compared with those at every position, for every skip."""
    x, mode = in_type(node[0], INT64), node.choice("mode", {"TF", "IDF", "TFIDF"})
    pool, places = (np.array(node.attribute(name), np.int64) for name in ("pool_int64s", "ngram_indexes"))
    least, most, skips = map(node.attribute, ("min_gram_length", "max_gram_length", "max_skip_count"))
    if not 1 <= least <= most or skips < 0 or places.min() < 0:
        raise tw.InvalidArgument("expected lengths from 1, in order, and no negative skip or index")
    weights = np.array(node.get("weights") or [1] * len(places), np.float32)
    (*batch, length), first = x.shape, 0
    counts = tw.broadcast_to(0, (*batch, int(places.max()) + 1), dtype="f32")
    for n, words in enumerate(np.split(pool, node.attribute("ngram_counts"))[1:], 1):
        grams = words.reshape(-1, n)
        own = slice(first, first := first + len(grams))
        if len(grams) and least <= n <= most:
            steps = tw.iota((skips + 1 if n > 1 else 1, 1, 1), dtype=INT64) + 1
            at = tw.iota((length, 1)) + steps * tw.iota(n)
            found = tw.gather(x, np.minimum(at, length - 1), -1)[..., None, :]
            hits = np.all((found == grams) & (at < length)[..., None, :], -1).sum((-3, -2), dtype=np.float32)
            hits = hits if mode == "TF" else (np.minimum(hits, 1) if mode == "IDF" else hits) * weights[own]
            counts = tw.scatter_elements(counts, tw.broadcast_to(places[own], hits.shape), hits, -1, "add")
    return counts
