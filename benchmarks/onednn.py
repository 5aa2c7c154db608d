"""oneDNN's side of a race."""

import contextlib
import functools
import itertools
from ctypes import c_float, c_void_p

import numpy as np

from . import dnnl
from .problems import Conv, Deconv, Operands, Problem
from .timing import Side, burst

_ALGORITHMS = {Conv: (dnnl.DIRECT, dnnl.WINOGRAD), Deconv: (dnnl.DECONVOLUTION_DIRECT,)}


def sides(problem: Problem, operands: Operands) -> list[Side]:
    """One side for each way that may be oneDNN's fastest. It raises Unimplemented if none is more than a reference."""
    attributes, parameters = _attributes(problem, operands)
    values = _weights(problem, operands.weights.values)
    operands = operands._replace(weights=operands.weights._replace(values=values))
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
    return [_side(problem, operands, primitive, dict(parameters)) for primitive in fast]


def _weights(problem: Problem, values: np.ndarray) -> np.ndarray:
    """In oneDNN's shape: output channels come before input channels, and after any groups."""
    if isinstance(problem, Deconv):
        return np.ascontiguousarray(values.swapaxes(0, 1))
    if isinstance(problem, Conv) and problem.groups > 1:
        return values.reshape(problem.groups, -1, *values.shape[1:])
    return values


def _side(problem: Problem, operands: Operands, primitive: dnnl.Primitive, memories: dict[int, dnnl.Memory]) -> Side:
    for argument, data in {dnnl.SRC: operands.src, dnnl.WEIGHTS: operands.weights, dnnl.BIAS: operands.bias}.items():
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


def _expands_weights(problem: Problem) -> bool:
    return problem.weights.is_integer and not problem.src.is_integer


def _primitive(problem: Problem, weights: c_void_p, algorithm: int | None, attributes: c_void_p) -> dnnl.Primitive:
    tensors = problem.src, problem.bias, problem.dst
    src, bias, dst = (tensor and dnnl.any_desc(tensor.shape, tensor.dtype) for tensor in tensors)
    if not isinstance(problem, Conv):
        return dnnl.Primitive("matmul", dnnl.ENGINE, src, weights, bias, dst, attributes)
    axes = len(problem.src.shape) - 2
    # Strides, dilations (0 is dense), and the padding before and after.
    window = (dnnl.dims([value] * axes) for value in (problem.stride, 0, problem.padding, problem.padding))
    arguments = dnnl.ENGINE, dnnl.FORWARD_INFERENCE, algorithm, src, weights, bias, dst, *window, attributes
    return dnnl.Primitive("deconvolution_forward" if isinstance(problem, Deconv) else "convolution_forward", *arguments)


def _attributes(problem: Problem, operands: Operands) -> tuple[c_void_p, dict[int, dnnl.Memory]]:
    """The post-ops, scales and zero points, and the arguments that carry their values."""
    attributes, post_ops, memories = dnnl.create("primitive_attr"), dnnl.create("post_ops"), {}
    for name in problem.post:
        dnnl.call("post_ops_append_eltwise", post_ops, dnnl.ELTWISE[name], c_float(0), c_float(0))
    dnnl.call("primitive_attr_set_post_ops", attributes, post_ops)
    if _expands_weights(problem):  # it must be told that it may, and to which type
        dnnl.call("primitive_attr_set_fpmath_mode_v2", attributes, dnnl.FPMATH[problem.src.dtype], True)
    for argument, data in {dnnl.SRC: operands.src, dnnl.WEIGHTS: operands.weights, dnnl.DST: operands.dst}.items():
        parameters = ("scales", dnnl.SCALES, data.scale), ("zero_points", dnnl.ZERO_POINTS, data.zero_point)
        for kind, flag, array in parameters:
            if array is not None:
                mask = sum(1 << axis for axis, size in enumerate(array.shape) if size > 1)
                group = [full // size if size > 1 else 1 for full, size in zip(data.values.shape, array.shape)][-2:]
                grouping = (len(group) if max(group) > 1 else 0), dnnl.dims(group)
                dtype = dnnl.TYPES[dnnl.type_name(array)]
                dnnl.call(f"primitive_attr_set_{kind}", attributes, argument, mask, *grouping, dtype)
                memories[flag | argument] = dnnl.Memory.of(array.ravel())
    return attributes, memories


@functools.cache
def ctypes_cost() -> float:
    return burst(dnnl.empty_call)


def dropout_mask(shape: tuple[int, int], p: float, seed: int, offset: int) -> np.ndarray:
    """The mask of a row-major f32 matmul with this result shape."""
    rows, columns = shape
    mask, attributes = np.zeros(shape, np.uint8), dnnl.create("primitive_attr")
    dnnl.call("primitive_attr_set_dropout_v2", attributes, dnnl.array_desc(mask), dnnl.TYPES["s64"], True, False)
    arrays = {
        dnnl.SRC: np.ones((rows, 1), np.float32),
        dnnl.WEIGHTS: np.ones((1, columns), np.float32),
        dnnl.DST: np.zeros(shape, np.float32),
        dnnl.DROPOUT_MASK: mask,
        dnnl.DROPOUT_PROBABILITY: np.array([p], np.float32),
        dnnl.DROPOUT_SEED: np.array([seed], np.int64),
        dnnl.DROPOUT_OFFSET: np.array([offset], np.int64),
    }
    memories = {argument: dnnl.Memory.of(array) for argument, array in arrays.items()}
    src, weights, dst = (memories[argument].desc for argument in (dnnl.SRC, dnnl.WEIGHTS, dnnl.DST))
    primitive = dnnl.Primitive("matmul", dnnl.ENGINE, src, weights, None, dst, attributes)
    dnnl.call("primitive_execute", *primitive.bind(memories).args)
    return mask
