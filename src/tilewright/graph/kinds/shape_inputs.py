"""Inputs that hold a shape or axes. Shapes are fixed when compiling, so each call checks that these say the same."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.api import norms, operations
from tilewright.core.dims import Dim, is_static
from tilewright.core.errors import invalid
from tilewright.graph.kinds.kind import OpContext, require_shape
from tilewright.ops.shapes import flattened
from tilewright.ops.tracing import guarded


def with_shape(ctx: OpContext, result: Any, name: str, given: Any, like: Any = None) -> Any:
    """`result`, provided that `given` has the sizes of `like`, by default the result: all, or the spatial ones."""
    if given is None:
        return result
    like = result if like is None else like
    is_spatial = given.size == like.ndim - 2 if is_static(given.size) else name == "sizes"
    sizes = ctx.to_ncx(like).shape[2:] if is_spatial else like.shape
    require_shape((given.size,), (len(sizes),), invalid(name, f"{len(sizes)} sizes", given.size))
    flat = flattened(given)
    return _if_equal(result, name, [(flat[axis], size) for axis, size in enumerate(sizes)], sizes)


def with_axes(result: Any, given: Any, src: Any, axes: Sequence[int]) -> Any:
    """`result`, provided that `given` names these axes of `src`. Those of size 1 make no difference."""
    if given is None:
        return result
    digits = np.array([0 if size == 1 else 16**axis for axis, size in enumerate(src.shape)], np.int64)
    named = norms.reduce(operations.gather(digits, flattened(given)), "sum", 0)
    return _if_equal(result, "axes", [(named, int(digits[[*axes]].sum()))], tuple(axes))


def _if_equal(result: Any, name: str, pairs: Sequence[tuple[Any, Dim]], expected: object) -> Any:
    differences = (operations.binary(got, wanted, "ne", dtype="u8") for got, wanted in pairs)
    fault = functools.reduce(functools.partial(operations.binary, algorithm="max"), differences)
    return guarded(result, fault, f"{name}: expected an input that holds {expected}, for which the graph was compiled")
