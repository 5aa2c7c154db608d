"""NumPy's functions that make a new array. Those with no array among their operands come here through `like=`."""

import functools
from typing import Any

import numpy as np

from tilewright.api import movement, operations
from tilewright.compiler.tracing.traced import Traced
from tilewright.core.desc import Desc
from tilewright.core.dims import Dim, Shape, Symbolic, ceil_div, extremes, is_integer, maximum
from tilewright.core.dtypes import F64, S32, S64
from tilewright.core.errors import Unsupported, invalid
from tilewright.ops.numpy.operands import array, cast, common_type, recorded, type_of
from tilewright.ops.numpy.registry import implements
from tilewright.ops.numpy.shapes import diagonal
from tilewright.ops.numpy.sizes import checker, integer_of, is_size, shape_of, size_of
from tilewright.ops.shapes import along, flattened
from tilewright.ops.tracing import current_trace
from tilewright.primitives.elementwise.reorder import Reorder

_NEAR = 2**30  # an offset below it leaves an index in 32 bits


@implements(np.copy)
def copy(a: Any, order: Any = "K") -> Any:
    x = array(a)
    step = {"C": 1, "F": -1}.get(checker("copy").choice("order", order or "K", ("C", "F", "A", "K")))
    desc = Desc.dense(x._value.shape, type_of(x), range(x.ndim)[::step]) if step else None
    return recorded(Reorder(x, desc), type_of(x))


@implements(np.astype)
def _astype(x: Any, dtype: Any, *, copy: bool = True) -> Any:
    return x.astype(dtype, copy=copy)


@implements(np.asarray, np.asanyarray)
def _asarray(a: Any, dtype: Any = None, order: Any = None, *, copy: Any = None) -> Any:
    if order in ("C", "F") and not copy:
        raise Unsupported("asarray: order: whether it copies depends on a layout that is not chosen yet; use np.copy")
    x = array(a) if dtype is None else cast(a, dtype)
    if copy is False and x is not a:
        raise invalid("asarray: copy", "None or True, since the result is a new array", copy)
    return np.copy(x, order) if copy or not isinstance(a, Traced | np.ndarray) else x


@implements(np.array)
def _array(object: Any, dtype: Any = None, *, copy: Any = True, order: Any = "K", ndmin: int = 0) -> Any:
    x = _asarray(object, dtype, order, copy=copy)
    return x[(None,) * (ndmin - x.ndim)] if ndmin > x.ndim else x


@implements(np.full)
def full(shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C") -> Any:
    fill = array(fill_value) if dtype is None else cast(fill_value, dtype)
    result = movement.broadcast_to(fill, shape_of(shape, "full: shape"))
    return copy(result, order) if order == "F" else result


@implements(np.full_like)
def _full_like(a: Any, fill_value: Any, dtype: Any = None, order: Any = "K", *, shape: Any = None) -> Any:
    result = full(a.shape if shape is None else shape, fill_value, a.dtype if dtype is None else dtype, order)
    if order in ("K", "A") and result.ndim == a.ndim:
        current_trace().reshapes.prototypes[result._value] = a._value
    return result


def _filled(value: int, shape: Any, dtype: Any = None, order: Any = "C") -> Any:
    return full(shape, value, F64 if dtype is None else dtype, order)


def _filled_like(value: int, a: Any, dtype: Any = None, order: Any = "K", *, shape: Any = None) -> Any:
    return _full_like(a, value, dtype, order, shape=shape)


implements(np.zeros, np.empty)(functools.partial(_filled, 0))
implements(np.ones)(functools.partial(_filled, 1))
implements(np.zeros_like, np.empty_like)(functools.partial(_filled_like, 0))
implements(np.ones_like)(functools.partial(_filled_like, 1))


def ramp(count: Dim, start: Any, step: Any, dtype: Any) -> Any:
    """`start + i * step` for each `i` below `count`, worked out in `dtype`."""
    values = movement.iota(count, dtype=dtype)
    values = values if is_integer(step) and step == 1 else values * step
    return values if is_integer(start) and start == 0 else values + start


def count_of_steps(start: Dim, stop: Dim, step: int) -> Dim:
    """The length of `range(start, stop, step)`."""
    count: Dim = ceil_div(stop - start if step > 0 else start - stop, abs(step))
    return count if extremes(count)[0] >= 0 else maximum(count, 0)


@implements(np.arange)
def _arange(start: Any = 0, stop: Any = None, step: Any = None, dtype: Any = None) -> Any:
    given = *((0, start) if stop is None else (start, stop)), 1 if step is None else step
    if not isinstance(given[2], Traced | Symbolic) and given[2] == 0:
        raise invalid("arange: step", "a number other than 0", step)
    if not any(isinstance(x, Traced | Symbolic) for x in given):
        return copy(np.arange(*given, dtype=dtype))
    whole = [int(x) if isinstance(x, float | np.floating) and x % 1 == 0 else x for x in given]
    first, last = integer_of(whole[0], "arange: start"), integer_of(whole[1], "arange: stop")
    stride = checker("arange").integer("step", whole[2])
    values = ramp(count_of_steps(first, last, stride), first, stride, S64)
    return cast(values, dtype if dtype is not None else S64 if all(map(is_size, given)) else F64)


@implements(np.linspace)
def _linspace(start: Any, stop: Any, num: Any = 50, endpoint: bool = True, *, dtype: Any = None) -> Any:
    count, common = size_of(num, "linspace: num"), common_type(start, stop, 1.0)
    first, last = cast(start, common), cast(stop, common)
    positions = along(movement.iota(count, dtype=S64), 0, 1 + max(first.ndim, last.ndim))
    steps = maximum(count - 1 if endpoint else count, 1)
    values = cast(positions, common) * ((last - first) / steps) + first
    values = operations.select(positions == steps, last, values)
    return values if dtype is None else cast(np.floor(values) if np.issubdtype(dtype, np.integer) else values, dtype)


def diagonal_and_columns(shape: Shape, offset: Any) -> tuple[Any, Any]:
    """Of a matrix: the column at which a diagonal meets each row, and the columns."""
    (rows, columns), is_near = shape, is_integer(offset) and abs(offset) < _NEAR
    offset = max(min(int(offset), 2**62), -(2**62)) if is_integer(offset) else offset
    return movement.iota((rows, 1), 0, dtype=S32 if is_near else S64) + offset, movement.iota((1, columns), 1)


def _matrix(name: str, rows: Any, columns: Any, offset: Any) -> tuple[Any, Any]:
    return diagonal_and_columns(shape_of((rows, rows if columns is None else columns), f"{name}: size"), offset)


@implements(np.eye)
def eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Any:
    line, columns = _matrix("eye", N, M, k)
    return cast(columns == line, F64 if dtype is None else dtype)


implements(np.identity)(lambda n, dtype=None: eye(n, dtype=dtype))


@implements(np.tri)
def _tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Any:
    line, columns = _matrix("tri", N, M, k)
    return cast(columns <= line, F64 if dtype is None else dtype)


def triangle(m: Any, k: Any = 0, *, is_upper: bool) -> Any:
    if not m.ndim:
        raise invalid(f"{'triu' if is_upper else 'tril'}: m", "at least one axis", m.shape)
    line, columns = diagonal_and_columns((m.shape * 2)[-2:], k)  # a vector is each row of a square
    return operations.select(columns >= line if is_upper else columns <= line, m, 0)


implements(np.tril)(lambda m, k=0: triangle(m, k, is_upper=False))
implements(np.triu)(lambda m, k=0: triangle(m, k, is_upper=True))


@implements(np.diag)
def _diag(v: Any, k: Any = 0) -> Any:
    if v.ndim not in (1, 2):
        raise invalid("diag: v", "one axis or two", v.shape)
    if v.ndim == 2:
        return diagonal(v, k)
    offset = integer_of(k, "diag: k")
    row = v if offset == 0 else movement.pad(v, [(maximum(offset, 0), maximum(-offset, 0))])
    line, columns = diagonal_and_columns(row.shape * 2, offset)
    return operations.select(columns == line, row, 0)


implements(np.diagflat)(lambda v, k=0: _diag(flattened(v), k))
