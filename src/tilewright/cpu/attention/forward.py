"""Code for Attention: FlashAttention's forward pass.

A task is a block of rows. It packs one block of keys and values at a time into the L2 cache, and takes each tile of
rows through S = Q K^T, the online softmax and acc += P V, so that its scores never leave the L1 cache.
"""

import copy
import functools
import math
import operator
from dataclasses import dataclass
from typing import Generic, NamedTuple

from tilewright.core.dims import ceil_div
from tilewright.core.dtypes import BOOL
from tilewright.cpu.attention import direct, nonfinite
from tilewright.cpu.attention.parts import HEAD_DIM, KEY, ROW, VALUE_DIM, Extent, Gemm, MicroKernel, Scores, Task
from tilewright.cpu.codegen.args import KERNEL_TYPES, ArgStore, Frame, Word
from tilewright.cpu.codegen.emitter import Emitter
from tilewright.cpu.codegen.jit import Code
from tilewright.cpu.codegen.lanes import across_lanes
from tilewright.cpu.codegen.value import POINTER, Value
from tilewright.kernels.attention import finite_or_zero, is_nonfinite
from tilewright.kernels.formula import Expr
from tilewright.kernels.functions import short_exp


class Header(NamedTuple, Generic[Word]):
    row_blocks: Word
    key_block: Word
    micro_kernels: Word  # the address of a list, with three for each number of rows
    queries: Word  # the rest are in local scratch
    keys: Word
    values: Word
    scores: Word
    probabilities: Word
    acc: Word
    row_max: Word  # each row's, and beside it the `rescale` for its last rise
    row_sum: Word  # a vector of partial sums for each row


@dataclass(frozen=True)
class Forward(Code):
    scores: Scores
    qk: Gemm
    pv: Gemm
    query: Expr
    key: Expr
    value: Expr
    score: Expr
    probability: Expr
    second_pass: bool
    is_direct: bool  # whether keys and values are read where they lie. Every tile is then whole.
    results: tuple[ArgStore, ...]
    statistics: tuple[ArgStore, ...]

    def emit(self, e: Emitter) -> None:
        with e.function("kernel", *KERNEL_TYPES) as arguments:
            _Task(self, e, *arguments).emit()


class _Block(NamedTuple):
    """One tile of rows against the packed keys. `start` and `stop` count from the first of those."""

    top: Value  # from the task's first row
    height: Value
    origin: Value
    start: Value
    stop: Value

    @property
    def keys(self) -> Extent:
        return Extent(KEY, self.origin + self.start, self.stop - self.start)


class _Task(Task):
    def __init__(self, code: Forward, e: Emitter, args: Value, bases: Value, local: Value, task: Value) -> None:
        header, frame = Frame.after(Header[Value], e, args, bases)
        super().__init__(code.scores, code.qk, frame, task // header.row_blocks)
        self.code, self.header, self.micro_kernels = code, header, header.micro_kernels.to(POINTER)
        self.at = Header(*map(local.at, header))
        self.top, self.height = self._rows_of(task)
        self.next = Task(code.scores, code.qk, frame, (task + 1) // header.row_blocks)
        self.next_top, _ = self._rows_of(task + 1)
        self.query_pitch, self.score_pitch = code.qk.padded(self.sizes[HEAD_DIM]), code.pv.score_pitch(header.key_block)
        self.key_panel = code.qk.panel_bytes(self.sizes[HEAD_DIM])
        self.value_panel, self.strip = code.pv.panel_bytes(header.key_block), code.pv.strip_bytes(self.sizes[VALUE_DIM])
        self.qk, self.pv = MicroKernel(frame, code.qk, self.query_pitch), MicroKernel(frame, code.pv, self.score_pitch)
        self.end = self.last_key_stop(self.top, self.height)
        self.is_careful: Value | None = None  # of non-finite values, on a second try. None if no key can be hidden.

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
        self.pack_a(code.qk, code.query, HEAD_DIM, self.top, self.top + self.height, self.at.queries)
        if self.scores.sees is None or not code.results:
            self._accumulate()
        else:
            with e.repeat(retry := [e.constant(0, BOOL)]) as again:
                [self.is_careful] = retry
                self._accumulate()
                retry[0] = ~self.is_careful & self._has_nonfinite_acc()
                again(retry[0])
        with e.loop(0, self.height) as row:
            self._finish(row)

    def _accumulate(self) -> None:
        e, code = self.e, self.code
        self.clear(self.at.acc, ceil_div(self.height, self.tile.mr) * self.strip, code.pv)
        with e.loop(0, self.height) as row:
            e.store(self._row_max_at(row), e.constant(-math.inf, self.real))
            e.store(self._row_sum_at(row), e.constant(0, self.real, self.tile.lanes))
        if code.second_pass:  # it needs the whole row_sum first, which takes a pass unless the keys are one block
            with e.when(self.sizes[KEY] > self.header.key_block):
                self._pass(does_sum=True, does_pv=False)
        self._pass(does_sum=not code.second_pass, does_pv=bool(code.results))

    def _has_nonfinite_acc(self) -> Value:
        e, gemm, (mr, _, lanes) = self.e, self.code.pv, self.tile
        found = [e.constant(0, BOOL, lanes)]
        with e.loop(0, self.height, 1, found) as row:
            acc = self.at.acc.at(row // mr * self.strip)
            for column, _ in self.vectors(self.sizes[VALUE_DIM], lanes, 1, found):
                found[0] |= is_nonfinite(e.load(gemm.acc_at(acc, row % mr, column), self.real, lanes), self.real)
        return found[0].any()

    def _pass(self, does_sum: bool, does_pv: bool) -> None:
        """Over all the keys. `does_sum` adds to row_sum, and `does_pv` to acc."""
        e, code = self.e, self.code
        with e.loop(0, self.end, self.header.key_block) as origin:
            origin = e.assume_multiple(origin, self.tile.nr)
            keys = Extent(KEY, origin, (self.end - origin).minimum(self.header.key_block))
            if not code.is_direct:
                self.pack_b(code.qk, code.key, keys, self.whole(HEAD_DIM), self.at.keys, self.key_panel)
            if does_pv and not code.is_direct:
                self.pack_b(code.pv, code.value, self.whole(VALUE_DIM), keys, self.at.values, self.value_panel)
                if self.is_careful is not None:
                    with e.when(self.is_careful):
                        nbytes = code.pv.panels(self.sizes[VALUE_DIM]) * self.value_panel
                        nonfinite.remove(code.pv, self.at.values, nbytes)
            with e.loop(0, self.height, self.tile.mr) as top:
                height = (self.height - top).minimum(self.tile.mr)
                stop = (self.last_key_stop(self.top + top, height) - origin).minimum(keys.size)
                ends = self.unmasked(Extent(ROW, self.top + top, height), Extent(KEY, origin, stop))
                block = _Block(top, height, origin, *ends)
                with e.when(block.start < block.stop):
                    self._tile(block, does_sum, does_pv)

    def _tile(self, block: _Block, does_sum: bool, does_pv: bool) -> None:
        e, pv = self.e, self.code.pv
        self._qk(block)
        with e.loop(0, block.height) as row:
            self._update_max(block, row)
        if not does_sum:
            with e.when(self.sizes[KEY] <= self.header.key_block), e.loop(0, block.height) as row:
                self._exponentiate(block, row, does_sum=True, does_pv=False)
        acc = self.at.acc.at(block.top // self.tile.mr * self.strip)
        with e.loop(0, block.height) as row:
            if does_pv and not self.code.is_direct:
                self._prefetch(block.origin, block.top + row)
            self._exponentiate(block, row, does_sum, does_pv)
            if does_sum and does_pv:
                rescale = e.load(self._row_max_at(block.top + row).at(pv.acc_bytes), self.real)
                for column, _ in self.vectors(self.sizes[VALUE_DIM], pv.tile.lanes, pv.tile.vectors):
                    place = pv.acc_at(acc, row, column)
                    e.store(place, e.load(place, self.real, self.tile.lanes) * rescale)
        if does_pv:
            (self._pv_direct if self.code.is_direct else self._pv)(block, acc)
        if self.is_careful is not None:
            with e.when(self.is_careful):
                self._add_nonfinite(block, acc)

    def _prefetch(self, origin: Value, row: Value) -> None:
        """Each row brings in a little of what comes after this block of keys. A thread takes its tasks in order."""
        code, following = self.code, origin + self.header.key_block
        is_last = following >= self.end
        ahead = copy.copy(self.next)
        ahead.batch = [is_last.select(*pair) for pair in zip(self.next.batch, self.batch)]
        with self.e.when(row < self.header.key_block):
            for formula, axis in (code.key, HEAD_DIM), (code.value, VALUE_DIM):
                ahead.prefetch(formula, {KEY: is_last.select(0, following) + row}, axis)
        with self.e.when(is_last):
            self.next.prefetch(code.query, {ROW: self.next_top + row}, HEAD_DIM)
            for store in code.results:
                self.prefetch(store.place, {ROW: self.top + row}, VALUE_DIM)

    def _micro_kernels(self, block: _Block) -> list[Value]:
        return [self.e.load(self.micro_kernels.at((block.height - 1) * 24).at(at)) for at in (0, 8, 16)]

    def _qk(self, block: _Block) -> None:
        e, code, gemm = self.e, self.code, self.code.qk
        queries = self.at.queries.at(block.top * self.query_pitch * gemm.element_bytes)
        if code.is_direct:
            scores = gemm.acc_at(self.at.scores, e.constant(0), block.start)
            direct.qk(self, gemm, code.key, code.value, queries, block.keys, scores)
            return
        whole, _, tail = self._micro_kernels(block)
        with e.loop(block.start // self.tile.nr, gemm.panels(block.stop)) as panel:
            keys, scores = self.at.keys.at(panel * self.key_panel), self.at.scores.at(panel * gemm.tile_bytes)
            kernel = (block.stop - panel * self.tile.nr <= self.tile.lanes).select(tail, whole)
            self.qk(kernel, queries, keys, 0, gemm.steps(self.sizes[HEAD_DIM]), scores, add=False)

    def _update_max(self, block: _Block, row: Value) -> None:
        """Turns a row's products into scores, and raises its row_max."""
        e, tile, number = self.e, self.tile, self.top + block.top + row
        old_max = e.load(self._row_max_at(block.top + row), self.real)
        maxima, stop = [old_max.splat(tile.lanes)], (self.key_stop(number) - block.origin).minimum(block.stop)
        for group in self.over_keys(number, block.origin, block.start, stop, block.stop, maxima):
            scores = []
            for offset, point in group:
                place = self.code.qk.acc_at(self.at.scores, row, offset)
                point.accs = [e.load(place, self.real, tile.lanes)]
                scores.append(point.value_or(self.code.score, -math.inf))
                e.store(place, scores[-1])
            maxima[0] = _larger(maxima[0], functools.reduce(_larger, scores))
        row_max = across_lanes(maxima[0], _larger)
        rescale = short_exp(old_max - _shift(row_max))
        e.store(self._row_max_at(block.top + row), e.vector([row_max, rescale]))

    def _exponentiate(self, block: _Block, row: Value, does_sum: bool, does_pv: bool) -> None:
        """Works out e^(score - row_max) for a row, and from that its row_sum and its P."""
        e, code, tile, own = self.e, self.code, self.tile, block.top + row
        row_max, rescale = (e.load(self._row_max_at(own).at(n * code.pv.acc_bytes), self.real) for n in (0, 1))
        partials = [e.load(self._row_sum_at(own), self.real, tile.lanes)]
        if does_sum:
            partials[0] *= rescale
        row_sum, target = across_lanes(partials[0], operator.add), self._probability_at(row, 0)
        for group in self.over_keys(self.top + own, block.origin, block.start, block.stop, block.stop, partials):
            powers = []
            for offset, point in group:
                score = e.load(code.qk.acc_at(self.at.scores, row, offset), self.real, tile.lanes)
                powers.append(short_exp(score - _shift(row_max)))
                if does_pv:
                    point.accs = [score, row_max, row_sum, score, powers[-1]]
                    e.store(target.at(offset * code.pv.element_bytes), point.value_or(code.probability, 0))
            if does_sum:
                partials[0] += functools.reduce(operator.add, powers)
        if does_sum:
            e.store(self._row_sum_at(own), partials[0])

    def _pv(self, block: _Block, acc: Value) -> None:
        e, gemm = self.e, self.code.pv
        _, kernel, _ = self._micro_kernels(block)
        steps = block.start // gemm.dot.k_pack, gemm.steps(block.stop)
        with e.loop(0, gemm.panels(self.sizes[VALUE_DIM])) as panel:
            values, target = self.at.values.at(panel * self.value_panel), acc.at(panel * gemm.tile_bytes)
            self.pv(kernel, self.at.probabilities, values, *steps, target, add=True)

    def _pv_direct(self, block: _Block, acc: Value) -> None:
        code, rows = self.code, [self._probability_at(row, block.start) for row in range(self.tile.mr)]
        if self.is_careful is None:
            direct.pv(self, code.pv, code.key, code.value, rows, block.keys, acc)
            return
        finite = finite_or_zero(code.value, code.pv.dot.b)
        for condition, value in (~self.is_careful, code.value), (self.is_careful, finite):
            with self.e.when(condition):
                direct.pv(self, code.pv, code.key, value, rows, block.keys, acc)

    def _add_nonfinite(self, block: _Block, acc: Value) -> None:
        code, rows = self.code, Extent(ROW, self.top + block.top, block.height)

        def terms(row: Value, key: Value) -> tuple[Value, Value]:
            return code.qk.acc_at(self.at.scores, row, block.start + key), self._probability_at(row, block.start + key)

        acc_at = functools.partial(code.pv.acc_at, acc)
        nonfinite.add_seen(self, code.pv, code.value, VALUE_DIM, block.keys, rows, terms, acc_at)

    def _finish(self, row: Value) -> None:
        e, pv, (mr, _, lanes) = self.e, self.code.pv, self.tile
        row_max = e.load(self._row_max_at(row), self.real)
        row_sum = across_lanes(e.load(self._row_sum_at(row), self.real, lanes), operator.add)
        acc = self.at.acc.at(row // mr * self.strip)
        for column, point in self.along(pv, {ROW: self.top + row}, VALUE_DIM):
            point.accs = [row_max, row_max, row_sum, e.load(pv.acc_at(acc, row % mr, column), self.real, lanes)]
            point.store(*self.code.results)
        self._store_statistics(row, row_max, row_sum)

    def _store_statistics(self, row: Value, row_max: Value, row_sum: Value) -> None:
        point = self.point({ROW: self.top + row})
        point.accs = [row_max, row_max, row_sum]
        point.store(*self.code.statistics)

    def _probability_at(self, row: Value | int, key: Value | int) -> Value:
        return self.at.probabilities.at((self.score_pitch * row + key) * self.code.pv.element_bytes)

    def _row_max_at(self, row: Value) -> Value:
        return self.at.row_max.at(row * (2 * self.code.pv.acc_bytes))

    def _row_sum_at(self, row: Value) -> Value:
        return self.at.row_sum.at(row * (self.tile.lanes * self.code.pv.acc_bytes))


def _larger(a: Value, b: Value) -> Value:
    """It may pass over a NaN, which reaches row_sum anyway."""
    return (a < b).select(b, a)


def _shift(row_max: Value) -> Value:
    """What is taken off the scores. For a row that is wholly masked it is 0, which keeps NaN out of its sums."""
    return row_max.eq(-math.inf).select(0, row_max)
