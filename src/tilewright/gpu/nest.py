"""Code for Map, Window and Reduce: a tile of results with the folds in loops, or of results by terms."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Sequence

from tilewright.core.dims import ceil_div, evaluate, is_static, product
from tilewright.core.dtypes import S32, S64
from tilewright.gpu.code import Code, Facts, Tiles
from tilewright.gpu.emitter import Emitter, Value, unravel
from tilewright.gpu.target import Target
from tilewright.gpu.tile import Tile
from tilewright.kernels.formula import ZERO, Expr, Load, accumulator, axes_of, nodes, nodes_of
from tilewright.kernels.loops import rearranged
from tilewright.kernels.plan import Kernel, Reduce, Reduction, Store, stages

_UNROLLED_OPERATIONS = 600
_CACHED_ELEMENTS = 1 << 21  # so few are in the L2 cache, from which parts of a line come cheaply
_LONGEST_HELD_ROW = 16384  # terms that stay in registers from one fold to the next


def power_of_two(count: int, most: int) -> int:
    """The least that holds `count`, up to `most`."""
    return min(1 << max(count - 1, 0).bit_length(), most)


def snug(count: int, most: int, least: int = 1) -> int:
    """The widest power of two that leaves few lanes idle."""
    widths = (1 << n for n in range(power_of_two(count, most).bit_length() - 1, -1, -1))
    return max(next(w for w in widths if w <= least or ceil_div(count, w) * w <= 1.2 * count), least)


class Nest:
    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.target, place = target, kernel.stores[0].place
        self.in_order = isinstance(kernel, Reduce) and kernel.in_order
        kept = sorted(range(kernel.kept - self.in_order), key=lambda axis: -abs(evaluate(place.stride(axis))))
        groups = [kept, range(len(kept), kernel.kept), range(kernel.kept, len(kernel.sizes))]
        self.kernel = kernel = rearranged(kernel, groups, [1, self.in_order, 0])[0]
        self.overwrites = not kernel.reads().isdisjoint(kernel.writes())
        self.reduced = range(kernel.kept, len(kernel.sizes))
        self.varying = [store for store in kernel.stores if not axes_of(store.place).isdisjoint(self.reduced)]
        self.others = [store for store in kernel.stores if store not in self.varying]
        self.terms = product(kernel.sizes[kernel.kept :])
        takes_turns = kernel.spans or (self.overwrites and any(map(self._may_repeat, self.varying)))
        self.results = evaluate(product(kernel.sizes[: kernel.kept - self.in_order]))
        places = (node for node in nodes_of(Load, *kernel.formulas()))
        self.runs_along_terms = any(place.stride(len(kernel.sizes) - 1) in (1, -1) for place in places)
        is_wide = self.results >= 1024 * target.processors and len(stages(kernel.reductions)) == 1
        most = 256 if not isinstance(kernel, Reduce) else 64 if is_wide and not self.runs_along_terms else 8
        is_long = not isinstance(self.terms, int) or self.terms > most
        self.across = self.in_order or (is_long and not takes_turns)

    def schedules(self) -> list[Tiles]:
        return [self._tiles_across() if self.across else self._tiles_down()]

    def code(self, tiles: Tiles, facts: Facts) -> Code:
        e, kernel = Emitter(facts, tiles), self.kernel
        whole, last = Tile(e, kernel.sizes), kernel.kept - 1
        if self.across:
            kept = range(kernel.kept - self.in_order)
            tile = whole.over(whole.stretch(kept, e.program() * tiles.rows, tiles.rows))
            self._leave_if_idle(tile)
            with e.loop(0, kernel.sizes[last] if self.in_order else 1) as turn:
                self._across(tile.at({last: turn}) if self.in_order else tile)
            return e.code(kernel.name, ceil_div(whole.count(kept), tiles.rows))
        rows = self._crossing_axis() or range(last)
        outer = [axis for axis in range(last) if axis not in rows]
        counts = [*(kernel.sizes[axis] for axis in outer), ceil_div(whole.count(rows), tiles.rows)]
        counts.append(ceil_div(kernel.sizes[last], tiles.columns))
        *indices, row, column = unravel(e.program(), counts) if rows else [e.integer(0), e.program()]
        stretches = (
            whole.stretch(rows, row * tiles.rows, tiles.rows),
            whole.stretch([last], column * tiles.columns, tiles.columns),
        )
        tile = whole.at(dict(zip(outer, indices))).over(*stretches)
        self._leave_if_idle(tile)
        self._down(tile)
        return e.code(kernel.name, product(counts))

    def _leave_if_idle(self, tile: Tile) -> None:
        for guard in self.kernel.guards() if self.kernel.is_rare else ():
            tile.e.leave_if(tile.value(guard).to(S32).reduced("max").eq(0))

    def _may_repeat(self, store: Store) -> bool:
        """Whether two points of the reduced axes may store to one place."""
        return store.place.further is not ZERO or not axes_of(store.place).issuperset(self.reduced)

    # A tile of results, and loops over the terms

    def _crossing_axis(self) -> list[int]:
        """The axis along which something lies that is scattered along the last, if there is one."""
        kernel = self.kernel
        places = (node for node in nodes_of(Load, *kernel.formulas()))
        scattered = [place for place in places if place.stride(kernel.kept - 1) not in (0, 1, -1)]
        return [axis for place in scattered for axis in range(kernel.kept - 1) if place.stride(axis) == 1][:1]

    def _tiles_down(self) -> Tiles:
        kernel, crossing = self.kernel, self._crossing_axis()
        sizes = [evaluate(extent) for extent in kernel.sizes[: kernel.kept]]
        narrowest = min(
            node.dtype.bits
            for node in nodes_of(Load, *kernel.formulas())
            if axes_of(node) or node is kernel.stores[0].place
        )
        elements = 4096 if crossing else 1024 if self.reduced or narrowest >= 32 else 2048
        gathers = any(place.further is not ZERO for place in kernel.loads())  # each waits for its index first
        elements = min(
            elements >> gathers, max(power_of_two(math.prod(sizes) // self.target.processors, elements), 128)
        )
        if crossing:
            rows = power_of_two(sizes[crossing[0]], max(64, elements // power_of_two(sizes[-1], elements)))
            columns = power_of_two(sizes[-1], max(elements // rows, 8))
        else:
            columns = snug(sizes[-1], elements, min(power_of_two(sizes[-1], 32), 32))
            rows = power_of_two(math.prod(sizes[:-1]), elements // columns)
        return Tiles(rows, columns, warps=max(min(rows * columns // 128, 8 if crossing else 4 >> gathers), 1))

    def _down(self, tile: Tile) -> None:
        for stage in stages(self.kernel.reductions):
            reductions = [self.kernel.reductions[number] for number in stage]
            partials = _identities(tile, reductions, tile.shape)
            for taps in self._taps(tile, partials):
                partials[:] = _accumulated(taps, reductions, partials)
            tile = tile.given({accumulator(value.dtype, number): value for number, value in zip(stage, partials)})
        if self.varying:
            for taps in self._taps(tile):
                taps.store(self.varying, self.overwrites)
                if self.overwrites:
                    tile.e.barrier()
        if self.others:
            tile.store(self.others, self.overwrites)

    def _taps(self, tile: Tile, carried: list[Value] | None = None) -> Iterator[Tile]:
        """Emits the loops over the reduced axes, of which the last few may be unrolled."""
        e, kernel, spans = tile.e, self.kernel, {span.axis: span for span in self.kernel.spans}
        operations, first = len(nodes(reduction.term for reduction in kernel.reductions)), len(kernel.sizes)
        while carried and first > kernel.kept and first - 1 not in spans and is_static(kernel.sizes[first - 1]):
            operations *= evaluate(kernel.sizes[first - 1])
            if operations > _UNROLLED_OPERATIONS:
                break
            first -= 1
        with contextlib.ExitStack() as loops:
            for axis in range(kernel.kept, first):
                if axis in spans:  # each point goes through its own, and waits for the longest
                    start, stop = (e.integer(tile.value(bound)) for bound in spans[axis][1:])
                    length = stop - start
                    length = length if (exists := tile.exists()) is None else exists.select(length, 0)
                    step = loops.enter_context(e.loop(0, length.reduced("max"), 1, carried))
                    tile = tile.at({axis: start + step}).limited([axis], step < length)
                else:
                    tile = tile.at({axis: loops.enter_context(e.loop(0, kernel.sizes[axis], 1, carried))})
            for taps in itertools.product(*(range(evaluate(extent)) for extent in kernel.sizes[first:])):
                yield tile.at({first + n: e.integer(tap) for n, tap in enumerate(taps)}).slid(kernel.window_axes)

    # A tile of results by terms

    def _tiles_across(self) -> Tiles:
        kernel, terms, results = self.kernel, evaluate(self.terms), self.results
        if self.runs_along_terms or results == 1:
            is_held = isinstance(self.terms, int) and terms <= _LONGEST_HELD_ROW // (1 + self.in_order)
            columns = power_of_two(terms, _LONGEST_HELD_ROW if is_held else 4096)
            rows = (
                1 if self.in_order else power_of_two(results // (2 * self.target.processors), max(2048 // columns, 1))
            )
        else:
            width = evaluate(kernel.sizes[kernel.kept - 1])
            rows = snug(width if width >= 32 else results, 128, power_of_two(results, 32))
            narrowest = 16 if results * terms > _CACHED_ELEMENTS else 1
            while rows > narrowest and results // rows < 2 * self.target.processors:
                rows //= 2
            is_held = len(stages(kernel.reductions)) > 1 and rows * terms <= _LONGEST_HELD_ROW
            columns = power_of_two(terms, (_LONGEST_HELD_ROW if is_held else 4096) // rows)
        return Tiles(rows, columns, warps=max(min(rows * columns // 512, 16 if rows == 1 else 8), 1))

    def _across(self, rows: Tile) -> None:
        e, kernel, width = rows.e, self.kernel, rows.e.tiles.columns
        is_held = isinstance(self.terms, int) and 0 < self.terms <= width
        held = rows.over(rows.stretch(self.reduced, 0, width)).slid(kernel.window_axes) if is_held else None
        totals: dict[Expr, Value] = {}

        def passes(carried: list[Value] | None = None) -> Iterator[Tile]:
            if held:
                held.values.update(totals)
                yield held
                return
            with e.loop(0, self.terms, width, carried) as start:
                yield rows.given(totals).over(rows.stretch(self.reduced, start, width)).slid(kernel.window_axes)

        for stage in stages(kernel.reductions):
            reductions, shape = [kernel.reductions[number] for number in stage], (e.tiles.rows, width)
            partials = _identities(rows, reductions, shape)
            for tile in passes(partials):
                partials[:] = _accumulated(tile, reductions, partials)
            for number, reduction, partial in zip(stage, reductions, partials):
                totals[accumulator(partial.dtype, number)] = _folded(reduction, partial.broadcast(shape))
        rows = rows.given(totals)
        for store in self.others:  # which may read what the others overwrite
            rows.value(store.value)
        if self.varying:
            for tile in passes():
                tile.store(self.varying, self.overwrites)
        if self.others:
            rows.store(self.others, self.overwrites)
        if self.in_order:
            e.barrier()


def _identities(tile: Tile, reductions: Sequence[Reduction], shape: tuple[int, ...]) -> list[Value]:
    return [tile.e.constant(reduction.identity(), reduction.term.dtype).broadcast(shape) for reduction in reductions]


def _accumulated(tile: Tile, reductions: Sequence[Reduction], partials: Sequence[Value]) -> list[Value]:
    grown, exists = [], tile.exists()
    for reduction, partial in zip(reductions, partials):
        if reduction.op == "sum" and reduction.term.op == "mul":
            a, b = map(tile.value, reduction.term.operands)
            value = a.fma(b, partial)
        else:
            value = reduction.combine(partial, tile.value(reduction.term))
        grown.append(value if exists is None else exists.select(value, partial))
    return grown


def _folded(reduction: Reduction, partials: Value) -> Value:
    if reduction.op == "mul":
        return partials.reduced("reduce", 1, "multiply")
    if reduction.op == "sum" or not partials.dtype.is_float:
        return partials.reduced(reduction.op, 1).to(partials.dtype)
    # Triton's own pass over a NaN. As integers in the same order, it can be the one that wins.
    integer = S32 if partials.dtype.bits == 32 else S64
    low, high = integer.limits
    flipped = functools.partial(_flip_negatives, high)
    keys = partials.ne(partials).select(high if reduction.op == "max" else low, flipped(partials.bitcast(integer)))
    return flipped(keys.reduced(reduction.op, 1)).bitcast(partials.dtype)


def _flip_negatives(magnitude: int, bits: Value) -> Value:
    return bits ^ bits >> bits.dtype.bits - 1 & magnitude
