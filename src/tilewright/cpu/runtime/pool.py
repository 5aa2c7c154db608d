"""The pool of threads, as generated code. Its threads never hold the GIL or enter Python.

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

SLOTS_AT, SLOT_WORDS = 64, 32  # in words. Groups of words that different threads write lie 128 bytes apart.
FLOAT_MODE_BYTES = 128  # room for any system's fenv_t
SPINS = 8192  # before sleeping: a few hundred microseconds
IDLE, OFFERED, RUNNING, QUIT = range(4)
IMPORTS = (
    "PyThread_start_new_thread",
    "PyThread_allocate_lock",
    "PyThread_acquire_lock",
    "PyThread_release_lock",
    "PyThread_get_thread_native_id",
    system.YIELD,
    system.GET_MASK,
    system.SET_MASK,
    "memcmp",
    "fegetenv",
    "fesetenv",
)


class Control(IntEnum):
    WANTED = 0  # threads, the caller among them
    FORK = 1  # if not 0, an OpenMP runtime's GOMP_parallel, whose threads then work in place of ours
    MEMBER = 2  # and its omp_get_thread_num
    MASKS = 3  # if not 0, two affinity masks: one that OpenMP has bound a thread to, and what it had before
    BUSY = 16
    WORKERS = 17  # how many are running
    FUNCTION = 32
    ARGS = 33
    BASES = 34
    THREADS = 35
    FLOAT_MODE = 48


class Slot(IntEnum):
    """One per thread; the caller's is the first."""

    STATE = 0
    ASLEEP = 1
    LOCK = 2
    LOCAL = 3
    THREAD_ID = 4
    NUMBER = 5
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

    def swap_if(self, word: int, expected: int, value: int) -> Value:
        pair = self.e.effect(f"cmpxchg {self.at(word)}, i64 {expected}, i64 {value} seq_cst seq_cst", S64)
        return self.e.effect(f"extractvalue {{i64, i1}} {pair.text}, 1", BOOL)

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
        slot[Slot.THREAD_ID] = e.call("PyThread_get_thread_native_id", returns=S64)
        with e.repeat() as again:
            spins = [e.constant(0)]
            with e.repeat(spins) as keep_spinning:
                _relax(e, spins)
                keep_spinning(slot[Slot.STATE].eq(IDLE) & (spins[0] < SPINS))
            state = slot[Slot.STATE]
            with e.when(state.eq(IDLE) & (spins[0] >= SPINS)):
                _sleep(e, slot)
            with e.when(slot.swap_if(Slot.STATE, OFFERED, RUNNING)):
                e.call("fesetenv", control.at(Control.FLOAT_MODE), returns=S32)
                e.call("work", control.pointer, me, slot.address(Slot.LOCAL))
                slot[Slot.STATE] = IDLE
            again(state.ne(QUIT))
        slot[Slot.STATE] = IDLE


def _guest(e: Emitter) -> None:
    """What each thread of an OpenMP team does for one kernel."""
    with e.function("guest", POINTER) as (pointer,):
        control, own_mode = Words(e, pointer), e.stack(FLOAT_MODE_BYTES)
        me = e.call(control.address(Control.MEMBER), returns=S32).to(S64)
        with e.when(me < control[Control.THREADS]):
            e.call("fegetenv", own_mode, returns=S32)
            e.call("fesetenv", control.at(Control.FLOAT_MODE), returns=S32)
            e.call("work", pointer, me, control.slot(me).address(Slot.LOCAL))
            e.call("fesetenv", own_mode, returns=S32)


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
            fork, count = control[Control.FORK], [wanted]
            with e.when(fork.eq(0), count):
                _start_workers(e, control, wanted)
                count[0] = wanted.minimum(control[Control.WORKERS] + 1)
            [threads] = count
            control[Control.FUNCTION], control[Control.ARGS], control[Control.BASES] = function, args, bases
            control[Control.THREADS] = threads
            e.call("fegetenv", control.at(Control.FLOAT_MODE), returns=S32)
            with e.loop(0, threads) as number:
                slot = control.slot(number)
                ends = (first + (last - first) * (number + n) // threads for n in (0, 1))
                slot[Slot.NEXT_TASK], slot[Slot.LAST_TASK] = ends
            with e.when(fork.ne(0)):
                control.slot(e.constant(0))[Slot.LOCAL] = local
                # Always the whole team, since OpenMP ends the threads that one region leaves out.
                e.call(
                    fork.to(POINTER), e.symbol("guest"), pointer, control[Control.WANTED].to(S32), e.constant(0, S32)
                )
            with e.when(fork.eq(0)):
                with e.loop(1, threads) as number:
                    _signal(e, control.slot(number), OFFERED)
                e.call("work", pointer, 0, local)
                with e.loop(1, threads) as number:
                    control.slot(number).swap_if(Slot.STATE, OFFERED, IDLE)
                    _await_idle(e, control.slot(number))
            control[Control.BUSY] = 0


def _stop(e: Emitter) -> None:
    """Ends the workers, and leaves the pool marked busy."""
    with e.function("stop", POINTER) as (pointer,):
        control, spins = Words(e, pointer), [e.constant(0)]
        with e.repeat(spins) as again:
            _relax(e, spins)
            again(control.update(Control.BUSY, "xchg", 1).ne(0))
        with e.loop(1, control[Control.WORKERS] + 1) as number:
            _signal(e, control.slot(number), QUIT)
            _await_idle(e, control.slot(number))
        control[Control.WORKERS] = 0


def _start_workers(e: Emitter, control: Words, wanted: Value) -> None:
    """If the system refuses a thread, those that exist do the work."""
    with e.loop(control[Control.WORKERS] + 1, wanted) as number, e.when((control[Control.WORKERS] + 1).eq(number)):
        slot = control.slot(number)
        with e.when(slot[Slot.LOCK].eq(0)):
            slot[Slot.LOCK] = e.call("PyThread_allocate_lock", returns=POINTER)
            _acquire(e, slot)
        slot[Slot.NUMBER] = number
        with _unbound(e, control):
            thread = e.call("PyThread_start_new_thread", e.symbol("worker"), slot.pointer, returns=S64)
        with e.when(thread.ne(-1)):
            control[Control.WORKERS] = number


@contextlib.contextmanager
def _unbound(e: Emitter, control: Words) -> Iterator[None]:
    """Lifts OpenMP's binding of the caller for a moment, since a new thread inherits its mask."""
    masks, own, is_bound = control[Control.MASKS], e.stack(system.MASK_BYTES), [e.constant(0, BOOL)]
    place, given = masks.to(POINTER), masks.to(POINTER).at(system.MASK_BYTES)

    def call(function: str, mask: Value) -> Value:
        return e.call(function, e.constant(0, S32), system.MASK_BYTES, mask, returns=S32)

    with e.when(masks.ne(0), is_bound):
        is_bound[0] = call(system.GET_MASK, own).eq(0) & e.call(
            "memcmp", own, place, system.MASK_BYTES, returns=S32
        ).eq(0)
    with e.when(is_bound[0]):
        call(system.SET_MASK, given)
    yield
    with e.when(is_bound[0]):
        call(system.SET_MASK, own)


def _acquire(e: Emitter, slot: Words) -> None:
    e.call("PyThread_acquire_lock", slot.address(Slot.LOCK), e.constant(1, S32), returns=S32)


def _sleep(e: Emitter, slot: Words) -> None:
    """Whoever clears ASLEEP owes the sleeper one release of its lock, unless it is the sleeper itself."""
    slot.update(Slot.ASLEEP, "xchg", 1)
    must_wait = [slot[Slot.STATE].eq(IDLE)]
    with e.when(~must_wait[0], must_wait):
        must_wait[0] = slot.update(Slot.ASLEEP, "xchg", 0).eq(0)
    with e.when(must_wait[0]):
        _acquire(e, slot)


def _signal(e: Emitter, slot: Words, state: int) -> None:
    slot.update(Slot.STATE, "xchg", state)
    with e.when(slot.update(Slot.ASLEEP, "xchg", 0).ne(0)):
        e.call("PyThread_release_lock", slot.address(Slot.LOCK))


def _await_idle(e: Emitter, slot: Words) -> None:
    spins = [e.constant(0)]
    with e.repeat(spins) as again:
        _relax(e, spins)
        again(slot[Slot.STATE].ne(IDLE))


def _relax(e: Emitter, spins: list[Value]) -> None:
    """One turn of a waiting loop. Now and then it yields, in case the awaited thread needs this core."""
    if hint := e.isa.spin_hint:
        e.call(hint[0], *(e.constant(argument, S32) for argument in hint[1]))
    spins[0] = spins[0] + 1
    with e.when((spins[0] & 511).eq(0)):
        e.call(system.YIELD, returns=S32)
