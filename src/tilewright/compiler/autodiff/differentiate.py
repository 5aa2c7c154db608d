"""Recording the operations that take gradients back through part of a trace."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.compiler.autodiff.branches import WRITES, cond_gradients
from tilewright.compiler.autodiff.steps import alone, changed, steps_of
from tilewright.compiler.autodiff.versions import remove_writes
from tilewright.compiler.tracing.trace import Trace
from tilewright.core.desc import Desc
from tilewright.core.dtypes import F32, F64, DType
from tilewright.core.errors import InvalidArgument, Unsupported
from tilewright.core.tree import leaves
from tilewright.primitives.base.graph import Node, Value, made_by, needed
from tilewright.primitives.base.operation import Gradients, Operation
from tilewright.primitives.control.blocks import Cond, Control
from tilewright.primitives.elementwise.eltwise import Binary
from tilewright.primitives.elementwise.reorder import Reorder
from tilewright.primitives.movement.views import Reshape, ViewOperation
from tilewright.primitives.reductions.reduce import ReduceOp


@dataclass
class _Tape:
    trace: Trace
    result: Value
    extras: tuple[Value, ...]
    extra_diffs: tuple[Value | None, ...]

    def __call__(self, operation: Operation, dtype: DType | None = None) -> Value:
        return self.trace.record(operation, dtype)

    def all(self, operation: Operation, dtype: DType | None = None) -> tuple[Value, ...]:
        return self(operation, dtype), *self.trace.graph.nodes[-1].extras

    def maker(self, value: Value) -> Operation | None:
        return next((node.operation for node in reversed(self.trace.graph.nodes) if node.result is value), None)

    def through(self, nodes: list[Node], src: Value, diff: Value) -> tuple[list[Node], Value]:
        recorded, start = self.trace.graph.nodes, len(self.trace.graph.nodes)
        recorded += nodes
        [gradient] = Pullback(self.trace, start, [src])([(nodes[-1].result, diff)])
        nodes, recorded[start:] = recorded[start:], []
        return nodes, gradient


class Pullback:
    """For the nodes of `trace` from `start` to its present end, which depend on `inputs`."""

    def __init__(self, trace: Trace, start: int, inputs: Sequence[Value]) -> None:
        remove_writes(trace, start)
        self.trace, self.inputs, self.start, self.nodes = trace, inputs, start, trace.graph.nodes[start:]
        self.active, self.base = set(inputs), trace.base
        self.written: dict[Value, Node] = {}  # what has been given active values in place, as a running mean is
        for node in self.nodes:
            operands = leaves(node.operation).values()
            depends = not self.active.isdisjoint(operands)
            filled = node.operation.filled.values() if isinstance(node.operation, Control) else ()
            if depends and any(value.dtype.is_float for value in filled):
                raise Unsupported(WRITES.format(node.operation.name))
            if node.in_place:
                if node.result in self.active:
                    raise _unwritable(node)
                if node.result.dtype.is_float and (depends or any(self.base(x) in self.written for x in operands)):
                    self.written[self.base(node.result)] = node
            elif not isinstance(node.operation, ViewOperation):
                self._refuse_written(operands)
            if depends:
                self.active |= {value for value in made_by(node) if value.dtype.is_float}

    def __call__(self, seeds: Sequence[tuple[Value, Value]], saved: Mapping[Value, Value] = {}) -> list[Value]:
        """From (result, its gradient) pairs to the inputs' gradients. `saved` stands in for forward results."""
        first, diffs = len(self.trace.graph.nodes), dict[Value, Value]()
        self._refuse_written(value for value, _ in seeds)
        for value, diff in seeds:
            self._add(diffs, value, diff)
        for node in reversed(self.nodes):
            if not diffs.keys().isdisjoint((node.result, *node.extras)):
                if node.in_place:
                    raise _unwritable(node)
                for step in reversed(self._unfused(node)):
                    self._back(step, diffs, saved)
        gradients = [diffs.get(value) or self._zeros(value) for value in self.inputs]
        self._refuse_stale(first, gradients, [diff for _, diff in seeds])
        return gradients

    def _back(self, node: Node, diffs: dict[Value, Value], saved: Mapping[Value, Value]) -> None:
        operation = node.operation
        if node.result not in self.active or diffs.keys().isdisjoint((node.result, *node.extras)):
            return
        extras = tuple(saved.get(value, value) for value in node.extras)
        tape = _Tape(self.trace, saved.get(node.result, node.result), extras, tuple(map(diffs.get, node.extras)))
        diff = diffs.get(node.result) or self._zeros(node.result)
        if operation.dropout is not None:  # it stands alone by now, and is its own gradient
            gradients: Gradients = {"src": tape(changed(operation, src=diff))}
        elif isinstance(operation, Cond):
            gradients = cond_gradients(self.trace, operation, tape.extra_diffs, self.active, Pullback)
        else:
            gradients = operation.gradient(tape, diff)
        for name in operation.operands:
            operand, gradient = getattr(operation, name), gradients.get(name)
            pairs: Any = zip(operand, gradient) if isinstance(operand, tuple) and gradient else [(operand, gradient)]
            for part, found in pairs:
                if isinstance(part, Value) and found is not None:
                    self._add(diffs, part, found)
                elif not isinstance(part, Value) and not self.active.isdisjoint(leaves(part).values()):
                    kind = type(part).__name__
                    raise Unsupported(f"vjp: {operation.name}: {name}: a {kind} cannot be differentiated")

    def _unfused(self, node: Node) -> list[Node]:
        """The operation, its dropout and each post-op on their own. A result is computed only if it is read."""
        operation = node.operation
        if operation.dst_scale is not None:
            raise Unsupported(f"vjp: {operation.name}: dst_scale: a quantized result cannot be differentiated")
        current, chain = changed(operation, post=(), dropout=None, seed=None), []
        for step in steps_of(operation):
            value = Value(node.result.shape, F64 if node.has_f64 else F32)
            self.trace.graph.nodes.append(Node(current, value, extras=current.extra_results(value)))
            chain.append(Node(current, value))
            current = alone(step, value)
        chain.append(Node(current, node.result))
        for link in chain:
            if not self.active.isdisjoint(leaves(link.operation).values()):
                self.active.add(link.result)
        return [chain[0]._replace(extras=node.extras), *chain[1:]]

    def _add(self, diffs: dict[Value, Value], value: Value, diff: Value) -> None:
        if value not in self.active:
            return
        record, shape = self.trace.record, (1,) * (len(diff.shape) - len(value.shape)) + value.shape
        if axes := tuple(axis for axis, size in enumerate(diff.shape) if shape[axis] == 1 and size != 1):
            diff = record(ReduceOp(diff, "sum", axes, True), value.dtype)
        if len(diff.shape) != len(value.shape):
            diff = record(Reshape(diff, value.shape))
        if value in diffs:
            diff = record(Binary(diffs[value], diff, "add"), value.dtype)
        diffs[value] = diff if diff.dtype is value.dtype else record(Reorder(diff), value.dtype)

    def _zeros(self, like: Value) -> Value:
        return self.trace.record(Reorder(self.trace.value(0.0, "vjp"), Desc(like.shape, like.dtype, "any")))

    def _refuse_written(self, values: Iterable[Value]) -> None:
        for base in map(self.base, values):
            if base in self.written:
                raise _unwritable(self.written[base])

    def _refuse_stale(self, first: int, gradients: list[Value], given: list[Value]) -> None:
        """A gradient reads forward values when it runs, and by then some may have been overwritten."""
        nodes, base = self.trace.graph.nodes, self.base
        made = (node.result for node in nodes[first:])
        read = set(map(base, needed(nodes[first:], gradients)[1].difference(given, made)))
        self.trace.residuals.append((self.start, read))
        if not any(map(self.trace.may_be_written, read)):  # the rest looks at all that was traced since
            return
        used: set[Value] = set()
        for node in nodes[self.start : first]:
            if any(target in read and target in used for target in map(base, node.overwritten.values())):
                where = f"vjp: {node.operation.name}" + ": out" * node.in_place
                raise InvalidArgument(f"{where}: expected no write to what a gradient still needs")
            if not node.in_place and not self.active.isdisjoint((node.result, *node.extras)):
                used |= set(map(base, (node.result, *leaves(node.operation).values())))


def _unwritable(write: Node) -> Unsupported:
    return Unsupported(
        f"vjp: {write.operation.name}: a write in place can be differentiated only if the function itself made the "
        "array, and without tw.post.sum"
    )
