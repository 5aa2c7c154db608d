"""Python's side of the runner: its built-in functions, and a table with the memory that it needs."""

import contextlib
import ctypes
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from tilewright.core.arrays import Array, address_of, aligned_bytes, words_at
from tilewright.core.dims import Symbol
from tilewright.core.dtypes import PUBLIC, UNPACKED, DType
from tilewright.core.errors import InvalidArgument, OverCapacity
from tilewright.core.lifetimes import immortal
from tilewright.core.memory import Data, Memory
from tilewright.cpu.codegen import jit
from tilewright.cpu.codegen.args import THREAD_BYTES
from tilewright.cpu.codegen.binder import TOO_LARGE
from tilewright.cpu.codegen.emitter import words_in
from tilewright.cpu.runtime import forking, threads
from tilewright.cpu.runtime.entry import SMALL_ARENA, Checks, Entry, Python
from tilewright.cpu.runtime.table import Step, Stepping, Table, offset_of
from tilewright.cpu.target.isa import PORTABLE
from tilewright.engine.machine import DONE, MISMATCH

ENTRY = Entry(PORTABLE)
KINDS = (*PUBLIC, *UNPACKED.values())
TOO_LARGE_MESSAGE = "program: the sizes are too large"
Fault: TypeAlias = str | Symbol | None  # why a kernel may stop a run: a message, or a capacity that is too small
_METH_FASTCALL = 0x80
_SLACK = 1 << 20  # bytes in an arena, since a decoder needs a little more at every token
_dtypes = immortal(np.array([(id(dtype.opaque), 0) for dtype in KINDS], np.int64))
_introduced: set[DType] = set()
_arenas: list[Array] = []  # not in use. One caller takes one, whichever program it runs.


class Builtins(NamedTuple):
    solve: Callable[..., int]
    bind: Callable[..., int]
    fits: Callable[..., int]
    run: list[Callable[..., int]]  # for each of Checks
    together: int  # the address of that kernel


loaded: list[Builtins] = []


def builtins() -> Builtins:
    if not loaded:
        with jit.lock:
            if not loaded:
                loaded.append(_load())
    return loaded[0]


def introduce(dtypes: Sequence[DType]) -> None:
    """The entry knows a type by the identity of its opaque form, or of NumPy's usual object for it."""
    for dtype in {*dtypes} - _introduced:
        if dtype.is_loaded:
            _dtypes[KINDS.index(dtype), 1] = id(dtype.numpy)
            _introduced.add(dtype)


class Bound:
    """An image's steps, for one set of run-time dimensions and one number of threads."""

    def __init__(self, table: Array, dtypes: Sequence[DType], faults: Sequence[Fault], image: object) -> None:
        """`faults` has one for each kernel. The table points into the image."""
        self._table, self._dtypes, self._faults, self._image = table, dtypes, faults, image
        self.nbytes, self._run, self._fits = table.nbytes, loaded[0].run, loaded[0].fits

    def fits(self, inputs: Sequence[object]) -> bool:
        return self._fits(self._table, *inputs) == DONE

    def run(self, arrays: Sequence[object], checks: int = Checks.ALL.value, spare: list[Array] = _arenas) -> int:
        """Returns one of the runner's statuses. Unless it is DONE, nothing has run."""
        try:
            arena = spare.pop()
        except IndexError:
            arena = self._arena()
        status = self._run[checks](self._table, arena, *arrays)
        if status == SMALL_ARENA:
            arena = self._arena()
            status = self._run[checks](self._table, arena, *arrays)
        try:
            if status and (status > 0 or status == TOO_LARGE):
                raise self._error(status, arena)
        finally:
            spare.append(arena)
        return status

    def _error(self, status: int, arena: Array) -> Exception:
        if not isinstance(fault := self._faults[status - 1] if status > 0 else TOO_LARGE_MESSAGE, Symbol):
            return InvalidArgument(fault)
        wanted = arena[THREAD_BYTES + self.head.frame + offset_of(Table, "wanted") :][:8]
        return OverCapacity(fault, wanted.view(np.int64).item())

    def run_checked(self, arrays: Sequence[Data], may_overlap: bool = False) -> int:
        """For data that is known to fit. Returns DONE or OVERLAP."""
        checks = Checks.LAYOUTS if may_overlap else Checks.OVERLAP
        flat = [x._opaque if isinstance(x, Memory) else x for x in arrays]
        if (status := self.run(flat, checks)) == MISMATCH:  # some type is a copy of NumPy's usual object
            status = self.run(self._opaque(flat), checks)
        assert status != MISMATCH, "an array changed its shape during the call"
        return status

    def time_steps(self, arrays: Sequence[Data]) -> list[float]:
        """Runs the kernels one by one, and returns the seconds that each took, over all its steps if it is repeated."""
        seconds = [0.0] * len(self._faults)
        for address, step, spent in self._stepped(arrays):
            shares = self._parts(address, step)
            for kernel, share in shares.items():  # kernels that run as one are told apart by estimate alone
                seconds[kernel] += spent * share / sum(shares.values())
        return seconds

    def cycles(self, arrays: Sequence[Data]) -> tuple[float, float]:
        """The work that the schedules estimate for a run: in all, and of each kernel's busiest thread."""
        steps = [step for _, step, _ in self._stepped(arrays)]
        rounds = (step.cycles / step.tasks * math.ceil(step.tasks / step.threads) for step in steps)
        return sum(step.cycles for step in steps), sum(rounds)

    @property
    def head(self) -> Table:
        return Table(*self._table[: words_in(Table)].tolist())

    def steps(self, address: int | None = None) -> Iterator[tuple[int, Step]]:
        address = self.head.first if address is None else address
        while address:
            yield address, (step := self._step(address))
            address = step.next

    def _step(self, address: int) -> Step:
        words = words_at(address, words_in(Step))
        return Step(*words.tolist())._replace(cycles=float(words[-1:].view(np.float64)[0]))

    def _stepped(self, arrays: Sequence[Data]) -> Iterator[tuple[int, Step, float]]:
        """Runs one step at a time, and gives its address and its seconds."""
        taken, head, spare = self._opaque(arrays), np.array(self.head._replace(stepping=Stepping.FIRST)), list[Array]()
        with contextlib.suppress(IndexError):  # one arena for all the steps, which no other caller may take meanwhile
            spare.append(_arenas.pop())
        bound = Bound(head, self._dtypes, self._faults, self)
        while address := bound.head.first:
            step, start = self._step(address), time.perf_counter()
            bound.run(taken, Checks.LAYOUTS, spare)
            yield address, step, time.perf_counter() - start
            head[offset_of(Table, "stepping") // 8] = Stepping.LATER
        _arenas.extend(spare)

    def _parts(self, address: int, step: Step) -> dict[int, float]:
        """The cycles of each kernel that a step runs."""
        if step.function != loaded[0].together:
            return {step.kernel: 1}
        _, firsts = words_at(address + 8 * words_in(Step), 2).tolist()
        return {part.kernel: part.cycles or 1 for _, part in self.steps(int(words_at(firsts, 1)[0]))}

    def _arena(self) -> Array:
        return aligned_bytes(THREAD_BYTES + self.head.scratch_bytes + _SLACK, threads.HUGE_PAGE)

    def _opaque(self, arrays: Sequence[Data]) -> list[Array]:
        flat = (data._opaque if isinstance(data, Memory) else data for data in arrays)
        return [array.view(dtype.opaque) for array, dtype in zip(flat, self._dtypes)]


def _load() -> Builtins:
    compiled = jit.compiled([ENTRY])[ENTRY]
    start, name = immortal(jit.mapped(compiled.linked)).address, immortal(ctypes.create_string_buffer(b"dltensor"))
    functions = [ctypes.cast(ctypes.pythonapi[field], ctypes.c_void_p).value for field in Python._fields[5:]]
    kinds = id(np.ndarray), address_of(_dtypes), ctypes.addressof(name)
    python = Python(0, address_of(threads.control), *kinds, *functions)
    new_function = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(("PyCFunction_NewEx", ctypes.pythonapi))

    def builtin(symbol: str, checks: Checks = Checks.ALL) -> Callable[..., int]:
        method = (ctypes.c_size_t * 4)(ctypes.addressof(name), start + compiled.offsets[symbol], _METH_FASTCALL, 0)
        own = immortal(np.array(python._replace(checks=checks), np.int64))
        function: Callable[..., int] = new_function(immortal(method), id(own), None)
        return function

    forking.stop_workers[:] = [ctypes.CFUNCTYPE(None, ctypes.c_void_p)(start + compiled.offsets["stop"])]
    solve, bind, fits = map(builtin, ("python_solve", "python_bind", "python_fits"))
    runs = [builtin("python_run", checks) for checks in Checks]
    return Builtins(solve, bind, fits, runs, start + compiled.offsets["run_together"])
