"""Slices whose bounds are computed from the data. All sizes that depend on the data come from these."""

from typing import TYPE_CHECKING, Any

from tilewright.compiler.tracing.active import Handle
from tilewright.core.dims import Dim, evaluate
from tilewright.core.dtypes import F32
from tilewright.core.errors import invalid
from tilewright.primitives.base.checks import MAX_SETTING, Checker
from tilewright.primitives.base.graph import Node, Value
from tilewright.primitives.control.sizes import MeasureSlice
from tilewright.primitives.movement.indexing import Span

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
        return Span(0 if first is None else first, length, step)

    # Arrays that are cut alike then have the same size.
    key = extent, step, *("traced" if isinstance(bound, Handle) else repr(bound) for bound in given)
    return trace.remembered(key, [trace.value(x, "slice: index") for x in given if isinstance(x, Handle)], measure)
