"""Scans, compaction, searching and suppression."""

import itertools
from collections.abc import Iterator

import numpy as np

from tilewright.core.arrays import Array
from tilewright.core.errors import InvalidArgument
from tilewright.primitives.serial.compaction import Compaction
from tilewright.primitives.serial.scan import Scan, ScanBackward
from tilewright.primitives.serial.search import SearchSorted
from tilewright.primitives.serial.suppression import BAD_COUNT, BAD_THRESHOLD, Suppression
from tilewright.reference.formulas import compute
from tilewright.reference.operands import Operands

_UFUNCS: dict[str, np.ufunc] = {"sum": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


@compute.register
def _scan(op: Scan, read: Operands) -> Array:
    backwards = (op.axis,) * op.reverse
    return np.flip(_UFUNCS[op.algorithm].accumulate(np.flip(read(op.src), backwards), op.axis), backwards)


@compute.register
def _scan_backward(op: ScanBackward, read: Operands) -> Array:
    """Each result hands its gradient to the elements that it was made from."""
    backwards = (op.axis,) * op.reverse
    x, diff = (np.moveaxis(np.flip(read(part), backwards), op.axis, 0) for part in (op.src, op.diff))
    found = np.zeros(x.shape)
    for i in range(len(x)):
        if op.algorithm == "mul":
            others = x.copy()
            others[i] = 1
            found[i] = (others.cumprod(0) * diff)[i:].sum(0)
        else:
            last = i - getattr(x[i::-1], f"arg{op.algorithm}")(0, keepdims=True)
            np.put_along_axis(found, last, np.take_along_axis(found, last, 0) + diff[i], 0)
    return np.flip(np.moveaxis(found, 0, op.axis), backwards)


@compute.register
def _compaction(op: Compaction, read: Operands) -> tuple[Array, Array]:
    positions = np.flatnonzero(read(op.src))
    return np.pad(positions, (0, read.shape[0] - len(positions))), np.array(len(positions))


@compute.register
def _search(op: SearchSorted, read: Operands) -> Array:
    table, values = (read.arrays[x].astype(float if x.dtype.is_float else int) for x in (op.table, op.values))
    return np.asarray(np.searchsorted(table, values, "right" if op.right else "left"))


@compute.register
def _suppression(op: Suppression, read: Operands) -> tuple[Array, Array]:
    """In the kernel's own type, since a rounding may decide whether a box is kept."""
    real, scores = read.real.numpy, read(op.scores)
    boxes = np.broadcast_to(read(op.boxes).astype(real), (*read.shape, 4))
    if not (threshold := read(op.iou_threshold).astype(real).item()) >= 0:
        raise InvalidArgument(BAD_THRESHOLD)
    if (most := read.shape[-1] if op.max_count is None else read(op.max_count).item()) < 0:
        raise InvalidArgument(BAD_COUNT)
    padded, counts = np.zeros(read.shape, np.int64), np.zeros(read.shape[:-1], np.int64)
    for batch in np.ndindex(counts.shape):
        order = read.shape[-1] - 1 - np.argsort(scores[batch][::-1], kind="stable")[::-1]
        if op.score_threshold is not None:
            order = order[scores[batch][order] > read(op.score_threshold).item()]
        kept = list(itertools.islice(_survivors(boxes[batch], order, threshold), most))
        padded[batch][: len(kept)], counts[batch] = kept, len(kept)
    return padded, counts


def _survivors(boxes: Array, rest: Array, threshold: float) -> Iterator[int]:
    sides = boxes[:, 2:] - boxes[:, :2]
    areas = sides.prod(1)
    areas[~(np.minimum(sides.min(1), areas) >= np.finfo(boxes.dtype).tiny)] = np.nan
    while len(rest):
        best, rest = rest[0], rest[1:]
        yield best
        low, high = np.maximum(boxes[rest, :2], boxes[best, :2]), np.minimum(boxes[rest, 2:], boxes[best, 2:])
        shared = (high - low).clip(0).prod(1)
        rest = rest[~(shared / (areas[rest] + areas[best] - shared) > threshold)]
