"""The schedule of a Serial: which loops run on vectors, and where its private arrays lie."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from tilewright.core.dims import Dim, maximum, minimum, product
from tilewright.core.dtypes import S64
from tilewright.cpu.codegen.args import LOCAL_BYTES, Fields
from tilewright.cpu.codegen.point import cluster_strides
from tilewright.cpu.serial.emit import Search, SerialCode, Slot
from tilewright.cpu.target.isa import Isa
from tilewright.kernels.formula import (
    ZERO,
    Buffer,
    Const,
    Expr,
    Load,
    Size,
    Term,
    axes_of,
    index,
    load,
    nodes,
    nodes_of,
    rewrite,
    size,
)
from tilewright.kernels.loops import rearranged
from tilewright.kernels.serial import (
    Block,
    Loop,
    Parallel,
    Private,
    Serial,
    Statement,
    When,
    Write,
    differs_by_turn,
    walk,
)

_MOST_SPILLS = 32  # tasks with private arrays outside their thread's memory. So many already take all its bandwidth


@dataclass(frozen=True)
class SerialSchedule:
    kernel: Serial = field(repr=False)  # with its kept axes merged. Vectors run along its last axis.
    isa: Isa = field(repr=False)

    def emit(self, fields: Fields) -> SerialCode:
        kernel = self.kernel
        known = {0, 1, *cluster_strides(kernel.places(), kernel.kept, self.isa.lanes)}
        body = tuple(each.rewritten(lambda formula: fields.formula(formula, known)) for each in kernel.body)
        slots = (
            Slot(fields.place(load(S64, buffer, 0, ())).address, fields.number(nbytes))
            for buffer, nbytes in kernel.private
        )
        return SerialCode(self.isa, tuple(map(fields.number, kernel.sizes[:-1])), body, tuple(slots))


def choose(kernel: Serial, isa: Isa) -> SerialSchedule:
    kernel, _ = rearranged(kernel, [range(kernel.kept), [kernel.kept]], [1, 1])
    return SerialSchedule(replace(kernel, body=tuple(_vectorised(kernel.body, kernel.kept))), isa)


def with_arrays_in_threads(kernel: Serial) -> Serial:
    """A thread keeps the private arrays in its own memory, which its cache has from the point before.

    Their buffers are left for those that do not fit there, with room for each task, and have no bytes otherwise.
    """
    tasks = minimum(product(kernel.sizes[:-1]), _MOST_SPILLS)
    ends = itertools.accumulate(nbytes for _, nbytes in kernel.private)
    moved = {
        buffer: Private(Buffer(tasks * nbytes * _spills(end)), nbytes)
        for (buffer, nbytes), end in zip(kernel.private, ends)
    }

    def change(node: Expr) -> Expr:
        if not isinstance(node, Load) or node.buffer not in moved:
            return node
        further = node.further if node.offset == 0 else node.further + size(node.offset)
        return load(node.dtype, moved[node.buffer].buffer, 0, (), further, node.valid)

    return kernel.rewritten(lambda formulas: rewrite(formulas, change), private=tuple(moved.values()))


def most_tasks(kernel: Serial) -> Dim:
    """That those buffers have room for."""
    points, spills = product(kernel.sizes[:-1]), _spills(sum(nbytes for _, nbytes in kernel.private))
    return spills * _MOST_SPILLS + (1 - spills) * points


def _spills(nbytes: Dim) -> Dim:
    """1 or 0."""
    return minimum(maximum(nbytes, 0) // (LOCAL_BYTES + 1), 1)


def _vectorised(body: tuple[Statement, ...], axis: int) -> Iterator[Statement]:
    for statement in body:
        match statement:
            case Parallel(counter):
                yield statement.rewritten(lambda formula: _along(formula, counter, axis))
            case Loop(counter, start, stop, Size(dim=1), body=[When() as test]) if _can_look_ahead(test, counter):
                condition = _along(test.condition, counter, axis)
                yield Search(counter, start, stop, condition, body=tuple(_vectorised(test.body, axis)))
            case Block():
                yield replace(statement, body=tuple(_vectorised(statement.body, axis)))
            case _:
                yield statement


def _can_look_ahead(test: When, counter: Expr) -> bool:
    """Whether a loop's only statement has a condition that no earlier turn changes."""
    parts = nodes([test.condition])
    places = (each.place for each in walk(test.body) if isinstance(each, Write))
    written = {place.buffer for place in places if isinstance(place, Load)}
    is_stable = written.isdisjoint(place.buffer for place in nodes_of(Load, test.condition))
    return counter in parts and is_stable and {*test.assigned()}.isdisjoint(parts)


def _along(formula: Expr, counter: Expr, axis: int) -> Expr:
    """With `axis` for the counter, and in the index maps wherever a position moves evenly with it."""

    def change(node: Expr) -> Expr:
        if not isinstance(node, Load):
            return node
        stride, rest = _linear(node.further, axis)
        if axis in axes_of(rest) or differs_by_turn(rest):
            return node
        return load(node.dtype, node.buffer, node.offset, [*node.terms, Term(axis, 1, stride)], rest, node.valid)

    return rewrite([formula], change, {counter: index(axis)})[0]


def _linear(position: Expr, axis: int) -> tuple[Dim, Expr]:
    """A stride and a rest, such that the position is `index(axis) * stride + rest`."""
    if position is index(axis):
        return 1, ZERO
    if position.op in ("add", "sub", "mul", "div") and axis in axes_of(position):
        (left, a), (right, b) = (_linear(operand, axis) for operand in position.operands)
        if position.op in ("add", "sub"):
            return left + (right if position.op == "add" else -right), position.on(a, b)
        first, second = map(_number, position.operands)
        if second is not None and (position.op == "mul" or second == 1):
            return left * second, position.on(a, b)
        if first is not None and position.op == "mul":
            return right * first, position.on(a, b)
    return 0, position


def _number(formula: Expr) -> Dim | None:
    return formula.dim if isinstance(formula, Size) else int(formula.value) if isinstance(formula, Const) else None
