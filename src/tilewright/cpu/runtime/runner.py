"""The one native call that runs a program: it checks the arrays, then walks a table of kernels.

It is a built-in function, `enter(table, arena, *arrays)`, and reads NumPy's array objects directly: those fields are
part of NumPy's ABI, since its own macros inline them. A tensor comes as DLPack's capsule, which it reads likewise.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from tilewright.core.dtypes import BOOL, S32, S64
from tilewright.cpu.codegen.args import THREAD_BYTES
from tilewright.cpu.codegen.emitter import Emitter
from tilewright.cpu.codegen.jit import Code
from tilewright.cpu.codegen.value import POINTER, Value
from tilewright.cpu.runtime import pool
from tilewright.engine.machine import DONE, MISMATCH, OVERLAP
from tilewright.engine.memory_plan import ABSOLUTE, FIRST_ARGUMENT, SCRATCH

# `enter` returns this, one of a Machine's statuses, or the number, from 1, of the step that found a fault.
SMALL_ARENA = -3
_WRITEABLE = 0x400
_DLPACK_CPU = 1
_PYTHONS = (
    "PyCapsule_GetPointer",
    "PyCapsule_IsValid",
    "PyErr_CheckSignals",
    "PyEval_RestoreThread",
    "PyEval_SaveThread",
    "PyLong_FromSsize_t",
)


class Checks(IntEnum):
    """Each makes those before it too."""

    LAYOUTS = 0
    OVERLAP = 1
    ALL = 2  # also that the number of threads is still the table's


class Table(NamedTuple):
    """Followed by the arguments; then, at `steps_at`, by the steps; then by their args."""

    control: Any
    array_type: Any
    capsule_name: Any
    threads: Any
    arena_bytes: Any
    arguments: Any
    steps_at: Any
    steps: Any
    releases_gil: Any


class Argument(NamedTuple):
    """Followed by each axis's size and stride in bytes."""

    dtype: Any  # the address of NumPy's object
    capsule_dtype: Any  # DLPack's DLDataType, as one number
    ndim: Any
    is_written: Any
    low: Any  # the bytes it spans, from its first element's
    high: Any


class Step(NamedTuple):
    function: Any
    args_at: Any
    tasks: Any
    threads: Any
    checks_signals: Any  # after each stretch
    stretch: Any  # of tasks


@dataclass(frozen=True)
class Runner(Code):
    head: int = object.__basicsize__  # of a Python object, whose last word is its type
    exports = ("enter", "stop")
    imports = (*pool.IMPORTS, *_PYTHONS)

    def emit(self, e: Emitter) -> None:
        pool.emit_pool(e)
        with e.function("enter", POINTER, POINTER, S64, returns=POINTER) as (own, objects, count):
            checks = self._member(e, own, 0, S64)
            start, arena = (self._member(e, e.load(objects.at(8 * n), POINTER), 0) for n in (0, 1))
            table = _read(Table, e, start)
            control = table.control.to(POINTER)
            bases, spans = e.stack((count + FIRST_ARGUMENT) * 8), e.stack(count * 24)
            _return_if(
                e,
                (count - 2).ne(table.arguments) | (e.load(control).ne(table.threads) & checks.eq(Checks.ALL)),
                MISMATCH,
            )
            self._take_arguments(e, table, start.at(8 * len(Table._fields)), objects.at(16), bases, spans)
            with e.when(checks >= Checks.OVERLAP):
                _refuse_overlap(e, spans, table.arguments)
            arena_bytes = e.load(self._member(e, e.load(objects.at(8), POINTER), 2))
            _return_if(e, arena_bytes < table.arena_bytes, SMALL_ARENA)
            e.store(bases.at(8 * ABSOLUTE), 0)
            e.store(bases.at(8 * SCRATCH), arena.at(THREAD_BYTES))
            _run_steps(e, table, start, bases, arena)

    def _member(self, e: Emitter, array: Value, word: int, dtype: Any = POINTER) -> Value:
        """An array's words are data, ndim, shape, strides, base, dtype and flags."""
        return e.load(array.at(self.head + 8 * word), dtype)

    def _take_arguments(
        self, e: Emitter, table: Table, first: Value, objects: Value, bases: Value, spans: Value
    ) -> None:
        cursor = [first]
        with e.loop(0, table.arguments, 1, cursor) as number:
            wanted, array = _read(Argument, e, cursor[0]), e.load(objects.at(number * 8), POINTER)
            axes = cursor[0].at(8 * len(Argument._fields))
            is_array = e.load(array.at(self.head - 8)).eq(table.array_type)
            found = [e.constant(0), e.constant(0, POINTER), e.constant(0, POINTER), e.constant(1)]
            with e.when(is_array, found):
                found[:3] = self._of_array(e, array, wanted)
            with e.when(~is_array, found):
                found[:] = _of_capsule(e, array, table.capsule_name.to(POINTER), wanted)
            data, shape, strides, unit = found
            with e.loop(0, wanted.ndim) as axis:
                size, stride = e.load(axes.at(axis * 16)), e.load(axes.at(axis * 16 + 8))
                stride_matters = (size > 1) & (wanted.low < wanted.high)
                other_stride = (e.load(strides.at(axis * 8)) * unit).ne(stride) & stride_matters
                _return_if(e, e.load(shape.at(axis * 8)).ne(size) | other_stride, MISMATCH)
            e.store(bases.at((number + FIRST_ARGUMENT) * 8), data)
            for place, word in enumerate([data + wanted.low, data + wanted.high, wanted.is_written]):
                e.store(spans.at(number * 24 + 8 * place), word)
            cursor[0] = axes.at(wanted.ndim * 16)

    def _of_array(self, e: Emitter, array: Value, wanted: Argument) -> list[Value]:
        """Its address, shape and strides."""
        is_read_only = (self._member(e, array, 6, S32) & _WRITEABLE).eq(0)
        dtype, ndim = self._member(e, array, 5, S64), self._member(e, array, 1, S32).to(S64)
        is_unlike = dtype.ne(wanted.dtype) | ndim.ne(wanted.ndim)
        _return_if(e, is_unlike | (is_read_only & wanted.is_written.to(BOOL)), MISMATCH)
        return [self._member(e, array, 0, S64), self._member(e, array, 2), self._member(e, array, 3)]


def _of_capsule(e: Emitter, capsule: Value, name: Value, wanted: Argument) -> list[Value]:
    """The same, and the bytes in which the strides count. The offsets are those of DLTensor's fields."""
    _return_if(e, e.call("PyCapsule_IsValid", capsule, name, returns=S32).eq(0), MISMATCH)
    tensor = e.call("PyCapsule_GetPointer", capsule, name, returns=POINTER)
    device, ndim, dtype = (e.load(tensor.at(offset), S32).to(S64) for offset in (8, 16, 20))
    data, shape, strides = e.load(tensor), e.load(tensor.at(24), POINTER), e.load(tensor.at(32), POINTER)
    is_unlike = device.ne(_DLPACK_CPU) | dtype.ne(wanted.capsule_dtype) | ndim.ne(wanted.ndim)
    is_missing = (data.eq(0) & (wanted.low < wanted.high)) | (strides.to(S64).eq(0) & ndim.ne(0))
    _return_if(e, is_unlike | is_missing, MISMATCH)
    return [data + e.load(tensor.at(40)), shape, strides, dtype >> 11 & 31]


def _read(struct: Any, e: Emitter, pointer: Value) -> Any:
    return struct(*(e.load(pointer.at(8 * number)) for number in range(len(struct._fields))))


def _return(e: Emitter, status: Value | int) -> None:
    e.leave(e.call("PyLong_FromSsize_t", status, returns=POINTER))


def _return_if(e: Emitter, condition: Value, status: int) -> None:
    with e.when(condition):
        _return(e, status)


def _refuse_overlap(e: Emitter, spans: Value, count: Value) -> None:
    def span(number: Value) -> list[Value]:
        return [e.load(spans.at(number * 24 + 8 * place)) for place in range(3)]

    with e.loop(0, count) as written:
        low, high, is_written = span(written)
        with e.when(is_written.ne(0)), e.loop(0, count) as other:
            other_low, other_high, _ = span(other)
            _return_if(e, other.ne(written) & (low.maximum(other_low) < high.minimum(other_high)), OVERLAP)


def _run_steps(e: Emitter, table: Table, start: Value, bases: Value, arena: Value) -> None:
    fault = arena.at(THREAD_BYTES)
    e.store(fault, e.constant(0, S32))
    thread_state = [e.constant(0, POINTER)]
    with e.when(table.releases_gil.ne(0), thread_state):
        thread_state[0] = e.call("PyEval_SaveThread", returns=POINTER)

    def finish(status: Value | int) -> None:
        with e.when(table.releases_gil.ne(0)):
            e.call("PyEval_RestoreThread", thread_state[0])
        _return(e, status)

    with e.loop(0, table.steps) as number:
        step = _read(Step, e, start.at(table.steps_at).at(number * (8 * len(Step._fields))))
        function, args = step.function.to(POINTER), start.at(step.args_at)
        with e.loop(0, step.tasks, step.stretch) as first:
            last = (first + step.stretch).minimum(step.tasks)
            e.call("share", table.control.to(POINTER), function, args, bases, arena, first, last, step.threads)
            with e.when(e.load(fault, S32).ne(0)):
                finish(number + 1)
            with e.when(step.checks_signals.ne(0)):
                e.call("PyEval_RestoreThread", thread_state[0])
                with e.when(e.call("PyErr_CheckSignals", returns=S32).ne(0)):
                    e.leave(e.constant(0, POINTER))
                e.call("PyEval_SaveThread", returns=POINTER)
    finish(DONE)
