"""Recognising `x * (1 + erf(x / √2)) / 2`, as exporters spell GELU. Its own formula takes half the operations."""

import math
from dataclasses import replace

import numpy as np

from tilewright.compiler.tracing.trace import Trace
from tilewright.core.devices import HOST
from tilewright.core.dtypes import BF16, F32
from tilewright.core.memory import device_of
from tilewright.core.tree import leaves
from tilewright.primitives.base.graph import Graph, Node, Operand, Value
from tilewright.primitives.elementwise.eltwise import Binary, Eltwise, Select
from tilewright.primitives.movement.views import Aliases


def recognise_gelu(graph: Graph) -> Graph:
    if not any("erf" in node.operation.labels for node in graph.nodes):
        return graph
    matcher, trace = _Matcher(graph), Trace()
    for node in graph.nodes:
        if (x := matcher.source(node.result)) and x.shape == node.result.shape:
            # As it is spelled, it is 0 times infinity at -inf.
            is_lost = trace.record(Binary(x, trace.value(-math.inf, "gelu"), "eq"), x.dtype)
            gelu = trace.record(Eltwise(x, "gelu_erf"), x.dtype)
            node = Node(Select(is_lost, trace.record(Eltwise(x, "linear", 0), x.dtype), gelu), node.result)
        trace.graph.nodes.append(node)
    return replace(graph, nodes=trace.graph.nodes, constants=graph.constants | trace.graph.constants)


class _Matcher:
    def __init__(self, graph: Graph) -> None:
        aliases, self.constants = Aliases(graph.nodes), graph.constants
        self.makers = {
            result: operation
            for operation, result, *_ in graph.nodes
            if type(operation) in (Binary, Eltwise) and operation.is_bare and result.dtype in (F32, BF16)
            if all(x.is_weak or x.dtype is result.dtype for x in leaves(operation).values())  # so that none is a cast
            if aliases.is_never_written(result, *leaves(operation).values())
        }

    def source(self, result: Value) -> Value | None:
        """The x whose GELU it is. The three factors may be multiplied in any order."""
        for pair, third in self._operands(result, "mul"):
            for first, second in self._operands(pair, "mul"):
                for x, half, shifted in (first, second, third), (first, third, second), (third, first, second):
                    if self._equals(half, 0.5) and self._is_shifted_erf(shifted, x):
                        return x
        return None

    def _is_shifted_erf(self, value: Value, x: Value) -> bool:
        for erf, one in self._operands(value, "add"):
            op = self.makers.get(erf)
            if self._equals(one, 1) and isinstance(op, Eltwise) and op.algorithm == "erf":
                scaled = op.src
                divided = [(*pair, math.sqrt(2)) for pair in self._operands(scaled, "div")[:1]]
                multiplied = [(*pair, math.sqrt(0.5)) for pair in self._operands(scaled, "mul")]
                return any(a is x and self._equals(b, number) for a, b, number in divided + multiplied)
        return False

    def _operands(self, value: Operand, algorithm: str) -> list[tuple[Value, Value]]:
        """Both ways round, if that operation makes it."""
        op = self.makers.get(value) if isinstance(value, Value) else None
        if isinstance(op, Binary) and op.algorithm == algorithm and isinstance(op.a, Value) and isinstance(op.b, Value):
            return [(op.a, op.b), (op.b, op.a)]
        return []

    def _equals(self, value: Value, number: float) -> bool:
        """Whether it is a constant, and the nearest that its type or f32 has."""
        data = self.constants.get(value)
        if data is None or value.shape not in ((), (1,)) or device_of(data) != HOST:
            return False
        nearest = np.asarray(number, value.dtype.numpy if value.dtype is BF16 else np.float32)
        return bool(np.float32(np.asarray(data).item()) == nearest)
