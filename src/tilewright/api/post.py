"""Steps for `post=`. They are applied in order, before the result's one rounding."""

from typing import Any

from tilewright.primitives.post import PostBinary, PostEltwise, PostOp, PostPrelu, PostSelect, PostSum

__all__ = ["binary", "eltwise", "prelu", "select", "sum"]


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
