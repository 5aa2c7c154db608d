"""Schedules a Contract: fills in its record at each new size."""

from tilewright.core.arrays import CACHE_LINE
from tilewright.core.dims import Sizes, ceil_div, evaluate, product, symbols
from tilewright.cpu.codegen.args import PARALLEL_CYCLES, Dispatch, Places
from tilewright.cpu.gemm import blocking, regions
from tilewright.cpu.gemm.brgemm import KSegment
from tilewright.cpu.gemm.driver import GATHERED_AT, TILES_AT, Header, Kernels, Region, entry_bytes
from tilewright.cpu.gemm.variants import ContractCodes
from tilewright.cpu.target.isa import Isa
from tilewright.kernels.plan import Contract


class ContractLaunch:
    _leaning = blocking.TuningParams()

    def __init__(self, kernel: Contract, isa: Isa) -> None:
        self.compiled = ContractCodes(kernel, isa)
        self.codes, kernel = self.compiled.codes, self.compiled.kernel
        window_axes = (dim for along in kernel.window_axes for dim in along)
        self._shaping = [*symbols([*kernel.sizes, *window_axes, *(term.stride for term in kernel.a.terms)])]
        self._latest: tuple[tuple[int, ...], Dispatch] | None = None

    @property
    def may_lean(self) -> bool:
        """Whether any block of the depth gives the same bits, as it does where a sum takes its terms one by one."""
        return self.compiled.scale is None and not (self.compiled.tile_dot or self.compiled.narrow)

    def lean(self, leaning: blocking.TuningParams) -> None:
        self._leaning, self._latest = leaning, None

    def call(self, sizes: Sizes, places: Places, threads: int) -> Dispatch:
        """The latest schedule stands if only offsets have changed."""
        key, latest = (threads, *(sizes[symbol] for symbol in self._shaping)), self._latest
        fields = self.compiled.fields.filled(sizes, places)
        if latest is None or latest[0] != key:
            latest = self._latest = key, self._scheduled(sizes, fields, threads)
        function, tasks, record, cycles = latest[1]
        start = len(Header._fields)
        return Dispatch(
            function, tasks, [*record[:start], *fields, *record[start + len(fields) :]] if tasks else [], cycles
        )

    def _scheduled(self, sizes: Sizes, fields: list[int], threads: int) -> Dispatch:
        compiled, kernel = self.compiled, self.compiled.kernel
        tile, item_bytes = compiled.tile, compiled.b.dtype.bits // 8
        boxes = regions.boxes(kernel, sizes) if compiled.fixed_boxes is None else compiled.fixed_boxes
        columns, depth = evaluate(compiled.columns, sizes), evaluate(compiled.depth, sizes)
        batches = evaluate(product(kernel.sizes[: kernel.batches]), sizes)
        tiles, panels = sum(ceil_div(box.count, tile.mr) for box in boxes), ceil_div(columns, tile.nr)
        source = compiled.source(tiles, batches, columns * depth)
        driver, kernels = compiled.variants[source]
        if not batches * tiles * panels:
            return Dispatch(driver, 0, [], 0)
        cycles = batches * tiles * panels * (depth + 8) * tile.mr * tile.vectors / 2
        per_entry = entry_bytes(tile, len(compiled.driver.row_terms))
        problem = blocking.Problem(
            batches,
            tiles,
            panels,
            depth,
            tile,
            item_bytes,
            per_entry,
            compiled.by_columns,
            kernel.dot.k_pack,
            compiled.unit_step,
        )
        cuts = blocking.cut(problem, source, threads if cycles > PARALLEL_CYCLES else 1, self._leaning)

        record = [0] * len(Header._fields) + fields
        kernels_at = 8 * len(record)
        for rows in range(1, tile.mr + 1):
            record += (getattr(word, "address", word) for word in kernels.get(rows, Kernels(0, 0, 0, 0)))
        regions_at = 8 * len(record)
        regions_end = runs_at = regions_at + 8 * sum(len(Region._fields) + 2 * len(box.rows) for box in boxes)
        first_tile = 0
        for box in boxes:
            count, runs_end = ceil_div(box.count, tile.mr), runs_at + 8 * len(KSegment._fields) * len(box.runs)
            record += Region(first_tile, count, box.count, runs_at, runs_end)
            record += [word for span in box.rows for word in (span.start, len(span))]
            first_tile, runs_at = first_tile + count, runs_end
        record += [word for box in boxes for run in box.runs for word in run]

        panel_row = tile.nr * item_bytes
        most_tiles, most_panels = ceil_div(tiles, cuts.row_blocks), ceil_div(panels, cuts.column_blocks)
        staged_at = ceil_div(TILES_AT + most_tiles * per_entry, CACHE_LINE) * CACHE_LINE
        sums_at = staged_at + (source == "staged") * most_panels * (cuts.depth_block * panel_row + CACHE_LINE)
        strip = most_panels * tile.mr * tile.nr * kernel.dot.acc.bits // 8
        sums_step = strip if depth > cuts.depth_block else 0
        assert sums_at + (most_tiles - 1) * sums_step + strip <= GATHERED_AT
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
            next_batch=evaluate(compiled.batch_step, sizes) * item_bytes,
            turns=compiled.turns,
        )
        return Dispatch(driver, batches * cuts.row_blocks * cuts.column_blocks, record, cycles)
