"""Writing a Serial kernel. `with` is a loop or a branch in the kernel; Python's own `for` unrolls.

    s = Steps(replaced(shape, axis, 1), shape[axis])
    src, dst, total = s.row(source.read(), axis), s.row(target.element(), axis), s.variable(0.0, F32)
    with s.loop(shape[axis]) as i:
        s.set(total, total + src[i])
        dst[i] = total
    plan.add(s.kernel(cycles=4))

`src[i]` is a formula, which is worked out again wherever it is used. `s.variable(src[i])` holds what it is now.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TypeAlias

from tilewright.core.arrays import CACHE_LINE
from tilewright.core.dims import Dim, Shape, Symbolic, ceil_div, product
from tilewright.core.dtypes import S64, DType
from tilewright.kernels.formula import (
    ALWAYS,
    Affine,
    Buffer,
    Expr,
    Load,
    Term,
    axes_of,
    const,
    load,
    loop,
    masked,
    reindex,
    size,
)
from tilewright.kernels.plan import Reduction, Store
from tilewright.kernels.serial import (
    Accumulate,
    Assign,
    Block,
    Local,
    Loop,
    Parallel,
    Prefetch,
    Private,
    Serial,
    Statement,
    When,
    While,
    Write,
    differs_by_turn,
)

Position: TypeAlias = Expr | Dim  # a size stays out of the code, and `const(n, S64)` goes into it


def at(formula: Expr, axis: int, position: Position) -> Expr:
    """The formula with `position` for the index of `axis`."""
    own = position if isinstance(position, Expr) else Affine((), position)
    rank = max(axes_of(formula), default=0) + 1
    return reindex([formula], [own if number == axis else loop(number) for number in range(rank)])[0]


@dataclass(frozen=True)
class Row:
    """A formula as an array along one of its axes. If it is a Load, it can be stored to."""

    steps: "Steps"
    formula: Expr
    axis: int

    def __getitem__(self, position: Position) -> Expr:
        return at(self.formula, self.axis, position)

    def __setitem__(self, position: Position, value: Expr | float) -> None:
        self.steps.store(self[position], value)


class Steps:
    """The statements for each point of `sizes`, which works on about `length` elements."""

    def __init__(self, sizes: Shape, length: Dim) -> None:
        self.sizes, self._length = tuple(sizes), length
        self._body: list[Statement] = []
        self._private: list[Private] = []
        self._numbers = itertools.count()
        self._in_parallel = False
        self._mask = ALWAYS  # the turns of a parallel loop that the next statement is for

    def kernel(self, cycles: float, fault: str | None = None) -> Serial:
        """`cycles` estimates the time for each of the `length` elements, to decide how threads share the points."""
        sizes, body, private = (*self.sizes, self._length), tuple(self._body), tuple(self._private)
        return Serial(sizes=sizes, body=body, cycles=cycles, private=private, fault=fault)

    # Memory

    def row(self, formula: Expr, axis: int) -> Row:
        """The formula's other axes are the kernel's. `axis` has size 1 there, or comes after them."""
        return Row(self, formula, axis)

    def array(self, dtype: DType, length: Dim) -> Row:
        """Working memory of the point's own. It starts with anything in it."""
        nbytes, rank = ceil_div(length * (dtype.bits // 8), CACHE_LINE) * CACHE_LINE, len(self.sizes)
        self._private.append(Private(buffer := Buffer(product(self.sizes) * nbytes), nbytes))
        pitch = ceil_div(length, in_a_line := CACHE_LINE * 8 // dtype.bits) * in_a_line
        terms = [Term(a, 1, pitch * product(self.sizes[a + 1 :])) for a in range(rank) if self.sizes[a] != 1]
        return Row(self, load(dtype, buffer, 0, [*terms, Term(rank, 1, 1)]), rank)

    def store(self, place: Expr, value: Expr | float) -> None:
        value = place.lift(value)
        assert isinstance(place, Load) and value.dtype is place.dtype, f"a store of {value.dtype} to {place.dtype}"
        self._body.append(Write(self._masked(place), self._masked(value)))

    def store_along(self, stores: Iterable[Store], axis: int, position: Position) -> None:
        """For stores that are formulas of a result's axes, such as `Operation.finish` gives."""
        for place, value in stores:
            self.store(at(place, axis, position), at(value, axis, position))

    def prefetch(self, place: Expr) -> None:
        """For stores to more streams than a processor follows by itself. Each miss would hold up the later stores."""
        assert not self._in_parallel
        self._body.append(Prefetch(place))

    # Variables

    def variable(self, value: Expr | Dim | float, dtype: DType = S64) -> Expr:
        """It lasts to the end of the block. `dtype` is for a Python number."""
        if not isinstance(value, Expr):
            value = size(value).to(dtype) if isinstance(value, Symbolic) else const(value, dtype)
        self._body.append(Assign(variable := self._local(value.dtype, self._in_parallel), self._masked(value)))
        return variable

    def set(self, variable: Expr, value: Expr | Dim | float) -> None:
        value = self._masked(variable.lift(value))
        assert isinstance(variable, Local) and value.dtype is variable.dtype
        assert variable.is_per_turn == self._in_parallel, "the turns of a parallel loop can only `accumulate` into this"
        self._body.append(Assign(variable, value if self._mask is ALWAYS else self._mask.select(value, variable)))

    def accumulate(self, variable: Expr, op: str, term: Expr) -> None:
        """In a parallel loop: a "sum", "mul", "max" or "min" of `variable` and each turn's term, for after the loop."""
        assert self._in_parallel and not differs_by_turn(variable) and term.dtype is variable.dtype
        if self._mask is not ALWAYS:
            term = self._mask.select(self._masked(term), Reduction(op, term).identity())
        self._body.append(Accumulate(variable, op, term))

    # Control

    @contextlib.contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        """Where it differs between the turns of a parallel loop, it masks their loads, stores and assignments."""
        outer = self._mask
        if outer is ALWAYS and not differs_by_turn(condition):
            with self._block(When(condition)):
                yield
        else:
            self._mask = self.variable(condition if outer is ALWAYS else outer & condition)
            yield
            self._mask = outer

    def while_(self, condition: Expr) -> contextlib.AbstractContextManager[None]:
        assert not self._in_parallel
        return self._block(While(condition))

    @contextlib.contextmanager
    def loop(self, stop: Position, start: Position = 0, step: Position = 1) -> Iterator[Expr]:
        """Counts upwards. In a parallel loop, the bounds are the same for all turns."""
        bounds = [*map(_formula, (start, stop, step))]
        assert not differs_by_turn(*bounds)
        with self._block(Loop(counter := self._local(S64, False), *bounds)):
            yield counter

    @contextlib.contextmanager
    def parallel(self, stop: Position) -> Iterator[Expr]:
        """A loop in which no turn touches what another writes. Its turns are the lanes of vectors.

        A position that is the counter times a size or a number, plus what all turns share, needs no gather.
        """
        assert not self._in_parallel
        self._in_parallel = True
        with self._block(Parallel(counter := self._local(S64, True), _formula(stop))):
            yield counter
        self._in_parallel = False

    @contextlib.contextmanager
    def _block(self, block: Block) -> Iterator[None]:
        outer, self._body = self._body, []
        yield
        outer.append(replace(block, body=tuple(self._body)))
        self._body = outer

    def _local(self, dtype: DType, is_per_turn: bool) -> Expr:
        return Local.intern("local", dtype, number=next(self._numbers), is_per_turn=is_per_turn)

    def _masked(self, formula: Expr) -> Expr:
        return formula if self._mask is ALWAYS else masked(formula, self._mask)


def _formula(position: Position) -> Expr:
    return position if isinstance(position, Expr) else size(position)
