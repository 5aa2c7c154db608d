"""Data for a graph's inputs, chosen by what reads them.

Values stay near 1 all through the graph: weights shrink with the length of their sum, and quantized values suit their
scales. So no softmax is flat or has a single winner, nothing saturates, and every input shows in the results.
"""

import math
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.bench.data import Fill, Tensor, among, is_integer, limits, uniform
from tilewright.bench.graph.uses import WITH_WEIGHTS, Uses
from tilewright.graph import Graph, LogicalTensor, Op
from tilewright.graph.kinds import KINDS

_REACH = 2
_POSITIVE = uniform(1, 4, 1 / 8)
_NEEDS_POSITIVE = {
    *((kind, 0) for kind in ("Log", "Pow", "Reciprocal", "Sqrt", "SqrtBackward")),
    *(("BatchNormInference", 4), ("BatchNormForwardTraining", 2), ("BatchNormTrainingBackward", 3)),
    ("LayerNormBackward", 3),
}
_SHAPE_SLOTS = {
    **dict.fromkeys(("AvgPoolBackward", "Interpolate", *(kind for kind in KINDS if kind.startswith("Reduce"))), 1),
    **dict.fromkeys(("ConvolutionBackwardData", "ConvolutionBackwardWeights", "ConvTransposeBackwardWeights"), 2),
    "InterpolateBackward": 2,
}


def values_for(graph: Graph, seed: int = 0) -> dict[int, Any]:
    """Row-major arrays, by id. Every size must be known."""
    uses, rng = Uses(graph), np.random.default_rng(seed)
    found = {tensor.id: _draw(tensor, _fill(tensor, uses), rng) for tensor in graph.inputs}
    for op in graph.ops:
        ids = [tensor.id for tensor in op.inputs]
        if len(ids) - 1 == _SHAPE_SLOTS.get(op.kind) and (drawn := found.get(ids[-1])) is not None:
            found[ids[-1]] = np.resize(_held(op, drawn.size), drawn.shape).astype(drawn.dtype)
        if op.kind in ("BatchNormTrainingBackward", "LayerNormBackward") and {ids[0], *ids[2:4]} <= found.keys():
            src, axes = found[ids[0]].astype(np.float64), _normalised_axes(op, found[ids[0]].ndim)
            for id, statistic in zip(ids[2:4], (src.mean(axes), src.var(axes))):
                found[id] = statistic.astype(found[id].dtype)
    return found


def operands(graph: Graph, program: tw.Program, values: dict[int, Any]) -> list[Any]:
    """In the layouts that the program reads."""
    placed = []
    for tensor, desc in zip(graph.inputs, program.inputs):
        array = values[tensor.id]
        if tensor.property == "host_scalar":
            placed.append(array.item())
        elif desc.overlaps_itself:
            placed.append(tw.Memory(desc, np.resize(array, desc.nbytes)))
        else:
            placed.append(tw.reorder(array, desc))
    return placed


def terms_of(op: Op) -> int:
    """How many products each result of a matmul or convolution sums, roughly."""
    src, weights, dst = (tensor.shape or () for tensor in (*op.inputs[:2], op.outputs[0]))
    sizes: Any = weights
    if op.kind == "MatMul":
        return src[-2 if op.attributes["transpose_a"] and len(src) > 1 else -1] or 1
    return int(math.prod(sizes) // (dst[-1 if op.attributes["data_format"] == "NXC" else 1] or 1)) or 1


def _held(op: Op, count: int) -> Any:
    """The sizes or the axes that the op's last input must hold."""
    shape = (op.inputs[1] if op.kind == "InterpolateBackward" else op.outputs[0]).shape or ()
    if op.kind.startswith("Reduce"):
        ones = (axis for axis, size in enumerate(shape) if size == 1)
        return op.attributes["axes"] or sorted(ones, key=lambda axis: (op.inputs[0].shape or ())[axis] == 1)
    return shape if count == len(shape) else shape[2:] if op.attributes["data_format"] == "NCX" else shape[1:-1]


def _normalised_axes(op: Op, rank: int) -> tuple[int, ...]:
    if "begin_norm_axis" in op.attributes:
        return tuple(range(rank)[op.attributes["begin_norm_axis"] :])
    return (0, *range(2, rank)) if op.attributes["data_format"] == "NCX" else tuple(range(rank - 1))


def _draw(tensor: LogicalTensor, fill: Fill, rng: np.random.Generator) -> Any:
    shape: Any = tensor.shape or ()
    if tensor.dtype == "bool":
        return np.asarray(rng.random(shape) < 0.7)
    return np.asarray(Tensor(shape, str(tensor.dtype), fill=lambda *a: np.asarray(fill(*a)), repeats=True).values(rng))


def _fill(tensor: LogicalTensor, uses: Uses) -> Fill:
    dtype, found = str(tensor.dtype), list(uses.of(tensor.id))
    for op, slot in uses.readers[tensor.id]:
        if op.kind.endswith("uantize") and (fill := _for_quantization(op, slot, uses)):
            return fill
    if is_integer(dtype):
        return uniform(1, 1 << 40) if dtype == "s64" else uniform(0 if dtype[0] == "u" else -7, 7)
    for reader, slot in found:
        if reader is not None and (fill := _for_operand(tensor, reader, slot, uses)):
            return fill
    if all(reader is None for reader, _ in found):  # with digits to round away
        return uniform(-300, 300, 1 / 64)
    return _within(_reach(tensor.id, uses))


def _within(reach: float, centre: float = 0) -> Fill:
    return lambda rng, shape: rng.integers(-16, 17, shape) * (reach / 16) + centre


def _reach(id: int, uses: Uses) -> float:
    """Of each product's two operands, one shrinks by about the root of K, unless the other is a softmax."""
    reach: float = _REACH
    for op, slot in uses.of(id):
        if op is not None and op.kind in WITH_WEIGHTS and slot < 2:
            other = uses.origin(op.inputs[1 - slot].id)
            if (slot == 1 or other is not None) and (other is None or other.kind not in ("SoftMax", "Exp")):
                reach = min(reach, _REACH / 2 ** round(math.log2(terms_of(op)) / 2))
    return reach


def _for_operand(tensor: LogicalTensor, op: Op, slot: int, uses: Uses) -> Fill | None:
    is_scalar = set(tensor.shape or ()) <= {1}
    if (op.kind, slot) in _NEEDS_POSITIVE:
        return _POSITIVE
    if op.kind == "Multiply" or (op.kind, slot) == ("Divide", 1):
        return among(0.75, 1.5) if is_scalar else among(-1.25, -1, -0.75, 0.75, 1, 1.25)
    if op.kind == "ReduceProd":
        return among(0.5, 2, *[-1, 1] * 15)
    if op.kind == "Select" and is_scalar and any(uses.leads_to(op, kind) for kind in ("SoftMax", "Exp")):
        return among(-math.inf)
    if (op.kind, slot) == ("Subtract", 1) and uses.leads_to(op, "Exp"):  # a softmax's statistics
        return _within(1, 7)
    return among(0.25) if (op.kind, slot) == ("Dropout", 3) else None


def _for_quantization(op: Op, slot: int, uses: Uses) -> Fill | None:
    """For the values, the scales or the zero points."""
    stored = str((op.inputs if "Dequantize" in op.kind else op.outputs)[0].dtype)
    low, high = (limits(stored).min, limits(stored).max) if is_integer(stored) else (-4, 4)
    is_alone = all(reader is None for reader, _ in uses.of(op.outputs[0].id))
    reach = _reach(op.outputs[0].id, uses)
    if slot == 1:
        return among(*(reach / 2 ** round(math.log2(high - low)) * factor for factor in (1, 2, 4)))
    if slot == 2:
        middle = (low + high + 1) // 2 if limits(str(op.inputs[2].dtype)).max >= high else 2
        return uniform(middle - 2, middle + 2)
    scale, zero_point = (float(np.mean(op.attributes.get(name) or 0)) for name in ("scales", "zps"))
    if "Dequantize" not in op.kind:  # some saturate, and some lie at a tie
        centre = scale * ((low + high) / 2 - zero_point)
        return _within(abs(scale) * (high - low) * 0.625, centre) if is_alone and scale else None
    if not is_integer(stored):
        return _within(reach / (abs(scale) or 1) if scale else high)
    if is_alone or not scale:
        return uniform(low, high)
    steps = min(max(round(reach / abs(scale)), 4 if abs(scale) >= 0.5 else 1), high - low >> 1)
    first = int(np.clip(round(zero_point) - steps, low, high - 2 * steps))
    return uniform(first, first + 2 * steps)
