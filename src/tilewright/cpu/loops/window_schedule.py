"""Schedules for a Window that is worth code of its own. Any other is a loop nest like Map and Reduce."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.core.arrays import CACHE_LINE
from tilewright.core.dims import Sizes, ceil_div, evaluate, is_static
from tilewright.cpu.codegen import jit
from tilewright.cpu.codegen.args import TASK_CYCLES, Dispatch, Fields, Places
from tilewright.cpu.codegen.point import is_contiguous
from tilewright.cpu.loops.window import Rows, Stretch, WindowCode
from tilewright.cpu.target.isa import Isa
from tilewright.kernels.formula import Access, Affine, Const, Expr, Index, Size, axes_of, loop, nodes, nodes_of, reindex
from tilewright.kernels.plan import Window

LEAST_TERMS = 100_000  # fewer take microseconds anyway, and would not repay the time to compile
LONGEST_ROW = 4096
MOST_OPERATIONS = 6000  # in the unrolled code
LEAST_PIXELS, MOST_PIXELS = 4, 8

_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "lt")},
    "div": operator.floordiv,
    "select": lambda condition, a, b: a if condition else b,
}


class WindowLaunch:
    @staticmethod
    def of(kernel: Window, isa: Isa) -> "WindowLaunch | None":
        """None unless the channels lie side by side and the taps along a row follow a pattern that is known now."""
        bounds = kernel.bounds()
        owners = {tap: axes_of(start) | axes_of(stop) for tap, (start, stop) in bounds.items()}
        sliding = {axis for axes in owners.values() for axis in axes}
        if not sliding or max(sliding) >= kernel.kept or math.prod(map(evaluate, kernel.sizes)) < LEAST_TERMS:
            return None
        pixel, places = max(sliding), [*kernel.loads(), *(store.place for store in kernel.stores)]
        tap, *others = (tap for tap, axes in owners.items() if pixel in axes)
        channel = next((axis for axis in range(kernel.kept) if places[-1].stride(axis) == 1), pixel)
        if others or channel in sliding or not all(is_contiguous(place, channel, isa.lanes) for place in places):
            return None
        width, channels = kernel.sizes[pixel], kernel.sizes[channel]
        if owners[tap] != {pixel} or not isinstance(width, int) or not isinstance(channels, int) or width > LONGEST_ROW:
            return None
        starts, stops = (_along_row(bound, width) for bound in bounds[tap])
        tiling = starts and stops and _tiling(kernel, [*map(range, starts, stops)], channels, isa)
        if not tiling:
            return None
        outer = [axis for axis in range(kernel.kept) if axis not in (pixel, channel) and kernel.sizes[axis] != 1]
        taps = [axis for axis in bounds if axis != tap and (owners[axis] or kernel.sizes[axis] != 1)]
        return WindowLaunch(kernel, isa, [*outer, pixel, channel, *taps, tap], [bounds[axis] for axis in taps], *tiling)

    def __init__(
        self,
        kernel: Window,
        isa: Isa,
        order: Sequence[int],
        bounds: Sequence[tuple[Expr, Expr]],
        stretches: Sequence[Stretch],
        vectors: int,
    ) -> None:
        at = [loop(order.index(axis)) if axis in order else Affine() for axis in range(len(kernel.sizes))]
        self.sizes = [kernel.sizes[axis] for axis in order]
        self.pixel, self.grain = len(order) - len(bounds) - 3, vectors * isa.lanes
        self.cycles_each = 1.5 * len(kernel.reductions) / isa.lanes
        kernel = kernel.rewritten(lambda formulas: reindex(formulas, at))

        # With the strides along the row in the code, a tile's addresses are displacements, and equal ones show.
        maps = nodes_of(Access, *kernel.formulas())
        strides = {place.stride(axis) for place in maps for axis in (self.pixel, len(order) - 1)}
        known = {0, 1, *filter(is_static, strides)}
        self.fields = Fields(kernel.writes())
        abstract = kernel.rewritten(lambda formulas: self.fields.abstract(formulas, known))
        code = WindowCode(
            isa,
            outer=tuple(map(self.fields.number, self.sizes[: self.pixel])),
            channels=self.fields.number(self.sizes[self.pixel + 1]),
            stretches=tuple(stretch._replace(tiles=self.fields.number(stretch.tiles)) for stretch in stretches),
            bounds=tuple((start, stop) for start, stop in (self.fields.abstract(reindex(b, at)) for b in bounds)),
            reductions=abstract.reductions,
            stores=abstract.stores,
            vectors=vectors,
            has_tail=self.sizes[self.pixel + 1] % isa.lanes != 0,
        )
        self.codes: list[jit.Code] = [code]
        self.function = jit.load(code)

    def call(self, sizes: Sizes, places: Places, threads: int) -> Dispatch:
        extents = [evaluate(extent, sizes) for extent in self.sizes]
        rows, channels = math.prod(extents[: self.pixel]), extents[self.pixel + 1]
        cycles = math.prod(extents) * self.cycles_each
        cuts = threads if rows < 8 * threads and rows % threads else 1
        part = ceil_div(channels, cuts * self.grain) * self.grain
        blocks = rows * ceil_div(channels, part)
        tasks = max(int(cycles) // (TASK_CYCLES * threads), 1) * threads
        header = Rows(part, ceil_div(channels, part), max(ceil_div(blocks, tasks), 1), blocks)
        record = [*header, *self.fields.filled(sizes, places)]
        return Dispatch(self.function, ceil_div(blocks, header.per_task), record, cycles)


def _along_row(bound: Expr, width: int) -> list[int] | None:
    """Its value at each pixel, unless that is known only at run time."""
    found: dict[Expr, list[int]] = {}
    for node in nodes([bound]):
        if isinstance(node, Index):
            found[node] = [*range(width)]
        elif isinstance(node, Const):
            found[node] = [node.value] * width
        elif isinstance(node, Size) and is_static(node.dim):
            found[node] = [node.dim] * width
        elif node.op in _ON_INTEGERS:
            found[node] = [*map(_ON_INTEGERS[node.op], *(found[operand] for operand in node.operands))]
        else:
            return None
    return found[bound]


def _tiling(kernel: Window, taps: list[range], channels: int, isa: Isa) -> tuple[list[Stretch], int] | None:
    """The largest tiles whose code is not too long, and their vectors for each pixel."""
    per_tap = len(nodes(reduction.term for reduction in kernel.reductions))
    per_pixel = len(nodes(store.value for store in kernel.stores))
    widest = max(reduction.term.dtype.bits for reduction in kernel.reductions) // 32
    accumulators = max(isa.registers // 2 // len(kernel.reductions) // widest, 1)
    whole, rest = divmod(channels, isa.lanes)
    room = accumulators // LEAST_PIXELS
    if any(
        along.stride != 1 for along in kernel.window_axes
    ):  # pixels share few loads, so take more of each one's lines
        room = max(room, min(2 * 8 * CACHE_LINE // isa.vector_bits, accumulators // 2))
    vectors = next(n for n in range(max(room, 1), 0, -1) if (whole or 1) % n == 0)
    for most in range(min(MOST_PIXELS, accumulators // vectors), 0, -1):
        pixels = most if len(taps) > 2 * most else ceil_div(len(taps), ceil_div(len(taps), most))
        stretches = _stretches(taps, pixels)
        operations = sum(len(own) * per_tap + per_pixel for stretch in stretches for own in stretch.taps)
        if operations * (vectors + bool(rest)) <= MOST_OPERATIONS:
            return stretches, vectors
    return None


def _stretches(taps: list[range], pixels: int) -> list[Stretch]:
    found: list[Stretch] = []
    for first in range(0, len(taps), pixels):
        tile = tuple(taps[first : first + pixels])
        if found:
            last = found[-1]
            step = tile[0].start - last.taps[0].start if last.tiles == 1 else last.step
            if tile == tuple(range(own.start + step * last.tiles, own.stop + step * last.tiles) for own in last.taps):
                found[-1] = Stretch(last.taps, step, last.tiles + 1)
                continue
        found.append(Stretch(tile, 0, 1))
    return found
