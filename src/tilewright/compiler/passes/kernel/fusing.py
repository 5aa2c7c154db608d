"""What the ways of fusing share: putting a stored formula for a load of it, and judging the outcome."""

from dataclasses import replace

from tilewright.compiler.passes.kernel.flow import Flow
from tilewright.core.dims import Shape
from tilewright.core.dtypes import F32
from tilewright.kernels.conversion import decode, encode
from tilewright.kernels.formula import Buffer, Expr, axes_of, load, nodes, rewrite
from tilewright.kernels.plan import Kernel

MOST_PARTS = 512  # of a kernel's formulas, which bounds the time to fuse and to compile it
MOST_STREAMS = 16  # with more, addresses spill and prefetching fails
MOST_STORES = 4
NEIGHBOURS = 16  # elements that an engine wants to find side by side
_ENCODING_PARTS = 12


def forwarded(flow: Flow, place: Expr, stored: Expr, is_last_use: bool) -> dict[Expr, Expr]:
    """What stands for `place`, where `stored` would have been. A rounding goes only if nobody else sees it."""
    given = {place: stored}
    if is_last_use and (dtype := flow.roundings.get(place.buffer)):
        for part in nodes([stored])[-_ENCODING_PARTS:]:
            if part.dtype is F32 and encode(part, dtype) is stored:
                given[decode(place, dtype)] = part
    return given


def is_sound(kernel: Kernel) -> bool:
    """Whether it is small enough, and reads nothing that it may have overwritten."""
    loads, written = kernel.loads(), kernel.writes()
    is_in_place = any(place.buffer in written for place in loads)
    if is_in_place and (len(kernel.stores) > 1 or kernel.overwrites_its_input()):
        return False
    streams = sum(len(place.terms) > 0 for place in loads) + len(kernel.stores) - 1
    return streams <= MOST_STREAMS and len(nodes(kernel.formulas())) <= MOST_PARTS


def unit_axis(place: Expr, sizes: Shape) -> int | None:
    return next((axis for axis, extent in enumerate(sizes) if extent != 1 and place.stride(axis) == 1), None)


def runs_along(place: Expr, axis: int | None) -> bool:
    """Whether neighbours along `axis` lie side by side, or are one element."""
    if axis is None:
        return True
    is_even = all(divisor % NEIGHBOURS == 0 for divisor in place.divisors(axis))
    return place.stride(axis) in (0, 1) and is_even and axis not in axes_of(place.further)


def joined(flow: Flow, host: Kernel, guest: Kernel, number: int, link: Buffer) -> Kernel | None:
    """The host, doing the guest's work too. `guest` is kernel `number`, moved to the host's loops."""
    written = host.writes()
    if not written.isdisjoint(guest.writes()):
        return None
    known = {buffer for buffer in written if buffer is link or flow.maker(buffer) is not None}
    spent = {buffer for buffer in known if flow.readers[buffer] == [number] and buffer not in flow.outside}
    if flow.maker(link) is None:  # the guest joins other kernels too, and there it still loads the rest
        spent &= {link}
    stored, given = {_bare(place, host.sizes): value for place, value in host.stores}, dict[Expr, Expr]()
    for place in guest.loads():
        if (buffer := place.buffer) in written:
            if buffer not in known or (value := stored.get(_bare(place, host.sizes))) is None:
                return None
            given |= forwarded(flow, place, value, is_last_use=buffer in spent)
    guest = guest.rewritten(lambda formulas: rewrite(formulas, given=given))
    stores = (*guest.stores, *(store for store in host.stores if store.place.buffer not in spent))
    fused = replace(host, reductions=host.reductions + guest.reductions, stores=stores, ops=host.ops + guest.ops)
    return fused if len(stores) <= MOST_STORES and is_sound(fused) else None


def _bare(place: Expr, sizes: Shape) -> Expr:
    """Without the terms of loops that run once, so that equal places are one formula."""
    buffer, offset, terms = place.buffer, place.offset, place.terms
    return load(place.dtype, buffer, offset, (term for term in terms if sizes[term.axis] != 1), *place.operands)
