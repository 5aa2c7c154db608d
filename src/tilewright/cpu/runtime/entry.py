"""The runner as built-in functions of CPython. They only take the arrays apart, and drop the GIL.

They read NumPy's array objects directly: those fields are part of NumPy's ABI, since its own macros inline them.
A tensor comes as DLPack's capsule, which they read likewise. Each function's `self` is an array that holds a `Python`.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from tilewright.core.dtypes import F64, S32, S64, DType
from tilewright.cpu.codegen.args import PARALLEL_CYCLES, THREAD_BYTES
from tilewright.cpu.codegen.emitter import Emitter
from tilewright.cpu.codegen.value import POINTER, Value
from tilewright.cpu.runtime.binding import arguments_of
from tilewright.cpu.runtime.runner import OPERAND_BYTES, STOPPED, Runner
from tilewright.cpu.runtime.table import Argument, Operand, Plan, Table
from tilewright.engine.machine import DONE, MISMATCH, OVERLAP

SMALL_ARENA = -3
_WRITEABLE = 0x400
_DLPACK_CPU = 1


class Checks(IntEnum):
    """Each makes those before it too."""

    LAYOUTS = 0
    OVERLAP = 1
    ALL = 2  # also that the number of threads is still the table's


class Python(NamedTuple):
    checks: Any
    pool: Any  # the context variable that holds the pool's control block
    stop_check: Any  # and the one that may hold a function, which raises to stop a run
    array_type: Any
    dtypes: Any  # the addresses of two of NumPy's objects for each `kind` of Argument
    capsule_name: Any
    PyCapsule_GetPointer: Any
    PyCapsule_IsValid: Any
    PyContextVar_Get: Any
    PyErr_CheckSignals: Any
    PyEval_RestoreThread: Any
    PyEval_SaveThread: Any
    PyLong_FromSsize_t: Any
    PyObject_CallNoArgs: Any
    Py_DecRef: Any


@dataclass
class _Call:
    """Of one of the functions. Its first arguments are arrays of our own."""

    e: Emitter
    head: int
    own: Value
    objects: Value
    count: Value

    @property
    def python(self) -> Python:
        return self.e.load_words(Python, self.own)

    def member(self, array: Value, word: int, dtype: DType = POINTER) -> Value:
        """An array's words are data, ndim, shape, strides, base, dtype and flags."""
        return self.e.load(array.at(self.head + 8 * word), dtype)

    def data(self, number: int) -> Value:
        return self.member(self.e.load(self.objects.at(8 * number), POINTER), 0)

    def length(self, number: int) -> Value:
        return self.e.load(self.member(self.e.load(self.objects.at(8 * number), POINTER), 2))

    def give(self, status: Value | int) -> None:
        self.e.leave(self.e.call(self.python.PyLong_FromSsize_t.to(POINTER), status, returns=POINTER))

    def give_if(self, condition: Value, status: int) -> None:
        with self.e.when(condition):
            self.give(status)

    def operands(self, plan: Value, skipped: int) -> tuple[Value, Value]:
        """The other arguments, and their count."""
        e, count = self.e, self.count - skipped
        self.give_if(count > e.load_words(Plan, plan).arguments, MISMATCH)
        found = e.stack(self.count * OPERAND_BYTES)
        e.call("take", self.own, plan, self.objects.at(8 * skipped), count, found)
        return found, count

    def control(self) -> Value:
        return self.member(_current(self.e, self.python, self.python.pool), 0)


def _current(e: Emitter, python: Python, variable: Value) -> Value:
    """A context variable's value, which the context keeps alive, or null."""
    e.call(python.PyContextVar_Get.to(POINTER), variable, 0, found := e.stack(8), returns=S32)
    e.call(python.Py_DecRef.to(POINTER), value := e.load(found, POINTER))
    return value


def _has_other_threads(e: Emitter, control: Value, table: Table) -> Value:
    return e.load(control).ne(e.load(table.given.to(POINTER)))


@dataclass(frozen=True)
class Entry(Runner):
    head: int = object.__basicsize__  # of a Python object, whose last word is its type
    exports = ("python_solve", "python_bind", "python_fits", "python_run", "stop")

    def emit(self, e: Emitter) -> None:
        super().emit(e)
        self._take(e)
        _should_stop(e)
        with self._builtin(e, "python_solve") as call:  # plan, given, *inputs
            plan = call.data(0)
            status = e.call("solve", plan, *call.operands(plan, 2), call.data(1), returns=S64)
            call.give(status.eq(0).select(DONE, e.constant(MISMATCH)))
        with self._builtin(e, "python_bind") as call:  # plan, addresses, given, table
            call.give(e.call("bind", *map(call.data, range(4)), call.length(3), returns=S64))
        with self._builtin(e, "python_fits") as call:  # table, *inputs
            table = e.load_words(Table, pointer := call.data(0))
            status = e.call("check", pointer, *call.operands(table.plan.to(POINTER), 1), returns=S64)
            call.give((status.ne(0) | _has_other_threads(e, call.control(), table)).select(MISMATCH, e.constant(DONE)))
        with self._builtin(e, "python_run") as call:  # table, arena, *arrays
            _run(e, call)

    @contextlib.contextmanager
    def _builtin(self, e: Emitter, name: str) -> Iterator[_Call]:
        with e.function(name, POINTER, POINTER, S64, returns=POINTER) as (own, objects, count):
            yield _Call(e, self.head, e.load(own.at(self.head), POINTER), objects, count)

    def _take(self, e: Emitter) -> None:
        """Fills in an Operand for each object. What cannot be taken gets a type that no Argument has."""
        with e.function("take", *[POINTER] * 3, S64, POINTER) as (own, plan, objects, count, operands):
            call = _Call(e, self.head, own, objects, count)
            python = call.python
            with e.loop(0, count) as number:
                wanted = e.load_words(Argument, arguments_of(plan), number)
                item, operand = e.load(objects.at(number * 8), POINTER), operands.at(number * OPERAND_BYTES)
                is_array = e.load(item.at(self.head - 8)).eq(python.array_type)
                with e.when(is_array):
                    data, shape, strides, dtype = (call.member(item, word, S64) for word in (0, 2, 3, 5))
                    ndim, flags = (call.member(item, word, S32).to(S64) for word in (1, 6))
                    is_usable = (flags & _WRITEABLE).ne(0) | wanted.is_written.eq(0)
                    opaque, scalar = (e.load(python.dtypes.to(POINTER).at(wanted.kind * 16 + at)) for at in (0, 8))
                    # A dtype starts with its scalars' type, and has its byte order in the third byte after that.
                    own, order = (call.member(dtype.to(POINTER), word, S64) for word in (0, 1))
                    is_usable &= dtype.eq(opaque) | own.eq(scalar) & (order >> 16 & 255).ne(ord(">"))
                    dtype = is_usable.select(wanted.dtype, 0)
                    e.store_words(operand, Operand(data, dtype, ndim, shape, strides, 1, 0, 0))
                with e.when(~is_array):
                    _take_capsule(e, python, item, wanted, operand)


def _take_capsule(e: Emitter, python: Python, capsule: Value, wanted: Argument, operand: Value) -> None:
    """The offsets are those of DLTensor's fields."""
    name = python.capsule_name.to(POINTER)
    e.store_words(operand, [0, 0])
    with e.when(e.call(python.PyCapsule_IsValid.to(POINTER), capsule, name, returns=S32).ne(0)):
        tensor = e.call(python.PyCapsule_GetPointer.to(POINTER), capsule, name, returns=POINTER)
        device, ndim, dtype = (e.load(tensor.at(offset), S32).to(S64) for offset in (8, 16, 20))
        data, shape, strides, offset = (e.load(tensor.at(offset)) for offset in (0, 24, 32, 40))
        is_usable = device.eq(_DLPACK_CPU) & (strides.ne(0) | ndim.eq(0)) & ((dtype >> 8 & 255) >= 8)
        found = Operand(data.eq(0).select(0, data + offset), is_usable.select(dtype, 0), ndim, shape, strides, 0, 0, 0)
        e.store_words(operand, found._replace(unit=wanted.itemsize))


def _should_stop(e: Emitter) -> None:
    """Runs signal handlers and the caller's check. It gets the address of the `Python` and the thread's state."""
    with e.function("should_stop", POINTER, returns=S64) as (user,):
        python = e.load_words(Python, e.load(user, POINTER))
        e.call(python.PyEval_RestoreThread.to(POINTER), e.load(user.at(8), POINTER))
        has_raised = [e.call(python.PyErr_CheckSignals.to(POINTER), returns=S32).ne(0)]
        check = _current(e, python, python.stop_check)
        with e.when(~has_raised[0] & check.to(S64).ne(0), has_raised):
            result = e.call(python.PyObject_CallNoArgs.to(POINTER), check, returns=POINTER)
            e.call(python.Py_DecRef.to(POINTER), result)
            has_raised[0] = result.to(S64).eq(0)
        e.call(python.PyEval_SaveThread.to(POINTER), returns=POINTER)
        e.leave(has_raised[0].select(1, e.constant(0)))


def _run(e: Emitter, call: _Call) -> None:
    python, table = call.python, e.load_words(Table, pointer := call.data(0))
    operands, count = call.operands(plan := table.plan.to(POINTER), 2)
    is_unlike = count.ne(e.load_words(Plan, plan).arguments)
    is_unlike |= python.checks.eq(Checks.ALL) & _has_other_threads(e, control := call.control(), table)
    call.give_if(is_unlike | e.call("check", pointer, operands, count, returns=S64).ne(0), MISMATCH)
    with e.when(python.checks >= Checks.OVERLAP):
        call.give_if(e.call("overlap", plan, operands, returns=S64).ne(0), OVERLAP)
    call.give_if(call.length(1) - THREAD_BYTES < table.scratch_bytes, SMALL_ARENA)
    is_long, user = (table.cycles.bitcast(F64) > PARALLEL_CYCLES) | table.frame.ne(0), e.stack(16)
    with e.when(is_long):
        e.store_words(user, [call.own, e.call(python.PyEval_SaveThread.to(POINTER), returns=POINTER)])
    should_stop = is_long.select(e.symbol("should_stop"), e.constant(0, POINTER))
    status = e.call("run", pointer, operands, call.data(1), control, should_stop, user, returns=S64)
    with e.when(is_long):
        e.call(python.PyEval_RestoreThread.to(POINTER), e.load(user.at(8), POINTER))
    e.leave_if(status.eq(STOPPED), e.constant(0, POINTER))
    call.give(status)
