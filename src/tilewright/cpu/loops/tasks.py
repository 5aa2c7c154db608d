"""The binders of loop nests and windows: they cut the loops into blocks, and the blocks into tasks."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

from tilewright.core.dims import ceil_div
from tilewright.core.dtypes import F64
from tilewright.cpu.codegen.args import PARALLEL_CYCLES, TASK_CYCLES
from tilewright.cpu.codegen.binder import Binder, Dispatch, Heap, real, rounded_down, rounded_up
from tilewright.cpu.codegen.emitter import Emitter
from tilewright.cpu.codegen.value import Value
from tilewright.cpu.loops.nest import STRIP, Blocks
from tilewright.cpu.loops.window import Rows

TRANSPOSED_BLOCK = 64
_LEAST_SHARE = PARALLEL_CYCLES / 2  # of a kernel, for a thread
_RARE_TASKS = 4  # for each thread, where most will find nothing to do

# What a block of the last two kept axes is. The first two are transposed, square by square.
BlockShape = Literal["squares", "strips", "whole row", "bands", "columns", "rows"]
BLOCK_SHAPES = get_args(BlockShape)


class NestProblem(NamedTuple):
    function: Any
    threads: Any
    points: Any  # that are kept
    outer: Any  # of those, along all axes but the last two
    height: Any
    width: Any
    terms: Any  # for each point
    cycles_per_term: Any
    shape: Any  # its number in BLOCK_SHAPES
    grain: Any  # what a block's width is a multiple of
    is_rare: Any


@dataclass(frozen=True)
class NestBinder(Binder):
    header = Blocks

    def bind(self, e: Emitter, parameters: Value, heap: Heap) -> tuple[Dispatch, Blocks[Value]]:
        p = e.load_words(NestProblem, parameters)
        height, width, grain = p.height, p.width, p.grain
        e.leave_if((p.outer <= 0) | (height <= 0) | (width <= 0), 0)
        cycles_each = p.cycles_per_term.bitcast(F64) * real(p.terms.maximum(1))
        cycles = real(p.points) * cycles_each
        team = rounded_down(cycles / _LEAST_SHARE).clamp(1, p.threads)
        tasks_each = p.is_rare.ne(0).select(_RARE_TASKS, rounded_up(cycles / real(team) / TASK_CYCLES).maximum(1))
        per_task = rounded_up(cycles / cycles_each / real(team * tasks_each)).maximum(1)

        even = ceil_div(ceil_div(width, ceil_div(width, per_task)), grain) * grain
        parts = ceil_div(width, STRIP).maximum(ceil_div(p.threads, p.outer * height))
        band = ceil_div(width, parts * grain) * grain  # as wide as leaves work for every thread
        shapes: dict[BlockShape, tuple[Any, Any]] = {
            "squares": (TRANSPOSED_BLOCK, TRANSPOSED_BLOCK),
            "strips": (8 * TRANSPOSED_BLOCK, TRANSPOSED_BLOCK // 2),
            "whole row": (1, width),
            "bands": ((per_task // band).maximum(1), band),
            # So that what the rows are gathered from stays in the cache.
            "columns": (ceil_div(height, ceil_div(p.threads * grain * 4, width)), grain),
        }
        rows, columns = ceil_div(height, ceil_div(height * even.minimum(width), per_task)), even
        for name, own in shapes.items():
            rows, columns = (p.shape.eq(BLOCK_SHAPES.index(name)).select(*pair) for pair in zip(own, (rows, columns)))
        row_blocks, column_blocks = ceil_div(height, rows), ceil_div(width, columns)
        blocks = p.outer * row_blocks * column_blocks
        run = (per_task // (rows.minimum(height) * columns.minimum(width))).minimum(ceil_div(blocks, team)).maximum(1)
        header = Blocks(rows, columns, row_blocks, column_blocks, run, blocks)
        return Dispatch(ceil_div(blocks, run), cycles, p.function), header


class WindowProblem(NamedTuple):
    function: Any
    threads: Any
    rows: Any
    channels: Any
    terms: Any  # in all
    cycles_per_term: Any
    grain: Any  # of channels


@dataclass(frozen=True)
class WindowBinder(Binder):
    header = Rows

    def bind(self, e: Emitter, parameters: Value, heap: Heap) -> tuple[Dispatch, Rows[Value]]:
        p = e.load_words(WindowProblem, parameters)
        e.leave_if((p.rows <= 0) | (p.channels <= 0), 0)
        cycles = real(p.terms.maximum(0)) * p.cycles_per_term.bitcast(F64)
        parts = ((p.rows < p.threads * 8) & (p.rows % p.threads).ne(0)).select(p.threads, 1)
        part = ceil_div(p.channels, parts * p.grain) * p.grain
        blocks = p.rows * ceil_div(p.channels, part)
        run = ceil_div(blocks, (rounded_down(cycles) // (p.threads * TASK_CYCLES)).maximum(1) * p.threads)
        return Dispatch(ceil_div(blocks, run), cycles, p.function), Rows(part, ceil_div(p.channels, part), run, blocks)
