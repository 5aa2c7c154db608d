"""Schedules for Map, Window and Reduce: the order of the loops, the axis of the vectors, and the cuts into tasks."""

import math
from dataclasses import replace

from tilewright.core.dims import Sizes, ceil_div, evaluate, product
from tilewright.core.dtypes import F32, F64
from tilewright.cpu.codegen import jit
from tilewright.cpu.codegen.args import LOCAL_BYTES, PARALLEL_CYCLES, TASK_CYCLES, Dispatch, Fields, Places
from tilewright.cpu.codegen.block import runs_across
from tilewright.cpu.codegen.point import is_contiguous
from tilewright.cpu.loops.nest import BAND, RUN, STRIP, Blocks, Nest
from tilewright.cpu.target import host
from tilewright.cpu.target.isa import Isa
from tilewright.kernels.formula import Access, Buffer, Expr, accumulator, axes_of, nodes, nodes_of, rewrite
from tilewright.kernels.loops import rearranged
from tilewright.kernels.plan import Kernel, Reduce, Reduction, Window

TRANSPOSED_BLOCK = 64
_LEAST_SHARE = PARALLEL_CYCLES / 2  # of a kernel, for a thread
_CACHED_BYTES = 4 << 20  # a buffer this small is mostly found in a cache
_RARE_TURNS = 4  # tasks for each thread, where most will find nothing to do


class NestLaunch:
    def __init__(self, kernel: Kernel, isa: Isa) -> None:
        kernel, across_fold = _arranged(kernel, isa.lanes)
        terms = product(kernel.sizes[kernel.kept :])
        is_long = isinstance(kernel, Reduce) and not kernel.spans and not (isinstance(terms, int) and terms <= BAND)
        self.banded = (
            is_long
            and bool(kernel.reductions)
            and not (across_fold or kernel.window_axes or kernel.sizes[kernel.kept - 1] == 1)
        )
        if is_long and not across_fold and not self.banded:
            kernel = _with_wide_sums(kernel)
        self.sizes, self.kept = kernel.sizes, kernel.kept
        self.grain = 1 if across_fold else 4 * isa.lanes  # what a block's width is a multiple of
        self.transposes = not kernel.reduced and any(
            runs_across(place, self.kept - 2, self.kept - 1, isa.lanes) for place in kernel.loads()
        )
        # A target whose rows are scattered anyway gains nothing from squares, so the source gets long runs.
        self.in_strips = self.transposes and bool(kernel.stores[0].place.divisors(self.kept - 2))
        self.in_order = isinstance(kernel, Reduce) and kernel.in_order
        self.is_rare = kernel.is_rare
        self.gathers_rows = bool(kernel.spans and kernel.reductions)
        operations = len(nodes(kernel.formulas()))
        self.cycles_each = (1 + 2 * self.transposes + operations / 3) / isa.lanes

        self.fields = Fields(kernel.writes())
        bounds = kernel.bounds()
        abstract = kernel.rewritten(self.fields.abstract)
        vector_axis = -1 if across_fold else self.kept - 1
        is_simple = all(is_contiguous(place, vector_axis % len(self.sizes), isa.lanes) for place in kernel.loads())
        fits = isinstance(terms, int) and terms <= LOCAL_BYTES // 16
        stores_rows = across_fold or not (kernel.reduced or self.transposes)
        unroll = 1 if not is_simple or operations > 120 else 4 if operations < 64 or kernel.reductions else 2
        runs = product(kernel.sizes[kernel.kept : -1]) * ceil_div(kernel.sizes[-1], RUN * isa.lanes * unroll)
        code = Nest(
            isa,
            sizes=tuple(map(self.fields.number, kernel.sizes[: self.kept])),
            bounds=tuple((start, stop) for start, stop in map(self.fields.abstract, bounds.values())),
            reductions=abstract.reductions,
            stores=abstract.stores,
            across_fold=across_fold,
            unroll=unroll,
            has_tail=kernel.sizes[vector_axis] % isa.lanes != 0,
            banded=self.banded,
            in_strips=self.in_strips,
            is_long=across_fold and not (isinstance(runs, int) and runs <= RUN),
            streams=stores_rows and _outgrows_the_cache(kernel, isa.lanes),
            remembered=_costly_term(abstract) if across_fold and kernel.reduced == 1 and fits else (),
            prefetched=tuple(self.fields.abstract(_unforeseen(kernel, isa.lanes))),
            guards=tuple(abstract.guards()) if kernel.is_rare else (),
        )
        self.codes: list[jit.Code] = [code]
        self.function = jit.load(code)

    def call(self, sizes: Sizes, places: Places, threads: int) -> Dispatch:
        extents = [evaluate(extent, sizes) for extent in self.sizes]
        *outer, height, width = extents[: self.kept]
        cycles_each = self.cycles_each * max(math.prod(extents[self.kept :]), 1)
        cycles = math.prod(extents[: self.kept]) * cycles_each
        team = min(threads, max(int(cycles / _LEAST_SHARE), 1))
        turns = _RARE_TURNS if self.is_rare else math.ceil(cycles / team / TASK_CYCLES) or 1
        per_task = max(math.ceil(cycles / cycles_each / (team * turns)), 1)
        grain = self.grain
        if self.in_strips:
            rows, columns = 8 * TRANSPOSED_BLOCK, TRANSPOSED_BLOCK // 2
        elif self.transposes:
            rows = columns = TRANSPOSED_BLOCK
        elif self.in_order:
            rows, columns = 1, width or 1
        elif self.banded:  # as wide as leaves work for every thread
            parts = max(ceil_div(width, STRIP), ceil_div(threads, math.prod(outer) * height or 1))
            columns = ceil_div(width, parts * grain) * grain or grain
            rows = max(per_task // columns, 1)
        elif self.gathers_rows:  # down a strip of columns, so that what is gathered from stays in the cache
            rows, columns = ceil_div(height, ceil_div(4 * threads * grain, width or 1)) or 1, grain
        else:
            columns = ceil_div(ceil_div(width, ceil_div(width, per_task) or 1), grain) * grain or grain
            rows = ceil_div(height, ceil_div(height * min(columns, width), per_task) or 1) or 1
        row_blocks, column_blocks = ceil_div(height, rows), ceil_div(width, columns)
        blocks = math.prod(outer) * row_blocks * column_blocks
        run = max(min(per_task // max(min(rows, height) * min(columns, width), 1), ceil_div(blocks, team)), 1)
        header = Blocks(rows, columns, row_blocks, column_blocks, run, blocks)
        return Dispatch(self.function, ceil_div(blocks, run), [*header, *self.fields.filled(sizes, places)], cycles)


def _outgrows_the_cache(kernel: Kernel, lanes: int) -> bool:
    """Whether its result, in whole lines, would only push out what is still to be read."""
    target, last = kernel.stores[0].place, len(kernel.sizes) - 1
    is_plain = target.stride(last) == 1 and not target.divisors(last) and target.is_direct
    if not is_plain or lanes * target.dtype.bits < 256 or target.buffer in kernel.reads():
        return False
    places = [target, *kernel.loads()]
    bits = sum(place.dtype.bits * evaluate(product(kernel.sizes[axis] for axis in axes_of(place))) for place in places)
    return kernel.sizes[last] % lanes == 0 and bits // 8 > host.caches().l3


def _unforeseen(kernel: Kernel, lanes: int) -> list[Expr]:
    """The places in a large buffer that a Map reaches in more streams than the processor follows."""
    if kernel.reduced or kernel.is_rare:
        return []
    streams: dict[Buffer, list[Expr]] = {}
    for place in nodes_of(Access, *kernel.formulas()):
        is_gathered = nodes_of(Access, *place.operands)  # its next row's address would be read from beyond an end
        if is_contiguous(place, kernel.kept - 1, lanes) and kernel.kept - 2 in axes_of(place) and not is_gathered:
            streams.setdefault(place.buffer, []).append(place)
    large = (places for buffer, places in streams.items() if evaluate(buffer.nbytes) > _CACHED_BYTES)
    return [place for places in large if len(places) >= host.STREAMS for place in places]


def _costly_term(kernel: Kernel) -> tuple[Expr, ...]:
    """The last fold's term, if the stores need it again and it is quicker to read back than to work out."""
    term = kernel.reductions[-1].term
    is_needed = term in nodes(store.value for store in kernel.stores)
    return (term,) if is_needed and len(nodes([term])) > 20 else ()


def _with_wide_sums(kernel: Kernel) -> Kernel:
    """For sums that take their terms one by one, whose error in f32 would grow with their length."""
    narrow = [
        number
        for number, reduction in enumerate(kernel.reductions)
        if reduction.op == "sum" and reduction.term.dtype is F32
    ]
    kernel = kernel.rewritten(
        lambda parts: rewrite(parts, given={accumulator(F32, n): accumulator(F64, n).to(F32) for n in narrow})
    )
    return replace(
        kernel,
        reductions=tuple(
            Reduction(op, term.to(F64) if n in narrow else term) for n, (op, term) in enumerate(kernel.reductions)
        ),
    )


def _arranged(kernel: Kernel, lanes: int) -> tuple[Kernel, bool]:
    """Puts the axis for the vectors last among the kept axes, or says that it is the last reduced axis."""
    target = kernel.stores[0].place

    def pace(axis: int) -> int:
        return -abs(evaluate(target.stride(axis)))

    if isinstance(kernel, Reduce) and (kernel.in_order or kernel.is_rare):
        parts = [range(kernel.kept - 1), [kernel.kept - 1]]
        terms = max(
            (along.tap + 1 for along in kernel.window_axes), default=kernel.kept
        )  # vectors cannot run along a tap
        parts += [range(kernel.kept, terms), range(terms, len(kernel.sizes))]
        return rearranged(kernel, parts, [1, 1, 0, 1], reducing=2)[0], True
    kept, reduced = sorted(range(kernel.kept), key=pace), range(kernel.kept, len(kernel.sizes))
    kernel, _ = rearranged(kernel, [kept, reduced], [1, isinstance(kernel, Reduce | Window)])
    loads, places = kernel.loads(), [store.place for store in kernel.stores]
    sliding = {along.axis for along in kernel.window_axes}
    sliding |= {axis for span in kernel.spans for bound in span[1:] for axis in axes_of(bound)}

    def rows_for(axis: int) -> int | None:
        """Another kept axis, along which a load that is scattered along `axis` is contiguous."""
        rows = (row for row in range(kernel.kept) if row != axis and evaluate(kernel.sizes[row]) >= lanes)
        return next(
            (r for r in rows if not kernel.reduced and any(runs_across(p, r, axis, lanes) for p in loads)), None
        )

    def cost(axis: int) -> float:
        extent = max(evaluate(kernel.sizes[axis]), 1)
        gather = 3 if extent >= lanes and rows_for(axis) is not None else lanes
        accesses = [1 if is_contiguous(place, axis, lanes) else gather for place in loads]
        accesses += [1 if is_contiguous(place, axis, lanes) else 2 * lanes for place in places]
        steps = extent // lanes + 2 * (extent % lanes != 0) + 2 * (axis >= kernel.kept)
        return (sum(accesses) + len(nodes(kernel.formulas())) / 4) * steps / extent

    candidates = [axis for axis in reversed(range(kernel.kept)) if axis not in sliding]
    if isinstance(kernel, Reduce) and kernel.reductions and not kernel.spans and not kernel.window_axes:
        candidates.insert(0, len(kernel.sizes) - 1)
    best = min(candidates, key=cost, default=None)
    across_fold = best is not None and best >= kernel.kept
    last = [] if best is None or across_fold else [axis for axis in (rows_for(best), best) if axis is not None]
    if across_fold:
        last = [kernel.kept - 1]
    others = [axis for axis in range(kernel.kept) if axis not in last]
    reduced = range(kernel.kept, len(kernel.sizes))
    groups = [others, last[:-1], last[-1:], reduced]
    kernel, _ = rearranged(kernel, groups, [len(last) < 2, 0, 1, isinstance(kernel, Reduce | Window)])
    return kernel, across_fold
