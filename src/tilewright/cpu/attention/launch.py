"""The engine's entry points for both attention kernels."""

from tilewright.cpu.attention.schedule import BackwardSchedule, ForwardSchedule
from tilewright.cpu.attention.tasks import BackwardBinder, ForwardBinder, Problem
from tilewright.cpu.codegen.args import Fields
from tilewright.cpu.codegen.binder import baseline
from tilewright.cpu.codegen.bytecode import Operand
from tilewright.cpu.codegen.launch import Placing
from tilewright.cpu.target import host
from tilewright.cpu.target.isa import Isa
from tilewright.kernels.attention import Attention, AttentionBackward


class AttentionLaunch:
    def __init__(self, kernel: Attention, isa: Isa) -> None:
        self.schedule, self.fields = ForwardSchedule.choose(kernel, isa, host.caches()), Fields(kernel.writes())
        self.binder = ForwardBinder(baseline(isa.triple), self.schedule.gemms, self.schedule.numerics)
        self.codes = self.schedule.emit(self.fields)

    def step(self, placing: Placing) -> tuple[Problem, list[Operand]]:
        table: list[Operand] = [0] * (3 * self.schedule.gemms[0].tile.mr)
        for number, rows in enumerate(self.schedule.tile_rows):
            table[3 * rows - 3 : 3 * rows] = self.codes[1 + 3 * number :][:3]
        return Problem(self.codes[0], placing.threads, *self.schedule.sizes, tuple(table)), placing.filled(self.fields)


class AttentionBackwardLaunch:
    def __init__(self, kernel: AttentionBackward, isa: Isa) -> None:
        self.schedule, self.fields = BackwardSchedule.choose(kernel, isa, host.caches()), Fields(kernel.writes())
        self.binder = BackwardBinder(baseline(isa.triple), self.schedule.gemms, self.schedule.numerics)
        self.codes = self.schedule.emit(self.fields)

    def step(self, placing: Placing) -> tuple[Problem, list[Operand]]:
        (driver, *micro_kernels), schedule = self.codes, self.schedule
        work = schedule.has_row_work, schedule.has_key_work
        problem = Problem(driver, placing.threads, *schedule.sizes, tuple(micro_kernels), *work)
        return problem, placing.filled(self.fields)
