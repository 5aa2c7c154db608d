"""Branches and loops, as the compiler's own. A loop is unrolled only if its turns differ in more than sizes."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.compiler.tracing.control import Draft
from tilewright.compiler.tracing.traced import Traced
from tilewright.onnx import limits, values
from tilewright.onnx.arguments import carrier
from tilewright.onnx.bounds import assume_equal, less
from tilewright.onnx.control import ragged
from tilewright.onnx.control.branches import branched
from tilewright.onnx.control.loops import TRUE, Body, Loop, Turn, Unsettled
from tilewright.onnx.dependence import Undetermined, undetermined
from tilewright.onnx.node import Node, operator, read_axis
from tilewright.onnx.operators.sequences import are_alike, stacked, whole
from tilewright.onnx.values import INT64, Ragged, Rows, Tensor, is_sequence
from tilewright.ops.tracing import current_trace

MAX_ITERATIONS = 1024


@operator("If")
def _if(node: Node) -> tuple[Tensor, ...]:
    [flag], bodies = node.integers(0), [node.attribute(name) for name in ("then_branch", "else_branch")]
    if isinstance(flag := node.scope.truth(flag), bool):
        return tuple(node.scope.run(bodies[not flag], []))
    return tuple(branched(flag, [functools.partial(node.scope.run, body, []) for body in bodies]))


@operator("Loop")
def _loop(node: Node) -> tuple[Tensor, ...]:
    [count], graph = node.integers(0) if node.has(0) else [None], node.attribute("body")

    def body(number: Tensor, condition: Tensor, state: Sequence[Tensor]) -> Turn:
        """As in ONNX Runtime, it can end a loop that was given no condition."""
        own = [x._replace(data=x.data.reshape([1] * rank)) for x, rank in zip((number, condition), graph.ranks)]
        goes_on, *results = node.scope.run(graph, [*own, *state])
        return Turn(goes_on, results[: len(state)], results[len(state) :])

    if count is None and not node.has(1):
        raise tw.InvalidArgument("expected a number of turns or a condition, since it would never end")
    state: list[Any] = [node.tensor(place) if node.has(place) else None for place in range(2, len(node.inputs))]
    return _looped(node, body, count, node.tensor(1) if node.has(1) else TRUE, state)


def _looped(node: Node, body: Body, count: Any, condition: Tensor, state: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The last state, and the scan outputs."""
    if not all(state):  # an empty optional
        return _unrolled(node, body, count, condition, state)
    try:
        try:
            return _rolled(node, body, count, condition, state)
        except Unsettled:
            return _peeled(node, body, count, condition, state)
    except Undetermined as lacking:
        if lacking.is_fork:
            raise
    try:
        return _unrolled(node, body, count, condition, state)
    except Undetermined:
        if any(map(is_sequence, state)):
            with contextlib.suppress(Undetermined):
                return ragged.looped(body, count, condition, state)
        raise


def _rolled(node: Node, body: Body, count: Any, condition: Tensor, state: Sequence[Tensor]) -> tuple[Tensor, ...]:
    if not all(x and not isinstance(x.data, Ragged) for x in state):
        raise Undetermined
    last, columns = Loop(body, count, condition, state).translated()
    return *(_extended(node, *pair) if is_sequence(pair[0]) else pair[1] for pair in zip(state, last)), *columns


def _peeled(node: Node, body: Body, count: Any, condition: Tensor, state: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The first turn, and a loop for the others."""
    if isinstance(count, Traced):
        raise Undetermined
    for flag in map(node.scope.truth, (count is None or less(0, count), *node.scope.integers(condition))):
        if not isinstance(flag, bool):
            raise undetermined(flag=flag)
        if not flag:
            return _unrolled(node, body, 0, condition, state)

    def later(number: Tensor, goes_on: Tensor, given: Sequence[Tensor]) -> Turn:
        return body(number._replace(data=number.data + 1), goes_on, given)

    first = body(Tensor(np.array(0), INT64), condition, state)
    rest = _rolled(node, later, None if count is None else count - 1, first.goes_on, first.state)
    if any(tuple(x.data.shape) != column.data.shape[1:] for x, column in zip(first.items, rest[len(state) :])):
        raise Undetermined
    columns = zip(map(values.traced, first.items), rest[len(state) :])
    return *rest[: len(state)], *(column._replace(data=tw.concat([x[None], column.data], 0)) for x, column in columns)


def _extended(node: Node, sequence: Tensor, more: Tensor) -> Tensor:
    if more is sequence or (isinstance(sequence.data, list) and not sequence.data):
        return more
    if isinstance(sequence.data, list) and not are_alike(sequence.data):
        raise Undetermined
    if (first := whole(node, sequence).data).shape[1:] != more.data.array.shape[1:]:
        raise Undetermined
    return Tensor(Rows(tw.concat([first, more.data.array], 0)), more.dtype)


def _unrolled(node: Node, body: Body, count: Any, condition: Tensor, state: Sequence[Tensor]) -> tuple[Tensor, ...]:
    if not isinstance(count, int | None):
        raise undetermined(count)
    rows, start = list[Sequence[Tensor]](), node.scope.spend(0)
    while (count is None or len(rows) < count) and node.static(node.scope.known(condition).ravel().tolist())[0]:
        if len(rows) == MAX_ITERATIONS:
            raise tw.Unsupported(f"a loop that must be unrolled is not supported beyond {MAX_ITERATIONS} turns")
        condition, state, items = body(Tensor(np.array(len(rows)), INT64), condition, state)
        rows.append(items)
        if len(rows) == 1 and count is not None and count <= MAX_ITERATIONS:  # the others will cost as much
            limits.check_nodes(start + (node.scope.spend(0) - start) * count)
    if not rows and any(node.outputs[len(state) :]):  # only the body knows the shapes of what it would have left
        with Draft(trace := current_trace(), "Loop").recording():  # which is dropped, with what it requires
            items = body(Tensor(np.array(0), INT64), condition, state).items
        shapes = ([0, *(size if trace.knows([size]) else 0 for size in x.data.shape)] for x in items)
        return *state, *(Tensor(tw.broadcast_to(0, n, dtype=carrier(x.dtype)), x.dtype) for x, n in zip(items, shapes))
    return *state, *(stacked(node, column, 0) for column in zip(*rows))


@operator("Scan")
def _scan(node: Node) -> tuple[Tensor, ...]:
    if node.opset >= 9:
        return _scanned(node, node.tensors())
    if node.has(0):
        raise tw.Unsupported("the input sequence_lens is not supported")
    batches = [(node.scope.traced(x), x) for x in node.tensors(1)]

    def body(number: Tensor, *_: object) -> Turn:
        return Turn(TRUE, [], _scanned(node, [_row(*pair, number) for pair in batches]))

    return _looped(node, body, _length([x for x, _ in batches]), TRUE, [])


def _scanned(node: Node, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    def setting(name: str) -> Iterable[int]:
        return node.get(name) or itertools.repeat(0)

    graph, kept = node.attribute("body"), len(inputs) - node.attribute("num_scan_inputs")
    ways = zip(inputs[kept:], setting("scan_input_axes"), node.get("directions") or setting("scan_input_directions"))
    scanned = [
        _directed(np.moveaxis(values.traced(x), read_axis(axis, x.data.ndim), 0), back) for x, axis, back in ways
    ]

    def body(number: Tensor, _: Tensor, state: Sequence[Tensor]) -> Turn:
        results = node.scope.run(graph, [*state, *(_row(*pair, number) for pair in zip(scanned, inputs[kept:]))])
        return Turn(TRUE, results[:kept], results[kept:])

    results = _looped(node, body, _length(scanned), TRUE, inputs[:kept])
    columns = zip(results[kept:], setting("scan_output_axes"), setting("scan_output_directions"))
    moved = (
        x._replace(data=np.moveaxis(_directed(x.data, back), 0, read_axis(axis, x.data.ndim)))
        for x, axis, back in columns
    )
    return *results[:kept], *moved


def _directed(x: Any, is_backward: int) -> Any:
    return x[::-1] if is_backward else x


def _row(x: Any, like: Tensor, number: Tensor) -> Tensor:
    return Tensor(x[int(number.data) if isinstance(number.data, np.ndarray) else number.data], like.dtype)


def _length(arrays: Sequence[Any]) -> Any:
    for x in arrays[1:]:
        assume_equal(x.shape[0], arrays[0].shape[0], "the length of a scan input")
    return arrays[0].shape[0]
