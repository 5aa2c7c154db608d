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
from tilewright.primitives.movement import advanced  # noqa: F401  so that pickles find its ops
from tilewright.primitives.movement.concat import Concat
from tilewright.primitives.movement.elements import GatherElements, ScatterElements
from tilewright.primitives.movement.pad import Pad
from tilewright.primitives.movement.shuffle import Shuffle
from tilewright.primitives.serial.scan import Cumsum
from tilewright.primitives.windows.resample import Resample


def resample(
    src: Any,
    size: Dim | Sequence[Dim],
    algorithm: str = "nearest",
    *,
    align_corners: bool = False,
    **keywords: Unpack[Keywords],
) -> Any:
    """Resizes images by interpolation.

    Args:
        src: (N, C, *spatial), with one to three spatial axes.
        size: the new spatial size: one integer, or one for each axis.
        algorithm: "nearest", which is PyTorch's "nearest-exact", or "linear".
        align_corners: whether the centres of the corner pixels align, in place of the images' edges.
        keywords: the shared ones, in `help(tw)`.
    Returns: (N, C, *size).
    """
    return submit(Resample(src, size, algorithm, align_corners=align_corners), keywords)


def shuffle(src: Any, groups: int, axis: int = 1, **keywords: Unpack[Keywords]) -> Any:
    """Cuts `axis` of `src` into `groups` equal runs and interleaves them, as PyTorch's `channel_shuffle` does.

    Returns an array of the same shape. For `keywords`, see `help(tw)`.
    """
    return submit(Shuffle(src, groups, axis), keywords)


def concat(srcs: Sequence[Any], axis: int, **keywords: Unpack[Keywords]) -> Any:
    """Joins the list `srcs` along `axis`, as `np.concatenate` does. Each array may have its own type and layout.

    Returns the joined array. For `keywords`, see `help(tw)`.
    """
    return submit(Concat(_listed(srcs, "concat"), axis), keywords)


def iota(shape: Dim | Sequence[Dim], axis: int = 0, **keywords: Unpack[Keywords]) -> Any:
    """Returns an s32 array of `shape` whose elements are their indices along `axis`. For `keywords`, see `help(tw)`."""
    return submit(Iota(shape, axis), keywords)


def sum(srcs: Sequence[Any], scales: Sequence[float] | None = None, **keywords: Unpack[Keywords]) -> Any:
    """Adds up `srcs`, a list of arrays of one shape, each times its Python number in `scales`.

    Returns an array of that shape. To sum along an axis, use `tw.reduce`. For `keywords`, see `help(tw)`.
    """
    return submit(Sum(_listed(srcs, "sum"), scales), keywords)


def broadcast_to(src: Any, shape: Dim | Sequence[Dim], **keywords: Unpack[Keywords]) -> Any:
    """Returns `src` broadcast to `shape` by NumPy's rules, as a new array. For `keywords`, see `help(tw)`."""
    return submit(Broadcast(src, shape), keywords)


def pad(
    src: Any, padding: Sequence[Sequence[Dim]], mode: str = "constant", value: float = 0, **keywords: Unpack[Keywords]
) -> Any:
    """Adds elements at both ends of each axis, as `np.pad` does.

    Args:
        padding: a pair (before, after) for each axis of `src`. A negative number cuts.
        mode: "constant", which fills with `value`, or "edge", "reflect", "symmetric" or "wrap".
        keywords: the shared ones, in `help(tw)`.
    Returns: the padded array.
    """
    return submit(Pad(src, padding, mode, value), keywords)


def cumsum(src: Any, axis: int = -1, *, reverse: bool = False, **keywords: Unpack[Keywords]) -> Any:
    """Sums `src` along `axis` from the start to each element, or with `reverse` from each element to the end.

    Returns an array of the same shape. For `keywords`, see `help(tw)`.
    """
    return submit(Cumsum(src, axis, reverse), keywords)


def gather_elements(src: Any, indices: Any, axis: int = 0, **keywords: Unpack[Keywords]) -> Any:
    """Reads one element for each index, as `torch.gather` does: `dst[a, i, b] = src[a, indices[a, i, b], b]`.

    Args:
        indices: integer positions along `axis`, with the rank of `src`. A negative one counts from the end.
        keywords: the shared ones, in `help(tw)`.
    Returns: an array with the shape of `indices`.
    """
    return submit(GatherElements(src, indices, axis), keywords)


def scatter_elements(
    src: Any, indices: Any, updates: Any, axis: int = 0, algorithm: str = "set", **keywords: Unpack[Keywords]
) -> Any:
    """Writes one element for each index into a copy of `src`: `dst[a, indices[a, i, b], b] = updates[a, i, b]`.

    Args:
        indices: integer positions along `axis`, with the rank of `src`. Repeated ones are applied in order.
        updates: broadcasts to the shape of `indices`.
        algorithm: "set", or how an update combines with what is there: "add", "mul", "max" or "min".
        keywords: the shared ones, in `help(tw)`.
    Returns: the copy. With `out=src`, nothing is copied.
    """
    return submit(ScatterElements(src, indices, axis, updates, algorithm), keywords)


def _listed(srcs: Any, name: str) -> tuple[Any, ...]:
    if not isinstance(srcs, tuple | list):
        raise invalid_kind(f"{name}: srcs", "a list of arrays", srcs)
    if not srcs:
        raise invalid(f"{name}: srcs", "at least one array", srcs)
    return tuple(srcs)
