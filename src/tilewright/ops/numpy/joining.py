"""NumPy's functions that join, pad and repeat arrays. Each result has memory of its own."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.api import movement, operations
from tilewright.compiler.tracing.traced import Traced
from tilewright.core.dims import Dim, maximum
from tilewright.core.errors import Unsupported, invalid
from tilewright.core.tree import leaves, map_leaves
from tilewright.ops.numpy.creation import copy
from tilewright.ops.numpy.operands import array, axis_of, cast, promoted, traced
from tilewright.ops.numpy.registry import implements
from tilewright.ops.numpy.shapes import at_least, broadcast_arrays, broadcast_to, expand_dims, moveaxis
from tilewright.ops.numpy.sizes import checker, integer_of, is_size, listed, shape_of, size_of
from tilewright.ops.shapes import along, flattened, indexed, reshaped
from tilewright.primitives.base.indices import replaced
from tilewright.primitives.movement.pad import MODES


@implements(np.concatenate)
def concatenate(arrays: Any, axis: Any = 0, *, dtype: Any = None, casting: Any = "same_kind") -> Any:
    parts = [traced(x, "concatenate") for x in arrays]
    joined = promoted(*parts) if dtype is None else [cast(x, dtype) for x in parts]
    for given, part in zip(parts, joined):
        if (dtype is not None or casting != "same_kind") and not np.can_cast(given.dtype, part.dtype, casting):
            raise invalid("concatenate: arrays", f"types that cast to {part.dtype} by {casting!r}", given.dtype)
    return movement.concat([*map(flattened, joined)], 0) if axis is None else movement.concat(joined, axis)


@implements(np.stack)
def stack(arrays: Any, axis: int = 0, *, dtype: Any = None, casting: Any = "same_kind") -> Any:
    parts = [array(x, "stack") for x in arrays]
    for number, part in enumerate(parts):
        checker("stack").shape(f"arrays[{number}]", part.shape, parts[0].shape, f"shape {parts[0].shape}")
    axis = axis_of(axis, parts[0].ndim + 1, "stack")
    return concatenate([expand_dims(part, axis) for part in parts], axis, dtype=dtype, casting=casting)


@implements(np.vstack)
def _vstack(tup: Any, **keywords: Any) -> Any:
    return concatenate([at_least(2, x) for x in tup], 0, **keywords)


@implements(np.hstack)
def _hstack(tup: Any, **keywords: Any) -> Any:
    parts = [at_least(1, x) for x in tup]
    return concatenate(parts, int(parts[0].ndim > 1), **keywords)


@implements(np.dstack)
def _dstack(tup: Any) -> Any:
    return concatenate([at_least(3, x) for x in tup], 2)


@implements(np.column_stack)
def _column_stack(tup: Any) -> Any:
    return concatenate([x if x.ndim > 1 else along(x, 0, 2) for x in map(array, tup)], 1)


@implements(np.append)
def _append(arr: Any, values: Any, axis: Any = None) -> Any:
    return concatenate([array(arr), array(values)], axis)


@implements(np.block)
def _block(arrays: Any) -> Any:
    def depth(item: Any) -> int:
        depths = {*map(depth, item)} if isinstance(item, list) else {-1}
        if len(depths) != 1 or isinstance(item, tuple):
            raise invalid("block: arrays", "lists that are not empty, all nested to one depth", item)
        return depths.pop() + 1

    def joined(item: Any, levels: int) -> Any:
        if levels:
            return concatenate([joined(part, levels - 1) for part in item], -levels)
        return reshaped(x := array(item), (1,) * (rank - x.ndim) + x.shape)

    rank = max(levels := depth(arrays), *(traced(x).ndim for x in leaves(arrays).values()))
    return joined(arrays, levels) if levels else copy(arrays)


def _around(x: Any, axis: Any, obj: Any, gap: int, name: str) -> tuple[Any, Any, int]:
    """What lies before a position, what lies `gap` elements after it, and the axis."""
    x = flattened(array(x)) if axis is None else array(x)
    axis, position = axis_of(axis or 0, x.ndim, name), integer_of(obj, f"{name}: obj")
    start = position + x.shape[axis] if isinstance(position, int) and position < 0 else position
    for low, high in ((0, start), (start + gap, x.shape[axis])):
        checker(name).at_most(low, high, "obj", f"a position in an axis of size {x.shape[axis]}", position)
    return indexed(x, axis, slice(0, start)), indexed(x, axis, slice(start + gap, None)), axis


@implements(np.insert)
def _insert(arr: Any, obj: Any, values: Any, axis: Any = None) -> Any:
    before, after, axis = _around(arr, axis, obj, 0, "insert")
    new = cast(values, before.dtype)
    new = moveaxis(reshaped(new, (1,) * (before.ndim - new.ndim) + new.shape), 0, axis)
    return concatenate([before, broadcast_to(new, replaced(before.shape, axis, new.shape[axis])), after], axis)


@implements(np.delete)
def _delete(arr: Any, obj: Any, axis: Any = None) -> Any:
    before, after, axis = _around(arr, axis, obj, 1, "delete")
    return concatenate([before, after], axis)


@implements(np.pad)
def _pad(array: Any, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Any:
    if mode not in MODES:
        raise Unsupported(f"pad: mode: {mode!r} is not supported for traced values, only {', '.join(MODES)}")
    x, widths = cast(array, array.dtype), _widths(pad_width, array.ndim)
    if isinstance(constant_values, int | float | np.generic):
        with np.errstate(all="ignore"):
            return movement.pad(x, widths, mode, np.array(constant_values).astype(x.dtype).item())
    if mode != "constant":
        raise invalid("pad: constant_values", f"none in mode {mode}", constant_values)
    fills = broadcast_to(cast(constant_values, x.dtype), (x.ndim, 2))
    for axis, pair in enumerate(widths):
        before, after = (broadcast_to(fills[axis, end], replaced(x.shape, axis, n)) for end, n in enumerate(pair))
        x = movement.concat([before, x, after], axis)
    return x


def _widths(given: Any, rank: int) -> list[Any]:
    """(before, after) for each axis."""
    if isinstance(given, dict):
        by_axis = {axis_of(axis, rank, "pad"): width for axis, width in given.items()}
        return [_widths(by_axis.get(axis, 0), 1)[0] for axis in range(rank)]

    def sizes(leaf: Any, _: str) -> Any:
        is_array = isinstance(leaf, np.ndarray)
        return map_leaves(sizes, leaf.tolist()) if is_array else size_of(leaf, "pad: pad_width")

    widths = np.array(map_leaves(sizes, given), object)
    if widths.ndim > 2 or widths.size != len(leaves(widths.tolist())) or not _fits(widths.shape, (rank, 2)):
        raise invalid("pad: pad_width", f"a width, a pair, or a pair for each of {rank} axes", given)
    return [*map(tuple, np.broadcast_to(widths, (rank, 2)))]


def _fits(shape: Sequence[int], whole: Sequence[int]) -> bool:
    return all(own in (1, wanted) for own, wanted in zip(shape[::-1], whole[::-1]))


def _repeated(x: Any, counts: Sequence[Dim], of_elements: bool) -> Any:
    """Along each axis: each element that many times, or else the whole."""
    own: list[Dim] = []
    spread: list[Dim] = []
    for extent, count in zip(x.shape, counts, strict=True):
        step = 1 if of_elements else -1
        own += [extent] if count == 1 else [extent, 1][::step]
        spread += [extent] if count == 1 else [extent, count][::step]
    result = movement.broadcast_to(reshaped(x, own), spread)
    return reshaped(result, [extent * count for extent, count in zip(x.shape, counts)])


@implements(np.tile)
def tile(A: Any, reps: Any) -> Any:
    x, counts = array(A), shape_of(reps, "tile: reps")
    x = reshaped(x, (1,) * (len(counts) - x.ndim) + x.shape)
    return _repeated(x, (1,) * (x.ndim - len(counts)) + counts, of_elements=False)


@implements(np.repeat)
def _repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    x = at_least(1, flattened(array(a)) if axis is None else a)
    axis = axis_of(axis or 0, x.ndim, "repeat")
    if isinstance(repeats, Traced) and not is_size(repeats):
        raise Unsupported("repeat: repeats: counts that depend on the data are not supported, as they have no bound")
    counts = shape_of(repeats, "repeat: repeats")
    if len(counts) == 1:
        return _repeated(x, replaced([1] * x.ndim, axis, *counts), of_elements=True)
    checker("repeat").equal(len(counts), x.shape[axis], "repeats", f"one count, or {x.shape[axis]}", repeats)
    return operations.gather(x, np.arange(len(counts)).repeat([*map(int, counts)]), axis)


@implements(np.roll)
def roll(a: Any, shift: Any, axis: Any = None) -> Any:
    x = array(a)
    if axis is None:
        return reshaped(roll(flattened(x), shift, 0), x.shape)
    shifts, axes = listed(shift), [axis_of(each, x.ndim, "roll") for each in listed(axis)]
    shifts, axes = shifts * len(axes) if len(shifts) == 1 else shifts, axes * len(shifts) if len(axes) == 1 else axes
    if len(shifts) != len(axes):
        raise invalid("roll: shift", f"one, or one for each of the axes {axis}", shift)
    for count, each in zip(shifts, axes):
        x = _rolled(x, count, each)
    return x if axes else copy(x)


def _rolled(x: Any, shift: Any, axis: int) -> Any:
    period = maximum(x.shape[axis], 1)
    if isinstance(shift, Traced) and not shift.shape and not is_size(shift):
        return operations.gather(x, (movement.iota(x.shape[axis], dtype="s64") - shift) % period, axis)
    cut = -integer_of(shift, "roll: shift") % period
    return movement.concat([indexed(x, axis, part) for part in (slice(cut, None), slice(0, cut))], axis)


@implements(np.meshgrid)
def _meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> tuple[Any, ...]:
    axes = [*range(len(xi))]
    if checker("meshgrid").choice("indexing", indexing, ("xy", "ij")) == "xy":
        axes[:2] = axes[:2][::-1]
    lines = tuple(along(array(x), axis, len(xi)) for x, axis in zip(xi, axes))
    grids = lines if sparse else broadcast_arrays(*lines)
    return tuple(x.astype(x.dtype) for x in grids) if copy else grids
