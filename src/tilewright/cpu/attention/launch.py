"""Compiles an attention kernel's schedule, and fills in its args."""

from tilewright.core.dims import Sizes
from tilewright.cpu.attention.forward import Header
from tilewright.cpu.attention.schedule import BackwardSchedule, ForwardSchedule
from tilewright.cpu.codegen import jit
from tilewright.cpu.codegen.args import Dispatch, Fields
from tilewright.cpu.target import host
from tilewright.cpu.target.isa import Isa
from tilewright.engine.memory_plan import Places
from tilewright.kernels.attention import Attention, AttentionBackward


class AttentionLaunch:
    def __init__(self, kernel: Attention, isa: Isa) -> None:
        self.schedule, self.fields = ForwardSchedule.choose(kernel, isa, host.caches()), Fields(kernel.writes())
        self.codes = self.schedule.emit(self.fields)
        self.driver, *self.micro_kernels = map(jit.load, self.codes)
        self.addresses = [0] * (2 * self.schedule.gemms[0].tile.mr)
        for rows, qk, pv in zip(self.schedule.tile_rows, self.micro_kernels[::2], self.micro_kernels[1::2]):
            self.addresses[2 * rows - 2 : 2 * rows] = qk.address, pv.address

    def call(self, sizes: Sizes, places: Places, threads: int) -> Dispatch:
        header, tasks, cycles = self.schedule.bind(sizes, threads, 8 * (len(Header._fields) + self.fields.count))
        args = [*header, *self.fields.filled(sizes, places), *self.addresses] if tasks else []
        return Dispatch(self.driver, tasks, args, cycles)


class AttentionBackwardLaunch:
    def __init__(self, kernel: AttentionBackward, isa: Isa) -> None:
        self.schedule, self.fields = BackwardSchedule.choose(kernel, isa, host.caches()), Fields(kernel.writes())
        self.codes = self.schedule.emit(self.fields)
        self.driver, *self.micro_kernels = map(jit.load, self.codes)
        self.addresses = [loaded.address for loaded in self.micro_kernels]

    def call(self, sizes: Sizes, places: Places, threads: int) -> Dispatch:
        header, tasks, cycles = self.schedule.bind(sizes, threads, self.addresses)
        return Dispatch(self.driver, tasks, [*header, *self.fields.filled(sizes, places)], cycles)
