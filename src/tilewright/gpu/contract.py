"""Code for Contract: each program sums one tile of rows by columns, over the taps and the depth counted together."""

import math

from tilewright.core.dims import Dim, ceil_div, evaluate, minimum, product
from tilewright.core.dtypes import F32
from tilewright.gpu import hardware
from tilewright.gpu.code import Code, Facts, Tiles
from tilewright.gpu.emitter import Emitter, Value, unravel
from tilewright.gpu.nest import power_of_two
from tilewright.gpu.target import Target
from tilewright.gpu.tile import Stretch, Tile
from tilewright.kernels.formula import Load, accumulator, nodes_of
from tilewright.kernels.loops import with_axes_merged
from tilewright.kernels.plan import Contract

_BAND = 8  # tiles of rows that go through the columns together, so that both operands stay in the L2 cache

# Rows, columns and warps, and how fast such a tile runs beside the best.
_ON_MATRIX_UNITS = {
    (128, 256, 8): 1.0,
    (256, 128, 8): 0.95,
    (128, 128, 4): 0.88,
    (128, 128, 8): 0.85,
    (128, 64, 4): 0.7,
    (64, 128, 4): 0.7,
    (64, 64, 4): 0.5,
    (32, 32, 2): 0.2,
}
_ON_MULTIPLY_ADDS = {(128, 128, 8): 1.0, (128, 64, 4): 0.95, (64, 64, 4): 0.8, (32, 32, 2): 0.5}
_WITHOUT_A_DOT = {(32, 32, 4): 1.0}


class Gemm:
    """A Span may cut the rows, or the first of the reduced axes."""

    def __init__(self, kernel: Contract, target: Target) -> None:
        self.target, self.kernel = target, with_axes_merged(kernel)
        kernel = self.kernel
        self.rows, self.depth = range(kernel.batches, kernel.column), range(kernel.kept, len(kernel.sizes))
        terms = (term for place in nodes_of(Load, *kernel.reductions[0].term.operands[2:]) for term in place.terms)
        self.group = math.gcd(*(term.divisor for term in terms if term.axis in self.depth))  # or 0

    def extents(self) -> tuple[int, int, int, int]:
        """The typical batches, rows, columns and depth."""
        kernel = self.kernel
        groups = range(kernel.batches), self.rows, [kernel.column], self.depth
        batches, rows, columns, depth = (max(evaluate(product(kernel.sizes[a] for a in axes)), 1) for axes in groups)
        return batches, rows, columns, depth

    def schedules(self) -> list[Tiles]:
        """The likely best first. None changes the order of a sum."""
        dot, target = self.kernel.dot, self.target
        batches, height, width, depth = self.extents()
        shapes = _ON_MATRIX_UNITS if dot in hardware.DOTS else _ON_MULTIPLY_ADDS
        shapes = shapes if hardware.has_instruction(dot) else _WITHOUT_A_DOT
        times: dict[Tiles, float] = {}
        for (rows, columns, warps), speed in shapes.items():
            if rows * columns * dot.acc.bits * (1 + bool(self.group)) > 256 * 32 * 32 * warps // 2:
                continue  # the sums may take half of the registers
            rows, columns = (
                max(power_of_two(*pair), hardware.LEAST_EXTENT) for pair in ((height, rows), (width, columns))
            )
            step = self._step(rows, columns, depth)
            stages = min(target.shared_bytes * 7 // ((rows + columns) * step * dot.a.bits), 4, ceil_div(depth, step))
            warps = min(warps, max(rows * columns // 1024, 4))
            programs = batches * ceil_div(height, rows) * ceil_div(width, columns)
            time = ceil_div(programs, target.processors) * rows * columns / speed
            tiles = Tiles(rows, columns, step, warps, max(stages, 1))
            times[tiles] = min(time, times.get(tiles, math.inf))
            if stages == 4 and (rows, columns, warps) == (128, 128, 4):
                tiles = tiles._replace(stages=3)  # two then fit a processor, and overlap their ends
                times[tiles] = time * 1.02
            if target.copies_tiles and dot in hardware.DOTS and rows >= 64 and speed > 0.6:
                is_long = 2 * batches * height * width * depth > 1e10  # a descriptor costs microseconds at each launch
                times[tiles._replace(descriptors=True)] = time * (0.95 if is_long else 1.1)
                if programs > target.processors and not self.kernel.spans:
                    times[tiles._replace(descriptors=True, persistent=target.processors)] = time * 1.05
        return sorted(times, key=times.__getitem__)

    def _step(self, rows: int, columns: int, depth: int) -> int:
        """Of the depth, in one turn of the loop."""
        dot = self.kernel.dot
        if not hardware.has_instruction(dot):
            return 8
        most = 1024 // dot.a.bits if dot in hardware.DOTS else 32 if dot.a is F32 and rows * columns < 8192 else 16
        most *= 2 if rows <= 32 and dot in hardware.DOTS else 1
        inner = evaluate(self.kernel.sizes[-1])
        if len(self.depth) > 1 and inner % hardware.least_depth(dot) == 0:  # a step then keeps to one tap
            most = math.gcd(most, inner)
        return max(power_of_two(depth, math.gcd(most, self.group)), hardware.least_depth(dot))

    def code(self, tiles: Tiles, facts: Facts) -> Code:
        e, kernel = Emitter(facts, tiles), self.kernel
        whole = Tile(e, kernel.sizes)
        down, across = (
            ceil_div(whole.count(self.rows), tiles.rows),
            ceil_div(kernel.sizes[kernel.column], tiles.columns),
        )
        programs: Dim = whole.count(range(kernel.batches)) * down * across
        if not tiles.persistent:
            self._tile(whole, e.program(), down, across)
            return e.code("contract", programs)
        with e.loop(e.program(), e.number(programs, 1), tiles.persistent, manner="flatten=True") as number:
            self._tile(whole, number, down, across)
        return e.code("contract", minimum(programs, tiles.persistent))

    def _tile(self, whole: Tile, number: Value, down: Dim, across: Dim) -> None:
        e, kernel, tiles = whole.e, self.kernel, whole.e.tiles
        height, width = e.number(down, 1), e.integer(across)
        if kernel.batches:
            whole = whole.at(dict(enumerate(unravel(number // (height * width), kernel.sizes[: kernel.batches]))))
            number %= height * width
        top, within = number // (width * _BAND) * _BAND, number % (width * _BAND)
        band = (height - top).minimum(_BAND)
        rows = whole.stretch(self.rows, (top + within % band) * tiles.rows, tiles.rows)
        columns = whole.stretch([kernel.column], within // band * tiles.columns, tiles.columns)
        spans = {axis: [e.integer(whole.value(bound)) for bound in bounds] for axis, *bounds in kernel.spans}
        if kernel.batches in spans:
            start, stop = spans[kernel.batches]
            rows = rows._replace(start=rows.start + start, stop=stop, ends_early=True)
            e.leave_if(rows.start >= stop)
        inner = e.integer(whole.count(self.depth[1:]))
        start, stop = (
            end * inner for end in spans.get(kernel.kept, (e.integer(0), e.integer(kernel.sizes[kernel.kept])))
        )
        sums = self.summed(whole, rows, columns, start, stop, kernel.kept in spans)
        overwrites = not kernel.reads().isdisjoint(kernel.writes())
        whole.over(rows, columns).given({accumulator(sums.dtype): sums}).store(kernel.stores, overwrites)

    def summed(self, whole: Tile, rows: Stretch, columns: Stretch, start: Value, stop: Value, is_cut: bool) -> Value:
        e, kernel, dot = whole.e, self.kernel, self.kernel.dot
        shape, step = (rows.width, columns.width), math.gcd(e.tiles.depth, self.group)
        sums = [e.constant(0, kernel.reductions[0].term.dtype).broadcast(shape)]
        is_loaded = isinstance(kernel.b, Load)
        with e.loop(start, stop, step, sums) as first:
            depth = Stretch(tuple(self.depth), first, e.tiles.depth, stop, is_cut)
            if step < depth.width:  # a group is shorter than the instruction
                depth = depth._replace(stop=(first + step).minimum(stop), ends_early=True)
            a = whole.over(rows, depth).slid(kernel.window_axes).factor(kernel.a, dot.a)
            b = whole.over(depth, columns).factor(kernel.b, dot.b)
            if kernel.scale is None:
                sums[0] = hardware.dot_step(dot, a, b, sums[0], is_loaded)
            else:
                part = hardware.dot_step(dot, a, b, e.constant(0, dot.acc).broadcast(shape), is_loaded)
                group = whole.at({kernel.kept: first}).over(rows, columns)
                scale, *initial = map(group.value, kernel.reductions[0].term.operands[2:])
                for excess in initial:
                    part += (first % self.group).eq(0).select(excess, 0)
                sums[0] = part.to(scale.dtype).fma(scale, sums[0])
        return sums[0]
