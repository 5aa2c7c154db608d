"""Python's side of the runner: its built-in functions, and a table with the memory that it needs."""

import ctypes
import threading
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
from tilewright.cpu.runtime import forking, threads, timing
from tilewright.cpu.runtime.entry import SMALL_ARENA, Checks, Entry, Python
from tilewright.cpu.runtime.table import Step, Table, offset_of
from tilewright.cpu.target import host
from tilewright.cpu.target.isa import PORTABLE
from tilewright.engine.machine import DONE, MAX_SPANS, MISMATCH, Spans, stop_check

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


loaded: list[Builtins] = []


def builtins() -> Builtins:
    if not loaded:
        with jit.lock:
            if not loaded:
                loaded.append(_load())
    return loaded[0]


def introduce(dtypes: Sequence[DType]) -> None:
    """The entry knows a type by the identity of its opaque form, or of its scalars' type."""
    for dtype in {*dtypes} - _introduced:
        if dtype.is_loaded:
            _dtypes[KINDS.index(dtype), 1] = id(dtype.numpy.type)
            _introduced.add(dtype)


class Bound:
    """An image's steps, for one set of run-time dimensions and one number of threads."""

    def __init__(self, table: Array, dtypes: Sequence[DType], faults: Sequence[Fault], image: object) -> None:
        """`faults` has one for each kernel. The table points into the image."""
        self._table, self._dtypes, self._faults, self._image = table, dtypes, faults, image
        self.nbytes, self._run, self._fits = table.nbytes, loaded[0].run, loaded[0].fits

    def fits(self, inputs: Sequence[object]) -> bool:
        return self._fits(self._table, *inputs) == DONE

    def run(self, arrays: Sequence[object], checks: int = Checks.ALL.value) -> int:
        """Returns one of the runner's statuses. Unless it is DONE, nothing has run."""
        try:
            arena = _arenas.pop()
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
            _arenas.append(arena)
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
        if (status := self.run(flat, checks)) == MISMATCH:  # some type has another name, as `longlong` is
            status = self.run(self._opaque(flat), checks)
        assert status != MISMATCH, "an array changed its shape during the call"
        return status

    def time_steps(self, arrays: Sequence[Data]) -> list[float]:
        """Runs, and returns the seconds that each kernel took, over all its steps if it is repeated."""
        return self._timed(arrays, 0, has_tasks=False)[0]

    def spans(self, arrays: Sequence[Data], most: int) -> Spans:
        seconds, entries, lost = self._timed(arrays, most, has_tasks=True)
        names = {(caller := threading.get_native_id()): threading.current_thread().name}
        ids = np.full(len(entries.local), caller)
        for local, (number, name) in threads.workers_by_local().items():
            if (is_own := entries.local == local).any():
                ids[is_own], names[number] = number, name
        return Spans(seconds, np.stack([entries.kernel, entries.task, ids, entries.start, entries.end], 1), names, lost)

    def cycles(self, arrays: Sequence[Data]) -> tuple[float, float]:
        """The work that the schedules estimate for a run: in all, and of each kernel's busiest thread."""
        steps = self._timed(arrays, MAX_SPANS, has_tasks=False)[1]
        cycles = steps.cycles.view(np.float64)
        return cycles.sum(), (cycles / steps.tasks * np.ceil(steps.tasks / steps.threads)).sum()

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

    def _timed(self, arrays: Sequence[Data], most: int, has_tasks: bool) -> tuple[list[float], timing.Entry, int]:
        """Each kernel's seconds, the log's columns, and how many entries it had no room for."""
        totals, start, width = np.zeros(len(self._faults)), words_in(timing.Log), words_in(timing.Entry)
        log = np.empty(start + most * width, np.int64)
        log[:start] = timing.Log(*host.system.clock(), address_of(totals), has_tasks, most)
        head = np.array(self.head._replace(log=address_of(log)))
        Bound(head, self._dtypes, self._faults, self).run(self._opaque(arrays), Checks.LAYOUTS)
        count = int(timing.Log(*log[:start]).count)
        entries = timing.Entry(*log[start:].reshape(most, width)[:count].T)
        return (totals / 1e9).tolist(), entries, max(count - most, 0)

    def _arena(self) -> Array:
        return aligned_bytes(THREAD_BYTES + self.head.scratch_bytes + _SLACK, threads.HUGE_PAGE)

    def _opaque(self, arrays: Sequence[Data]) -> list[Array]:
        flat = (data._opaque if isinstance(data, Memory) else data for data in arrays)
        return [array.view(dtype.opaque) for array, dtype in zip(flat, self._dtypes)]


def _load() -> Builtins:
    compiled = jit.compiled([ENTRY])[ENTRY]
    start, name = immortal(jit.mapped(compiled.linked)).address, immortal(ctypes.create_string_buffer(b"dltensor"))
    functions = [ctypes.cast(ctypes.pythonapi[field], ctypes.c_void_p).value for field in Python._fields[6:]]
    kinds = id(np.ndarray), address_of(_dtypes), ctypes.addressof(name)
    python = Python(0, id(threads.current), id(immortal(stop_check)), *kinds, *functions)
    new_function = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(("PyCFunction_NewEx", ctypes.pythonapi))

    def builtin(symbol: str, checks: Checks = Checks.ALL) -> Callable[..., int]:
        method = (ctypes.c_size_t * 4)(ctypes.addressof(name), start + compiled.offsets[symbol], _METH_FASTCALL, 0)
        own = immortal(np.array(python._replace(checks=checks), np.int64))
        function: Callable[..., int] = new_function(immortal(method), id(own), None)
        return function

    forking.stop_workers[:] = [ctypes.CFUNCTYPE(None, ctypes.c_void_p)(start + compiled.offsets["stop"])]
    solve, bind, fits = map(builtin, ("python_solve", "python_bind", "python_fits"))
    runs = [builtin("python_run", checks) for checks in Checks]
    return Builtins(solve, bind, fits, runs)
