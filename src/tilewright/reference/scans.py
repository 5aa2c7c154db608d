"""Scans, compaction, searching and suppression."""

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


def _padded(positions: Array, read: Operands) -> tuple[Array, Array]:
    return np.pad(positions, (0, read.shape[0] - len(positions))), np.array(len(positions))


@compute.register
def _compaction(op: Compaction, read: Operands) -> tuple[Array, Array]:
    return _padded(np.flatnonzero(read(op.src)), read)


@compute.register
def _search(op: SearchSorted, read: Operands) -> Array:
    table, values = (read.arrays[x].astype(float if x.dtype.is_float else int) for x in (op.table, op.values))
    return np.asarray(np.searchsorted(table, values, "right" if op.right else "left"))


@compute.register
def _suppression(op: Suppression, read: Operands) -> tuple[Array, Array]:
    """In the kernel's own type, since a rounding may decide whether a box is kept."""
    real = read.real.numpy
    boxes, scores, threshold = read(op.boxes).astype(real), read(op.scores), read(op.iou_threshold).astype(real).item()
    if not threshold >= 0:
        raise InvalidArgument(BAD_THRESHOLD)
    if (most := len(scores) if op.max_count is None else read(op.max_count).item()) < 0:
        raise InvalidArgument(BAD_COUNT)
    rest = len(scores) - 1 - np.argsort(scores[::-1], kind="stable")[::-1]
    if op.score_threshold is not None:
        rest = rest[scores[rest] > read(op.score_threshold).item()]
    sides = boxes[:, 2:] - boxes[:, :2]
    areas = sides.prod(1)
    areas[~(np.minimum(sides.min(1), areas) >= np.finfo(real).tiny)] = np.nan
    kept: list[int] = []
    while len(rest) and len(kept) < most:
        best, rest = rest[0], rest[1:]
        kept.append(best)
        low, high = np.maximum(boxes[rest, :2], boxes[best, :2]), np.minimum(boxes[rest, 2:], boxes[best, 2:])
        shared = (high - low).clip(0).prod(1)
        rest = rest[~(shared / (areas[rest] + areas[best] - shared) > threshold)]
    return _padded(np.array(kept, np.int64), read)
