"""Schedules a Contract: compiles its driver and micro-kernels, and fills in its record at each new size."""

import functools
import math
from dataclasses import replace
from typing import Any

from tilewright.core.arrays import CACHE_LINE
from tilewright.core.dims import Sizes, ceil_div, evaluate, product, symbols
from tilewright.core.locks import cached_property
from tilewright.cpu import blocking, host, jit, regions
from tilewright.cpu.brgemm import MAX_ROWS, Brgemm, Run
from tilewright.cpu.contract import TILES_AT, Driver, Header, Kernels, Region, entry_bytes
from tilewright.cpu.finishing import FinishingBrgemm, is_worth_it
from tilewright.cpu.isa import Isa
from tilewright.cpu.packing import is_in_panels, tile_for, values_of
from tilewright.cpu.point import is_contiguous
from tilewright.cpu.record import LOCAL_BYTES, PARALLEL_CYCLES, Call, Fields, Places
from tilewright.cpu.staging import Staging, staged_load
from tilewright.cpu.tile_brgemm import HEIGHT, TileBrgemm
from tilewright.cpu.walk import Walk
from tilewright.kernels.formula import Affine, Expr, Term, index, load, loop, nodes, reindex, rewrite
from tilewright.kernels.loops import with_axes_merged
from tilewright.kernels.plan import Contract, Store
from tilewright.kernels.repeat import STEP

CALL_COLUMNS = 64  # narrower panels share a call of the micro-kernel, whose set-up shows in a short sum
STREAMED_ROWS = 2  # a tile of so few is alone, and waits for memory


class ContractLaunch:
    _leaning = blocking.Leaning()

    def __init__(self, kernel: Contract, isa: Isa) -> None:
        self.isa, self.tile = isa, tile_for(kernel, isa)
        self.kernel = kernel = with_axes_merged(kernel)
        batches, row_axes = kernel.batches, kernel.column - kernel.batches
        self.columns, self.depth = kernel.sizes[kernel.column], product(kernel.sizes[kernel.kept :])

        # From here on `b` is a formula of the batch axes, the column and one depth that counts the taps too.
        reduced = range(kernel.kept, len(kernel.sizes))
        deepest = max((axis for axis in reduced if kernel.sizes[axis] != 1), default=None)
        depth = [loop(batches + 1) if axis == deepest else Affine() for axis in reduced]
        at = [*map(loop, range(batches)), *[Affine()] * row_axes, loop(batches), *depth]
        [self.b] = reindex([kernel.b], at)
        row_terms, stores, scales = _with_row_offsets(kernel)
        self.unroll = isa.unroll if kernel.dot.accumulates else 1
        self.walk = Walk.of(self.b, next(iter(scales), None), batches + 1, self.unroll)
        self.in_panels = is_in_panels(self.b, batches, batches + 1, self.tile.width)

        self.fields = Fields()
        # These come first, so that their numbers are the same for any epilogue: micro-kernels know only them.
        b, *scales = self.fields.abstract([self.b, *scales], known=(0, 1, self.tile.width))
        self.scale, self.group_start = [*scales, None, None][:2]
        spans = {span.axis: tuple(self.fields.abstract(span[1:])) for span in kernel.spans}
        a = kernel.a.detail
        [a_place] = self.fields.abstract(
            [load(kernel.a.dtype, a.buffer, a.offset, (t for t in a.terms if t.axis < batches))]
        )
        parts: dict[str, Any] = {
            "batch_sizes": tuple(map(self.fields.number, kernel.sizes[:batches])),
            "row_axes": row_axes,
            "columns": self.fields.number(self.columns, ()),
            "a": a_place,
            "a_step": self.fields.number(a.stride(len(kernel.sizes) - 1), (kernel.dot.depth,)),
            "total": kernel.folds[0].term.dtype,
            "has_many_runs": evaluate(product(kernel.sizes[kernel.kept : -1])) > 27,
            "leading_lines": min(evaluate(kernel.sizes[-1]) * self.b.dtype.bits // 8 // CACHE_LINE, 4),
            "row_span": spans.get(batches, ()),
            "depth_span": spans.get(len(kernel.sizes) - 1, ()),
            "row_terms": tuple(tuple(t._replace(stride=self.fields.number(t.stride)) for t in ts) for ts in row_terms),
            "stores": tuple(Store(*self.fields.abstract(store)) for store in stores),
            "ragged": self.columns % self.tile.lanes != 0,
        }
        self.stores, self.row_sums = parts["stores"], len(row_terms)
        self.unit_step = parts["a_step"] == kernel.dot.depth
        is_reread = evaluate(self.columns) > 2 * self.tile.width
        self.gathers = parts["gathers"] = (
            not self.unit_step and is_reread and self.scale is None and kernel.dot.depth == 1
        )
        typical_rows, self.tile_dot = evaluate(product(kernel.sizes[batches : kernel.column])), None
        if self.unit_step and self.scale is None and typical_rows > MAX_ROWS:
            self.tile_dot = next((dot for dot in isa.tile_dots if dot[:4] == kernel.dot[:4]), None)
        self.tile = self.tile._replace(rows=HEIGHT) if self.tile_dot else self.tile
        parts["on_matrix_unit"] = bool(self.tile_dot)
        self.entry_bytes = entry_bytes(self.tile, len(row_terms))
        self.has_row_span = bool(parts["row_span"])

        self.turns = 4 if typical_rows > 3 * self.tile.rows else 2
        self.fixed_boxes = regions.boxes(kernel, {}) if symbols(kernel.dims()) <= {STEP} else None
        slides = (dim for slide in kernel.slides for dim in slide)
        self._shaping = [*symbols([*kernel.sizes, *slides, *(term.stride for term in a.terms)])]
        self._latest: tuple[tuple[int, ...], Call] | None = None
        self.codes: list[jit.Code] = []
        self.variants: dict[blocking.Source, tuple[jit.Loaded, dict[int, Kernels]]] = {}
        for source in self._sources():
            by_panel = self.in_panels or self.walk.period > 1
            staging = Staging(b, self.walk if by_panel else None, parts["ragged"]) if source == "staged" else None
            driver = self._load(Driver(isa, self.tile, staging=staging, **parts))
            self.variants[source] = driver, {rows: self._kernels(rows, source, b) for rows in self._tile_heights()}

    @property
    def may_lean(self) -> bool:
        """Whether any block of the depth gives the same bits, as one that cuts a group or a tile step does not."""
        return self.scale is None and not self.tile_dot

    def lean(self, leaning: blocking.Leaning) -> None:
        self._leaning, self._latest = leaning, None

    def call(self, sizes: Sizes, places: Places, threads: int) -> Call:
        """The latest schedule stands if only offsets have changed."""
        key, fields = (threads, *(sizes[symbol] for symbol in self._shaping)), self.fields.filled(sizes, places)
        latest = self._latest
        if latest is None or latest[0] != key:
            latest = self._latest = key, self._scheduled(sizes, fields, threads)
        function, tasks, record, cycles = latest[1]
        start = len(Header._fields)
        return Call(
            function, tasks, [*record[:start], *fields, *record[start + len(fields) :]] if tasks else [], cycles
        )

    def _scheduled(self, sizes: Sizes, fields: list[int], threads: int) -> Call:
        tile, item_bytes = self.tile, self.b.dtype.bits // 8
        boxes = regions.boxes(self.kernel, sizes) if self.fixed_boxes is None else self.fixed_boxes
        columns, depth = evaluate(self.columns, sizes), evaluate(self.depth, sizes)
        batches = evaluate(product(self.kernel.sizes[: self.kernel.batches]), sizes)
        tiles, panels = sum(ceil_div(box.count, tile.rows) for box in boxes), ceil_div(columns, tile.width)
        source = next(iter(self.variants)) if len(self.variants) == 1 else self._source(tiles, batches, columns * depth)
        driver, kernels = self.variants[source]
        if not batches * tiles * panels:
            return Call(driver, 0, [], 0)
        cycles = batches * tiles * panels * (depth + 8) * tile.rows * tile.vectors / 2
        problem = blocking.Problem(
            batches,
            tiles,
            panels,
            depth,
            tile,
            item_bytes,
            self.entry_bytes,
            self.in_panels,
            self.kernel.dot.depth,
            self.unit_step,
        )
        cuts = blocking.cut(problem, source, threads if cycles > PARALLEL_CYCLES else 1, self._leaning)

        record = [0] * len(Header._fields) + fields
        kernels_at = 8 * len(record)
        for rows in range(1, tile.rows + 1):
            record += (getattr(word, "address", word) for word in kernels.get(rows, Kernels(0, 0, 0, 0)))
        regions_at = 8 * len(record)
        regions_end = runs_at = regions_at + 8 * sum(len(Region._fields) + 2 * len(box.rows) for box in boxes)
        first_tile = 0
        for box in boxes:
            count, runs_end = ceil_div(box.count, tile.rows), runs_at + 8 * len(Run._fields) * len(box.runs)
            record += Region(first_tile, count, box.count, runs_at, runs_end)
            record += [word for span in box.rows for word in (span.start, len(span))]
            first_tile, runs_at = first_tile + count, runs_end
        record += [word for box in boxes for run in box.runs for word in run]

        panel_row = tile.width * item_bytes
        most_tiles, most_panels = ceil_div(tiles, cuts.row_blocks), ceil_div(panels, cuts.column_blocks)
        staged_at = ceil_div(TILES_AT + most_tiles * self.entry_bytes, CACHE_LINE) * CACHE_LINE
        sums_at = staged_at + (source == "staged") * most_panels * (cuts.depth_block * panel_row + CACHE_LINE)
        strip = most_panels * tile.rows * tile.width * self.kernel.dot.total.bits // 8
        sums_step = strip if depth > cuts.depth_block else 0
        assert sums_at + (most_tiles - 1) * sums_step + strip <= LOCAL_BYTES
        record[: len(Header._fields)] = Header(
            tiles=tiles,
            row_blocks=cuts.row_blocks,
            panels=panels,
            column_blocks=cuts.column_blocks,
            depth=depth,
            depth_block=cuts.depth_block,
            regions_at=regions_at,
            regions_end=regions_end,
            kernels_at=kernels_at,
            staged_at=staged_at,
            sums_at=sums_at,
            sums_step=sums_step,
            next_depth_block=cuts.depth_block * panel_row,
            next_panel=depth * panel_row,
            turns=self.turns,
        )
        return Call(driver, batches * cuts.row_blocks * cuts.column_blocks, record, cycles)

    def _load(self, code: jit.Code) -> jit.Loaded:
        self.codes.append(code)
        return jit.load(code)

    def _sources(self) -> list[blocking.Source]:
        column = self.kernel.batches
        if self.in_panels and self.b.op == "load":
            return ["packed"]
        if self.tile_dot or not all(is_contiguous(place, column, self.tile.lanes) for place in nodes([self.b], "load")):
            return ["staged"]
        if self.fixed_boxes is None:
            return [self._source(1, 1, 0), "staged"]
        tiles = sum(ceil_div(box.count, self.tile.rows) for box in self.fixed_boxes)
        return [self._source(tiles, evaluate(product(self.kernel.sizes[:column])), evaluate(self.columns * self.depth))]

    def _source(self, tiles: int, batches: int, elements: int) -> blocking.Source:
        """Staging pays when its block is read often, unless that would need no arithmetic and stay in the L1 cache."""
        tiles = ceil_div(tiles, max(batches, 1)) if self.has_row_span else tiles
        is_small = self.b.op == "load" and elements * self.b.dtype.bits // 8 <= host.caches().l1 // 2
        if tiles > self._most_unstaged_tiles and not is_small:
            return "staged"
        return "packed" if self.in_panels else "direct"

    @cached_property
    def _most_unstaged_tiles(self) -> int:
        """A few steps of decoding hide behind a tile's multiply-adds, in the units that those leave idle."""
        if not self.in_panels:
            return 3 if self.b.op == "load" else 1
        values = values_of(self.b, self.kernel.batches + 1)
        steps = {values}
        for node in nodes([self.b]):
            steps |= set() if steps.isdisjoint(node.operands) else {node}
        return 8 if sum(node.op != "bitcast" for node in steps) <= 6 else 1

    def _tile_heights(self) -> set[int]:
        if self.fixed_boxes is None or self.has_row_span:
            return {*range(1, self.tile.rows + 1)}
        shares = [box.count / ceil_div(box.count, self.tile.rows) for box in self.fixed_boxes]
        return {rounded(share) for share in shares for rounded in (math.floor, math.ceil)}

    def _kernels(self, rows: int, source: blocking.Source, b: Expr) -> Kernels:
        batches, tile, walk = self.kernel.batches, self.tile, self.walk
        is_bare = source == "staged" or (source == "packed" and b.op == "load")  # whole panels, ready to multiply
        if source == "staged":
            b, walk = staged_load(b.dtype, tile, batches), Walk(self.unroll, 1, walk.group)
        if self.tile_dot:
            only = self._load(TileBrgemm(self.isa, tile, self.tile_dot, b, batches))
            return Kernels(only, only, 1, only)
        is_ragged = self.columns % tile.width != 0
        whole, last = (False, False), (is_ragged and not is_bare, is_ragged and self.scale is not None)
        wide = tile.panels_for(rows, decodes=source == "packed" and not is_bare)
        if isinstance(self.columns, int):
            wide = min(wide, ceil_div(self.columns, tile.width) - any(last)) or 1
        is_large = evaluate(self.columns * self.depth) * b.dtype.bits // 8 > blocking.block_bytes()
        turns = self.turns * (is_bare and source == "packed" and is_large)
        code = Brgemm(
            self.isa, tile, rows, 1, self.kernel.dot, b, self.scale, walk, batches, self.unit_step, whole, turns
        )
        code = replace(code, group_start=self.group_start, is_gathered=self.gathers)
        if source == "packed" and (not is_bare or rows <= STREAMED_ROWS):
            code = replace(code, turns=0, streamed=values_of(b, batches + 1))
        narrow, widest, partial = map(self._load, (code, replace(code, panels=wide), replace(code, masks=last)))
        kernels = Kernels(narrow, widest, wide if wide > 1 else ceil_div(CALL_COLUMNS, tile.width), partial)
        if rows == tile.rows and self._finishes:
            return kernels._replace(
                finishing=self._load(FinishingBrgemm(**vars(code), stores=self.stores, row_sums=self.row_sums))
            )
        return kernels

    @cached_property
    def _finishes(self) -> bool:
        kernel, results = self.kernel, evaluate(product(self.kernel.sizes[: self.kernel.kept]))
        is_whole = self.scale is None and evaluate(self.columns) >= self.tile.width
        return is_whole and is_worth_it(kernel.stores, kernel.column, self.tile.lanes, results, evaluate(self.depth))


def _with_row_offsets(kernel: Contract) -> tuple[list[tuple[Term, ...]], list[Store], list[Expr]]:
    """The sums over the row axes that the kernel needs; and its stores, and the formulas for each group of the depth,
    with an axis standing for each of those sums. Those axes follow the column's, and the depth's where there is one."""
    batches, column = kernel.batches, kernel.column
    sums: dict[tuple[Term, ...], int] = {}

    def row_sum(terms: tuple[Term, ...]) -> int:
        own = tuple(term._replace(axis=term.axis - batches) for term in terms if batches <= term.axis < column)
        return sums.setdefault(own, len(sums))

    def moved(axis: int) -> int:
        return axis if axis < batches else batches + (axis > column)

    def change(first: int, node: Expr) -> Expr:
        if node.op == "index":
            is_row = batches <= node.detail < column
            return index(first + row_sum((Term(node.detail, 1, 1),)) if is_row else moved(node.detail))
        if node.op != "load":
            return node
        buffer, offset, terms = node.detail
        kept = [t._replace(axis=moved(t.axis)) for t in terms if not batches <= t.axis < column]
        rows = [Term(first + row_sum(terms), 1, 1)] if len(kept) < len(terms) else []
        return load(node.dtype, buffer, offset, kept + rows, *node.operands)

    row_sum(kernel.a.detail.terms)
    scales = rewrite(kernel.folds[0].term.operands[2:], functools.partial(change, batches + 2))
    stores = [Store(*rewrite(store, functools.partial(change, batches + 1))) for store in kernel.stores]
    return list(sums), stores, scales
