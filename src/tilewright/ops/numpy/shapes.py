"""NumPy's functions that give views, or only tell of an array's shape and type."""

import functools
import itertools
from typing import Any

import numpy as np

from tilewright.api.submit import submit
from tilewright.compiler.tracing.traced import Traced
from tilewright.core.dims import Dim, Shape, Symbolic, maximum, product
from tilewright.core.errors import Unsupported, invalid
from tilewright.ops import shapes
from tilewright.ops.numpy.operands import array, axes_of, axis_of, is_weak, traced
from tilewright.ops.numpy.registry import implements
from tilewright.ops.numpy.sizes import checker, integer_of, least, listed, shape_of
from tilewright.primitives.movement.strided import Diagonal, Expand, SlidingWindows
from tilewright.primitives.movement.views import Ravel

_ALL, _BACKWARDS = slice(None), slice(None, None, -1)


@implements(np.shape)
def _shape(a: Any) -> Any:
    return a.shape


@implements(np.ndim)
def _ndim(a: Any) -> Any:
    return a.ndim


@implements(np.size)
def _size(a: Any, axis: Any = None) -> Dim:
    return product(a.shape[each] for each in axes_of(axis, a.ndim, "size"))


@implements(np.result_type)
def _result_type(*arrays_and_dtypes: Any) -> Any:
    def described(x: Any) -> Any:
        if not isinstance(x, Traced | Symbolic):
            return x
        return traced(x).dtype.type().item() if is_weak(x) else traced(x).dtype

    return np.result_type(*map(described, arrays_and_dtypes))


def _is_column_major(order: Any, name: str) -> bool:
    if order not in ("C", "F", None):
        raise Unsupported(f'{name}: order: only "C" and "F" are supported, since traced values have no layout yet')
    return bool(order == "F")


@implements(np.reshape)
def _reshape(a: Any, shape: Any, order: Any = "C", *, copy: Any = None) -> Any:
    if copy is False:
        raise Unsupported("reshape: copy=False is not supported, since traced values have no layout yet")
    a, sizes = a.astype(a.dtype) if copy else a, listed(shape)
    return a.T.reshape(sizes[::-1]).T if _is_column_major(order, "reshape") else a.reshape(sizes)


@implements(np.ravel)
def _ravel(a: Any, order: Any = "C") -> Any:
    return submit(Ravel(a.T if _is_column_major(order, "ravel") else a, (a.size,)), {})


@implements(np.transpose)
def _transpose(a: Any, axes: Any = None) -> Any:
    return a.transpose(axes)


@implements(np.swapaxes)
def _swapaxes(a: Any, axis1: int, axis2: int) -> Any:
    return shapes.swapped(a, *(axis_of(axis, a.ndim, "swapaxes") for axis in (axis1, axis2)))


@implements(np.matrix_transpose, np.linalg.matrix_transpose)
def _matrix_transpose(x: Any) -> Any:
    return shapes.swapped(with_matrices(x, "matrix_transpose"))


def with_matrices(x: Any, name: str) -> Any:
    if x.ndim < 2:
        raise invalid(f"{name}: operand", "at least two axes", x.shape)
    return x


@implements(np.moveaxis)
def moveaxis(a: Any, source: Any, destination: Any) -> Any:
    moved, places = (axes_of(axes, a.ndim, "moveaxis") for axes in (source, destination))
    if len(moved) != len(places):
        raise invalid("moveaxis: destination", f"as many axes as source, {source}", destination)
    order = [axis for axis in range(a.ndim) if axis not in moved]
    for place, axis in sorted(zip(places, moved)):
        order.insert(place, axis)
    return shapes.permuted(a, order)


@implements(np.expand_dims)
def expand_dims(a: Any, axis: Any) -> Any:
    rank = a.ndim + len(listed(axis))
    new = axes_of(listed(axis), rank, "expand_dims")
    return a[tuple(None if each in new else _ALL for each in range(rank))]


@implements(np.squeeze)
def _squeeze(a: Any, axis: Any = None) -> Any:
    ask, gone = checker("squeeze"), axes_of(axis, a.ndim, "squeeze")
    for size in (a.shape[each] for each in gone):
        if axis is not None:
            ask.equal(size, 1, "axis", f"axes of size 1 in {a.shape}", axis)
        elif isinstance(size, Symbolic):  # the result's rank must not depend on the call
            ask.at_most(1, maximum(size - 1, 1 - size), "axis", f"the axes to drop, since {size} is 1", axis)
    gone = tuple(each for each in gone if axis is not None or a.shape[each] == 1)
    return a[*(0 if each in gone else _ALL for each in range(a.ndim)), ...]


_NEW_AXES = {(0, 1): (0,), (0, 2): (0, 1), (0, 3): (0, 1, 2), (1, 2): (0,), (1, 3): (0, 2), (2, 3): (2,)}


def at_least(rank: int, x: Any) -> Any:
    """With that many axes or more, as `np.atleast_2d` and its like add them."""
    x = array(x)
    return x if x.ndim >= rank else expand_dims(x, _NEW_AXES[x.ndim, rank])


def _each_at_least(rank: int, *arrays: Any) -> Any:
    results = tuple(at_least(rank, x) for x in arrays)
    return results[0] if len(results) == 1 else results


for _rank, _original in enumerate((np.atleast_1d, np.atleast_2d, np.atleast_3d), 1):
    implements(_original)(functools.partial(_each_at_least, _rank))


@implements(np.broadcast_to)
def broadcast_to(array: Any, shape: Any) -> Any:
    return submit(Expand(array, shape_of(shape, "broadcast_to: shape")), {})


@implements(np.broadcast_arrays)
def broadcast_arrays(*args: Any) -> tuple[Any, ...]:
    arrays = [*map(array, args)]
    shape: Shape = ()
    for x in arrays:
        shape = checker("broadcast_arrays").broadcast("args", x.shape, shape)
    return tuple(x if x.shape == shape else broadcast_to(x, shape) for x in arrays)


@implements(np.flip)
def flip(m: Any, axis: Any = None) -> Any:
    axes = axes_of(axis, m.ndim, "flip")
    return m[tuple(_BACKWARDS if each in axes else _ALL for each in range(m.ndim))]


implements(np.flipud)(lambda m: flip(m, 0))
implements(np.fliplr)(lambda m: flip(m, 1))


@implements(np.rot90)
def _rot90(m: Any, k: int = 1, axes: Any = (0, 1)) -> Any:
    turns, plane = checker("rot90").integer("k", k) % 4, axes_of(axes, m.ndim, "rot90")
    if len(plane) != 2:
        raise invalid("rot90: axes", "two axes", axes)
    flipped = flip(m, [(), plane[1], plane, plane[0]][turns])
    return shapes.swapped(flipped, *plane) if turns % 2 else flipped


def sliced(x: Any, axis: int, start: Any, stop: Any) -> Any:
    """With bounds as NumPy takes them, which may lie outside."""
    return x[(*[_ALL] * axis, slice(start, stop))]


@implements(np.array_split)
def _array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    ary, axis = array(ary), axis_of(axis, np.ndim(ary), "split")
    if _are_positions(indices_or_sections):
        return [sliced(ary, axis, *span) for span in itertools.pairwise([None, *indices_or_sections, None])]
    count = checker("split").integer("indices_or_sections", indices_or_sections, 1)
    return shapes.split(ary, axis, ((ary.shape[axis] + later) // count for later in reversed(range(count))))


@implements(np.split)
def _split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    if _are_positions(indices_or_sections):
        return _array_split(ary, indices_or_sections, axis)
    ask, axis = checker("split"), axis_of(axis, np.ndim(ary), "split")
    count, extent = ask.integer("indices_or_sections", indices_or_sections, 1), ary.shape[axis]
    ask.equal(extent % count, 0, "indices_or_sections", f"a divisor of the axis's {extent}", count)
    return shapes.split(ary, axis, [extent // count] * count)


def _are_positions(given: Any) -> bool:
    return isinstance(given, list | tuple | range) or getattr(given, "ndim", 0) > 0


implements(np.vsplit)(lambda ary, indices_or_sections: _split(with_matrices(ary, "vsplit"), indices_or_sections))
implements(np.hsplit)(lambda ary, indices_or_sections: _split(ary, indices_or_sections, int(ary.ndim > 1)))
implements(np.dsplit)(lambda ary, indices_or_sections: _split(ary, indices_or_sections, 2))


@implements(np.unstack)
def _unstack(x: Any, *, axis: int = 0) -> tuple[Any, ...]:
    return tuple(moveaxis(x, axis, 0))


@implements(np.diagonal)
def diagonal(a: Any, offset: Any = 0, axis1: int = 0, axis2: int = 1) -> Any:
    a, offset = moveaxis(with_matrices(a, "diagonal"), (axis1, axis2), (-2, -1)), integer_of(offset, "diagonal: offset")
    skipped = (least(extent, maximum(count, 0)) for extent, count in zip(a.shape[-2:], (-offset, offset)))
    starts = dict(zip((-2, -1), skipped))
    length = least(*(a.shape[axis] - start for axis, start in starts.items()))
    for axis, start in starts.items():
        a = a if length == a.shape[axis] else shapes.indexed(a, axis, slice(start, start + length))
    return submit(Diagonal(a), {})


implements(np.linalg.diagonal)(lambda x, *, offset=0: diagonal(x, offset, -2, -1))


@implements(np.lib.stride_tricks.sliding_window_view)
def sliding_window_view(x: Any, window_shape: Any, axis: Any = None) -> Any:
    lengths = shape_of(window_shape, "sliding_window_view: window_shape")
    axes = [axis_of(each, x.ndim, "sliding_window_view") for each in (range(x.ndim) if axis is None else listed(axis))]
    if len(axes) != len(lengths):
        raise invalid("sliding_window_view: window_shape", f"a length for each of {len(axes)} axes", window_shape)
    for each, length in zip(axes, lengths):
        x = submit(SlidingWindows(x, each, length), {})
    return x
