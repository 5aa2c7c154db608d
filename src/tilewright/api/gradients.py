"""Differentiating a function."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilewright.compiler import signature
from tilewright.compiler.differentiate import Pullback
from tilewright.compiler.program import Program
from tilewright.compiler.trace import Trace, active
from tilewright.compiler.traced import Traced
from tilewright.core.dims import evaluate
from tilewright.core.errors import InvalidArgument, invalid, invalid_kind
from tilewright.core.memory import desc_of, take_in
from tilewright.core.tree import Composite, leaves, map_leaves, refill
from tilewright.primitives.checks import Checker
from tilewright.primitives.graph import Graph, Value, needed


def vjp(function: Callable[..., Any], *arrays: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Returns `(result, backward)`, and then `aux` if `function` returns `(result, aux)`.

    `backward(diff_result)` returns a tuple with one gradient for each of `arrays`, nested as that is, and None for
    integers, Python numbers and Quantized operands.
    """
    if not callable(function):
        raise invalid_kind("vjp: function", "a function", function)
    if trace := active.get():
        forward = Forward(trace, function, arrays, has_aux)
        return forward.result, forward.backward, *forward.aux
    return _run(function, arrays, has_aux)


class Forward:
    """A function that has been traced, and the way back through it."""

    def __init__(self, trace: Trace, function: Callable[..., Any], arrays: Sequence[Any], has_aux: bool) -> None:
        self.trace, self.inputs = trace, list[Value]()
        arguments = map_leaves(self._own, tuple(arrays), "arrays", enters_records=False)
        self._nest = map_leaves(lambda leaf, _: leaf if self._is_input(leaf) else None, arguments, enters_records=False)
        start = len(trace.graph.nodes)
        self.result, self.aux = function(*arguments), ()
        if has_aux:
            if not isinstance(self.result, tuple) or len(self.result) != 2:
                raise invalid_kind("vjp: function", "a pair (result, aux), since has_aux is set", self.result)
            self.result, self.aux = self.result[0], self.result[1:]
        self.results = {path: trace.value(leaf, f"vjp: {path}") for path, leaf in leaves(self.result).items()}
        self.pullback = Pullback(trace, start, self.inputs)

    def backward(
        self, diff_result: Any, saved: dict[Value, Value] | None = None, name: str = "vjp: diff_result"
    ) -> Any:
        given = leaves(diff_result)
        self.check_nest(given, name)
        seeds = [(self.results[path], self.trace.value(leaf, name + path)) for path, leaf in given.items()]
        operation, _, argument = name.partition(": ")
        ask = Checker(operation, self.trace.graph.requirements)
        for path, (result, diff) in zip(given, seeds):
            ask.shape(argument + path, diff.shape, result.shape, f"the result's shape, {result.shape}")
        return self.nested(Traced(self.trace, value) for value in self.pullback(seeds, saved or {}))

    def check_nest(self, given: dict[str, Any], name: str) -> None:
        if not given or not given.keys() <= self.results.keys():
            expected = ", ".join(f"result{path}" for path in self.results)
            raise InvalidArgument(f"{name}: expected arrays nested as the result is ({expected}), or None for zeros")

    def nested(self, gradients: Any) -> Any:
        return refill(self._nest, gradients)

    def _own(self, leaf: Any, path: str) -> Any:
        if isinstance(leaf, Composite):
            return leaf
        value = self.trace.value(leaf, f"vjp: {path}")
        if value.is_weak or not value.dtype.is_float:
            return leaf if value.is_weak else Traced(self.trace, value)
        self.inputs.append(self.trace.twin(value))  # the function may also close over it, and that use is not counted
        return Traced(self.trace, self.inputs[-1])

    def _is_input(self, leaf: Any) -> bool:
        return isinstance(leaf, Traced) and leaf._value in self.inputs


def _run(function: Callable[..., Any], arrays: Sequence[Any], has_aux: bool) -> tuple[Any, ...]:
    """As two programs: the first also returns what the second reads of it."""
    traced: list[Any] = []

    def joint(*inputs: Any) -> Any:
        trace = active.get()
        assert trace is not None
        forward = Forward(trace, function, inputs, has_aux)
        first = len(trace.graph.nodes)
        diffs = {path: Value(r.shape, r.dtype) for path, r in forward.results.items() if r.dtype.is_float}
        gradients = forward.pullback([(forward.results[path], diff) for path, diff in diffs.items()])
        nodes, read = needed(trace.without_twins(trace.graph.nodes[first:]), gradients)
        del trace.graph.nodes[first:]
        made = {value for node in nodes for value in (node.result, *node.extras)} | {*diffs.values()}
        constants = {value: data for value, data in trace.graph.constants.items() if value in read}
        kept = [value for value in read if value not in made and value not in constants]
        traced.extend([forward, diffs, kept, Graph({}, constants, nodes, gradients)])
        return forward.result, forward.aux, kept

    result, aux, residuals = Program(signature.trace(joint, [*arrays], "vjp"))(*arrays)
    forward, diffs, kept, graph = traced
    programs: dict[Any, Program] = {}

    def backward(diff_result: Any) -> Any:
        name, given = "vjp: diff_result", leaves(diff_result)
        forward.check_nest(given, name)
        data = [*(given.get(path, _zeros(diff)) for path, diff in diffs.items()), *residuals]
        descs = tuple(desc_of(take_in(item, name), name) for item in data)
        for (path, diff), desc in zip(diffs.items(), descs):
            if (desc.shape, desc.dtype) != (diff.shape, diff.dtype):
                raise invalid(name + path, f"the result's shape and type, {diff.shape} {diff.dtype}", desc)
        if descs not in programs:
            inputs = (*diffs.values(), *kept)
            own = Graph(dict(zip(inputs, descs)), dict(graph.constants), graph.nodes, graph.outputs)
            programs[descs] = Program(signature.Signature(own, ("diff_result",) * len(inputs), inputs, own.outputs))
        return forward.nested(programs[descs](*data))

    return result, backward, *aux


def _zeros(like: Value) -> Any:
    return np.broadcast_to(np.zeros((), like.dtype.numpy), tuple(map(evaluate, like.shape)))
