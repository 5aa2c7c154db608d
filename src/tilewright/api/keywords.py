"""The keywords that mean the same on every operation."""

from collections.abc import Sequence
from typing import Any, TypedDict

from tilewright.core.dtypes import DType, as_dtype
from tilewright.core.errors import InvalidArgument, invalid
from tilewright.core.quantized import Quantized
from tilewright.primitives.operation import Operation
from tilewright.primitives.post import PostEltwise, PostOp


class Keywords(TypedDict, total=False):
    post: Sequence[str | PostOp] | None
    dtype: object
    dst_scale: Any
    dst_zero_point: Any
    out: Any


_KNOWN = Keywords.__optional_keys__


def apply_keywords(operation: Operation, keywords: Keywords) -> tuple[DType | None, Any]:
    """Puts them in the record, except for the result's type and the array to write, which it returns."""
    name = operation.name
    if not keywords.keys() <= _KNOWN:
        raise InvalidArgument(f"{name}: {min(keywords.keys() - _KNOWN)}: expected a keyword that it takes, got another")
    out, dtype, post = keywords.get("out"), keywords.get("dtype"), keywords.get("post")
    if post is not None:
        if not isinstance(post, list | tuple) or not all(isinstance(step, str | PostOp) for step in post):
            raise invalid(f"{name}: post", "a list of eltwise names and tw.post steps", post)
        operation.post = tuple(PostEltwise(step) if isinstance(step, str) else step for step in post)
    scale: Any = keywords.get("dst_scale")
    zero_point = keywords.get("dst_zero_point")
    if scale is not None or zero_point is not None:
        if isinstance(out, Quantized):
            raise InvalidArgument(f"{name}: dst_scale: expected none, since out is a Quantized and has its own")
        if dtype is None and out is None:
            raise InvalidArgument(f"{name}: dst_scale: expected dtype or out beside it, got neither")
        scale = 1.0 if scale is None else scale
        operation.dst_scale, operation.dst_zero_point = scale, zero_point
    if isinstance(out, Quantized):
        operation.dst_scale, operation.dst_zero_point, operation.dst_group = out.scale, out.zero_point, out.group
        out = out.values
    return None if dtype is None else as_dtype(dtype, f"{name}: dtype"), out
