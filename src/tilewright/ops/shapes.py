"""Views, joins and positions. A view that would change nothing records no op."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from tilewright.api.movement import concat
from tilewright.compiler.tracing.traced import Traced
from tilewright.core.desc import Desc
from tilewright.core.dims import Dim, product
from tilewright.primitives.movement.indexing import Inside


def reshaped(x: Any, shape: Sequence[Dim]) -> Any:
    return x if x.shape == tuple(shape) else x.reshape(shape)


def flattened(x: Any, axis: int = 0) -> Any:
    """With `axis` and the later ones as one, as a norm over trailing axes needs them."""
    return reshaped(x, (*x.shape[:axis], product(x.shape[axis:])))


def along(x: Any, axis: int, rank: int) -> Any:
    """A vector or a scalar, shaped to broadcast along this axis."""
    return reshaped(x, [x.size if each == axis else 1 for each in range(rank)])


def permuted(x: Any, axes: Sequence[int]) -> Any:
    order = [axis % len(axes) for axis in axes]
    return x if order == sorted(order) else x.permuted(order) if isinstance(x, Desc) else x.transpose(order)


def swapped(x: Any, first: int = -2, second: int = -1) -> Any:
    """With two axes exchanged, if it has two."""
    axes = list(range(len(x.shape)))
    if len(axes) > 1:
        axes[first], axes[second] = axes[second], axes[first]
    return permuted(x, axes)


def channels_first(x: Any) -> Any:
    return permuted(x, (0, -1, *range(1, x.ndim - 1))) if x.ndim > 2 else x


def channels_last(x: Any) -> Any:
    return permuted(x, (0, *range(2, x.ndim), 1)) if x.ndim > 2 else x


def indexed(x: Any, axis: int, entry: Dim | slice | None) -> Any:
    """On one axis: by a position, by None for a new axis, or by a slice whose bounds the framework has clamped."""
    before = [slice(None)] * (axis % (x.ndim + (entry is None)))
    return x[(*before, Inside(entry) if isinstance(entry, slice) and isinstance(x, Traced) else entry)]


def split(x: Any, axis: int, lengths: Iterable[Dim]) -> list[Any]:
    return [indexed(x, axis, slice(*span)) for span in itertools.pairwise([0, *itertools.accumulate(lengths)])]


def joined(parts: Sequence[Any], axis: int) -> Any:
    """In torch and in its ONNX exports, an empty vector goes with parts of any rank."""
    kept = [part for part in parts if part.shape != (0,)] or parts[:1]
    return kept[0] if len(kept) == 1 else concat(kept, axis)


def raveled(position: Sequence[Any], shape: Sequence[Dim]) -> Any:
    """The row-major number of a position, as `np.ravel_multi_index` gives it."""
    number = position[0]
    for index, size in zip(position[1:], shape[1:]):
        number = number * size + index
    return number
