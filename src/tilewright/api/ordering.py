"""Picking the best elements along an axis."""

from typing import Any

from tilewright.api.submit import submit
from tilewright.compiler.tracing.active import active
from tilewright.primitives.serial.sort import TopK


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
