"""Views, and the operators that only move elements. Where torch clamps a run-time bound, it guards the outcome."""

import itertools
from collections.abc import Sequence
from typing import Any

import tilewright.api.operations as tw
from tilewright.api.movement import broadcast_to, concat, pad, shuffle
from tilewright.compiler.tracing.traced import Traced
from tilewright.core.dims import Dim, evaluate, product
from tilewright.torch.operators.promotion import cast, fitted
from tilewright.torch.operators.rule import AtenContext, along, need, rule


@rule("view.default _unsafe_view _reshape_alias squeeze unsqueeze alias detach lift_fresh", ignores="size stride dim")
def _reshape(call: AtenContext, x: Any, /) -> Any:
    return reshaped(x, call.shape)


def reshaped(x: Any, shape: Sequence[Dim]) -> Any:
    return x if x.shape == tuple(shape) else x.reshape(shape)


@rule("expand", ignores="size implicit")
def _expand(call: AtenContext, x: Any, /) -> Any:
    is_same = evaluate(x.size) == evaluate(product(call.shape)) != 0
    return reshaped(x, call.shape) if is_same else broadcast_to(x, call.shape)


@rule("permute")
def _permute(call: AtenContext, x: Any, /, dims: Sequence[int]) -> Any:
    return x.transpose(dims)


@rule("t transpose")
def _transpose(call: AtenContext, x: Any, /, dim0: int = 0, dim1: int = -1) -> Any:
    axes = list(range(x.ndim))
    if axes:
        axes[dim0], axes[dim1] = axes[dim1], axes[dim0]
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


@rule("slice", ignores="end")
def _slice(call: AtenContext, x: Any, /, dim: int, start: Any, step: Any) -> Any:
    if call.shape == x.shape:
        return x
    return x[along(dim, _span(start, call.shape[dim], step, x.shape[dim]), x.ndim)]


@rule("select")
def _select(call: AtenContext, x: Any, /, dim: int, index: Any) -> Any:
    return x[along(dim, _position(index, x.shape[dim]), x.ndim)]


@rule("split split_with_sizes unsafe_split", ignores="split_size split_sizes")
def _split(call: AtenContext, x: Any, /, dim: int) -> Any:
    ends = itertools.accumulate(call.shape_of(number)[dim] for number in range(len(call.results)))
    return [x[along(dim, slice(*bounds), x.ndim)] for bounds in itertools.pairwise([0, *ends])]


@rule("unbind")
def _unbind(call: AtenContext, x: Any, /, dim: int) -> Any:
    return [_select(call, x, dim, index) for index in range(len(call.results))]


def _overwritten(call: AtenContext, x: Any, axis: int, entry: Any, part: Any) -> Any:
    result = broadcast_to(x, call.shape, dtype=call.dtype)
    result[along(axis, entry, result.ndim)] = cast(part, call.dtype)
    return result


@rule("slice_scatter")
def _slice_scatter(call: AtenContext, x: Any, part: Any, /, dim: int, start: Any, end: Any, step: Any) -> Any:
    need(not any(isinstance(bound, Traced) for bound in (start, end, step)), "a position that follows from sizes")
    sizes, bounds = [*map(evaluate, call.shape)], (None if n is None else evaluate(n) for n in (start, end, step))
    sizes[dim] = len(range(sizes[dim])[slice(*bounds)])
    need(sizes == [*map(evaluate, part.shape)], "a part that fills its slice")
    if part.shape == call.shape:
        return cast(part, call.dtype)
    return _overwritten(call, x, dim, _span(start, part.shape[dim], step, call.shape[dim]), part)


@rule("select_scatter")
def _select_scatter(call: AtenContext, x: Any, part: Any, /, dim: int, index: Any) -> Any:
    need(part.ndim == len(call.shape) - 1, "a part that fills its slice")
    return _overwritten(call, x, dim, _position(index, call.shape[dim]), part)


@rule("slice_backward", ignores="input_sizes")
def _slice_backward(call: AtenContext, diff: Any, /, dim: int, start: Any, end: Any, step: Any) -> Any:
    return _slice_scatter(call, 0, diff, dim, start, end, step)


@rule("select_backward", ignores="input_sizes")
def _select_backward(call: AtenContext, diff: Any, /, dim: int, index: Any) -> Any:
    return _select_scatter(call, 0, diff, dim, index)


@rule("cat")
def _cat(call: AtenContext, parts: Sequence[Any], /, dim: int) -> Any:
    kept = [cast(part, call.dtype) for part in parts if part.shape != (0,)]  # torch lets those go with any rank
    return kept[0] if len(kept) == 1 else concat(kept, dim)


@rule("stack")
def _stack(call: AtenContext, parts: Sequence[Any], /, dim: int) -> Any:
    return _cat(call, [part[along(dim, None, part.ndim + 1)] for part in parts], dim)


@rule("repeat")
def _repeat(call: AtenContext, x: Any, /, repeats: Sequence[Dim]) -> Any:
    sizes = [1] * (len(repeats) - x.ndim) + [*x.shape]
    spread = x.reshape([n for size in sizes for n in (1, size)])
    return broadcast_to(spread, [n for pair in zip(repeats, sizes) for n in pair]).reshape(call.shape)


@rule("flip")
def _flip(call: AtenContext, x: Any, /, dims: Sequence[int]) -> Any:
    for axis in dims if x.ndim else ():
        x = x[along(axis, slice(None, None, -1), x.ndim)]
    return tw.reorder(x)


@rule("roll")
def _roll(call: AtenContext, x: Any, /, shifts: Sequence[Dim], dims: Sequence[int]) -> Any:
    x = x if dims else x.reshape(x.size)
    for shift, axis in zip(shifts, dims or [0]):
        need(x.shape[axis] != 0 and not isinstance(shift, Traced), "a shift that follows from sizes")
        cut = -shift - -shift // x.shape[axis] * x.shape[axis]
        x = concat([x[along(axis, part, x.ndim)] for part in (slice(cut, None), slice(0, cut))], axis)
    return reshaped(x, call.shape)


@rule("channel_shuffle")
def _channel_shuffle(call: AtenContext, x: Any, /, groups: int) -> Any:
    return shuffle(x, groups)


@rule("constant_pad_nd", mode="constant")
@rule("reflection_pad1d reflection_pad2d reflection_pad3d", mode="reflect")
@rule("replication_pad1d replication_pad2d replication_pad3d", mode="edge")
def _pad(call: AtenContext, x: Any, amounts: Sequence[Dim], /, value: Any = 0, *, mode: str) -> Any:
    pairs = [*zip(amounts[::2], amounts[1::2])][::-1]
    cuts = (sum(max(-evaluate(amount), 0) for amount in pair) for pair in pairs[::-1])
    need(all(cut <= evaluate(n) for cut, n in zip(cuts, x.shape[::-1])), "padding that cuts at most what there is")
    return pad(x, [(0, 0)] * (x.ndim - len(pairs)) + pairs, mode, fitted(value, call.dtype))
