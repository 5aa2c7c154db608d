"""Fusing into a Reduce what goes over the same rows again with its totals, while each row is in the cache.

So a softmax or a norm that a graph spells out in reductions and pointwise steps is one kernel.
"""

from dataclasses import replace

from tilewright.compiler.passes.kernel.flow import Flow
from tilewright.compiler.passes.kernel.fusing import joined, runs_along, unit_axis
from tilewright.compiler.passes.kernel.inverse import is_plain
from tilewright.kernels.formula import Accumulator, Affine, Expr, accumulator, axes_of, loop, nodes_of, reindex, rewrite
from tilewright.kernels.plan import Kernel, Map, Reduce

MOST_FOLDS = 4


def fuse_rows(flow: Flow) -> None:
    for guest in sorted(flow.kernels):
        if not _is_simple(flow, guest):
            continue
        makers = {place: host for place in flow.loads[guest] if (host := flow.maker(place.buffer)) is not None}
        for link, host in sorted(makers.items(), key=lambda pair: -pair[1]):
            if not flow.kernels[host].reductions or not _is_simple(flow, host):
                continue
            place = host if flow.can_move(guest, host) else guest if flow.can_move(host, guest) else None
            if place is not None and (fused := _joined(flow, flow.kernels[host], guest, link)):
                flow.take(host)
                flow.take(guest)
                flow.put(place, fused)
                break


def _is_simple(flow: Flow, number: int) -> bool:
    kernel = flow.kernels[number]
    is_nest = type(kernel) is Map or (type(kernel) is Reduce and bool(kernel.reductions) and not kernel.in_order)
    return is_nest and not (
        kernel.window_axes or kernel.spans or kernel.repeat or kernel.fault or flow.is_early(number)
    )


def _joined(flow: Flow, host: Kernel, number: int, link: Expr) -> Kernel | None:
    guest = flow.kernels[number]
    target = next(place for place, _ in host.stores if place.buffer is link.buffer)
    has_passes = bool(nodes_of(Accumulator, *[reduction.term for reduction in guest.reductions]))
    if has_passes and _varies(target, host):  # each pass would work it out again
        return None
    if len(host.reductions) + len(guest.reductions) > MOST_FOLDS or (at := _matched(host, target, guest, link)) is None:
        return None

    def renumbered(node: Expr) -> Expr:
        return accumulator(node.dtype, node.number + len(host.reductions)) if isinstance(node, Accumulator) else node

    moved = guest.rewritten(lambda formulas: rewrite(reindex(formulas, at), renumbered), sizes=host.sizes)
    rows = (place for place in host.loads() if _varies(place, host))
    if (axis := next((n for place in rows if (n := unit_axis(place, host.sizes)) is not None), None)) is None:
        return None
    places = [*moved.loads(), *(place for place, _ in moved.stores if _varies(place, host))]
    if not all(is_plain(place) for place, _ in moved.stores) or not all(runs_along(place, axis) for place in places):
        return None
    return joined(flow, host, replace(moved, reduced=host.reduced), number, link.buffer)


def _varies(place: Expr, host: Kernel) -> bool:
    return any(axis >= host.kept for axis in axes_of(place))


def _matched(host: Kernel, target: Expr, guest: Kernel, link: Expr) -> list[Affine] | None:
    """The host's loop for each of the guest's. Rows are told apart by where their totals lie."""
    if not is_plain(target) or not is_plain(link):
        return None
    free, at = [axis for axis, extent in enumerate(host.sizes) if extent != 1], list[Affine]()
    for own, extent in enumerate(guest.sizes):
        if extent == 1:
            at.append(Affine())
            continue
        alike = (n for n in free if (host.sizes[n], target.stride(n)) == (extent, link.stride(own)))
        axis = next(alike, None)
        if axis is None or (guest.reductions and (axis < host.kept) != (own < guest.kept)):
            return None
        free.remove(axis)
        at.append(loop(axis))
    return None if free else at
