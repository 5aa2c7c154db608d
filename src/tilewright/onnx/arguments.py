"""A model's inputs and outputs. A stored model needs these, and nothing that imports `onnx`."""

import functools
import os
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, Union

import numpy as np

from tilewright.compiler.program import Program
from tilewright.core.dtypes import PUBLIC
from tilewright.core.errors import Unsupported

if TYPE_CHECKING:
    import onnx

Source: TypeAlias = Union[str, os.PathLike[str], bytes, "onnx.ModelProto"]
Type: TypeAlias = np.dtype[Any]

# The types that our operations lack travel in wider ones, and uint64 as its bits.
_CARRIERS = {"int16": "int32", "uint16": "int32", "uint32": "int64", "uint64": "int64"}
_CARRIERS |= {"int2": "int8", "uint2": "uint8"}
_CARRIERS |= dict.fromkeys(["float8_e4m3fnuz", "float8_e5m2fnuz", "float6_e2m3fn", "float6_e3m2fn"], "float32")
_NAMES = {*_CARRIERS, *(dtype.long_name for dtype in PUBLIC)}


class Argument(NamedTuple):
    """An input or an output of a model, with ONNX Runtime's attributes.

    Args:
        name, type, dtype: Its name, and its type as text, such as "tensor(float)", and as NumPy's.
        shape: A number, a name or None for each axis; or None, if the rank is unknown.
    """

    name: str
    type: str
    shape: list[int | str | None] | None
    dtype: np.dtype[Any] | None


class ModelMetadata(NamedTuple):
    """What a file says of itself, with ONNX Runtime's attributes.

    Args:
        producer_name, domain, description, version: The model's.
        graph_name, graph_description: Its graph's.
        custom_metadata_map: The text under each key of its `metadata_props`.
    """

    producer_name: str
    domain: str
    description: str
    graph_name: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class Compiled(NamedTuple):
    program: Program
    names: list[str]  # of the feeds that it takes
    types: list[Type]  # of the results, as ONNX has them


def is_supported(dtype: Type | None) -> bool:
    return dtype is not None and dtype.name in _NAMES


@functools.cache  # NumPy works out a type's name each time
def carrier(dtype: Type) -> Type:
    if not is_supported(dtype):
        raise Unsupported(f"the type {dtype} is not supported")
    return np.dtype(_CARRIERS.get(dtype.name, dtype))
