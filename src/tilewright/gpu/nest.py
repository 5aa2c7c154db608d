"""Map, Window and Reduce.

A serial reduction gives each lane of a tile one result, and loops over its terms. A parallel reduction has a tile of
results by terms, and reduces across its lanes.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from tilewright.core.dims import ceil_div, evaluate, is_static, product
from tilewright.core.dtypes import S32, S64
from tilewright.gpu.code import Code, Facts, Schedule
from tilewright.gpu.emitter import Emitter, Value, unravel
from tilewright.gpu.hardware import power_of_two
from tilewright.gpu.target import Target
from tilewright.gpu.tile import Tile, overwrites
from tilewright.kernels.formula import ZERO, Expr, accumulator, axes_of, nodes
from tilewright.kernels.loops import rearranged
from tilewright.kernels.plan import Kernel, Reduce, Reduction, Store, stages

_Loops = Callable[[list[Value]], Iterator[Tile]]  # emits loops over the terms, which carry those values
_UNROLLED_OPERATIONS = 600
_CACHED_ELEMENTS = 1 << 21  # so few are in the L2 cache, from which parts of a line come cheaply
_MAX_REGISTER_ROW = 16384  # terms that stay in registers from one reduction to the next


def _snug_width(count: int, most: int, least: int = 1) -> int:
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
        self.overwrites, self.places = overwrites(kernel), kernel.places()
        self.reduced = range(kernel.kept, len(kernel.sizes))
        self.varying = [store for store in kernel.stores if not axes_of(store.place).isdisjoint(self.reduced)]
        self.others = [store for store in kernel.stores if store not in self.varying]
        self.terms = product(kernel.sizes[kernel.kept :])
        is_sequential = kernel.spans or (self.overwrites and any(map(self._needs_order, self.varying)))
        self.results = evaluate(product(kernel.sizes[: kernel.kept - self.in_order]))
        self.runs_along_terms = any(place.stride(len(kernel.sizes) - 1) in (1, -1) for place in self.places)
        is_wide = self.results >= 1024 * target.processors and len(stages(kernel.reductions)) == 1
        most = 256 if not isinstance(kernel, Reduce) else 64 if is_wide and not self.runs_along_terms else 8
        is_long = not isinstance(self.terms, int) or self.terms > most
        self.is_parallel = self.in_order or (is_long and not is_sequential)

    def schedules(self) -> list[Schedule]:
        return [self._parallel_schedule() if self.is_parallel else self._serial_schedule()]

    def code(self, schedule: Schedule, facts: Facts) -> Code:
        e, kernel = Emitter(facts, schedule), self.kernel
        whole, last = Tile(e, kernel.sizes), kernel.kept - 1
        if self.is_parallel:
            kept = range(kernel.kept - self.in_order)
            tile = whole.over(whole.block(kept, e.program() * schedule.block_m, schedule.block_m))
            self._return_if_idle(tile)
            with e.loop(0, kernel.sizes[last] if self.in_order else 1) as step:
                self._parallel(tile.at({last: step}) if self.in_order else tile)
            return e.code(kernel.name, ceil_div(whole.count(kept), schedule.block_m))
        rows = self._transposed_axis() or range(last)
        outer = [axis for axis in range(last) if axis not in rows]
        grid = [*(kernel.sizes[axis] for axis in outer), ceil_div(whole.count(rows), schedule.block_m)]
        grid.append(ceil_div(kernel.sizes[last], schedule.block_n))
        *indices, row, column = unravel(e.program(), grid) if rows else [e.integer(0), e.program()]
        m = whole.block(rows, row * schedule.block_m, schedule.block_m)
        n = whole.block([last], column * schedule.block_n, schedule.block_n)
        tile = whole.at(dict(zip(outer, indices))).over(m, n)
        self._return_if_idle(tile)
        self._serial(tile)
        return e.code(kernel.name, product(grid))

    def _return_if_idle(self, tile: Tile) -> None:
        for guard in self.kernel.guards() if self.kernel.is_rare else ():
            tile.e.return_if(tile.value(guard).to(S32).reduced("max").eq(0))

    def _needs_order(self, store: Store) -> bool:
        """Whether two points of the reduced axes may store to one place."""
        return store.place.further is not ZERO or not axes_of(store.place).issuperset(self.reduced)

    def _transposed_axis(self) -> list[int]:
        """The contiguous axis of an operand that is strided along the last one, if there is such an operand."""
        last = self.kernel.kept - 1
        strided = [place for place in self.places if place.stride(last) not in (0, 1, -1)]
        return [axis for place in strided for axis in range(last) if place.stride(axis) == 1][:1]

    def _serial_schedule(self) -> Schedule:
        kernel, transposed = self.kernel, self._transposed_axis()
        sizes = [evaluate(extent) for extent in kernel.sizes[: kernel.kept]]
        narrowest = min(place.dtype.bits for place in self.places if axes_of(place) or place is kernel.stores[0].place)
        elements = 4096 if transposed else 1024 if self.reduced or narrowest >= 32 else 2048
        gathers = any(place.further is not ZERO for place in kernel.loads())  # each waits for its index first
        share = power_of_two(math.prod(sizes) // self.target.processors, elements)
        elements = min(elements >> gathers, max(share, 128))
        if transposed:
            rows = power_of_two(sizes[transposed[0]], max(64, elements // power_of_two(sizes[-1], elements)))
            columns = power_of_two(sizes[-1], max(elements // rows, 8))
        else:
            columns = _snug_width(sizes[-1], elements, min(power_of_two(sizes[-1], 32), 32))
            rows = power_of_two(math.prod(sizes[:-1]), elements // columns)
        return Schedule(rows, columns, warps=max(min(rows * columns // 128, 8 if transposed else 4 >> gathers), 1))

    def _serial(self, tile: Tile) -> None:
        for stage in stages(self.kernel.reductions):
            partials = self._accumulated(tile.e, stage, tile.shape, functools.partial(self._taps, tile))
            tile = tile.given({accumulator(value.dtype, number): value for number, value in zip(stage, partials)})
        if self.varying:
            for taps in self._taps(tile):
                taps.store(self.varying, self.overwrites)
                if self.overwrites:
                    tile.e.barrier()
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
                    length = tile.where(stop - start, 0)
                    step = loops.enter_context(e.loop(0, length.reduced("max"), 1, carried))
                    tile = tile.at({axis: start + step}).masked([axis], step < length)
                else:
                    tile = tile.at({axis: loops.enter_context(e.loop(0, kernel.sizes[axis], 1, carried))})
            for taps in itertools.product(*(range(evaluate(extent)) for extent in kernel.sizes[first:])):
                yield tile.at({first + n: e.integer(tap) for n, tap in enumerate(taps)}).windowed(kernel.window_axes)

    def _parallel_schedule(self) -> Schedule:
        kernel, terms, results = self.kernel, evaluate(self.terms), self.results
        if self.runs_along_terms or results == 1:
            in_registers = isinstance(self.terms, int) and terms <= _MAX_REGISTER_ROW // (1 + self.in_order)
            columns = power_of_two(terms, _MAX_REGISTER_ROW if in_registers else 4096)
            most = 1 if self.in_order else max(2048 // columns, 1)
            rows = power_of_two(results // (2 * self.target.processors), most)
        else:
            width = evaluate(kernel.sizes[kernel.kept - 1])
            rows = _snug_width(width if width >= 32 else results, 128, power_of_two(results, 32))
            narrowest = 16 if results * terms > _CACHED_ELEMENTS else 1
            while rows > narrowest and results // rows < 2 * self.target.processors:
                rows //= 2
            in_registers = len(stages(kernel.reductions)) > 1 and rows * terms <= _MAX_REGISTER_ROW
            columns = power_of_two(terms, (_MAX_REGISTER_ROW if in_registers else 4096) // rows)
        return Schedule(rows, columns, warps=max(min(rows * columns // 512, 16 if rows == 1 else 8), 1))

    def _parallel(self, rows: Tile) -> None:
        e, kernel = rows.e, self.kernel
        shape = _, width = e.schedule.block_m, e.schedule.block_n
        in_registers = isinstance(self.terms, int) and 0 < self.terms <= width
        held = rows.over(rows.block(self.reduced, 0, width)).windowed(kernel.window_axes) if in_registers else None
        accumulators: dict[Expr, Value] = {}

        def passes(carried: list[Value] | None = None) -> Iterator[Tile]:
            if held:
                held.values.update(accumulators)
                yield held
                return
            with e.loop(0, self.terms, width, carried) as start:
                yield rows.given(accumulators).over(rows.block(self.reduced, start, width)).windowed(kernel.window_axes)

        for stage in stages(kernel.reductions):
            for number, partial in zip(stage, self._accumulated(e, stage, shape, passes)):
                result = reduced_across_lanes(kernel.reductions[number], partial.broadcast(shape))
                accumulators[accumulator(partial.dtype, number)] = result
        rows = rows.given(accumulators)
        for store in self.others:  # which may read what the others overwrite
            rows.value(store.value)
        if self.varying:
            for tile in passes():
                tile.store(self.varying, self.overwrites)
        rows.store(self.others, self.overwrites)
        if self.in_order:
            e.barrier()

    def _accumulated(self, e: Emitter, stage: Sequence[int], shape: tuple[int, ...], loops: _Loops) -> list[Value]:
        """Each lane's accumulator for the reductions of one pass."""
        reductions = [self.kernel.reductions[number] for number in stage]
        partials = [e.constant(reduction.identity(), reduction.term.dtype).broadcast(shape) for reduction in reductions]
        for tile in loops(partials):
            mask = tile.mask()
            for number, (reduction, partial) in enumerate(zip(reductions, partials)):
                if reduction.op == "sum" and reduction.term.op == "mul":
                    a, b = map(tile.value, reduction.term.operands)
                    value = a.fma(b, partial)
                else:
                    value = reduction.combine(partial, tile.value(reduction.term))
                partials[number] = value if mask is None else mask.select(value, partial)
        return partials


def reduced_across_lanes(reduction: Reduction, partials: Value, axis: int | None = 1) -> Value:
    if reduction.op == "mul":
        return partials.reduced("reduce", axis, "multiply")
    if reduction.op == "sum" or not partials.dtype.is_float:
        return partials.reduced(reduction.op, axis).to(partials.dtype)
    # Triton's max and min ignore a NaN. Among integers in the floats' order, it can be made to win.
    integer = S32 if partials.dtype.bits == 32 else S64
    low, high = integer.limits

    def flipped(bits: Value) -> Value:
        return bits ^ bits >> integer.bits - 1 & high

    keys = partials.ne(partials).select(high if reduction.op == "max" else low, flipped(partials.bitcast(integer)))
    return flipped(keys.reduced(reduction.op, axis)).bitcast(partials.dtype)
