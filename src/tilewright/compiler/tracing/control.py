"""Recording branches and loops. Each function is traced once, into a block."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Self

import numpy as np

from tilewright.compiler.tracing import arithmetic
from tilewright.compiler.tracing.trace import Trace
from tilewright.compiler.tracing.traced import Traced
from tilewright.core.callers import call_given
from tilewright.core.dims import Dim, maximum
from tilewright.core.dtypes import F32
from tilewright.core.errors import InvalidArgument, invalid
from tilewright.core.tree import leaves, map_leaves, outline, refill
from tilewright.kernels.ranges import upper_bound
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.graph import Node, Requirement, Value, made_by_all
from tilewright.primitives.control.blocks import Block, Cond, Control, WhileLoop
from tilewright.primitives.control.sizes import measured
from tilewright.primitives.elementwise.reorder import Reorder
from tilewright.primitives.movement.indexing import Span
from tilewright.primitives.movement.views import Aliases, Reshape, Slice, SliceBackward

ONE_FLAG = "one truth value (np.any and np.all make one of many)"
_KINDS = {"bool": 0, "unsigned": 1, "signed": 1, "float": 2}


class Draft:
    """A block that still names the values around it. `nest` is what its function returned, with values as leaves."""

    def __init__(self, trace: Trace, where: str) -> None:
        self.trace, self.where, self.nodes, self.requirements = trace, where, list[Node](), list[Requirement]()

    def recording(self) -> AbstractContextManager[None]:
        return self.trace.block(self.nodes, self.requirements)

    def finish(self, function: Callable[[], Any]) -> Self:
        with self.recording():
            self.nest = _values(self.trace, function(), self.where)
        self.paths, self.results = [*leaves(self.nest, self.where)], [*leaves(self.nest).values()]
        return self

    def inline(self) -> None:
        self.trace.inline(self.nodes, self.requirements)

    def conform(self, number: int, like: Value, expected: str) -> None:
        """Gives a result the shape and the type of `like`."""
        trace, value, (name, _, argument) = self.trace, self.results[number], self.paths[number].partition(": ")
        if (value.shape, value.dtype) == (like.shape, like.dtype):
            return
        with self.recording():
            ask = Checker(name, trace.graph.requirements)
            ask.shape(argument, value.shape, like.shape, f"shape {like.shape}, {expected}")
            if value.dtype is not like.dtype:
                if not _yields(value, like):
                    raise ask.error(argument, f"type {like.dtype}, {expected}", value.dtype)
                value = _converted(trace, value, like, self.paths[number])
            if value.shape != like.shape:
                value = trace.record(Reshape(value, like.shape))
        self.results[number] = value

    def pad(self, number: int, room: dict[int, Dim]) -> None:
        """Makes a result this long on these axes. Its own sizes there become further results."""
        trace, value = self.trace, self.results[number]
        with self.recording():
            shape = tuple(room.get(axis, size) for axis, size in enumerate(value.shape))
            self.results[number] = trace.record(SliceBackward(value, shape, tuple(Span(0, n, 1) for n in value.shape)))
            self.results += [trace.value(value.shape[axis], self.where) for axis in room]
            self.paths += [self.paths[number]] * len(room)

    def written(self) -> set[Value]:
        base = Aliases(self.nodes).base
        return {base(value) for node in self.nodes for value in node.overwritten.values()}


def cond(trace: Trace, predicate: Value, branches: Sequence[Callable[[], Any]]) -> Any:
    """Returns values, nested as the branches' results are."""
    _check_flag(predicate, "cond: predicate")
    names = "cond: if_true's result", "cond: if_false's result"
    return joined(trace, predicate, [Draft(trace, name).finish(branch) for branch, name in zip(branches, names)])


def joined(trace: Trace, predicate: Value, drafts: Sequence[Draft], any_sizes: bool = False) -> Any:
    """With `any_sizes`, results may differ even in sizes that do not depend on the data."""
    first, second = drafts
    if outline(first.nest) != outline(second.nest):
        raise InvalidArgument(
            f"{second.where}: expected {outline(first.nest)}, as if_true's, got {outline(second.nest)}"
        )
    rooms = {number: _room(trace, drafts, number, any_sizes) for number in range(len(first.results))}
    for (number, room), draft in itertools.product(rooms.items(), drafts):
        if room:
            draft.pad(number, room)
    results, new = [], []
    for number, (a, b) in enumerate(zip(first.results, second.results)):
        if a is b:  # it is from outside, and needs no copy
            results.append(a)
            continue
        typed = b if _yields(a, b) else a
        like = Value(a.shape, typed.dtype, a.is_weak and b.is_weak)
        for draft in drafts:
            draft.conform(number, like, "as in the other branch")
        results.append(like)
        new.append(number)
    for draft in drafts:
        draft.results = [draft.results[number] for number in new]
    _record(trace, Cond(*_closed(drafts, {}, ()), predicate), [results[number] for number in new])
    sizes = iter(results[len(rooms) :])
    for number, room in rooms.items():
        if room:
            index = [slice(Traced(trace, next(sizes)) if axis in room else None) for axis in range(max(room) + 1)]
            results[number] = trace.record(Slice(results[number], tuple(index)))
    return refill(first.nest, results)


def while_loop(trace: Trace, condition: Callable[[Any], Any], body: Callable[[Any], Any], state: Any) -> Any:
    """Returns values, nested as `state` is."""
    initial, known = [*leaves(_values(trace, state, "while_loop: state")).values()], len(trace.residuals)
    while True:
        own = [trace.parameter(value) for value in initial]

        def traced(function: Callable[[Any], Any], name: str, own: list[Value] = own) -> Draft:
            given = refill(state, (Traced(trace, value) for value in own))
            return Draft(trace, f"while_loop: {name}'s result").finish(lambda: call_given(function, given))

        turn = traced(body, "body")
        if outline(turn.nest) != outline(state):
            raise InvalidArgument(f"{turn.where}: expected {outline(state)}, as the state is, got {outline(turn.nest)}")
        # A Python number takes the type that a turn gives it, and the body is then traced with that.
        if not (numbers := [n for n, pair in enumerate(zip(own, turn.results)) if _yields(*pair)]):
            break
        for number in numbers:
            initial[number] = _converted(trace, initial[number], turn.results[number], "while_loop: state")
        trace.close(own)
    test = traced(condition, "condition")
    if not isinstance(test.nest, Value):
        raise InvalidArgument(f"{test.where}: expected one truth value, got {outline(test.nest)}")
    _check_flag(test.nest, test.where)

    # An array that each turn hands on is the one that came in, as in Python. So a cache is written where it lies.
    written, kept = turn.written() | test.written(), dict[Value, Value]()
    for number, (value, start) in enumerate(zip(own, initial)):
        if turn.results[number] is value and (value not in written or trace.is_writable(start)):
            kept[value] = start
        turn.conform(number, value, "as the state has")
    carried = [number for number, value in enumerate(own) if value not in kept]
    turn.results = [turn.results[number] for number in carried]
    parts = _closed([test, turn], kept, tuple(own[number] for number in carried))
    results = [kept.get(value) or Value(value.shape, value.dtype, value.is_weak) for value in own]
    loop = WhileLoop(*parts, tuple(initial[n] for n in carried))
    _refuse_stale(trace, loop, known)
    _record(trace, loop, [results[n] for n in carried])
    trace.close(own)
    return refill(state, results)


def _values(trace: Trace, nest: Any, where: str) -> Any:
    return map_leaves(lambda leaf, path: trace.value(leaf, path), nest, where)


def _check_flag(flag: Value, where: str) -> None:
    if any(size != 1 for size in flag.shape):
        raise invalid(where, ONE_FLAG, flag.shape)


def _yields(value: Value, other: Value) -> bool:
    """Whether it is a Python number that takes the other's type."""
    own, others = _KINDS[value.dtype.kind], _KINDS[other.dtype.kind]
    return value.is_weak and (own < others or (own == others and not other.is_weak))


def _converted(trace: Trace, number: Value, like: Value, where: str) -> Value:
    if number in trace.graph.constants and not like.dtype.is_float:
        arithmetic.fitted(int(np.asarray(trace.graph.constants[number])), like.dtype, where)
    wide = trace.record(Reorder(number), number.dtype)  # an array, so that it does not pass through f32
    return arithmetic.record(trace, Reorder(wide), like.dtype, None, like.is_weak)


def _refuse_stale(trace: Trace, loop: WhileLoop, known: int) -> None:
    """A backward pass inside it reads in each turn what a forward pass before it has left."""
    written = set(map(trace.origin, loop.filled.values()))
    for first, read in trace.residuals[known:]:
        if first < len(trace.graph.nodes) and not written.isdisjoint(map(trace.origin, read)):
            raise InvalidArgument("vjp: while_loop: expected no write to what a gradient still needs")


def _room(trace: Trace, drafts: Sequence[Draft], number: int, any_sizes: bool) -> dict[int, Dim]:
    """Where a result's size depends on the data and on the branch, the most that it can be in either."""
    a, b = (draft.results[number].shape for draft in drafts)
    pairs = zip(a, b) if len(a) == len(b) else ()
    axes = [
        axis for axis, sizes in enumerate(pairs) if sizes[0] != sizes[1] and (any_sizes or trace.depends_on_data(sizes))
    ]
    most = measured(node for draft in drafts for node in draft.nodes) if axes else {}
    return {axis: maximum(upper_bound(a[axis], most), upper_bound(b[axis], most)) for axis in axes}


def _closed(
    drafts: Sequence[Draft], outside: dict[Value, Value], state: tuple[Value, ...]
) -> tuple[tuple[Value, ...], tuple[int, ...], tuple[Block, ...]]:
    """A Control's fields. `outside` has what some of the drafts' own values stand for."""
    free: dict[Value, None] = {}
    for draft in drafts:
        used = (x for node in draft.nodes for x in (*leaves(node.operation).values(), *node.overwritten.values()))
        own = made_by_all(draft.nodes).union(state)
        free |= {x: None for x in itertools.chain(used, draft.results) if x not in own}
    written = set[Value]().union(*(draft.written() for draft in drafts))
    blocks = (Block((*state, *free), (*d.nodes,), (*d.results,), (*dict.fromkeys(d.requirements),)) for d in drafts)
    numbers = tuple(number for number, value in enumerate(free) if value in written)
    return tuple(outside.get(value, value) for value in free), numbers, tuple(blocks)


def _record(trace: Trace, operation: Control, results: list[Value]) -> None:
    trace.append(Node(operation, Value((), F32), extras=tuple(results)))  # a float, so that gradients come to it
