"""Fusing into a Reduce what goes over the same rows again with its results, while each row is in the cache.

So a softmax or a norm that a graph spells out in reductions and pointwise steps is one kernel.
"""

from dataclasses import replace

from tilewright.compiler.passes.kernel.flow import Flow
from tilewright.compiler.passes.kernel.fusing import is_contiguous, is_plain, joined, unit_axis
from tilewright.compiler.passes.kernel.inverse import is_affine
from tilewright.kernels.formula import Accumulator, Affine, Load, accumulator, axes_of, loop, nodes_of, reindex, rewrite
from tilewright.kernels.plan import Kernel

MAX_REDUCTIONS = 4


def fuse_rows(flow: Flow) -> None:
    for number in sorted(flow.kernels):
        if not _is_simple(flow, number):
            continue
        links = {place: n for place in flow.loads[number] if (n := flow.producer(place.buffer)) is not None}
        for link, first in sorted(links.items(), key=lambda pair: -pair[1]):
            if not flow.kernels[first].reductions or not _is_simple(flow, first):
                continue
            meeting = first if flow.can_move(number, first) else number if flow.can_move(first, number) else None
            if meeting is not None and (fused := _joined(flow, flow.kernels[first], number, link)):
                flow.take(first)
                flow.take(number)
                flow.put(meeting, fused)
                break


def _is_simple(flow: Flow, number: int) -> bool:
    return is_plain(flow.kernels[number]) and not flow.is_constant(number)


def _joined(flow: Flow, producer: Kernel, number: int, link: Load) -> Kernel | None:
    consumer, count = flow.kernels[number], len(producer.reductions)
    target = next(place for place, _ in producer.stores if place.buffer is link.buffer)
    has_passes = bool(nodes_of(Accumulator, *[reduction.term for reduction in consumer.reductions]))
    if has_passes and _varies(target, producer):  # each pass would work it out again
        return None
    if count + len(consumer.reductions) > MAX_REDUCTIONS or (at := _matched(producer, target, consumer, link)) is None:
        return None
    renumbered = [(x, accumulator(x.dtype, x.number + count)) for x in nodes_of(Accumulator, *consumer.formulas())]
    moved = consumer.rewritten(lambda old: rewrite(reindex(old, at), given=dict(renumbered)), sizes=producer.sizes)
    rows = (place for place in producer.loads() if _varies(place, producer))
    if (axis := next((n for place in rows if (n := unit_axis(place, producer.sizes)) is not None), None)) is None:
        return None
    places = [*moved.loads(), *(place for place, _ in moved.stores if _varies(place, producer))]
    if not all(is_affine(x) for x, _ in moved.stores) or not all(is_contiguous(x, axis) for x in places):
        return None
    return joined(flow, producer, replace(moved, reduced=producer.reduced), number, link.buffer)


def _varies(place: Load, producer: Kernel) -> bool:
    return any(axis >= producer.kept for axis in axes_of(place))


def _matched(producer: Kernel, target: Load, consumer: Kernel, link: Load) -> list[Affine] | None:
    """The producer's loop for each of the consumer's. Rows are told apart by where their results lie."""
    if not is_affine(target) or not is_affine(link):
        return None
    free, at = [axis for axis, extent in enumerate(producer.sizes) if extent != 1], list[Affine]()
    for own, extent in enumerate(consumer.sizes):
        if extent == 1:
            at.append(Affine())
            continue
        alike = (n for n in free if (producer.sizes[n], target.stride(n)) == (extent, link.stride(own)))
        axis = next(alike, None)
        if axis is None or (consumer.reductions and (axis < producer.kept) != (own < consumer.kept)):
            return None
        free.remove(axis)
        at.append(loop(axis))
    return None if free else at
