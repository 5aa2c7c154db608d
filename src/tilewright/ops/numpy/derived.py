"""NumPy's functions that are a few calls of the others."""

import functools
import math
from typing import Any

import numpy as np

from tilewright.core.dims import product
from tilewright.core.dtypes import S64
from tilewright.core.errors import Unsupported, invalid
from tilewright.ops.numpy.operands import array, axis_of, cast, common_type, type_of
from tilewright.ops.numpy.reductions import without_nan
from tilewright.ops.numpy.registry import implements
from tilewright.ops.numpy.shapes import sliced
from tilewright.ops.numpy.sizes import checker, shape_of
from tilewright.ops.numpy.taking import unraveled
from tilewright.ops.shapes import flattened, raveled
from tilewright.ops.tracing import guarded

implements(np.nancumsum)(lambda a, axis=None, dtype=None: np.cumsum(without_nan(a, 0), axis, dtype))
implements(np.nancumprod)(lambda a, axis=None, dtype=None: np.cumprod(without_nan(a, 1), axis, dtype))


@implements(np.ediff1d)
def _ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Any:
    x = flattened(array(ary, "ediff1d"))
    parts = [part for part in (to_begin, x[1:] - x[:-1], to_end) if part is not None]
    return np.concatenate([flattened(cast(part, x.dtype)) for part in parts])


@implements(np.unwrap)
def _unwrap(p: Any, discont: Any = None, axis: Any = -1, *, period: Any = math.tau) -> Any:
    x = cast(p, common_type(array(p), period))
    if not type_of(x).is_float:
        raise Unsupported("compile: numpy.unwrap: period: only a float is supported for traced integers")
    axis, half = axis_of(axis, x.ndim, "unwrap"), period / 2
    steps = np.diff(x, axis=axis)
    shortest = (steps + half) % period - half
    shortest = np.where((shortest == -half) & (steps > 0), half, shortest)
    turns = np.where(abs(steps) < (half if discont is None else discont), 0, shortest - steps)
    result = x.copy()
    sliced(result, axis, 1, None)[...] += np.cumsum(turns, axis)
    return result


def _positions(given: Any, extent: Any, where: str) -> Any:
    if type_of(given).is_float:
        raise invalid(where, "integers", type_of(given))
    x = cast(given, S64)
    return guarded(x, (x < 0) | (x >= extent), f"{where}: expected each from 0 to n - 1, where n = {extent}")


@implements(np.unravel_index)
def _unravel_index(indices: Any, shape: Any) -> Any:
    sizes = shape_of(shape, "unravel_index: shape")
    return unraveled(_positions(indices, product(sizes), "unravel_index: indices"), sizes)[: len(sizes)]


@implements(np.ravel_multi_index)
def _ravel_multi_index(multi_index: Any, dims: Any) -> Any:
    sizes, where = shape_of(dims, "ravel_multi_index: dims"), "ravel_multi_index: multi_index"
    if len(multi_index) != len(sizes) or not sizes:
        raise invalid(where, f"an index for each of {len(sizes)} axes", len(multi_index))
    return raveled([_positions(index, size, where) for index, size in zip(multi_index, sizes)], sizes)


@implements(np.vander)
def _vander(x: Any, N: Any = None, increasing: bool = False) -> Any:
    if x.ndim != 1:
        raise invalid("vander: x", "one axis", x.shape)
    x = cast(x, common_type(x, np.int64(0)))
    is_first = np.arange(x.size if N is None else N, like=x) == 0
    powers = np.cumprod(np.where(is_first, 1, x[:, None]), 1)
    return powers if increasing else powers[:, ::-1]


@implements(np.linalg.matrix_power)
def _matrix_power(a: Any, n: Any) -> Any:
    ask = checker("matrix_power")
    if a.ndim < 2:
        raise ask.error("a", "at least two axes", a.shape)
    ask.equal(a.shape[-2], a.shape[-1], "a", "square matrices", a.shape)
    if (n := ask.integer("n", n, 0)) == 0:
        return np.zeros_like(a) + np.eye(a.shape[-1], dtype=a.dtype, like=a)
    squares = [a]
    while len(squares) < n.bit_length():
        squares.append(squares[-1] @ squares[-1])
    return functools.reduce(np.matmul, [square for bit, square in enumerate(squares) if n >> bit & 1])
