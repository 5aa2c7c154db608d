"""The CPU, as the compiler sees it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.compiler import cpu_tuning
from tilewright.compiler.binding import allocator
from tilewright.compiler.executable import Executable
from tilewright.compiler.machine import Tuning
from tilewright.core.arrays import aligned_bytes
from tilewright.core.devices import HOST
from tilewright.cpu import packing
from tilewright.cpu.isa import Isa
from tilewright.kernels.formula import Buffer
from tilewright.kernels.plan import Kernel, Wishes
from tilewright.kernels.view import View


@dataclass(frozen=True)
class CpuMachine:
    isa: Isa

    device = HOST
    empty, allocator = staticmethod(aligned_bytes), staticmethod(allocator)

    @property
    def wishes(self) -> Wishes:
        return packing.wishes(self.isa)

    def with_packing(self, kernel: Kernel) -> list[Kernel]:
        return packing.with_packing(kernel, self.isa)

    def executable(
        self,
        kernels: Sequence[Kernel],
        arguments: Sequence[View],
        resident: Mapping[Buffer, Any],
        scalars: Collection[Buffer] = (),
        tune: Tuning = "none",
    ) -> Executable:
        executable = Executable(kernels, arguments, resident, self.isa)
        if tune == "all":
            cpu_tuning.tune(executable)
        return executable
