"""From a graph to a plan: kernels over buffers, and which of those buffers the caller brings."""

import functools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from tilewright.core.arrays import Array
from tilewright.core.desc import Desc
from tilewright.core.devices import HOST
from tilewright.core.dims import Symbol, Symbolic, evaluate, symbols, variable
from tilewright.core.dtypes import BF16, F16, DType
from tilewright.core.errors import Unsupported
from tilewright.core.memory import desc_of, device_of
from tilewright.core.tree import leaves
from tilewright.engine import progress
from tilewright.kernels.checks import checks_first
from tilewright.kernels.control import Require
from tilewright.kernels.formula import Buffer
from tilewright.kernels.plan import Kernel, TargetInfo
from tilewright.kernels.view import View
from tilewright.primitives.base.graph import Graph, Node, Requirement, Value, gaps, needed
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.control import sizes
from tilewright.primitives.control.marks import Empty
from tilewright.primitives.elementwise.quantize import Quantize
from tilewright.primitives.elementwise.reorder import Reorder
from tilewright.primitives.movement.views import Aliases

_EXACT = Reorder, Quantize, Empty  # their results hold what was asked for


@dataclass
class Plan:
    graph: Graph  # after the passes
    kernels: list[Kernel]
    inputs: list[View]
    outputs: list[View]  # one that is among `inputs` is handed back as it came
    constants: dict[Value, tuple[View, View]]  # as captured, and as the kernels read it
    overwritten: set[Buffer]  # by operations that work in place, or fill an operand
    roundings: dict[Buffer, DType]  # results whose rounding to 16 bits nobody asked for, so that fusion may drop it
    views: dict[Value, View]  # where each value would lie if nothing were fused
    notes: list[str]
    by_winograd: set[Value]
    requirements: list[Requirement]  # beyond the graph's
    target_info: TargetInfo


def lower(graph: Graph, target_info: TargetInfo) -> Plan:
    aliases = Aliases(graph.nodes)
    constant = functools.partial(_viewed_constant, graph, aliases)
    lowering = Lowering(target_info, constant, functools.partial(_host_constant, graph))
    views = lowering.views
    views |= {value: View.new(_with_open_strides(desc, n)) for n, (value, desc) in enumerate(graph.inputs.items())}
    captured = {value: View.new(desc_of(data, "constant")) for value, data in graph.constants.items()}
    views |= captured
    lowering.movable |= captured.keys()
    lowering.constant_derived |= captured.keys()

    overwritten = _lower_nodes(graph, lowering, aliases)
    inputs = [lowering.view(value) for value in graph.inputs]
    taken = {view.buffer for view in (*inputs, *(views[value] for value in captured))}
    outputs = []
    for value in graph.outputs:
        view = lowering.view(value)
        is_returned = value in graph.inputs and view.buffer in overwritten
        is_whole = value not in aliases.bases or _fills_its_buffer(view)
        if not is_returned and (view.buffer in taken or not is_whole):
            like, origin = captured.get(value, view).desc, captured.get(aliases.base(value), view).desc
            blocks = origin.blocks and like.blocks  # not those that a product has prepacked a constant in
            desc = Desc.dense(view.shape, value.dtype, like.order, blocks)
            lowering.lower(Node(Reorder(value, desc), copy := Value(value.shape, value.dtype, value.is_weak)))
            view = views[copy]
        taken.add(view.buffer)
        outputs.append(view)

    kernels = checks_first(lowering.kernels, {view.buffer for view in inputs})
    constants = {value: (view, views[value]) for value, view in captured.items()}
    roundings = _roundings(graph, views, aliases)
    findings = lowering.notes, lowering.by_winograd, lowering.requirements, target_info
    return Plan(graph, kernels, inputs, outputs, constants, overwritten, roundings, views, *findings)


def _host_constant(graph: Graph, value: Value) -> Array | None:
    data = graph.constants.get(value)
    return None if data is None or device_of(data) != HOST else np.asarray(data)


def _viewed_constant(graph: Graph, aliases: Aliases, value: Value) -> Array | None:
    base = aliases.base(value)
    return _host_constant(graph, base) if base.dtype is value.dtype else None


def _lower_nodes(graph: Graph, lowering: Lowering, aliases: Aliases) -> set[Buffer]:
    """Returns the buffers that are written in place."""
    views, overwritten = lowering.views, set[Buffer]()
    stale: set[Value] = set()  # a slice of a blocked layout is a copy, which a later write leaves behind
    unchecked = defaultdict[Value, list[Value]](list)  # the views taken of each base since it was last written

    def refuse_stale(values: Iterable[Value]) -> None:
        if stale and not stale.isdisjoint(values):
            raise Unsupported("slice: cannot read a slice of a blocked layout that has been written since")

    nodes, wanted = needed(graph.nodes, graph.outputs)
    unknown = sizes.measured(nodes).keys()
    lowering.unused |= {value for node in nodes for value in (node.result, *node.extras)} - wanted
    for node in progress.each("lowering operations", nodes):
        refuse_stale(leaves(node.operation).values())
        first, earlier = len(lowering.kernels), len(lowering.requirements)
        lowering.lower(node)
        if unknown & symbols(dim for requirement in lowering.requirements[earlier:] for dim in requirement[:2]):
            required, lowering.requirements[earlier:] = gaps(lowering.requirements[earlier:]).items(), []
            lowering.kernels[first:first] = [Require(gap=gap, fault=message) for gap, message in required]
        unchecked[aliases.base(node.result)].append(node.result)
        for argument, target in node.overwritten.items():
            base = aliases.base(target)
            overwritten.add(buffer := views[target].buffer)  # a gradient that a reshape has copied is not in its base's
            if views[base].desc.blocks:
                if buffer is not views[base].buffer:
                    raise Unsupported(f"{node.operation.name}: {argument}: cannot write to a slice of a blocked layout")
                stale.update(value for value in unchecked.pop(base, ()) if views[value].buffer is not buffer)
    refuse_stale(graph.outputs)
    return overwritten


def _roundings(graph: Graph, views: dict[Value, View], aliases: Aliases) -> dict[Buffer, DType]:
    loose: set[Value] = set()
    for operation, result, *_ in graph.nodes:
        if result.dtype not in (BF16, F16) or result not in views or result in aliases.bases:
            continue
        if isinstance(operation, Reorder) and isinstance(operation.src, Value):  # a cast, though it only copies bits
            loose.discard(aliases.base(operation.src))
        elif not isinstance(operation, _EXACT) and operation.dst_scale is None and operation.seed is None:
            loose |= {result} if operation.result_type() is result.dtype else set()
    return {views[value].buffer: value.dtype for value in loose}


def _fills_its_buffer(view: View) -> bool:
    desc = view.desc
    return desc.is_dense and view.offset == 0 and desc.nbytes == view.buffer.nbytes and not desc.has_negative_stride


def _with_open_strides(desc: Desc, number: int) -> Desc:
    """Strides outside a run-time dimension are read at the call."""
    if desc.is_any or not desc.is_array:
        return desc
    names = (f"stride {axis} of input {number}" for axis in range(desc.ndim))
    strides = (variable(Symbol(n, evaluate(s))) if isinstance(s, Symbolic) else s for n, s in zip(names, desc.strides))
    return Desc.of(desc.shape, desc.dtype, tuple(strides))
