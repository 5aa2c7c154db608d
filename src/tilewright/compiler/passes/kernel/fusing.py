"""What the fusion passes share: store-to-load forwarding, and the limits on a fused kernel."""

from dataclasses import replace

from tilewright.compiler.passes.kernel.flow import Flow
from tilewright.compiler.passes.kernel.inverse import is_affine
from tilewright.core.dims import Shape, evaluate, product
from tilewright.core.dtypes import F32
from tilewright.kernels.conversion import decode, encode
from tilewright.kernels.formula import Buffer, Expr, Load, axes_of, load, nodes, rewrite
from tilewright.kernels.plan import Kernel, Map, Reduce

MAX_NODES = 512  # of a kernel's formulas, which bounds the time to fuse and to compile it
MAX_STREAMS = 16  # with more, addresses spill and prefetching fails
MAX_STORES = 4
MIN_RUN = 16  # elements that an engine wants to find side by side
LARGE = 1 << 14  # points. Fewer take microseconds anyway, and would not repay more code.
REUSE = 8  # readings of each element, from which an operand is worth packing
_ENCODING_NODES = 12  # the most that a rounding to 16 bits takes


def forwarded(flow: Flow, place: Load, stored: Expr, is_last_use: bool) -> dict[Expr, Expr]:
    """What stands for `place`, where `stored` would have been. A rounding goes only if nobody else sees it."""
    given: dict[Expr, Expr] = {place: stored}
    if is_last_use and (dtype := flow.roundings.get(place.buffer)):
        for part in nodes([stored])[-_ENCODING_NODES:]:
            if part.dtype is F32 and encode(part, dtype) is stored:
                given[decode(place, dtype)] = part
    return given


def is_plain(kernel: Kernel) -> bool:
    """Whether it is a Map or a Reduce that runs once, over the whole of its loops, in any order."""
    is_nest = type(kernel) is Map or (type(kernel) is Reduce and bool(kernel.reductions) and not kernel.in_order)
    return is_nest and not (kernel.window_axes or kernel.spans or kernel.repeat or kernel.fault)


def is_single_map(kernel: Kernel) -> bool:
    return type(kernel) is Map and is_plain(kernel) and len(kernel.stores) == 1


def is_large(kernel: Kernel) -> bool:
    """Or may be, at run time."""
    points = product(kernel.sizes)
    return (not isinstance(points, int) or points >= LARGE) and not kernel.is_rare


def is_legal(kernel: Kernel) -> bool:
    """Whether it is small enough, and reads nothing that it may have overwritten."""
    loads, written = kernel.loads(), kernel.writes()
    is_in_place = any(place.buffer in written for place in loads)
    if is_in_place and (len(kernel.stores) > 1 or kernel.overwrites_its_input()):
        return False
    streams = sum(len(place.terms) > 0 for place in loads) + len(kernel.stores) - 1
    return streams <= MAX_STREAMS and len(kernel.parts) <= MAX_NODES


def unit_axis(place: Load, sizes: Shape) -> int | None:
    return next((axis for axis, extent in enumerate(sizes) if extent != 1 and place.stride(axis) == 1), None)


def is_contiguous(place: Load, axis: int | None) -> bool:
    """Whether neighbours along `axis` lie side by side, or are one element."""
    if axis is None:
        return True
    is_even = all(divisor % MIN_RUN == 0 for divisor in place.divisors(axis))
    return place.stride(axis) in (0, 1) and is_even and axis not in axes_of(place.further)


def is_reused(kernel: Kernel, place: Load) -> bool:
    """Whether it is small beside the kernel's work, so that `pack.py` will see to any stride that it has."""
    times = product(extent for axis, extent in enumerate(kernel.sizes) if axis not in axes_of(place))
    return is_large(kernel) and evaluate(times) >= REUSE and is_affine(place) and place.buffer not in kernel.writes()


def joined(flow: Flow, producer: Kernel, consumer: Kernel, number: int, link: Buffer) -> Kernel | None:
    """The producer, doing the consumer's work too. `consumer` is kernel `number`, moved to the producer's loops."""
    written = producer.writes()
    if not written.isdisjoint(consumer.writes()):
        return None
    known = {buffer for buffer in written if buffer is link or flow.producer(buffer) is not None}
    dead = {buffer for buffer in known if flow.readers[buffer] == [number] and buffer not in flow.external}
    if flow.producer(link) is None:  # the consumer joins other kernels too, and there it still loads the rest
        dead &= {link}
    stored, given = {_bare(place, producer.sizes): value for place, value in producer.stores}, dict[Expr, Expr]()
    for place in consumer.loads():
        if (buffer := place.buffer) in written:
            if buffer not in known or (value := stored.get(_bare(place, producer.sizes))) is None:
                return None
            given |= forwarded(flow, place, value, is_last_use=buffer in dead)
    consumer = consumer.rewritten(lambda formulas: rewrite(formulas, given=given))
    stores = (*consumer.stores, *(store for store in producer.stores if store.place.buffer not in dead))
    reductions, ops = producer.reductions + consumer.reductions, producer.ops + consumer.ops
    fused = replace(producer, reductions=reductions, stores=stores, ops=ops)
    return fused if len(stores) <= MAX_STORES and is_legal(fused) else None


def _bare(place: Load, sizes: Shape) -> Load:
    """Without the terms of loops that run once, so that equal places are one formula."""
    terms = (term for term in place.terms if sizes[term.axis] != 1)
    return load(place.dtype, place.buffer, place.offset, terms, *place.operands)
