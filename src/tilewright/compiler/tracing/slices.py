"""Slices whose bounds are computed from the data. Sizes that depend on the data come from these, or from `size_of`."""

from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright.compiler.tracing.active import Handle
from tilewright.core.clamps import clamped
from tilewright.core.dims import Dim, Symbolic, evaluate
from tilewright.core.dtypes import F32, S32, S64
from tilewright.core.errors import invalid
from tilewright.primitives.base.checks import MAX_SETTING, Checker
from tilewright.primitives.base.graph import Node, Value
from tilewright.primitives.control.sizes import MeasureSize, MeasureSlice
from tilewright.primitives.elementwise.eltwise import Binary
from tilewright.primitives.movement.indexing import Span
from tilewright.primitives.movement.views import Reshape

if TYPE_CHECKING:
    from tilewright.compiler.tracing.trace import Trace


def with_spans(trace: "Trace", src: Value, index: tuple[Any, ...]) -> tuple[Any, ...]:
    """The index, with a Span for each such slice."""
    entries, rank = [*index], len(src.shape)
    axis, taken = 0, sum(entry is not None and entry is not ... for entry in index)
    for place, entry in enumerate(index):
        if isinstance(entry, slice) and axis < rank and any(isinstance(x, Handle) for x in (entry.start, entry.stop)):
            entries[place] = _span(trace, entry, src.shape[axis])
        axis += max(rank - taken, 0) if entry is ... else entry is not None
    return tuple(entries)


def size_of(trace: "Trace", count: Value, capacity: Symbolic | None = None) -> Symbolic:
    def measure() -> Symbolic:
        most = trace.new_capacity() if capacity is None else capacity
        trace.append(Node(MeasureSize(count, length := trace.new_size(evaluate(most)), most), Value((), F32)))
        return length

    base = trace.base(count)  # so that its reshapes give the same size
    is_same = all(size == 1 for size in base.shape) and base.dtype is count.dtype
    return trace.remembered(("size", capacity), [base if is_same else count], measure)


def _span(trace: "Trace", entry: slice, extent: Dim) -> Span:
    ask, given = Checker("slice", []), (entry.start, entry.stop)
    if not (step := ask.integer("step", 1 if entry.step is None else entry.step)):
        raise invalid("slice: step", f"an integer other than 0, up to {MAX_SETTING} in size", step)

    def measure() -> Span:
        start, stop = bounds = [None if bound is None else trace.value(bound, "slice: index") for bound in given]
        for bound in filter(None, bounds):
            ask.scalar("index", bound, whole=True)
        length = trace.new_size(evaluate(extent) // abs(step))
        first = None if start is None and step > 0 else trace.new_size(0)
        trace.append(Node(MeasureSlice(start, stop, step, extent, length, first), Value((), F32)))
        # As with constant bounds, `x[i : i + 1]` then broadcasts, and takes no more memory than one row.
        width = _width(trace, start, stop) if start and stop and step == 1 else None
        return Span(0 if first is None else first, clamped(length, width) if width else length, step)

    # Arrays that are cut alike then have the same size.
    key = extent, step, *("traced" if isinstance(bound, Handle) else repr(bound) for bound in given)
    return trace.remembered(key, [trace.value(x, "slice: index") for x in given if isinstance(x, Handle)], measure)


def _width(trace: "Trace", start: Value, stop: Value) -> int | None:
    """`stop - start`, where this block's arithmetic makes it a positive constant."""
    terms = Counter[Value | None]()  # the difference, as a sum of multiples. None stands for 1.

    def add(value: Value, factor: int) -> None:
        key, scale = (value, 1) if (number := _number(trace, value)) is None else (None, number)
        terms[key] += factor * scale
        if key and not terms[key]:
            del terms[key]

    add(stop, 1)
    add(start, -1)
    for node in reversed(trace.graph.nodes[trace.block_start :]):
        if not any(terms):
            break
        if any(trace.origin(x) is trace.origin(term) for x in node.overwritten.values() for term in terms if term):
            return None
        if node.result in terms:
            if not (parts := _multiples(trace, node)):
                return None
            factor = terms.pop(node.result)
            for value, scale in parts:
                add(value, factor * scale)
    return terms[None] if not any(terms) and terms[None] > 0 else None


def _multiples(trace: "Trace", node: Node) -> list[tuple[Value, int]]:
    """Those that its result is the sum of, if any. Narrow integers are left out, since they wrap."""
    op, result = node.operation, node.result
    if type(op) is Reshape:
        return [(op.src, 1)]
    if type(op) is not Binary or not op.is_bare or result.dtype not in (S32, S64):
        return []
    if not isinstance(op.a, Value) or not isinstance(op.b, Value) or op.a.dtype.is_float or op.b.dtype.is_float:
        return []
    if op.algorithm in ("add", "sub"):
        return [(op.a, 1), (op.b, 1 if op.algorithm == "add" else -1)]
    pairs = [(op.a, op.b), (op.b, op.a)] if op.algorithm == "mul" else []
    return [(value, number) for value, other in pairs if (number := _number(trace, other)) is not None][:1]


def _number(trace: "Trace", value: Value) -> int | None:
    data = trace.graph.constants.get(value)
    return int(data.item()) if isinstance(data, np.ndarray) and data.size == 1 else None
