"""Matrix products."""

import itertools
from collections.abc import Hashable, Iterable
from typing import Any

import tilewright as tw
from tilewright.core.dims import Dim
from tilewright.core.errors import invalid
from tilewright.onnx.arguments import Type
from tilewright.onnx.arithmetic import converted, fitted, real, wrapped
from tilewright.onnx.node import MS, Node, operator
from tilewright.onnx.values import INT64, in_type, is_float, wide
from tilewright.ops.numpy.linalg.einsum import Term, contracted, labelled
from tilewright.ops.numpy.operands import widened
from tilewright.ops.shapes import permuted, swapped
from tilewright.ops.tracing import broadcast_size, stretched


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
    terms, wanted = labelled(node.attribute("equation"), node.all())
    sizes: dict[Hashable, Dim] = {}
    for x, labels in terms:
        sizes |= {label: broadcast_size(size, sizes.get(label, 1)) for label, size in zip(labels, x.shape)}
    terms = [Term(stretched(x, [sizes[label] for label in labels]), labels) for x, labels in terms]
    return fitted(node.dtype(), contracted(terms, wanted, "einsum"))
