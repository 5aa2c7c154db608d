"""Schedules for a Window that is worth code of its own. Any other is a loop nest like Map and Reduce."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, field

from tilewright.core.arrays import CACHE_LINE
from tilewright.core.dims import Dim, ceil_div, evaluate, maximum, minimum, product
from tilewright.cpu.codegen.args import Fields
from tilewright.cpu.codegen.point import cluster_strides, is_clustered, is_contiguous
from tilewright.cpu.loops.tasks import WindowProblem
from tilewright.cpu.loops.window import Stretch, WindowCode
from tilewright.cpu.target.isa import Isa
from tilewright.kernels.formula import Affine, Const, Expr, Index, Size, axes_of, loop, nodes, reindex
from tilewright.kernels.plan import Reduction, Window, WindowAxis
from tilewright.kernels.repeat import steps_of

LEAST_TERMS = 100_000  # fewer take microseconds anyway, and would not repay the time to compile
LONGEST_ROW = 4096
MOST_OPERATIONS = 6000  # in the unrolled code
LEAST_PIXELS, MOST_PIXELS = 4, 8

_Stretches = tuple[tuple[Stretch, Dim], ...]  # each with its number of tiles
_ON_INTEGERS: dict[str, Callable[..., int]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "lt")},
    "div": operator.floordiv,
    "select": lambda condition, a, b: a if condition else b,
}


@dataclass(frozen=True)
class WindowSchedule:
    kernel: Window = field(repr=False)
    isa: Isa = field(repr=False)
    kept: tuple[int, ...]  # the axes in the order of their loops: any others, the pixels of a row, the channels
    taps: tuple[int, ...]  # the reduced axes likewise
    stretches: _Stretches  # of a row
    vectors: int  # in a tile, for each pixel

    @property
    def numerics(self) -> tuple[int, ...]:
        """Terms are taken one by one, so only the order of the taps decides the bits."""
        return self.taps

    def emit(self, fields: Fields) -> WindowCode:
        order, (*outer, _, channels) = self.kept + self.taps, (self.kernel.sizes[axis] for axis in self.kept)
        at = [loop(order.index(axis)) if axis in order else Affine() for axis in range(len(self.kernel.sizes))]
        kernel, bounds = self.kernel.rewritten(lambda formulas: reindex(formulas, at)), self.kernel.bounds()

        # With the strides along the row in the code, a tile's addresses are displacements, and equal ones show.
        places = kernel.places()
        strides = {place.stride(axis) for place in places for axis in (len(outer), len(order) - 1)}
        strides |= cluster_strides(places, len(outer) + 1, self.isa.lanes)
        known = {0, 1, *(stride for stride in strides if isinstance(stride, int))}
        looped = self.taps if any(None in stretch.taps for stretch, _ in self.stretches) else self.taps[:-1]
        terms = fields.abstract(kernel.formulas(), known)
        return WindowCode(
            self.isa,
            outer=tuple(map(fields.number, outer)),
            channels=fields.number(channels),
            stretches=tuple((stretch, fields.number(tiles)) for stretch, tiles in self.stretches),
            bounds=tuple(tuple(fields.abstract(reindex(bounds[tap], at))) for tap in looped),
            depth=len(self.taps),
            reductions=tuple(Reduction(op, term) for (op, _), term in zip(kernel.reductions, terms)),
            stores=fields.stores(kernel.stores, known),
            vectors=self.vectors,
            has_tail=channels % self.isa.lanes != 0,
        )

    def problem(self, code: object, threads: object) -> WindowProblem:
        extents, lanes = [self.kernel.sizes[axis] for axis in self.kept + self.taps], self.isa.lanes
        *outer, _, channels = extents[: len(self.kept)]
        cycles_per_term, grain = 1.5 * len(self.kernel.reductions) / lanes, self.vectors * lanes
        return WindowProblem(code, threads, product(outer), channels, product(extents), cycles_per_term, grain)


def choose(kernel: Window, isa: Isa) -> WindowSchedule | None:
    """None unless the channels lie side by side and most taps along a row follow a pattern that is known now."""
    bounds = kernel.bounds()
    owners = {tap: axes_of(start) | axes_of(stop) for tap, (start, stop) in bounds.items()}
    sliding = {axis for axes in owners.values() for axis in axes}
    if not sliding or max(sliding) >= kernel.kept or steps_of(kernel) * evaluate(product(kernel.sizes)) < LEAST_TERMS:
        return None
    pixel, places = max(sliding), [*kernel.loads(), *(store.place for store in kernel.stores)]
    tap, *others = (tap for tap, axes in owners.items() if pixel in axes)
    channel = next((axis for axis in range(kernel.kept) if places[-1].stride(axis) == 1), pixel)
    are_near = (is_contiguous(x, channel, isa.lanes) or is_clustered(x, channel, isa.lanes) for x in places)
    if others or channel in sliding or not all(are_near):
        return None
    channels = kernel.sizes[channel]
    if owners[tap] != {pixel} or not isinstance(channels, int) or not (cut := _cutter(kernel, pixel, tap)):
        return None
    tiling = _tiling(kernel, cut, channels, isa)
    outer = [axis for axis in range(kernel.kept) if axis not in (pixel, channel) and kernel.sizes[axis] != 1]
    taps = [axis for axis in bounds if axis != tap and (owners[axis] or kernel.sizes[axis] != 1)]
    return WindowSchedule(kernel, isa, (*outer, pixel, channel), (*taps, tap), *tiling) if tiling else None


def _cutter(kernel: Window, pixel: int, tap: int) -> Callable[[int], _Stretches] | None:
    """What cuts a row into tiles of at most so many pixels."""
    width, count = kernel.sizes[pixel], kernel.sizes[tap]
    if isinstance(width, int) and width <= LONGEST_ROW:
        starts, stops = (_along_row(bound, width) for bound in kernel.bounds()[tap])
        if starts and stops:
            return functools.partial(_stretches, [*map(range, starts, stops)])
    along = next((along for along in kernel.window_axes if along.tap == tap), None)
    if along and isinstance(count, int) and count <= MOST_OPERATIONS and all(tap != span[0] for span in kernel.spans):
        return functools.partial(_between_edges, along, width, count) if width != 1 else None
    return None


def _along_row(bound: Expr, width: int) -> list[int] | None:
    """Its value at each pixel, unless that is known only at run time."""
    found: dict[Expr, list[int]] = {}
    for node in nodes([bound]):
        if isinstance(node, Index):
            found[node] = [*range(width)]
        elif isinstance(node, Const):
            found[node] = [int(node.value)] * width
        elif isinstance(node, Size) and isinstance(node.dim, int):
            found[node] = [node.dim] * width
        elif node.op in _ON_INTEGERS:
            found[node] = [*map(_ON_INTEGERS[node.op], *(found[operand] for operand in node.operands))]
        else:
            return None
    return found[bound]


def _tiling(kernel: Window, cut: Callable[[int], _Stretches], channels: int, isa: Isa) -> tuple[_Stretches, int] | None:
    """The largest tiles whose code is not too long, and their vectors for each pixel."""
    per_tap = len(nodes(reduction.term for reduction in kernel.reductions))
    per_pixel = len(nodes(store.value for store in kernel.stores))
    widest = max(reduction.term.dtype.bits for reduction in kernel.reductions) // 32
    accumulators = max(isa.registers // 2 // len(kernel.reductions) // widest, 1)
    whole, rest = divmod(channels, isa.lanes)
    room = accumulators // LEAST_PIXELS
    if any(along.stride != 1 for along in kernel.window_axes):  # pixels share few loads, so take more of their lines
        room = max(room, min(2 * 8 * CACHE_LINE // isa.vector_bits, accumulators // 2))
    vectors = next(n for n in range(max(room, 1), 0, -1) if (whole or 1) % n == 0)
    for most in range(min(MOST_PIXELS, accumulators // vectors), 0, -1):
        stretches = cut(most)
        operations = sum(len(own or [0]) * per_tap + per_pixel for stretch, _ in stretches for own in stretch.taps)
        if operations * (vectors + bool(rest)) <= MOST_OPERATIONS:
            return stretches, vectors
    return None


def _between_edges(along: WindowAxis, width: Dim, taps: int, pixels: int) -> _Stretches:
    """Whole tiles of the pixels that meet no padding. The others come one by one."""
    first = minimum(ceil_div(maximum(along.padding, 0), along.stride), width)
    beyond = minimum((along.extent + along.padding - (taps - 1) * along.dilation - 1) // along.stride + 1, width)
    tiles, single = maximum(beyond - first, 0) // pixels, Stretch((None,), 0)
    found = (single, first), (Stretch((range(taps),) * pixels, 0), tiles), (single, width - first - tiles * pixels)
    return tuple(pair for pair in found if pair[1] != 0)


def _stretches(taps: list[range], most: int) -> _Stretches:
    pixels = most if len(taps) > 2 * most else ceil_div(len(taps), ceil_div(len(taps), most))
    found: list[tuple[Stretch, int]] = []
    for first in range(0, len(taps), pixels):
        tile = tuple(taps[first : first + pixels])
        if found:
            last, tiles = found[-1]
            model = taps[first - tiles * pixels : first - (tiles - 1) * pixels]
            step = tile[0].start - model[0].start if tiles == 1 else last.step
            if tile == tuple(range(own.start + step * tiles, own.stop + step * tiles) for own in model):
                found[-1] = Stretch(last.taps, step), tiles + 1
                continue
        found.append((Stretch(tile, 0), 1))
    return tuple(found)
