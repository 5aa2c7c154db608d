"""Deferred substitution, which keeps the inlining of a long chain linear.

Each link replaces a load at the bottom of the reader's formula, which would rebuild all that lies above it. So a large
formula is wrapped in one node, whose operands are all that inlining may still change, and is rebuilt once at the end.
"""

from collections.abc import Callable

from tilewright.core.dtypes import BF16, F16, U16
from tilewright.kernels.conversion import decode
from tilewright.kernels.formula import Expr, Index, Load, nodes, rewrite
from tilewright.kernels.plan import Kernel

MIN_NODES = 32  # that are worth wrapping


class Deferred(Expr):
    """`body`, with the operands in place of `parameters`."""

    body: Expr
    parameters: tuple[Expr, ...]
    count: int  # at most how many nodes it stands for


def most_nodes(*formulas: Expr) -> int:
    return sum(node.count if isinstance(node, Deferred) else 1 for node in nodes(formulas))


def deferred(kernel: Kernel, may_change: Callable[[Load], bool]) -> Kernel:
    def wrapped(body: Expr) -> Expr:
        found = nodes([body])
        loads = {node for node in found if isinstance(node, Load) and may_change(node)}
        # Where a rounding to 16 bits is dropped, the conversion of the load is replaced with it.
        converted = {decode(x, BF16 if x.dtype is U16 else F16) for x in loads if x.dtype in (U16, F16)}
        free = tuple(node for node in found if node in loads or node in converted or isinstance(node, Index))
        if isinstance(body, Load) or len(found) < len(free) + MIN_NODES:  # a store's place must stay a Load
            return body
        count = most_nodes(body) - len(free)
        return Deferred.intern("deferred", body.dtype, free, body=body, parameters=free, count=count)

    return kernel.rewritten(lambda formulas: [*map(wrapped, formulas)])


def expanded(kernel: Kernel) -> Kernel:
    def unwrapped(formula: Expr) -> Expr:
        while isinstance(formula, Deferred):
            [formula] = rewrite([formula.body], given=dict(zip(formula.parameters, formula.operands)))
        return formula

    return kernel.rewritten(lambda formulas: [*map(unwrapped, formulas)])
