"""Kernels with their machine code, ready to be bound to sizes."""

from collections.abc import Mapping, Sequence

import numpy as np

from tilewright import cpu
from tilewright.compiler import scratch
from tilewright.core.arrays import Array, address_of
from tilewright.core.dims import Sizes, evaluate
from tilewright.cpu.isa import Isa
from tilewright.cpu.native import FAULT_BYTES, Bound, Parameter
from tilewright.cpu.record import ABSOLUTE, FIRST_ARGUMENT, SCRATCH, Call, Places
from tilewright.kernels.formula import Buffer
from tilewright.kernels.plan import FAULT, Kernel
from tilewright.kernels.repeat import STEP, gathered, groups, moves_evenly
from tilewright.kernels.view import View


class Executable:
    """`arguments` come with each call, `resident` buffers are kept here, and all others are scratch memory."""

    def __init__(
        self, kernels: Sequence[Kernel], arguments: Sequence[View], resident: Mapping[Buffer, Array], isa: Isa
    ) -> None:
        kernels = gathered(kernels)
        self.kernels, self.arguments, self.resident = kernels, arguments, resident
        self.launches = [cpu.launch(kernel, isa) for kernel in kernels]
        written = {buffer for kernel in kernels for buffer in kernel.writes()}
        self.is_written = [view.buffer in written for view in arguments]
        self._places = {FAULT: (SCRATCH, 0)}
        self._places |= {view.buffer: (FIRST_ARGUMENT + number, 0) for number, view in enumerate(arguments)}
        self._places |= {buffer: (ABSOLUTE, address_of(data)) for buffer, data in resident.items()}
        self._lives = scratch.lives(kernels, self._places)

    def bind(self, sizes: Sizes, threads: int) -> Bound:
        offsets, end = scratch.place(self._lives, sizes, FAULT_BYTES)
        places = self._places | {buffer: (SCRATCH, offset) for buffer, offset in offsets.items()}
        calls: list[Call] = []
        numbers: list[int] = []
        for group in groups(self.kernels):
            if repeat := self.kernels[group[0]].repeat:
                count = evaluate(repeat.count, sizes)
                each = [self._at_each_step(number, count, sizes, places, threads) for number in group]
                calls += [call for step in zip(*each) for call in step]
                numbers += [*group] * count
            else:
                calls.append(self.launches[group[0]].call(sizes, places, threads))
                numbers += group
        parameters = [Parameter(view.desc.at(sizes), flag) for view, flag in zip(self.arguments, self.is_written)]
        return Bound(calls, parameters, end, threads, [kernel.fault for kernel in self.kernels], numbers)

    def _at_each_step(self, number: int, count: int, sizes: Sizes, places: Places, threads: int) -> list[Call]:
        def call(step: int) -> Call:
            return self.launches[number].call({**sizes, STEP: step}, places, threads)

        if count <= 2 or not moves_evenly(self.kernels[number]):
            return list(map(call, range(count)))
        function, tasks, first, cycles = call(0)  # two records give all the others
        start, second = np.array([first, call(1).record], np.int64)
        return [Call(function, tasks, record, cycles) for record in start + np.outer(range(count), second - start)]
