"""The nodes that work on a matrix of scores, from the products that make it to the products that consume it."""

from collections import defaultdict
from collections.abc import Iterator

from tilewright.compiler.autodiff.steps import alone, changed, steps_of
from tilewright.compiler.passes.graph.attention.axes import (
    Axes,
    NoMatch,
    finest,
    new_axis,
    of_result,
    of_source,
    rearranges,
)
from tilewright.compiler.passes.graph.attention.editor import Editor
from tilewright.core.dims import product
from tilewright.core.dtypes import F32, F64
from tilewright.core.tree import leaves
from tilewright.primitives.attention.function import Function
from tilewright.primitives.base.graph import Node, Value, is_integral, needed
from tilewright.primitives.base.operation import Operation
from tilewright.primitives.elementwise.eltwise import Binary, Eltwise, Select
from tilewright.primitives.elementwise.quantize import Quantize
from tilewright.primitives.elementwise.reorder import Reorder
from tilewright.primitives.matmul.matmul import Matmul
from tilewright.primitives.movement.views import ViewOperation
from tilewright.primitives.reductions.softmax import Softmax, SoftmaxGradient

MAX_NODES = 128  # that are looked at for one match, which keeps the pass linear and the kernel's formulas short


def products_behind(editor: Editor, value: Value) -> list[Node]:
    """The products that `value` comes from element by element, the nearest first."""
    values = [value]
    for value in values:
        node = editor.producers.get(value)
        if node and _is_step(node) and len(values) < MAX_NODES:
            values += [x for x in leaves(node.operation).values() if _is_as_large(x, value) and x not in values]
    return [node for value in values if (node := editor.producers.get(value)) and _is_product(node)]


class Region:
    """`steps` stand for the nodes between the products, with nothing fused into them."""

    def __init__(self, editor: Editor, sources: list[Node]) -> None:
        self.editor = editor
        inner, self.sinks = self._grow(sources)
        self.nodes = [*inner, *self.sinks]
        self.real = F64 if any(node.has_f64 for node in self.nodes) else F32
        unfused = {node: [*self._unfused(node)] for node in inner}
        if any(node not in unfused or node in self.sinks for node in sources):
            raise NoMatch
        self.sources = [unfused[node].pop(0) for node in sources]
        self.first_steps = {node: steps[0] for node, steps in unfused.items() if steps}
        self.steps = [step for node in inner for step in unfused[node]]
        self.axes = self._label()
        own, results = set(self.nodes), (node.result for node in inner)
        self.escapes = [x for x in results if x in editor.outputs or not own.issuperset(editor.users[x])]

    def _grow(self, sources: list[Node]) -> tuple[list[Node], list[Node]]:
        inner, products = list(sources), dict[Node, None]()
        for node in inner:
            for user in self.editor.users[node.result]:
                if _is_product(user):
                    products[user] = None
                elif _is_step(user) and _is_as_large(node.result, user.result) and user not in inner:
                    inner.append(user)
                if len(inner) + len(products) > MAX_NODES:
                    raise NoMatch
        made = {node.result for node in inner}
        sinks = {}
        for node in products:
            read = {path: value for path, value in leaves(node.operation).items() if value in made}
            if len(read) == 1 and read.keys() <= {".src", ".src.values", ".weights", ".weights.values"}:
                [sinks[node]] = read.values()
        inner.sort(key=self.editor.places.__getitem__)
        return needed(inner, sinks.values())[0], [*sinks]

    def _unfused(self, node: Node) -> Iterator[Node]:
        operation, result = node.operation, node.result
        bias = operation.bias if isinstance(operation, Matmul) else None
        is_pointwise = isinstance(operation, Eltwise | Binary | Select)
        needs_cast = operation.dst_scale is not None or not result.dtype.is_float
        if is_coarse(result) and operation.dst_scale is None and not isinstance(operation, ViewOperation | Quantize):
            yield from self._unfused(node._replace(result=(value := Value(result.shape, self.real))))
            yield Node(Reorder(value), result)
            return
        if node.overwritten or operation.seed is not None:
            raise NoMatch
        if isinstance(operation, Matmul | Softmax | SoftmaxGradient) or (is_pointwise and not needs_cast):
            value = Value(result.shape, self.real)
            if bias is None and operation.is_bare and not needs_cast:
                yield node
                return
            yield Node(changed(operation, post=(), dropout=None, dst_scale=None), value, extras=node.extras)
            if bias is not None:
                yield Node(Binary(value, bias, "add"), value := Value(result.shape, self.real))
            for step in steps_of(operation):
                yield Node(alone(step, value), value := Value(result.shape, self.real))
            node = Node(changed(epilogue_of(operation, value), post=(), dropout=None), result)
        yield node

    def _label(self) -> dict[Value, Axes]:
        links = defaultdict[Value, list[tuple[Node, Value]]](list)
        made = {node.result for node in (*self.sources, *self.steps)}
        for node in self.steps:
            for source in filter(made.__contains__, leaves(node.operation).values()):
                links[source].append((node, source))
                links[node.result].append((node, source))
        first = self.sources[0].result
        labels, pending = {first: tuple(map(new_axis, first.shape))}, [first]
        for value in pending:
            for node, source in links[value]:
                other = node.result if value is source else source
                axes = (of_result if value is source else of_source)(node.operation, labels[value], other)
                if other not in labels:
                    labels[other] = axes
                    pending.append(other)
                elif [*map(finest, axes)] != [*map(finest, labels[other])]:
                    raise NoMatch  # as in scores + scores.T
        if labels.keys() != made:
            raise NoMatch
        return labels


def is_coarse(value: Value) -> bool:
    """Whether it has a float type of so few bits that its rounding must be kept, as a cast."""
    return value.dtype.is_float and value.dtype.bits < 16


def epilogue_of(operation: Operation, value: Value) -> Operation:
    """Does to `value` what `operation` does to its result."""
    fields = ("post", "dropout", "dst_scale", "dst_zero_point", "dst_group", "seed")
    return changed(Eltwise(value, "linear", 1.0, 0.0), **{name: getattr(operation, name) for name in fields})


def _is_product(node: Node) -> bool:
    """Of matrices, in floating point."""
    operation = node.operation
    if type(operation) is not Matmul or (is_integral(operation.src) and is_integral(operation.weights)):
        return False
    return min(len(operation.src.shape), len(operation.weights.shape)) >= 2


def _is_step(node: Node) -> bool:
    operation = node.operation
    if isinstance(operation, Softmax | SoftmaxGradient):
        return not operation.log and not node.overwritten
    return rearranges(operation) or Function.can_hold(node)


def _is_as_large(a: Value, b: Value) -> bool:
    return bool(product(a.shape) == product(b.shape))
