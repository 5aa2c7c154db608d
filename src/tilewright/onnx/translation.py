"""Walking a graph, and handing each node to its operator."""

import collections
import contextlib
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.core.lifetimes import fewer_full_collections
from tilewright.onnx import limits, schemas, sizes, values
from tilewright.onnx.arguments import carrier, is_supported
from tilewright.onnx.node import Node
from tilewright.onnx.operators import OPERATORS
from tilewright.onnx.reading import Body, File, Reference, Step
from tilewright.onnx.values import Tensor
from tilewright.ops.tracing import current_trace
from tilewright.primitives.control.sizes import measured


def check_supported(file: File) -> None:
    """Names all that is not, at once."""
    lacking, pending, seen = collections.Counter[str](), [(file.body, schemas.opset_of(file.body))], {file.body}
    standard = []
    while pending:
        body, opset = pending.pop()
        lacking.update(f"the type {x.dtype}" for x in body.constants.values() if not is_supported(x.dtype))
        for step in body.steps:
            function = file.functions.get((step.kind, step.overload))
            if function is None and step.kind not in OPERATORS:
                lacking[step.kind] += 1
            elif function is None:
                standard.append((step, opset))
            inner = {*step.bodies, *filter(None, [function])} - seen
            pending += [(each, schemas.opset_of(each, opset)) for each in inner]
            seen |= inner
    arguments = [*file.inputs, *(output for output in file.outputs if output.type)]
    lacking.update(f"the type {each.type or None}" for each in arguments if not is_supported(each.dtype))
    if lacking:
        listed = ", ".join(f"{name} ({count})" for name, count in sorted(lacking.items()))
        raise tw.Unsupported(f"onnx.load: the model uses what is not supported, this many times: {listed}")
    for step, opset in standard:
        schemas.check(step, opset)
    _inlined_size(file, file.body, {}, 0)


def _inlined_size(file: File, body: Body, known: dict[Body, int], depth: int) -> int:
    """Functions that each call the next twice are few to count, and too many to translate."""
    _check_depth(depth)
    if body not in known:
        called = (file.functions.get((step.kind, step.overload)) for step in body.steps)
        inner = [*filter(None, called), *(each for step in body.steps for each in step.bodies)]
        known[body] = len(body.steps) + sum(_inlined_size(file, each, known, depth + 1) for each in inner)
        limits.check_nodes(known[body])
    return known[body]


def _check_depth(depth: int) -> None:
    if depth > limits.MAX_DEPTH:
        raise tw.InvalidArgument(f"functions or branches are nested more than {limits.MAX_DEPTH} deep")


@fewer_full_collections()
def translate(file: File, inputs: Mapping[str, Tensor], measures: bool = False) -> list[Tensor]:
    """Inside a trace."""
    current_trace().let_sizes_broadcast()
    scope = Scope(file, {}, schemas.opset_of(file.body), measures=measures)
    # A program may share its constants, so those that were fed must no longer be the caller's.
    own = {name: x._replace(data=x.data.copy("K")) for name, x in inputs.items() if isinstance(x.data, np.ndarray)}
    results = scope.run(file.body, [own.get(name) or inputs.get(name) for name in file.body.inputs])
    for name, result in zip(file.body.outputs, results):
        if result is None or isinstance(result.data, list):
            raise tw.InvalidArgument(f"output {name!r}: expected a tensor, got {'a sequence' if result else 'none'}")
    return results


@dataclass
class Scope:
    file: File
    tensors: MutableMapping[str, Tensor | None]
    opset: int
    caller: Node | None = None  # of the function that this is in
    depth: int = 0
    measures: bool = False  # whether sizes may depend on the data
    _cache: dict[Hashable, tuple[Tensor, Any]] = field(default_factory=dict)
    _spent: list[int] = field(default_factory=lambda: [0])  # which inner scopes share

    def spend(self, nodes: int) -> int:
        self._spent[0] += nodes
        limits.check_nodes(self._spent[0])
        return self._spent[0]

    def traced(self, tensor: Tensor) -> Any:
        return self._cached(values.traced, tensor)

    def known(self, tensor: Tensor) -> Any:
        return self._cached(values.known, tensor)

    def size(self, count: Any) -> Any:
        with contextlib.suppress(*[values.Undetermined] * self.measures):
            return int(self.known(Tensor(count, values.INT64)))
        return count

    def _cached(self, make: Callable[[Tensor], Any], tensor: Tensor) -> Any:
        if (key := (make, id(tensor.data), tensor.dtype)) not in self._cache:
            self._cache[key] = tensor, make(tensor)  # holding the tensor keeps the id its own
        return self._cache[key][1]

    def run(self, body: Body, inputs: Sequence[Tensor | None]) -> list[Any]:
        """A function's outputs may be None, like its inputs."""
        _check_depth(self.depth)
        self.spend(len(body.steps) or 1)
        if any(inputs[len(body.inputs) :]):
            raise tw.InvalidArgument(f"expected at most {len(body.inputs)} inputs for its body, got {len(inputs)}")
        own: dict[str, Tensor | None] = dict.fromkeys(["", *body.inputs])
        own |= {name: Tensor(array, array.dtype) for name, array in body.constants.items()}
        own |= {name: tensor for name, tensor in zip(body.inputs, inputs) if tensor is not None}
        own |= {name: self.tensors[name] for name in body.free if name not in body.outputs or name in self.tensors}
        inner = replace(self, tensors=own, opset=schemas.opset_of(body, self.opset), depth=self.depth + 1)
        for step in body.steps:
            inner._add(step)
        return [own.get(name) for name in body.outputs]

    def _add(self, step: Step) -> None:
        try:
            with (trace := current_trace()).naming(trace.name if self.caller else step.name):
                results = self._results(step)
            if any(step.outputs[len(results) :]):
                raise tw.Unsupported(f"output {len(results)} is not supported")
        except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, tw.Unsupported) as error:
            if self.measures and measured(current_trace().graph.nodes):  # it may do with numbers for those sizes
                raise values.Undetermined([]) from error
            if self.depth > 1 and isinstance(error, tw.Error) and str(error).startswith("node"):
                raise
            kind = tw.Unsupported if isinstance(error, tw.Unsupported) else tw.InvalidArgument
            cause = error if isinstance(error, tw.Error) else f"its inputs or attributes are malformed: {error!r}"
            raise kind(f"{step.title}: {cause}") from error
        self.tensors.update((name, result) for name, result in zip(step.outputs, results) if name)

    def _results(self, step: Step) -> Sequence[Tensor]:
        node, function = self._node(step), self.file.functions.get((step.kind, step.overload))
        if function is None and (size := sizes.folded(node)) is not None and not node.unread():
            return [_limited(_typed(size, node))]
        node = replace(node)  # with nothing read yet
        if node.opset < 6:
            node.ignore("consumed_inputs")  # a hint at which memory to use again
        results = self._translated(node, function)
        if unread := node.unread():
            raise tw.Unsupported(f"{' and '.join(unread)} {'are' if unread[1:] else 'is'} not supported")
        return results

    def _node(self, step: Step) -> Node:
        given = {
            name: (self.caller and self.caller.get(value.name)) if isinstance(value, Reference) else value
            for name, value in step.attributes.items()
        }
        given = {name: value for name, value in given.items() if value is not None}
        inputs = [self.tensors[name] for name in step.inputs]
        return Node(step.kind, inputs, given, schemas.defaults(step.kind, self.opset), step.outputs, self.opset, self)

    def _translated(self, node: Node, function: Body | None) -> Sequence[Tensor]:
        if function is None and (results := OPERATORS[node.kind](node)) is not None:
            return [_limited(_typed(result, node)) for result in (results if type(results) is tuple else (results,))]
        return self.call(node, function)

    def call(self, node: Node, function: Body | None = None) -> list[Tensor]:
        function = function or schemas.definition(node)
        node.defaults = {**function.defaults, **node.defaults}
        node.ignore(*function.defaults, *range(len(function.inputs)))  # it declares them, and reads what it needs
        return replace(self, tensors={}, caller=node).run(function, node.inputs)


def _typed(result: Any, node: Node) -> Tensor:
    """Sizes, and integers in a wider type, keep the type of the first input that is held the same way."""
    if isinstance(result, Tensor):
        return values.simplified(*result)
    held = getattr(result, "dtype", np.dtype(object))
    alike = (each for each in node.inputs if each and held in (each.data.dtype, carrier(each.dtype)))
    return values.simplified(result, next((each.dtype for each in alike), held))


def _limited(result: Tensor) -> Tensor:
    if not isinstance(data := result.data, list):
        limits.check_shape(data.shape, "result")
        if limits.is_too_complex([*data.shape, *(data.flat if data.dtype == object else ())]):
            raise values.Undetermined([])  # numbers for the sizes, then
    return result
