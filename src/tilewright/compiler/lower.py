"""From a graph to a plan: kernels over buffers, and which of those buffers the caller brings."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from tilewright.core.arrays import Array
from tilewright.core.desc import Desc
from tilewright.core.devices import HOST
from tilewright.core.dims import Symbol, Symbolic, evaluate, variable
from tilewright.core.dtypes import BF16, F16, S8, S32, S64, U8, DType
from tilewright.core.errors import Unsupported
from tilewright.core.memory import desc_of, device_of
from tilewright.core.tree import leaves
from tilewright.kernels.formula import Buffer
from tilewright.kernels.plan import Kernel, TargetInfo
from tilewright.kernels.view import View
from tilewright.primitives.base.graph import Graph, Node, Requirement, Value, needed, stored
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.elementwise.eltwise import Binary
from tilewright.primitives.elementwise.quantize import Quantize
from tilewright.primitives.elementwise.reorder import Reorder
from tilewright.primitives.movement.views import Aliases


@dataclass
class Plan:
    graph: Graph  # after the passes
    kernels: list[Kernel]
    inputs: list[View]
    outputs: list[View]  # one that is among `inputs` is handed back as it came
    constants: dict[Value, tuple[View, View]]  # as captured, and as the kernels read it
    overwritten: set[Buffer]  # by operations that work in place, or fill an operand
    notes: list[str]
    roundings: dict[Buffer, DType]  # results whose rounding to 16 bits nobody asked for, so that fusion may drop it
    views: dict[Value, View]  # where each value would lie if nothing were fused
    by_winograd: set[Value]
    requirements: list[Requirement]  # beyond the graph's


def lower(graph: Graph, target_info: TargetInfo) -> Plan:
    aliases = Aliases(graph.nodes)
    extremes = functools.cache(functools.partial(_extremes, graph, aliases))
    lowering = Lowering(
        target_info, extremes, functools.partial(_unscaled, graph, {node.result: node for node in graph.nodes})
    )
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
        is_whole = value not in aliases.bases or (view.desc.is_dense and view.offset == 0 and _fills_its_buffer(view))
        if not is_returned and (view.buffer in taken or not is_whole):
            like, origin = captured.get(value, view).desc, captured.get(aliases.base(value), view).desc
            blocks = origin.blocks and like.blocks  # not those that a product has packed a constant in
            desc = Desc.dense(view.shape, value.dtype, like.order, blocks)
            lowering.lower(Node(Reorder(value, desc), copy := Value(value.shape, value.dtype, value.is_weak)))
            view = views[copy]
        taken.add(view.buffer)
        outputs.append(view)

    # A check goes first where it can, so that nothing has been written when it fails.
    written = {buffer for kernel in lowering.kernels for buffer in kernel.writes()}
    kernels = sorted(lowering.kernels, key=lambda kernel: kernel.fault is None or bool(kernel.reads() & written))
    constants = {value: (view, views[value]) for value, view in captured.items()}
    roundings = _roundings(graph, views, aliases)
    return Plan(
        graph,
        kernels,
        inputs,
        outputs,
        constants,
        overwritten,
        lowering.notes,
        roundings,
        views,
        lowering.by_winograd,
        lowering.requirements,
    )


def _extremes(graph: Graph, aliases: Aliases, value: Value) -> tuple[int, int] | None:
    data = graph.constants.get(base := aliases.base(value))
    if (
        data is None
        or device_of(data) != HOST
        or value.dtype not in (S8, U8, S32, S64)
        or base.dtype is not value.dtype
    ):
        return None
    values = np.asarray(data)
    return (int(values.min()), int(values.max())) if values.size else (0, 0)


def _unscaled(graph: Graph, makers: dict[Value, Node], value: Value) -> Array | None:
    """It sees through the product that folds a batch norm into weights."""
    maker = makers[value].operation if value in makers else None
    if isinstance(maker, Binary) and maker.algorithm == "mul" and maker.a.shape == value.shape:
        value = stored(maker.a)
    data = graph.constants.get(value)
    return None if data is None or device_of(data) != HOST else np.asarray(data)


def _lower_nodes(graph: Graph, lowering: Lowering, aliases: Aliases) -> set[Buffer]:
    """Returns the buffers that are written in place."""
    views, overwritten = lowering.views, set[Buffer]()
    stale: set[Value] = set()  # a slice of a blocked layout is a copy, which a later write leaves behind

    def refuse_stale(values: Iterable[Value]) -> None:
        if stale and not stale.isdisjoint(values):
            raise Unsupported("slice: cannot read a slice of a blocked layout that has been written since")

    nodes, wanted = needed(graph.nodes, graph.outputs)
    lowering.unused |= {value for node in nodes for value in (node.result, *node.extras)} - wanted
    for node in nodes:
        refuse_stale(leaves(node.operation).values())
        lowering.lower(node)
        for argument, target in node.overwritten.items():
            base = aliases.base(target)
            overwritten.add(buffer := views[target].buffer)  # a gradient that a reshape has copied is not in its base's
            if views[base].desc.blocks:
                if buffer is not views[base].buffer:
                    raise Unsupported(f"{node.operation.name}: {argument}: cannot write to a slice of a blocked layout")
                stale.update(v for v, view in views.items() if aliases.base(v) is base and view.buffer is not buffer)
    refuse_stale(graph.outputs)
    return overwritten


def _roundings(graph: Graph, views: dict[Value, View], aliases: Aliases) -> dict[Buffer, DType]:
    loose: dict[Value, None] = {}
    for operation, result, *_ in graph.nodes:
        if result.dtype not in (BF16, F16) or result not in views or result in aliases.bases:
            continue
        if isinstance(operation, Reorder) and isinstance(operation.src, Value):  # a cast, though it only copies bits
            loose.pop(aliases.base(operation.src), None)
        elif not isinstance(operation, Reorder | Quantize) and operation.dst_scale is None and operation.seed is None:
            loose |= {result: None} if operation.result_type() is result.dtype else {}
    return {views[value].buffer: value.dtype for value in loose}


def _fills_its_buffer(view: View) -> bool:
    return bool(view.desc.nbytes == view.buffer.nbytes) and not view.desc.has_negative_stride


def _with_open_strides(desc: Desc, number: int) -> Desc:
    """Strides outside a run-time dimension are read at the call."""
    if desc.is_any or not desc.is_array:
        return desc
    strides = (
        variable(Symbol(f"stride {axis} of input {number}", evaluate(stride)))
        if isinstance(stride, Symbolic)
        else stride
        for axis, stride in enumerate(desc.strides)
    )
    return Desc.of(desc.shape, desc.dtype, tuple(strides))
