"""Reductions and normalisations."""

from collections.abc import Sequence
from typing import Any, Unpack

from tilewright.api.keywords import Keywords
from tilewright.api.submit import submit
from tilewright.primitives.reduce import Reduction

__all__ = ["reduce"]


def reduce(
    src: Any,
    algorithm: str,
    axis: int | Sequence[int] | None = None,
    *,
    keepdims: bool = False,
    p: float = 2,
    eps: float = 0,
    **keywords: Unpack[Keywords],
) -> Any:
    """`algorithm` is "sum", "mean", "mul", "max", "min", "argmax", "argmin", or one of oneDNN's four "norm_lp_...".

    `axis` is one axis, several, or None for all. `p` and `eps` are for the norms.
    """
    return submit(Reduction(src, algorithm, axis, keepdims, p, eps), keywords)
