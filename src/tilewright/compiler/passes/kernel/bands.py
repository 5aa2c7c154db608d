"""Running a chain of kernels band by band, so that what passes between them never leaves a core's cache.

A band is some rows of the last kernel's result. One thread takes it through the whole chain, with memory of its own for
the links. Where a window reads the rows around its own, neighbouring bands both compute those. No result changes.
"""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilewright.compiler.passes.kernel.flow import Flow
from tilewright.core.dims import Dim, ceil_div, evaluate, is_static, maximum, minimum, variable
from tilewright.kernels.formula import Buffer, Expr, Load, load, loop, nodes_of, reindex, rewrite
from tilewright.kernels.plan import Contract, Kernel, Map, Repeat, Window, WindowAxis
from tilewright.kernels.repeat import STEP

MAX_KERNELS = 4
_SMALL_N = 8  # up to which the order of a Contract's sums may depend on its M
# In cycles: to write a byte beyond the cache and read it back, to read a byte of weights again, and to start a kernel.
_SPILL, _REREAD, _START = 0.2, 0.05, 1000


class _Stage(NamedTuple):
    """A kernel of a chain. Its `axes` are cut: the rows, after the images if those are taken one by one."""

    kernel: Kernel
    axes: tuple[int, ...]

    @property
    def rows(self) -> int:
        return evaluate(self.kernel.sizes[self.axes[-1]])

    @property
    def window(self) -> WindowAxis:
        """From its rows to those of its source."""
        plain = WindowAxis(self.axes[-1], self.axes[-1], 1, 0, 0, self.rows)
        return next((along for along in self.kernel.window_axes if along.axis == self.axes[-1]), plain)

    def reach(self, rows: int) -> int:
        _, tap, stride, dilation, _, extent = map(evaluate, self.window)
        return min((rows - 1) * stride + (evaluate(self.kernel.sizes[tap]) - 1) * dilation + 1, extent)


class _Banding(NamedTuple):
    gain: float  # in cycles
    stages: Sequence[_Stage]  # from the last back
    bands: int  # in an image


def band_chains(flow: Flow) -> None:
    if flow.plan.graph.bounds or not is_static(*(size for view in flow.plan.inputs for size in view.shape)):
        return  # each new size would have to bind every band again
    numbers = [number for number in sorted(flow.kernels) if not flow.is_constant(number)]
    while numbers and flow.plan.target_info.cache_bytes:
        options = (banding for stages in _chains(flow, numbers[-MAX_KERNELS:]) for banding in _bandings(flow, stages))
        best = max(options, key=lambda banding: banding.gain, default=None)
        if best is None or best.gain <= 0:
            numbers.pop()
            continue
        for kernel in _banded(best):
            flow.put(numbers.pop(), kernel)


def _chains(flow: Flow, numbers: list[int]) -> Iterator[list[_Stage]]:
    """Those that end with the last of these kernels."""
    last, info = flow.kernels[numbers[-1]], flow.plan.target_info
    if all(_link(flow, *pair, info.cache_bytes * info.cores) is None for pair in itertools.pairwise(numbers)):
        return
    if (link := _link(flow, *numbers[-2:])) is None:
        return
    kept = (axis for axis in range(last.kept) if last.sizes[axis] != 1)
    outermost = sorted(kept, key=lambda axis: -evaluate(link.stride(axis)))
    for depth in range(1, min(len(outermost), 3)):
        stages = [_Stage(last, tuple(outermost[:depth]))]
        for consumer, producer in itertools.pairwise(reversed(numbers)):
            if not _can_cut(stages[-1]) or (place := _link(flow, producer, consumer)) is None:
                break
            stage = _producing(flow.kernels[producer], stages[-1], place)
            if not stage or not _can_cut(stage) or not last.writes().isdisjoint(last.reads() | stage.kernel.reads()):
                break
            yield (stages := [*stages, stage])


def _link(flow: Flow, producer: int, consumer: int, least_bytes: int = 0) -> Load | None:
    """The consumer's one load of the producer's one result, which nothing else needs."""
    if len(stores := flow.kernels[producer].stores) != 1:
        return None
    buffer = stores[0].place.buffer
    if buffer in flow.external or flow.producer(buffer) is None or flow.readers[buffer] != [consumer]:
        return None
    place, *more = (place for place in flow.loads[consumer] if place.buffer is buffer)
    return None if more or not is_static(buffer.nbytes) or evaluate(buffer.nbytes) < least_bytes else place


def _can_cut(stage: _Stage) -> bool:
    kernel, axes = stage
    if type(kernel) not in (Map, Window, Contract) or kernel.repeat or kernel.spans or not is_static(*kernel.dims()):
        return False
    places, sliding = kernel.places(), [along.axis for along in kernel.window_axes]
    if any(place.divisors(axis) for place in places for axis in axes) or not {*axes[:-1]}.isdisjoint(sliding):
        return False
    if isinstance(kernel, Contract):
        has_one_order = kernel.scale is None and evaluate(kernel.sizes[kernel.column]) > _SMALL_N
        return has_one_order and all(kernel.batches <= axis < kernel.column for axis in axes)
    taps = [along.tap for along in kernel.window_axes]
    has_one_order = all(axis in taps or kernel.sizes[axis] == 1 for axis in range(kernel.kept, len(kernel.sizes)))
    return has_one_order and axes[-1] not in sliding[-1:]  # a Window's code depends on its pixels along a row


def _producing(kernel: Kernel, consumer: _Stage, place: Load) -> _Stage | None:
    """The kernel, cut along the axes that are the consumer's in their link."""
    target, along = kernel.stores[0].place, consumer.window
    pitches = [*map(place.stride, consumer.axes[:-1]), place.stride(along.axis) // along.stride]
    extents = [*(consumer.kernel.sizes[axis] for axis in consumer.axes[:-1]), along.extent]
    own = {(target.stride(axis), kernel.sizes[axis]): axis for axis in range(kernel.kept)}
    if target.dtype is not place.dtype or not all(pair in own for pair in zip(pitches, extents)):
        return None
    if isinstance(consumer.kernel, Contract) and place in nodes_of(Load, consumer.kernel.b):
        return None
    stage = _Stage(kernel, tuple(own[pair] for pair in zip(pitches, extents)))
    is_read_by_rows = _stays_in_a_row(
        place, consumer.kernel.sizes, consumer.kernel.window_axes, consumer.axes, pitches[-1]
    )
    return stage if is_read_by_rows and _stays_in_a_row(target, kernel.sizes, (), stage.axes, pitches[-1]) else None


def _stays_in_a_row(
    place: Load, sizes: Sequence[Dim], windows: Sequence[WindowAxis], cut: Sequence[int], pitch: Dim
) -> bool:
    """Whether the other loops keep it within the `pitch` elements of the row that the `cut` ones pick."""
    if (
        not place.is_regular
        or place.dtype.bits < 8
        or not is_static(pitch, place.offset, *(t.stride for t in place.terms))
    ):
        return False
    first, reach, done = evaluate(place.offset), 0, set(cut)
    for along in windows:
        axis, tap, stride, dilation, padding, extent = map(evaluate, along)
        unit, rest = divmod(evaluate(place.stride(axis)), stride)
        if rest == 0 and not place.divisors(axis) and (sizes[tap] == 1 or place.stride(tap) == unit * dilation):
            first, reach = first + unit * padding, reach + (axis not in cut) * unit * (extent - 1)
            done |= {axis, tap}
        elif axis in cut:
            return False
    reach += sum(evaluate((sizes[axis] - 1) // n * stride) for axis, n, stride in place.terms if axis not in done)
    return all(evaluate(term.stride) > 0 for term in place.terms) and first >= 0 and first + reach < evaluate(pitch)


def _bandings(flow: Flow, stages: Sequence[_Stage]) -> Iterator[_Banding]:
    """With the fewest bands whose links fit the cache, and with a few more, which threads may share better."""
    info, (last, *earlier) = flow.plan.target_info, stages
    images = math.prod(evaluate(last.kernel.sizes[axis]) for axis in last.axes[:-1])
    buffers = (stage.kernel.stores[0].place.buffer for stage in earlier)
    spilled = sum(size for buffer in buffers if (size := evaluate(buffer.nbytes)) >= info.cache_bytes * info.cores)
    weights = sum(evaluate(b.nbytes) for stage in stages for b in stage.kernel.reads() if b.is_constant)

    def fits(bands: int) -> bool:
        return sum(map(_band_bytes, earlier, _rows(stages, bands)[1:])) <= info.cache_bytes

    least = 1 + bisect.bisect(range(1, last.rows + 1), False, key=fits)
    for bands in range(least, min(least + info.cores, last.rows) + 1):
        steps = ceil_div(images * bands, info.cores) * info.cores  # as many as take the same time
        shares = (steps * rows / (images * stage.rows) for stage, rows in zip(stages, _rows(stages, bands)))
        repeated = sum(_cycles(stage.kernel) * (share - 1) for stage, share in zip(stages, shares))
        yield _Banding(spilled * _SPILL - repeated - steps * (weights * _REREAD + len(stages) * _START), stages, bands)


def _rows(stages: Sequence[_Stage], bands: int) -> list[int]:
    """That each stage computes for a band."""
    first = ceil_div(stages[0].rows, bands)
    return [*itertools.accumulate(stages[:-1], lambda rows, stage: stage.reach(rows), initial=first)]


def _band_bytes(stage: _Stage, rows: int) -> int:
    target = stage.kernel.stores[0].place
    return rows * evaluate(target.stride(stage.axes[-1])) * target.dtype.bits // 8


def _cycles(kernel: Kernel) -> float:
    points = math.prod(map(evaluate, kernel.sizes))
    return points / (32 * kernel.dot.k_pack) if isinstance(kernel, Contract) else points / 16


def _banded(banding: _Banding) -> list[Kernel]:
    """From the last back. Every band has as many rows, so those at the ends are moved inwards."""
    _, stages, bands = banding
    rows, last = _rows(stages, bands), stages[0]
    image, start = variable(STEP) // bands, minimum(variable(STEP) % bands * rows[0], last.rows - rows[0])
    links: dict[Buffer, tuple[Buffer, Dim]] = {}  # the thread's own memory for each, and what of the whole precedes it
    kernels = []
    for number, (stage, count) in enumerate(zip(stages, rows)):
        starts = dict(zip(stage.axes[::-1], (start, image)))
        if number:
            target = stage.kernel.stores[0].place
            skipped = sum(target.stride(axis) * first for axis, first in starts.items())
            links[target.buffer] = Buffer(_band_bytes(stage, count)), skipped
        kernels.append(_cut(stage, starts, count))
        along = stage.window
        start = minimum(maximum(start * along.stride - along.padding, 0), along.extent - stage.reach(count))

    def moved(node: Expr) -> Expr:
        if not isinstance(node, Load) or node.buffer not in links:
            return node
        own, skipped = links[node.buffer]
        return load(node.dtype, own, node.offset - skipped, node.terms)

    images = math.prod(evaluate(last.kernel.sizes[axis]) for axis in last.axes[:-1])
    repeat = Repeat(images * bands, private=tuple(own for own, _ in links.values()))
    return [kernel.rewritten(lambda formulas: rewrite(formulas, moved), repeat=repeat) for kernel in kernels]


def _cut(stage: _Stage, starts: dict[int, Dim], rows: int) -> Kernel:
    kernel, row = stage.kernel, stage.axes[-1]
    sizes = tuple(rows if axis == row else 1 if axis in starts else size for axis, size in enumerate(kernel.sizes))
    windows = tuple(
        along._replace(padding=along.padding - starts[row] * along.stride) if along.axis == row else along
        for along in kernel.window_axes
        if along.axis != row or along.meets_padding(kernel.sizes) or isinstance(kernel, Window)
    )
    at = [loop(axis) + starts.get(axis, 0) for axis in range(len(sizes))]
    return kernel.rewritten(lambda formulas: reindex(formulas, at), sizes=sizes, window_axes=windows)
