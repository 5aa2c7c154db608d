"""A Contract's binder chooses MC, NC and KC for the caches and the threads. KC never depends on the threads."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewright.core.arrays import CACHE_LINE
from tilewright.core.dims import ceil_div
from tilewright.core.dtypes import BOOL, F64, S64
from tilewright.cpu.codegen.args import LOCAL_BYTES, PARALLEL_CYCLES
from tilewright.cpu.codegen.binder import TOO_LARGE, Binder, Dispatch, Heap, real
from tilewright.cpu.codegen.emitter import Emitter
from tilewright.cpu.codegen.value import POINTER, Value
from tilewright.cpu.gemm.driver import PACKED_A_AT, TILES_AT, Header
from tilewright.cpu.gemm.regions import Regions
from tilewright.cpu.gemm.schedule import STRIDED_KC, Unpacked
from tilewright.cpu.target.host import STREAMS

B_CYCLES = {"prepacked": 0.02, "in place": 0.05, "packed": 0.1}  # to bring one byte of B into a task
A_CYCLES = {"contiguous": 0.03, "strided": 0.4, "packed": 0.4}
_TASK_CYCLES = 600
_KC_MULTIPLE = 16


class TuningParams(NamedTuple):
    """How far tuning departs from the cost model."""

    cache_factor: float = 1  # times the bytes for a block of B
    task_factor: int = 1  # times the threads that the work is split for


class Variant(NamedTuple):
    """For one source of B."""

    is_prepacked: Any
    is_packed: Any
    b_cycles: Any
    driver: Any
    micro_kernels: Any


class Problem(NamedTuple):
    threads: Any
    task_factor: Any
    batches: Any
    n: Any
    k: Any
    rows: Any  # the axes, as `Regions` takes them
    reduced: Any
    mr: Any
    vectors: Any
    lanes: Any
    k_pack: Any
    step_bytes: Any
    acc_bytes: Any
    tile_info_bytes: Any  # that each tile takes in a task's list
    budget: Any  # bytes for a block of B
    l1: Any
    is_a_contiguous: Any
    a_cycles: Any
    is_b_plain: Any
    batch_stride: Any  # of B, in bytes
    prefetch_shares: Any
    unpacked: Any  # the address of an Unpacked,
    variants: Any  # and of two Variants: for within its limits, and beyond them


@dataclass(frozen=True)
class GemmBinder(Binder):
    header = Header

    def bind(self, e: Emitter, parameters: Value, heap: Heap) -> tuple[Dispatch, Header[Value]]:
        p = e.load_words(Problem, parameters)
        e.leave_if((p.batches <= 0) | (p.n <= 0), 0)
        p, nr = p._replace(k=p.k.maximum(0)), p.vectors * p.lanes
        regions = Regions(e, heap, p.rows.to(POINTER), p.reduced.to(POINTER), p.mr)
        tiles, panels = regions.tiles, ceil_div(p.n, nr)
        e.leave_if(tiles.eq(0), 0)
        is_beyond = e.load_words(Unpacked, p.unpacked.to(POINTER)).is_exceeded(p.batches, tiles, p.n * p.k)
        variant = e.load_words(Variant, p.variants.to(POINTER), is_beyond.to(S64))
        cycles = real(p.batches) * real(tiles) * real(panels) * real(p.k + 8) * real(p.mr * p.vectors) / 2
        threads = (cycles > PARALLEL_CYCLES).select(p.threads, 1)
        search = _Search(e, p, variant, tiles, panels, threads * p.task_factor)
        (m_blocks, n_blocks), kc, panel_row = search.best(), search.kc, search.panel_row

        # A task's scratch memory holds its list of tiles, its block of B, its strips of C, and some tiles of A.
        own_tiles, own_panels = ceil_div(tiles, m_blocks), ceil_div(panels, n_blocks)
        strip, tasks = p.mr * own_panels * nr * p.acc_bytes, p.batches * m_blocks * n_blocks
        packed_b_at = ceil_div(own_tiles * p.tile_info_bytes + TILES_AT, CACHE_LINE) * CACHE_LINE
        c_at = packed_b_at + variant.is_packed * own_panels * (kc * panel_row + CACHE_LINE)
        c_step = (p.k > kc).select(strip, 0)
        e.leave_if(c_at + (own_tiles - 1) * c_step + strip > PACKED_A_AT, TOO_LARGE)
        return Dispatch(tasks, cycles, variant.driver), Header(
            tiles=tiles,
            m_blocks=m_blocks,
            panels=panels,
            n_blocks=n_blocks,
            k=p.k,
            kc=kc,
            regions=regions.start,
            regions_end=regions.end,
            micro_kernels=variant.micro_kernels,
            packed_b_at=packed_b_at,
            c_at=c_at,
            c_step=c_step,
            next_k_block=kc * panel_row,
            next_panel=p.k * panel_row,
            next_batch=p.batch_stride,
            prefetch_shares=p.prefetch_shares,
            stretch=ceil_div(tasks, threads),
            threads=threads,
        )


class _Search:
    """For the blocking that a model of the tasks' time likes best. A task is one of so many even blocks of a batch."""

    def __init__(self, e: Emitter, p: Problem, variant: Variant, tiles: Value, panels: Value, threads: Value) -> None:
        self.e, self.p, self.variant, self.tiles, self.panels, self.threads = e, p, variant, tiles, panels, threads
        self.panel_row = panel_row = p.vectors * p.lanes * p.step_bytes
        is_contiguous, is_plain = p.is_a_contiguous.ne(0), p.is_b_plain.ne(0)
        k, row = p.k.maximum(1), panels * panel_row
        from_memory = (variant.is_prepacked | variant.is_packed).eq(0) & (p.k * row > p.budget)
        self.is_streamed = tiles.eq(1) & from_memory
        plain_panels, streams = panels.minimum(e.constant(4096) // panel_row), e.constant(STREAMS)
        # Whole rows lie one after another, as one stream.
        from_rows = (plain_panels < panels).select(streams, streams.maximum(p.l1 // row))
        few_rows = (streams // p.k_pack).minimum(STREAMS // 2)
        cases = (  # the most for KC, what it is a multiple of, and the most panels or 0
            # Nothing is used again, so each panel streams from end to end.
            ((tiles <= 2) & variant.is_prepacked.ne(0), (k, _KC_MULTIPLE, panels)),
            ((tiles <= 8) & ~is_plain & variant.is_packed.ne(0), (p.budget // panel_row, _KC_MULTIPLE, 1)),
            # The time goes to reading B, so it follows a few of its rows a long way.
            (self.is_streamed, (few_rows, few_rows, panels)),
            (
                (tiles <= 8) & is_plain,
                (from_memory.select(from_rows, p.budget // (plain_panels * panel_row)), _KC_MULTIPLE, plain_panels),
            ),
        )
        usual = p.budget // is_contiguous.select(row.minimum(512), panel_row)
        chosen = [usual, e.constant(_KC_MULTIPLE), e.constant(0)]
        for holds, own in reversed(cases):
            chosen = [holds.select(*pair) for pair in zip(own, chosen)]
        most_kc, multiple, most_panels = chosen
        most_kc = is_contiguous.select(most_kc, most_kc.minimum(STRIDED_KC))  # A's lines must stay for the next tile
        self.kc = ceil_div(ceil_div(k, ceil_div(k, most_kc.maximum(1))), multiple) * multiple
        most_panels = most_panels.eq(0).select((p.budget // (self.kc * panel_row)).maximum(1), most_panels)
        self.most_panels = most_panels.minimum(e.constant(LOCAL_BYTES // 16) // (p.mr * panel_row))

    def best(self) -> list[Value]:
        """The blocks along M and along N. Of equal times, the fewest."""
        e, p, tiles, panels = self.e, self.p, self.tiles, self.panels
        least = ceil_div(panels, self.most_panels)
        most = self.is_streamed.select(least.maximum(self.threads).minimum(panels), panels)
        # For the tiles' list, and C between blocks of K.
        room = self.variant.is_packed.ne(0).select(LOCAL_BYTES // 2, p.budget // 2)
        best = [e.constant(float("inf"), F64), e.constant(1), e.constant(1)]
        with self._block_counts(least, most, best) as n_blocks:
            width = ceil_div(panels, n_blocks)
            per_tile = p.tile_info_bytes + (p.k > self.kc).select(width * p.mr * self.panel_row, 0)
            with self._block_counts(ceil_div(tiles, (room // per_tile).clamp(1, 256)), tiles, best) as m_blocks:
                cycles = self._cycles(m_blocks, n_blocks, width)
                is_fewer = (m_blocks < best[1]) | m_blocks.eq(best[1]) & (n_blocks < best[2])
                is_better = (cycles < best[0]) | cycles.eq(best[0]) & is_fewer
                best[:] = [is_better.select(*pair) for pair in zip((cycles, m_blocks, n_blocks), best)]
        return best[1:]

    def _cycles(self, m_blocks: Value, n_blocks: Value, width: Value) -> Value:
        p, threads = self.p, self.threads
        mc, nc = real(self.tiles) / real(m_blocks) * real(p.mr), real(width * p.vectors * p.lanes)
        moving = nc * self.variant.b_cycles.bitcast(F64) + mc * p.a_cycles.bitcast(F64)
        step: Value = mc * nc / real(p.lanes * 2) + moving * real(p.step_bytes)
        rounds: Value = real(ceil_div(p.batches * m_blocks * n_blocks, threads))
        rounds += real((threads > 1).to(S64)) * 0.25  # threads never end together
        return rounds * (step * real(p.k) + _TASK_CYCLES)

    @contextlib.contextmanager
    def _block_counts(self, least: Value, most: Value, carried: list[Value]) -> Iterator[Value]:
        """Those worth considering: one more than `least`, and doublings of it and of its even share for the threads."""
        e, threads = self.e, self.threads
        shared = ceil_div(least, threads) * threads
        doublings = 68 - e.intrinsic("llvm.ctlz.i64", S64, 0, threads, e.constant(0, BOOL))
        # A count of `least` * 2 ** n is at 2 * n, that of `shared` after it, and `least` + 1 at -1.
        with e.loop((threads > 1).select(-1, e.constant(0)), (threads > 1).select(doublings * 2, 1), 1, carried) as at:
            is_shared = (at & 1).ne(0)
            count = (at < 0).select(least + 1, is_shared.select(shared, least) << (at.maximum(0) >> 1))
            is_new = (at < 2) | (count < most * 2) & ~(is_shared & shared.eq(least))
            with e.when(is_new, carried):
                yield count.minimum(most)
