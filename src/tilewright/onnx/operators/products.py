"""Matrix products."""

import collections
import itertools
from collections.abc import Iterable
from typing import Any

import tilewright as tw
from tilewright.core.dims import product
from tilewright.core.errors import invalid
from tilewright.onnx.arguments import Type
from tilewright.onnx.arithmetic import converted, fitted, real, wrapped
from tilewright.onnx.node import MS, Node, operator
from tilewright.onnx.values import INT64, in_type, is_float, wide, widened
from tilewright.ops.shapes import permuted, swapped


def _product(a: Any, b: Any, dtype: Type) -> Any:
    """Floats give `dtype`, and integers wrap."""
    return tw.matmul(a, b, dtype=dtype) if is_float(dtype) else a @ b


@operator("MatMul")
def _matmul(node: Node) -> Any:
    return fitted(node.dtype(), _product(node[0], node[1], node.dtype()))


# What ONNX Runtime fuses: our algorithm, and how many parameters it takes.
_FUSED = {
    "Relu": ("relu", 0),
    "Tanh": ("tanh", 0),
    "Sigmoid": ("logistic", 0),
    "Softplus": ("soft_relu", 0),
    "HardSwish": ("hardswish", 0),
    "LeakyRelu": ("relu", 1),
    "Elu": ("elu", 1),
    "Clip": ("clip", 2),
    "HardSigmoid": ("hardsigmoid", 2),
}


def activated(node: Node, x: Any, parameters: list[float | None]) -> Any:
    if not node.get("activation"):
        return x
    algorithm, count = node.choice("activation", _FUSED)
    if len(taken := parameters[:count]) < count or None in taken:
        raise invalid("the activation's parameters", f"{count} for {node.get('activation')}", parameters)
    return tw.eltwise(x, algorithm, *taken)


def gemm(node: Node, a: Any, b: Any, dtype: Type) -> Any:
    """The product alone."""
    return _product(swapped(a) if node.get("transA") else a, swapped(b) if node.get("transB") else b, dtype)


def scaled(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor


def _terms(node: Node) -> list[tuple[Any, float]]:
    """The product and the addend, each with its factor."""
    terms = [(gemm(node, node[0], node[1], wide(node.dtype())), node.get("alpha", 1))]
    addend, beta = node.optional(2), node.get("beta", 1)
    return terms if addend is None or beta == 0 else [*terms, (widened(addend), beta)]


def _total(terms: Iterable[tuple[Any, float]]) -> Any:
    first, *rest = itertools.starmap(scaled, terms)
    return sum(rest, first)


@operator("Gemm")
def _gemm(node: Node) -> Any:
    node.ignore("broadcast")  # it only permits what later opsets always do
    terms, dtype = _terms(node), node.dtype()
    if is_float(dtype):
        return fitted(dtype, _total(terms))
    if all(factor % 1 == 0 and abs(factor) < 2**63 for _, factor in terms):
        return wrapped(_total((in_type(x, INT64), int(factor)) for x, factor in terms), dtype)
    return converted(_total((real(*wrapped(x, dtype)), factor) for x, factor in terms), dtype)


@operator(MS + "FusedGemm")
def _fused_gemm(node: Node) -> Any:
    if not is_float(node.dtype()):
        raise tw.Unsupported(f"the type {node.dtype()} is not supported")
    parameters = [node.get(f"activation_{name}") for name in ("alpha", "beta", "gamma")]
    return fitted(node.dtype(), activated(node, _total(_terms(node)), parameters))


@operator(MS + "FusedMatMul")
def _fused_matmul(node: Node) -> Any:
    operands = (node[0], node.get("transBatchA")), (node[1], node.get("transBatchB"))
    a, b = (permuted(x, (*range(1, x.ndim - 1), 0, -1)) if moves_batch else x for x, moves_batch in operands)
    return fitted(node.dtype(), scaled(gemm(node, a, b, wide(node.dtype())), node.get("alpha", 1)))


@operator("Einsum")
def _einsum(node: Node) -> Any:
    """One batched product for each further operand, from the left."""
    equation, operands = node.attribute("equation").replace(" ", ""), node.all()
    left, arrow, right = equation.partition("->")
    if len(left.split(",")) != len(operands):
        raise invalid("equation", f"a term for each of {len(operands)} inputs", equation)
    terms = [_labels(term, x.ndim - len(term.replace("...", ""))) for term, x in zip(left.split(","), operands)]
    counts = collections.Counter(label for term in terms for label in term)
    once = "".join(sorted(label for label in counts if counts[label] == 1 and label.isalpha()))
    wanted = _labels(right if arrow else "..." + once, sum(not label.isalpha() for label in counts))
    long = {label for term, x in zip(terms, operands) for label, size in zip(term, x.shape) if size != 1} - {*wanted}
    for place, (term, x) in enumerate(zip(terms, operands)):  # an axis that is summed over may broadcast too
        terms[place] = [f"{place}:{label}" if n == 1 and label in long else label for label, n in zip(term, x.shape)]
    x, labels = _summed(operands[0], terms[0], {*wanted, *(label for term in terms[1:] for label in term)})
    for place in range(1, len(terms)):
        later = {*wanted, *(label for term in terms[place + 1 :] for label in term)}
        dtype = wide(node.dtype()) if terms[place + 1 :] else node.dtype()
        x, labels = _contracted(x, labels, *_summed(operands[place], terms[place], later | {*labels}), later, dtype)
    return fitted(node.dtype(), x.transpose([*map(labels.index, wanted)]) if labels else x)


def _labels(term: str, unnamed: int) -> list[str]:
    """The axes of an ellipsis are numbered from its end."""
    before, dots, after = term.partition("...")
    return [*before, *(str(n) for n in range(unnamed if dots else 0, 0, -1)), *after]


def _summed(x: Any, labels: list[str], kept: set[str]) -> tuple[Any, list[str]]:
    """Without the axes that nothing else has, and with one axis for a label that repeats."""
    firsts = [labels.index(label) for label in labels]
    for axis, first in enumerate(firsts):
        x = x if axis == first else tw.select(tw.iota(x.shape, axis) == tw.iota(x.shape, first), x, 0)
    gone = tuple(axis for axis, first in enumerate(firsts) if axis != first or labels[axis] not in kept)
    rest = [label for axis, label in enumerate(labels) if axis not in gone]
    return tw.reduce(x, "sum", gone, dtype=wide(x.dtype) if is_float(x.dtype) else INT64) if gone else x, rest


def _contracted(a: Any, of_a: list[str], b: Any, of_b: list[str], kept: set[str], dtype: Type) -> tuple[Any, list[str]]:
    batch, k = ([label for label in of_a if label in of_b and (label in kept) == stays] for stays in (True, False))
    m, n = ([label for label in own if label not in other] for own, other in ((of_a, of_b), (of_b, of_a)))

    def sizes(x: Any, labels: list[str], chosen: list[str]) -> list[Any]:
        return [x.shape[labels.index(label)] for label in chosen]

    def matrices(x: Any, labels: list[str], *groups: list[str]) -> Any:
        ordered = x.transpose([labels.index(label) for group in (batch, *groups) for label in group]) if labels else x
        return ordered.reshape(*sizes(x, labels, batch), *(product(sizes(x, labels, group)) for group in groups))

    result = _product(matrices(a, of_a, m, k), matrices(b, of_b, k, n), dtype)
    return result.reshape([*result.shape[:-2], *sizes(a, of_a, m), *sizes(b, of_b, n)]), batch + m + n
