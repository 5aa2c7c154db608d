"""Dead stores: a fill or a copy whose inside is overwritten next, as by `y[1:-1] = ...`, writes only the border."""

from dataclasses import replace

from tilewright.compiler.passes.kernel.flow import Flow
from tilewright.compiler.passes.kernel.fusing import MIN_RUN, is_legal, is_single_map
from tilewright.compiler.passes.kernel.inverse import RowMajorMap, is_affine, position
from tilewright.core.dims import Shape, evaluate, is_static, product
from tilewright.kernels.formula import Load, Term, load, rewrite
from tilewright.kernels.plan import Kernel

LEAST_POINTS = 1 << 17  # that are spared, to repay the border's kernels


def drop_dead_stores(flow: Flow) -> None:
    parts: dict[int, list[Kernel]] = {}
    for first, second, *_ in (writers for writers in flow.writers.values() if len(writers) > 1):
        whole, inside = flow.kernels[first], flow.kernels[second]
        is_pair = _is_candidate(whole) and _is_candidate(inside) and whole.reads().isdisjoint(whole.writes())
        if is_pair and flow.can_move(first, second) and (found := _apart(whole, inside)):
            parts[first], parts[second] = [], found
    if parts:
        flow.renumber([part for n in sorted(flow.kernels) for part in parts.get(n, [flow.kernels[n]])])


def _is_candidate(kernel: Kernel) -> bool:
    return is_single_map(kernel) and evaluate(product(kernel.sizes)) >= LEAST_POINTS and is_static(*kernel.dims())


def _apart(whole: Kernel, inside: Kernel) -> list[Kernel] | None:
    """Kernels that leave what these two would, and write each element once."""
    place, target = whole.stores[0].place, inside.stores[0].place
    if (row_major := RowMajorMap.of(whole, place)) is None or target.dtype is not place.dtype:
        return None
    if not is_affine(target) or inside.overwrites_its_input() or (border := _around(target, inside.sizes)) is None:
        return None
    parts = []
    for where, sizes in (*border, (target, inside.sizes)):
        if (found := position(row_major, where, sizes)) is None or found.quotients:
            return None
        parts.append(row_major.kernel.rewritten(found.moved, sizes=sizes))
    [(_, before)] = parts.pop().stores
    [(_, value)] = inside.stores
    [after] = rewrite([value], given={target: before})
    fused = replace(inside, stores=(inside.stores[0]._replace(value=after),))
    return [fused, *parts] if is_legal(fused) else None


def _around(target: Load, sizes: Shape) -> list[tuple[Load, Shape]] | None:
    """The rest of its buffer: before it, after it, and between its steps along each axis."""
    loops = sorted(((evaluate(target.stride(n)), evaluate(size)) for n, size in enumerate(sizes) if size != 1))
    if loops[0][0] != 1 or loops[0][1] < MIN_RUN:
        return None
    start, span, border = evaluate(target.offset), 1, list[tuple[Load, Shape]]()

    def add(offset: int, length: int, outer: list[tuple[int, int]]) -> None:
        strides, extents = zip(*reversed(outer), (1, length))
        terms = (Term(axis, 1, stride) for axis, stride in enumerate(strides))
        border.extend([(load(target.dtype, target.buffer, offset, terms), extents)] if length else [])

    for number, (stride, extent) in enumerate(loops):
        if stride < span:
            return None
        add(start + span, stride - span, [(stride, extent - 1), *loops[number + 1 :]])
        span += stride * (extent - 1)
    add(0, start, [])
    add(start + span, evaluate(target.buffer.nbytes) * 8 // target.dtype.bits - start - span, [])
    return border
