"""The engine's entry point for a Serial, and its binder, which cuts the points into runs."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewright.core.dims import ceil_div, product
from tilewright.core.dtypes import F64
from tilewright.cpu.codegen import jit
from tilewright.cpu.codegen.args import TASK_CYCLES, Fields
from tilewright.cpu.codegen.binder import Binder, Dispatch, Heap, baseline, real, rounded_up
from tilewright.cpu.codegen.bytecode import Operand
from tilewright.cpu.codegen.emitter import Emitter
from tilewright.cpu.codegen.launch import Placing
from tilewright.cpu.codegen.value import Value
from tilewright.cpu.serial.emit import Points
from tilewright.cpu.serial.schedule import choose, most_tasks
from tilewright.cpu.target.isa import Isa
from tilewright.kernels.serial import Serial

_POINT_CYCLES = 10.0  # to find a point's indices and addresses
_LONG_POINT = 50 * TASK_CYCLES  # its private arrays may not fit a thread's memory, and each task then touches new pages
_FEW_TASKS = 4  # for each thread, where points are that long


class SerialProblem(NamedTuple):
    function: Any
    threads: Any
    points: Any
    most_tasks: Any
    length: Any
    cycles_per_element: Any


@dataclass(frozen=True)
class SerialBinder(Binder):
    header = Points

    def bind(self, e: Emitter, parameters: Value, heap: Heap) -> tuple[Dispatch, Points[Value]]:
        p = e.load_words(SerialProblem, parameters)
        e.leave_if(p.points <= 0, 0)
        cycles = real(p.points) * (real(p.length.maximum(0)) * p.cycles_per_element.bitcast(F64) + _POINT_CYCLES)
        tasks_each = rounded_up(cycles / real(p.threads * TASK_CYCLES))
        tasks_each = (cycles > real(p.points) * _LONG_POINT).select(_FEW_TASKS, tasks_each)
        per_task = ceil_div(p.points, (tasks_each * p.threads).minimum(p.most_tasks))
        return Dispatch(ceil_div(p.points, per_task), cycles, p.function), Points(per_task, p.points)


class SerialLaunch:
    """For a kernel that has been through `with_arrays_in_threads`."""

    def __init__(self, kernel: Serial, isa: Isa) -> None:
        self.schedule, self.fields = choose(kernel, isa), Fields(kernel.ordered())
        self.binder = SerialBinder(baseline(isa.triple))
        self.codes: list[jit.Code] = [self.schedule.emit(self.fields)]

    def step(self, placing: Placing) -> tuple[SerialProblem, list[Operand]]:
        *kept, length = (kernel := self.schedule.kernel).sizes
        work = product(kept), most_tasks(kernel), length, float(kernel.cycles)
        return SerialProblem(self.codes[0], placing.threads, *work), placing.filled(self.fields)
