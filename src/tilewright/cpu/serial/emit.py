"""Code for a Serial. Variables live in registers, and those of a Parallel's turns are vectors."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple

from tilewright.core.dtypes import BOOL, S64, U16, U32, U64
from tilewright.cpu.codegen.args import KERNEL_TYPES, LOCAL_BYTES, Arg, ArgLoad, ArgStore, Field, Frame, Word
from tilewright.cpu.codegen.emitter import Carried, Emitter
from tilewright.cpu.codegen.jit import Code
from tilewright.cpu.codegen.lanes import across_lanes, joined
from tilewright.cpu.codegen.point import Point, accumulated, vectors
from tilewright.cpu.codegen.value import Value, unravel
from tilewright.kernels.formula import Expr
from tilewright.kernels.serial import (
    Accumulate,
    Assign,
    Block,
    Loop,
    Parallel,
    Prefetch,
    Statement,
    When,
    While,
    Write,
    walk,
)

_BITS = {dtype.bits: dtype for dtype in (U16, U32, U64)}


class Points(NamedTuple, Generic[Word]):
    per_task: Word
    points: Word


class Slot(NamedTuple):
    """A private array."""

    address: Field  # of its buffer, which has room for each task if the thread's own memory has none
    nbytes: Arg


@dataclass(frozen=True)
class Search(Block):
    """A Loop that has a body only where the condition holds, which is tested for many turns at once."""

    counter: Expr
    start: Expr
    stop: Expr
    condition: Expr


@dataclass(frozen=True)
class SerialCode(Code):
    sizes: tuple[Arg, ...]  # of the kept axes
    body: tuple[Statement, ...]
    slots: tuple[Slot, ...]

    def emit(self, e: Emitter) -> None:
        with e.function("kernel", *KERNEL_TYPES) as (args, bases, local, task):
            header, frame = Frame.after(Points[Value], e, args, bases)
            start = e.constant(0)
            for address, nbytes in self.slots:
                stop, spilled = start + frame.number(nbytes), frame.address(address).at(task * frame.number(nbytes))
                frame.relocate(address, (stop <= LOCAL_BYTES).select(local.at(start), spilled))
                start = stop
            first = task * header.per_task
            with e.loop(first, (first + header.per_task).minimum(header.points)) as point:
                _Scope(Point(frame, unravel(point, [*map(frame.number, self.sizes)]))).run(self.body)


class _Scope:
    """A block that is being emitted. `point.values` has its variables, and nothing that a store could outdate."""

    def __init__(self, point: Point) -> None:
        self.point, self.e, self.variables = point, point.frame.e, point.values

    def run(self, body: Sequence[Statement]) -> None:
        for statement in body:
            here = self._copy()
            match statement:
                case Assign(variable, value):
                    self.variables[variable] = here.value(value).splat(here.lanes)
                case Write(ArgLoad() as place, value):
                    here.store(ArgStore(place, value))
                case Prefetch(ArgLoad() as place):
                    self.e.prefetch(here.address(place))
                case Accumulate(variable):
                    before, mask = self.variables[variable], here.mask
                    after = accumulated(statement.reduction, before, here)
                    self.variables[variable] = after if mask is None else mask.select(after, before)
                case Parallel():
                    self._parallel(statement, here.value(statement.stop))
                case Block():
                    with self._carrying(statement) as carried:
                        self._block(statement, here, carried)

    def _block(self, block: Block, here: Point, carried: Carried) -> None:
        """Each loop stands in a branch of its own, so that no load or division is hoisted to where it may not run."""
        e = self.e
        match block:
            case When(condition):
                with e.when(here.value(condition), carried):
                    self._enter(block, carried, self._copy())
            case While(condition):
                with e.when(here.value(condition), carried), e.repeat(carried) as again:
                    again(self._enter(block, carried, self._copy()).value(condition))
            case Loop(counter):
                start, stop, step = map(here.value, (block.start, block.stop, block.step))
                with e.when(start < stop, carried), e.loop(start, stop, step, carried) as turn:
                    self._enter(block, carried, self._copy({counter: turn}))
            case Search(counter):
                for turn in self._search(block, here.value(block.start), here.value(block.stop), carried):
                    self._enter(block, carried, self._copy({counter: turn}))

    def _parallel(self, block: Parallel, stop: Value) -> None:
        e, lanes = self.e, self.e.isa.lanes
        reductions = {each.variable: each.reduction for each in walk(block.body) if isinstance(each, Accumulate)}
        before = {variable: self.variables[variable] for variable in reductions}
        self.variables |= {x: e.constant(reduction.identity(), x.dtype, lanes) for x, reduction in reductions.items()}
        has_tail = stop.known is None or stop.known % lanes != 0
        with self._carrying(block) as carried, e.when(stop > 0, carried):
            for [(first, count)] in vectors(e, e.constant(0), stop, lanes, 1, has_tail, carried):
                self._enter(block, carried, self._vector(first, count))
        for variable, reduction in reductions.items():
            partial = self.variables[variable]
            is_any = (variable.dtype, reduction.op) == (BOOL, "max")
            total = partial.any() if is_any else across_lanes(partial, reduction.combine)
            self.variables[variable] = reduction.combine(before[variable], total)

    def _search(self, block: Search, start: Value, stop: Value, carried: Carried) -> Iterator[Value]:
        """Emits the loops, and yields a turn that meets the condition. A word has a bit for each of the next turns."""
        e, lanes = self.e, self.e.isa.lanes
        span = min(4 * lanes, 64)
        with e.when(start < stop, carried), e.loop(start, stop, span, carried) as first:
            bits, is_whole = [e.constant(0)], first + span <= stop
            for applies, has_tail in (is_whole, False), (~is_whole, True):
                with e.when(applies, bits):
                    starts = (first + offset for offset in range(0, span, lanes))
                    points = (self._vector(at, stop - at if has_tail else None) for at in starts)
                    found = joined([point.value_or(block.condition, False) for point in points])
                    bits[0] = found.reinterpret(_BITS[span], 0).to(S64)
            carried += bits
            with e.loop_while(lambda: carried[-1].ne(0), carried):
                left = carried.pop()
                yield first + e.intrinsic("llvm.cttz.i64", S64, 0, left, e.constant(1, BOOL))
                carried.append(left & left - 1)
            carried.pop()

    def _copy(self, more: dict[Expr, Value] | None = None) -> Point:
        return replace(self.point, values=self.variables | (more or {}))

    def _vector(self, first: Value, count: Value | None) -> Point:
        outer = self.point.indices
        return replace(self._copy(), indices=[*outer, first], axis=len(outer), lanes=self.e.isa.lanes, count=count)

    def _outer(self, block: Block) -> list[Expr]:
        return [variable for variable in block.assigned() if variable in self.variables]

    @contextlib.contextmanager
    def _carrying(self, block: Block) -> Iterator[Carried]:
        """The variables that the block changes, for the emitter to carry through it."""
        outer = self._outer(block)
        yield (carried := [self.variables[variable] for variable in outer])
        self.variables |= zip(outer, carried)

    def _enter(self, block: Block, carried: Carried, point: Point) -> Point:
        """Emits the block's body, and returns the point as that leaves it."""
        outer = self._outer(block)
        point.values |= zip(outer, carried)
        _Scope(point).run(block.body)
        carried[:] = [point.values[variable] for variable in outer]
        return point
