"""The arithmetic that exported models do on shapes. It is done here, on symbolic sizes, and becomes no kernel.

A truth value that depends on the sizes is a size too, which is 1 or 0.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.core.arrays import Array
from tilewright.core.dims import Dim, Symbolic, is_static
from tilewright.onnx import ratios, values
from tilewright.onnx.bounds import assume_natural, equal, less, lower_bound, maximum, minimum
from tilewright.onnx.limits import MAX_SIZES
from tilewright.onnx.node import Node
from tilewright.onnx.ratios import Ratio, Undecided
from tilewright.onnx.reading import element_type
from tilewright.onnx.values import BOOL, Tensor

_Rule = Callable[..., Tensor | None]
_INTEGERS = {values.INT64, np.dtype(np.int32), BOOL}
_FLOATS = {np.dtype(np.float32), np.dtype(np.float64)}


def folded(node: Node) -> Tensor | None:
    """The result, if the node does arithmetic on shapes. It stands only if that read all of the node."""
    if node.kind not in _RULES and node.kind not in _FLOAT_RULES:
        return None
    if not (given := [each for each in node.inputs if each and _is_small(each)]) or len(given) < len(node.inputs):
        return None
    floats = [each.data.dtype for each in given if each.dtype in _FLOATS]
    if (floats and object not in floats) or (rule := (_FLOAT_RULES if floats else _RULES).get(node.kind)) is None:
        return None
    try:
        return rule(node, *(np.asarray(node.raw(place), object) for place in range(len(node.inputs))))
    except (Undecided, OverflowError):
        return None


def _is_small(tensor: Tensor) -> bool:
    is_plain = tensor.dtype in _INTEGERS or tensor.dtype in _FLOATS
    return is_plain and isinstance(tensor.data, np.ndarray) and tensor.data.size <= MAX_SIZES


def _quotient(a: Dim, b: Dim) -> Dim:
    if b == 0 or (lower_bound(b) < 0 and not is_static(b)):
        raise Undecided
    return -ratios.truncated(a, -b) if lower_bound(b) < 0 else ratios.truncated(a, b)


def _each(function: Callable[..., Any], dtype: np.dtype[Any] | None = None) -> _Rule:
    def rule(node: Node, *operands: Array) -> Tensor:
        result = np.asarray(np.frompyfunc(function, len(operands), 1)(*operands), object)
        return _typed(result, dtype or node.dtype(len(operands) - 1))

    return rule


def _typed(result: Array, dtype: np.dtype[Any]) -> Tensor:
    """Kernels get what is likely to wrap. A call in which anything else would is refused."""
    if dtype in _FLOATS or dtype == BOOL or is_static(*result.flat):
        return values.simplified(result, dtype)
    span = values.limits(dtype)
    for size in result.flat:
        terms = size.terms.items() if isinstance(size, Symbolic) else [((), size)]
        if any(abs(factor) << 8 * len(atoms) > span.max for atoms, factor in terms):
            raise Undecided
    if dtype == np.int32:
        assume_natural(*(gap for size in result.flat for gap in (span.max - size, size - span.min)))
    return Tensor(result, dtype)


def _cast(node: Node, x: Array) -> Tensor | None:
    to = node.attribute("to")
    node.ignore("saturate", "round_mode")  # they are for 8-bit floats
    if not isinstance(to, int):
        return None
    if (dtype := element_type(to)) == node.dtype():
        return node.tensor(0)
    if node.dtype() in _FLOATS:
        convert: Any = ratios.exact if dtype in _FLOATS else ratios.integer if dtype in _INTEGERS - {BOOL} else None
    elif dtype in _INTEGERS:
        convert = (lambda n: 1 - equal(n, 0)) if dtype == BOOL else operator.pos
    else:
        convert = (lambda n: Ratio(+n)) if dtype in _FLOATS else None
    return _each(convert, dtype)(node, x) if convert else None


def _gather(node: Node, x: Array, indices: Array) -> Tensor | None:
    return Tensor(x.take(node.raw(1), node.axis(x.ndim, 0)), node.dtype()) if is_static(*indices.flat) else None


def _concat(node: Node, *parts: Array) -> Tensor:
    return Tensor(np.concatenate(parts, node.axis(parts[0].ndim)), node.dtype())


def _reduced(combine: Callable[[Dim, Dim], Dim]) -> _Rule:
    def rule(node: Node, x: Array, *_: Array) -> Tensor | None:
        if x.ndim != 1 or node.get("noop_with_empty_axes") or node.setting("axes", 1) not in (None, [], [0], [-1]):
            return None
        if not x.size and combine is not operator.mul:
            return None
        result = functools.reduce(combine, x) if x.size else 1
        return _typed(np.full([1] * node.get("keepdims", 1), result, object), node.dtype())

    return rule


def _clip(node: Node, *operands: Array) -> Tensor | None:
    def clipped(size: Dim, least: Dim, most: Dim | None = None) -> Dim:
        return maximum(size, least) if most is None else minimum(maximum(size, least), most)

    return _each(clipped)(node, *operands) if len(operands) > 1 else None


def _remainder(node: Node, *operands: Array) -> Tensor | None:
    truncates = node.choice("fmod", {0, 1})

    def rest(a: Dim, b: Dim) -> Dim:
        if b == 0 or (lower_bound(b) < 1 and not is_static(b)):
            raise Undecided
        return a - b * (_quotient(a, b) if truncates else a // b)

    return _each(rest)(node, *operands)


def chosen(flag: Dim, a: Dim, b: Dim) -> Dim:
    return b + flag * (a - b) if isinstance(flag, Symbolic) else a if flag else b


_RULES: dict[str, _Rule] = {
    "Add": _each(operator.add),
    "Sub": _each(operator.sub),
    "Mul": _each(operator.mul),
    "Div": _each(_quotient),
    "Mod": _remainder,
    "Neg": _each(operator.neg),
    "Abs": _each(lambda n: maximum(n, -n)),
    "Min": _each(lambda *sizes: functools.reduce(minimum, sizes)),
    "Max": _each(lambda *sizes: functools.reduce(maximum, sizes)),
    "Equal": _each(equal, BOOL),
    "Less": _each(less, BOOL),
    "Greater": _each(lambda a, b: less(b, a), BOOL),
    "LessOrEqual": _each(lambda a, b: 1 - less(b, a), BOOL),
    "GreaterOrEqual": _each(lambda a, b: 1 - less(a, b), BOOL),
    "Not": _each(lambda flag: 1 - flag),
    "And": _each(lambda a, b: chosen(a, b, 0)),
    "Or": _each(lambda a, b: chosen(a, 1, b)),
    "Where": _each(chosen),
    "Cast": _cast,
    "Gather": _gather,
    "Concat": _concat,
    "ReduceProd": _reduced(operator.mul),
    "ReduceSum": _reduced(operator.add),
    "ReduceMin": _reduced(minimum),
    "ReduceMax": _reduced(maximum),
    "Clip": _clip,
}
_FLOAT_RULES: dict[str, _Rule] = {
    "Add": _each(ratios.add),
    "Sub": _each(functools.partial(ratios.add, sign=-1)),
    "Mul": _each(ratios.multiply),
    "Div": _each(ratios.divide),
    "Floor": _each(functools.partial(ratios.rounded, is_up=False)),
    "Ceil": _each(functools.partial(ratios.rounded, is_up=True)),
    "Cast": _cast,
    "Gather": _gather,
    "Concat": _concat,
}
