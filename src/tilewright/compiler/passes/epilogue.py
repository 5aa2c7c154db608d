"""Fusing a Map into the kernel that makes one of its operands, which then stores the Map's results too.

A copy is a Map as well, so this is how a producer comes to write straight into a concat, a cache or another layout.
"""

from dataclasses import replace

from tilewright.compiler.passes.flow import Flow
from tilewright.compiler.passes.fusing import forwarded, is_sound, runs_along, unit_axis
from tilewright.compiler.passes.inverse import Filling, is_plain, position, split_for
from tilewright.core.dims import Shape
from tilewright.kernels.attention import OverScores
from tilewright.kernels.formula import ALWAYS, ZERO, Buffer, Expr, load, rewrite
from tilewright.kernels.plan import Contract, Kernel, Map, Store

MOST_STORES = 4


def fuse_epilogues(flow: Flow) -> None:
    for number in sorted(flow.kernels):
        kernel = flow.kernels[number]
        if type(kernel) is not Map or kernel.repeat or flow.is_early(number):
            continue
        makers = {place: host for place in flow.loads[number] if (host := flow.maker(place.detail.buffer)) is not None}
        for place in sorted(makers, key=makers.__getitem__, reverse=True):
            if _fuse(flow, makers[place], number, place):
                break


def _fuse(flow: Flow, host: int, guest: int, place: Expr) -> bool:
    if flow.is_early(host) or flow.kernels[host].fault:
        return False
    where = host if flow.can_move(guest, host) else guest if flow.can_move(host, guest) else None
    if where is None or (filling := Filling.of(flow.kernels[guest], place)) is None:
        return False
    spent = {b for b in flow.kernels[host].writes() if flow.readers[b] == [guest] and b not in flow.outside}
    if (fused := _joined(flow, flow.kernels[host], filling, place, spent)) is None:
        return False
    flow.take(host)
    flow.take(guest)
    flow.put(where, fused)
    return True


def _joined(flow: Flow, host: Kernel, guest: Filling, link: Expr, spent: set[Buffer]) -> Kernel | None:
    """`link` is the guest's load of a result of the host's. Nothing else reads the buffers that are `spent`."""
    targets = [place for place, _ in host.stores if place.detail.buffer is link.detail.buffer]
    if len(targets) != 1 or not guest.kernel.writes().isdisjoint(host.writes()):
        return None
    if targets[0].dtype is not link.dtype or (found := position(guest, targets[0], host.sizes)) is None:
        return None
    if split := split_for(host, found):
        return _joined(flow, split, guest, link, spent)
    if found.quotients and host.slides and not isinstance(host, Contract):
        return None
    formulas, written = found.moved(guest.kernel.formulas()), host.writes()
    if isinstance(host, OverScores) and (len(guest.kernel.stores) > 1 or len(written & guest.kernel.reads()) > 1):
        return None  # its results are ready at different times
    stored, given = {_bare(place, host.sizes): value for place, value in host.stores}, dict[Expr, Expr]()
    axis = _vector_axis(host, targets[0])
    for place in Map(sizes=host.sizes, stores=_paired(formulas)).loads():
        buffer = place.detail.buffer
        if buffer not in written:
            if not runs_along(place, axis):
                return None
        elif flow.maker(buffer) is not None and (value := stored.get(_bare(place, host.sizes))) is not None:
            given |= forwarded(flow, place, value, is_last_use=buffer in spent)
        else:
            return None
    added = _paired(rewrite(formulas, given=given))
    if not all(_suits(host, place, axis) for place, _ in added):
        return None
    kept = [s for s in host.stores if s.place.detail.buffer not in spent or flow.maker(s.place.detail.buffer) is None]
    fused = replace(host, stores=(*added, *kept), ops=host.ops + guest.kernel.ops)
    return fused if len(fused.stores) <= MOST_STORES and is_sound(fused) else None


def _paired(formulas: list[Expr]) -> tuple[Store, ...]:
    return tuple(map(Store, formulas[::2], formulas[1::2]))


def _bare(place: Expr, sizes: Shape) -> Expr:
    """Without the terms of loops that run once, so that equal places are one formula."""
    buffer, offset, terms = place.detail
    return load(place.dtype, buffer, offset, (term for term in terms if sizes[term.axis] != 1), *place.operands)


def _vector_axis(host: Kernel, target: Expr) -> int | None:
    if isinstance(host, Contract):
        return host.column if host.sizes[host.column] != 1 else None
    return unit_axis(target, host.sizes)


def _suits(host: Kernel, place: Expr, axis: int | None) -> bool:
    """Whether the host can store there as quickly as a Map. A Contract transposes its tiles."""
    if place.operands != (ZERO, ALWAYS):
        return False
    if isinstance(host, Contract) and is_plain(place) and place.detail.stride(host.column - 1) == 1:
        return True
    return runs_along(place, axis)
