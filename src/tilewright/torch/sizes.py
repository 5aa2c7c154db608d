"""Torch's symbolic sizes and strides, as run-time dimensions and layouts."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node
from torch.utils._sympy import functions

from tilewright.core import dims
from tilewright.core.desc import Desc
from tilewright.core.dims import Dim, Shape, Symbol
from tilewright.core.dtypes import U8
from tilewright.core.errors import Unsupported
from tilewright.core.tags import Order

_COMBINATIONS: list[tuple[Any, Any]] = [
    (sympy.Add, lambda a, b: a + b),
    (sympy.Mul, lambda a, b: a * b),
    (functions.FloorDiv, lambda a, b: a // b),
    ((functions.Mod, functions.PythonMod, sympy.Mod), lambda a, b: a - a // b * b),
    ((functions.Max, sympy.Max), dims.maximum),
    ((functions.Min, sympy.Min), dims.minimum),
]


class Sizes:
    """`sources` says where a call finds each symbol: in an integer among the graph's inputs, or on a tensor's axis."""

    def __init__(self, graph: Graph) -> None:
        self.sources: dict[Symbol, tuple[Node, int | None]] = {}
        self._known: dict[Any, Dim] = {}
        for node in graph.find_nodes(op="placeholder"):
            value = node.meta.get("val")
            places: Any = enumerate(value.shape) if isinstance(value, torch.Tensor) else [(None, value)]
            for axis, size in places:
                if _is_plain_size(size) and size.node.expr not in self._known:
                    symbol = Symbol(size.node.expr.name, size.node.hint)
                    self.sources[symbol], self._known[size.node.expr] = (node, axis), dims.variable(symbol)

    def dim(self, size: int | torch.SymInt) -> Dim:
        return self._translated(size.node.expr) if isinstance(size, torch.SymInt) else size

    def shape(self, sizes: Iterable[int | torch.SymInt]) -> Shape:
        return tuple(map(self.dim, sizes))

    def is_dim(self, value: Any) -> bool:
        if not isinstance(value, int | torch.SymInt) or isinstance(value, bool):
            return False
        try:
            self.dim(value)
        except Unsupported:
            return False
        return True

    def _translated(self, expression: Any) -> Dim:
        if expression not in self._known:
            combine = next((function for kind, function in _COMBINATIONS if isinstance(expression, kind)), None)
            if expression.is_Integer:
                dim: Dim = int(expression)
            elif expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
                dim = dims.product([self._translated(expression.base)] * int(expression.exp))
            elif combine:
                dim = functools.reduce(combine, map(self._translated, expression.args))
            else:
                raise Unsupported("a size depends on the data, or is no whole-number formula of the inputs' sizes")
            self._known[expression] = dim
        return self._known[expression]


def _is_plain_size(size: Any) -> bool:
    if not isinstance(size, torch.SymInt) or not size.node.expr.is_Symbol or size.node.hint is None:
        return False
    return size.node.hint >= 0 and bool(size >= 0)  # of a Python integer, this asks for a guard


def example_of(tensor: torch.Tensor) -> Desc:
    """The layout at the sizes that the graph was traced with. Asking adds no guard."""

    def hints(sizes: Sequence[Any]) -> Shape:
        return tuple(size if isinstance(size, int) else size.node.hint or 2 for size in sizes)

    return Desc.of(hints(tensor.shape), U8, hints(tensor.stride()))


def order_of(value: Any) -> Order | None:
    """Of a dense tensor's axes, from the outermost in memory."""
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return None
    example = example_of(value)
    return example.order if example.is_dense else None


def laid_out(order: Order, tensor: torch.Tensor) -> torch.Tensor:
    permuted = tensor.permute(order)
    return tensor if permuted.is_contiguous() else permuted.contiguous().permute([*map(order.index, range(len(order)))])
