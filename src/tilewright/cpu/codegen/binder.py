"""Native code that cuts a kernel into tasks, once the sizes are known. One serves every kernel of its kind."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

from tilewright.core.dtypes import F64, S64
from tilewright.cpu.codegen.emitter import Emitter
from tilewright.cpu.codegen.jit import Code
from tilewright.cpu.codegen.value import POINTER, Value
from tilewright.cpu.target.isa import PORTABLE, Isa

TOO_LARGE, SMALL_TABLE = -4, -5  # the statuses of a binding that has failed
_MOST = 1 << 52  # of words and of cycles: more than any machine has, and too few to overflow


@functools.cache
def baseline(triple: str) -> Isa:
    """For code that needs no vectors, which then serves every processor of an architecture."""
    return replace(PORTABLE, triple=triple)


class Dispatch(NamedTuple):
    """What a binder gives. The header of the kernel's args follows it."""

    tasks: Any
    cycles: Any  # roughly, on one thread, as the bits of an f64
    function: Any


class Heap(NamedTuple):
    """The room that is left in a table. `pointer` is to two addresses: of its first free word, and of its end."""

    e: Emitter
    pointer: Value

    def allocate(self, words: Value | int) -> Value:
        """Where they do not fit, the function returns, and the first address tells how much was needed."""
        e, start = self.e, self.e.load(self.pointer)
        e.store(self.pointer, stop := start + e.integer(words).minimum(_MOST) * 8)
        e.leave_if(stop > e.load(self.pointer.at(8)), SMALL_TABLE)
        return start.to(POINTER)


@dataclass(frozen=True)
class Binder(Code):
    """`kernel(parameters, result, heap)` fills in a Dispatch and a header, and returns 0 or a status."""

    header: ClassVar[type[tuple[Any, ...]]]

    def emit(self, e: Emitter) -> None:
        with e.function("kernel", POINTER, POINTER, POINTER, returns=S64) as (parameters, result, heap):
            e.store(result, 0)  # no tasks, if it leaves early
            dispatch, header = self.bind(e, parameters, Heap(e, heap))
            e.store_words(result, [*dispatch._replace(cycles=dispatch.cycles.bitcast(S64)), *header])
            e.leave(0)

    def bind(self, e: Emitter, parameters: Value, heap: Heap) -> tuple[Dispatch, Sequence[Value | int]]:
        raise NotImplementedError


def real(number: Value) -> Value:
    return number.to(F64)


def rounded_down(number: Value) -> Value:
    return (number < _MOST).select(number, _MOST).to(S64)


def rounded_up(number: Value) -> Value:
    return (whole := rounded_down(number)) + (real(whole) < number).to(S64)
