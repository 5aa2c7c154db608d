"""What a kernel's binder makes of some sizes. Only the binder is compiled, for this machine."""

from dataclasses import replace
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from tilewright.core.arrays import words_at
from tilewright.cpu.assembly import assembled
from tilewright.cpu.codegen import jit
from tilewright.cpu.codegen.emitter import words_in
from tilewright.cpu.executable import launch
from tilewright.cpu.gemm.regions import KSegment, RegionHeader
from tilewright.cpu.runtime.table import Step
from tilewright.cpu.target import host
from tilewright.cpu.target.isa import PORTABLE
from tilewright.engine.machine import NO_CONDITIONS
from tilewright.engine.memory_plan import MemoryPlan


class Found(NamedTuple):
    header: Any
    tasks: int
    cycles: float
    bound: Any

    def regions(self, rank):
        """Of a Contract: each one's header, box and segments."""

        def structs(start, stop, words):
            return words_at(start, (stop - start) // 8).reshape(-1, words).tolist()

        for words in structs(self.header.regions, self.header.regions_end, words_in(RegionHeader) + 2 * rank):
            region, axes = RegionHeader(*words[:5]), np.reshape(words[5:], (-1, 2))
            segments = [KSegment(*each) for each in structs(region.segments, region.segments_end, 3)]
            yield region, [range(start, start + size) for start, size in axes], segments


class Launched:
    def __init__(self, kernel, isa, caches=host.Caches()):  # noqa: B008
        with mock.patch.object(host, "caches", lambda: caches):
            self.kernel, self.launch = kernel, launch(kernel, isa)
        self.schedule, self.launch.binder = self.launch.schedule, replace(self.launch.binder, isa=PORTABLE)

    def bind(self, sizes, threads):
        """None if there is no task."""
        binder, resident = self.launch.binder, dict.fromkeys(self.kernel.buffers(), np.zeros(0))
        compiled = dict.fromkeys([binder, *self.launch.codes], jit.compiled([binder])[binder])
        memory = MemoryPlan([self.kernel], [], resident)
        bound = assembled([self.kernel], {0: self.launch}, compiled, memory, resident, NO_CONDITIONS).bind(
            sizes, threads
        )
        for address, step in bound.steps():
            words = words_at(address + 8 * words_in(Step), words_in(binder.header)).tolist()
            return Found(binder.header(*words), step.tasks, step.cycles, bound)
        return None
