"""Runs a traced graph, one node after another."""

from collections.abc import Sequence

import numpy as np

from tilewright.core.arrays import Array
from tilewright.core.dims import Sizes, Symbol, evaluate, symbols
from tilewright.core.errors import InvalidArgument, invalid
from tilewright.primitives.base.dropout import PROBABILITY, Dropout
from tilewright.primitives.base.graph import Graph, Node, Requirement, Value
from tilewright.primitives.base.operation import Operation
from tilewright.primitives.control.blocks import Block, Cond, Control, WhileLoop
from tilewright.primitives.control.sizes import Measuring
from tilewright.primitives.movement.views import ViewOperation
from tilewright.reference import control, formulas, movement, stochastic
from tilewright.reference.numbers import cast, to_stored
from tilewright.reference.operands import Operands
from tilewright.reference.quantization import quantized


def run(graph: Graph, inputs: list[Array], sizes: Sizes, words: Sequence[int] = (0, 0, 0)) -> list[Array]:
    """`inputs` hold logical values, in the order of `graph.inputs`. Nodes that work in place write into them.

    `words` are those of the first Draw.
    """
    stochastic.run_words.set(np.array(words, np.int64))
    arrays = dict(zip(graph.inputs, inputs, strict=True))
    arrays |= {value: np.array(data) for value, data in graph.constants.items()}  # copied, as a result may be one
    with np.errstate(all="ignore"):
        _run(graph.nodes, graph.requirements, arrays, dict(sizes))
    return [arrays[value] for value in graph.outputs]


def _run(
    nodes: Sequence[Node], requirements: Sequence[Requirement], arrays: dict[Value, Array], sizes: dict[Symbol, int]
) -> None:
    requirements = _check(requirements, sizes)
    for node in nodes:
        op, read = node.operation, Operands(node, arrays, sizes)
        if isinstance(op, Measuring):
            sizes |= zip(op.most, control.measure(op, read))
            requirements = _check(requirements, sizes)
        elif isinstance(op, Control):
            arrays |= zip(node.extras, _control(op, read))
        else:
            result = (movement.view if isinstance(op, ViewOperation) else result_of)(op, read)
            if node.in_place:
                arrays[node.result][...] = result
            else:
                arrays[node.result] = result


def _check(requirements: Sequence[Requirement], sizes: Sizes) -> list[Requirement]:
    """Returns those whose sizes are not known yet."""
    later = []
    for requirement in requirements:
        if not symbols(requirement[:2]) <= sizes.keys():
            later.append(requirement)
        elif evaluate(requirement.high - requirement.low, sizes) < 0:
            raise InvalidArgument(requirement.message)
    return later


def _control(op: Control, read: Operands) -> list[Array]:
    def results(block: Block, *state: Array) -> list[Array]:
        arrays = dict(zip(block.parameters, (*state, *(read.arrays[value] for value in op.captured)), strict=True))
        _run(block.nodes, block.requirements, arrays, dict(read.sizes))
        return [np.array(arrays[value]) for value in block.results]

    if isinstance(op, Cond):
        return results(op.blocks[0 if read.arrays[op.predicate].any() else 1])
    assert isinstance(op, WhileLoop)
    state = [np.array(read.arrays[value]) for value in op.state]
    while results(op.blocks[0], *state)[0].any():
        state = results(op.blocks[1], *state)
    return state


def result_of(op: Operation, read: Operands) -> Array:
    dtype = read.node.result.dtype
    computed = formulas.compute(op, read)
    value, *extras = computed if isinstance(computed, tuple) else (computed,)
    read.arrays |= {own: to_stored(extra, own.dtype) for own, extra in zip(read.node.extras, extras, strict=True)}
    value = np.broadcast_to(value, read.shape)
    value = value.copy() if 0 in value.strides else value  # or else astype would lay it out column-major
    if op.dropout is not None:
        value, keeps = dropped(value, op.dropout, read)
    for step in op.post:
        value = formulas.apply(step, value, read)
    if op.dst_scale is not None:
        value = quantized(value, *read.parameters(op.dst_scale, op.dst_zero_point, read.shape, op.dst_group), dtype)
    if op.seed is not None:
        value = stochastic.rounded(np.asarray(value), dtype, read(op.seed).item())
    if op.dropout is not None and op.dropout.mask is not None:  # only now, since a post-op may read what it held
        read.arrays[op.dropout.mask][...] = keeps
    return cast(value, dtype) if op.casts_as_numpy else to_stored(value, dtype)


def dropped(value: Array, dropout: Dropout, read: Operands) -> tuple[Array, Array]:
    p = read(dropout.p).astype(np.float32).item()
    if not 0 <= p <= 1:
        raise invalid(f"{read.node.operation.name}: dropout.p", PROBABILITY, p)
    keeps = stochastic.kept(value.shape, p, read(dropout.seed).item(), read(dropout.offset).item())
    return np.where(keeps, value / np.float64(1 - p), 0), keeps
