"""What a front end adds to the active trace beside its ops: constants, and the checks that its framework makes."""

from collections.abc import Sequence
from typing import Any

from tilewright.api.operations import select
from tilewright.api.submit import submit
from tilewright.compiler.tracing import slices
from tilewright.compiler.tracing.active import active
from tilewright.compiler.tracing.stretching import met
from tilewright.compiler.tracing.trace import Trace
from tilewright.compiler.tracing.traced import Traced
from tilewright.core.dims import Dim, Symbolic
from tilewright.primitives.base.graph import Requirement
from tilewright.primitives.elementwise.guard import Guard
from tilewright.primitives.movement.strided import Stretch


def current_trace() -> Trace:
    trace = active.get()
    assert trace is not None
    return trace


def constant(data: object, where: str = "constant", never_changes: bool = False) -> Traced:
    return Traced(current_trace(), current_trace().value(data, where, never_changes))


def require(low: Dim, high: Dim, message: str) -> None:
    """Each call with new sizes checks that `low <= high`."""
    current_trace().graph.requirements.append(Requirement(low, high, message))


def broadcast_size(a: Dim, b: Dim) -> Dim:
    """That of two axes that meet, in a trace whose sizes broadcast. Each call checks that they can."""
    equalities = current_trace().equalities
    assert equalities is not None
    return met(equalities, [a, b])


def size_of(count: Any, capacity: Symbolic | None = None) -> Symbolic:
    """One traced integer as a size, though nothing bounds it. A negative one stops the call."""
    return slices.size_of(current_trace(), current_trace().value(count, "size"), capacity)


def stretched(x: Any, sizes: Sequence[Dim]) -> Any:
    """With each run-time dimension as `broadcast_size` gave it."""
    shape = tuple(own if isinstance(own, int) else size for own, size in zip(x.shape, sizes))
    return x if x.shape == shape else submit(Stretch(x, shape), {})


def guarded(x: Any, fault: Any, message: str) -> Any:
    """`x`, unless `fault` holds anywhere, which stops the call."""
    return submit(Guard(x, fault, message), {})


def non_negative(indices: Any, extent: Dim, dtype: object) -> Any:
    """A gather would count a negative index from the end. This puts it out of range, which is an error."""
    return select(indices < 0, extent, indices, dtype=dtype)
