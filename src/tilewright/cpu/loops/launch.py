"""The engine's entry points for a loop nest and a window."""

from typing import Any

from tilewright.cpu.codegen import jit
from tilewright.cpu.codegen.args import Fields
from tilewright.cpu.codegen.binder import Binder, baseline
from tilewright.cpu.codegen.bytecode import Operand
from tilewright.cpu.codegen.launch import Placing
from tilewright.cpu.loops import nest_schedule, window_schedule
from tilewright.cpu.loops.tasks import NestBinder, WindowBinder
from tilewright.cpu.target import host
from tilewright.cpu.target.isa import Isa
from tilewright.kernels.plan import Kernel, Window


class _Launch:
    def __init__(self, schedule: nest_schedule.NestSchedule | window_schedule.WindowSchedule, binder: Binder) -> None:
        self.schedule, self.binder, self.fields = schedule, binder, Fields(schedule.kernel.writes())
        self.codes: list[jit.Code] = [schedule.emit(self.fields)]

    def step(self, placing: Placing) -> tuple[tuple[Any, ...], list[Operand]]:
        return self.schedule.problem(self.codes[0], placing.threads), placing.filled(self.fields)


class NestLaunch(_Launch):
    def __init__(self, kernel: Kernel, isa: Isa) -> None:
        super().__init__(nest_schedule.choose(kernel, isa, host.caches()), NestBinder(baseline(isa.triple)))


class WindowLaunch(_Launch):
    @staticmethod
    def of(kernel: Window, isa: Isa) -> "WindowLaunch | None":
        schedule = window_schedule.choose(kernel, isa)
        return WindowLaunch(schedule, WindowBinder(baseline(isa.triple))) if schedule else None
