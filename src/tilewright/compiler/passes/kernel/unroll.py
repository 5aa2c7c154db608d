"""Unrolling a Reduce's short axis, such as that of three coordinates, which would leave most of a vector empty."""

import functools
import itertools
from dataclasses import replace

from tilewright.compiler.passes.kernel.flow import Flow
from tilewright.compiler.passes.kernel.fusing import MAX_STORES, is_large, is_legal, is_plain, unit_axis
from tilewright.core.dims import evaluate, product
from tilewright.kernels.formula import Affine, Expr, accumulator, axes_of, loop, reindex, rewrite
from tilewright.kernels.plan import Kernel, Map, Reduction, Store

SHORT = range(2, MAX_STORES + 1)


def unroll_short_axes(flow: Flow) -> None:
    for number, kernel in [*flow.kernels.items()]:
        if not (kernel.reductions and is_plain(kernel) and is_large(kernel)) or flow.is_constant(number):
            continue
        if any(axis >= kernel.kept for place, _ in kernel.stores for axis in axes_of(place)):
            continue
        inner = {unit_axis(place, kernel.sizes) for place in flow.loads[number]}
        short = [axis for axis in range(kernel.kept) if axis in inner and kernel.sizes[axis] in SHORT]
        if product(kernel.sizes[kernel.kept :]) in SHORT:
            unrolled = _as_map(kernel)
        elif short and len(kernel.reductions) == len(kernel.stores) == 1:
            unrolled = _side_by_side(kernel, short[0])
        else:
            continue
        if is_legal(unrolled):
            flow.put(number, unrolled)


def _as_map(kernel: Kernel) -> Kernel:
    """Each reduction becomes a formula of its few terms, so it fuses as any other does."""
    kept, results = [*map(loop, range(kernel.kept))], dict[Expr, Expr]()
    taps = [*itertools.product(*(range(evaluate(extent)) for extent in kernel.sizes[kernel.kept :]))]
    for number, reduction in enumerate(kernel.reductions):
        terms = [reindex([reduction.term], [*kept, *(Affine((), n) for n in tap)])[0] for tap in taps]
        start = reduction.term.lift(reduction.identity())
        results[accumulator(start.dtype, number)] = functools.reduce(
            reduction.combine, rewrite(terms, given=results), start
        )
    stores = tuple(Store.of(*rewrite(store, given=results)) for store in kernel.stores)
    return Map(sizes=kernel.sizes[: kernel.kept], stores=stores, ops=kernel.ops)


def _side_by_side(kernel: Kernel, axis: int) -> Kernel:
    """A reduction and a store for each index of a kept axis. What their terms share is then worked out once."""
    [(op, term)], [store] = kernel.reductions, kernel.stores
    reductions, stores = [], []
    for number in range(evaluate(kernel.sizes[axis])):
        at = [Affine((), number) if own == axis else loop(own) for own in range(len(kernel.sizes))]
        renumbered = {accumulator(term.dtype): accumulator(term.dtype, number)}
        reductions.append(Reduction(op, *reindex([term], at)))
        stores.append(Store.of(*rewrite(reindex(store, at), given=renumbered)))
    sizes = tuple(1 if own == axis else extent for own, extent in enumerate(kernel.sizes))
    return replace(kernel, sizes=sizes, reductions=tuple(reductions), stores=tuple(stores))
