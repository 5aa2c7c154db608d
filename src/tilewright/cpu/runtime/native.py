"""Python's side of the runner: its tables and its scratch memory."""

import contextlib
import ctypes
import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tilewright.core.arrays import Array, address_of, aligned_bytes
from tilewright.core.desc import Desc
from tilewright.core.dims import evaluate
from tilewright.core.dtypes import BF16, E8M0, F8_E4M3, F8_E5M2, U8, DType
from tilewright.core.errors import InvalidArgument
from tilewright.core.lifetimes import immortal
from tilewright.core.memory import Data, Memory
from tilewright.cpu.codegen import jit
from tilewright.cpu.codegen.args import PARALLEL_CYCLES, THREAD_BYTES, Dispatch
from tilewright.cpu.runtime import forking, threads
from tilewright.cpu.runtime.runner import SMALL_ARENA, Argument, Checks, Runner, Step, Table
from tilewright.cpu.target.isa import PORTABLE
from tilewright.engine.machine import MISMATCH
from tilewright.engine.memory_plan import FAULT_BYTES

_SIGNAL_CYCLES = 300e6  # about 100 ms
_STRETCH_CYCLES = 1e9  # of a kernel that is longer still. Threads wait for each other at the end of each.
_METH_FASTCALL = 0x80
_STEPS_AT, _STEPS, _RELEASES_GIL = map(Table._fields.index, ("steps_at", "steps", "releases_gil"))
_ARGS_AT, _TASKS, _THREADS = map(Step._fields.index, ("args_at", "tasks", "threads"))
_FUNCTION_SELVES = immortal([(None,) * checks for checks in Checks])  # the runner reads their lengths
_CAPSULE_NAME = immortal(ctypes.create_string_buffer(b"dltensor"))
_DLPACK_CODES = {"signed": 0, "unsigned": 1, "float": 2, BF16: 4, "bool": 6, F8_E4M3: 10, F8_E5M2: 12, E8M0: 14}
_arenas: list[Array] = []  # not in use. One caller takes one, whichever program it runs.


class Parameter(NamedTuple):
    """An argument of the native call. What no array can hold comes as flat bytes."""

    desc: Desc
    is_written: bool


class Bound:
    """Kernels with their args filled in, for one set of run-time dimensions and one number of threads."""

    def __init__(
        self,
        calls: Sequence[Dispatch],
        parameters: Sequence[Parameter],
        scratch_bytes: int,
        team: int,
        faults: Sequence[str | None] = (),
        kernels: Sequence[int] = (),
    ) -> None:
        """`faults` has a message or None for each kernel, and `kernels` says which of them each call runs."""
        self._calls, self._kernels = calls, kernels  # the calls keep their code alive
        self._team, self._faults = team, faults
        self._types = [(desc.dtype if desc.is_array else U8).numpy for desc, _ in parameters]
        self._arena_bytes = THREAD_BYTES + max(scratch_bytes, FAULT_BYTES)
        self._enter = _native()
        threads.prepare_workers(team)

        words = [word for parameter in parameters for word in _expectation(parameter)]
        steps_at = 8 * (len(Table._fields) + len(words))
        args_at, unchecked = steps_at + 8 * len(Step._fields) * len(calls), 0.0
        for call in calls:
            helpers = self._helpers(call)
            unchecked += call.cycles / helpers
            stretch = _stretch(call, helpers)
            words += Step(call.function.address, args_at, call.tasks, helpers, unchecked > _SIGNAL_CYCLES, stretch)
            args_at, unchecked = args_at + 8 * len(call.args), unchecked * (unchecked <= _SIGNAL_CYCLES)
        self._cycles = sum(call.cycles for call in calls)
        is_long = self._cycles > PARALLEL_CYCLES
        control = address_of(threads.control)
        kinds = id(np.ndarray), ctypes.addressof(_CAPSULE_NAME)
        header = Table(control, *kinds, team, self._arena_bytes, len(parameters), steps_at, len(calls), is_long)
        parts = [[*header, *words], *(call.args for call in calls)]
        self._table = np.concatenate([np.asarray(part, np.int64) for part in parts])
        self._steps_at = steps_at // 8
        self._patches: dict[tuple[tuple[int, ...], ...], tuple[Array, Array, Array]] = {}

    def patched(self, changes: Mapping[tuple[int, ...], Dispatch], parameters: Sequence[Parameter]) -> "Bound | None":
        """A copy for other sizes. `changes` has a new call for the first of some steps, whose others change as it does.

        None if a call is of another kind than before, or if the program is so long that it looks for signals.
        """
        cycles, calls, values = self._cycles, list(self._calls), []
        for steps, call in changes.items():
            old, calls[steps[0]] = calls[steps[0]], call
            if call.function is not old.function or len(call.args) != len(old.args):
                return None
            values += [call.tasks, self._helpers(call), *call.args]
            cycles += (call.cycles - old.cycles) * len(steps)
        if max(cycles, self._cycles) > _SIGNAL_CYCLES:
            return None
        if cycles > PARALLEL_CYCLES:
            threads.note_binding(self._team)
        other = self._copy()
        other._cycles, other._calls = cycles, calls
        if changes:
            words, sources, gaps = self._patch(tuple(changes))
            other._table[words] = np.array(values, np.int64)[sources] + gaps
        other._table[_RELEASES_GIL] = cycles > PARALLEL_CYCLES
        if parameters:
            expected = [word for parameter in parameters for word in _expectation(parameter)]
            other._table[len(Table._fields) : self._steps_at] = expected
        return other

    def _patch(self, groups: tuple[tuple[int, ...], ...]) -> tuple[Array, Array, Array]:
        """Which words of the table change, which new value each follows, and how far from that it stays."""
        if groups not in self._patches:
            parts, count = [], 0
            for steps in groups:
                at = self._steps_at + np.array(steps)[:, None] * len(Step._fields)
                args = self._table[at + _ARGS_AT] // 8 + np.arange(len(self._calls[steps[0]].args))
                words = np.hstack([at + _TASKS, at + _THREADS, args])
                sources = np.broadcast_to(count + np.arange(words.shape[1]), words.shape)
                parts.append(np.reshape([words, sources, self._table[words] - self._table[words[0]]], (3, -1)))
                count += words.shape[1]
            words, sources, gaps = np.hstack(parts)
            self._patches[groups] = words, sources, gaps
        return self._patches[groups]

    def _copy(self) -> "Bound":
        other = object.__new__(Bound)
        vars(other).update(vars(self), _table=self._table.copy())
        return other

    def cycles(self) -> tuple[float, float]:
        """The work that the schedules estimate: in all, and of each kernel's busiest thread."""
        rounds = (
            call.cycles / call.tasks * math.ceil(call.tasks / self._helpers(call)) for call in self._calls if call.tasks
        )
        return self._cycles, sum(rounds)

    def _helpers(self, call: Dispatch) -> int:
        return min(self._team, call.tasks) if call.cycles > PARALLEL_CYCLES else 1

    def run(self, arrays: Sequence[object], checks: Checks = Checks.ALL, spare: list[Array] = _arenas) -> int:
        """Returns one of the runner's statuses. Unless it is DONE, nothing has run."""
        try:
            arena = spare.pop()
        except IndexError:
            arena = aligned_bytes(self._arena_bytes, threads.HUGE_PAGE)
        status = self._enter[checks](self._table, arena, *arrays)
        if status == SMALL_ARENA:
            arena = aligned_bytes(self._arena_bytes, threads.HUGE_PAGE)
            status = self._enter[checks](self._table, arena, *arrays)
        spare.append(arena)
        if status > 0:
            raise InvalidArgument(self._faults[self._kernels[status - 1]])
        return status

    def run_checked(self, arrays: Sequence[Data], may_overlap: bool = False) -> int:
        """For data that is known to fit. Returns DONE or OVERLAP."""
        status = self.run(self._usual(arrays), Checks.LAYOUTS if may_overlap else Checks.OVERLAP)
        assert status != MISMATCH, "an array changed its shape during the call"
        return status

    def time_steps(self, arrays: Sequence[Data]) -> list[float]:
        """Runs the kernels one by one, and returns the seconds that each took, over all its steps if it is repeated."""
        seconds, spare = [0.0] * len(self._faults), list[Array]()
        with contextlib.suppress(IndexError):  # one arena for all the steps, which no other caller may take meanwhile
            spare.append(_arenas.pop())
        step, usual = self._copy(), self._usual(arrays)
        for number, kernel in enumerate(self._kernels):
            step._kernels = [kernel]
            step._table[[_STEPS_AT, _STEPS]] = 8 * (self._steps_at + number * len(Step._fields)), 1
            start = time.perf_counter()
            step.run(usual, Checks.LAYOUTS, spare)
            spent, cycles = time.perf_counter() - start, [part.cycles for part in self._calls[number].parts] or [1]
            for offset, share in enumerate(cycles):  # kernels that run as one are told apart by estimate alone
                seconds[kernel + offset] += spent * share / sum(cycles)
        _arenas.extend(spare)
        return seconds

    def _usual(self, arrays: Sequence[Data]) -> list[Array]:
        """The runner knows a type by the identity of NumPy's usual object for it."""
        flat = [data.buffer if isinstance(data, Memory) else data for data in arrays]
        return [array if array.dtype is dtype else array.view(dtype) for array, dtype in zip(flat, self._types)]


def _stretch(call: Dispatch, helpers: int) -> int:
    """How many tasks run between two looks for signals. For most kernels, more than a patch could give them."""
    if call.cycles / helpers <= _STRETCH_CYCLES:
        return 1 << 62
    return math.ceil(call.tasks * _STRETCH_CYCLES / call.cycles) * helpers


def _expectation(parameter: Parameter) -> list[int]:
    desc = parameter.desc if parameter.desc.is_array else Desc.dense((parameter.desc.nbytes,), U8)
    size = desc.dtype.numpy.itemsize
    axes = [(evaluate(extent), evaluate(stride) * size) for extent, stride in zip(desc.shape, desc.strides)]
    low = sum((extent - 1) * stride for extent, stride in axes if stride < 0)
    types = id(desc.dtype.numpy), _capsule_type(desc.dtype)
    head = Argument(*types, desc.ndim, parameter.is_written, low, low + desc.nbytes)
    return [*head, *(word for axis in axes for word in axis)]


def _capsule_type(dtype: DType) -> int:
    """A code, the bits and one lane. No tensor has 4 bits, so none passes for a type of those."""
    return _DLPACK_CODES.get(dtype, _DLPACK_CODES[dtype.kind]) | dtype.logical.bits << 8 | 1 << 16


@functools.cache
def _native() -> list[Callable[..., int]]:
    loaded = immortal(jit.load(Runner(PORTABLE)))
    name = immortal(ctypes.create_string_buffer(b"enter"))
    method = immortal((ctypes.c_size_t * 4)(ctypes.addressof(name), loaded.address, _METH_FASTCALL, 0))
    new_function = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(("PyCFunction_NewEx", ctypes.pythonapi))
    with jit.lock:
        forking.stop_workers[:] = [ctypes.CFUNCTYPE(None, ctypes.c_void_p)(loaded.library["stop"])]
    return [new_function(method, id(_FUNCTION_SELVES[checks]), None) for checks in Checks]
