"""The arithmetic that exported models do on shapes. It is done here, on symbolic sizes, and becomes no kernel."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.core import dims
from tilewright.core.arrays import Array
from tilewright.core.desc import MAX_RANK
from tilewright.core.dims import Dim, Symbol, is_static
from tilewright.core.errors import invalid
from tilewright.onnx import values
from tilewright.onnx.node import Node
from tilewright.onnx.reading import element_type
from tilewright.onnx.values import Tensor
from tilewright.ops.tracing import require

MAX_SIZES = 2 * MAX_RANK  # a pair of sizes for each axis
BOOL = np.dtype(np.bool)
_TYPES = {values.INT64, np.dtype(np.int32), BOOL}


class _Undecided(Exception):
    pass


def folded(node: Node) -> Tensor | None:
    """The result, if the node does arithmetic on shapes. It stands only if that read all of the node."""
    if (rule := _RULES.get(node.kind)) is None or not all(map(_is_shape, node.inputs)):
        return None
    try:
        return rule(node, *(np.asarray(node.raw(place), object) for place in range(len(node.inputs))))
    except (_Undecided, OverflowError):
        return None


def _is_shape(tensor: Tensor | None) -> bool:
    data = tensor.data if tensor is not None and tensor.dtype in _TYPES else None
    return isinstance(data, np.ndarray) and data.size <= MAX_SIZES


def lower_bound(dim: Dim) -> float:
    if isinstance(dim, int):
        return dim
    grows = all(factor > 0 and all(map(_is_natural, atoms)) for atoms, factor in dim.terms.items() if atoms)
    return dim.terms.get((), 0) if grows else -math.inf


def _is_natural(atom: Symbol | dims.Call) -> bool:
    return isinstance(atom, Symbol) or min(lower_bound(atom.left), lower_bound(atom.right)) >= 0


def assume_natural(*sizes: Dim) -> None:
    """A call that finds one negative gets a program of its own."""
    for size in sizes:
        if isinstance(size, int) and size < 0:
            raise invalid("a size that follows from its inputs", "0 or more", size)
        if lower_bound(size) < 0:
            require(0, size, f"run: expected the size {size} not to be negative")


def assume_equal(dim: Dim, wanted: Dim, what: str) -> None:
    if is_static(dim - wanted) and dim != wanted:
        raise invalid(what, str(wanted), dim)
    assume_natural(dim - wanted, wanted - dim)


def _less(a: Dim, b: Dim) -> bool:
    if lower_bound(b - a) > 0 or lower_bound(a - b) >= 0:
        return lower_bound(b - a) > 0
    raise _Undecided


def _equal(a: Dim, b: Dim) -> bool:
    """No size is taken for a negative number, which is how exports ask whether one is given."""
    if is_static(a - b):
        return a == b
    for number, size in (a, b), (b, a):
        if isinstance(number, int) and number < 0 and not _is_negated(size):
            assume_natural(size - number - 1)
            return False
    return not (_less(a, b) or _less(b, a))


def _is_negated(dim: Dim) -> bool:
    return lower_bound(-dim) >= 0


def _quotient(a: Dim, b: Dim) -> Dim:
    """Towards zero."""
    if b == 0 or (not is_static(a, b) and any(map(_is_negated, (a, b)))):
        raise _Undecided
    if isinstance(a, int) and isinstance(b, int):
        return -(-a // b) if a * b < 0 else a // b
    assume_natural(b - 1)
    if a // b * b != a:
        assume_natural(a)
    return a // b


def _each(function: Callable[..., Any], dtype: np.dtype[Any] | None = None) -> Callable[..., Tensor]:
    def rule(node: Node, *operands: Array) -> Tensor:
        result = np.asarray(np.frompyfunc(function, len(operands), 1)(*operands), object)
        return _typed(result, dtype or node.dtype(len(operands) - 1))

    return rule


def _typed(result: Array, dtype: np.dtype[Any]) -> Tensor:
    if is_static(*result.flat):
        return Tensor(result.astype(dtype), dtype)
    for size in result.flat:  # a number that does not fit would wrap
        if dtype == np.int32 or isinstance(size, int) or not size.symbol:
            assume_natural(values.limits(dtype).max - size, size - values.limits(dtype).min)
    return Tensor(result, dtype)


def _cast(node: Node, x: Array) -> Tensor | None:
    to = node.attribute("to")
    node.ignore("saturate", "round_mode")  # they are for floats
    dtype = element_type(to) if isinstance(to, int) else None
    if dtype is None or dtype not in _TYPES:
        return None
    return _each(lambda n: not _equal(n, 0), BOOL)(node, x) if dtype == BOOL else _typed(x, dtype)


def _gather(node: Node, x: Array, indices: Array) -> Tensor | None:
    return Tensor(x.take(node.raw(1), node.axis(x.ndim, 0)), node.dtype()) if is_static(*indices.flat) else None


def _product(node: Node, x: Array, *_: Array) -> Tensor | None:
    if x.ndim != 1 or node.get("noop_with_empty_axes") or node.setting("axes", 1) not in (None, [], [0], [-1]):
        return None
    return _typed(np.full([1] * node.get("keepdims", 1), dims.product(x), object), node.dtype())


def _remainder(node: Node, *operands: Array) -> Tensor:
    truncates = node.choice("fmod", {0, 1})

    def rest(a: Dim, b: Dim) -> Dim:
        if not is_static(b):
            assume_natural(b - 1)
        return a - b * (_quotient(a, b) if truncates or b == 0 else a // b)

    return _each(rest)(node, *operands)


_RULES: dict[str, Callable[..., Tensor | None]] = {
    "Add": _each(operator.add),
    "Sub": _each(operator.sub),
    "Mul": _each(operator.mul),
    "Div": _each(_quotient),
    "Mod": _remainder,
    "Neg": _each(operator.neg),
    "Abs": _each(lambda n: -n if _less(n, 0) else n),
    "Min": _each(lambda *sizes: functools.reduce(dims.minimum, sizes)),
    "Max": _each(lambda *sizes: functools.reduce(dims.maximum, sizes)),
    "Equal": _each(_equal, BOOL),
    "Less": _each(_less, BOOL),
    "Greater": _each(lambda a, b: _less(b, a), BOOL),
    "LessOrEqual": _each(lambda a, b: not _less(b, a), BOOL),
    "GreaterOrEqual": _each(lambda a, b: not _less(a, b), BOOL),
    "Not": _each(operator.not_),
    "And": _each(operator.and_),
    "Or": _each(operator.or_),
    "Where": _each(lambda condition, a, b: a if condition else b),
    "Cast": _cast,
    "Gather": _gather,
    "Concat": lambda node, *parts: Tensor(np.concatenate(parts, node.axis(parts[0].ndim)), node.dtype()),
    "ReduceProd": _product,
}
