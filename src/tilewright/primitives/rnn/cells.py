"""The recurrent cells. Each is written once, as formulas of named terms, and its gradient is derived from those.

The terms are "sum0" and so on, for the gates' sums with their bias; "hidden" and "cell", the state before the step;
"peephole0" to "peephole2"; and "attention".
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from tilewright.core.dtypes import DType
from tilewright.kernels.formula import Expr, nodes, rewrite
from tilewright.primitives.base import pointwise


class Kind(NamedTuple):
    gates: int
    sums: int  # where the reset gate scales the last gate's recurrent sum, that sum is kept apart, with its own bias
    attends: bool = False


KINDS = {
    "vanilla": Kind(1, 1),
    "lstm": Kind(4, 4),
    "gru": Kind(3, 3),
    "lbr_gru": Kind(3, 4),
    "augru": Kind(3, 3, attends=True),
    "lbr_augru": Kind(3, 4, attends=True),
}

# From an activation's argument, its result and alpha.
DERIVATIVES: dict[str, Callable[[Expr, Expr, float], Expr]] = {
    "tanh": lambda x, y, alpha: 1 - y * y,
    "logistic": lambda x, y, alpha: y * (1 - y),
    "relu": lambda x, y, alpha: (x > 0).select(x.lift(1), alpha),
}


class _Named(Expr):
    name: str


class _Activation(Expr):
    algorithm: str
    alpha: float


class Cell(NamedTuple):
    hidden: Expr  # before any projection
    cell: Expr | None = None
    reset: Expr | None = None  # what the last gate's recurrent product takes in place of the hidden state


def describe(name: str, real: DType, activation: str, alpha: float, has_peephole: bool) -> Cell:
    def term(label: str) -> Expr:
        return _Named.intern("term", real, name=label)

    def activated(x: Expr, algorithm: str = "logistic") -> Expr:
        return _Activation.intern("activation", real, (x,), algorithm=algorithm, alpha=alpha)

    def gate(number: int, peephole: int, cell: Expr) -> Expr:
        return activated(sums[number] + term(f"peephole{peephole}") * cell if has_peephole else sums[number])

    kind, hidden, cell = KINDS[name], term("hidden"), term("cell")
    sums = [term(f"sum{number}") for number in range(kind.sums)]
    if name == "vanilla":
        return Cell(activated(sums[0], activation))
    if name == "lstm":
        cell = gate(1, 1, cell) * cell + gate(0, 0, cell) * activated(sums[2], "tanh")
        return Cell(gate(3, 2, cell) * activated(cell, "tanh"), cell)
    update, reset, is_linear = activated(sums[0]), activated(sums[1]), kind.sums > kind.gates
    update = (1 - term("attention")) * update if kind.attends else update
    candidate = activated(sums[2] + reset * sums[3] if is_linear else sums[2], "tanh")
    return Cell(update * hidden + (1 - update) * candidate, reset=None if is_linear else reset * hidden)


def filled(formula: Expr, read: Callable[[str], Expr]) -> Expr:
    """As a kernel computes it, with `read(name)` for each term."""

    def change(node: Expr) -> Expr:
        if isinstance(node, _Activation):
            return pointwise.eltwise(node.operands[0], node.algorithm, node.alpha, 0, node.dtype)
        return read(node.name) if isinstance(node, _Named) else node

    return rewrite([formula], change)[0]


def pulled_back(diffs: Mapping[Expr, Expr]) -> dict[str, Expr]:
    """From the gradients of some of a cell's formulas to those of the terms that they read."""
    found = dict(diffs)
    for node in reversed(nodes(diffs)):
        for operand, share in zip(node.operands, _shares(node, found[node])):
            found[operand] = found[operand] + share if operand in found else share
    return {node.name: diff for node, diff in found.items() if isinstance(node, _Named)}


def _shares(node: Expr, diff: Expr) -> tuple[Expr, ...]:
    if isinstance(node, _Activation):
        return (diff * DERIVATIVES[node.algorithm](node.operands[0], node, node.alpha),)
    if node.op == "mul":
        return diff * node.operands[1], diff * node.operands[0]
    return {"add": (diff, diff), "sub": (diff, -diff), "term": (), "const": ()}[node.op]
