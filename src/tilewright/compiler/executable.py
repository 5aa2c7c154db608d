"""Kernels with their machine code, ready to be bound to sizes."""

from collections.abc import Mapping, Sequence

from tilewright import cpu
from tilewright.compiler import scratch
from tilewright.core.arrays import Array, address_of
from tilewright.core.dims import Sizes
from tilewright.cpu.isa import Isa
from tilewright.cpu.native import FAULT_BYTES, Bound, Parameter
from tilewright.cpu.record import ABSOLUTE, FIRST_ARGUMENT, SCRATCH
from tilewright.kernels.formula import Buffer
from tilewright.kernels.plan import FAULT, Kernel
from tilewright.kernels.view import View


class Executable:
    """`arguments` come with each call, `resident` buffers are kept here, and all others are scratch memory."""

    def __init__(
        self, kernels: Sequence[Kernel], arguments: Sequence[View], resident: Mapping[Buffer, Array], isa: Isa
    ) -> None:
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
        calls = [launch.call(sizes, places, threads) for launch in self.launches]
        parameters = [Parameter(view.desc.at(sizes), flag) for view, flag in zip(self.arguments, self.is_written)]
        return Bound(calls, parameters, end, threads, [kernel.fault for kernel in self.kernels])
