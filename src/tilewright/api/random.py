"""Random numbers."""

from collections.abc import Sequence
from typing import Any

from tilewright.api.submit import submit
from tilewright.compiler.tracing.active import active
from tilewright.core.dims import Dim
from tilewright.core.dtypes import as_dtype
from tilewright.primitives.elementwise.random import RandomNormal, RandomUniform


def random_uniform(shape: Dim | Sequence[Dim], seed: Any, offset: Any = 0, *, dtype: object = "f32") -> Any:
    """Draws numbers uniformly from [0, 1). Each depends only on `seed`, `offset` and its row-major position.

    Args:
        seed, offset: integers, arrays of one integer or run-time scalars. Each `offset` is an independent stream.
        dtype: f32, f64, bf16 or f16.
    Returns: an array of `shape`.
    """
    return _drawn(RandomUniform, shape, seed, offset, dtype)


def random_normal(shape: Dim | Sequence[Dim], seed: Any, offset: Any = 0, *, dtype: object = "f32") -> Any:
    """Draws normal numbers with mean 0 and variance 1. `seed`, `offset` and `dtype` are as in `random_uniform`.

    Returns: an array of `shape`, whose elements are all finite.
    """
    return _drawn(RandomNormal, shape, seed, offset, dtype)


def _drawn(kind: type[RandomUniform | RandomNormal], shape: Any, seed: Any, offset: Any, dtype: object) -> Any:
    if trace := active.get():
        shape = [*map(trace.bound, shape if isinstance(shape, tuple | list) else [shape])]
    return submit(kind(shape, seed, offset), {"dtype": as_dtype(dtype, f"{kind.name}: dtype")})
