"""Binding, as generated code: it follows a plan's bytecode, and leaves a table of steps."""

from collections.abc import Callable

from tilewright.core.dtypes import F64, S32, S64, DType
from tilewright.cpu.codegen.args import KERNEL_TYPES, LOCAL_BYTES, PARALLEL_CYCLES
from tilewright.cpu.codegen.binder import TOO_LARGE, Dispatch, Heap, real, rounded_down, rounded_up
from tilewright.cpu.codegen.bytecode import Op, Together
from tilewright.cpu.codegen.emitter import Emitter, words_in
from tilewright.cpu.codegen.value import POINTER, Value
from tilewright.cpu.runtime.table import Argument, Plan, Source, Step, Table, offset_of

_S128 = DType("s128", "signed", 128)
_STEP_CYCLES = 64  # that the runner takes for a step with no work
DEFERRED_BYTES = 4 << 20  # for the steps that deferred instructions make at one time
STEP_BYTES = 8 * words_in(Step)


def emit_binding(e: Emitter) -> None:
    """Defines `bind(plan, addresses, given, table, words)`.

    It returns 0, a binder's status, or the number from 1 of the requirement that the sizes fail.
    """
    _together(e)
    with e.function("follow", *[POINTER] * 5, returns=S64) as arguments:
        _Follower(e, *arguments).emit()
    with e.function("bind", *[POINTER] * 4, S64, returns=S64) as (pointer, addresses, given, table, words):
        plan, start, heap = e.load_words(Plan, pointer), table.to(S64), Heap(e, table)
        head = Table(*[0] * words_in(Table))._replace(free=start + 8 * words_in(Table), end=start + words * 8)
        e.store_words(table, head._replace(plan=pointer, link=table.at(offset_of(Table, "first"))))
        given = copied(e, given, heap.allocate(plan.sources + 1), plan.sources + 1)
        e.store(table.at(offset_of(Table, "given")), given)
        literals = sources_of(pointer, plan).at(plan.sources * (8 * words_in(Source)))
        registers = copied(e, literals, heap.allocate(plan.literals + plan.registers), plan.literals)
        e.store(table.at(offset_of(Table, "registers")), registers)
        code = literals.at(plan.literals * 8)
        parts = table, addresses, registers.at(plan.literals * 8), code, code.at(plan.code_words * 4)
        status, head = e.call("follow", *parts, returns=S64), e.load_words(Table, table)
        with e.when(head.frame.ne(0)):
            e.leave_if(head.scratch_bytes > 1 << 62, TOO_LARGE)
            nbytes = 8 * (words_in(Table) + plan.literals + plan.registers) + DEFERRED_BYTES
            e.store_words(table, head._replace(frame=head.scratch_bytes, scratch_bytes=head.scratch_bytes + nbytes))
        e.leave(status)


def arguments_of(plan: Value) -> Value:
    return plan.at(8 * words_in(Plan))


def sources_of(pointer: Value, plan: Plan) -> Value:
    return arguments_of(pointer).at(plan.arguments * (8 * words_in(Argument)))


def copied(e: Emitter, source: Value, target: Value, words: Value) -> Value:
    with e.loop(0, words * 8, 8) as at:
        e.store(target.at(at), e.load(source.at(at)))
    return target


def _together(e: Emitter) -> None:
    """The kernel of a Repeat whose steps are independent. A task runs all the kernels of one step, on one thread."""
    with e.function("run_together", *KERNEL_TYPES) as (args, bases, local, task):
        slot, firsts = e.field(args, 0), e.field(args, 1, POINTER)
        own = copied(e, bases, e.stack(slot * 8 + 8), slot)
        e.store(own.at(slot * 8), local.at(LOCAL_BYTES))
        cursor = [e.load(firsts.at(task * 8))]
        with e.loop_while(lambda: cursor[0].ne(0), cursor):
            step = e.load_words(Step, pointer := cursor[0].to(POINTER))
            with e.loop(0, step.tasks) as part:
                e.call(step.function.to(POINTER), pointer.at(STEP_BYTES), own, local, part)
            cursor[0] = step.next


class _Follower:
    """`follow` runs the instructions from `start` to `stop`. It calls itself for the body of a Together."""

    def __init__(self, e: Emitter, table: Value, addresses: Value, registers: Value, start: Value, stop: Value) -> None:
        self.e, self.table, self.addresses, self.registers = e, table, addresses, registers
        self.start, self.stop, self.heap = start, stop, Heap(e, table)
        self.given = self._head("given").to(POINTER)

    def emit(self) -> None:
        e, cursor = self.e, [self.start]
        handlers: dict[Op, Callable[[], Value | int]] = {
            Op.STEP: self._step,
            Op.LIST: self._list,
            Op.BIND: self._bind,
            Op.TOGETHER: self._together,
            Op.DEFER: self._defer,
        }
        with e.loop_while(lambda: cursor[0].to(S64) < self.stop.to(S64), cursor):
            self.at = cursor[0]
            op = self._number(0)
            with e.when(op <= Op.DIVIDE, cursor):
                cursor[0] = self.at.at(4 * self._arithmetic(op))
            with e.when(op > Op.DIVIDE, cursor):
                cursor[0] = self.at.at(4 * self._simple(op))
                for own, handle in handlers.items():
                    with e.when(op.eq(own), cursor):
                        cursor[0] = self.at.at(handle() * 4)
        e.leave(0)

    def _number(self, place: Value | int) -> Value:
        return self.e.load(self.at.at(place * 4), S32).to(S64)

    def _value(self, place: Value | int) -> Value:
        return self.e.load(self.registers.at(self._number(place) * 8))

    def _set(self, value: Value) -> None:
        self.e.store(self.registers.at(self._number(1) * 8), value)

    def _head(self, name: str, dtype: DType = S64) -> Value:
        return self.e.load(self.table.at(offset_of(Table, name)), dtype)

    def _set_head(self, name: str, value: Value) -> None:
        self.e.store(self.table.at(offset_of(Table, name)), value)

    def _gather(self, first: int, count: Value, target: Value) -> None:
        with self.e.loop(0, count) as item:
            self.e.store(target.at(item * 8), self._value(item + first))

    def _pass_on(self, status: Value) -> None:
        self.e.leave_if(status.ne(0), status)

    # Each of these returns the words of its instruction.

    def _arithmetic(self, op: Value) -> int:
        e, a, b = self.e, self._value(2), self._value(3)
        exact = op.eq(Op.ADD).select(a.to(_S128) + b.to(_S128), a.to(_S128) * b.to(_S128))
        e.leave_if((op <= Op.MULTIPLY) & exact.to(S64).to(_S128).ne(exact), TOO_LARGE)
        self._set((op <= Op.MULTIPLY).select(exact.to(S64), (op.eq(Op.MAX) ^ (a < b)).select(a, b)))
        with e.when(op.eq(Op.DIVIDE)):
            divisor, is_negative = b.eq(0).select(1, abs(b)), (a ^ b) < 0
            quotient = (abs(a) + is_negative.select(divisor - 1, 0)) // divisor
            self._set(b.eq(0).select(0, is_negative.select(-quotient, quotient)))
        return 4

    def _simple(self, op: Value) -> int:
        e, number = self.e, self._number(2)
        with e.when(op <= Op.ADDRESS):
            self._set(e.load(op.eq(Op.GIVEN).select(self.given, self.addresses).at(number * 8)))
        with e.when(op.eq(Op.REQUIRE)):
            e.leave_if(self._value(1) < 0, number + 1)
        with e.when(op.eq(Op.KEEP)):
            e.store(self.table.at(number), self._value(1))
        with e.when(op.eq(Op.LABEL)):
            self._set(self._head("link"))
        with e.when(op.eq(Op.LOAD)):
            self._set(e.load(self._head("scratch", POINTER).at(self._value(2))))
        with e.when(op.eq(Op.JUMP)), e.when(self._value(2) <= 0):
            e.store(self._head("link", POINTER), e.load(self._value(1).to(POINTER)))
            self._set_head("link", self.table.at(offset_of(Table, "link")))  # so that nothing more joins the list
            e.leave(0)
        return 3

    def _list(self) -> Value:
        count = self._number(2)
        self._gather(3, count, items := self.heap.allocate(count))
        self._set(items)
        return count + 3

    def _bind(self) -> int:
        binder, parameters = (self._value(place).to(POINTER) for place in (3, 4))
        self._set(result := self.heap.allocate(self._number(2)))
        self.e.store(result, 0)  # no tasks
        with self.e.when(self._value(5) >= 0):
            self._pass_on(self.e.call(binder, parameters, result, self.table, returns=S64))
        return 6

    def _step(self) -> Value:
        e, result, header, count = self.e, self._value(1).to(POINTER), self._number(3), self._number(4)
        with e.when(e.load(result) > 0):
            args = self._added(e.load_words(Dispatch, result), self._number(2), header + count)
            copied(e, result.at(8 * words_in(Dispatch)), args, header)
            self._gather(5, count, args.at(header * 8))
        return count + 5

    def _together(self) -> Value:
        e, turns, length = self.e, self._value(2), self._number(3)
        together, words = Together(self._number(4), self._number(5)), 4 + words_in(Together)
        link, before, body = self._head("link"), self._head("cycles", F64), self.at.at(4 * words)
        firsts = self.heap.allocate(turns)
        with e.loop(0, turns) as turn:
            self._set(turn)
            e.store(first := firsts.at(turn * 8), 0)
            self._set_head("link", first)
            start, parts = self._head("free"), (self.table, self.addresses, self.registers, body, body.at(length * 4))
            self._pass_on(e.call("follow", *parts, returns=S64))
            with e.when(turn.eq(0)):  # the others take about as much, so a small table shows now
                free = self._head("free")
                self.heap.allocate((turns - 1) * ((free - start) // 16))
                self._set_head("free", free)
        dispatch = Dispatch(turns, (self._head("cycles", F64) - before).bitcast(S64), e.symbol("run_together"))
        self._set_head("link", link)
        self._set_head("cycles", before)
        e.store_words(self._added(dispatch, together.kernel, 2), [together.slot, firsts])
        return length + words

    def _defer(self) -> Value:
        e, start, length = self.e, self.at.at(12), self._number(2)
        args = self._added(Dispatch(*map(e.constant, (1, 0, 0))), self._number(1), 2)
        e.store_words(args, [start, start.at(length * 4)])
        self._set_head("frame", e.constant(1))
        return length + 3

    def _added(self, dispatch: Dispatch, kernel: Value, words: Value | int) -> Value:
        """A Step at the end of the list. Returns where its args go."""
        e, cycles, pointer = self.e, dispatch.cycles.bitcast(F64), self.heap.allocate(words + words_in(Step))
        plan = e.load_words(Plan, self._head("plan", POINTER))
        threads = (cycles > PARALLEL_CYCLES).select(e.load(self.given).minimum(dispatch.tasks), 1)
        each, stretch = cycles / real(threads), [dispatch.tasks]
        with e.when(each > real(plan.stretch_cycles), stretch):
            stretch[0] = rounded_up(real(dispatch.tasks) * real(plan.stretch_cycles) / cycles) * threads
        weight = rounded_down(each).minimum(plan.stretch_cycles) + _STEP_CYCLES
        step = Step(0, dispatch.function, dispatch.tasks, threads, stretch[0], weight, kernel, cycles)
        e.store_words(pointer, step)
        e.store(self._head("link", POINTER), pointer)
        self._set_head("link", pointer)
        self._set_head("cycles", self._head("cycles", F64) + cycles)
        return pointer.at(STEP_BYTES)
