"""The rows of a Contract, grouped by which taps lie inside the padding. So no padded copy and no im2col is made."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from tilewright.core.dims import Sizes, ceil_div, evaluate
from tilewright.cpu.gemm.brgemm import KSegment
from tilewright.kernels.plan import Contract, WindowAxis


class Box(NamedTuple):
    rows: tuple[range, ...]  # of each row axis
    runs: list[KSegment]

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(map(len, self.rows))


def boxes(kernel: Contract, sizes: Sizes) -> list[Box]:
    """Largest first."""
    extents = [evaluate(extent, sizes) for extent in kernel.sizes]
    window_axes = {along.axis: WindowAxis(*(evaluate(dim, sizes) for dim in along)) for along in kernel.window_axes}
    reduced = range(kernel.kept, len(extents))
    strides = [evaluate(kernel.a.stride(axis), sizes) * kernel.a.dtype.bits // 8 for axis in reduced]
    pieces: list[list[tuple[range, dict[int, range]]]] = [
        list(_stretches(window_axes[axis], extents)) if axis in window_axes else [(range(extents[axis]), {})]
        for axis in range(kernel.batches, kernel.column)
    ]
    found = []
    for combination in itertools.product(*pieces):
        inside = {tap: taps for _, limits in combination for tap, taps in limits.items()}
        spans = [inside.get(axis, range(extents[axis])) for axis in reduced]
        found.append(Box(tuple(rows for rows, _ in combination), _runs(spans, extents[kernel.kept :], strides)))
    return sorted((box for box in found if box.count), key=lambda box: -box.count)


def _stretches(along: WindowAxis, extents: list[int]) -> Iterator[tuple[range, dict[int, range]]]:
    """Stretches of the slide's axis whose windows have the same taps inside."""
    _, _, stride, dilation, padding, extent = map(int, along)
    count, taps = extents[along.axis], extents[along.tap]
    crossings = {ceil_div(edge + padding - tap * dilation, stride) for tap in range(taps) for edge in (0, extent)}
    cuts = sorted({0, count} | {cut for cut in crossings if 0 < cut < count})
    for start, stop in itertools.pairwise(cuts):
        first, last = (min(max(ceil_div(edge + padding - start * stride, dilation), 0), taps) for edge in (0, extent))
        yield range(start, stop), {along.tap: range(first, last)}


def _runs(spans: list[range], extents: list[int], strides: list[int]) -> list[KSegment]:
    """`spans` are of the taps and the depth, which are counted together. Taps that lie side by side make one run."""
    units = [math.prod(extents[axis + 1 :]) for axis in range(len(extents))]
    step, inner = strides[-1], len(spans) - 1
    while inner and len(spans[inner]) == extents[inner] and strides[inner - 1] == units[inner - 1] * step:
        inner -= 1
    runs = []
    for taps in itertools.product(*spans[:inner]):
        flat = sum(tap * unit for tap, unit in zip(taps, units))
        offset = sum(tap * stride for tap, stride in zip(taps, strides)) - flat * step
        runs.append(KSegment(offset, flat + spans[inner].start * units[inner], flat + spans[inner].stop * units[inner]))
    return runs
