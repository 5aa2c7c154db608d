"""Code for Attention.

A task is a block of rows. It stages one block of keys and values at a time in the L2 cache, and takes each tile of rows
through the first product, the online softmax and the second product, so that its scores never leave the L1 cache.
"""

import copy
import functools
import math
import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewright.core.dims import ceil_div
from tilewright.core.dtypes import BOOL
from tilewright.cpu.attention import direct, nonfinite
from tilewright.cpu.attention.parts import (
    COLUMN,
    DEPTH,
    KEY,
    ROW,
    Extent,
    Gemm,
    Multiplier,
    ScoresCode,
    Task,
    or_else,
    size_of,
)
from tilewright.cpu.codegen.args import KERNEL_TYPES, Frame
from tilewright.cpu.codegen.emitter import Emitter
from tilewright.cpu.codegen.lanes import across_lanes, any_lane
from tilewright.cpu.codegen.value import Value
from tilewright.kernels.attention import is_stray, without_strays
from tilewright.kernels.formula import Expr
from tilewright.kernels.functions import short_exp
from tilewright.kernels.plan import Store


class Header(NamedTuple):
    row_blocks: Any
    key_block: Any
    kernels_at: Any  # in the record: the two micro-kernels for each number of rows
    queries: Any  # the rest are in local scratch
    keys: Any
    values: Any
    scores: Any
    weights: Any
    mixtures: Any
    peaks: Any  # each row's, and beside it what its last rise multiplies the sums by
    masses: Any  # a vector for each row


@dataclass(frozen=True)
class Forward(ScoresCode):
    first: Gemm
    second: Gemm
    query: Expr
    key: Expr
    value: Expr
    score: Expr
    weight: Expr
    second_pass: bool
    is_direct: bool  # whether keys and values are read where they lie. Every tile is then whole.
    results: tuple[Store, ...]
    statistics: tuple[Store, ...]

    def emit(self, e: Emitter) -> None:
        with e.function("kernel", *KERNEL_TYPES) as (record, bases, local, task):
            header, frame = Frame.after(Header, e, record, bases)
            _Task(self, header, frame, record, local, task).emit()


class _Block(NamedTuple):
    """One tile of rows against the staged keys. `start` and `stop` count from the first of those."""

    top: Value  # from the task's first row
    height: Value
    origin: Value
    start: Value
    stop: Value

    @property
    def keys(self) -> Extent:
        return Extent(KEY, self.origin + self.start, self.stop - self.start)


class _Task(Task):
    def __init__(self, code: Forward, header: Header, frame: Frame, record: Value, local: Value, task: Value) -> None:
        super().__init__(code, frame, task // header.row_blocks)
        self.code, self.header, self.kernels = code, header, record.at(header.kernels_at)
        self.at = Header(*map(local.at, header))
        self.tile, self.real = code.first.tile, code.first.dot.acc
        self.top, self.height = self._rows_of(task)
        self.next, self.next_top = Task(code, frame, (task + 1) // header.row_blocks), self._rows_of(task + 1)[0]
        self.query_pitch, self.weight_pitch = code.first.padded(self.sizes[DEPTH]), weight_pitch(header.key_block)
        self.key_panel, self.value_panel = (
            code.first.panel_bytes(self.sizes[DEPTH]),
            code.second.panel_bytes(header.key_block),
        )
        self.strip = code.second.panels(self.sizes[COLUMN]) * code.second.tile_bytes
        self.multiply = Multiplier(frame, code.first, self.query_pitch)
        self.mix = Multiplier(frame, code.second, self.weight_pitch)
        self.end = self.last_stop(self.top, self.height)
        self.is_careful: Value | None = None  # of strays among the values, where any key may be hidden

    def _rows_of(self, task: Value) -> tuple[Value, Value]:
        """Later rows see more keys, and the longest tasks should not come last."""
        blocks, tiles = self.header.row_blocks, ceil_div(self.rows, self.tile.mr)
        top, bottom = (tiles * (blocks - task % blocks - n) // blocks * self.tile.mr for n in (1, 0))
        return top, bottom.minimum(self.rows) - top

    def emit(self) -> None:
        e = self.e
        if self.code.results:
            self._attend()
            return
        with e.when(self.end > 0):
            self._attend()
        with e.when(self.end <= 0), e.loop(0, self.height) as row:  # as is usual before a gradient
            self._store_statistics(row, e.constant(-math.inf, self.real), e.constant(0, self.real))

    def _attend(self) -> None:
        e, code = self.e, self.code
        self.stage_rows(code.first, code.query, DEPTH, self.top, self.top + self.height, self.at.queries)
        if code.sees is None or not code.results:
            self._sum()
        else:
            with e.repeat(turn := [e.constant(0, BOOL)]) as again:
                [self.is_careful] = turn
                self._sum()
                turn[0] = ~self.is_careful & self._has_met_strays()
                again(turn[0])
        with e.loop(0, self.height) as row:
            self._finish(row)

    def _sum(self) -> None:
        e, code = self.e, self.code
        self.clear(self.at.mixtures, ceil_div(self.height, self.tile.mr) * self.strip, code.second)
        with e.loop(0, self.height) as row:
            e.store(self._peak_at(row), e.constant(-math.inf, self.real))
            e.store(self._mass_at(row), e.constant(0, self.real, self.tile.lanes))
        if code.second_pass:  # one block of keys has its whole sum before its weights are needed
            with e.when(self.sizes[KEY] > self.header.key_block):
                self._pass(sums=True, mixes=False)
        self._pass(sums=not code.second_pass, mixes=bool(code.results))

    def _has_met_strays(self) -> Value:
        e, gemm, (rows, _, lanes) = self.e, self.code.second, self.tile
        found = [e.constant(0, BOOL, lanes)]
        with e.loop(0, self.height, 1, found) as row:
            mixtures = self.at.mixtures.at(row // rows * self.strip)
            for group in self.vectors(self.sizes[COLUMN], lanes, 1, found):
                for column, _ in group:
                    found[0] |= is_stray(e.load(gemm.sum_at(mixtures, row % rows, column), self.real, lanes), self.real)
        return any_lane(found[0])

    def _pass(self, sums: bool, mixes: bool) -> None:
        e, code, zero, end = self.e, self.code, self.e.constant(0), self.end
        with e.loop(0, end, self.header.key_block) as origin:
            origin = e.assume_multiple(origin, self.tile.nr)
            keys = Extent(KEY, origin, (end - origin).minimum(self.header.key_block))
            depths, columns = (Extent(axis, zero, self.sizes[axis]) for axis in (DEPTH, COLUMN))
            if not code.is_direct:
                self.stage_panels(code.first, code.key, keys, depths, self.at.keys, self.key_panel)
            if mixes and not code.is_direct:
                self.stage_panels(code.second, code.value, columns, keys, self.at.values, self.value_panel)
                if self.is_careful is not None:
                    with e.when(self.is_careful):
                        nbytes = code.second.panels(columns.count) * self.value_panel
                        nonfinite.remove(code.second, self.at.values, nbytes)
            with e.loop(0, self.height, self.tile.mr) as top:
                height = (self.height - top).minimum(self.tile.mr)
                stop = (self.last_stop(self.top + top, height) - origin).minimum(keys.count)
                ends = self.trimmed(self.tile, Extent(ROW, self.top + top, height), Extent(KEY, origin, stop))
                block = _Block(top, height, origin, *ends)
                with e.when(block.start < block.stop):
                    self._tile(block, sums, mixes)

    def _tile(self, block: _Block, sums: bool, mixes: bool) -> None:
        e, second = self.e, self.code.second
        self._multiply(block)
        with e.loop(0, block.height) as row:
            self._score(block, row)
        if not sums:
            with e.when(self.sizes[KEY] <= self.header.key_block), e.loop(0, block.height) as row:
                self._weigh(block, row, sums=True, mixes=False)
        mixtures = self.at.mixtures.at(block.top // self.tile.mr * self.strip)
        with e.loop(0, block.height) as row:
            if mixes and not self.code.is_direct:
                self._prefetch(block.origin, block.top + row)
            self._weigh(block, row, sums, mixes)
            if sums and mixes:
                fade = e.load(self._peak_at(block.top + row).at(size_of(self.real)), self.real)
                for group in self.along(COLUMN, second.tile):
                    for place in (second.sum_at(mixtures, row, column) for column, _ in group):
                        e.store(place, e.load(place, self.real, self.tile.lanes) * fade)
        if mixes:
            (self._mix_direct if self.code.is_direct else self._mix)(block, mixtures)
        if self.is_careful is not None:
            with e.when(self.is_careful):
                self._add_strays(block, mixtures)

    def _prefetch(self, origin: Value, row: Value) -> None:
        """Each row brings in a little of what comes after this block of keys. A thread takes its tasks in order."""
        code, following = self.code, origin + self.header.key_block
        is_last = following >= self.end
        ahead = copy.copy(self.next)
        ahead.batch = [is_last.select(*pair) for pair in zip(self.next.batch, self.batch)]
        with self.e.when(row < self.header.key_block):
            for formula, axis in (code.key, DEPTH), (code.value, COLUMN):
                ahead.prefetch(formula, {KEY: is_last.select(0, following) + row}, axis)
        with self.e.when(is_last):
            self.next.prefetch(code.query, {ROW: self.next_top + row}, DEPTH)
            for store in code.results:
                self.prefetch(store.place, {ROW: self.top + row}, COLUMN)

    def _multiply(self, block: _Block) -> None:
        e, code, gemm = self.e, self.code, self.code.first
        queries = self.at.queries.at(block.top * self.query_pitch * gemm.element_bytes)
        if code.is_direct:
            scores = gemm.sum_at(self.at.scores, e.constant(0), block.start)
            direct.multiply(self, gemm, code.key, code.value, queries, block.keys, scores)
            return
        kernel = e.load(self.kernels.at((block.height - 1) * 16))
        with e.loop(block.start // self.tile.nr, gemm.panels(block.stop)) as panel:
            keys, scores = self.at.keys.at(panel * self.key_panel), self.at.scores.at(panel * gemm.tile_bytes)
            self.multiply(kernel, queries, keys, (0, gemm.steps(self.sizes[DEPTH])), scores, adds=False)

    def _mix_direct(self, block: _Block, mixtures: Value) -> None:
        code, gemm = self.code, self.code.second
        weights = [self._weight_at(row, block.start) for row in range(self.tile.mr)]
        if self.is_careful is None:
            direct.mix(self, gemm, code.key, code.value, weights, block.keys, mixtures)
            return
        clean = without_strays(code.value, gemm.dot.b)
        for condition, value in (~self.is_careful, code.value), (self.is_careful, clean):
            with self.e.when(condition):
                direct.mix(self, gemm, code.key, value, weights, block.keys, mixtures)

    def _add_strays(self, block: _Block, mixtures: Value) -> None:
        code, rows = self.code, Extent(ROW, self.top + block.top, block.height)

        def pair(row: Value, key: Value) -> tuple[Value, Value]:
            return code.first.sum_at(self.at.scores, row, block.start + key), self._weight_at(row, block.start + key)

        sum_at = functools.partial(code.second.sum_at, mixtures)
        nonfinite.add_seen(self, code.second, code.value, COLUMN, block.keys, rows, pair, sum_at)

    def _mix(self, block: _Block, mixtures: Value) -> None:
        e, gemm = self.e, self.code.second
        kernel = e.load(self.kernels.at((block.height - 1) * 16).at(8))
        steps = block.start // gemm.dot.k_pack, gemm.steps(block.stop)
        with e.loop(0, gemm.panels(self.sizes[COLUMN])) as panel:
            values, target = self.at.values.at(panel * self.value_panel), mixtures.at(panel * gemm.tile_bytes)
            self.mix(kernel, self.at.weights, values, steps, target, adds=True)

    def _score(self, block: _Block, row: Value) -> None:
        """Turns a row's products into scores, and raises its peak."""
        e, tile, number = self.e, self.tile, self.top + block.top + row
        old = e.load(self._peak_at(block.top + row), self.real)
        peaks, stop = [old.splat(tile.lanes)], (self.stop(number) - block.origin).minimum(block.stop)
        for group in self.over_keys(tile, number, block.origin, block.start, stop, block.stop, peaks):
            scores = []
            for offset, point in group:
                place = self.code.first.sum_at(self.at.scores, row, offset)
                point.totals = [e.load(place, self.real, tile.lanes)]
                scores.append(or_else(point, self.code.score, -math.inf))
                e.store(place, scores[-1])
            peaks[0] = _larger(peaks[0], functools.reduce(_larger, scores))
        peak = across_lanes(peaks[0], _larger)
        e.store(self._peak_at(block.top + row), e.vector([peak, short_exp(old - _finite(peak))]))

    def _weigh(self, block: _Block, row: Value, sums: bool, mixes: bool) -> None:
        e, code, tile, own = self.e, self.code, self.tile, block.top + row
        peak, fade = (e.load(self._peak_at(own).at(n * size_of(self.real)), self.real) for n in (0, 1))
        masses = [e.load(self._mass_at(own), self.real, tile.lanes)]
        if sums:
            masses[0] = masses[0] * fade
        mass = across_lanes(masses[0], operator.add)
        weights = self._weight_at(row, 0)
        for group in self.over_keys(tile, self.top + own, block.origin, block.start, block.stop, block.stop, masses):
            powers = []
            for offset, point in group:
                score = e.load(code.first.sum_at(self.at.scores, row, offset), self.real, tile.lanes)
                powers.append(short_exp(score - _finite(peak)))
                if mixes:
                    point.totals = [score, peak, mass, score, powers[-1]]
                    e.store(weights.at(offset * code.second.element_bytes), or_else(point, code.weight, 0))
            if sums:
                masses[0] = masses[0] + functools.reduce(operator.add, powers)
        if sums:
            e.store(self._mass_at(own), masses[0])

    def _finish(self, row: Value) -> None:
        e, code, rows = self.e, self.code, self.tile.mr
        peak = e.load(self._peak_at(row), self.real)
        mass = across_lanes(e.load(self._mass_at(row), self.real, self.tile.lanes), operator.add)
        mixtures, at = self.at.mixtures.at(row // rows * self.strip), {ROW: self.top + row}

        def totals(column: Value) -> list[Value]:
            return [
                peak,
                peak,
                mass,
                e.load(code.second.sum_at(mixtures, row % rows, column), self.real, self.tile.lanes),
            ]

        self.store_sums(code.second, code.results, at, COLUMN, totals)
        self._store_statistics(row, peak, mass)

    def _store_statistics(self, row: Value, peak: Value, mass: Value) -> None:
        point = self.point({ROW: self.top + row})
        point.totals = [peak, peak, mass]
        for store in self.code.statistics:
            point.store(store)

    def _weight_at(self, row: Value | int, key: Value | int) -> Value:
        place: Value = self.at.weights.at((self.weight_pitch * row + key) * self.code.second.element_bytes)
        return place

    def _peak_at(self, row: Value) -> Value:
        place: Value = self.at.peaks.at(row * (2 * size_of(self.real)))
        return place

    def _mass_at(self, row: Value) -> Value:
        place: Value = self.at.masses.at(row * (self.tile.lanes * size_of(self.real)))
        return place


def weight_pitch(key_block: Any) -> Any:
    """In elements. The excess spreads the rows over the cache's sets."""
    return key_block + 32


def _larger(a: Value, b: Value) -> Value:
    """It may pass over a NaN, which reaches the mass anyway."""
    return (a < b).select(b, a)


def _finite(peak: Value) -> Value:
    return peak.eq(-math.inf).select(0, peak)
