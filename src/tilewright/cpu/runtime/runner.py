"""The native code that every image runs on, in Python's process and in an exported library alike.

A call is `solve`, `bind` if the sizes are new, `check`, `overlap` and `run`. Nothing is written before `run`.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from tilewright.core.dtypes import BOOL, S32, S64
from tilewright.cpu.codegen.args import THREAD_BYTES
from tilewright.cpu.codegen.binder import TOO_LARGE
from tilewright.cpu.codegen.emitter import Emitter, words_in
from tilewright.cpu.codegen.jit import Code
from tilewright.cpu.codegen.value import POINTER, Value
from tilewright.cpu.runtime.binding import DEFERRED_BYTES, STEP_BYTES, arguments_of, copied, emit_binding, sources_of
from tilewright.cpu.runtime.pool import Words, emit_pool
from tilewright.cpu.runtime.table import Argument, Operand, Part, Plan, Source, Step, Table, offset_of
from tilewright.cpu.runtime.timing import emit_timing
from tilewright.engine.machine import DONE
from tilewright.engine.memory_plan import ABSOLUTE, FIRST_ARGUMENT, RUN_AT, SCRATCH

STOPPED = -6
OPERAND_BYTES = 8 * words_in(Operand)


@dataclass(frozen=True)
class Runner(Code):
    """`solve`, `check` and `overlap` return 0, or the number from 1 of the operand that they refuse."""

    exports: ClassVar[tuple[str, ...]] = ("solve", "bind", "check", "overlap", "run", "stop")

    def emit(self, e: Emitter) -> None:
        for emit in (emit_pool, emit_binding, emit_timing, _solve, _check, _overlap, _run):
            emit(e)


def _solve(e: Emitter) -> None:
    """Reads the sizes from the first `count` operands. They go after the threads in `given`."""
    with e.function("solve", POINTER, POINTER, S64, POINTER, returns=S64) as (pointer, operands, count, given):
        plan = e.load_words(Plan, pointer)
        with e.loop(0, count) as number:
            wanted, got = e.load_words(Argument, arguments_of(pointer), number), e.load_words(Operand, operands, number)
            e.leave_if(got.dtype.ne(wanted.dtype) | got.ndim.ne(wanted.ndim), number + 1)
            with e.when(wanted.is_written.ne(0)):
                e.leave_if(_overlaps_itself(e, got), number + 1)
        with (
            e.loop(0, plan.sources) as number,
            e.when((source := e.load_words(Source, sources_of(pointer, plan), number)).part.ne(Part.CAPACITY)),
        ):
            e.leave_if(source.argument >= count, source.argument + 1)
            got = e.load_words(Operand, operands, source.argument)
            itemsize = e.load_words(Argument, arguments_of(pointer), source.argument).itemsize
            is_size, is_stride = source.part.eq(Part.SIZE), source.part.eq(Part.STRIDE)
            words = is_size.select(got.shape, is_stride.select(got.strides, got.data)).to(POINTER)
            e.leave_if(words.to(S64).eq(0), source.argument + 1)
            value = e.load(words.at(source.axis * 8))
            e.leave_if(is_size & (value < 0), source.argument + 1)
            elements = abs(value) // (itemsize // got.unit)
            e.store(given.at(number * 8 + 8), is_stride.select((value < 0).select(-elements, elements), value))
        e.leave(0)


def _axis(e: Emitter, operand: Operand, axis: Value) -> tuple[Value, Value]:
    """Its size, and its stride in bytes."""
    size, stride = (e.load(words.to(POINTER).at(axis * 8)) for words in (operand.shape, operand.strides))
    return size, stride * operand.unit


def _overlaps_itself(e: Emitter, operand: Operand) -> Value:
    """Whether some stride does not clear the axes inside it."""
    found = [e.constant(0, BOOL), e.constant(0, BOOL)]  # and whether it is empty
    with e.loop(0, operand.ndim, 1, found) as axis:
        (size, stride), reach = _axis(e, operand, axis), [e.constant(0)]
        with e.loop(0, operand.ndim, 1, reach) as other:
            count, step = _axis(e, operand, other)
            reach[0] += (other.ne(axis) & (abs(step) <= abs(stride))).select((count - 1) * abs(step), 0)
        found[:] = found[0] | (size > 1) & (abs(stride) <= reach[0]), found[1] | size.eq(0)
    return found[0] & ~found[1]


def _check(e: Emitter) -> None:
    """Compares the first `count` operands with what the table was bound for, and notes the addresses that they span."""
    with e.function("check", POINTER, POINTER, S64, returns=S64) as (pointer, operands, count):
        table = e.load_words(Table, pointer)
        plan = table.plan.to(POINTER)
        with e.loop(0, count) as number:
            wanted, got = e.load_words(Argument, arguments_of(plan), number), e.load_words(Operand, operands, number)
            e.leave_if(got.dtype.ne(wanted.dtype) | got.ndim.ne(wanted.ndim), number + 1)
            layout = e.load(table.layouts.to(POINTER).at(number * 8), POINTER).at(8)
            found = [got.data, got.data + wanted.itemsize, e.constant(0, BOOL), got.data.eq(0)]
            with e.loop(0, wanted.ndim, 1, found) as axis:
                (low, high, is_empty, is_unlike), (got_size, got_stride) = found, _axis(e, got, axis)
                size, stride = e.load(layout.at(axis * 16)), e.load(layout.at(axis * 16 + 8)) * wanted.itemsize
                e.leave_if(got_size.ne(size), number + 1)
                reach, is_unlike = (size - 1) * stride, is_unlike | (size > 1) & got_stride.ne(stride)
                found[:] = low + reach.minimum(0), high + reach.maximum(0), is_empty | size.eq(0), is_unlike
            low, high, is_empty, is_unlike = found
            e.leave_if(is_unlike & ~is_empty, number + 1)
            span = operands.at(number * OPERAND_BYTES).at(offset_of(Operand, "low"))
            e.store_words(span, [low, is_empty.select(low, high)])
        counts = e.load_words(Plan, plan)
        with e.loop(0, counts.sources) as number:
            source = e.load_words(Source, sources_of(plan, counts), number)
            with e.when(source.part.eq(Part.VALUE) & (source.argument < count)):
                value = e.load(e.load_words(Operand, operands, source.argument).data.to(POINTER))
                e.leave_if(value.ne(e.load(table.given.to(POINTER).at(number * 8 + 8))), source.argument + 1)
        e.leave(0)


def _overlap(e: Emitter) -> None:
    """Finds a written operand that shares addresses with another."""
    with e.function("overlap", POINTER, POINTER, returns=S64) as (plan, operands):
        count = e.load_words(Plan, plan).arguments
        with e.loop(0, count) as number, e.when(e.load_words(Argument, arguments_of(plan), number).is_written.ne(0)):
            written = e.load_words(Operand, operands, number)
            with e.loop(0, count) as place:
                other = e.load_words(Operand, operands, place)
                is_shared = written.low.maximum(other.low) < written.high.minimum(other.high)
                e.leave_if(place.ne(number) & is_shared, number + 1)
        e.leave(0)


def _run(e: Emitter) -> None:
    """Returns DONE, STOPPED if `should_stop(user)` has said so, TOO_LARGE, or the number from 1 of a kernel that found
    a fault.

    The arena has the caller's local memory, and then the table's scratch memory.
    """
    with e.function("run", *[POINTER] * 6, returns=S64) as (pointer, operands, arena, control, should_stop, user):
        table, fault = e.load_words(Table, pointer), arena.at(THREAD_BYTES)
        plan = e.load_words(Plan, table.plan.to(POINTER))
        bases = e.stack((plan.arguments + FIRST_ARGUMENT) * 8)
        e.store(bases.at(8 * ABSOLUTE), 0)
        e.store(bases.at(8 * SCRATCH), fault)
        with e.loop(0, plan.arguments) as number:
            e.store(bases.at((number + FIRST_ARGUMENT) * 8), e.load_words(Operand, operands, number).data)
        e.store(fault, e.constant(0, S32))
        with e.when(table.runs.ne(0)):
            runs = Words(e, table.runs.to(POINTER))
            e.store_words(fault.at(RUN_AT), [runs.update(0, "add", 1), runs[1], 0])
        frame = _Frame(e, fault.at(table.frame), plan)
        with e.when(table.frame.ne(0)):
            frame.open(table._replace(scratch=fault))
        log, is_timed = table.log.to(POINTER), table.log.ne(0)
        state = [table.first, e.constant(0)]  # and the cycles since the last look at whether to stop
        with e.loop_while(lambda: state[0].ne(0), state):
            step = e.load_words(Step, at := state[0].to(POINTER))
            state[0] = step.next
            with e.loop(0, step.tasks, step.stretch, state) as first:
                last, function = (first + step.stretch).minimum(step.tasks), step.function.to(POINTER)
                with e.when(is_timed):
                    e.call("step_begins", log, at)
                with e.when(step.function.eq(0), state):
                    state[0] = frame.follow(at.at(STEP_BYTES), step.next)
                with e.when(step.function.ne(0)):
                    kernel = is_timed.select(e.symbol("timed"), function), is_timed.select(log, at.at(STEP_BYTES))
                    e.call("share", control, *kernel, bases, arena, first, last, step.threads)
                    e.leave_if(e.load(fault, S32).ne(0), step.kernel + 1)
                with e.when(is_timed):
                    e.call("step_ends", log, last - first)
                state[1] += step.weight
                with e.when((state[1] > plan.signal_cycles) & should_stop.to(S64).ne(0), state):
                    e.leave_if(e.call(should_stop, user, returns=S64).ne(0), STOPPED)
                    state[1] = e.constant(0)
        e.leave(DONE)


class _Frame(NamedTuple):
    """A run's own table, since threads share the bound one: its head, a copy of the registers, and a heap."""

    e: Emitter
    head: Value
    plan: Plan

    @property
    def registers(self) -> Value:
        return self.head.at(8 * words_in(Table)).at(self.plan.literals * 8)

    @property
    def heap(self) -> Value:
        return self.registers.at(self.plan.registers * 8)

    def open(self, table: Table) -> None:
        self.e.store_words(self.head, table._replace(end=self.heap.at(DEFERRED_BYTES)))
        words = self.plan.literals + self.plan.registers
        copied(self.e, table.registers.to(POINTER), self.head.at(8 * words_in(Table)), words)

    def follow(self, args: Value, following: Value) -> Value:
        """Returns the next step. That is the first which the instructions make, where they jump, or `following`."""
        e, (free, first, link) = self.e, (self.head.at(offset_of(Table, name)) for name in ("free", "first", "link"))
        e.store(free, self.heap)
        e.store(link, first)
        code = e.load(args, POINTER), e.load(args.at(8), POINTER)
        status = e.call("follow", self.head, e.constant(0, POINTER), self.registers, *code, returns=S64)
        with e.when(status.ne(0)):
            table = e.load_words(Table, self.head)
            with e.when(table.wanted.ne(0) & table.runs.ne(0)):  # it starts again, with its number if it is the latest
                number = e.load(table.scratch.to(POINTER).at(RUN_AT))
                Words(e, table.runs.to(POINTER)).swap_if(0, number + 1, number)
            e.leave((status > 0).select(status, TOO_LARGE))
        e.store(e.load(link, POINTER), following)
        return e.load(first)
