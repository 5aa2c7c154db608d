"""What a name stands for while a model is traced.

It is a traced value, a constant array, or an array of objects that holds sizes, some of them symbolic. A
sequence is a list of such tensors, `Rows` or `Ragged`.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

import tilewright as tw
from tilewright.compiler.tracing.traced import Traced
from tilewright.core.dims import Symbolic, is_static
from tilewright.onnx.arguments import Type, carrier
from tilewright.onnx.ratios import Ratio
from tilewright.ops.shapes import joined
from tilewright.ops.tracing import constant

INT64, BOOL = np.dtype(np.int64), np.dtype(np.bool)


class Tensor(NamedTuple):
    """`dtype` is ONNX's, which is not the data's where that is carried or holds sizes."""

    data: Any
    dtype: Type


@dataclass(frozen=True, eq=False)
class Rows:
    """A sequence whose items have one shape, so that their number may be symbolic."""

    array: Any  # with the items along its first axis. None stands for what a loop's earlier turns have left.
    appended: tuple[Tensor, ...] = ()
    place: int = 0  # in that loop's state


@dataclass(frozen=True, eq=False)
class Ragged:
    """A sequence whose items have one rank. Their number and their sizes may depend on the data."""

    array: Any  # each item lies at the start of a row
    shapes: Any  # a row for each
    axis: int | None = None  # if they fill their rows but for this one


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


def is_sequence(tensor: Tensor) -> bool:
    return isinstance(tensor.data, list | Rows | Ragged)


def simplified(data: Any, dtype: Type) -> Tensor:
    """Integer sizes of which none is symbolic are an ordinary constant."""
    if isinstance(data, Traced | list | Rows | Ragged):
        return Tensor(data, dtype)
    array = np.asarray(data)
    is_plain = array.dtype == object and not any(isinstance(item, Symbolic | Ratio) for item in array.flat)
    return Tensor(array.astype(dtype) if is_plain else array, dtype)


def traced(tensor: Tensor) -> Any:
    data, dtype = tensor.data, carrier(tensor.dtype)
    if isinstance(data, Traced):
        return data
    if data.dtype != object:
        return constant(data.astype(dtype, copy=False), never_changes=True)
    parts = [(x.numerator, x.denominator) if isinstance(x, Ratio) else (x, 1) for x in data.flat]
    if is_static(*(size for pair in parts for size in pair)) and is_float(dtype):
        return constant(np.array([top / bottom for top, bottom in parts], dtype).reshape(data.shape))
    filled = functools.partial(tw.broadcast_to, shape=(1,), dtype=dtype)
    elements = [filled(top) if bottom == 1 else filled(top) / filled(bottom) for top, bottom in parts]
    return joined(elements, 0).reshape(data.shape)
