"""Where each buffer of a plan lies. Scratch buffers that are never needed at the same time share memory."""

import bisect
import heapq
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from tilewright.core.arrays import CACHE_LINE
from tilewright.core.dims import Dim, ceil_div, evaluate
from tilewright.kernels.control import jumps, measured
from tilewright.kernels.formula import Buffer
from tilewright.kernels.plan import FAULT, RUN, Kernel
from tilewright.kernels.ranges import upper_bound
from tilewright.kernels.repeat import groups
from tilewright.kernels.view import View

ABSOLUTE, SCRATCH, FIRST_ARGUMENT = 0, 1, 2  # slots in the table of base addresses that each call fills
FAULT_BYTES = 64  # at the start of the scratch memory
RUN_AT = 32  # among those, and aligned as a GPU's kernels expect of any buffer
Places: TypeAlias = Mapping[Buffer, tuple[int, Any]]  # each buffer's slot, and its offset from that slot's address


class MemoryPlan:
    """`arguments` come with each call, `constants` lie where they are, and all other buffers are scratch memory."""

    def __init__(self, kernels: Sequence[Kernel], arguments: Sequence[View], constants: Collection[Buffer]) -> None:
        written = {buffer for kernel in kernels for buffer in kernel.writes()}
        self.arguments = arguments
        self.is_written = [view.buffer in written for view in arguments]
        self.counts_runs = RUN in written
        self._fixed = {FAULT: (SCRATCH, 0), RUN: (SCRATCH, RUN_AT)}
        self._fixed |= {view.buffer: (FIRST_ARGUMENT + number, 0) for number, view in enumerate(arguments)}
        self.private_slot = FIRST_ARGUMENT + len(arguments)  # which only the steps of a Repeat fill
        for private in {kernel.repeat.private for kernel in kernels if kernel.repeat}:
            offsets = itertools.accumulate((whole_lines(buffer.nbytes) for buffer in private), initial=0)
            self._fixed |= {buffer: (self.private_slot, offset) for buffer, offset in zip(private, offsets)}
        # Each scratch buffer's first and last kernel, in order of first use. A Repeat's kernels all count as users.
        self.live_ranges: dict[Buffer, tuple[int, int]] = {}
        for group in groups(kernels):
            used = (buffer for number in group for buffer in kernels[number].buffers())
            for buffer in (buffer for buffer in used if buffer not in self._fixed and buffer not in constants):
                self.live_ranges[buffer] = self.live_ranges.get(buffer, group)[0], group[-1]
        for end, start in jumps(kernels).items():
            for buffer in (buffer for kernel in kernels[start:end] for buffer in kernel.buffers()):
                first, last = self.live_ranges.get(buffer, (end, end))
                if first < start:  # the next turn of this loop needs it too
                    self.live_ranges[buffer] = first, max(last, end)
        self.measured = measured(kernels)
        self._below = self._stacked()

    def places(self, size: Callable[[Dim], Any], addresses: Mapping[Buffer, Any]) -> tuple[Places, Any]:
        """Also returns the bytes that the scratch buffers span.

        `size` gives a number, or whatever stands for one while a plan is assembled. `addresses` has the constants'.
        """
        places = self._fixed | {buffer: (ABSOLUTE, address) for buffer, address in addresses.items()}
        ends: dict[Buffer, Any] = {}
        for buffer, below in self._below.items():
            start = _greatest(FAULT_BYTES, *map(ends.__getitem__, below))
            places[buffer] = SCRATCH, start
            ends[buffer] = start + ceil_div(_greatest(0, size(self._room(buffer))), CACHE_LINE) * CACHE_LINE
        return places, _greatest(FAULT_BYTES, *ends.values())

    def _room(self, buffer: Buffer) -> Dim:
        return upper_bound(buffer.nbytes, self.measured)

    def _stacked(self) -> dict[Buffer, list[Buffer]]:
        """The neighbours that each buffer lies above, which come before it. That holds at every size.

        It is found at the size hints, where each buffer takes the lowest offset that is free.
        """
        below: dict[Buffer, list[Buffer]] = {}
        starts: dict[Buffer, int] = {}
        edges = [0]  # where the free gaps start and stop, in turn. The last never stops.
        live: list[tuple[int, int, int]] = []  # a heap of (last kernel, start, stop)
        stack: list[Buffer] = []  # the same buffers, from the lowest
        for buffer, (first, last) in self.live_ranges.items():
            while live and live[0][0] < first:
                _toggle(edges, span := heapq.heappop(live)[1:])
                del stack[bisect.bisect_left(stack, span[0], key=starts.__getitem__)]
            nbytes = max(whole_lines(self._room(buffer)), CACHE_LINE)
            fitting = (low for low, high in zip(edges[::2], edges[1::2]) if high - low >= nbytes)
            starts[buffer] = start = next(fitting, edges[-1])
            _toggle(edges, (start, start + nbytes))
            heapq.heappush(live, (last, start, start + nbytes))
            place = bisect.bisect_left(stack, start, key=starts.__getitem__)
            below[buffer] = stack[place - 1 : place] if place else []
            if place < len(stack):
                below[stack[place]].append(buffer)
            stack.insert(place, buffer)
        return {buffer: below[buffer] for buffer in sorted(below, key=starts.__getitem__)}


def _greatest(*numbers: Any) -> Any:
    greatest = max(number for number in numbers if isinstance(number, int))
    for number in dict.fromkeys(numbers):
        if not isinstance(number, int):
            greatest = number.maximum(greatest)
    return greatest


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
