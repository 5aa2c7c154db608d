"""Convolution and pooling, and their gradients."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tilewright.api.operations as tw
from tilewright.api import backward
from tilewright.api.movement import iota
from tilewright.core.dims import Dim, Shape, is_static
from tilewright.core.dtypes import S32, S64
from tilewright.torch.operators.rule import RULES, Call, need, rule


def _each(values: int | Sequence[int], rank: int) -> list[int]:
    listed = [values] if isinstance(values, int) else [*values]
    return listed * rank if len(listed) == 1 else listed


def _convolution_settings(x: Any, *settings: Any) -> dict[str, Any]:
    stride, padding, dilation, is_transposed, output_padding, groups = settings
    spatial = {"stride": stride, "padding": padding, "dilation": dilation}
    spatial |= {"output_padding": output_padding} if is_transposed else {}
    return {name: _each(values, x.ndim - 2) for name, values in spatial.items()} | {"groups": groups}


@rule("convolution")
def _convolution(call: Call, x: Any, weights: Any, bias: Any, *settings: Any) -> Any:
    need(call.dtype.is_float, "a convolution of floats")
    operation: Any = tw.deconv if settings[3] else tw.conv
    return operation(x, weights, bias, **_convolution_settings(x, *settings))


@rule("convolution_backward")
def _convolution_backward(call: Call, diff: Any, x: Any, weights: Any, _: Any, *settings: Any) -> Any:
    gradients = backward.deconv if settings[3] else backward.conv
    return *gradients(diff, x, weights, **_convolution_settings(x, *settings[:-1])), backward.conv_bias(diff)


def _batched(function: Callable[..., Any], call: Call, *arguments: Any, rank: int, images: int = 1) -> Any:
    """Torch's pools also take one image without its batch axis. The first `images` arguments have that axis."""
    need(call.dtype.is_float, "floats")
    if len(call.shape) == rank + 2:
        return function(call.shape, *arguments)
    results = function((1, *call.shape), *(x[None] for x in arguments[:images]), *arguments[images:])
    return [x[0] for x in results] if isinstance(results, tuple) else results[0]


def _window(x: Any, kernel: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False) -> Any:
    spatial = {"kernel": kernel, "stride": stride or kernel, "padding": padding, "dilation": dilation}
    return {name: _each(values, x.ndim - 2) for name, values in spatial.items()} | {"ceil_mode": ceil_mode}


def _max_pool(shape: Shape, x: Any, *settings: Any) -> Any:
    """Torch numbers the winner among the image's pixels, and we among the window's taps."""
    window = _window(x, *settings)
    dst, winners = tw.pool(x, "max", **window, return_stats=True)
    taps, positions = tw.reorder(winners, dtype=S32), list[Any]()
    for axis in reversed(range(x.ndim - 2)):
        count, stride, padding, dilation = (window[name][axis] for name in ("kernel", "stride", "padding", "dilation"))
        start = iota((shape[axis + 2], *[1] * (x.ndim - 3 - axis))) * stride - padding
        positions.insert(0, tw.binary(taps, count, "mod") * dilation + start)
        taps = tw.binary(taps, count, "floor_div")
    pixel = tw.reorder(positions[0], dtype=S64)
    for position, extent in zip(positions[1:], x.shape[3:]):
        pixel = pixel * extent + position
    return dst, pixel


def _max_pool_backward(shape: Shape, diff: Any, x: Any, *settings: Any) -> Any:
    return backward.pool(diff, x, "max", **_window(x, *settings[:-1]))[0]


def _average(x: Any, kernel: Any, stride: Any = (), padding: Any = 0, ceil_mode: bool = False, *counting: Any) -> Any:
    counts_padding, divisor = counting + (True, None)[len(counting) :]
    need(divisor is None, "an average without divisor_override")
    algorithm = "avg_include_padding" if counts_padding else "avg_exclude_padding"
    return _window(x, kernel, stride, padding, 1, ceil_mode) | {"algorithm": algorithm}


def _avg_pool(shape: Shape, x: Any, *settings: Any) -> Any:
    return tw.pool(x, **_average(x, *settings))


def _avg_pool_backward(shape: Shape, diff: Any, x: Any, *settings: Any) -> Any:
    return backward.pool(diff, x, **_average(x, *settings))[0]


def _even_windows(source: Shape, result: Shape) -> list[Dim]:
    pairs: list[Any] = [*zip(source[2:], result[2:])]
    is_even = all(is_static(n, count) and count and n % count == 0 for n, count in pairs)
    need(is_even, "an adaptive pool whose windows are fixed and all alike")
    return [n // count for n, count in pairs]


def _adaptive_avg_pool(shape: Shape, x: Any, _: Any) -> Any:
    return tw.pool(x, "avg_include_padding", _even_windows(x.shape, shape))


def _adaptive_avg_pool_backward(shape: Shape, diff: Any, x: Any) -> Any:
    return backward.pool(diff, x, "avg_include_padding", _even_windows(shape, diff.shape))[0]


def _adaptive_max_pool(shape: Shape, x: Any, _: Any) -> Any:
    return _max_pool(shape, x, _even_windows(x.shape, shape))


for _rank in 2, 3:
    for _name, _function in {
        "max_pool{}d_with_indices": _max_pool,
        "max_pool{}d_with_indices_backward": _max_pool_backward,
        "avg_pool{}d": _avg_pool,
        "avg_pool{}d_backward": _avg_pool_backward,
        "_adaptive_avg_pool{}d": _adaptive_avg_pool,
        "_adaptive_avg_pool{}d_backward": _adaptive_avg_pool_backward,
        "adaptive_max_pool{}d": _adaptive_max_pool,
    }.items():
        RULES[_name.format(_rank)] = functools.partial(_batched, _function, rank=_rank, images=1 + ("back" in _name))  # type: ignore[arg-type]
