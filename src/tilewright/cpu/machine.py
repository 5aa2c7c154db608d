"""The CPU, as the compiler sees it. The code generators load late, since a stored program needs none."""

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import llvmlite

from tilewright.core import verbose
from tilewright.core.devices import HOST
from tilewright.core.locks import cached_property, importing
from tilewright.cpu import facts
from tilewright.cpu.codegen import jit
from tilewright.cpu.runtime.allocation import allocator, constants
from tilewright.cpu.runtime.threads import get_num_threads
from tilewright.cpu.target import host
from tilewright.cpu.target.isa import Isa, current, emulated, runs_here
from tilewright.engine.machine import NO_CONDITIONS, Conditions, Tuning
from tilewright.kernels.formula import Buffer
from tilewright.kernels.plan import Kernel, TargetInfo
from tilewright.kernels.view import View

if TYPE_CHECKING:
    from tilewright.cpu.executable import Executable

verbose.facts.append(facts.log_head)


class CpuMachine:
    device, statistics = HOST, jit.statistics
    constants, allocator, threads = staticmethod(constants), staticmethod(allocator), staticmethod(get_num_threads)

    def __init__(self, isa: Isa) -> None:
        self.isa = isa

    @cached_property
    def target_info(self) -> TargetInfo:
        with importing:
            from tilewright.cpu.gemm.prepack import target_info
        return target_info(self.isa)

    @property
    def cache_key(self) -> object:
        return self.isa, host.caches(), host.system.cores(), llvmlite.__version__

    @property
    def folding(self) -> "CpuMachine":
        is_runnable = self.isa == current() or (runs_here(self.isa) and not self.isa.tile_dots)
        return self if is_runnable else _machines(emulated(self.isa))

    def with_prepack(self, kernel: Kernel) -> list[Kernel]:
        with importing:
            from tilewright.cpu.executable import with_prepack
        return with_prepack(kernel, self.isa)

    def executable(
        self,
        kernels: Sequence[Kernel],
        arguments: Sequence[View],
        resident: Mapping[Buffer, Any],
        conditions: Conditions = NO_CONDITIONS,
        tune: Tuning = "none",
    ) -> "Executable":
        with importing:
            from tilewright.cpu import tuning
            from tilewright.cpu.executable import Executable
        executable = Executable(kernels, arguments, resident, conditions, self.isa)
        if tune == "all":
            tuning.tune(executable)
        return executable


_machines = functools.cache(CpuMachine)


def machine_of(device: str) -> CpuMachine:
    return _machines(current())
