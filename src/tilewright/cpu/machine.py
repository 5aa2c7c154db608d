"""The CPU, as the compiler sees it."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from tilewright.core import verbose
from tilewright.core.arrays import aligned_bytes
from tilewright.core.devices import HOST
from tilewright.cpu import facts, tuning
from tilewright.cpu.attention.schedule import with_split_kv
from tilewright.cpu.codegen import jit
from tilewright.cpu.executable import Executable
from tilewright.cpu.gemm import prepack
from tilewright.cpu.runtime.allocation import allocator
from tilewright.cpu.runtime.threads import get_num_threads
from tilewright.cpu.target.isa import Isa, current
from tilewright.engine.machine import NO_CONDITIONS, Conditions, Tuning
from tilewright.kernels.attention import Attention
from tilewright.kernels.formula import Buffer
from tilewright.kernels.plan import Contract, Kernel
from tilewright.kernels.view import View

verbose.facts.append(facts.log_head)


class CpuMachine:
    device, statistics = HOST, jit.statistics
    empty, allocator, threads = staticmethod(aligned_bytes), staticmethod(allocator), staticmethod(get_num_threads)

    def __init__(self, isa: Isa) -> None:
        self.isa, self.target_info = isa, prepack.target_info(isa)

    def with_prepack(self, kernel: Kernel) -> list[Kernel]:
        if isinstance(kernel, Contract):
            return prepack.with_prepack(kernel, self.isa)
        return with_split_kv(kernel) if isinstance(kernel, Attention) else [kernel]

    def executable(
        self,
        kernels: Sequence[Kernel],
        arguments: Sequence[View],
        resident: Mapping[Buffer, Any],
        conditions: Conditions = NO_CONDITIONS,
        tune: Tuning = "none",
    ) -> Executable:
        executable = Executable(kernels, arguments, resident, conditions, self.isa)
        if tune == "all":
            tuning.tune(executable)
        return executable


_machines = functools.cache(CpuMachine)


def machine_of(device: str) -> CpuMachine:
    return _machines(current())
