"""Serial, with one program for each point. All its threads follow the statements, and share a Parallel's turns."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator

from tilewright.core.dims import Dim, evaluate, product
from tilewright.core.dtypes import S32, DType
from tilewright.gpu.code import Code, Facts, Schedule
from tilewright.gpu.emitter import Emitter, Value, unravel
from tilewright.gpu.hardware import power_of_two
from tilewright.gpu.nest import reduced_across_lanes
from tilewright.gpu.target import Target
from tilewright.gpu.tile import Tile
from tilewright.kernels.formula import Expr
from tilewright.kernels.plan import Store
from tilewright.kernels.serial import (
    Accumulate,
    Assign,
    Block,
    Loop,
    Parallel,
    Prefetch,
    Serial,
    Statement,
    When,
    While,
    Write,
    differs_by_turn,
    walk,
)

_MAX_TURNS, _TURNS_PER_THREAD = 1024, 4  # of a Parallel, that a program takes at once


class InOrder:
    def __init__(self, kernel: Serial, target: Target) -> None:
        self.kernel, self.target = kernel, target

    def schedules(self) -> list[Schedule]:
        has_turns, warp = any(isinstance(each, Parallel) for each in walk(self.kernel.body)), self.target.warp_size
        turns = max(power_of_two(evaluate(self.kernel.sizes[-1]) * has_turns, _MAX_TURNS), warp)
        return [Schedule(1, turns, warps=max(turns // (warp * _TURNS_PER_THREAD), 1))]

    def code(self, schedule: Schedule, facts: Facts) -> Code:
        kernel, e = self.kernel, _AnySize(facts._replace(is_wide=True), schedule)  # as the counters are
        kept = kernel.sizes[: kernel.kept]
        _Statements(kernel, Tile(e, kernel.sizes).at(dict(enumerate(unravel(e.program(), kept))))).emit(kernel.body)
        return e.code(kernel.name, product(kept))


class _AnySize(Emitter):
    def size(self, dim: Dim, dtype: DType) -> Value:
        """These kernels take seconds to compile, so one serves all sizes. Vectors need to see only a stride of 1."""
        return super().size(dim, dtype) if dim in (0, 1) else self.number(dim, 1, dtype)


class _Statements:
    def __init__(self, kernel: Serial, point: Tile) -> None:
        self.e, self.point = point.e, point
        self.turns = point  # in a Parallel, without the lanes beyond its end
        self._no_programs = itertools.count(-1, -1)
        self.variables: dict[Expr, Value] = {}
        self.is_read = kernel.reads() | {buffer for buffer, _ in kernel.private}

    def emit(self, body: Iterable[Statement]) -> None:
        for statement in body:
            match statement:
                case Assign(variable, value):
                    self._set(variable, self._value(value))
                case Write(place, value):
                    self._write(Store.of(place, value))
                case Accumulate():
                    self._accumulate(statement)
                case When(condition):
                    with self._carrying(statement) as carried, self.e.when(self._test(condition), carried):
                        self._body(statement, carried)
                case While(condition):
                    with self._carrying(statement, self._test(condition)) as carried, self.e.while_any(carried):
                        self._body(statement, carried)
                        carried[0] = self._value(condition).fresh()
                case Loop(counter, start, stop, step):
                    first, last, stride = map(self._value, (start, stop, step))
                    with self._carrying(statement) as carried, self.e.loop(first, last, stride, carried) as position:
                        self.variables[counter] = position
                        self._body(statement, carried)
                case Parallel():
                    self._parallel(statement)
                case _:
                    assert isinstance(statement, Prefetch), "only a hint may be dropped"

    def _value(self, formula: Expr) -> Value:
        """From a new tile, which remembers no earlier load."""
        return (self.turns if differs_by_turn(formula) else self.point).given(self.variables).value(formula)

    def _test(self, condition: Expr) -> Value:
        """Hidden from Triton, which crashes on a load in a loop that it finds is never entered.

        Each has a disguise of its own, since a branch knows the value of its condition.
        """
        return self._value(condition) ^ self.e.program().eq(next(self._no_programs))

    def _set(self, variable: Expr, value: Value) -> None:
        shape = (1, self.e.schedule.block_n) if differs_by_turn(variable) else ()
        self.variables[variable] = value.broadcast(shape).fresh()

    def _write(self, store: Store) -> None:
        """Triton chooses which threads load or store an element, so even a turn's own accesses need barriers."""
        self.turns.given(self.variables).store([store], after_reading=True)
        if store.place.buffer in self.is_read:
            self.e.barrier()

    def _accumulate(self, statement: Accumulate) -> None:
        reduction, total = statement.reduction, self.variables[statement.variable]
        terms = self.turns.where(self._value(reduction.term), reduction.identity())
        result = reduced_across_lanes(reduction, terms.to(S32) if terms.dtype.bits < 32 else terms, None)
        self._set(statement.variable, reduction.combine(total, result.to(total.dtype)))

    def _parallel(self, statement: Parallel) -> None:
        e, stop, width = self.e, self._value(statement.stop), self.e.schedule.block_n
        with self._carrying(statement) as carried, e.loop(0, stop, width, carried) as start:
            self.variables[statement.counter] = counter = start + e.lanes(width, 1)
            self.turns = self.point.masked((), counter < stop)
            self._body(statement, carried)
        self.turns = self.point

    def _outer(self, block: Block) -> list[Expr]:
        return [variable for variable in block.assigned() if variable in self.variables]

    @contextlib.contextmanager
    def _carrying(self, block: Block, *first: Value) -> Iterator[list[Value]]:
        """Gives `first`, then the variables that the block changes and that outlast it."""
        before, outer = dict(self.variables), self._outer(block)
        yield (carried := [*first, *(before[variable] for variable in outer)])
        self.variables = before | dict(zip(outer, carried[len(first) :]))

    def _body(self, block: Block, carried: list[Value]) -> None:
        outer = self._outer(block)
        first = len(carried) - len(outer)
        self.variables.update(zip(outer, carried[first:]))
        self.emit(block.body)
        carried[first:] = (self.variables[variable] for variable in outer)
