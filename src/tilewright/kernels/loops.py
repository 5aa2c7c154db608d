"""Reordering and merging a kernel's loops, which changes nothing that it computes."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from tilewright.core.dims import Dim, evaluate
from tilewright.kernels.formula import (
    Affine,
    Expr,
    Index,
    Load,
    Term,
    is_identity,
    load,
    loop,
    nodes_of,
    reindex,
    rewrite,
)
from tilewright.kernels.plan import Contract, Kernel

K = TypeVar("K", bound=Kernel)


def rearranged(
    kernel: K, groups: Sequence[Sequence[int]], least: Sequence[int], reducing: int = 1
) -> tuple[K, list[int]]:
    """Puts the axes in the order of `groups`, drops those of size 1, and merges neighbours within a group where every
    operand allows. Each group keeps at least `least` axes. Also returns how many it has.
    The last `reducing` groups are the reduced axes."""
    window_axes = [along for along in kernel.window_axes if along.meets_padding(kernel.sizes)]
    sliding = {axis for along in window_axes for axis in (along.axis, along.tap)} | {span.axis for span in kernel.spans}
    places = kernel.places()
    pinned = sliding | {node.axis for node in kernel.parts if isinstance(node, Index)}
    pinned |= {term.axis for place in places for term in place.terms if term.divisor > 1}

    sizes: list[Dim] = []
    counts = []
    renamed = {}
    for group, needed in zip(groups, least):
        runs: list[tuple[int, Dim]] = []  # the innermost axis of each run that merges, and the run's size
        for axis in group:
            extent = kernel.sizes[axis]
            if extent == 1 and axis not in sliding:
                continue
            outer = runs[-1][0] if runs else None
            is_free = outer is not None and not {outer, axis} & pinned
            if is_free and all(place.stride(runs[-1][0]) == place.stride(axis) * extent for place in places):
                extent = extent * runs.pop()[1]
            runs.append((axis, extent))
        sizes += [1] * (needed - len(runs))
        for axis, extent in runs:
            renamed[axis] = len(sizes)
            sizes.append(extent)
        counts.append(max(needed, len(runs)))

    at = [loop(renamed[axis]) if axis in renamed else Affine() for axis in range(len(kernel.sizes))]
    if not is_identity(at):
        kernel = kernel.rewritten(lambda formulas: reindex(formulas, at))
    return replace(
        kernel,
        sizes=tuple(sizes),
        reduced=sum(counts[len(groups) - reducing :]),
        window_axes=tuple(along._replace(axis=renamed[along.axis], tap=renamed[along.tap]) for along in window_axes),
        spans=tuple(span._replace(axis=renamed[span.axis]) for span in kernel.spans),
    ), counts


def flattened(kernel: K, axes: Sequence[int]) -> K:
    """One loop in place of these, which have known sizes and go from the outermost, unless a formula tells them apart.

    An operand that lies in another order finds its elements by dividing.
    """
    formulas = kernel.formulas()
    has_divisors = any(place.divisors(axis) for place in nodes_of(Load, *formulas) for axis in axes)
    if has_divisors or any(index.axis in axes for index in nodes_of(Index, *formulas)):
        return kernel
    sizes, last = [evaluate(kernel.sizes[axis]) for axis in axes], axes[-1]

    def divided(term: Term) -> list[Term]:
        if term.axis not in axes:
            return [term]
        place = axes.index(term.axis)
        inner = math.prod(sizes[place + 1 :])
        wrapping = [Term(last, inner * sizes[place], term.stride * -sizes[place])] if place else []
        return [Term(last, inner, term.stride), *wrapping]

    def change(node: Expr) -> Expr:
        if not isinstance(node, Load):
            return node
        terms = [part for term in node.terms for part in divided(term)]
        return load(node.dtype, node.buffer, node.offset, terms, *node.operands)

    extents = tuple(math.prod(sizes) if n == last else 1 if n in axes else size for n, size in enumerate(kernel.sizes))
    return kernel.rewritten(lambda formulas: rewrite(formulas, change), sizes=extents)


def with_axes_merged(kernel: Contract) -> Contract:
    """With as few batch, row and reduced axes as its operands allow."""
    groups = [range(kernel.batches), range(kernel.batches, kernel.column), [kernel.column]]
    kernel, (batches, *_) = rearranged(kernel, [*groups, range(kernel.kept, len(kernel.sizes))], [0, 1, 1, 1])
    return replace(kernel, batches=batches)
