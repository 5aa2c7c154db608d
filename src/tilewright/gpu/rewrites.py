"""Kernels that a GPU would run badly as they are, as several that it runs well. Shapes alone decide."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from tilewright.core.desc import Desc
from tilewright.core.dims import Dim, Shape, ceil_div, evaluate, product
from tilewright.core.dtypes import F64
from tilewright.gpu import attention_backward, nibbles
from tilewright.gpu.attention import FEW_QUERIES, Forward
from tilewright.gpu.contract import Gemm
from tilewright.gpu.target import Target
from tilewright.kernels import functions
from tilewright.kernels.attention import ACC, ROW_MAX, ROW_SUM, Attention, AttentionBackward
from tilewright.kernels.formula import Expr, Load, accumulator, axes_of, index, loop, reindex, rewrite, size
from tilewright.kernels.plan import Contract, Kernel, Map, Reduce, Reduction, Span, Store
from tilewright.kernels.view import View

K = TypeVar("K", Contract, Attention)
_LEAST_PIECE = 256  # terms


def fitted(kernel: Kernel, target: Target) -> list[Kernel]:
    if isinstance(kernel, AttentionBackward):
        return [*attention_backward.halves(kernel)]
    if isinstance(kernel, Attention):
        return _with_keys_split(kernel, target)
    if isinstance(kernel, Contract):
        before, kernel = _with_operands_copied(Gemm(kernel, target))
        return [*before, *_with_depth_split(kernel, target)]
    return [kernel]


def _with_operands_copied(generator: Gemm) -> tuple[list[Kernel], Contract]:
    """The matrix units read straight from memory only what needs no arithmetic."""
    kernel, rows = generator.kernel, generator.extents()[1]
    if nibbles.suits(kernel, rows):
        copy, kernel = nibbles.with_a_dealt(kernel)
        return [copy], kernel
    is_bare = isinstance(kernel.b, Load) and kernel.b.dtype.bits >= 8
    if is_bare or (kernel.dot.acc is not F64 and (rows <= nibbles.MOST_ROWS or kernel.spans)):
        return [], kernel
    varying = axes_of(kernel.b)
    shape = tuple(extent if axis in varying else 1 for axis, extent in enumerate(kernel.sizes))
    view = View.new(Desc.dense(shape, kernel.b.dtype))
    decoding = Map(sizes=shape, stores=(view.write_bits(kernel.b),), ops=kernel.ops, repeat=kernel.repeat)
    a, _, *rest = kernel.reductions[0].term.operands
    return [decoding], replace(kernel, reductions=(Reduction.of_products(kernel.dot, a, view.element(), *rest),))


def _with_depth_split(kernel: Contract, target: Target) -> list[Kernel]:
    """A long sum with few results would leave most of the processors idle."""
    batches, rows, columns, depth = Gemm(kernel, target).extents()
    programs = batches * ceil_div(rows, 128) * ceil_div(columns, 128)
    wanted = target.processors * (4 if rows <= 32 else 1)  # few rows wait on memory, which takes more to keep busy
    pieces = min(wanted // programs, depth // (2 * _LEAST_PIECE), evaluate(kernel.sizes[kernel.kept]))
    if pieces < 2 or kernel.spans:
        return [kernel]
    grain = _LEAST_PIECE if kernel.reduced == 1 else 1
    first, [part] = _in_pieces(kernel, kernel.kept, pieces, grain, [accumulator(kernel.reductions[0].term.dtype)])
    return [first, _merging(kernel, first, [Reduction("sum", part)], lambda stores: stores)]


def _with_keys_split(kernel: Attention, target: Target) -> list[Kernel]:
    queries = evaluate(product(kernel.sizes[axis] for axis in Forward(kernel, target).queries))
    programs = evaluate(product(kernel.sizes[: kernel.batches])) * ceil_div(queries, 128)
    keys = kernel.sizes[kernel.key]
    pieces = min(2 * target.processors // max(programs, 1), keys // _LEAST_PIECE if isinstance(keys, int) else 32)
    if pieces < 2 or kernel.second_pass or not kernel.results or evaluate(kernel.sizes[kernel.query]) >= FEW_QUERIES:
        return [kernel]
    totals = [accumulator(kernel.real, number) for number in (ROW_MAX, ROW_SUM, ACC)]
    first, (peak, mass, mixture) = _in_pieces(kernel, kernel.key, pieces, _LEAST_PIECE // 2, totals)
    top = accumulator(kernel.real)
    share = functions.decay(peak - top.eq(-float("inf")).select(0, top))
    reductions = [Reduction("max", peak), Reduction("sum", mass * share), Reduction("sum", mixture * share)]
    renumbered = {old: accumulator(kernel.real, number) for number, old in enumerate(totals)}
    return [first, _merging(kernel, first, reductions, lambda stores: rewrite(stores, given=renumbered))]


def _in_pieces(kernel: K, axis: int, pieces: int, grain: int, totals: Sequence[Expr]) -> tuple[K, list[Expr]]:
    """The kernel with one more batch axis, for the piece of `axis`, storing its totals. Also returns loads of those,
    whose last axis is the piece."""
    extent = kernel.sizes[axis]
    kept: Shape = kernel.sizes[: kernel.kept]
    length: Dim = ceil_div(extent, pieces * grain) * grain
    count = ceil_div(extent, length) if isinstance(extent, int) else pieces
    views = [View.new(Desc.dense((count, *kept), part.dtype)) for part in totals]
    moved = kernel.rewritten(lambda formulas: reindex(formulas, [loop(a + 1) for a in range(len(kernel.sizes))]))
    stop = next((span.stop for span in moved.spans), size(extent))
    first = replace(
        moved,
        sizes=(count, *kernel.sizes),
        batches=kernel.batches + 1,
        window_axes=tuple(along._replace(axis=along.axis + 1, tap=along.tap + 1) for along in kernel.window_axes),
        spans=(Span(axis + 1, index(0) * size(length), ((index(0) + 1) * size(length)).minimum(stop)),),
        stores=tuple(map(View.write_bits, views, totals)),
    )
    return first, reindex([view.element() for view in views], [loop(len(kept)), *map(loop, range(len(kept)))])


def _merging(
    kernel: Kernel, first: Kernel, reductions: Sequence[Reduction], change: Callable[[Store], Sequence[Expr]]
) -> Reduce:
    return Reduce(
        sizes=(*kernel.sizes[: kernel.kept], first.sizes[0]),
        reduced=1,
        reductions=tuple(reductions),
        stores=tuple(Store.of(*change(store)) for store in kernel.stores),
        ops=kernel.ops,
        repeat=kernel.repeat,
    )
