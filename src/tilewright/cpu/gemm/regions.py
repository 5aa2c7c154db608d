"""The rows of a Contract, grouped by which of their taps miss the padding. So no padded copy and no im2col is made."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Generic, NamedTuple

from tilewright.core.dims import Sizes, ceil_div, evaluate
from tilewright.cpu.codegen.args import Word
from tilewright.kernels.formula import Load
from tilewright.kernels.plan import Contract, WindowAxis

_Interval = tuple[range, dict[int, range]]  # of one axis of M, and by axis the taps that lie inside the source there


class KSegment(NamedTuple, Generic[Word]):
    """Steps [start, stop) of K, for which A lies `a_offset` bytes from where the row and the step alone put it."""

    a_offset: Word
    start: Word
    stop: Word


class Region(NamedTuple):
    """A box of rows that all sum over the same segments of K."""

    box: tuple[range, ...]  # along each axis of M
    rows: int
    segments: list[KSegment[int]]

    def tiles(self, mr: int) -> int:
        return math.ceil(self.rows / mr)


def a_load(kernel: Contract) -> Load:
    assert isinstance(kernel.a, Load)  # on a CPU, only B may be a formula
    return kernel.a


def padding_regions(kernel: Contract, sizes: Sizes) -> list[Region]:
    """Largest first."""
    extents, reduced = [evaluate(extent, sizes) for extent in kernel.sizes], range(kernel.kept, len(kernel.sizes))
    strides = [evaluate(a_load(kernel).stride(axis), sizes) * kernel.a.dtype.bits // 8 for axis in reduced]
    whole: dict[int, Iterable[_Interval]] = {m: [(range(extents[m]), {})] for m in range(kernel.batches, kernel.column)}
    windows = {along.axis: _intervals(along, extents, sizes) for along in kernel.window_axes}
    found = []
    for combination in itertools.product(*(windows.get(m, whole[m]) for m in whole)):
        inside = {axis: taps for _, limits in combination for axis, taps in limits.items()}
        box, spans = tuple(rows for rows, _ in combination), [inside.get(k, range(extents[k])) for k in reduced]
        found.append(Region(box, math.prod(map(len, box)), _segments(spans, extents[kernel.kept :], strides)))
    return sorted((region for region in found if region.rows), key=lambda region: -region.rows)


def _intervals(along: WindowAxis, extents: list[int], sizes: Sizes) -> Iterator[_Interval]:
    _, _, stride, dilation, padding, extent = (evaluate(dim, sizes) for dim in along)
    count, taps = extents[along.axis], extents[along.tap]
    crossings = {ceil_div(edge + padding - tap * dilation, stride) for tap in range(taps) for edge in (0, extent)}
    for start, stop in itertools.pairwise(sorted({0, count} | {at for at in crossings if 0 < at < count})):
        first, last = (min(max(ceil_div(edge + padding - start * stride, dilation), 0), taps) for edge in (0, extent))
        yield range(start, stop), {along.tap: range(first, last)}


def _segments(spans: list[range], extents: list[int], strides: list[int]) -> list[KSegment[int]]:
    """`spans` are of the reduced axes, which K counts together. Taps that lie side by side make one segment."""
    units = [math.prod(extents[axis + 1 :]) for axis in range(len(extents))]
    step, inner = strides[-1], len(spans) - 1
    while inner and len(spans[inner]) == extents[inner] and strides[inner - 1] == units[inner - 1] * step:
        inner -= 1
    found = []
    for taps in itertools.product(*spans[:inner]):
        k = sum(tap * unit for tap, unit in zip(taps, units))
        offset = sum(tap * stride for tap, stride in zip(taps, strides)) - k * step
        found.append(KSegment(offset, k + spans[inner].start * units[inner], k + spans[inner].stop * units[inner]))
    return found
