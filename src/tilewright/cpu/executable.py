"""Kernels with their machine code, as an image."""

from collections.abc import Iterator, Mapping, Sequence

from tilewright.core.arrays import Array
from tilewright.core.dims import Sizes
from tilewright.cpu.assembly import assembled
from tilewright.cpu.attention.launch import AttentionBackwardLaunch, AttentionLaunch
from tilewright.cpu.attention.schedule import with_split_kv
from tilewright.cpu.codegen import jit
from tilewright.cpu.codegen.launch import Launch
from tilewright.cpu.gemm import prepack
from tilewright.cpu.gemm.launch import ContractLaunch, NextWeights, next_weights
from tilewright.cpu.loops.launch import NestLaunch, WindowLaunch
from tilewright.cpu.runtime import native
from tilewright.cpu.runtime.threads import get_num_threads
from tilewright.cpu.serial.launch import SerialLaunch
from tilewright.cpu.serial.schedule import with_arrays_in_threads
from tilewright.cpu.target.isa import Isa
from tilewright.engine import progress
from tilewright.engine.machine import Conditions, KernelInfo
from tilewright.engine.memory_plan import MemoryPlan
from tilewright.kernels.attention import Attention, AttentionBackward
from tilewright.kernels.control import Marker
from tilewright.kernels.formula import Buffer
from tilewright.kernels.plan import Contract, Kernel, Window
from tilewright.kernels.repeat import gathered
from tilewright.kernels.serial import Serial
from tilewright.kernels.view import View


def with_prepack(kernel: Kernel, isa: Isa) -> list[Kernel]:
    if isinstance(kernel, Contract):
        return prepack.with_prepack(kernel, isa)
    if isinstance(kernel, Serial):
        return [with_arrays_in_threads(kernel)]
    return with_split_kv(kernel) if isinstance(kernel, Attention) else [kernel]


def launch(kernel: Kernel, isa: Isa, following: NextWeights | None = None) -> Launch:
    if isinstance(kernel, Attention):
        return AttentionLaunch(kernel, isa)
    if isinstance(kernel, AttentionBackward):
        return AttentionBackwardLaunch(kernel, isa)
    if isinstance(kernel, Contract):
        return ContractLaunch(kernel, isa, following)
    isa = isa.keeping_subnormals()
    if isinstance(kernel, Serial):
        return SerialLaunch(kernel, isa)
    return (isinstance(kernel, Window) and WindowLaunch.of(kernel, isa)) or NestLaunch(kernel, isa)


class Executable:
    def __init__(
        self,
        kernels: Sequence[Kernel],
        arguments: Sequence[View],
        resident: Mapping[Buffer, Array],
        conditions: Conditions,
        isa: Isa,
    ) -> None:
        self.kernels, self.resident, self._conditions, self._isa = gathered(kernels), resident, conditions, isa
        self.memory, self.launches = MemoryPlan(self.kernels, arguments, resident), dict[int, Launch]()
        self._compiled = jit.compiled(self._codes(isa), get_num_threads())
        self._compiled.pop(native.ENTRY, None)
        self.assemble()

    def assemble(self) -> None:
        """Again, whenever a launch has changed."""
        parts = self.kernels, self.launches, self._compiled, self.memory, self.resident, self._conditions
        self.image = assembled(*parts, self._isa)
        self.symbols = self.image.symbols

    def kernel_infos(self) -> tuple[KernelInfo, ...]:
        codes = {number: [*dict.fromkeys(launch.codes)] for number, launch in self.launches.items()}
        isas = {number: own[0].isa.name for number, own in codes.items()}
        return tuple(
            KernelInfo(kernel.name, kernel.ops, isas.get(number, ""), codes.get(number, []), jit.assembly)
            for number, kernel in enumerate(self.kernels)
        )

    def bind(self, sizes: Sizes, threads: int) -> native.Bound:
        return self.image.bind(sizes, threads)

    def solve(self, inputs: Sequence[object]) -> tuple[int, ...] | None:
        return self.image.solve(inputs)

    def _codes(self, isa: Isa) -> Iterator[jit.Code]:
        """It chooses each schedule as it goes, while LLVM compiles the kernels before."""
        if not native.loaded:
            yield native.ENTRY
        following = next_weights(self.kernels, self.resident)
        for number, kernel in enumerate(progress.each("scheduling kernels", self.kernels)):
            if not isinstance(kernel, Marker):
                self.launches[number] = own = launch(kernel, isa, following.get(number))
                yield from (own.binder, *own.codes)
