"""How a Contract is cut for the caches and the threads. No cut changes a sum's order, so none changes a result."""

import functools
import math
from typing import Literal, NamedTuple

from tilewright.core.dims import ceil_div
from tilewright.cpu.codegen.args import LOCAL_BYTES
from tilewright.cpu.gemm.brgemm import STRIDED_BLOCK, RegisterTile
from tilewright.cpu.target import host

# How the micro-kernel comes by `b`: in panels made beforehand, where it lies, or in panels made block by block.
Source = Literal["packed", "direct", "staged"]

_B_CYCLES = {"packed": 0.02, "direct": 0.05, "staged": 0.1}  # to bring one byte of `b` into a task
_A_CYCLES = {True: 0.03, False: 0.4}  # likewise, by whether its steps lie side by side
_TASK_CYCLES = 600
_DEPTH_GRAIN = 16


class Problem(NamedTuple):
    batches: int
    tiles: int
    panels: int
    depth: int
    tile: RegisterTile
    item_bytes: int
    entry_bytes: int
    by_columns: bool  # whether `b`, or what it is computed from, lies panel by panel or column by column
    dot_depth: int
    unit_step: bool


class Blocking(NamedTuple):
    row_blocks: int
    column_blocks: int
    depth_block: int


class TuningParams(NamedTuple):
    """How far tuning departs from the model."""

    room: float = 1  # times the bytes for a block of `b`
    tasks: int = 1  # times the threads that the work is cut for


def block_bytes(room: float = 1) -> int:
    """The most that a block of `b` may take."""
    return min(int(host.caches().l2 // 2 * room), LOCAL_BYTES // 4)


@functools.lru_cache(4096)
def cut(problem: Problem, source: Source, threads: int, leaning: TuningParams) -> Blocking:
    batches, tiles, panels, depth, tile, item_bytes, entry_bytes, by_columns, dot_depth, unit_step = problem
    panel_row, budget, grain = tile.nr * item_bytes, block_bytes(leaning.room), _DEPTH_GRAIN
    threads *= leaning.tasks
    from_memory = source == "direct" and depth * panels * panel_row > budget
    if tiles <= 2 and source == "packed":  # nothing is used again: stream each panel from end to end
        deepest, widest = max(depth, 1), panels
    elif tiles <= 8 and by_columns and source == "staged":
        deepest, widest = budget // panel_row, 1
    elif tiles == 1 and from_memory:  # the time goes to reading `b`, so follow a few of its rows a long way
        deepest = grain = min(host.STREAMS // dot_depth, host.STREAMS // 2)
        widest = panels
    elif tiles <= 8 and not by_columns:
        widest = min(panels, 4096 // panel_row)
        deepest = budget // (widest * panel_row)
        if from_memory:  # whole rows lie one after another, as one stream
            deepest = host.STREAMS if widest < panels else max(host.STREAMS, host.caches().l1 // (panels * panel_row))
    elif not unit_step:
        deepest, widest = budget // panel_row, 0
    else:
        deepest, widest = budget // (min(panels * panel_row, 512)), 0
    deepest = deepest if unit_step else min(deepest, STRIDED_BLOCK)  # the lines of `a` must stay for the next tile
    depth_block = ceil_div(ceil_div(max(depth, 1), ceil_div(max(depth, 1), deepest)), grain) * grain
    widest = widest or max(budget // (depth_block * panel_row), 1)
    widest = min(widest, LOCAL_BYTES // 16 // (tile.mr * panel_row))

    def time(row_blocks: int, column_blocks: int) -> float:
        rows, columns = tiles / row_blocks * tile.mr, ceil_div(panels, column_blocks) * tile.nr
        task = rows * columns / (2 * tile.lanes)
        task += (columns * _B_CYCLES[source] + rows * _A_CYCLES[unit_step]) * item_bytes
        rounds = math.ceil(batches * row_blocks * column_blocks / threads)
        return float((rounds + 0.25 * (threads > 1)) * (task * depth + _TASK_CYCLES))  # threads never end together

    options = []
    least = ceil_div(panels, widest)
    most = min(max(least, threads), panels) if tiles == 1 and from_memory else panels
    for column_blocks in _counts(least, most, threads):
        per_tile = entry_bytes + (depth > depth_block) * ceil_div(panels, column_blocks) * tile.mr * panel_row
        room = LOCAL_BYTES // 2 if source == "staged" else budget // 2
        for row_blocks in _counts(ceil_div(tiles, max(min(room // per_tile, 256), 1)), tiles, threads):
            options.append((time(row_blocks, column_blocks), row_blocks, column_blocks))
    return Blocking(*min(options)[1:], depth_block)


def _counts(least: int, most: int, threads: int) -> set[int]:
    """Numbers of blocks worth considering."""
    shared = ceil_div(least, threads) * threads
    target_info = [
        least,
        least + 1,
        shared,
        *(base << n for base in (least, shared) for n in range(1, 4 + threads.bit_length())),
    ]
    return {min(count, most) for count in (target_info if threads > 1 else [least])}
