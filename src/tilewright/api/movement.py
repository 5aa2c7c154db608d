"""Resampling, shuffling, joining and summing."""

from collections.abc import Sequence
from typing import Any, Unpack

from tilewright.api.keywords import Keywords
from tilewright.api.submit import submit
from tilewright.core.dims import Dim
from tilewright.core.errors import invalid, invalid_kind
from tilewright.primitives.concat import Concat
from tilewright.primitives.iota import Iota
from tilewright.primitives.resample import Resample
from tilewright.primitives.shuffle import Shuffle
from tilewright.primitives.sum import Sum

__all__ = ["concat", "iota", "resample", "shuffle", "sum"]


def resample(
    src: Any,
    size: Dim | Sequence[Dim],
    algorithm: str = "nearest",
    *,
    align_corners: bool = False,
    **keywords: Unpack[Keywords],
) -> Any:
    """To the spatial `size`, by "nearest" or "linear". The images' edges align, or else their corner pixels do."""
    return submit(Resample(src, size, algorithm, align_corners=align_corners), keywords)


def shuffle(src: Any, groups: int, axis: int = 1, **keywords: Unpack[Keywords]) -> Any:
    """Cuts the axis into `groups` runs and interleaves them, as PyTorch's `channel_shuffle` does."""
    return submit(Shuffle(src, groups, axis), keywords)


def concat(srcs: Sequence[Any], axis: int, **keywords: Unpack[Keywords]) -> Any:
    """`np.concatenate`, of a list of arrays."""
    return submit(Concat(_listed(srcs, "concat"), axis), keywords)


def iota(shape: Dim | Sequence[Dim], axis: int = 0, **keywords: Unpack[Keywords]) -> Any:
    """An array of this shape in which each element is its own position along `axis`; s32 by default."""
    return submit(Iota(shape, axis), keywords)


def sum(srcs: Sequence[Any], scales: Sequence[float] | None = None, **keywords: Unpack[Keywords]) -> Any:
    """Adds up a list of arrays of one shape, each times its number in `scales`."""
    return submit(Sum(_listed(srcs, "sum"), scales), keywords)


def _listed(srcs: Any, name: str) -> tuple[Any, ...]:
    if not isinstance(srcs, tuple | list):
        raise invalid_kind(f"{name}: srcs", "a list of arrays", srcs)
    if not srcs:
        raise invalid(f"{name}: srcs", "at least one array", srcs)
    return tuple(srcs)
