"""Views, and the operators that only move elements. Where torch clamps a run-time bound, it guards the outcome."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import tilewright.api.operations as tw
from tilewright.api import backward
from tilewright.api.movement import broadcast_to, concat, gather_elements, iota, pad, scatter_elements, shuffle
from tilewright.compiler.traced import Traced
from tilewright.core.desc import Desc
from tilewright.core.dims import Dim, evaluate, product
from tilewright.core.dtypes import BOOL, S32, S64
from tilewright.torch.operators.rule import RULES, Call, along, cast, need, rule, type_of


@rule("view.default _unsafe_view _reshape_alias squeeze unsqueeze alias detach lift_fresh")
def _reshape(call: Call, x: Any, *_: Any) -> Any:
    return reshaped(x, call.shape)


def reshaped(x: Any, shape: Sequence[Dim]) -> Any:
    return x if x.shape == tuple(shape) else x.reshape(shape)


@rule("expand")
def _expand(call: Call, x: Any, *_: Any, **__: Any) -> Any:
    is_same = evaluate(x.size) == evaluate(product(call.shape)) != 0
    return reshaped(x, call.shape) if is_same else broadcast_to(x, call.shape)


@rule("permute")
def _permute(call: Call, x: Any, axes: Sequence[int]) -> Any:
    return x.transpose(axes)


@rule("t transpose")
def _transpose(call: Call, x: Any, first: int = 0, second: int = -1) -> Any:
    axes = list(range(x.ndim))
    if axes:
        axes[first], axes[second] = axes[second], axes[first]
    return x.transpose(axes)


def _position(position: Any, extent: Dim) -> Dim:
    need(not isinstance(position, Traced), "a position that follows from sizes")
    counted: Dim = position + extent if evaluate(position) < 0 else position
    return counted


def _span(start: Any, length: Dim, step: Any, extent: Dim) -> slice:
    need(isinstance(step, int), "a fixed step")
    first = _position(0 if start is None else start, extent)
    first = 0 if evaluate(first) < 0 else extent if evaluate(first) > evaluate(extent) else first
    return slice(0, 0) if length == 0 else slice(first, first + (length - 1) * step + 1, step)


@rule("slice")
def _slice(call: Call, x: Any, axis: int = 0, start: Any = None, _: Any = None, step: Any = 1) -> Any:
    if call.shape == x.shape:
        return x
    return x[along(axis, _span(start, call.shape[axis], step, x.shape[axis]), x.ndim)]


@rule("select")
def _select(call: Call, x: Any, axis: int, position: Any) -> Any:
    return x[along(axis, _position(position, x.shape[axis]), x.ndim)]


@rule("split split_with_sizes unsafe_split")
def _split(call: Call, x: Any, _: Any, axis: int = 0) -> Any:
    ends = itertools.accumulate(call.shape_of(number)[axis] for number in range(len(call.results)))
    return [x[along(axis, slice(*bounds), x.ndim)] for bounds in itertools.pairwise([0, *ends])]


@rule("unbind")
def _unbind(call: Call, x: Any, axis: int = 0) -> Any:
    return [_select(call, x, axis, position) for position in range(len(call.results))]


def _overwritten(call: Call, x: Any, axis: int, entry: Any, part: Any) -> Any:
    result = broadcast_to(x, call.shape, dtype=call.dtype)
    result[along(axis, entry, result.ndim)] = cast(part, call.dtype)
    return result


@rule("slice_scatter")
def _slice_scatter(
    call: Call, x: Any, part: Any, axis: int = 0, start: Any = None, _: Any = None, step: Any = 1
) -> Any:
    if part.shape == call.shape:
        return cast(part, call.dtype)
    return _overwritten(call, x, axis, _span(start, part.shape[axis], step, call.shape[axis]), part)


@rule("select_scatter")
def _select_scatter(call: Call, x: Any, part: Any, axis: int, position: Any) -> Any:
    return _overwritten(call, x, axis, _position(position, call.shape[axis]), part)


@rule("slice_backward")
def _slice_backward(call: Call, diff: Any, _: Any, *place: Any) -> Any:
    return _slice_scatter(call, 0, diff, *place)


@rule("select_backward")
def _select_backward(call: Call, diff: Any, _: Any, *place: Any) -> Any:
    return _select_scatter(call, 0, diff, *place)


@rule("cat")
def _cat(call: Call, parts: Sequence[Any], axis: int = 0) -> Any:
    kept = [cast(part, call.dtype) for part in parts if part.shape != (0,)]  # torch lets those go with any rank
    return kept[0] if len(kept) == 1 else concat(kept, axis)


@rule("stack")
def _stack(call: Call, parts: Sequence[Any], axis: int = 0) -> Any:
    return _cat(call, [part[along(axis, None, part.ndim + 1)] for part in parts], axis)


@rule("repeat")
def _repeat(call: Call, x: Any, counts: Sequence[Dim]) -> Any:
    sizes = [1] * (len(counts) - x.ndim) + [*x.shape]
    spread = x.reshape([n for size in sizes for n in (1, size)])
    return broadcast_to(spread, [n for pair in zip(counts, sizes) for n in pair]).reshape(call.shape)


@rule("flip")
def _flip(call: Call, x: Any, axes: Sequence[int]) -> Any:
    for axis in axes if x.ndim else ():
        x = x[along(axis, slice(None, None, -1), x.ndim)]
    return tw.reorder(x)


@rule("roll")
def _roll(call: Call, x: Any, shifts: Sequence[Dim], axes: Sequence[int] = ()) -> Any:
    x = x if axes else x.reshape(x.size)
    for shift, axis in zip(shifts, axes or [0]):
        need(x.shape[axis] != 0 and not isinstance(shift, Traced), "a shift that follows from sizes")
        cut = -shift - -shift // x.shape[axis] * x.shape[axis]
        x = concat([x[along(axis, part, x.ndim)] for part in (slice(cut, None), slice(0, cut))], axis)
    return reshaped(x, call.shape)


@rule("channel_shuffle")
def _channel_shuffle(call: Call, x: Any, groups: int) -> Any:
    return shuffle(x, groups)


def _pad(call: Call, x: Any, amounts: Sequence[Dim], value: float = 0, *, mode: str) -> Any:
    pairs = [*zip(amounts[::2], amounts[1::2])][::-1]
    need(call.dtype.is_float or (isinstance(value, int | float) and value % 1 == 0), "whole numbers around integers")
    return pad(x, [(0, 0)] * (x.ndim - len(pairs)) + pairs, mode, value)


RULES["constant_pad_nd"] = functools.partial(_pad, mode="constant")
RULES |= {f"reflection_pad{n}d": functools.partial(_pad, mode="reflect") for n in (1, 2, 3)}
RULES |= {f"replication_pad{n}d": functools.partial(_pad, mode="edge") for n in (1, 2, 3)}


def _from_start(indices: Any, extent: Dim) -> Any:
    """For the operators that refuse a negative index, which ours would count from the end."""
    return tw.select(indices < 0, extent, indices, dtype=S64)


@rule("embedding")
def _embedding(call: Call, table: Any, indices: Any, *_: Any) -> Any:
    return tw.gather(table, _from_start(indices, table.shape[0]))


@rule("embedding_dense_backward")
def _embedding_backward(call: Call, diff: Any, indices: Any, _: Dim, padding: Dim, by_frequency: bool) -> Any:
    need(not by_frequency, "scale_grad_by_freq=False")
    diff = diff if padding == -1 else tw.select((indices != padding)[..., None], diff, 0)
    return backward.gather(diff, Desc(call.shape, call.dtype), indices)[0]


@rule("index_select")
def _index_select(call: Call, x: Any, axis: int, indices: Any) -> Any:
    need(x.ndim > 0, "a tensor with axes")
    return reshaped(tw.gather(x, _from_start(indices, x.shape[axis]), axis), call.shape)


@rule("gather")
def _gather(call: Call, x: Any, axis: int, indices: Any, **_: Any) -> Any:
    need(x.ndim > 0, "a tensor with axes")
    return gather_elements(x, _from_start(indices, x.shape[axis]), axis)


@rule("scatter.src scatter.value")
def _scatter(call: Call, x: Any, axis: int, indices: Any, updates: Any, algorithm: str = "set") -> Any:
    need(x.ndim == indices.ndim > 0, "a tensor with axes")
    if getattr(updates, "ndim", 0):
        updates = updates[tuple(slice(0, size) for size in indices.shape)]
    else:
        need(call.dtype.is_float or isinstance(updates, int), "whole numbers among integers")
        updates = broadcast_to(updates, indices.shape, dtype=call.dtype)
    return scatter_elements(x, _from_start(indices, x.shape[axis]), updates, axis, algorithm)


@rule("scatter_add")
def _scatter_add(call: Call, *arguments: Any) -> Any:
    need(call.dtype.is_float or call.dtype is S64, "floats and int64")
    return _scatter(call, *arguments, algorithm="add")  # type: ignore[misc]


@rule("index.Tensor _unsafe_index")
def _index(call: Call, x: Any, entries: Sequence[Any]) -> Any:
    axes = [axis for axis, entry in enumerate(entries) if entry is not None]
    need(all(type_of(entries[axis]) in (S32, S64) for axis in axes), "indexing by integers")
    if len(axes) == 1:
        return tw.gather(x, entries[axes[0]], axes[0])
    # The indexed axes become one: in their place if they are neighbours, and otherwise in front.
    place = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    others, flat = [axis for axis in range(x.ndim) if axis not in axes], 0
    for axis in axes:
        checked = tw.gather(iota(x.shape[axis], dtype=S64), entries[axis])
        flat = checked if axis == axes[0] else checked + flat * x.shape[axis]
    shape = [x.shape[axis] for axis in others]
    shape.insert(place, product(x.shape[axis] for axis in axes))
    return tw.gather(x.transpose(*others[:place], *axes, *others[place:]).reshape(shape), flat, place)


@rule("nll_loss_backward nll_loss2d_backward")
def _nll_loss_backward(
    call: Call, diff: Any, x: Any, target: Any, weights: Any, reduction: int, ignored: Dim, total: Any
) -> Any:
    axis, counts = min(1, x.ndim - 1), target != ignored
    diff = diff / total if reduction == 1 else diff
    if weights is not None:
        diff = diff * tw.gather(weights, tw.select(counts, target, 0))
    column = along(axis, None, x.ndim)
    is_target = tw.binary(iota(x.shape, axis), target[column], "eq", dtype=BOOL)
    return tw.select(is_target, tw.select(counts, -diff, 0)[column], 0, dtype=call.dtype)
