"""The engine's entry point for a Contract: compiles it once, and fills in its args at each new size."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tilewright.core.arrays import CACHE_LINE
from tilewright.core.dims import Sizes, ceil_div, evaluate, symbols
from tilewright.cpu.codegen import jit
from tilewright.cpu.codegen.args import PARALLEL_CYCLES, Dispatch, Fields
from tilewright.cpu.gemm import blocking
from tilewright.cpu.gemm.driver import PACKED_A_AT, TILES_AT, Header, RegionHeader
from tilewright.cpu.gemm.emit import emit
from tilewright.cpu.gemm.regions import KSegment, Region, a_load, padding_regions
from tilewright.cpu.gemm.schedule import choose, gemm_sizes
from tilewright.cpu.target import host
from tilewright.cpu.target.isa import Isa
from tilewright.engine.memory_plan import Places, whole_lines
from tilewright.kernels.formula import Buffer, Load
from tilewright.kernels.loops import with_axes_merged
from tilewright.kernels.plan import Contract, Kernel


class NextWeights(NamedTuple):
    """Where the next Contract's constant B lies, from this one's, and its size. Both are in bytes."""

    distance: int = 0
    nbytes: int = 0


def next_weights(kernels: Sequence[Kernel], addresses: Mapping[Buffer, int]) -> dict[int, NextWeights]:
    """By the number of the kernel that prefetches them, where there are too many to stay in the L2 cache."""
    gemms = ((number, kernel.b) for number, kernel in enumerate(kernels) if isinstance(kernel, Contract))
    weights = [(number, b.buffer) for number, b in gemms if isinstance(b, Load) and b.buffer in addresses]
    if sum(evaluate(buffer.nbytes) for _, buffer in weights) <= host.caches().l2:
        return {}
    return {
        number: NextWeights(addresses[later] - addresses[own], evaluate(later.nbytes))
        for (number, own), (_, later) in itertools.pairwise(weights)
        if not kernels[number].repeat
    }


class ContractLaunch:
    tuning = blocking.TuningParams()

    def __init__(self, kernel: Contract, isa: Isa, following: NextWeights | None = None) -> None:
        self._kernel = kernel = with_axes_merged(kernel)
        self.schedule, self._fields = choose(kernel, isa, host.caches(), bool(following)), Fields(kernel.writes())
        self._following = following or NextWeights()
        variants = emit(kernel, self.schedule, self._fields)
        self.codes = [x for driver, table in variants.values() for x in (driver, *table) if isinstance(x, jit.Code)]
        self._loaded = loaded = {code: jit.load(code) for code in self.codes}  # which keeps them mapped
        self._variants = {
            source: (loaded[driver], [x if isinstance(x, int) else loaded[x].address for x in table])
            for source, (driver, table) in variants.items()
        }
        self._tile_info_bytes = variants[self.schedule.b_sources[0]][0].tile_info_bytes
        b, is_in_panels = kernel.b, self.schedule.b_layout == "panels"
        self._batch_stride = b.stride(kernel.batches - 1) if is_in_panels and isinstance(b, Load) else 0
        window_axes = (dim for along in kernel.window_axes for dim in along)
        self._shaping = [*symbols([*kernel.sizes, *window_axes, *(term.stride for term in a_load(kernel).terms)])]
        self._latest: tuple[tuple[object, ...], Dispatch] | None = None

    def call(self, sizes: Sizes, places: Places, threads: int) -> Dispatch:
        """The latest blocking stands if only offsets have changed."""
        key, latest = (threads, self.tuning, *(sizes[symbol] for symbol in self._shaping)), self._latest
        fields, start = self._fields.filled(sizes, places), len(Header._fields)
        if latest is None or latest[0] != key:
            latest = self._latest = key, self._bind(sizes, start + len(fields), threads)
        function, tasks, args, cycles, _ = latest[1]
        return Dispatch(function, tasks, [*args[:start], *fields, *args[start:]] if tasks else [], cycles)

    def _bind(self, sizes: Sizes, tables_at: int, threads: int) -> Dispatch:
        """The args are a header, the fields, which are left out here, and the tables of micro-kernels and regions."""
        kernel, schedule, tile = self._kernel, self.schedule, self.schedule.tile
        (batches, _, n, k), regions = gemm_sizes(kernel, sizes), padding_regions(kernel, sizes)
        tiles, panels = sum(region.tiles(tile.mr) for region in regions), ceil_div(n, tile.nr)
        source = schedule.b_source(batches, tiles, n * k)
        driver, micro_kernels = self._variants[source]
        if not batches * tiles * panels:
            return Dispatch(driver, 0, [], 0)
        cycles = batches * tiles * panels * (k + 8) * tile.mr * tile.vectors / 2
        problem = blocking.Problem(batches, tiles, panels, k, source, self._tile_info_bytes)
        threads = threads if cycles > PARALLEL_CYCLES else 1
        mc, nc, kc, m_blocks, n_blocks = blocking.bind(schedule, problem, threads, self.tuning)

        # A task's scratch memory holds its list of tiles, its block of B, its strips of C, and some tiles of A.
        panel_row, strip = tile.nr * schedule.step_bytes, tile.mr * nc * kernel.dot.acc.bits // 8
        packed_b_at = whole_lines(TILES_AT + mc // tile.mr * self._tile_info_bytes)
        c_at = packed_b_at + (source == "packed") * (nc // tile.nr) * (kc * panel_row + CACHE_LINE)
        c_step = strip if k > kc else 0
        assert c_at + (mc // tile.mr - 1) * c_step + strip <= PACKED_A_AT
        regions_at = 8 * (tables_at + len(micro_kernels))
        regions_end, region_table = _region_table(regions, tile.mr, regions_at)
        header = Header(
            tiles=tiles,
            m_blocks=m_blocks,
            panels=panels,
            n_blocks=n_blocks,
            k=k,
            kc=kc,
            regions_at=regions_at,
            regions_end=regions_end,
            micro_kernels_at=8 * tables_at,
            packed_b_at=packed_b_at,
            c_at=c_at,
            c_step=c_step,
            next_k_block=kc * panel_row,
            next_panel=k * panel_row,
            next_batch=evaluate(self._batch_stride, sizes) * schedule.step_bytes,
            prefetch_shares=schedule.prefetch_shares,
            stretch=ceil_div(batches * m_blocks * n_blocks, threads),
            next_kernel=self._following.distance,
            next_share=self._following.nbytes // threads,
        )
        return Dispatch(driver, batches * m_blocks * n_blocks, [*header, *micro_kernels, *region_table], cycles)


def _region_table(regions: list[Region], mr: int, start: int) -> tuple[int, list[int]]:
    """The regions and then all their segments, to lie `start` bytes into the args; and where the regions end."""
    end = segments_at = start + 8 * sum(len(RegionHeader._fields) + 2 * len(region.box) for region in regions)
    table: list[int] = []
    first_tile = 0
    for region in regions:
        tiles, segments_end = region.tiles(mr), segments_at + 8 * len(KSegment._fields) * len(region.segments)
        table += RegionHeader(first_tile, tiles, region.rows, segments_at, segments_end)
        table += [number for rows in region.box for number in (rows.start, len(rows))]
        first_tile, segments_at = first_tile + tiles, segments_end
    return end, table + [number for region in regions for segment in region.segments for number in segment]
