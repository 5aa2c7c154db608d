"""What a name stands for while a model is traced.

It is a traced value, a constant array, or an array of objects that holds sizes, some of them symbolic. A
sequence is a list of such tensors.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

import tilewright as tw
from tilewright.compiler.tracing.signature import Signature
from tilewright.compiler.tracing.traced import Traced
from tilewright.core.arrays import Array
from tilewright.core.dims import is_static
from tilewright.onnx.arguments import Type, carrier
from tilewright.ops.shapes import joined
from tilewright.ops.tracing import constant, current_trace
from tilewright.primitives.base.graph import Graph, needed
from tilewright.primitives.elementwise.random import Draw
from tilewright.primitives.elementwise.reorder import Size

INT64 = np.dtype(np.int64)


class Tensor(NamedTuple):
    """`dtype` is ONNX's, which is not the data's where that is carried or holds sizes."""

    data: Any
    dtype: Type


@dataclass(eq=False)
class Undetermined(Exception):
    """A shape depends on the values of the program's inputs at these places, or on sizes in a way that no Dim holds."""

    inputs: list[int]


@functools.cache
def is_float(dtype: Type) -> bool:
    return "float" in dtype.name


def wide(dtype: Type) -> Type:
    """For steps whose values a 16-bit float would not hold, though it holds the result."""
    return np.dtype(np.float32) if is_float(dtype) and dtype.itemsize < 4 else dtype


def in_type(x: Any, dtype: Type) -> Any:
    return x if x.dtype == dtype else x.astype(dtype)


def limits(dtype: Type) -> Any:
    """With `min`, `max` and `bits`."""
    describe: Any = ml_dtypes.finfo if is_float(dtype) else ml_dtypes.iinfo
    return describe(dtype)


def simplified(data: Any, dtype: Type) -> Tensor:
    """Sizes of which none is symbolic are an ordinary constant."""
    if isinstance(data, Traced | list):
        return Tensor(data, dtype)
    array = np.asarray(data)
    return Tensor(array.astype(dtype) if array.dtype == object and is_static(*array.flat) else array, dtype)


def traced(tensor: Tensor) -> Any:
    data, dtype = tensor.data, carrier(tensor.dtype)
    if isinstance(data, Traced):
        return data
    if data.dtype == object:
        return joined([tw.broadcast_to(size, (1,), dtype=dtype) for size in data.flat], 0).reshape(data.shape)
    return constant(data.astype(dtype, copy=False), never_changes=True)


def known(tensor: Tensor) -> Array:
    """The values, now. What is traced but follows from constants alone is compiled and run for them."""
    if not isinstance(tensor.data, Traced):
        return np.asarray(tensor.data)
    graph, value = current_trace().graph, tensor.data._value
    nodes, read = needed(graph.nodes, [value])
    inputs = [place for place, each in enumerate(graph.inputs) if each in read]
    if inputs or any(isinstance(node.operation, Size | Draw) or not is_static(*node.result.shape) for node in nodes):
        raise Undetermined(inputs)
    constants = {each: data for each, data in graph.constants.items() if each in read}
    return np.asarray(tw.Program(Signature(Graph({}, constants, nodes, [value]), (), (), value))(), tensor.dtype)
