"""Placing buffers side by side, so that those which are never needed at the same time share memory."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from tilewright.core.arrays import CACHE_LINE
from tilewright.core.dims import Dim, ceil_div
from tilewright.kernels.formula import Buffer
from tilewright.kernels.plan import Kernel
from tilewright.kernels.repeat import groups

_SLACK = 1 << 20  # bytes


class Life(NamedTuple):
    """The first and the last kernel that touch a buffer. All the kernels of a Repeat count as touching it."""

    first: int
    last: int


def lives(kernels: Sequence[Kernel], others: Collection[Buffer]) -> dict[Buffer, Life]:
    """Of each buffer that is not among `others`, in order of first use."""
    found: dict[Buffer, Life] = {}
    for group in groups(kernels):
        for buffer in (buffer for number in group for buffer in kernels[number].buffers()):
            if buffer not in others:
                found[buffer] = Life(found[buffer].first if buffer in found else group[0], group[-1])
    return found


def room_for(needed: int, had: int | None) -> int:
    """What a buffer of run-time size gets. While that stays the same nothing moves, so one that grows gets more."""
    if had is None or had > 2 * needed + _SLACK:
        return needed
    return had if needed <= had else needed + min(needed, _SLACK)


def place(buffers: Mapping[Buffer, Life], room: Mapping[Dim, int], start: int = 0) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset, which is the lowest that is free, and the end of the highest.

    `room` has the bytes for each size that is known only at run time.
    """
    offsets, end = {}, start
    alive: list[tuple[int, int, int]] = []  # start, stop, last kernel
    for buffer, life in buffers.items():
        alive = sorted(entry for entry in alive if entry[2] >= life.first)
        nbytes, offset = ceil_div(room.get(buffer.nbytes, buffer.nbytes), CACHE_LINE) * CACHE_LINE, start
        for low, high, _ in alive:
            if offset + nbytes <= low:
                break
            offset = max(offset, high)
        alive.append((offset, offset + nbytes, life.last))
        offsets[buffer], end = offset, max(end, offset + nbytes)
    return offsets, end
