"""Schedules for Map, Window and Reduce: the order of the loops, the axis of the vectors, and the shape of a block."""

from dataclasses import dataclass, field, replace

from tilewright.core.dims import ceil_div, evaluate, is_static, product
from tilewright.core.dtypes import BOOL, F32, F64, S64
from tilewright.cpu.codegen.args import LOCAL_BYTES, Fields
from tilewright.cpu.codegen.block import needs_transpose
from tilewright.cpu.codegen.point import SHORT_ROW, SHORT_STRIDE, cluster_strides, is_contiguous
from tilewright.cpu.codegen.streaming import outgrows_the_cache
from tilewright.cpu.loops.nest import BAND, RUN, Nest, Numerics
from tilewright.cpu.loops.tasks import BLOCK_SHAPES, BlockShape, NestProblem
from tilewright.cpu.target import host
from tilewright.cpu.target.isa import Isa
from tilewright.kernels.formula import (
    ZERO,
    Affine,
    Buffer,
    Expr,
    Load,
    Size,
    accumulator,
    axes_of,
    const,
    loop,
    nodes,
    nodes_of,
    reindex,
    rewrite,
)
from tilewright.kernels.loops import rearranged
from tilewright.kernels.plan import Kernel, Map, Reduce, Reduction, Store, Window

_CACHED_BYTES = 4 << 20  # a buffer this small is mostly found in a cache
_LEAST_INLINED = 16_384  # points. Fewer take microseconds anyway, and would not repay code for their length.
_MOST_INLINED = 1000  # operations on vectors
_SHORT_AXIS = range(2, SHORT_STRIDE + 1)  # sizes


@dataclass(frozen=True)
class NestSchedule:
    kernel: Kernel = field(repr=False)  # with its loops merged, and in the chosen order
    isa: Isa = field(repr=False)
    numerics: Numerics
    unroll: int  # vectors in the innermost loop's body
    has_tail: bool  # whether the last vector may be partial
    blocks: BlockShape
    streams: bool  # whether the first store goes past the caches
    interleaves: bool  # whether the stores go to neighbouring elements, so that their vectors make one
    inlines_row: bool  # whether the length of a reduced row is in the code, since its loops would outweigh its work
    cached: tuple[Expr, ...]  # at most one costly term, which the stores find in the thread's own memory
    prefetched: tuple[Load, ...]  # places of a Map, a row ahead
    cycles_per_point: float = field(repr=False)

    def emit(self, fields: Fields) -> Nest:
        kernel = self.kernel
        axis = (len(kernel.sizes) if self.numerics.partials > 1 else kernel.kept) - 1  # of the vectors
        known = {0, 1, *cluster_strides(kernel.loads(), axis, self.isa.lanes)}
        terms = fields.abstract(kernel.formulas(), known)
        bounds = [tuple(fields.abstract(span)) for span in kernel.bounds().values()]
        if self.inlines_row:
            bounds[-1] = ZERO, const(kernel.sizes[-1], S64)
        return Nest(
            self.isa,
            sizes=tuple(map(fields.number, kernel.sizes[: kernel.kept])),
            bounds=tuple(bounds),
            reductions=tuple(Reduction(op, term) for (op, _), term in zip(kernel.reductions, terms)),
            stores=fields.stores(kernel.stores),
            numerics=self.numerics,
            unroll=self.unroll,
            has_tail=self.has_tail,
            in_strips=self.blocks == "strips",
            streams=self.streams,
            interleaves=self.interleaves,
            cached=tuple(fields.abstract(self.cached)),
            prefetched=tuple(map(fields.place, self.prefetched)),
            guards=tuple(fields.abstract(kernel.guards())) if kernel.is_rare else (),
        )

    def problem(self, code: object, threads: object) -> NestProblem:
        sizes, kept = self.kernel.sizes, self.kernel.kept
        *outer, height, width = sizes[:kept]
        extents = product(sizes[:kept]), product(outer), height, width, product(sizes[kept:])
        grain = 1 if self.numerics.partials > 1 else 4 * self.isa.lanes
        shape = BLOCK_SHAPES.index(self.blocks)
        return NestProblem(code, threads, *extents, self.cycles_per_point, shape, grain, self.kernel.is_rare)


def choose(kernel: Kernel, isa: Isa, caches: host.Caches) -> NestSchedule:
    unrolled = _with_short_axis_unrolled(kernel, lanes := isa.lanes)
    kernel, across = (unrolled, False) if unrolled else _arranged(kernel, lanes)
    terms, column = product(kernel.sizes[kernel.kept :]), kernel.kept - 1
    is_short = isinstance(terms, int) and terms <= BAND
    wide_sums = isinstance(kernel, Reduce) and not (across or kernel.spans or is_short)
    banded = wide_sums and bool(kernel.reductions) and not kernel.window_axes and kernel.sizes[column] != 1
    sums = [number for number, (op, term) in enumerate(kernel.reductions) if op == "sum" and term.dtype is F32]
    if wide_sums and not banded:
        kernel = _with_wide_sums(kernel, sums)
    loads, operations = kernel.loads(), len(kernel.parts)
    axis = len(kernel.sizes) - 1 if across else column  # of the vectors
    is_simple = all(is_contiguous(place, axis, lanes) for place in loads)
    unroll = 1 if not is_simple or operations > 120 else 4 if operations < 64 or kernel.reductions else 2
    if across:
        runs = product(kernel.sizes[kernel.kept : -1]) * ceil_div(kernel.sizes[-1], RUN * lanes * unroll)
        wide_sums = not (isinstance(runs, int) and runs <= RUN)

    blocks: BlockShape = "bands" if banded else "columns" if kernel.spans and kernel.reductions else "rows"
    if transposes := not kernel.reduced and any(needs_transpose(place, column - 1, column, lanes) for place in loads):
        # A target whose rows are scattered anyway gains nothing from squares, so the source gets long runs.
        blocks = "strips" if kernel.stores[0].place.divisors(column - 1) else "squares"
    elif isinstance(kernel, Reduce) and kernel.in_order:
        blocks = "whole row"
    row_fits = kernel.reduced == 1 and isinstance(terms, int) and terms <= LOCAL_BYTES // 16
    return NestSchedule(
        kernel,
        isa,
        Numerics(unroll * lanes if across else 1, banded, wide_sums and bool(sums)),
        unroll,
        has_tail=kernel.sizes[axis] % lanes != 0,
        blocks=blocks,
        streams=(across or not (kernel.reduced or transposes)) and outgrows_the_cache(kernel, axis, lanes, caches),
        interleaves=unrolled is not None,
        inlines_row=across and _has_many_short_rows(kernel, lanes),
        cached=_costly_term(kernel) if across and row_fits else (),
        prefetched=_many_streams(kernel, lanes),
        cycles_per_point=(1 + 2 * transposes + operations / 3) / lanes,
    )


def _with_short_axis_unrolled(kernel: Kernel, lanes: int) -> Kernel | None:
    """For a Map whose result has a few channels side by side: a store for each, and vectors along the pixels."""
    if (
        type(kernel) is not Map
        or len(kernel.stores) > 1
        or kernel.is_rare
        or not kernel.reads().isdisjoint(kernel.writes())
    ):
        return None
    target = kernel.stores[0].place
    is_short = any(stride == 1 and kernel.sizes[axis] in _SHORT_AXIS for axis, _, stride in target.terms)
    if not is_short or not target.is_regular or any(term.divisor > 1 for term in target.terms):
        return None
    order = sorted(range(kernel.kept), key=lambda axis: -abs(evaluate(target.stride(axis))))
    kernel, [rank] = rearranged(kernel, [order], [3], reducing=0)
    (target, _), (pixels, count) = kernel.stores[0], kernel.sizes[-2:]
    is_dense = (target.stride(rank - 2), target.stride(rank - 1)) == (count, 1)
    if not is_dense or count not in _SHORT_AXIS or evaluate(pixels) < lanes:
        return None

    def settled(node: Expr) -> Expr:
        """What pads the channels is known now, and needs no mask."""
        if node.op == "lt" and all(x is ZERO or (isinstance(x, Size) and is_static(x.dim)) for x in node.operands):
            low, high = (evaluate(x.dim) if isinstance(x, Size) else 0 for x in node.operands)
            return const(low < high, BOOL)
        return const(0, node.dtype) if isinstance(node, Load) and node.valid is const(False, BOOL) else node

    each = (reindex(kernel.stores[0], [*map(loop, range(rank - 1)), Affine((), n)]) for n in range(evaluate(count)))
    return replace(kernel, sizes=kernel.sizes[:-1], stores=tuple(Store.of(*rewrite(x, settled)) for x in each))


def _has_many_short_rows(kernel: Kernel, lanes: int) -> bool:
    length, is_cut = kernel.sizes[-1], kernel.spans or kernel.window_axes or kernel.is_rare
    is_short = isinstance(length, int) and length <= min(SHORT_ROW, RUN * lanes) and not is_cut
    is_short = is_short and evaluate(length) * len(kernel.parts) <= _MOST_INLINED * lanes
    return is_short and evaluate(product(kernel.sizes)) >= _LEAST_INLINED


def _many_streams(kernel: Kernel, lanes: int) -> tuple[Load, ...]:
    """The places in a large buffer that a Map reaches in more streams than the hardware prefetcher follows."""
    if kernel.reduced or kernel.is_rare:
        return ()
    streams: dict[Buffer, list[Load]] = {}
    for place in kernel.places():
        is_gathered = nodes_of(Load, *place.operands)  # its next row's address would be read from beyond an end
        if is_contiguous(place, kernel.kept - 1, lanes) and kernel.kept - 2 in axes_of(place) and not is_gathered:
            streams.setdefault(place.buffer, []).append(place)
    large = (places for buffer, places in streams.items() if evaluate(buffer.nbytes) > _CACHED_BYTES)
    return tuple(place for places in large if len(places) >= host.STREAMS for place in places)


def _costly_term(kernel: Kernel) -> tuple[Expr, ...]:
    """The last reduction's term, if the stores need it again and it is quicker to read back than to work out."""
    term = kernel.reductions[-1].term
    is_needed = term in nodes(store.value for store in kernel.stores)
    return (term,) if is_needed and len(nodes([term])) > 20 else ()


def _with_wide_sums(kernel: Kernel, sums: list[int]) -> Kernel:
    """For sums that take their terms one by one, whose error in f32 would grow with their length."""
    rounded = {accumulator(F32, number): accumulator(F64, number).to(F32) for number in sums}
    kernel = kernel.rewritten(lambda formulas: rewrite(formulas, given=rounded))
    widened = (Reduction(op, term.to(F64) if n in sums else term) for n, (op, term) in enumerate(kernel.reductions))
    return replace(kernel, reductions=tuple(widened))


def _arranged(kernel: Kernel, lanes: int) -> tuple[Kernel, bool]:
    """Puts the axis for the vectors last among the kept axes, or says that it is the last reduced axis."""
    target, reduced = kernel.stores[0].place, range(kernel.kept, len(kernel.sizes))
    if isinstance(kernel, Reduce) and (kernel.in_order or kernel.is_rare):
        taps = max((along.tap + 1 for along in kernel.window_axes), default=kernel.kept)  # no vector runs along one
        parts = [range(kernel.kept - 1), [kernel.kept - 1], range(kernel.kept, taps), range(taps, len(kernel.sizes))]
        return rearranged(kernel, parts, [1, 1, 0, 1], reducing=2)[0], True
    kept = sorted(range(kernel.kept), key=lambda axis: -abs(evaluate(target.stride(axis))))
    kernel, _ = rearranged(kernel, [kept, reduced], [1, isinstance(kernel, Reduce | Window)])
    loads, places = kernel.loads(), [store.place for store in kernel.stores]
    sliding = {along.axis for along in kernel.window_axes}
    sliding |= {axis for span in kernel.spans for bound in span[1:] for axis in axes_of(bound)}

    def rows_for(axis: int) -> int | None:
        """Another kept axis, along which a load that is scattered along `axis` is contiguous."""
        rows = (row for row in range(kernel.kept) if row != axis and evaluate(kernel.sizes[row]) >= lanes)
        fitting = (row for row in rows if any(needs_transpose(place, row, axis, lanes) for place in loads))
        return None if kernel.reduced else next(fitting, None)

    def cost(axis: int) -> float:
        extent = max(evaluate(kernel.sizes[axis]), 1)
        gather = 3 if extent >= lanes and rows_for(axis) is not None else lanes
        accesses = [1 if is_contiguous(place, axis, lanes) else gather for place in loads]
        accesses += [1 if is_contiguous(place, axis, lanes) else 2 * lanes for place in places]
        steps = extent // lanes + 2 * (extent % lanes != 0) + 2 * (axis >= kernel.kept)
        return (sum(accesses) + len(kernel.parts) / 4) * steps / extent

    candidates = [axis for axis in reversed(range(kernel.kept)) if axis not in sliding]
    if isinstance(kernel, Reduce) and kernel.reductions and not kernel.spans and not kernel.window_axes:
        candidates.insert(0, len(kernel.sizes) - 1)
    best = min(candidates, key=cost, default=None)
    last = [] if best is None else [axis for axis in (rows_for(best), best) if axis is not None]
    if across := best is not None and best >= kernel.kept:
        last = [kernel.kept - 1]
    others = [axis for axis in range(kernel.kept) if axis not in last]
    groups = [others, last[:-1], last[-1:], range(kernel.kept, len(kernel.sizes))]
    return rearranged(kernel, groups, [len(last) < 2, 0, 1, isinstance(kernel, Reduce | Window)])[0], across
