"""oneDNN's side of a race."""

import contextlib
import functools
import itertools
from ctypes import c_void_p

import numpy as np

from benchmarks.backends import dnnl
from benchmarks.harness.timing import Side, burst
from benchmarks.problems.products import Conv, Deconv, Operands, Problem
from benchmarks.problems.tensors import Tensor

_ALGORITHMS = {Conv: ("convolution_direct", "convolution_winograd"), Deconv: ("deconvolution_direct",)}
_ADDEND = dnnl.ARGUMENTS["attr_multiple_post_op_base"] | dnnl.ARGUMENTS["src_1"]


def sides(problem: Problem, operands: Operands) -> list[Side]:
    """One side for each way that may be oneDNN's fastest. It raises Unimplemented if none is more than a reference."""
    values, scale = (part if part is None else _weights(problem, part) for part in operands.weights[:2])
    operands = operands._replace(weights=operands.weights._replace(values=values, scale=scale))
    attributes = _attributes(problem, operands)
    primitives, layouts = [], [dnnl.any_desc(values.shape, problem.weights.dtype)] if problem.packed else []
    if not problem.packed or _expands_weights(problem):  # it can be faster on row-major ones than on its own choice
        layouts.append(dnnl.array_desc(values))
    for weights, algorithm in itertools.product(layouts, _ALGORITHMS.get(type(problem), [None])):
        with contextlib.suppress(dnnl.Unimplemented):
            primitives.append(_primitive(problem, weights, algorithm, attributes))
    if not primitives:
        raise dnnl.Unimplemented("refused")
    if not (fast := [p for p in primitives if not dnnl.is_reference(p.implementation)]):
        raise dnnl.Unimplemented(primitives[0].implementation)
    return [_side(problem, operands, primitive, dict(attributes.memories)) for primitive in fast]


def convolution(problem: Conv, operands: Operands, src: c_void_p | None) -> dnnl.Primitive:
    """A direct one, which chooses every layout but that of `src`, if that is given."""
    weights = dnnl.any_desc(problem.weights.shape, problem.weights.dtype)
    return _primitive(problem, weights, "convolution_direct", _attributes(problem, operands), src)


def _weights(problem: Problem, values: np.ndarray) -> np.ndarray:
    """In oneDNN's shape: output channels come before input channels, and after any groups."""
    if isinstance(problem, Deconv):
        return np.ascontiguousarray(values.swapaxes(0, 1))
    if isinstance(problem, Conv) and problem.groups > 1:
        return values.reshape(problem.groups, -1, *values.shape[1:])
    return values


def _side(problem: Problem, operands: Operands, primitive: dnnl.Primitive, memories: dict[int, dnnl.Memory]) -> Side:
    given = {dnnl.SRC: operands.src, dnnl.WEIGHTS: operands.weights, dnnl.BIAS: operands.bias, _ADDEND: operands.addend}
    for argument, data in given.items():
        if data:
            memories[argument] = dnnl.Memory.of(data.values).copy_to(primitive.allocate(argument))
    dst = memories[dnnl.DST] = primitive.allocate(dnnl.DST)

    def result() -> np.ndarray:
        return dst.copy_to(dnnl.Memory.of(problem.dst.zeros())).buffer

    def with_copied_weights() -> dict[int, dnnl.Memory]:
        parts = dnnl.WEIGHTS, dnnl.WEIGHTS | dnnl.SCALES, dnnl.WEIGHTS | dnnl.ZERO_POINTS
        return memories | {part: memories[part].copy() for part in parts if part in memories}

    side = Side(primitive.implementation, primitive.bind(memories), result, overhead=ctypes_cost())
    return side.rotating([primitive.bind(with_copied_weights()) for _ in range(problem.copies - 1)])


def _desc(problem: Problem, tensor: Tensor) -> c_void_p:
    return dnnl.array_desc(tensor.zeros()) if problem.keeps_layouts else dnnl.any_desc(tensor.shape, tensor.dtype)


def _expands_weights(problem: Problem) -> bool:
    return problem.weights.is_integer and not problem.src.is_integer


def _primitive(
    problem: Problem,
    weights: c_void_p,
    algorithm: str | None,
    attributes: dnnl.Attributes,
    given: c_void_p | None = None,
) -> dnnl.Primitive:
    src, bias, dst = (tensor and _desc(problem, tensor) for tensor in (problem.src, problem.bias, problem.dst))
    src = given or src
    if not isinstance(problem, Conv):
        return dnnl.Primitive("matmul", dnnl.ENGINE, src, weights, bias, dst, attributes)
    axes = len(problem.src.shape) - 2
    # Strides, dilations (0 is dense), and the padding before and after.
    window = (dnnl.dims([value] * axes) for value in (problem.stride, 0, problem.padding, problem.padding))
    arguments = (
        dnnl.ENGINE,
        dnnl.FORWARD_INFERENCE,
        dnnl.CONSTANTS[algorithm],
        src,
        weights,
        bias,
        dst,
        *window,
        attributes,
    )
    return dnnl.Primitive("deconvolution_forward" if isinstance(problem, Deconv) else "convolution_forward", *arguments)


def _attributes(problem: Problem, operands: Operands) -> dnnl.Attributes:
    attributes = dnnl.Attributes()
    if problem.addend:
        attributes.append("binary", dnnl.CONSTANTS["binary_add"], _desc(problem, problem.addend))
    for name in problem.post:
        attributes.append_eltwise(name)
    if _expands_weights(problem):  # it must be told that it may, and to which type
        mode = problem.src.dtype.replace("f32", "strict")
        attributes.set("fpmath_mode_v2", dnnl.CONSTANTS[f"fpmath_mode_{mode}"], True)
    for argument, data in {dnnl.SRC: operands.src, dnnl.WEIGHTS: operands.weights, dnnl.DST: operands.dst}.items():
        attributes.quantize(argument, data.values.shape, data.scale, data.zero_point)
    return attributes


@functools.cache
def ctypes_cost() -> float:
    return burst(dnnl.empty_call)
