"""Compiles a loop nest's or a window's schedule, and fills in its args."""

from tilewright.core.dims import Sizes, ceil_div
from tilewright.cpu.codegen import jit
from tilewright.cpu.codegen.args import Dispatch, Fields
from tilewright.cpu.loops import nest_schedule, window_schedule
from tilewright.cpu.target import host
from tilewright.cpu.target.isa import Isa
from tilewright.engine.memory_plan import Places
from tilewright.kernels.plan import Kernel, Window


class _Launch:
    def __init__(self, schedule: nest_schedule.NestSchedule | window_schedule.WindowSchedule) -> None:
        self.schedule, self.fields = schedule, Fields(schedule.kernel.writes())
        self.codes: list[jit.Code] = [schedule.emit(self.fields)]
        self.function = jit.load(self.codes[0])

    def call(self, sizes: Sizes, places: Places, threads: int) -> Dispatch:
        header, cycles = self.schedule.bind(sizes, threads)
        args = [*header, *self.fields.filled(sizes, places)]
        return Dispatch(self.function, ceil_div(header.blocks, header.per_task), args, cycles)


class NestLaunch(_Launch):
    def __init__(self, kernel: Kernel, isa: Isa) -> None:
        super().__init__(nest_schedule.choose(kernel, isa, host.caches()))


class WindowLaunch(_Launch):
    @staticmethod
    def of(kernel: Window, isa: Isa) -> "WindowLaunch | None":
        schedule = window_schedule.choose(kernel, isa)
        return WindowLaunch(schedule) if schedule else None
