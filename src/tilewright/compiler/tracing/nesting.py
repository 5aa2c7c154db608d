"""Calling a Program on traced values, which copies its operations into the caller's trace."""

import functools
from collections.abc import Sequence
from typing import Any

from tilewright.compiler.tracing.resizing import resized
from tilewright.compiler.tracing.signature import Signature
from tilewright.compiler.tracing.trace import Trace
from tilewright.compiler.tracing.traced import Traced
from tilewright.core.dims import Dim, Symbol, Symbolic, is_integer
from tilewright.core.errors import InvalidArgument, invalid
from tilewright.core.tree import refill
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.graph import Requirement, Value
from tilewright.primitives.elementwise.reorder import Reorder
from tilewright.primitives.movement.views import Aliases


def call_traced(trace: Trace, signature: Signature, arguments: Sequence[Any], out: Any) -> Any:
    """Layouts are chosen afresh, so those that the inputs were declared with do not count."""
    graph, given = signature.graph, signature.flat_inputs(arguments)
    values = {own: trace.value(item, place) for own, item, place in zip(graph.inputs, given, signature.places)}
    sizes = _sizes(trace, signature, given, values) | trace.sizes_for(graph.nodes)
    moved = functools.partial(resized, sizes=sizes, values=values)

    for own, place in zip(graph.inputs, signature.places):
        title, _, argument = place.partition(": ")
        ask, got, shape = Checker(title, trace.graph.requirements), values[own], moved(own.shape)
        ask.shape(argument, got.shape, shape, f"shape {shape}")
        if own.is_weak and (got.is_weak or got.dtype is own.dtype) and (own.dtype.is_float or not got.dtype.is_float):
            values[own] = got if got.dtype is own.dtype else trace.record(Reorder(got), own.dtype, is_weak=True)
        elif got.dtype is not own.dtype:
            raise invalid(place, f"type {own.dtype}", got.dtype)
    for low, high, message in map(moved, graph.requirements):
        if not isinstance(gap := high - low, int):
            trace.graph.requirements.append(Requirement(low, high, message))
        elif gap < 0:
            raise InvalidArgument(message)
    trace.graph.constants |= graph.constants
    values |= {value: value for value in graph.constants}
    aliases = Aliases(graph.nodes)
    if written := [own for own in graph.inputs if not aliases.is_never_written(own)]:
        # An input that is only read, and may share memory with one that is written, is read from a copy.
        targets, read = {trace.origin(values[own]) for own in written}, (x for x in graph.inputs if x not in written)
        values |= {own: _copy(trace, values[own]) for own in read if trace.origin(values[own]) in targets}
    for node in graph.nodes:
        for own in node.overwritten.values():
            if aliases.base(own) not in graph.inputs:  # its own trace has allowed it, as it does for a gradient
                trace.allow_writes(values[own])
        trace.append(moved(node))

    # As from any call, each result has memory of its own, except an input that was written and is handed back.
    results, taken = [], {*graph.inputs, *graph.constants}.difference(written)
    for own in graph.outputs:
        results.append(_copy(trace, values[own]) if own in taken or own in aliases.bases else values[own])
        taken |= {own}.difference(written)
    if out is None:
        return refill(signature.outputs, (Traced(trace, value) for value in results))
    for value, target in zip(results, signature.flat_outputs(out)):
        trace.record(Reorder(value), value.dtype, out=target)
    return out


def _copy(trace: Trace, value: Value) -> Value:
    return trace.record(Reorder(value), value.dtype, is_weak=value.is_weak)


def _sizes(trace: Trace, signature: Signature, given: list[Any], values: dict[Value, Value]) -> dict[Symbol, Dim]:
    """What each of the program's run-time dimensions and slice bounds is to the caller."""
    sizes: dict[Symbol, Dim] = {}
    for (own, value), item, place in zip(values.items(), given, signature.places):
        if len(own.shape) != len(value.shape):
            raise invalid(place, f"shape {own.shape}", value.shape)
        if symbol := signature.graph.bounds.get(own):
            bound = trace.bound(item)
            if not isinstance(bound, Symbolic) and not is_integer(bound):
                raise invalid(place, "an integer that is known before the program runs", item)
            sizes[symbol] = bound if isinstance(bound, Symbolic) else int(bound)
        for dim, size in zip(own.shape, value.shape):
            if isinstance(dim, Symbolic) and dim.symbol:
                sizes.setdefault(dim.symbol, size)
    return sizes
