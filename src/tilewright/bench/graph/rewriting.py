"""A file's graph, as the options change it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.bench import values
from tilewright.bench.data import expand_tag
from tilewright.bench.graph.driver import InputShape
from tilewright.bench.graph.uses import WITH_WEIGHTS, Uses
from tilewright.bench.problem import Problem
from tilewright.graph import Graph, LogicalTensor, Op
from tilewright.graph.kinds import KINDS

Tensors = dict[int, LogicalTensor]
_PARSERS: dict[str, Any] = {"bool": values.boolean, "s64": values.integer, "f32": values.real, "string": str}
_BATCHED_SHAPES = ("dst_shape", "src_shape", "shape")


def rewritten(problem: Problem) -> Graph:
    graph = tw.graph.load(problem.shape)
    tensors, inputs = dict(graph.tensors), {tensor.id for tensor in graph.inputs}
    types: dict[int, Any] = problem["dt"] if isinstance(problem["dt"], dict) else _all_floats(graph, problem["dt"])
    for option, ids, known, what in (
        ("in-shapes", problem["in-shapes"], inputs, "input"),
        ("tensor-property", problem["tensor-property"], tensors, "tensor"),
        ("dt", types, tensors, "tensor"),
        ("op-attrs", problem["op-attrs"], {op.id for op in graph.ops}, "op"),
        ("op-kind", problem["op-kind"], {op.id for op in graph.ops}, "op"),
    ):
        for id in ids.keys() - set(known):
            raise tw.InvalidArgument(f"--{option}: the graph has no {what} with id {id}")
    tensors |= {id: _reshaped(tensors[id], given) for id, given in problem["in-shapes"].items()}
    tensors |= {id: replace(tensors[id], dtype=dtype) for id, dtype in types.items()}
    tensors |= {id: replace(tensors[id], property=name) for id, name in problem["tensor-property"].items()}
    ops = [_changed(op, problem["op-kind"].get(op.id, op.kind), problem["op-attrs"].get(op.id, {})) for op in graph.ops]
    graph.fpmath = problem["attr-fpmath"] or graph.fpmath
    is_stale = any(problem[name] for name in ("in-shapes", "op-attrs", "op-kind", "mb"))
    graph = with_shapes(graph, [_with_scales(op, op, 1) for op in ops] if is_stale else ops, tensors, is_stale)
    if problem["mb"]:
        graph = with_shapes(graph, *_with_batch(graph, problem["mb"]), is_stale=True)
    if is_stale:
        given = {op.id: op for op in ops}
        graph = with_shapes(graph, [_with_scales(op, given[op.id], _channels(op)) for op in graph.ops], graph.tensors)
    for tensor in graph.inputs:
        if None in (tensor.shape or ()):
            raise tw.InvalidArgument(f"tensor {tensor.id} has a size that is not known: give it with --in-shapes")
    return graph


def with_shapes(graph: Graph, ops: Sequence[Op], tensors: Tensors, is_stale: bool = False) -> Graph:
    """A graph of these ops and tensors, with every shape written in. Stale ones are not checked, but found anew."""
    ports: Any = {"input_ports": [t.id for t in graph.inputs], "output_ports": [t.id for t in graph.outputs]}
    inputs, settled = set(ports["input_ports"]), dict(tensors)

    def built(tensors: Tensors) -> Graph:
        return Graph([_with(op, {}, tensors) for op in ops], fpmath=graph.fpmath, **ports)

    forgotten = {id: replace(t, shape=None, strides=None) for id, t in tensors.items() if is_stale and id not in inputs}
    for id, found in built(tensors | forgotten).whole().translation().shapes().items():
        if id not in inputs:
            shape = tuple(size if isinstance(size, int) else None for size in found.shape)
            strides = tensors[id].strides if tensors[id].shape == shape else None
            settled[id] = replace(tensors[id], dtype=found.dtype, shape=shape, strides=strides)
    return built(settled)


def _with(op: Op, attributes: Mapping[str, Any], tensors: Mapping[int, LogicalTensor] = {}) -> Op:
    inputs, outputs = ([tensors.get(tensor.id, tensor) for tensor in side] for side in (op.inputs, op.outputs))
    return Op(op.kind, inputs, outputs, id=op.id, name=op.name, **{**op.attributes, **attributes})


def _with_scales(op: Op, source: Op, count: int) -> Op:
    """With `source`'s scales and zero points, cut or repeated, since a rewrite may change the number of channels."""
    lists = {name: source.attributes.get(name) for name in ("scales", "zps") if "qtype" in op.attributes}
    return _with(op, {name: np.resize(items, count) for name, items in lists.items() if items})


def _channels(op: Op) -> int:
    shape, axis = op.inputs[0].shape or () if op.inputs else (), op.attributes.get("axis", 0)
    is_per_channel = op.attributes.get("qtype") == "per_channel" and -len(shape) <= axis < len(shape)
    return (shape[axis] or 1) if is_per_channel else 1


def _reshaped(tensor: LogicalTensor, given: InputShape) -> LogicalTensor:
    shape = tensor.shape if given.shape is None else given.shape
    layout = given.tag and expand_tag(given.tag, len(shape or ()))
    return replace(tensor, shape=shape, layout=layout, strides=given.strides)


def _all_floats(graph: Graph, dtype: str | None) -> dict[int, str]:
    """Statistics, a norm's parameters and dropout's probability keep their type."""
    kept: set[int] = set()
    for op in graph.ops:
        if "Norm" in op.kind or op.kind in ("SoftMax", "Dropout"):
            data = 2 if op.kind.endswith("Backward") else 1
            kept.update(tensor.id for tensor in (*op.inputs[data:], *op.outputs[1:]))
    floats = (id for id, tensor in graph.tensors.items() if tensor.dtype in ("f32", "bf16", "f16"))
    return {id: dtype for id in floats if dtype and id not in kept}


def _changed(op: Op, kind: str, texts: Mapping[str, str]) -> Op:
    """A new kind keeps the attributes that it shares with the old. The value "-" removes one."""
    if kind not in KINDS:
        return op
    known = KINDS[kind].attributes
    attributes = {name: value for name, value in op.attributes.items() if name in known}
    for name, text in texts.items():
        type_name = known[name].type if name in known else "string"
        parse = _PARSERS[type_name.removesuffix("[]")]
        try:
            is_list = type_name.endswith("[]")
            attributes[name] = None if text == "-" else [*map(parse, text.split("x"))] if is_list else parse(text)
        except ValueError as error:
            raise tw.InvalidArgument(f"--op-attrs: {op}: {name}: {error}") from None
    return Op(kind, op.inputs, op.outputs, id=op.id, name=op.name, **attributes)


def _with_batch(graph: Graph, size: int) -> tuple[list[Op], Tensors]:
    uses, resized, old = Uses(graph), {}, set()
    for tensor in graph.inputs:
        if tensor.shape and any(_has_batch(tensor, op, slot) for op, slot in uses.of(tensor.id)):
            is_placed = tensor.strides and None not in tensor.shape
            layout = tensor.desc(tensor.shape, "f32").layout if is_placed else tensor.layout
            resized[tensor.id] = replace(tensor, shape=(size, *tensor.shape[1:]), layout=layout, strides=None)
            old.add(tensor.shape[0])

    def with_batch(op: Op) -> Op:
        shapes = {name: shape for name in _BATCHED_SHAPES if (shape := op.attributes.get(name)) and shape[0] in old}
        return _with(op, {name: (size, *shape[1:]) for name, shape in shapes.items()})

    return [*map(with_batch, graph.ops)], graph.tensors | resized


def _has_batch(tensor: LogicalTensor, op: Op | None, slot: int) -> bool:
    """Whether the first axis of this operand is the batch."""
    shape = tensor.shape or ()
    if op is None or op.kind == "Concat" or (op.kind == "LayerNormBackward" and slot < 4):
        return True
    has_every_axis = len(shape) >= max(len(other.shape or ()) for other in op.inputs)
    if "auto_broadcast" in op.attributes or op.kind == "MatMul":
        is_stretched = slot > 0 and shape[0] == 1 and op.attributes.get("auto_broadcast") != "none"
        return has_every_axis and not is_stretched and (op.kind != "MatMul" or slot == 0 or len(shape) > 2)
    if op.kind.startswith("PReLU") and slot == 1:
        return has_every_axis and shape[0] != 1
    return slot == 0 or (has_every_axis and "Backward" in op.kind and op.kind not in WITH_WEIGHTS)
