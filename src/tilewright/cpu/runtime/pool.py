"""The pool of threads, as generated code. It reaches the system only through the host table in its control block.

Each thread starts on its own stretch of a kernel's tasks, then helps with the others'. A worker that is slow to wake
has its offer taken back, so a caller waits only for threads that are really working.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

from tilewright.core.dtypes import BOOL, S32, S64
from tilewright.cpu.codegen.emitter import Emitter
from tilewright.cpu.codegen.value import POINTER, Value
from tilewright.cpu.target.host import system

MAX_THREADS = 1024
SLOTS_AT, SLOT_WORDS = 64, 32  # in words. Groups of words that different threads write lie 128 bytes apart.
SPINS = 8192  # before sleeping: a few hundred microseconds
IDLE, OFFERED, RUNNING, QUIT = range(4)


class Host(IntEnum):
    """The addresses of the system's functions, in the control block. They have POSIX's signatures."""

    START_THREAD, JOIN_THREAD, MAKE_SEMAPHORE, WAIT, WAKE, YIELD, GET_MASK, SET_MASK = range(8, 16)


class Control(IntEnum):
    WANTED = 0  # threads, the caller among them
    FORK = 1  # if not 0, an OpenMP runtime's GOMP_parallel, whose threads then work in place of ours
    MEMBER = 2  # and its omp_get_thread_num
    MASKS = 3  # if not 0, two affinity masks: one that OpenMP has bound a thread to, and what it had before
    PARALLEL_FOR = 4  # if not 0, the caller's own pool: `(user, n, function, argument)` calls `function(argument, i)`
    USER = 5
    BUSY = 16
    WORKERS = 17  # how many are running
    FUNCTION = 32
    ARGS = 33
    BASES = 34
    THREADS = 35
    FLOAT_MODE = 36


class Slot(IntEnum):
    """One per thread; the caller's is the first."""

    STATE = 0
    ASLEEP = 1
    LOCAL = 3
    HANDLE = 4
    NUMBER = 5
    SEMAPHORE = 8  # with room for any system's
    NEXT_TASK = 16
    LAST_TASK = 17


@dataclass
class Words:
    e: Emitter
    pointer: Value

    def at(self, word: int) -> Value:
        return self.pointer.at(8 * word)

    def __getitem__(self, word: int) -> Value:
        return self.e.effect(f"load atomic i64, {self.at(word)} seq_cst, align 8", S64)

    def __setitem__(self, word: int, value: Value | int) -> None:
        self.e.effect(f"store atomic {self.e.integer(value).to(S64)}, {self.at(word)} release, align 8")

    def address(self, word: int) -> Value:
        return self[word].to(POINTER)

    def update(self, word: int, op: str, value: int) -> Value:
        """Returns what was there."""
        return self.e.effect(f"atomicrmw {op} {self.at(word)}, i64 {value} seq_cst", S64)

    def swap_if(self, word: int, expected: Value | int, value: Value | int) -> Value:
        old, new = (self.e.integer(each).to(S64) for each in (expected, value))
        pair = self.e.effect(f"cmpxchg {self.at(word)}, {old}, {new} seq_cst seq_cst", S64)
        return self.e.effect(f"extractvalue {{i64, i1}} {pair.text}, 1", BOOL)

    def ask(self, function: Host, *arguments: Value | int) -> Value:
        """Of the control block."""
        return self.e.call(self.address(function), *arguments, returns=S32)

    def slot(self, number: Value) -> "Words":
        return Words(self.e, self.at(SLOTS_AT).at(number * (8 * SLOT_WORDS)))


def emit_pool(e: Emitter) -> None:
    """Defines `share(control, function, args, bases, local, first_task, last_task, threads)` and `stop(control)`."""
    _work(e)
    _worker(e)
    _guest(e)
    _share(e)
    _stop(e)


def _work(e: Emitter) -> None:
    with e.function("work", POINTER, S64, POINTER) as (pointer, me, local):
        control = Words(e, pointer)
        function, args, bases = map(control.address, (Control.FUNCTION, Control.ARGS, Control.BASES))
        threads = control[Control.THREADS]
        with e.loop(me, me + threads) as turn, e.repeat() as again:
            slot = control.slot(turn % threads)
            task = slot.update(Slot.NEXT_TASK, "add", 1)
            exists = task < slot[Slot.LAST_TASK]
            with e.when(exists):
                e.call(function, args, bases, local, task)
            again(exists)


def _worker(e: Emitter) -> None:
    with e.function("worker", POINTER) as (pointer,):
        slot = Words(e, pointer)
        me = slot[Slot.NUMBER]
        control = Words(e, pointer.at(me * (-8 * SLOT_WORDS) - 8 * SLOTS_AT))
        with e.repeat() as again:
            spins = [e.constant(0)]
            with e.repeat(spins) as keep_spinning:
                _relax(control, spins)
                keep_spinning(slot[Slot.STATE].eq(IDLE) & (spins[0] < SPINS))
            state = slot[Slot.STATE]
            with e.when(state.eq(IDLE) & (spins[0] >= SPINS)):
                _sleep(control, slot)
            with e.when(slot.swap_if(Slot.STATE, OFFERED, RUNNING)):
                _set_float_mode(e, control[Control.FLOAT_MODE])
                e.call("work", control.pointer, me, slot.address(Slot.LOCAL))
                slot[Slot.STATE] = IDLE
            again(state.ne(QUIT))


def _guest(e: Emitter) -> None:
    """What each thread of another pool does for one kernel. `member` asks OpenMP which it is."""
    with e.function("guest", POINTER, S32) as (pointer, number):
        control, me = Words(e, pointer), number.to(S64)
        with e.when(me < control[Control.THREADS]):
            own_mode = _float_mode(e)
            _set_float_mode(e, control[Control.FLOAT_MODE])
            e.call("work", pointer, me, control.slot(me).address(Slot.LOCAL))
            _set_float_mode(e, own_mode)
    with e.function("member", POINTER) as (pointer,):
        e.call("guest", pointer, e.call(Words(e, pointer).address(Control.MEMBER), returns=S32))


def _share(e: Emitter) -> None:
    with e.function("share", *[POINTER] * 5, S64, S64, S64) as arguments:
        pointer, function, args, bases, local, first, last, wanted = arguments
        control = Words(e, pointer)
        has_pool = [e.constant(0, BOOL)]
        with e.when(wanted > 1, has_pool):
            has_pool[0] = control.update(Control.BUSY, "xchg", 1).eq(0)
        with e.when(~has_pool[0]), e.loop(first, last) as task:
            e.call(function, args, bases, local, task)
        with e.when(has_pool[0]):
            fork, parallel_for, count = control[Control.FORK], control[Control.PARALLEL_FOR], [wanted]
            is_own = (fork | parallel_for).eq(0)
            with e.when(is_own, count):
                _start_workers(e, control, wanted)
                count[0] = wanted.minimum(control[Control.WORKERS] + 1)
            [threads] = count
            control[Control.FUNCTION], control[Control.ARGS], control[Control.BASES] = function, args, bases
            control[Control.THREADS] = threads
            control[Control.FLOAT_MODE] = _float_mode(e)
            with e.loop(0, threads) as number:
                slot = control.slot(number)
                ends = (first + (last - first) * (number + n) // threads for n in (0, 1))
                slot[Slot.NEXT_TASK], slot[Slot.LAST_TASK] = ends
            control.slot(e.constant(0))[Slot.LOCAL] = local
            with e.when(parallel_for.ne(0)):
                user = control.address(Control.USER)
                e.call(parallel_for.to(POINTER), user, threads.to(S32), e.symbol("guest"), pointer)
            with e.when(fork.ne(0)):
                # Always the whole team, since OpenMP ends the threads that one region leaves out.
                e.call(
                    fork.to(POINTER), e.symbol("member"), pointer, control[Control.WANTED].to(S32), e.constant(0, S32)
                )
            with e.when(is_own):
                with e.loop(1, threads) as number:
                    _signal(control, control.slot(number), OFFERED)
                e.call("work", pointer, 0, local)
                with e.loop(1, threads) as number:
                    control.slot(number).swap_if(Slot.STATE, OFFERED, IDLE)
                    _await_idle(control, control.slot(number))
            control[Control.BUSY] = 0


def _stop(e: Emitter) -> None:
    """Ends the workers, and leaves the pool marked busy."""
    with e.function("stop", POINTER) as (pointer,):
        control, spins = Words(e, pointer), [e.constant(0)]
        with e.repeat(spins) as again:
            _relax(control, spins)
            again(control.update(Control.BUSY, "xchg", 1).ne(0))
        with e.loop(1, control[Control.WORKERS] + 1) as number:
            _signal(control, control.slot(number), QUIT)
            control.ask(Host.JOIN_THREAD, control.slot(number)[Slot.HANDLE], 0)
        control[Control.WORKERS] = 0


def _start_workers(e: Emitter, control: Words, wanted: Value) -> None:
    """If the system refuses a thread, those that exist do the work."""
    with e.loop(control[Control.WORKERS] + 1, wanted) as number, e.when((control[Control.WORKERS] + 1).eq(number)):
        slot = control.slot(number)
        slot[Slot.NUMBER], slot[Slot.STATE], slot[Slot.ASLEEP] = number, IDLE, 0
        control.ask(Host.MAKE_SEMAPHORE, slot.at(Slot.SEMAPHORE), 0, 0)
        with _unbound(e, control):
            error = control.ask(Host.START_THREAD, slot.at(Slot.HANDLE), 0, e.symbol("worker"), slot.pointer)
        with e.when(error.eq(0)):
            control[Control.WORKERS] = number


@contextlib.contextmanager
def _unbound(e: Emitter, control: Words) -> Iterator[None]:
    """Lifts OpenMP's binding of the caller for a moment, since a new thread inherits its mask."""
    masks, own, is_bound = control[Control.MASKS], e.stack(system.MASK_BYTES), [e.constant(0, BOOL)]
    place, given = masks.to(POINTER), masks.to(POINTER).at(system.MASK_BYTES)

    with e.when(masks.ne(0), is_bound):
        is_bound[0] = control.ask(Host.GET_MASK, 0, system.MASK_BYTES, own).eq(0)
        with e.loop(0, system.MASK_BYTES, 8, is_bound) as at:
            is_bound[0] &= e.load(own.at(at)).eq(e.load(place.at(at)))
    with e.when(is_bound[0]):
        control.ask(Host.SET_MASK, 0, system.MASK_BYTES, given)
    yield
    with e.when(is_bound[0]):
        control.ask(Host.SET_MASK, 0, system.MASK_BYTES, own)


def _float_mode(e: Emitter) -> Value:
    """The thread's rounding and its treatment of subnormals."""
    if e.isa.architecture == "aarch64":
        return e.call("llvm.aarch64.get.fpcr", returns=S64)
    e.call("llvm.x86.sse.stmxcsr", word := e.stack(8))
    return e.load(word, S32).to(S64)


def _set_float_mode(e: Emitter, mode: Value) -> None:
    if e.isa.architecture == "aarch64":
        e.call("llvm.aarch64.set.fpcr", mode)
    else:
        e.store(word := e.stack(8), mode)
        e.call("llvm.x86.sse.ldmxcsr", word)


def _sleep(control: Words, slot: Words) -> None:
    """Whoever clears ASLEEP owes the sleeper one post of its semaphore, unless it is the sleeper itself."""
    e = control.e
    slot.update(Slot.ASLEEP, "xchg", 1)
    must_wait = [slot[Slot.STATE].eq(IDLE)]
    with e.when(~must_wait[0], must_wait):
        must_wait[0] = slot.update(Slot.ASLEEP, "xchg", 0).eq(0)
    with e.when(must_wait[0]), e.repeat() as again:
        again(control.ask(Host.WAIT, slot.at(Slot.SEMAPHORE)).ne(0))  # a signal has cut it short


def _signal(control: Words, slot: Words, state: int) -> None:
    slot.update(Slot.STATE, "xchg", state)
    with control.e.when(slot.update(Slot.ASLEEP, "xchg", 0).ne(0)):
        control.ask(Host.WAKE, slot.at(Slot.SEMAPHORE))


def _await_idle(control: Words, slot: Words) -> None:
    spins = [control.e.constant(0)]
    with control.e.repeat(spins) as again:
        _relax(control, spins)
        again(slot[Slot.STATE].ne(IDLE))


def _relax(control: Words, spins: list[Value]) -> None:
    """One turn of a waiting loop. Now and then it yields, in case the awaited thread needs this core."""
    e = control.e
    if hint := e.isa.spin_hint:
        e.call(hint[0], *(e.constant(argument, S32) for argument in hint[1]))
    spins[0] = spins[0] + 1
    with e.when((spins[0] & 511).eq(0)):
        control.ask(Host.YIELD)
