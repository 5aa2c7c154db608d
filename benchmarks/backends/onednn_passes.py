"""oneDNN's side of a forward or backward pass."""

import contextlib
from collections.abc import Mapping
from ctypes import c_float, c_int64, c_void_p
from typing import Any

import numpy as np

from benchmarks.backends import dnnl
from benchmarks.backends.onednn import ctypes_cost
from benchmarks.harness.timing import Side
from benchmarks.problems.passes import Arrays, Pass
from benchmarks.problems.tensors import Tensor

_NAMES = (
    "src src_1 dst weights scale shift mean variance workspace diff_src diff_dst diff_weights diff_scale diff_shift"
)
ARGUMENTS = {name: dnnl.ARGUMENTS[name] for name in _NAMES.split()}
KINDS = {"conv": "convolution", "pool": "pooling", "resample": "resampling", "reduce": "reduction"}
KINDS |= {f"{name}_norm": f"{name}_normalization" for name in ("layer", "batch", "group")}
KINDS |= {"rms_norm": "layer_normalization"}
ALGORITHMS = {"conv": "direct", "softmax": "accurate", "lrn": "across_channels"}  # where the keywords name none
FLAGS = {"scale": "use_scale", "shift": "use_shift", "rms_norm": "rms_norm"}
EPS = c_float(1e-5)

Descs = Mapping[str, c_void_p]


def sides(problem: Pass, operands: Arrays) -> list[Side]:
    """One side for each layout that oneDNN takes. Reference loops are left out, unless there is nothing else."""
    found = []
    layouts = ["any"] if problem.operation == "conv" else ["nchw", "nhwc", "nChw8c", "nChw16c"]
    for layout in layouts if problem.has_free_layout else [None]:
        descs = {name: _desc(tensor, layout) for name, tensor in problem.tensors.items()}
        with contextlib.suppress(dnnl.Unimplemented):
            forward = _forward(problem, descs)
            found.append((_backward(problem, descs, forward) if problem.gradients else forward, forward, layout))
    fast = [entry for entry in found if not dnnl.is_reference(entry[0].implementation)]
    return [_side(problem, operands, *entry) for entry in fast or found[:2]]


def _desc(tensor: Tensor, layout: str | None) -> c_void_p:
    if layout and len(tensor.shape) == 4:
        return dnnl.tagged_desc(tensor.shape, tensor.dtype, layout)
    return dnnl.array_desc(tensor.zeros())


def _side(
    problem: Pass, operands: Arrays, primitive: dnnl.Primitive, forward: dnnl.Primitive, layout: str | None
) -> Side:
    memories = _memories(primitive, operands)
    if problem.gradients and problem.operation != "conv":
        saved = _memories(forward, operands)
        forward.run(saved)
        memories |= {argument: memory for argument, memory in saved.items() if argument in memories}
    results = {f"diff_{name}": problem.inputs[name] for name in problem.gradients} or {"dst": problem.dst}

    def result() -> np.ndarray:
        return problem.joined(
            memories[ARGUMENTS[name]].copy_to(dnnl.Memory.of(tensor.zeros())).buffer for name, tensor in results.items()
        )

    name = primitive.implementation + (f" {layout}" if layout not in (None, "any") else "")
    return Side(name, primitive.bind(memories), result, overhead=ctypes_cost())


def _memories(primitive: dnnl.Primitive, operands: Arrays) -> dict[int, dnnl.Memory]:
    """Each argument that the primitive has, filled if it is an operand."""
    memories = {}
    for name, argument in ARGUMENTS.items():
        if (memory := primitive.allocate(argument)).buffer.size:
            memories[argument] = dnnl.Memory.of(operands[name]).copy_to(memory) if name in operands else memory
    return memories


def _forward(problem: Pass, descs: Descs) -> dnnl.Primitive:
    src, dst = descs["src"], descs["dst"]
    purpose = dnnl.FORWARD_TRAINING if problem.gradients else dnnl.FORWARD_INFERENCE
    (kind, head, tail), attributes = _parts(problem), dnnl.Attributes()
    for name in problem.keywords.get("post", ()):
        attributes.append_eltwise(name)
    match kind:
        case "reorder":
            return dnnl.Primitive(kind, src, dnnl.ENGINE, dst, dnnl.ENGINE, attributes)
        case "binary":
            return dnnl.Primitive(kind, dnnl.ENGINE, *head, src, descs["src_1"], dst, attributes)
        case "reduction":
            return dnnl.Primitive(kind, dnnl.ENGINE, *head, src, dst, *tail, attributes)
    tensors = (src, descs["weights"], None, dst) if kind == "convolution" else (src, dst)
    return dnnl.Primitive(f"{kind}_forward", dnnl.ENGINE, purpose, *head, *tensors, *tail, attributes)


def _backward(problem: Pass, descs: Descs, forward: dnnl.Primitive) -> dnnl.Primitive:
    src, dst = descs["src"], descs["dst"]
    kind, head, tail = _parts(problem)
    direction, tensors = "backward", (src, dst, *(descs[name] for name in problem.rereads))
    if kind == "convolution" and problem.gradients == ("src",):
        direction, tensors = "backward_data", (src, descs["weights"], dst)
    elif kind == "convolution":
        direction, tensors = "backward_weights", (src, descs["weights"], None, dst)
    elif kind.endswith("normalization"):
        head = (dnnl.CONSTANTS["backward"],)
    return dnnl.Primitive(f"{kind}_{direction}", dnnl.ENGINE, *head, *tensors, *tail, forward.desc, None)


def _parts(problem: Pass) -> tuple[str, tuple[Any, ...], tuple[Any, ...]]:
    """The kind of primitive, and the arguments that go before and after its tensors in either direction."""
    keywords, kind = problem.keywords, KINDS.get(problem.operation, problem.operation)
    algorithm = dnnl.CONSTANTS.get(f"{kind}_{keywords.get('algorithm', ALGORITHMS.get(problem.operation))}")
    flags = sum(dnnl.CONSTANTS[FLAGS[name]] for name in (problem.operation, *problem.inputs) if name in FLAGS)
    stride, kernel, dense, padding = (
        dnnl.dims([keywords.get(name, 0)] * 2) for name in ("stride", "kernel", "dilation", "padding")
    )
    neighbours = (c_float(keywords.get(name, 0)) for name in ("alpha", "beta", "k"))
    tail = {
        "convolution": (stride, dense, padding, padding),
        "softmax": (keywords.get("axis"),),
        "layer_normalization": (None, EPS, flags),
        "batch_normalization": (EPS, flags),
        "group_normalization": (c_int64(keywords.get("groups", 1)), EPS, flags),
        "eltwise": (c_float(0), c_float(0)),
        "pooling": (stride, kernel, dense, padding, padding),
        "reduction": (c_float(0), c_float(0)),
        "lrn": (c_int64(keywords["size"]), *neighbours) if kind == "lrn" else (),
    }.get(kind, ())
    head = () if algorithm is None else (algorithm, None) if kind == "resampling" else (algorithm,)
    return kind, head, tail
