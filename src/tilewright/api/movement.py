"""Resampling, shuffling, joining, padding, scattering and summing."""

from collections.abc import Sequence
from typing import Any, Unpack

from tilewright.api.keywords import Keywords
from tilewright.api.submit import submit
from tilewright.core.dims import Dim
from tilewright.core.errors import invalid, invalid_kind
from tilewright.primitives.elementwise.broadcast import Broadcast
from tilewright.primitives.elementwise.iota import Iota
from tilewright.primitives.elementwise.sum import Sum
from tilewright.primitives.movement.concat import Concat
from tilewright.primitives.movement.elements import GatherElements, ScatterElements
from tilewright.primitives.movement.pad import Pad
from tilewright.primitives.movement.shuffle import Shuffle
from tilewright.primitives.reductions.cumsum import Cumsum
from tilewright.primitives.windows.resample import Resample

__all__ = [
    "broadcast_to",
    "concat",
    "cumsum",
    "gather_elements",
    "iota",
    "pad",
    "resample",
    "scatter_elements",
    "shuffle",
    "sum",
]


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


def broadcast_to(src: Any, shape: Dim | Sequence[Dim], **keywords: Unpack[Keywords]) -> Any:
    """`np.broadcast_to`, as a new array."""
    return submit(Broadcast(src, shape), keywords)


def pad(
    src: Any, padding: Sequence[Sequence[Dim]], mode: str = "constant", value: float = 0, **keywords: Unpack[Keywords]
) -> Any:
    """`np.pad`, with a pair (before, after) for each axis. `mode` is "constant", "edge", "reflect" or "wrap"."""
    return submit(Pad(src, padding, mode, value), keywords)


def cumsum(src: Any, axis: int = -1, *, reverse: bool = False, **keywords: Unpack[Keywords]) -> Any:
    """`np.cumsum`, or with `reverse` the sums from each element to the end."""
    return submit(Cumsum(src, axis, reverse), keywords)


def gather_elements(src: Any, indices: Any, axis: int = 0, **keywords: Unpack[Keywords]) -> Any:
    """`torch.gather`: the result has the shape of `indices`, which say where along `axis` each element comes from."""
    return submit(GatherElements(src, indices, axis), keywords)


def scatter_elements(
    src: Any, indices: Any, updates: Any, axis: int = 0, algorithm: str = "set", **keywords: Unpack[Keywords]
) -> Any:
    """A copy of `src` in which `updates` went where `indices` say, by "set", "add", "mul", "max" or "min"."""
    return submit(ScatterElements(src, indices, axis, updates, algorithm), keywords)


def _listed(srcs: Any, name: str) -> tuple[Any, ...]:
    if not isinstance(srcs, tuple | list):
        raise invalid_kind(f"{name}: srcs", "a list of arrays", srcs)
    if not srcs:
        raise invalid(f"{name}: srcs", "at least one array", srcs)
    return tuple(srcs)
