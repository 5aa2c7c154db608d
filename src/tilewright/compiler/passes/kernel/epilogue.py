"""Epilogue fusion: a Map joins the kernels that produce one of its operands, which then store the Map's results too.

A copy is a Map as well, so this is how a producer comes to write straight into a concat, a cache or another layout.
"""

from dataclasses import replace

from tilewright.compiler.passes.kernel.flow import Flow
from tilewright.compiler.passes.kernel.fusing import is_contiguous, joined, unit_axis
from tilewright.compiler.passes.kernel.inverse import RowMajorMap, is_affine, position, split_for
from tilewright.core.dims import product
from tilewright.kernels.attention import OverScores
from tilewright.kernels.formula import Buffer, Load, axes_of
from tilewright.kernels.plan import Contract, Kernel, Map
from tilewright.kernels.serial import Serial

MAX_PRODUCERS = 8


def fuse_epilogues(flow: Flow) -> None:
    for number in sorted(flow.kernels):
        kernel = flow.kernels[number]
        if type(kernel) is not Map or kernel.repeat or flow.is_constant(number):
            continue
        links = {place: producers for place in flow.loads[number] if (producers := _producers(flow, place))}
        for link in sorted(links, key=lambda place: -links[place][-1]):
            if _fuse(flow, links[link], number, link):
                break


def _producers(flow: Flow, link: Load) -> list[int]:
    """The kernels that between them write each element once, such as the parts of a concat or a deconvolution."""
    buffer = link.buffer
    if (producer := flow.producer(buffer)) is not None:
        return [producer]
    writers = flow.writers[buffer]
    if not 1 < len(writers) <= MAX_PRODUCERS or buffer in flow.plan.overwritten:
        return []
    if any(isinstance(flow.kernels[n], Serial) for n in writers):  # its stores lie inside its statements
        return []
    stores = [(flow.kernels[n], place) for n in writers for place in _targets(flow.kernels[n], buffer)]
    if any(each.repeat or each.spans or not is_affine(place) or buffer in each.reads() for each, place in stores):
        return []
    count = sum(product(kernel.sizes[axis] for axis in axes_of(place)) for kernel, place in stores)
    return list(writers) if count * (link.dtype.bits // 8) == buffer.nbytes else []


def _fuse(flow: Flow, producers: list[int], consumer: int, link: Load) -> bool:
    numbers = producers  # that the fused kernels get
    if any(flow.is_constant(producer) or flow.kernels[producer].fault for producer in producers):
        return False
    if not flow.can_move(consumer, producers[0], despite=link.buffer):
        numbers = [consumer]
        if len(producers) > 1 or not flow.can_move(producers[0], consumer):
            return False
    if (row_major := RowMajorMap.of(flow.kernels[consumer], link)) is None:
        return False
    fused = []
    for producer in producers:
        if (kernel := _joined(flow, flow.kernels[producer], row_major, link, consumer)) is None:
            return False
        fused.append(kernel)
    for number in (*producers, consumer):
        flow.take(number)
    for number, kernel in zip(numbers, fused):
        flow.put(number, kernel)
    return True


def _joined(flow: Flow, producer: Kernel, consumer: RowMajorMap, link: Load, number: int) -> Kernel | None:
    """`link` is the consumer's load of a result of the producer's."""
    [target, *others] = _targets(producer, link.buffer)
    if others or target.dtype is not link.dtype or (found := position(consumer, target, producer.sizes)) is None:
        return None
    if split := split_for(producer, found):
        return _joined(flow, split, consumer, link, number)
    if found.quotients and producer.window_axes and not isinstance(producer, Contract):
        return None
    moved, written = consumer.kernel.rewritten(found.moved), producer.writes()
    if isinstance(producer, OverScores) and (len(moved.stores) > 1 or len(written & moved.reads()) > 1):
        return None  # its results are ready at different times
    axis = unit_axis(target, producer.sizes)  # the one that vectors run along
    if isinstance(producer, Contract):
        axis = producer.column if producer.sizes[producer.column] != 1 else None
    if not all(place.buffer in written or is_contiguous(place, axis) for place in moved.loads()):
        return None
    if not all(_can_store(producer, place, axis) for place, _ in moved.stores):
        return None
    return joined(flow, producer, replace(moved, sizes=producer.sizes), number, link.buffer)


def _targets(kernel: Kernel, buffer: Buffer) -> list[Load]:
    return [place for place, _ in kernel.stores if place.buffer is buffer]


def _can_store(producer: Kernel, place: Load, axis: int | None) -> bool:
    """Whether the producer can store there as quickly as a Map. A Contract transposes its tiles."""
    if isinstance(producer, Contract) and is_affine(place) and place.stride(producer.column - 1) == 1:
        return True
    return place.is_regular and is_contiguous(place, axis)
