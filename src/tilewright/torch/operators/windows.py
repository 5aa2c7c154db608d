"""Convolution and pooling, and their gradients."""

from collections.abc import Iterator, Sequence
from typing import Any

import tilewright as tw
from tilewright.api.submit import submit
from tilewright.core.dims import Dim, Shape, ceil_div, is_static, product
from tilewright.core.dtypes import F32, F64, S64, DType
from tilewright.ops.shapes import raveled
from tilewright.primitives.windows.pool import Pool, winners_type
from tilewright.torch.operators.promotion import cast, wide
from tilewright.torch.operators.rule import AtenContext, need, need_floats, rule, type_of

Window = dict[str, Any]  # the keywords of `tw.conv` or `tw.pool`


def _per_axis(x: Any, window: Window) -> Window:
    """To torch, one value stands for all the spatial axes."""
    listed = {name: [values] if isinstance(values, int) else [*values] for name, values in window.items()}
    return {name: values * (x.ndim - 2) if len(values) == 1 else values for name, values in listed.items()}


def _conv_window(x: Any, transposed: bool, output_padding: Sequence[int], **window: Any) -> Window:
    return _per_axis(x, window | {"output_padding": output_padding} if transposed else window)


@rule("convolution")
def _conv(ctx: AtenContext, x: Any, /, weight: Any, bias: Any, transposed: bool, groups: int, **window: Any) -> Any:
    need_floats(ctx, x, weight, bias)
    operation = tw.deconv if transposed else tw.conv
    return operation(x, weight, bias, groups=groups, **_conv_window(x, transposed, **window))


@rule("convolution_backward", ignores="bias_sizes output_mask")
def _conv_backward(
    ctx: AtenContext, diff: Any, x: Any, /, weight: Any, transposed: bool, groups: int, **window: Any
) -> Any:
    gradients, window = tw.backward.deconv if transposed else tw.backward.conv, _conv_window(x, transposed, **window)
    return *gradients(diff, x, weight, groups=groups, **window), tw.backward.conv_bias(diff)


def _batched(ctx: AtenContext, x: Any) -> Any:
    """Torch's pools also take one image without its batch axis."""
    need_floats(ctx)
    return x if x.ndim == (5 if "3d" in ctx.name else 4) else x[None]


def _unbatched(ctx: AtenContext, x: Any) -> Any:
    return x if x.ndim == len(ctx.shape) else x[0]


def _pool_window(x: Any, kernel_size: Any, stride: Any = (), ceil_mode: bool = False, **others: Any) -> Window:
    window = {"kernel": kernel_size, "stride": stride or kernel_size, "padding": 0, "dilation": 1} | others
    return _per_axis(x, window) | {"ceil_mode": ceil_mode}


def _max_window(x: Any, **given: Any) -> Window:
    """Taps that lie further apart than the image is wide could all miss it, and torch then picks a pixel of its own."""
    window = _pool_window(x, **given)
    for extent, padding, dilation in zip(x.shape[2:], window["padding"], window["dilation"]):
        need(not padding or dilation <= (extent if is_static(extent) else 2), "a pool with a pixel in each window")
    return window


def _index_type(image: Shape, window: Window) -> DType:
    """Pixels and taps are numbered in floats that hold them exactly, since processors divide integers one at a time."""
    counts = product(image), product(window["kernel"])
    return F32 if is_static(*counts) and max(counts) < 1 << 20 else F64


def _quotient(number: Any, divisor: Dim) -> Any:
    """The half keeps it clear of a whole number, where a division that rounds badly could fall short."""
    return number if divisor == 1 else tw.eltwise((number + 0.5) / divisor, "floor")


def _unraveled(number: Any, sizes: Shape) -> list[Any]:
    """The position that has this number, in row-major order."""
    position = [number]
    for size in sizes[:0:-1]:
        outer = _quotient(position[0], size)
        position[:1] = outer, position[0] - outer * size
    return position


def _starts(window: Window, shape: Shape, dtype: DType) -> Iterator[Any]:
    """Of the windows, along each spatial axis of a result."""
    for axis, (stride, padding) in enumerate(zip(window["stride"], window["padding"]), 2):
        yield tw.iota((shape[axis], *[1] * (len(shape) - 1 - axis)), dtype=dtype) * stride - padding


def _maxima(ctx: AtenContext, x: Any, window: Window) -> Any:
    """Torch numbers the winner among the image's pixels, and we among the window's taps."""
    dst, winners = submit(Pool(src=x, algorithm="max", last_nan_wins=True, **window), {})
    real = _index_type(x.shape[2:], window)
    taps = zip(_unraveled(cast(winners, real), window["kernel"]), window["dilation"], _starts(window, dst.shape, real))
    pixels = raveled([tap * dilation + start for tap, dilation, start in taps], x.shape[2:])
    return _unbatched(ctx, dst), _unbatched(ctx, cast(pixels, S64))


def _winners(pixels: Any, image: Shape, window: Window) -> Any:
    """The way back, from pixels to taps."""
    real = _index_type(image, window)
    places = zip(_unraveled(cast(pixels, real), image), window["dilation"], _starts(window, pixels.shape, real))
    taps = raveled([_quotient(place - start, dilation) for place, dilation, start in places], window["kernel"])
    return cast(taps, winners_type(window["kernel"]))


@rule("max_pool2d_with_indices max_pool3d_with_indices")
def _max_pool(ctx: AtenContext, x: Any, /, **window: Any) -> Any:
    x = _batched(ctx, x)
    return _maxima(ctx, x, _max_window(x, **window))


@rule("max_pool2d_with_indices_backward max_pool3d_with_indices_backward")
def _max_pool_backward(ctx: AtenContext, diff: Any, x: Any, /, indices: Any, **window: Any) -> Any:
    diff, x, indices = (_batched(ctx, item) for item in (diff, x, indices))
    window = _max_window(x, **window)
    return _unbatched(ctx, tw.backward.pool(diff, x, "max", **window, stats=_winners(indices, x.shape[2:], window))[0])


def _average(counts_padding: bool) -> str:
    return "avg_include_padding" if counts_padding else "avg_exclude_padding"


@rule("avg_pool2d avg_pool3d")
def _avg_pool(ctx: AtenContext, x: Any, /, count_include_pad: bool, **window: Any) -> Any:
    x = _batched(ctx, x)
    return _unbatched(ctx, tw.pool(x, _average(count_include_pad), **_pool_window(x, **window)))


@rule("avg_pool2d_backward avg_pool3d_backward")
def _avg_pool_backward(ctx: AtenContext, diff: Any, x: Any, /, count_include_pad: bool, **window: Any) -> Any:
    diff, x = _batched(ctx, diff), _batched(ctx, x)
    return _unbatched(ctx, tw.backward.pool(diff, x, _average(count_include_pad), **_pool_window(x, **window))[0])


def _adaptive_kernel(x: Any, result: Shape) -> list[Dim] | None:
    """If the windows are fixed and all alike."""
    pairs: list[Any] = [*zip(x.shape[2:], result[2 - x.ndim :])]
    need(all(count != 0 for _, count in pairs), "a result with pixels")
    is_even = all(is_static(n, count) and n % count == 0 for n, count in pairs)
    return [n // count for n, count in pairs] if is_even else None


def _adaptive_means(x: Any, result: Shape) -> Any:
    """Axis by axis, each window is read as far as the longest may reach."""
    means = cast(x, wide(type_of(x)))
    for axis, count in enumerate(result[2 - x.ndim :], 2):
        extent, numbers = x.shape[axis], tw.iota((count, 1), dtype=S64)
        start, stop = numbers * extent // count, ((numbers + 1) * extent + (count - 1)) // count
        places, later = start + tw.iota(ceil_div(extent, count) + 1, dtype=S64), (..., *[None] * (x.ndim - 1 - axis))
        taps = tw.select((places < stop)[later], tw.gather(means, tw.binary(places, extent - 1, "min"), axis), 0)
        means = tw.reduce(taps, "sum", axis + 1) / cast((stop - start)[:, 0], type_of(means))[later]
    return cast(means, type_of(x))


@rule("_adaptive_avg_pool2d _adaptive_avg_pool3d", ignores="output_size")
def _adaptive_avg_pool(ctx: AtenContext, x: Any, /) -> Any:
    x = _batched(ctx, x)
    kernel = _adaptive_kernel(x, ctx.shape)
    return _unbatched(ctx, tw.pool(x, "avg_include_padding", kernel) if kernel else _adaptive_means(x, ctx.shape))


@rule("_adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward")
def _adaptive_avg_pool_backward(ctx: AtenContext, diff: Any, x: Any, /) -> Any:
    diff, x = _batched(ctx, diff), _batched(ctx, x)
    if kernel := _adaptive_kernel(x, diff.shape):
        return _unbatched(ctx, tw.backward.pool(diff, x, "avg_include_padding", kernel)[0])
    return _unbatched(ctx, tw.vjp(lambda x: _adaptive_means(x, diff.shape), x)[1](diff)[0])


@rule("adaptive_max_pool2d adaptive_max_pool3d", ignores="output_size")
def _adaptive_max_pool(ctx: AtenContext, x: Any, /) -> Any:
    x = _batched(ctx, x)
    need(bool(kernel := _adaptive_kernel(x, ctx.shape)), "an adaptive maximum whose windows are fixed and all alike")
    return _maxima(ctx, x, _pool_window(x, kernel))
