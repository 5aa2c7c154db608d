"""Code for AttentionBackward.

A task stages a block of keys, and takes block after block of rows past it. Where there are batches enough, and one
batch's gradient of the queries fits in local scratch memory, a task does a whole batch. Otherwise some tasks sum over
the keys for a block of rows, and others over the rows for a block of keys. Each sum has the same order either way.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewright.core.dims import ceil_div
from tilewright.cpu.attention import nonfinite
from tilewright.cpu.attention.forward import weight_pitch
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
    interleaved,
    or_else,
)
from tilewright.cpu.codegen.args import KERNEL_TYPES, Frame
from tilewright.cpu.codegen.emitter import Emitter
from tilewright.cpu.codegen.value import Value
from tilewright.kernels.attention import DIFF_KEY, DIFF_QUERY, DIFF_VALUE
from tilewright.kernels.formula import Expr
from tilewright.kernels.plan import Store


class Header(NamedTuple):
    row_tasks: Any  # for each batch; those of the keys follow
    key_tasks: Any  # 0 where the one task of the rows does their work too
    task_rows: Any
    row_block: Any
    key_block: Any
    score_kernel: Any  # the micro-kernels
    query_kernel: Any
    key_kernel: Any
    value_kernel: Any
    queries: Any  # the rest are in local scratch. These two are `a`,
    diffs: Any
    turned_keys: Any  # and these five are `b`.
    turned_values: Any
    keys: Any
    query_panels: Any
    diff_panels: Any
    products: Any
    diff_products: Any
    slopes: Any
    weights: Any
    words: Any
    key_sums: Any
    value_sums: Any
    query_sums: Any


@dataclass(frozen=True)
class Backward(ScoresCode):
    of_scores: Gemm
    of_depth: Gemm
    of_columns: Gemm
    query: Expr
    key: Expr
    value: Expr
    diff: Expr
    slope: Expr
    weight: Expr
    score_stores: tuple[Store, ...]
    query_stores: tuple[Store, ...]
    key_stores: tuple[Store, ...]
    value_stores: tuple[Store, ...]

    @property
    def needs_slope(self) -> bool:
        return bool(self.query_stores or self.key_stores)

    @property
    def needs_diff_product(self) -> bool:
        return self.needs_slope or bool(self.score_stores)

    def emit(self, e: Emitter) -> None:
        with e.function("kernel", *KERNEL_TYPES) as (record, bases, local, task):
            header, frame = Frame.after(Header, e, record, bases)
            _Task(self, header, frame, local, task).emit()


class _Task(Task):
    def __init__(self, code: Backward, header: Header, frame: Frame, local: Value, task: Value) -> None:
        tasks = header.row_tasks + header.key_tasks
        super().__init__(code, frame, task // tasks)
        self.code, self.header, self.at = code, header, Header(*map(local.at, header))
        self.tile, self.real, self.pitch = code.of_scores.tile, code.of_scores.dot.acc, weight_pitch(header.key_block)
        number = task % tasks
        self.does_rows = number < header.row_tasks
        self.does_keys = ~self.does_rows | header.key_tasks.eq(0)
        self.top = self.does_rows.select((header.row_tasks - 1 - number) * header.task_rows, 0)
        self.bottom = self.does_rows.select((self.top + header.task_rows).minimum(self.rows), self.rows)
        self.left = self.does_rows.select(0, (number - header.row_tasks) * header.key_block)
        self.right = self.does_rows.select(self.sizes[KEY], (self.left + header.key_block).minimum(self.sizes[KEY]))

        zero, word = self.e.constant(0), code.of_scores.dot.k_pack
        self.whole = {axis: Extent(axis, zero, self.sizes[axis]) for axis in (DEPTH, COLUMN)}
        self.gemms = {DEPTH: code.of_depth, COLUMN: code.of_columns}
        self.strips = {axis: gemm.panels(self.sizes[axis]) * gemm.tile_bytes for axis, gemm in self.gemms.items()}
        self.multiply = {a: Multiplier(frame, code.of_scores, code.of_scores.padded(self.sizes[a])) for a in self.gemms}
        self.over_keys_of = Multiplier(frame, code.of_depth, self.pitch)
        self.over_rows_of = Multiplier(frame, code.of_depth, word, self.pitch * (word * code.of_scores.element_bytes))
        self.has_strays: dict[int, Value] = {}  # in the `b` of each sum, where any key may be hidden

    def emit(self) -> None:
        e, code, at, header = self.e, self.code, self.at, self.header
        if code.query_stores:
            with e.when(self.does_rows):
                self._clear(at.query_sums, self.bottom - self.top, DEPTH)
        rows = Extent(ROW, self.top, self.bottom - self.top)
        if code.key_stores:
            self._look_for_strays(DIFF_KEY, self.does_keys, code.query, rows, DEPTH)
        if code.value_stores:
            self._look_for_strays(DIFF_VALUE, self.does_keys, code.diff, rows, COLUMN)
        with e.loop(self.left, self.right, header.key_block) as origin:
            origin = e.assume_multiple(origin, self.tile.nr)
            keys = Extent(KEY, origin, (self.right - origin).minimum(header.key_block))
            with e.when(self.does_keys | (self.stop(self.bottom - 1) > origin)):
                self._key_block(keys)
        with e.when(self.does_rows):
            self._finish(code.query_stores, at.query_sums, rows, DEPTH)

    def _key_block(self, keys: Extent) -> None:
        e, code, at, header = self.e, self.code, self.at, self.header
        turned = [(code.key, DEPTH, at.turned_keys), (code.value, COLUMN, at.turned_values)]
        for formula, axis, target in turned[: 1 + code.needs_diff_product]:
            panel = code.of_scores.panel_bytes(self.sizes[axis])
            self.stage_panels(code.of_scores, formula, keys, self.whole[axis], target, panel)
        if code.query_stores:
            with e.when(self.does_rows):
                panel = code.of_depth.panel_bytes(header.key_block)
                self.stage_panels(code.of_depth, code.key, self.whole[DEPTH], keys, at.keys, panel)
            self._look_for_strays(DIFF_QUERY, self.does_rows, code.key, keys, DEPTH)
            self._remove_strays(DIFF_QUERY, at.keys, code.of_depth.panel_bytes(header.key_block), DEPTH)
        sides = [(code.key_stores, at.key_sums, DEPTH), (code.value_stores, at.value_sums, COLUMN)]
        with e.when(self.does_keys):
            for _, sums, axis in (side for side in sides if side[0]):
                self._clear(sums, keys.count, axis)
        with e.loop(self.top, self.bottom, header.row_block) as top:
            rows = Extent(ROW, top, (self.bottom - top).minimum(header.row_block))
            seen = keys._replace(count=(self.stop(top + rows.count - 1) - keys.start).minimum(keys.count))
            seen = seen._replace(count=self.trimmed(self.tile, rows, seen)[1])
            with e.when(seen.count > 0):
                self._block(rows, seen)
        with e.when(self.does_keys):
            for stores, sums, axis in sides:
                self._finish(stores, sums, keys, axis)

    def _block(self, rows: Extent, keys: Extent) -> None:
        e, code, at = self.e, self.code, self.at
        pairs = [
            (code.query, DEPTH, at.queries, at.turned_keys, at.products),
            (code.diff, COLUMN, at.diffs, at.turned_values, at.diff_products),
        ][: 1 + code.needs_diff_product]
        for formula, axis, target, *_ in pairs:
            self.stage_rows(code.of_scores, formula, axis, rows.start, rows.start + rows.count, target)
        with e.loop(0, rows.count, self.tile.mr) as top:
            bottom, gemm = (top + self.tile.mr).minimum(rows.count), code.of_scores
            stop = (self.stop(rows.start + bottom - 1) - keys.start).clamp(0, keys.count)
            for _, axis, a, b, sums in pairs:
                a, steps = a.at(top * gemm.padded(self.sizes[axis]) * gemm.element_bytes), gemm.steps(self.sizes[axis])
                with e.loop(0, gemm.panels(stop)) as panel:
                    b_panel, target = b.at(panel * gemm.panel_bytes(self.sizes[axis])), sums.at(panel * gemm.tile_bytes)
                    self.multiply[axis](self.header.score_kernel, a, b_panel, (0, steps), target, adds=False)
            with e.loop(top, bottom) as row:
                self._differentiate(rows.start + row, row, row - top, keys)
            if code.query_stores:
                with e.when(self.does_rows):
                    self._add_to_queries(rows.start + top, top, stop)
            self._add_strays(Extent(ROW, rows.start + top, bottom - top), top, keys._replace(count=stop))
        with e.when(self.does_keys):
            if code.value_stores:
                operand = DIFF_VALUE, code.diff, at.diff_panels, COLUMN
                self._add_to_keys(self.header.value_kernel, at.weights, *operand, at.value_sums, rows, keys.count)
            if code.key_stores:
                operand = DIFF_KEY, code.query, at.query_panels, DEPTH
                self._add_to_keys(self.header.key_kernel, at.slopes, *operand, at.key_sums, rows, keys.count)

    def _differentiate(self, number: Value, in_block: Value, in_tile: Value, keys: Extent) -> None:
        """One row's slopes and weights, with zeros for what it does not see, up to the end of the last tile of keys."""
        e, code, at, gemm = self.e, self.code, self.at, self.code.of_scores
        stop = (self.stop(number) - keys.start).minimum(keys.count)
        end = (keys.count + self.tile.mr - 1).minimum(self.header.key_block)
        made = [(code.slope, at.slopes)] * code.needs_slope + [(code.weight, at.weights)] * bool(code.value_stores)
        for group in self.over_keys(self.tile, number, keys.start, e.constant(0), stop, end, []):
            for offset, point in group:
                places = (gemm.sum_at(sums, in_tile, offset) for sums in (at.products, at.diff_products))
                point.totals = [e.load(place, self.real, self.tile.lanes) for place in places]
                for formula, target in made:
                    place = target.at(in_block * self.pitch * gemm.element_bytes).at(offset * gemm.element_bytes)
                    e.store(place, or_else(point, formula, 0))
                for store in code.score_stores:
                    with e.when(self.does_rows):
                        point.store(store)
                    point.values.clear()  # some were made in that branch

    def _add_to_queries(self, number: Value, in_block: Value, stop: Value) -> None:
        gemm, at = self.code.of_depth, self.at
        slopes = at.slopes.at(in_block * self.pitch * gemm.element_bytes)
        sums = at.query_sums.at((number - self.top) // self.tile.mr * self.strips[DEPTH])
        with self.e.loop(0, gemm.panels(self.sizes[DEPTH])) as panel:
            keys, target = at.keys.at(panel * gemm.panel_bytes(self.header.key_block)), sums.at(panel * gemm.tile_bytes)
            self.over_keys_of(self.header.query_kernel, slopes, keys, (0, gemm.steps(stop)), target, adds=True)

    def _add_to_keys(
        self,
        kernel: Value,
        a: Value,
        reduction: int,
        b: Expr,
        panels: Value,
        axis: int,
        sums: Value,
        rows: Extent,
        keys: Value,
    ) -> None:
        """`a` is read down its columns."""
        e, gemm = self.e, self.gemms[axis]
        panel_bytes, word = gemm.panel_bytes(self.header.row_block), gemm.dot.k_pack * gemm.element_bytes
        self.stage_panels(gemm, b, self.whole[axis], rows, panels, panel_bytes)
        self._remove_strays(reduction, panels, panel_bytes, axis)
        if gemm.dot.k_pack > 1:
            a = self._in_words(a, rows.count, keys + self.tile.mr - 1)
        with e.loop(0, gemm.panels(self.sizes[axis])) as panel, e.loop(0, ceil_div(keys, self.tile.mr)) as tile:
            target, steps = sums.at(panel * gemm.tile_bytes).at(tile * self.strips[axis]), gemm.steps(rows.count)
            first = a.at(tile * (self.tile.mr * word))
            self.over_rows_of(kernel, first, panels.at(panel * panel_bytes), (0, steps), target, adds=True)

    def _in_words(self, matrix: Value, rows: Value, keys: Value) -> Value:
        """With neighbouring rows side by side, as the dot instruction takes them."""
        e, gemm, lanes = self.e, self.code.of_scores, self.tile.lanes
        size, depth, dtype = gemm.element_bytes, gemm.dot.k_pack, self.code.weight.dtype
        with e.loop(rows, gemm.steps(rows) * depth) as row, e.loop(0, keys, lanes) as key:
            e.store(matrix.at(row * self.pitch * size).at(key * size), e.constant(0, dtype, lanes))
        with e.loop(0, rows, depth) as top, e.loop(0, keys, lanes) as key:
            parts = [
                e.load(matrix.at((top + n) * self.pitch * size).at(key * size), dtype, lanes) for n in range(depth)
            ]
            e.store(self.at.words.at(top * self.pitch * size).at(key * (size * depth)), interleaved(gemm.dot, parts))
        words: Value = self.at.words
        return words

    def _look_for_strays(self, reduction: int, is_made: Value, b: Expr, lines: Extent, axis: int) -> None:
        if self.sees is not None:
            lines = lines._replace(count=is_made.select(lines.count, 0))
            self.has_strays[reduction] = nonfinite.are_in(self, self.gemms[axis], b, lines, axis)

    def _remove_strays(self, reduction: int, panels: Value, panel_bytes: Value, axis: int) -> None:
        if reduction in self.has_strays:
            with self.e.when(self.has_strays[reduction]):
                gemm = self.gemms[axis]
                nonfinite.remove(gemm, panels, gemm.panels(self.sizes[axis]) * panel_bytes)

    def _add_strays(self, rows: Extent, in_block: Value, keys: Extent) -> None:
        """Those of a tile of rows, while its products are at hand."""
        code, at, gemm = self.code, self.at, self.code.of_scores
        parts = {
            DIFF_QUERY: (at.slopes, code.key, DEPTH, at.query_sums),
            DIFF_KEY: (at.slopes, code.query, DEPTH, at.key_sums),
            DIFF_VALUE: (at.weights, code.diff, COLUMN, at.value_sums),
        }

        def pair(a: Value, over_keys: bool, kept: Value, summed: Value) -> tuple[Value, Value]:
            row, key = (kept, summed) if over_keys else (summed, kept)
            return gemm.sum_at(at.products, row, key), a.at(((in_block + row) * self.pitch + key) * gemm.element_bytes)

        for reduction, has_strays in self.has_strays.items():
            (a, b, axis, sums), over_keys = parts[reduction], reduction == DIFF_QUERY
            if over_keys:
                sums = sums.at((rows.start - self.top) // self.tile.mr * self.strips[axis])
            extents = (keys, rows) if over_keys else (rows, keys)
            places = functools.partial(pair, a, over_keys), functools.partial(self._sum_at, sums, axis)
            with self.e.when(has_strays):
                nonfinite.add_seen(self, self.gemms[axis], b, axis, *extents, *places)

    def _sum_at(self, sums: Value, axis: int, row: Value, column: Value) -> Value:
        strip = sums.at(row // self.tile.mr * self.strips[axis])
        return self.gemms[axis].sum_at(strip, row % self.tile.mr, column)

    def _clear(self, sums: Value, rows: Value, axis: int) -> None:
        self.clear(sums, ceil_div(rows, self.tile.mr) * self.strips[axis], self.gemms[axis])

    def _finish(self, stores: Sequence[Store], sums: Value, rows: Extent, axis: int) -> None:
        e, gemm = self.e, self.gemms[axis]
        if not stores:
            return
        with e.loop(0, rows.count) as row:

            def totals(column: Value) -> list[Value]:
                return [e.load(self._sum_at(sums, axis, row, column), self.real, self.tile.lanes)] * (DIFF_VALUE + 1)

            self.store_sums(gemm, stores, {rows.axis: rows.start + row}, axis, totals)
