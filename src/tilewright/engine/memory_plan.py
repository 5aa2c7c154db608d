"""Where each buffer of a plan lies. Scratch buffers that are never needed at the same time share memory."""

import bisect
import heapq
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from tilewright.core.arrays import CACHE_LINE
from tilewright.core.dims import Dim, ceil_div, evaluate, is_static
from tilewright.kernels.formula import Buffer
from tilewright.kernels.plan import FAULT, Kernel
from tilewright.kernels.repeat import groups
from tilewright.kernels.view import View

ABSOLUTE, SCRATCH, FIRST_ARGUMENT = 0, 1, 2  # slots in the table of base addresses that each call fills
FAULT_BYTES = 64  # at the start of the scratch memory
Places: TypeAlias = Mapping[Buffer, tuple[int, int]]  # each buffer's slot, and its offset from that slot's address


class MemoryPlan:
    """`arguments` come with each call, constants lie at `addresses`, and all other buffers are scratch memory."""

    def __init__(self, kernels: Sequence[Kernel], arguments: Sequence[View], addresses: Mapping[Buffer, int]) -> None:
        written = {buffer for kernel in kernels for buffer in kernel.writes()}
        self.is_written = [view.buffer in written for view in arguments]
        self._fixed = {FAULT: (SCRATCH, 0)}
        self._fixed |= {view.buffer: (FIRST_ARGUMENT + number, 0) for number, view in enumerate(arguments)}
        self._fixed |= {buffer: (ABSOLUTE, address) for buffer, address in addresses.items()}
        self.private_slot = FIRST_ARGUMENT + len(arguments)  # which only the steps of a Repeat fill
        for private in {kernel.repeat.private for kernel in kernels if kernel.repeat}:
            offsets = itertools.accumulate((whole_lines(buffer.nbytes) for buffer in private), initial=0)
            self._fixed |= {buffer: (self.private_slot, offset) for buffer, offset in zip(private, offsets)}
        # Each scratch buffer's first and last kernel, in order of first use. A Repeat's kernels all count as users.
        self.live_ranges: dict[Buffer, tuple[int, int]] = {}
        for group in groups(kernels):
            for buffer in (b for number in group for b in kernels[number].buffers() if b not in self._fixed):
                self.live_ranges[buffer] = self.live_ranges.get(buffer, group)[0], group[-1]
        self.open_sizes = {buffer.nbytes for buffer in self.live_ranges if not is_static(buffer.nbytes)}

    def places(self, room: Mapping[Dim, int]) -> tuple[Places, int]:
        """Gives each scratch buffer the lowest offset that is free, and also returns the bytes that they span.

        `room` has the bytes for each of `open_sizes`.
        """
        places, end = dict(self._fixed), FAULT_BYTES
        edges = [FAULT_BYTES]  # where the free gaps start and stop, in turn. The last never stops.
        live: list[tuple[int, int, int]] = []  # a heap of (last kernel, start, stop)
        for buffer, (first, last) in self.live_ranges.items():
            while live and live[0][0] < first:
                _toggle(edges, heapq.heappop(live)[1:])
            nbytes = whole_lines(room.get(buffer.nbytes, buffer.nbytes))
            fitting = (low for low, high in zip(edges[::2], edges[1::2]) if high - low >= nbytes)
            start = next(fitting, edges[-1]) if nbytes else FAULT_BYTES
            _toggle(edges, (start, start + nbytes))
            heapq.heappush(live, (last, start, start + nbytes))
            places[buffer], end = (SCRATCH, start), max(end, start + nbytes)
        return places, end


def whole_lines(nbytes: Dim) -> int:
    return int(ceil_div(max(evaluate(nbytes), 0), CACHE_LINE)) * CACHE_LINE


def _toggle(edges: list[int], span: Iterable[int]) -> None:
    """Takes a free span or frees a taken one. Where it ends on an edge, that edge goes."""
    for edge in span:
        place = bisect.bisect_left(edges, edge)
        if edges[place : place + 1] == [edge]:
            del edges[place]
        else:
            edges.insert(place, edge)
