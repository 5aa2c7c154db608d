"""Picking the best: top-k and non-maximum suppression."""

from typing import Any

from tilewright.api.submit import submit
from tilewright.compiler.tracing.active import active
from tilewright.primitives.serial.sort import TopK
from tilewright.primitives.serial.suppression import Suppression


def top_k(src: Any, k: Any, axis: int = -1, *, largest: bool = True) -> tuple[Any, Any]:
    """Finds the `k` largest elements along `axis`, or the smallest if `largest` is false. NaN is the largest of all.

    Args:
        src: an array of any type.
        k: from 0 to the size of the axis. Inside `tw.compile` it may be a run-time size or an integer input.
    Returns: the values, best first, and their int64 indices. Of equal values, the lower index comes first.
    """
    trace = active.get()
    values, indices = submit(TopK(src, axis, largest, trace.bound(k) if trace else k), {})
    return values, indices


def non_max_suppression(
    boxes: Any, scores: Any, iou_threshold: Any, *, score_threshold: Any = None, max_count: Any = None
) -> Any:
    """Goes through boxes from the best to the worst, and drops each that overlaps one that was kept.

    Args:
        boxes: (n, 4), each as its corners (x1, y1, x2, y2). One that is empty, flipped or not finite overlaps nothing.
        scores: (n,). Of equal scores, the lower index comes first.
        iou_threshold: two boxes overlap if their intersection over their union is greater than this.
        score_threshold: only boxes whose score is greater than this take part.
        max_count: the most boxes to keep.
    Returns: the s64 indices of the kept boxes, best first. How many there are depends on the data.
    """
    padded, count = submit(Suppression(boxes, scores, iou_threshold, score_threshold, max_count), {})
    return padded[:count]
