"""Convolution and pooling, and their gradients."""

from collections.abc import Iterator, Sequence
from typing import Any

import tilewright.api.operations as tw
from tilewright.api import backward
from tilewright.api.movement import iota
from tilewright.api.submit import submit
from tilewright.core.dims import Dim, Shape, is_static, product
from tilewright.core.dtypes import F32, F64, S64, DType
from tilewright.primitives.windows.pool import Pool, winners_type
from tilewright.torch.operators.promotion import cast
from tilewright.torch.operators.rule import AtenContext, need, need_floats, rule

Sizes = Sequence[int]
Window = dict[str, Any]


def _per_axis(x: Any, **settings: Sizes) -> Window:
    """To torch, one value stands for all the spatial axes."""
    listed = {name: [values] if isinstance(values, int) else [*values] for name, values in settings.items()}
    return {name: values * (x.ndim - 2) if len(values) == 1 else values for name, values in listed.items()}


@rule("convolution")
def _convolution(
    call: AtenContext,
    x: Any,
    /,
    weight: Any,
    bias: Any,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Any:
    need_floats(call, x, weight, bias)
    window = _per_axis(x, stride=stride, padding=padding, dilation=dilation)
    if transposed:
        return tw.deconv(x, weight, bias, groups=groups, **window, **_per_axis(x, output_padding=output_padding))
    return tw.conv(x, weight, bias, groups=groups, **window)


@rule("convolution_backward", ignores="bias_sizes output_mask")
def _convolution_backward(
    call: AtenContext,
    diff: Any,
    x: Any,
    /,
    weight: Any,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Any:
    window = _per_axis(x, stride=stride, padding=padding, dilation=dilation)
    window |= _per_axis(x, output_padding=output_padding) if transposed else {}
    gradients = backward.deconv if transposed else backward.conv
    return *gradients(diff, x, weight, groups=groups, **window), backward.conv_bias(diff)


def _batch(call: AtenContext, x: Any, rank: int) -> Any:
    """Torch's pools also take one image without its batch axis."""
    need_floats(call)
    return x if x.ndim == rank + 2 else x[None]


def _unbatched(call: AtenContext, x: Any) -> Any:
    return x if x.ndim == len(call.shape) else x[0]


def _window(x: Any, kernel: Any, stride: Sizes = (), padding: Sizes = (0,), dilation: Sizes = (1,)) -> Window:
    return _per_axis(x, kernel=kernel, stride=stride or kernel, padding=padding, dilation=dilation)


def _max_window(x: Any, *settings: Sizes) -> Window:
    """Taps that lie further apart than the image is wide could all miss it, and torch then picks a pixel of its own."""
    window = _window(x, *settings)
    for extent, padding, dilation in zip(x.shape[2:], window["padding"], window["dilation"]):
        need(not padding or dilation <= (extent if is_static(extent) else 2), "a pool with a pixel in each window")
    return window


def _counting_type(image: Shape, window: Window) -> DType:
    """Pixels and taps are numbered in floats that hold them exactly, since processors divide integers one at a time."""
    counts = product(image), product(window["kernel"])
    return F32 if is_static(*counts) and max(counts) < 1 << 20 else F64


def _quotient(number: Any, divisor: Dim) -> Any:
    """The half keeps it clear of a whole number, where a division that rounds badly could fall short."""
    return number if divisor == 1 else tw.eltwise((number + 0.5) / divisor, "floor")


def _digits(number: Any, sizes: Shape) -> list[Any]:
    """The position that has this number, in row-major order."""
    digits = [number]
    for size in sizes[:0:-1]:
        outer = _quotient(digits[0], size)
        digits[:1] = outer, digits[0] - outer * size
    return digits


def _number(digits: Sequence[Any], sizes: Shape) -> Any:
    number = digits[0]
    for digit, size in zip(digits[1:], sizes[1:]):
        number = number * size + digit
    return number


def _starts(window: Window, shape: Shape, dtype: DType) -> Iterator[Any]:
    """Of the windows, along each spatial axis of a result."""
    for axis, (stride, padding) in enumerate(zip(window["stride"], window["padding"]), 2):
        yield iota((shape[axis], *[1] * (len(shape) - 1 - axis)), dtype=dtype) * stride - padding


def _maxima(call: AtenContext, x: Any, window: Window, ceil_mode: bool) -> Any:
    """Torch numbers the winner among the image's pixels, and we among the window's taps."""
    dst, winners = submit(Pool(src=x, algorithm="max", ceil_mode=ceil_mode, last_nan_wins=True, **window), {})
    real = _counting_type(x.shape[2:], window)
    taps = zip(_digits(cast(winners, real), window["kernel"]), window["dilation"], _starts(window, dst.shape, real))
    pixels = _number([tap * dilation + start for tap, dilation, start in taps], x.shape[2:])
    return _unbatched(call, dst), _unbatched(call, cast(pixels, S64))


def _winners(pixels: Any, image: Shape, window: Window) -> Any:
    """The way back, from pixels to taps."""
    real = _counting_type(image, window)
    places = zip(_digits(cast(pixels, real), image), window["dilation"], _starts(window, pixels.shape, real))
    taps = _number([_quotient(place - start, dilation) for place, dilation, start in places], window["kernel"])
    return cast(taps, winners_type(window["kernel"]))


@rule("max_pool2d_with_indices", rank=2)
@rule("max_pool3d_with_indices", rank=3)
def _max_pool(
    call: AtenContext,
    x: Any,
    /,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
    *,
    rank: int,
) -> Any:
    x = _batch(call, x, rank)
    return _maxima(call, x, _max_window(x, kernel_size, stride, padding, dilation), ceil_mode)


@rule("max_pool2d_with_indices_backward", rank=2)
@rule("max_pool3d_with_indices_backward", rank=3)
def _max_pool_backward(
    call: AtenContext,
    diff: Any,
    x: Any,
    /,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
    indices: Any,
    *,
    rank: int,
) -> Any:
    diff, x, indices = (_batch(call, item, rank) for item in (diff, x, indices))
    window = _max_window(x, kernel_size, stride, padding, dilation)
    winners = _winners(indices, x.shape[2:], window)
    return _unbatched(call, backward.pool(diff, x, "max", **window, ceil_mode=ceil_mode, stats=winners)[0])


def _average(counts_padding: bool) -> str:
    return "avg_include_padding" if counts_padding else "avg_exclude_padding"


@rule("avg_pool2d", rank=2)
@rule("avg_pool3d", rank=3)
def _avg_pool(
    call: AtenContext,
    x: Any,
    /,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil_mode: bool,
    count_include_pad: bool,
    *,
    rank: int,
) -> Any:
    x = _batch(call, x, rank)
    window = _window(x, kernel_size, stride, padding)
    return _unbatched(call, tw.pool(x, _average(count_include_pad), **window, ceil_mode=ceil_mode))


@rule("avg_pool2d_backward", rank=2)
@rule("avg_pool3d_backward", rank=3)
def _avg_pool_backward(
    call: AtenContext,
    diff: Any,
    x: Any,
    /,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil_mode: bool,
    count_include_pad: bool,
    *,
    rank: int,
) -> Any:
    diff, x = _batch(call, diff, rank), _batch(call, x, rank)
    window = _window(x, kernel_size, stride, padding)
    return _unbatched(call, backward.pool(diff, x, _average(count_include_pad), **window, ceil_mode=ceil_mode)[0])


def _even_windows(source: Shape, result: Shape, rank: int) -> list[Dim]:
    pairs: list[Any] = [*zip(source[-rank:], result[-rank:])]
    is_even = all(is_static(n, count) and count and n % count == 0 for n, count in pairs)
    need(is_even, "an adaptive pool whose windows are fixed and all alike")
    return [n // count for n, count in pairs]


@rule("_adaptive_avg_pool2d", ignores="output_size", rank=2)
@rule("_adaptive_avg_pool3d", ignores="output_size", rank=3)
def _adaptive_avg_pool(call: AtenContext, x: Any, /, *, rank: int) -> Any:
    kernel = _even_windows(x.shape, call.shape, rank)
    return _unbatched(call, tw.pool(_batch(call, x, rank), "avg_include_padding", kernel))


@rule("_adaptive_avg_pool2d_backward", rank=2)
@rule("_adaptive_avg_pool3d_backward", rank=3)
def _adaptive_avg_pool_backward(call: AtenContext, diff: Any, x: Any, /, *, rank: int) -> Any:
    diff, x = _batch(call, diff, rank), _batch(call, x, rank)
    return _unbatched(call, backward.pool(diff, x, "avg_include_padding", _even_windows(x.shape, diff.shape, rank))[0])


@rule("adaptive_max_pool2d", ignores="output_size", rank=2)
@rule("adaptive_max_pool3d", ignores="output_size", rank=3)
def _adaptive_max_pool(call: AtenContext, x: Any, /, *, rank: int) -> Any:
    x = _batch(call, x, rank)
    return _maxima(call, x, _window(x, _even_windows(x.shape, call.shape, rank)), ceil_mode=False)
