"""Views, and the operators that only move elements. Where torch clamps a run-time bound, it guards the outcome."""

from collections.abc import Sequence
from typing import Any

import tilewright as tw
from tilewright.compiler.tracing.traced import Traced
from tilewright.core.dims import Dim, evaluate, product
from tilewright.core.dtypes import S64
from tilewright.ops.numpy.joining import roll, stack, tile
from tilewright.ops.numpy.shapes import diagonal, flip, moveaxis, sliding_window_view
from tilewright.ops.shapes import indexed, joined, reshaped, split, swapped
from tilewright.torch.operators.promotion import cast, fitted
from tilewright.torch.operators.rule import AtenContext, need, need_cpu, need_floats, rule


@rule("view.default _unsafe_view _reshape_alias squeeze unsqueeze alias detach lift_fresh", ignores="size stride dim")
@rule("view_copy.default squeeze_copy unsqueeze_copy alias_copy", ignores="size dim")
def _reshape(ctx: AtenContext, x: Any, /) -> Any:
    return reshaped(x, ctx.shape)


@rule("expand expand_copy", ignores="size implicit")
def _expand(ctx: AtenContext, x: Any, /) -> Any:
    is_same = evaluate(x.size) == evaluate(product(ctx.shape)) != 0
    return reshaped(x, ctx.shape) if is_same else tw.broadcast_to(x, ctx.shape)


@rule("permute permute_copy")
def _permute(ctx: AtenContext, x: Any, /, dims: Sequence[int]) -> Any:
    return x.transpose(dims)


@rule("t t_copy transpose transpose_copy")
def _transpose(ctx: AtenContext, x: Any, /, dim0: int = 0, dim1: int = -1) -> Any:
    return swapped(x, dim0, dim1)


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
def _slice(ctx: AtenContext, x: Any, /, dim: int, start: Any, step: Any) -> Any:
    return x if ctx.shape == x.shape else indexed(x, dim, _span(start, ctx.shape[dim], step, x.shape[dim]))


@rule("select")
def _select(ctx: AtenContext, x: Any, /, dim: int, index: Any) -> Any:
    return indexed(x, dim, _position(index, x.shape[dim]))


@rule("split split_with_sizes split_with_sizes_copy unsafe_split", ignores="split_size split_sizes")
def _split(ctx: AtenContext, x: Any, /, dim: int) -> Any:
    return split(x, dim, (ctx.shape_of(number)[dim] for number in range(len(ctx.results))))


@rule("unbind unbind_copy")
def _unbind(ctx: AtenContext, x: Any, /, dim: int) -> Any:
    return [_select(ctx, x, dim, index) for index in range(len(ctx.results))]


@rule("diagonal diagonal_copy")
def _diagonal(ctx: AtenContext, x: Any, /, offset: int, dim1: int, dim2: int) -> Any:
    return diagonal(x, offset, dim1, dim2)


@rule("diagonal_scatter")
def _diagonal_scatter(ctx: AtenContext, x: Any, part: Any, /, offset: int, dim1: int, dim2: int) -> Any:
    wanted = diagonal(x, offset, dim1, dim2).shape
    need([*map(evaluate, part.shape)] == [*map(evaluate, wanted)], "a part that fills the diagonal")
    result, places = tw.broadcast_to(x, ctx.shape), tw.iota(part.shape[-1], dtype=S64)
    moveaxis(result, (dim1, dim2), (-2, -1))[..., places + max(-offset, 0), places + max(offset, 0)] = part
    return result


@rule("unfold unfold_copy")
def _unfold(ctx: AtenContext, x: Any, axis: int, /, size: Dim, step: Any) -> Any:
    if not x.ndim:
        return x[None][:size]
    windows, axis = sliding_window_view(x, size, axis), axis % x.ndim
    return indexed(windows, axis, _span(0, (x.shape[axis] - size) // step + 1, step, windows.shape[axis]))


@rule("unfold_backward", ignores="input_sizes")
def _unfold_backward(ctx: AtenContext, diff: Any, /, dim: int, size: Dim, step: Any) -> Any:
    need_floats(ctx)
    need_cpu(ctx)
    zeros = tw.broadcast_to(0, ctx.shape, dtype=ctx.dtype)
    return tw.vjp(lambda x: _unfold(ctx, x, dim, size, step), zeros)[1](diff)[0]


def _overwritten(ctx: AtenContext, x: Any, axis: int, entry: Any, part: Any) -> Any:
    result = tw.broadcast_to(x, ctx.shape, dtype=ctx.dtype)
    indexed(result, axis, entry)[...] = cast(part, ctx.dtype)
    return result


@rule("slice_scatter")
def _slice_scatter(ctx: AtenContext, x: Any, part: Any, /, dim: int, start: Any, end: Any, step: Any) -> Any:
    need(not any(isinstance(bound, Traced) for bound in (start, end, step)), "a position that follows from sizes")
    sizes, bounds = [*map(evaluate, ctx.shape)], (None if n is None else evaluate(n) for n in (start, end, step))
    sizes[dim] = len(range(sizes[dim])[slice(*bounds)])
    need(sizes == [*map(evaluate, part.shape)], "a part that fills its slice")
    if part.shape == ctx.shape:
        return cast(part, ctx.dtype)
    return _overwritten(ctx, x, dim, _span(start, part.shape[dim], step, ctx.shape[dim]), part)


@rule("select_scatter")
def _select_scatter(ctx: AtenContext, x: Any, part: Any, /, dim: int, index: Any) -> Any:
    need(part.ndim == len(ctx.shape) - 1, "a part that fills its slice")
    return _overwritten(ctx, x, dim, _position(index, ctx.shape[dim]), part)


@rule("slice_backward", ignores="input_sizes")
def _slice_backward(ctx: AtenContext, diff: Any, /, dim: int, start: Any, end: Any, step: Any) -> Any:
    return _slice_scatter(ctx, 0, diff, dim, start, end, step)


@rule("select_backward", ignores="input_sizes")
def _select_backward(ctx: AtenContext, diff: Any, /, dim: int, index: Any) -> Any:
    return _select_scatter(ctx, 0, diff, dim, index)


@rule("cat")
def _cat(ctx: AtenContext, parts: Sequence[Any], /, dim: int) -> Any:
    return joined([cast(part, ctx.dtype) for part in parts], dim)


@rule("stack")
def _stack(ctx: AtenContext, parts: Sequence[Any], /, dim: int) -> Any:
    return stack([cast(part, ctx.dtype) for part in parts], dim)


@rule("repeat")
def _repeat(ctx: AtenContext, x: Any, /, repeats: Sequence[Dim]) -> Any:
    return reshaped(tile(x, repeats), ctx.shape)


@rule("flip")
def _flip(ctx: AtenContext, x: Any, /, dims: Sequence[int]) -> Any:
    return tw.reorder(flip(x, dims if x.ndim else ()))


@rule("roll")
def _roll(ctx: AtenContext, x: Any, /, shifts: Sequence[Dim], dims: Sequence[int]) -> Any:
    need(not any(isinstance(shift, Traced) for shift in shifts), "a shift that follows from sizes")
    return roll(x, shifts, dims or None)


@rule("channel_shuffle")
def _channel_shuffle(ctx: AtenContext, x: Any, /, groups: int) -> Any:
    return tw.shuffle(x, groups)


@rule("constant_pad_nd", mode="constant")
@rule("reflection_pad1d reflection_pad2d reflection_pad3d", mode="reflect")
@rule("replication_pad1d replication_pad2d replication_pad3d", mode="edge")
def _pad(ctx: AtenContext, x: Any, amounts: Sequence[Dim], /, value: Any = 0, *, mode: str) -> Any:
    pairs = [*zip(amounts[::2], amounts[1::2])][::-1]
    cuts = (sum(max(-evaluate(amount), 0) for amount in pair) for pair in pairs[::-1])
    need(all(cut <= evaluate(n) for cut, n in zip(cuts, x.shape[::-1])), "padding that cuts at most what there is")
    return tw.pad(x, [(0, 0)] * (x.ndim - len(pairs)) + pairs, mode, fitted(value, ctx.dtype))


@rule("reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward", mode="reflect")
@rule("replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward", mode="edge")
def _pad_backward(ctx: AtenContext, diff: Any, x: Any, amounts: Sequence[Dim], /, *, mode: str) -> Any:
    need_floats(ctx, diff)
    need_cpu(ctx)
    return tw.vjp(lambda x: _pad(ctx, x, amounts, mode=mode), x)[1](diff)[0]
