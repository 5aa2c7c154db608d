"""Steps for `post=`. They are applied in order, before the result's one rounding."""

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
    return PostEltwise(algorithm, alpha, beta)


def binary(other: Any, algorithm: str) -> PostOp:
    """The result is the left operand, and `other` is broadcast to its shape."""
    return PostBinary(other, algorithm)


def prelu(weights: Any) -> PostOp:
    return PostPrelu(weights)


def select(condition: Any, other: Any) -> PostOp:
    """Keeps the result where `condition` holds, and takes `other` elsewhere."""
    return PostSelect(condition, other)


def sum(scale: float = 1.0, zero_point: int = 0) -> PostOp:
    """Adds `scale * (what out held - zero_point)`."""
    return PostSum(scale, zero_point)


def depthwise(weights: Any, bias: Any = None, *, stride: Any = 1, padding: Any = None, dtype: object = None) -> PostOp:
    """For `tw.conv`: a depthwise convolution of the result so far, which is first rounded to `dtype`.

    `weights` are (channels, 1, *taps), and `padding` defaults to half the taps on each side.
    """
    return PostDepthwise(weights, bias, stride, padding, dtype)
