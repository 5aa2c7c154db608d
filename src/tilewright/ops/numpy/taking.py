"""NumPy's functions that read and write by position: `take`, `put`, a ufunc's `at`, and their relatives."""

import functools
from typing import Any

import numpy as np

from tilewright.api.movement import iota
from tilewright.api.operations import gather
from tilewright.compiler.tracing.traced import Traced
from tilewright.core.dims import Dim, Shape, maximum, minimum
from tilewright.core.dtypes import BOOL, F64, S64
from tilewright.core.errors import Unsupported, invalid
from tilewright.ops.numpy.indexing import Picked, integers, parse, write, write_where
from tilewright.ops.numpy.operands import array, axis_of, cast, common_type, is_weak, loop_types, promoted, type_of
from tilewright.ops.numpy.registry import implements
from tilewright.ops.numpy.sizes import checker
from tilewright.ops.shapes import along, flattened
from tilewright.ops.tracing import current_trace, guarded

MOST_BINS = 1 << 20  # that `bincount` plans memory for, unless it has more values than that
_AT: dict[Any, str] = {np.add: "add", np.subtract: "sub", np.multiply: "mul", np.maximum: "max", np.minimum: "min"}


def _target(x: Any, name: str) -> Any:
    if not isinstance(x, Traced):
        raise Unsupported(f"compile: {name}: a NumPy array cannot hold traced values; make it with np.zeros_like(x)")
    return x


def _numbers(indices: Any, name: str) -> Any:
    """Here booleans are 0 and 1, and no mask."""
    indices = array(integers(indices, name))
    return cast(indices, S64) if type_of(indices) is BOOL else indices


def _moved_inside(indices: Any, extent: Any, mode: Any, name: str) -> Any:
    indices = _numbers(indices, name)
    if checker(name).choice("mode", mode, ("raise", "wrap", "clip")) == "raise":
        return indices
    indices = cast(indices, S64)
    return indices % extent if mode == "wrap" else np.maximum(np.minimum(indices, extent - 1), 0)


def _cycled(values: Any, count: Dim) -> Any:
    """A vector that broadcasts to `count` elements: the values, over and over."""
    values = flattened(values)
    return values if values.size in (1, count) else take(values, iota(count, dtype=S64), mode="wrap")


def unraveled(flat: Any, shape: Shape) -> tuple[Any, ...]:
    """Only the first index can be out of range, and it is negative where `flat` is."""
    found: list[Any] = []
    for extent in shape[:0:-1]:
        flat = cast(flat, S64)
        flat, found = flat // extent, [flat % extent, *found]
    return flat, *found


@implements(np.take)
def take(a: Any, indices: Any, axis: Any = None, *, mode: Any = "raise") -> Any:
    a = array(a)
    a = flattened(a) if axis is None or not a.ndim else a
    axis = axis_of(axis or 0, a.ndim, "take")
    return gather(a, _moved_inside(indices, a.shape[axis], mode, "take"), axis)


@implements(np.put)
def put(a: Any, ind: Any, v: Any, mode: Any = "raise") -> None:
    a = _target(a, "put")
    a, v = a if a.ndim else a[None], cast(v, type_of(a))
    flat = flattened(_moved_inside(ind, a.size, mode, "put"))
    if v.size != 0:
        write(a, unraveled(flat, a.shape), _cycled(v, flat.size))


def along_axis(arr: Any, indices: Any, axis: Any, name: str) -> Picked:
    indices, axis = array(integers(indices, name)), axis_of(axis, arr.ndim, name)
    if indices.ndim != arr.ndim:
        raise invalid(f"{name}: indices", f"as many axes as the array's {arr.ndim}", indices.shape)
    return Picked(arr, (indices,), tuple(None if each == axis else each for each in range(arr.ndim)))


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Any:
    arr = flattened(array(arr)) if axis is None else array(arr)
    return along_axis(arr, indices, axis or 0, "take_along_axis").read()


@implements(np.put_along_axis)
def put_along_axis(arr: Any, indices: Any, values: Any, axis: Any) -> None:
    arr = _target(arr, "put_along_axis")
    if axis is None:
        [flat] = along_axis(flattened(arr), indices, 0, "put_along_axis").indices
        write(arr if arr.ndim else arr[None], unraveled(flat, arr.shape), values)
    else:
        along_axis(arr, indices, axis, "put_along_axis").write(values)


@implements(np.putmask)
def putmask(a: Any, mask: Any, values: Any) -> None:
    a = _target(a, "putmask")
    mask, values = cast(mask, BOOL).reshape(a.shape), cast(values, type_of(a))
    if values.size != 0:
        values = _cycled(values, a.size) if values.shape != a.shape else values
        write_where(a, mask, values.reshape(() if values.size == 1 else a.shape))


@implements(np.copyto)
def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    dst, ask = _target(dst, "copyto"), checker("copyto")
    ask.choice("casting", casting, ("no", "equiv", "safe", "same_kind", "unsafe"))
    given = (common_type(src, dst) if is_weak(src) else type_of(src)).numpy
    if not np.can_cast(given, dst.dtype, casting):
        raise ask.error("src", f"a type that casts to {dst.dtype} by the rule {casting!r}", given)
    if where is True:
        dst[...] = cast(src, type_of(dst))
    elif type_of(where) is not BOOL:
        raise ask.error("where", "booleans", type_of(where))
    else:
        write_where(dst, array(where), src)


@implements(np.fill_diagonal)
def fill_diagonal(a: Any, val: Any) -> None:
    a, ask = _target(a, "fill_diagonal"), checker("fill_diagonal")
    if a.ndim < 2:
        raise ask.error("a", "at least two axes", a.shape)
    if a.ndim > 2:
        ask.shape("a", a.shape, a.shape[:1] * a.ndim, "axes of one size")
    count, val = minimum(*a.shape[:2]), cast(val, type_of(a))
    if val.size != 0:
        write(a, (iota(count),) * a.ndim, _cycled(val, count))


@implements(np.choose)
def choose(a: Any, choices: Any, *, mode: Any = "raise") -> Any:
    result, *others = promoted(*choices)
    a = _moved_inside(a, 1 + len(others), mode, "choose")
    if mode == "raise":
        message = f"choose: a: expected each from 0 to {len(others)}, got one outside"
        a = guarded(a, (a < 0) | (a > len(others)), message)
    for number, choice in enumerate(others or [result], 1):
        result = np.where(a == number, choice, result)
    return result


@implements(np.ix_)
def ix_(*args: Any) -> tuple[Any, ...]:
    given = [integers(each, "ix_") for each in args]
    if any(each.ndim != 1 for each in given):
        raise invalid("ix_: args", "vectors", [each.shape for each in given])
    vectors = (np.nonzero(each)[0] if each.dtype == bool else each for each in given)
    return tuple(along(vector, axis, len(args)) for axis, vector in enumerate(vectors))


def at(ufunc: np.ufunc, a: Any, indices: Any, b: Any) -> None:
    a, b = _target(a, f"{ufunc.__name__}.at"), array(b)
    b = cast(b, loop_types(ufunc, [a, b])[1])
    view, arrays, _ = parsed = parse(a, indices if isinstance(indices, tuple) else (indices,))
    (parsed if arrays else parse(view[None], [array(0)])).picked().write(b, _AT[ufunc])


for _ufunc in _AT:
    implements((_ufunc, "at"))(functools.partial(at, _ufunc))


@implements(np.bincount)
def bincount(x: Any, weights: Any = None, minlength: Any = 0) -> Any:
    """A `minlength` above 0 is the result's length, so a value beyond it is an error."""
    x, ask = _numbers(x, "bincount"), checker("bincount")
    [length] = ask.sizes("minlength", [current_trace().bound(minlength)])
    if x.ndim != 1:
        raise ask.error("x", "a vector", x.shape)
    if weights is not None:
        ask.shape("weights", (weights := cast(weights, F64)).shape, x.shape, f"the shape of x, {x.shape}")
    most: Any = length if length != 0 else maximum(x.size, MOST_BINS)
    message = f"bincount: x: expected each from 0 to n - 1, where n = {most} unless minlength says otherwise"
    x = guarded(x, (x < 0) | (x >= most), message)
    zeros = np.broadcast_to(array(0 if weights is None else 0.0), (most,))
    counts = (zeros if length != 0 else zeros[: np.max(cast(x, S64), initial=-1) + 1]).copy()
    at(np.add, counts, x, 1 if weights is None else weights)
    return counts
