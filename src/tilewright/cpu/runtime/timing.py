"""Timing a run from inside, as generated code. The runner calls it only for a table that has a `Log`."""

from typing import Any, NamedTuple

from tilewright.core.dtypes import F64, S32, S64
from tilewright.cpu.codegen.args import KERNEL_TYPES
from tilewright.cpu.codegen.binder import real
from tilewright.cpu.codegen.emitter import Emitter, words_in
from tilewright.cpu.codegen.value import POINTER, Value
from tilewright.cpu.runtime.binding import STEP_BYTES
from tilewright.cpu.runtime.table import Step, offset_of
from tilewright.engine.machine import DEFERRED, WHOLE


class Log(NamedTuple):
    """Of one run. Its Entries follow."""

    clock_gettime: Any
    clock: Any
    totals: Any  # the address of each kernel's nanoseconds, as f64
    has_tasks: Any  # whether each task gets an entry, besides each stretch of a step
    capacity: Any
    count: Any = 0  # those beyond the capacity too
    step: Any = 0  # the one that is running
    start: Any = 0


class Entry(NamedTuple):
    kernel: Any
    task: Any  # or WHOLE, or DEFERRED
    local: Any  # the thread's own memory, which tells it from the others
    start: Any
    end: Any
    tasks: Any = 0  # these three are of a whole stretch
    threads: Any = 0
    cycles: Any = 0


def emit_timing(e: Emitter) -> None:
    """Defines `step_begins(log, step)`, `step_ends(log, tasks)`, and the kernel `timed`, whose args are the log."""
    with e.function("now", POINTER, returns=S64) as (pointer,):
        log, time = e.load_words(Log, pointer), e.stack(16)
        e.call(log.clock_gettime.to(POINTER), log.clock.to(S32), time, returns=S32)
        e.leave(e.load(time) * 10**9 + e.load(time.at(8)))
    with e.function("step_begins", POINTER, POINTER) as (pointer, at):
        e.store_words(pointer.at(offset_of(Log, "step")), [at, e.call("now", pointer, returns=S64)])
    with e.function("timed", *KERNEL_TYPES) as (pointer, bases, local, task):
        log = e.load_words(Log, pointer)
        step, start = e.load_words(Step, at := log.step.to(POINTER)), [e.constant(0)]
        with e.when(log.has_tasks.ne(0), start):
            start[0] = e.call("now", pointer, returns=S64)
        e.call(step.function.to(POINTER), at.at(STEP_BYTES), bases, local, task)
        with e.when(log.has_tasks.ne(0)):
            _note(e, pointer, Entry(step.kernel, task, local, start[0], e.call("now", pointer, returns=S64)))
    with e.function("step_ends", POINTER, S64) as (pointer, tasks):
        end, log = e.call("now", pointer, returns=S64), e.load_words(Log, pointer)
        step = e.load_words(Step, log.step.to(POINTER))
        cycles = step.cycles.bitcast(F64) * real(tasks) / real(step.tasks)
        kind = step.function.eq(0).select(DEFERRED, e.constant(WHOLE))
        _note(e, pointer, Entry(step.kernel, kind, 0, log.start, end, tasks, step.threads, cycles))
        _add_time(e, log, step, real(end - log.start))


def _note(e: Emitter, pointer: Value, entry: Entry) -> None:
    number = e.effect(f"atomicrmw add {pointer.at(offset_of(Log, 'count'))}, i64 1 monotonic", S64)
    with e.when(number < e.load_words(Log, pointer).capacity):
        e.store_words(pointer.at(8 * words_in(Log)).at(number * (8 * words_in(Entry))), entry)


def _add_time(e: Emitter, log: Log, step: Step, spent: Value) -> None:
    """Kernels that run as one are told apart by estimate alone."""

    def add(kernel: Value, share: Value) -> None:
        e.store(total := log.totals.to(POINTER).at(kernel * 8), e.load(total, F64) + share)

    is_together = step.function.eq(e.symbol("run_together").to(S64))
    with e.when(~is_together):
        add(step.kernel, spent)
    with e.when(is_together):
        first, whole = e.load(e.load(log.step.to(POINTER).at(STEP_BYTES + 8), POINTER)), None
        for _ in range(2):  # the sum of their cycles, and then each one's share
            state = [first, e.constant(0, F64)]
            with e.loop_while(lambda: state[0].ne(0), state):  # noqa: B023
                part = e.load_words(Step, state[0].to(POINTER))
                state[:] = part.next, state[1] + (cycles := part.cycles.bitcast(F64) + 1)
                if whole is not None:
                    add(part.kernel, spent * cycles / whole)
            whole = state[1]
