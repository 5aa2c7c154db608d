"""Fusing a Map into the kernels that make one of its operands, which then store the Map's results too.

A copy is a Map as well, so this is how a producer comes to write straight into a concat, a cache or another layout.
"""

from dataclasses import replace

from tilewright.compiler.passes.kernel.flow import Flow
from tilewright.compiler.passes.kernel.fusing import joined, runs_along, unit_axis
from tilewright.compiler.passes.kernel.inverse import Filling, is_plain, position, split_for
from tilewright.core.dims import product
from tilewright.kernels.attention import OverScores
from tilewright.kernels.formula import Buffer, Expr, axes_of
from tilewright.kernels.plan import Contract, Kernel, Map

MOST_PIECES = 8


def fuse_epilogues(flow: Flow) -> None:
    for number in sorted(flow.kernels):
        kernel = flow.kernels[number]
        if type(kernel) is not Map or kernel.repeat or flow.is_early(number):
            continue
        links = {place: hosts for place in flow.loads[number] if (hosts := _hosts(flow, place))}
        for link in sorted(links, key=lambda place: -links[place][-1]):
            if _fuse(flow, links[link], number, link):
                break


def _hosts(flow: Flow, link: Expr) -> list[int]:
    """The kernels that between them write each element once, such as the parts of a concat or a deconvolution."""
    buffer = link.buffer
    if (maker := flow.maker(buffer)) is not None:
        return [maker]
    writers = flow.writers[buffer]
    if not 1 < len(writers) <= MOST_PIECES or buffer in flow.plan.overwritten:
        return []
    pieces = [(flow.kernels[n], place) for n in writers for place in _targets(flow.kernels[n], buffer)]
    if any(
        kernel.repeat or kernel.spans or not is_plain(place) or buffer in kernel.reads() for kernel, place in pieces
    ):
        return []
    count = sum(product(kernel.sizes[axis] for axis in axes_of(place)) for kernel, place in pieces)
    return list(writers) if count * (link.dtype.bits // 8) == buffer.nbytes else []


def _fuse(flow: Flow, hosts: list[int], guest: int, link: Expr) -> bool:
    buffer, places = link.buffer, hosts
    if any(flow.is_early(host) or flow.kernels[host].fault for host in hosts):
        return False
    if not flow.can_move(guest, hosts[0], despite=buffer):
        places = [guest]
        if len(hosts) > 1 or not flow.can_move(hosts[0], guest):
            return False
    if (filling := Filling.of(flow.kernels[guest], link)) is None:
        return False
    fused = []
    for host in hosts:
        if (kernel := _joined(flow, flow.kernels[host], filling, link, guest)) is None:
            return False
        fused.append(kernel)
    for number in (*hosts, guest):
        flow.take(number)
    for number, kernel in zip(places, fused):
        flow.put(number, kernel)
    return True


def _joined(flow: Flow, host: Kernel, guest: Filling, link: Expr, number: int) -> Kernel | None:
    """`link` is the guest's load of a result of the host's."""
    [target, *others] = _targets(host, link.buffer)
    if others or target.dtype is not link.dtype or (found := position(guest, target, host.sizes)) is None:
        return None
    if split := split_for(host, found):
        return _joined(flow, split, guest, link, number)
    if found.quotients and host.window_axes and not isinstance(host, Contract):
        return None
    moved, written = guest.kernel.rewritten(found.moved), host.writes()
    if isinstance(host, OverScores) and (len(moved.stores) > 1 or len(written & moved.reads()) > 1):
        return None  # its results are ready at different times
    axis = _vector_axis(host, target)
    if not all(place.buffer in written or runs_along(place, axis) for place in moved.loads()):
        return None
    if not all(_suits(host, place, axis) for place, _ in moved.stores):
        return None
    return joined(flow, host, replace(moved, sizes=host.sizes), number, link.buffer)


def _targets(kernel: Kernel, buffer: Buffer) -> list[Expr]:
    return [place for place, _ in kernel.stores if place.buffer is buffer]


def _vector_axis(host: Kernel, target: Expr) -> int | None:
    if isinstance(host, Contract):
        return host.column if host.sizes[host.column] != 1 else None
    return unit_axis(target, host.sizes)


def _suits(host: Kernel, place: Expr, axis: int | None) -> bool:
    """Whether the host can store there as quickly as a Map. A Contract transposes its tiles."""
    if isinstance(host, Contract) and is_plain(place) and place.stride(host.column - 1) == 1:
        return True
    return place.is_direct and runs_along(place, axis)
