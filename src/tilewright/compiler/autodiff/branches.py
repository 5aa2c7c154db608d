"""The gradient of `cond`: another one, whose branches run theirs again and then go back through them."""

import functools
from collections.abc import Callable, Sequence

from tilewright.compiler.tracing import control
from tilewright.compiler.tracing.resizing import resized
from tilewright.compiler.tracing.trace import Trace
from tilewright.core.errors import Unsupported
from tilewright.primitives.base.graph import Value
from tilewright.primitives.base.operation import Gradients
from tilewright.primitives.control.blocks import Block, Cond, Control
from tilewright.primitives.elementwise.random import Draw
from tilewright.primitives.movement.views import Transpose

Seeds = Sequence[tuple[Value, Value]]
WRITES = "vjp: {}: a write to an array from outside its functions cannot be differentiated; return a new array"


def cond_gradients(
    trace: Trace,
    op: Cond,
    diffs: Sequence[Value | None],
    active: set[Value],
    pullback: Callable[[Trace, int, Sequence[Value]], Callable[[Seeds], list[Value]]],
) -> Gradients:
    """`diffs` are its results'. Only the `active` values get a gradient."""
    if op.written:
        raise Unsupported(WRITES.format(op.name))
    if _draws(op):
        raise Unsupported("vjp: cond: a branch that draws new random numbers cannot be differentiated")
    numbers = [number for number, value in enumerate(op.captured) if value in active]

    def backward(block: Block) -> list[Value]:
        own = [*op.captured]
        for number in numbers:  # a name each, since one value may stand for two parameters
            own[number] = trace.record(Transpose(own[number], tuple(range(len(own[number].shape)))))
        start, sizes = len(trace.graph.nodes), trace.sizes_for(block.nodes)
        _, nodes, results, requirements = resized(block, sizes, dict(zip(block.parameters, own)))
        trace.graph.nodes += nodes
        trace.graph.requirements += requirements
        seeds = [(result, diff) for result, diff in zip(results, diffs) if diff]
        return pullback(trace, start, [own[number] for number in numbers])(seeds)

    found = dict(zip(numbers, control.cond(trace, op.predicate, [functools.partial(backward, b) for b in op.blocks])))
    return {"captured": tuple(map(found.get, range(len(op.captured))))}


def _draws(op: Control) -> bool:
    inner = (node.operation for block in op.blocks for node in block.nodes)
    return any(isinstance(each, Draw) or (isinstance(each, Control) and _draws(each)) for each in inner)
