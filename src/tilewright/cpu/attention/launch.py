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
        self.addresses, loaded = [0] * (3 * self.schedule.gemms[0].tile.mr), iter(self.micro_kernels)
        for rows in self.schedule.tile_rows:
            self.addresses[3 * rows - 3 : 3 * rows] = (next(loaded).address for _ in range(3))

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
