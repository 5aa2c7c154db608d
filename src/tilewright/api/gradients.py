"""Differentiating a function."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.compiler.autodiff.differentiate import Pullback
from tilewright.compiler.program import Program
from tilewright.compiler.tracing import tracer
from tilewright.compiler.tracing.active import Handle, active
from tilewright.compiler.tracing.resizing import resized
from tilewright.compiler.tracing.trace import Trace
from tilewright.compiler.tracing.traced import Traced
from tilewright.core.callers import call_given
from tilewright.core.desc import Desc
from tilewright.core.dims import Sizes, variable
from tilewright.core.errors import InvalidArgument, Unsupported, invalid_kind
from tilewright.core.memory import desc_of, is_number, take_in
from tilewright.core.quantized import Quantized
from tilewright.core.tree import Composite, leaves, map_leaves, outline, refill
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.graph import Value, needed
from tilewright.primitives.control.sizes import measured
from tilewright.primitives.elementwise.quantize import Dequantize
from tilewright.primitives.elementwise.reorder import Reorder
from tilewright.primitives.movement.views import Aliases

DIFF_RESULT = "vjp: diff_result"


def vjp(function: Callable[..., Any], *arrays: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Runs a function, and makes its backward pass: the vector-Jacobian product.

    Args:
        function: takes one argument for each of `arrays`, and calls tilewright's operations on them.
        arrays: the operands to differentiate with respect to. Each may be nested in tuples, lists and dicts.
        has_aux: whether `function` returns `(result, aux)`, of which only `result` is differentiated.
    Returns: `(result, backward)`, or `(result, backward, aux)`. `backward(diff_result)` gives a tuple with one gradient
        for each of `arrays`, nested as that is, and None for integers, Python numbers and `Quantized` operands.
    """
    if not callable(function):
        raise invalid_kind("vjp: function", "a function", function)
    has_aux = Checker("vjp", []).flag("has_aux", has_aux)
    if trace := active.get():
        forward = Forward(trace, function, arrays, has_aux)
        return forward.result, forward.backward, *forward.aux
    return _run(function, arrays, has_aux)


class Forward:
    """A function that has been traced, and its backward pass."""

    def __init__(self, trace: Trace, function: Callable[..., Any], arrays: Sequence[Any], has_aux: bool) -> None:
        self.trace, self.inputs = trace, list[Value]()
        arguments = map_leaves(self._own, tuple(arrays), "arrays", in_composites=False)
        inputs = set(self.inputs)
        self._nest = map_leaves(
            lambda leaf, _: leaf if isinstance(leaf, Traced) and leaf._value in inputs else None,
            arguments,
            in_composites=False,
        )
        start = len(trace.graph.nodes)
        self.result, self.aux = call_given(function, *arguments), ()
        if has_aux:
            if not isinstance(self.result, tuple) or len(self.result) != 2:
                raise invalid_kind("vjp: function", "a pair (result, aux), since has_aux is set", self.result)
            self.result, self.aux = self.result[0], self.result[1:]
        map_leaves(_refuse_quantized, self.result, in_composites=False)
        self.results = {path: trace.value(leaf, f"vjp: result{path}") for path, leaf in leaves(self.result).items()}
        self.pullback = Pullback(trace, start, self.inputs)

    def backward(self, diff_result: Any, saved: dict[Value, Value] | None = None, name: str = DIFF_RESULT) -> Any:
        if active.get() is not self.trace:
            raise InvalidArgument("vjp: backward: expected a call inside the tw.compile that made it, got one outside")
        # A result may have been overwritten with its own gradient. An identity op tells those two readings apart.
        given = self.seeds(self.trace, diff_result, name).items()
        seeds = [(self.results[path], diff if diff.is_weak else self.trace.identity(diff)) for path, diff in given]
        first = len(self.trace.graph.nodes)
        return self.handed_out(self.trace, first, self.pullback(seeds, saved or {}))

    def seeds(self, trace: Trace, diff_result: Any, name: str) -> dict[str, Value]:
        """The gradients that are given, checked, by their results' paths."""

        def plain(leaf: Any, _: str) -> Any:
            return trace.record(Dequantize(leaf)) if isinstance(leaf, Quantized) else leaf

        given = leaves(map_leaves(plain, diff_result, in_composites=False))
        if not given or not given.keys() <= self.results.keys():
            expected = ", ".join(f"result{path}" for path in self.results)
            raise InvalidArgument(
                f"{name}: expected at least one array, nested as the result is ({expected}), got {outline(diff_result)}"
            )
        seeds = {path: trace.value(leaf, name + path) for path, leaf in given.items()}
        operation, _, argument = name.partition(": ")
        for path, diff in seeds.items():
            shape = self.results[path].shape
            Checker(operation, trace.graph.requirements).shape(
                argument + path, diff.shape, shape, f"the result's shape, {shape}"
            )
        return seeds

    def handed_out(self, trace: Trace, first: int, gradients: list[Value]) -> Any:
        """The gradients, made by the nodes from `first` on: nested as the arrays are, each with memory of its own."""
        nodes, owned = trace.graph.nodes[first:], []
        base = Aliases(nodes).base
        free = {value for node in nodes for value in (node.result, *node.extras)}
        for value in gradients:
            own = value if base(value) in free else trace.record(Reorder(value))
            free.discard(base(value))
            trace.allow_writes(own)
            owned.append(Traced(trace, own))
        return refill(self._nest, owned)

    def _own(self, leaf: Any, path: str) -> Any:
        if isinstance(leaf, Composite):
            return leaf
        value = self.trace.value(leaf, f"vjp: {path}")
        if value.is_weak or not value.dtype.is_float:
            return leaf if value.is_weak else Traced(self.trace, value)
        # The function may also close over the array, and that use is not differentiated.
        self.inputs.append(self.trace.identity(value))
        return Traced(self.trace, self.inputs[-1])


def _refuse_quantized(leaf: Any, path: str) -> None:
    if isinstance(leaf, Quantized):
        raise Unsupported(f"vjp: result{path}: a Quantized, as dst_scale and quantize give, cannot be differentiated")


def _run(function: Callable[..., Any], arrays: tuple[Any, ...], has_aux: bool) -> tuple[Any, ...]:
    """`vjp` outside a trace, as two programs. The forward one also returns the residuals that the other reads."""
    numbers = {path: leaf for path, leaf in leaves(arrays).items() if is_number(leaf)}
    recordings: list[_Recording] = []

    def joint(*inputs: Any) -> Any:
        trace = active.get()
        assert trace is not None
        # This runs only once, so a number may as well stay one.
        forward = Forward(trace, function, map_leaves(lambda leaf, path: numbers.get(path, leaf), inputs), has_aux)
        recordings.append(_Recording(forward))
        traced_aux = {path: leaf for path, leaf in leaves(forward.aux).items() if isinstance(leaf, Handle)}
        return forward.result, traced_aux, recordings[0].saved, [*map(variable, recordings[0].measured)]

    names = [f"arrays[{place}]" for place in range(len(arrays))]
    result, found, residuals, sizes = Program(tracer.trace(joint, arrays, "vjp", names))(*arrays)
    [recording], programs = recordings, dict[Any, Program]()
    if sizes:
        recording.fix(dict(zip(recording.measured, map(int, sizes))))

    def backward(diff_result: Any) -> Any:
        if active.get():
            return recording.replay(diff_result, residuals)
        given = leaves(diff_result, DIFF_RESULT).items()
        key = outline(diff_result), *((is_number(leaf), desc_of(take_in(leaf, path), path)) for path, leaf in given)
        if key not in programs:
            programs[key] = Program(tracer.trace(recording.replay, (diff_result, residuals), "vjp"))
        return programs[key](diff_result, residuals)

    return result, backward, *map_leaves(lambda leaf, path: found.get(path, leaf), recording.forward.aux)


class _Recording:
    """A function's backward pass, taken out of its trace. `saved` is what it reads of the forward pass."""

    def __init__(self, forward: Forward) -> None:
        trace, first = forward.trace, len(forward.trace.graph.nodes)
        self.forward = forward
        self.diffs = {path: Value(result.shape, result.dtype) for path, result in forward.results.items()}
        self.gradients = forward.pullback([(forward.results[path], diff) for path, diff in self.diffs.items()])
        self.nodes, read = needed(trace.without_identities(trace.graph.nodes[first:]), self.gradients)
        del trace.graph.nodes[first:]
        made = [value for node in self.nodes for value in (node.result, *node.extras)]
        self.constants = {value: data for value, data in trace.graph.constants.items() if value in read}
        self.saved = [*read.difference(made, self.constants, self.diffs.values())]
        self.measured = [symbol for symbol in measured(trace.graph.nodes) if trace.knows([variable(symbol)])]

    def fix(self, sizes: Sizes) -> None:
        """The sizes that depend on the data are numbers, once the forward pass has run."""
        moved = functools.partial(resized, sizes=sizes, values={value: value for value in self.constants})
        self.nodes, self.saved, self.gradients = moved((self.nodes, self.saved, self.gradients))
        for values in (self.diffs, self.forward.results):
            values |= {path: moved(value) for path, value in values.items()}

    def replay(self, diff_result: Any, residuals: list[Any]) -> Any:
        """Records it in the active trace. `residuals` holds the data of `saved`."""
        trace = active.get()
        assert trace is not None
        seeds = self.forward.seeds(trace, diff_result, DIFF_RESULT)
        names = {value: value for value in self.constants}
        names |= {value: trace.value(data, "vjp") for value, data in zip(self.saved, residuals)}
        for path, diff in self.diffs.items():
            seed = seeds.get(path) or trace.value(0.0, "vjp")
            is_ready = seed.dtype is diff.dtype and not seed.is_weak
            names[diff] = seed if is_ready else trace.record(Reorder(seed, Desc(diff.shape, diff.dtype, "any")))
        trace.graph.constants |= self.constants
        first = len(trace.graph.nodes)
        trace.graph.nodes += resized(self.nodes, trace.sizes_for(self.nodes), names)
        return self.forward.handed_out(trace, first, [names[value] for value in self.gradients])
