"""The CPU, as the compiler sees it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.compiler.call.binding import allocator
from tilewright.core import verbose
from tilewright.core.arrays import aligned_bytes
from tilewright.core.devices import HOST
from tilewright.cpu import facts, tuning
from tilewright.cpu.attention.schedule import with_split_kv
from tilewright.cpu.executable import Executable
from tilewright.cpu.gemm import prepack
from tilewright.cpu.target.isa import Isa
from tilewright.engine.machine import Tuning
from tilewright.kernels.attention import Attention
from tilewright.kernels.formula import Buffer
from tilewright.kernels.plan import Contract, Kernel, TargetInfo
from tilewright.kernels.view import View

verbose.facts.append(facts.log_head)


@dataclass(frozen=True)
class CpuMachine:
    isa: Isa

    device = HOST
    empty, allocator = staticmethod(aligned_bytes), staticmethod(allocator)

    @property
    def target_info(self) -> TargetInfo:
        return prepack.target_info(self.isa)

    def with_packing(self, kernel: Kernel) -> list[Kernel]:
        if isinstance(kernel, Contract):
            return prepack.with_packing(kernel, self.isa)
        return with_split_kv(kernel) if isinstance(kernel, Attention) else [kernel]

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
            tuning.tune(executable)
        return executable
