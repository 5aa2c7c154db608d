"""Sorting, and what NumPy finds by sorting. Every sort is stable, which serves for each `kind`."""

from typing import Any

import numpy as np

from tilewright.api.submit import submit
from tilewright.core.dims import Symbolic, is_integer, maximum, minimum, product
from tilewright.ops.numpy.operands import array, axes_of, axis_of, type_of
from tilewright.ops.numpy.registry import implements
from tilewright.ops.numpy.sizes import checker
from tilewright.ops.tracing import current_trace
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.serial.sort import Sort

_KINDS = ("quicksort", "mergesort", "heapsort", "stable")


def in_order(name: str, a: Any, axis: Any, kind: Any = None) -> Any:
    """The values and their indices."""
    a = array(a, name)
    if kind is not None:
        Checker(name, []).choice("kind", kind, _KINDS)
    a, axis = (a.reshape(a.size), 0) if axis is None else (a, axis_of(axis, a.ndim, name))
    return submit(Sort(a, axis, descending=False), {})


@implements(np.sort)
def sort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    return in_order("numpy.sort", a, axis, kind)[0]


@implements(np.argsort)
def argsort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    return in_order("numpy.argsort", a if a.ndim else a[None], axis, kind)[1]


def _partitioned(name: str, a: Any, kth: Any, axis: Any) -> Any:
    """NumPy leaves the order on each side of `kth` open, so a sorted array will do."""
    values, indices = in_order(name, a, axis)
    ask, length = checker(name), values.shape[axis or 0]
    for given in kth if isinstance(kth, list | tuple | range) or np.ndim(kth) else [kth]:
        k, expected = current_trace().bound(given), f"a position in an axis of size {length}"
        if not isinstance(k, Symbolic) and not is_integer(k):
            raise ask.error("kth", "integers that do not depend on the data", kth)
        position = (k if isinstance(k, Symbolic) else int(k)) * minimum(length, 1)  # an empty axis takes any
        ask.at_most(-length, position, "kth", expected, k)
        ask.at_most(position, maximum(length - 1, 0), "kth", expected, k)
    return values, indices


@implements(np.partition)
def partition(a: Any, kth: Any, axis: Any = -1) -> Any:
    return _partitioned("numpy.partition", a, kth, axis)[0]


@implements(np.argpartition)
def argpartition(a: Any, kth: Any, axis: Any = -1) -> Any:
    return _partitioned("numpy.argpartition", a, kth, axis)[1]


@implements(np.lexsort)
def lexsort(keys: Any, axis: Any = -1) -> Any:
    first, *others = (array(key, "numpy.lexsort") for key in keys)
    order = in_order("numpy.lexsort", first, axis)[1]
    for key in others:
        checker("numpy.lexsort").shape("keys", key.shape, first.shape, "one shape")
        order = np.take_along_axis(order, argsort(np.take_along_axis(key, order, axis), axis), axis)
    return order


@implements(np.median)
def median(a: Any, axis: Any = None, *, overwrite_input: Any = False, keepdims: Any = False) -> Any:
    a = array(a, "numpy.median")
    axes = axes_of(axis, a.ndim, "numpy.median")
    kept, n = [number for number in range(a.ndim) if number not in axes], product(a.shape[number] for number in axes)
    rows = sort(a.transpose(*kept, *axes).reshape(*(a.shape[number] for number in kept), n))
    last = maximum(n - 1, 0)
    result = np.mean(rows[..., last // 2 : minimum(n // 2 + 1, n)], axis=-1)
    if type_of(a).is_float:  # a NaN is last
        result = np.where(np.any(np.isnan(rows[..., last:]), axis=-1), np.nan, result)
    return (
        result.reshape(*(1 if number in axes else size for number, size in enumerate(a.shape))) if keepdims else result
    )
