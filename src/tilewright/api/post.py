"""Post-ops, for an operation's `post=[...]`. They are applied in order to its result `y`, before that is rounded."""

from typing import Any

from tilewright.primitives.base.post import (
    PostBinary,
    PostDepthwise,
    PostEltwise,
    PostOp,
    PostPrelu,
    PostSelect,
    PostSum,
)

__all__ = ["binary", "depthwise", "eltwise", "prelu", "select", "sum"]


def eltwise(algorithm: str, alpha: float | None = None, beta: float | None = None) -> PostOp:
    """Returns the post-op `tw.eltwise(y, algorithm, alpha, beta)`. Without parameters, the name alone will do."""
    return PostEltwise(algorithm, alpha, beta)


def binary(other: Any, algorithm: str) -> PostOp:
    """Returns the post-op `tw.binary(y, other, algorithm)`. `other` broadcasts to `y`. It cannot be bitwise."""
    return PostBinary(other, algorithm)


def prelu(weights: Any) -> PostOp:
    """Returns the post-op `tw.prelu(y, weights)`. `weights` broadcasts to `y`."""
    return PostPrelu(weights)


def select(condition: Any, other: Any) -> PostOp:
    """Returns the post-op `tw.select(condition, y, other)`. `condition` and `other` broadcast to `y`."""
    return PostSelect(condition, other)


def sum(scale: float = 1.0, zero_point: int = 0) -> PostOp:
    """Returns the post-op `y + scale * (out - zero_point)`, with what the operation's `out` held before the call."""
    return PostSum(scale, zero_point)


def depthwise(weights: Any, bias: Any = None, *, stride: Any = 1, padding: Any = None, dtype: object = None) -> PostOp:
    """Applies a depthwise convolution to the result of `tw.conv`. It runs as a second kernel.

    Args:
        weights, bias: (channels, 1, *taps) and (channels,).
        stride, padding: as in `tw.conv`, except that `padding` defaults to half the taps on each side.
        dtype: the type that the first convolution's result is rounded to.
    Returns: the post-op. Later post-ops, and the call's `dtype`, `dst_scale` and `out`, apply to its result.
    """
    return PostDepthwise(weights, bias, stride, padding, dtype)
