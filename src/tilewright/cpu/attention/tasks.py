"""The binders of both attention kernels. Blocks of keys depend on shape and processor alone, since they decide bits."""

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewright.core.arrays import CACHE_LINE
from tilewright.core.dims import ceil_div
from tilewright.cpu.attention import backward, forward
from tilewright.cpu.attention.parts import Gemm, rounded_up
from tilewright.cpu.attention.schedule import MOST_KEYS, Numerics
from tilewright.cpu.codegen.args import LOCAL_BYTES, PARALLEL_CYCLES
from tilewright.cpu.codegen.binder import TOO_LARGE, Binder, Dispatch, Heap, real
from tilewright.cpu.codegen.emitter import Emitter
from tilewright.cpu.codegen.value import POINTER, Value

ROW_TILES = 16  # in a block of the backward pass, so that a panel over those rows stays in the L1 cache
TASKS_PER_THREAD = 4


class Problem(NamedTuple):
    function: Any
    threads: Any
    batches: Any
    rows: Any
    value_dim: Any
    keys: Any
    head_dim: Any
    micro_kernels: Any
    has_row_work: Any = 0  # backward: dQ, or a store at each score
    has_key_work: Any = 0  # dK or dV


@dataclass(frozen=True)
class _Binder(Binder):
    gemms: tuple[Gemm, ...]
    numerics: Numerics

    def _problem(self, e: Emitter, parameters: Value) -> Problem:
        p = e.load_words(Problem, parameters)
        e.leave_if(p.value_dim.maximum(p.head_dim) > LOCAL_BYTES, TOO_LARGE)
        return Problem(*(word.maximum(0) for word in p))

    def _key_block(self, keys: Value, bytes_each: Value) -> Value:
        """The keys cut evenly, into blocks of whole panels."""
        panel, keys = self.numerics.panel_keys, keys.maximum(1)
        panels = keys.lift(self.numerics.block_bytes) // bytes_each.maximum(1) // panel
        block: Value = rounded_up(ceil_div(keys, ceil_div(keys, (panels.maximum(1) * panel).minimum(MOST_KEYS))), panel)
        return block


@dataclass(frozen=True)
class ForwardBinder(_Binder):
    header = forward.Header

    def bind(self, e: Emitter, parameters: Value, heap: Heap) -> tuple[Dispatch, forward.Header[Value]]:
        p, (qk, pv), (mr, _, lanes) = self._problem(e, parameters), self.gemms, self.gemms[0].tile
        batches, rows, value_dim, keys, head_dim = p[2:7]
        e.leave_if(batches.eq(0) | rows.eq(0), 0)
        # The keys and values get half of the room, and the task's rows all of it.
        key_block = self._key_block(keys, 2 * (head_dim * qk.element_bytes + value_dim * pv.element_bytes))
        steps = qk.steps(head_dim) + pv.steps(value_dim) + 12
        cycles = real(batches) * real(rows + 4) * real(keys) * real(steps) / lanes

        # Each task packs every key, so its rows are as many as the cache and an even share of the work allow.
        tiles, strip = ceil_div(rows, mr), pv.strip_bytes(value_dim)
        query_bytes = mr * qk.padded(head_dim) * qk.element_bytes
        fitting = e.constant(self.numerics.block_bytes) // (strip + query_bytes).maximum(CACHE_LINE * 16)
        shared = ceil_div(TASKS_PER_THREAD * p.threads, batches).minimum(tiles // 4)
        is_shared = (p.threads > 1) & (cycles > PARALLEL_CYCLES)
        row_blocks = ceil_div(tiles, fitting.maximum(1)).maximum(is_shared.select(shared, 0))
        most = ceil_div(tiles, row_blocks)
        local, end = _laid_out(
            queries=most * query_bytes,
            keys=qk.panels(key_block) * qk.panel_bytes(head_dim),
            values=pv.panels(value_dim) * pv.panel_bytes(key_block),
            scores=qk.strip_bytes(key_block),
            probabilities=mr * pv.score_pitch(key_block) * pv.element_bytes,
            acc=most * strip,
            row_max=most * mr * 2 * pv.acc_bytes,
            row_sum=most * mr * lanes * pv.acc_bytes,
        )
        e.leave_if(end > LOCAL_BYTES, TOO_LARGE)
        header = forward.Header(row_blocks, key_block, p.micro_kernels, **local)
        return Dispatch(batches * row_blocks, cycles, p.function), header


@dataclass(frozen=True)
class BackwardBinder(_Binder):
    header = backward.Header

    def bind(self, e: Emitter, parameters: Value, heap: Heap) -> tuple[Dispatch, backward.Header[Value]]:
        p, (qk, to_head_dim, to_value_dim) = self._problem(e, parameters), self.gemms
        (batches, rows, value_dim, keys, head_dim), (mr, _, lanes) = p[2:7], qk.tile
        size, wide, grain = qk.element_bytes, qk.acc_bytes, mr * qk.dot.k_pack
        key_block = self._key_block(keys, head_dim * (2 * size + wide) + value_dim * (size + wide))
        grains = e.constant(self.numerics.block_bytes) // (2 * grain * (head_dim + value_dim) * size).maximum(1)
        row_block, strip = grain * grains.clamp(1, ROW_TILES), to_head_dim.strip_bytes(head_dim)
        matrix = row_block * qk.score_pitch(key_block) * size + CACHE_LINE
        local, end = _laid_out(
            queries=row_block * qk.padded(head_dim) * size,
            diffs=row_block * qk.padded(value_dim) * size,
            transposed_keys=qk.panels(key_block) * qk.panel_bytes(head_dim),
            transposed_values=qk.panels(key_block) * qk.panel_bytes(value_dim),
            key_panels=to_head_dim.panels(head_dim) * to_head_dim.panel_bytes(key_block),
            query_panels=to_head_dim.panels(head_dim) * to_head_dim.panel_bytes(row_block),
            diff_panels=to_value_dim.panels(value_dim) * to_value_dim.panel_bytes(row_block),
            products=qk.strip_bytes(key_block),
            diff_products=qk.strip_bytes(key_block),
            ds=matrix,
            p=matrix,
            k_packed=matrix,
            dk=ceil_div(key_block, mr) * strip,
            dv=ceil_div(key_block, mr) * to_value_dim.strip_bytes(value_dim),
            dq=0,  # it takes the rest
        )
        most_rows = (LOCAL_BYTES - end).maximum(0) // strip.maximum(1) * mr // row_block * row_block
        e.leave_if(most_rows.eq(0), TOO_LARGE)
        cycles = real(batches) * real(rows) * real(keys) * real(qk.steps(3 * head_dim + 2 * value_dim) + 16) / lanes
        threads = (cycles > PARALLEL_CYCLES).select(p.threads, 1)
        # Tasks of their own for the keys compute the scores again: seven products in place of five.
        is_even = 5 * ceil_div(batches, threads) * threads <= 7 * batches
        is_whole = p.has_row_work.ne(0) & (rows > 0) & (rows <= most_rows) & is_even
        share = rounded_up(ceil_div((rows * batches).maximum(1), TASKS_PER_THREAD * threads), row_block)
        task_rows = is_whole.select(rows, share.minimum(most_rows).minimum(8 * row_block))
        row_tasks = ceil_div(rows, task_rows) * p.has_row_work
        key_tasks = is_whole.select(0, ceil_div(keys, key_block).maximum(1) * p.has_key_work)
        kernels = (e.load(p.micro_kernels.to(POINTER).at(8 * number)) for number in range(4))
        header = backward.Header(row_tasks, key_tasks, task_rows, row_block, key_block, *kernels, **local)
        return Dispatch(batches * (row_tasks + key_tasks), cycles, p.function), header


def _laid_out(**nbytes: Any) -> tuple[dict[str, Any], Any]:
    """Where each part of local scratch memory starts, and where the last ends."""
    *starts, end = itertools.accumulate((rounded_up(n, CACHE_LINE) + CACHE_LINE for n in nbytes.values()), initial=0)
    return dict(zip(nbytes, starts)), end
