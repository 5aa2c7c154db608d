"""Walking a graph, and handing each node to its operator."""

import contextlib
import functools
from collections import ChainMap, Counter
from collections.abc import Callable, Collection, Hashable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.compiler.tracing.traced import Traced
from tilewright.core.dims import Dim, Symbol, Symbolic, symbols
from tilewright.core.lifetimes import fewer_full_collections
from tilewright.engine import progress
from tilewright.kernels.ranges import upper_bound
from tilewright.onnx import dependence, limits, schemas, sizes, values
from tilewright.onnx.arguments import carrier, is_supported
from tilewright.onnx.control.branches import branched
from tilewright.onnx.dependence import Undetermined
from tilewright.onnx.node import Node
from tilewright.onnx.operators import OPERATORS
from tilewright.onnx.ratios import Ratio
from tilewright.onnx.reading import Body, File, Reference, Step
from tilewright.onnx.values import Tensor
from tilewright.ops.shapes import reshaped
from tilewright.ops.tracing import current_trace, size_of
from tilewright.primitives.control.sizes import limits_in

# The operators that sizes from the data come from, and those on the way there.
_SHARED = {"Add", "Cast", "Ceil", "Concat", "Div", "Floor", "Gather", "Mul", "NonZero", "Squeeze", "Sub", "Unsqueeze"}


def check_supported(file: File) -> None:
    """Names all that is not, at once."""
    lacking, pending, seen = Counter[str](), [(file.body, schemas.opset_of(file.body))], {file.body}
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
def translate(file: File, inputs: Mapping[str, Tensor], assumed: Mapping[Any, bool]) -> list[Tensor]:
    """Inside a trace. `assumed` has the truth of some sizes that are 1 or 0."""
    current_trace().let_sizes_broadcast()
    scope = Scope(file, {}, schemas.opset_of(file.body), assumed=assumed)
    # A program may share its constants, so those that were fed must no longer be the caller's.
    own = {name: x._replace(data=x.data.copy("K")) for name, x in inputs.items() if isinstance(x.data, np.ndarray)}
    results = scope.run(file.body, [own.get(name) or inputs.get(name) for name in file.body.inputs])
    for name, result in zip(file.body.outputs, results):
        if result is None or values.is_sequence(result):
            raise tw.InvalidArgument(f"output {name!r}: expected a tensor, got {'a sequence' if result else 'none'}")
    return results


class Misfit(tw.InvalidArgument):
    """A node's error, with the inputs' sizes that its operands have. It may do with numbers for those."""

    sizes: Collection[Symbol] = ()


@dataclass
class Scope:
    file: File
    tensors: MutableMapping[str, Tensor | None]
    opset: int
    caller: Node | None = None  # of the function that this is in
    depth: int = 0
    assumed: Mapping[Any, bool] = field(default_factory=dict)  # by `_identity`
    forks: int = 0
    # What a branch or a loop adds to it is of no use outside.
    _cache: ChainMap[Hashable, tuple[Any, Any]] = field(default_factory=ChainMap)
    _spent: list[int] = field(default_factory=lambda: [0])  # which inner scopes share
    _most: dict[Symbol, Dim] = field(default_factory=dict)  # of the sizes from the data, in all scopes

    def spend(self, nodes: int) -> int:
        self._spent[0] += nodes
        limits.check_nodes(self._spent[0])
        return self._spent[0]

    def traced(self, tensor: Tensor) -> Any:
        return self._cached("traced", tensor, values.traced)

    def known(self, tensor: Tensor) -> Any:
        return self._cached("known", tensor, dependence.known)

    def integers(self, tensor: Tensor) -> list[Any]:
        found: list[Any] = self._cached("integers", tensor, self._integers)
        return found

    def _integers(self, tensor: Tensor) -> list[Any]:
        if parts := self._cache.get(("parts", id(tensor.data))):
            return [item for part in parts[1] for item in self.integers(part)]
        with contextlib.suppress(Undetermined):
            return list(self.known(tensor).ravel().tolist())
        if not isinstance(count := (x := self.traced(tensor)).size, int):
            raise dependence.undetermined(count)
        self.spend(count)
        return [reshaped(x, ())] if count == 1 else [*reshaped(x, (count,))]

    def note_parts(self, whole: Any, parts: Sequence[Tensor]) -> None:
        self._cache["parts", id(whole)] = whole, parts

    def size(self, count: Any) -> Any:
        [found] = self.integers(Tensor(count, values.INT64))
        return size_of(found) if isinstance(found, Traced) else found

    def truth(self, flag: Any) -> Any:
        return self.assumed.get(_identity(flag), flag) if isinstance(flag, Traced | Symbolic) else bool(flag)

    def _cached(self, kind: str, tensor: Tensor, make: Callable[[Tensor], Any]) -> Any:
        if (key := (kind, id(tensor.data), tensor.dtype)) not in self._cache:
            self._cache[key] = tensor, make(tensor)  # holding the tensor keeps the id its own
        return self._cache[key][1]

    def run(self, body: Body, inputs: Sequence[Tensor | None]) -> list[Any]:
        """A function's outputs may be None, like its inputs."""
        _check_depth(self.depth)
        if any(inputs[len(body.inputs) :]):
            raise tw.InvalidArgument(f"expected at most {len(body.inputs)} inputs for its body, got {len(inputs)}")
        own: dict[str, Tensor | None] = dict.fromkeys(["", *body.inputs])
        own |= {name: Tensor(array, array.dtype) for name, array in body.constants.items()}
        own |= {name: tensor for name, tensor in zip(body.inputs, inputs) if tensor is not None}
        own |= {name: self.tensors[name] for name in body.free if name not in body.outputs or name in self.tensors}
        inner = replace(self, tensors=own, opset=schemas.opset_of(body, self.opset), depth=self.depth + 1)
        return inner._rest(body, 0)

    def _rest(self, body: Body, start: int) -> list[Any]:
        """Where a rank depends on a truth value, the rest of the body is translated both ways."""
        self.spend(len(body.steps) - start or 1)
        self._cache = self._cache.new_child()
        for number, step in enumerate(body.steps[start:], start):
            progress.report("translating nodes", number, len(body.steps))
            try:
                self._add(step)
            except Undetermined as lacking:
                if not lacking.is_fork or self.forks == limits.MAX_FORKS:
                    raise
                truths = ({**self.assumed, _identity(lacking.flag): truth} for truth in (True, False))
                scopes = (replace(self, tensors={**self.tensors}, assumed=x, forks=self.forks + 1) for x in truths)
                return branched(lacking.flag, [functools.partial(scope._rest, body, number) for scope in scopes])
        return [self.tensors.get(name) for name in body.outputs]

    def _add(self, step: Step) -> None:
        requirements = (trace := current_trace()).graph.requirements
        first = len(requirements)
        try:
            with trace.naming(trace.name if self.caller else step.name):
                results = self._shared_results(step)
            if any(step.outputs[len(results) :]):
                raise tw.Unsupported(f"output {len(results)} is not supported")
        except Undetermined as lacking:
            lacking.title = lacking.title or step.title
            raise
        except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, tw.Unsupported) as error:
            if self.depth > 1 and isinstance(error, tw.Error) and str(error).startswith("node"):
                raise
            cause = error if isinstance(error, tw.Error) else f"its inputs or attributes are malformed: {error!r}"
            if isinstance(error, tw.Unsupported):
                raise tw.Unsupported(f"{step.title}: {cause}") from error
            arrays = [x.data for name in step.inputs if (x := self.tensors[name]) and not values.is_sequence(x)]
            misfit, sizes = Misfit(f"{step.title}: {cause}"), (size for x in arrays for size in _sizes_in(x))
            misfit.sizes = dependence.undetermined(*sizes).sizes
            raise misfit from error
        requirements[first:] = (
            x
            if x.message.startswith("node")
            else x._replace(message=f"{step.title}: {x.message.removeprefix('run: ')}")
            for x in requirements[first:]
        )
        self.tensors.update((name, result) for name, result in zip(step.outputs, results) if name)

    def _shared_results(self, step: Step) -> Sequence[Tensor]:
        """Exports repeat nodes, and only the same node gives provably the same size."""
        if step.kind not in _SHARED or (step.kind, step.overload) in self.file.functions or self.caller:
            return self._results(step)
        inputs = [self.tensors[name] for name in step.inputs]
        key = step.kind, repr(step.attributes), *(x and (_identity(x.data), x.dtype) for x in inputs)
        if key not in self._cache:
            self._cache[key] = inputs, self._results(step)
        results: Sequence[Tensor] = self._cache[key][1]
        return results

    def _results(self, step: Step) -> Sequence[Tensor]:
        node, function = self._node(step), self.file.functions.get((step.kind, step.overload))
        if function is None and (size := sizes.folded(node)) is not None and not node.unread():
            return [self._limited(_typed(size, node))]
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
        first = len(nodes := current_trace().graph.nodes)
        if function is None and (results := OPERATORS[node.kind](node)) is not None:
            for symbol, limit in limits_in(nodes[first:]):
                self._most[symbol] = upper_bound(limit, self._most)
            parts: Any = results if type(results) is tuple else (results,)
            return [part if part is None else self._limited(_typed(part, node)) for part in parts]  # type: ignore[misc]
        return self.call(node, function)

    def _limited(self, result: Tensor) -> Tensor:
        """Sizes that have grown too complex, or whose bounds have, are computed by kernels and get new names."""

        def is_unwieldy(size: Any) -> bool:
            if limits.is_too_complex([size]):
                return True
            return bool(self._most) and limits.is_too_complex(
                map(self._most.get, symbols([size])), limits.MAX_BOUND_PARTS
            )

        if values.is_sequence(result):
            return result
        limits.check_shape(result.data.shape, "result")
        if not any(map(is_unwieldy, _sizes_in(result.data))):
            return result
        x = values.traced(result)
        shape = [size_of(tw.broadcast_to(n, (), dtype="s64")) if is_unwieldy(n) else n for n in x.shape]
        return Tensor(reshaped(x, shape), result.dtype)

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
    alike = (
        each
        for each in node.inputs
        if each and not values.is_sequence(each) and held in (each.data.dtype, carrier(each.dtype))
    )
    return values.simplified(result, next((each.dtype for each in alike), held))


def _identity(data: Any) -> Hashable:
    """Equal for two that are certain to hold the same."""
    if isinstance(data, np.ndarray) and data.size <= limits.MAX_SIZES:
        return data.shape, tuple(data.flat) if data.dtype == object else data.tobytes()
    return data if isinstance(data, Symbolic) else data._value if isinstance(data, Traced) else id(data)


def _sizes_in(data: Any) -> list[Any]:
    held = data.flat if data.dtype == object else ()
    return [*data.shape, *(size for item in held for size in (item.parts if isinstance(item, Ratio) else [item]))]
