"""Walking a graph, and handing each node to its operator."""

import collections
import functools
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx

import tilewright as tw
from tilewright.onnx import limits, sizes, values
from tilewright.onnx.node import Node
from tilewright.onnx.operators import OPERATORS
from tilewright.onnx.reading import Body, File, Reader, Reference, Step
from tilewright.onnx.values import Tensor


def check_supported(file: File) -> None:
    """Names all that is not, at once."""
    lacking, pending, seen = collections.Counter[str](), [file.body], {file.body}
    while pending:
        body = pending.pop()
        lacking.update(f"the type {x.dtype}" for x in body.constants.values() if not values.is_supported(x.dtype))
        for step in body.steps:
            function = file.functions.get((step.kind, step.overload))
            if function is None and step.kind not in OPERATORS:
                lacking[step.kind] += 1
            inner = {*step.bodies, *filter(None, [function])} - seen
            pending += inner
            seen |= inner
    arguments = [*file.inputs, *(output for output in file.outputs if output.type)]
    lacking.update(f"the type {each.type or None}" for each in arguments if not values.is_supported(each.dtype))
    if lacking:
        listed = ", ".join(f"{name} ({count})" for name, count in sorted(lacking.items()))
        raise tw.Unsupported(f"onnx.load: the model uses what is not supported, this many times: {listed}")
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
    if depth > limits.DEEPEST:
        raise tw.InvalidArgument(f"functions or branches are nested more than {limits.DEEPEST} deep")


def translate(file: File, inputs: Mapping[str, Tensor]) -> list[Tensor]:
    """Inside a trace."""
    scope = Scope(file, {}, file.body.opset or onnx.defs.onnx_opset_version())
    results = scope.run(file.body, [inputs.get(name) for name in file.body.inputs])
    for name, result in zip(file.body.outputs, results):
        if result is None or isinstance(result.data, list):
            raise tw.InvalidArgument(f"output {name!r}: expected a tensor, got {'a sequence' if result else 'none'}")
    return results


@dataclass
class Scope:
    file: File
    tensors: MutableMapping[str, Tensor | None]
    opset: int
    attributes: Mapping[str, Any] = field(default_factory=dict)  # of the function that this is in
    depth: int = 0
    _made: dict[Hashable, tuple[Tensor, Any]] = field(default_factory=dict)
    _spent: list[int] = field(default_factory=lambda: [0])  # which inner scopes share

    def spend(self, nodes: int) -> int:
        self._spent[0] += nodes
        limits.check_nodes(self._spent[0])
        return self._spent[0]

    def traced(self, tensor: Tensor) -> Any:
        return self._once(values.traced, tensor)

    def known(self, tensor: Tensor) -> Any:
        return self._once(values.known, tensor)

    def _once(self, make: Callable[[Tensor], Any], tensor: Tensor) -> Any:
        if (key := (make, id(tensor.data), tensor.dtype)) not in self._made:
            self._made[key] = tensor, make(tensor)  # holding the tensor keeps the id its own
        return self._made[key][1]

    def run(self, body: Body, inputs: Sequence[Tensor | None]) -> list[Any]:
        """A function's outputs may be None, like its inputs."""
        _check_depth(self.depth)
        self.spend(len(body.steps) or 1)
        own: dict[str, Tensor | None] = dict.fromkeys(["", *body.inputs])
        own |= {name: Tensor(array, array.dtype) for name, array in body.constants.items()}
        own |= {name: tensor for name, tensor in zip(body.inputs, inputs) if tensor is not None}
        own |= {name: self.tensors[name] for name in body.free if name not in body.outputs or name in self.tensors}
        inner = replace(self, tensors=own, opset=body.opset or self.opset, depth=self.depth + 1)
        for step in body.steps:
            inner._take(step)
        return [own.get(name) for name in body.outputs]

    def _take(self, step: Step) -> None:
        try:
            results = self._results(step)
            if any(step.outputs[len(results) :]):
                raise tw.Unsupported(f"output {len(results)} is not supported")
        except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, tw.Unsupported) as error:
            if self.depth > 1 and isinstance(error, tw.Error) and str(error).startswith("node"):
                raise
            kind = tw.Unsupported if isinstance(error, tw.Unsupported) else tw.InvalidArgument
            cause = error if isinstance(error, tw.Error) else f"its inputs or attributes are malformed: {error!r}"
            raise kind(f"node {step.name!r} ({step.kind}): {cause}") from error
        self.tensors.update((name, result) for name, result in zip(step.outputs, results) if name)

    def _results(self, step: Step) -> Sequence[Tensor]:
        given = {
            name: self.attributes.get(value.name) if isinstance(value, Reference) else value
            for name, value in step.attributes.items()
        }
        given = {name: value for name, value in given.items() if value is not None}
        inputs = [self.tensors[name] for name in step.inputs]
        node = Node(step.kind, inputs, _defaults(step.kind, self.opset) | given, step.outputs, self.opset, self)
        function = self.file.functions.get((step.kind, step.overload))
        if function is None and (results := sizes.worked_out(node) or OPERATORS[step.kind](node)) is not None:
            return [_limited(_typed(result, node)) for result in (results if type(results) is tuple else (results,))]
        function = function or _definition(node, given)
        return replace(self, tensors={}, attributes=function.defaults | node.attributes).run(function, inputs)


def _typed(result: Any, node: Node) -> Tensor:
    """Sizes, and integers in a wider type, keep the type of the first input that is held the same way."""
    if isinstance(result, Tensor):
        return values.settled(*result)
    held = getattr(result, "dtype", np.dtype(object))
    alike = (each for each in node.inputs if each and held in (each.data.dtype, values.carrier(each.dtype)))
    return values.settled(result, next((each.dtype for each in alike), held))


def _limited(result: Tensor) -> Tensor:
    if not isinstance(data := result.data, list):
        limits.check_shape(data.shape, "result")
        if limits.is_unwieldy([*data.shape, *(data.flat if data.dtype == object else ())]):
            raise values.Undetermined([])  # numbers for the sizes, then
    return result


def _schema(kind: str, opset: int) -> onnx.defs.OpSchema | None:
    return onnx.defs.get_schema(kind, opset, "") if onnx.defs.has(kind, opset, "") else None


@functools.lru_cache(1024)
def _defaults(kind: str, opset: int) -> dict[str, Any]:
    schema = _schema(kind, opset)
    defaults = {name: each.default_value for name, each in (schema.attributes if schema else {}).items()}
    return {name: Reader().attribute(value) for name, value in defaults.items() if value.type}


def _definition(node: Node, attributes: Mapping[str, Any]) -> Body:
    """The function of other operators that ONNX defines this one to be."""
    schema: Any = _schema(node.kind, node.opset)
    if schema is None:
        raise tw.InvalidArgument(f"opset {node.opset} has no such operator")
    if not schema.has_context_dependent_function:
        text = schema.get_function_with_opset_version(max(schema.function_opset_versions))
        return Reader().function(onnx.FunctionProto.FromString(text))
    names, types = [], []
    for place, tensor in enumerate(node.inputs):
        names.append(f"input{place}" if tensor else "")
        shape = tensor and [size if isinstance(size, int) else None for size in tensor.data.shape]
        code = onnx.helper.np_dtype_to_tensor_dtype(tensor.dtype) if tensor else 0
        types.append(onnx.helper.make_tensor_type_proto(code, shape).SerializeToString() if tensor else b"")
    proto = onnx.helper.make_node(node.kind, names, node.outputs, **attributes).SerializeToString()
    version = max(schema.context_dependent_function_opset_versions)
    text = schema.get_context_dependent_function_with_opset_version(version, proto, types)
    return Reader().function(onnx.FunctionProto.FromString(text))
