"""What a traced value or a symbolic size follows from, for the few things that must be known while compiling."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

import tilewright as tw
from tilewright.compiler.tracing.signature import Signature
from tilewright.compiler.tracing.trace import dims_in
from tilewright.compiler.tracing.traced import Traced
from tilewright.core.arrays import Array
from tilewright.core.dims import Symbol, Symbolic, symbols
from tilewright.core.tree import leaves
from tilewright.onnx import values
from tilewright.onnx.values import Tensor
from tilewright.ops.tracing import current_trace
from tilewright.primitives.base.graph import Graph, Node, Value, made_by_all
from tilewright.primitives.control.blocks import Control
from tilewright.primitives.control.sizes import Measuring
from tilewright.primitives.elementwise.random import Draw


@dataclass(eq=False)
class Undetermined(Exception):
    """A rank, an axis or the like depends on the values of the program's inputs at these places, or on these sizes."""

    inputs: list[int] = field(default_factory=list)
    sizes: set[Symbol] = field(default_factory=set)
    flag: Any = None  # the one truth value that decides it, if there is one: a size of 1 or 0, or a traced bool
    title: str = ""  # of the node

    @property
    def is_fork(self) -> bool:
        """Whether it is enough to know `flag`, which can be asked here."""
        trace = current_trace()
        return self.flag is not None and (
            trace.is_open(self.flag._value) if isinstance(self.flag, Traced) else trace.knows([self.flag])
        )


class _History(NamedTuple):
    nodes: list[Node]
    values: set[Value]
    sizes: set[Symbol]


def _history(items: Sequence[Any]) -> _History:
    """Of traced values and sizes."""
    trace, nodes = current_trace(), []
    wanted = {item._value for item in items if isinstance(item, Traced)}
    sizes = symbols(item for item in items if isinstance(item, Symbolic))
    wanted.update([*map(trace.base, wanted)])
    for node in reversed(trace.graph.nodes):
        op, written = node.operation, node.overwritten.values()
        is_measured = isinstance(op, Measuring) and not sizes.isdisjoint(op.most)
        if is_measured or not wanted.isdisjoint((node.result, *node.extras, *map(trace.base, written))):
            operands = *leaves(op).values(), *written
            wanted.update(operands, map(trace.base, operands))
            sizes |= symbols(dims_in((*vars(op).values(), node.result.shape, *(x.shape for x in operands))))
            nodes.append(node)
    return _History(nodes[::-1], wanted, sizes)


def undetermined(*items: Any, flag: Any = None) -> Undetermined:
    """The error for traced values or sizes that must be known, and are not."""
    return _blamed(_history([*items, flag]), flag)


def _blamed(history: _History, flag: Any = None) -> Undetermined:
    inputs = current_trace().graph.inputs
    given = symbols(size for each in inputs for size in each.shape)
    return Undetermined([n for n, each in enumerate(inputs) if each in history.values], history.sizes & given, flag)


def known(tensor: Tensor) -> Array:
    """The values, now. What is traced but follows from constants alone is compiled and run for them."""
    if not isinstance(tensor.data, Traced) and not (tensor.data.dtype == object and values.is_float(tensor.dtype)):
        return np.asarray(tensor.data)
    x = values.traced(tensor)
    nodes, read, sizes = history = _history([x])
    constants = {each: data for each, data in current_trace().graph.constants.items() if each in read}
    varies = any(isinstance(node.operation, Draw | Control) for node in nodes)
    if sizes or varies or not read <= made_by_all(nodes).union(constants):
        raise _blamed(history)
    if not nodes:
        return np.asarray(constants[x._value], tensor.dtype)
    signature = Signature(Graph({}, constants, nodes, [x._value]), (), (), x._value)
    return np.asarray(tw.Program(signature)(), tensor.dtype)
