"""Chooses MC, NC and KC for the caches and the threads, once the sizes are known. KC never depends on the threads."""

import functools
import math
from typing import NamedTuple

from tilewright.core.dims import ceil_div
from tilewright.cpu.codegen.args import LOCAL_BYTES
from tilewright.cpu.gemm.schedule import STRIDED_KC, BSource, GemmSchedule, block_bytes
from tilewright.cpu.target.host import STREAMS

_B_CYCLES = {"prepacked": 0.02, "in place": 0.05, "packed": 0.1}  # to bring one byte of B into a task
_A_CYCLES = {"contiguous": 0.03, "strided": 0.4, "packed": 0.4}
_TASK_CYCLES = 600
_KC_MULTIPLE = 16


class Problem(NamedTuple):
    batches: int
    tiles: int  # along M, of up to MR rows each
    panels: int  # along N
    k: int
    b_source: BSource
    tile_info_bytes: int  # that each tile takes in a task's list


class Blocking(NamedTuple):
    """A task is one of `m_blocks` x `n_blocks` even blocks of a batch. The largest is MC x NC."""

    mc: int
    nc: int
    kc: int
    m_blocks: int
    n_blocks: int


class TuningParams(NamedTuple):
    """How far tuning departs from the cost model."""

    cache_factor: float = 1  # times the bytes for a block of B
    task_factor: int = 1  # times the threads that the work is split for


@functools.lru_cache(4096)
def bind(schedule: GemmSchedule, problem: Problem, threads: int, tuning: TuningParams) -> Blocking:
    """The blocking that a model of the tasks' time likes best."""
    (batches, tiles, panels, k, source, tile_info_bytes), tile, dot = problem, schedule.tile, schedule.numerics.dot
    step_bytes, is_contiguous = schedule.step_bytes, schedule.a_source == "contiguous"
    panel_row, budget, multiple = tile.nr * step_bytes, block_bytes(schedule.caches, tuning.cache_factor), _KC_MULTIPLE
    threads *= tuning.task_factor
    from_memory = source == "in place" and k * panels * panel_row > budget
    if tiles <= 2 and source == "prepacked":  # nothing is used again: stream each panel from end to end
        max_kc, max_panels = max(k, 1), panels
    elif tiles <= 8 and schedule.b_layout != "plain" and source == "packed":
        max_kc, max_panels = budget // panel_row, 1
    elif tiles == 1 and from_memory:  # the time goes to reading B, so follow a few of its rows a long way
        max_kc = multiple = min(STREAMS // dot.k_pack, STREAMS // 2)
        max_panels = panels
    elif tiles <= 8 and schedule.b_layout == "plain":
        max_panels = min(panels, 4096 // panel_row)
        max_kc = budget // (max_panels * panel_row)
        if from_memory:  # whole rows lie one after another, as one stream
            max_kc = STREAMS if max_panels < panels else max(STREAMS, schedule.caches.l1 // (panels * panel_row))
    else:
        max_kc, max_panels = budget // (min(panels * panel_row, 512) if is_contiguous else panel_row), 0
    max_kc = max_kc if is_contiguous else min(max_kc, STRIDED_KC)  # the lines of A must stay for the next tile
    kc = ceil_div(ceil_div(max(k, 1), ceil_div(max(k, 1), max_kc)), multiple) * multiple
    max_panels = min(max_panels or max(budget // (kc * panel_row), 1), LOCAL_BYTES // 16 // (tile.mr * panel_row))
    a_cycles, b_cycles = _A_CYCLES[schedule.a_source], _B_CYCLES[source]

    def cycles(m_blocks: int, n_blocks: int) -> float:
        mc, nc = tiles / m_blocks * tile.mr, ceil_div(panels, n_blocks) * tile.nr
        step = mc * nc / (2 * tile.lanes) + (nc * b_cycles + mc * a_cycles) * step_bytes
        rounds = math.ceil(batches * m_blocks * n_blocks / threads)
        return float((rounds + 0.25 * (threads > 1)) * (step * k + _TASK_CYCLES))  # threads never end together

    options, least = [], ceil_div(panels, max_panels)
    most = min(max(least, threads), panels) if tiles == 1 and from_memory else panels
    room = LOCAL_BYTES // 2 if source == "packed" else budget // 2  # for the tiles' list, and C between blocks of K
    for n_blocks in _block_counts(least, most, threads):
        per_tile = tile_info_bytes + (k > kc) * ceil_div(panels, n_blocks) * tile.mr * panel_row
        for m_blocks in _block_counts(ceil_div(tiles, max(min(room // per_tile, 256), 1)), tiles, threads):
            options.append((cycles(m_blocks, n_blocks), m_blocks, n_blocks))
    _, m_blocks, n_blocks = min(options)
    return Blocking(ceil_div(tiles, m_blocks) * tile.mr, ceil_div(panels, n_blocks) * tile.nr, kc, m_blocks, n_blocks)


def _block_counts(least: int, most: int, threads: int) -> set[int]:
    """Those worth considering."""
    shared = ceil_div(least, threads) * threads
    doubled = (base << n for base in (least, shared) for n in range(4 + threads.bit_length()))
    return {min(count, most) for count in ((least + 1, *doubled) if threads > 1 else [least])}
