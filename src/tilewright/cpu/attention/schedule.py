"""Schedules both attention kernels. Blocks of keys depend on shape and processor alone, since they decide the bits."""

import itertools
from typing import Any

from tilewright.core.arrays import CACHE_LINE
from tilewright.core.dims import Sizes, ceil_div, evaluate, is_static, product
from tilewright.cpu.attention import backward, forward
from tilewright.cpu.attention.forward import weight_pitch
from tilewright.cpu.attention.parts import Gemm, lies_along, rounded_up, size_of
from tilewright.cpu.codegen import jit
from tilewright.cpu.codegen.args import LOCAL_BYTES, PARALLEL_CYCLES, Dispatch, Fields, Places
from tilewright.cpu.gemm import blocking
from tilewright.cpu.gemm.brgemm import RegisterTile
from tilewright.cpu.target.isa import Isa
from tilewright.kernels.attention import (
    ACC,
    DIFF_KEY,
    DIFF_PRODUCT,
    DIFF_QUERY,
    DIFF_VALUE,
    PRODUCT,
    Attention,
    AttentionBackward,
    OverScores,
)
from tilewright.kernels.formula import Expr, accumulator, rewrite
from tilewright.kernels.plan import Dot, Kernel, Product, Store
from tilewright.kernels.split import in_pieces, with_queries

MOST_KEYS = 512  # in a block, so that a tile's scores and weights stay in the L1 cache
ROW_TILES = 16  # in a block of the backward pass, so that a panel over those rows does too
TASKS_PER_THREAD = 4
FEW_ROWS, FEW_BATCHES, PIECE = 32, 64, 256  # below the first two, the keys are cut into pieces of this many


def with_split_kv(kernel: Attention) -> list[Kernel]:
    """A run-time number of queries gets kernels for one query, as in decoding, and another for the other numbers."""
    batches, heads = product(kernel.sizes[: kernel.batches]), product(kernel.sizes[kernel.batches : kernel.query])
    queries, columns, keys = kernel.sizes[kernel.query : kernel.depth]
    rows = heads * queries if is_static(queries) else heads
    if kernel.second_pass or not is_static(columns) or columns == 0 or not isinstance(rows, int) or rows > FEW_ROWS:
        return [kernel]
    has_work_enough = isinstance(batches, int) and batches >= FEW_BATCHES
    if is_static(queries):
        is_short = isinstance(keys, int) and keys <= PIECE
        return [kernel] if is_short or has_work_enough else in_pieces(kernel, PIECE)
    is_one = 1 // queries  # and 0 where there are none
    return [with_queries(kernel, queries - is_one), *in_pieces(with_queries(kernel, 1), PIECE, runs=is_one)]


class _Launch:
    def __init__(self, kernel: OverScores, isa: Isa, sees: Expr | None) -> None:
        self.kernel, self.isa, self.fields, self.codes = kernel, isa, Fields(kernel.writes()), list[jit.Code]()
        # Head sizes are few, and the loops over them short, so each has code of its own.
        heads = [kernel.sizes[axis] for axis in (kernel.column, kernel.depth)]
        self.known = (0, 1, *(size for size in heads if isinstance(size, int)))
        sizes = (
            self.fields.number(n, self.known if axis in (kernel.column, kernel.depth) else (1,))
            for axis, n in enumerate(kernel.sizes)
        )
        stop = self.fields.abstract([kernel.bounds()[kernel.key][1]])[0]
        allowed, sees = (None if formula is None else self.abstract(formula)[0] for formula in (kernel.allowed, sees))
        self.shared: Any = isa, tuple(sizes), kernel.batches, stop, allowed, sees
        self.rows = product(kernel.sizes[kernel.batches : kernel.column])
        self.counts = product(kernel.sizes[: kernel.batches]), self.rows, *kernel.sizes[kernel.column :]
        self.widest = RegisterTile.choose(isa, kernel.real, MOST_KEYS)

    def gemm(self, dot: Dot, axis: int) -> Gemm:
        """All tiles are equally high, whatever their width."""
        if axis == self.kernel.key:
            return Gemm(self.widest, dot)
        tile = RegisterTile.choose(self.isa, dot.acc, evaluate(self.kernel.sizes[axis]))
        return Gemm(tile._replace(mr=self.widest.mr), dot)

    def abstract(self, *formulas: Expr) -> list[Expr]:
        return self.fields.abstract(formulas, self.known)

    def stores(self, stores: Any) -> tuple[Store, ...]:
        return tuple(Store(*self.abstract(*store)) for store in stores)

    def load(self, code: jit.Code) -> jit.Loaded:
        self.codes.append(code)
        return jit.load(code)

    def key_block(self, keys: int, bytes_each: int, budget: int) -> int:
        """The keys cut evenly, into blocks of whole panels."""
        most = min(max(budget // max(bytes_each, 1) // self.widest.nr, 1) * self.widest.nr, MOST_KEYS)
        return int(rounded_up(ceil_div(max(keys, 1), ceil_div(max(keys, 1), most)), self.widest.nr))


def _laid_out(**nbytes: int) -> tuple[dict[str, int], int]:
    """Where each part of local scratch memory starts, and where the last ends."""
    *starts, end = itertools.accumulate((rounded_up(n, CACHE_LINE) + CACHE_LINE for n in nbytes.values()), initial=0)
    return dict(zip(nbytes, starts)), end


class AttentionLaunch(_Launch):
    def __init__(self, kernel: Attention, isa: Isa) -> None:
        in_place = {kernel.score: accumulator(kernel.real, PRODUCT)}  # each score takes the place of its product
        super().__init__(kernel, isa, None if kernel.sees is None else rewrite([kernel.sees], given=in_place)[0])
        first, second = kernel.product(PRODUCT), kernel.product(ACC)
        # Statistics for a gradient must be of the very products that it computes again.
        height = self._direct_height(first, second) if kernel.results else 0
        self.is_direct, self.widest = bool(height), self.widest._replace(mr=height or self.widest.mr)
        self.gemms = self.gemm(first.dot, kernel.key), self.gemm(second.dot, kernel.column)
        formulas = self.abstract(first.a, first.b, second.b, kernel.score, second.a)
        stores = map(self.stores, (kernel.results, kernel.statistics))
        parts: Any = *self.gemms, *formulas, kernel.second_pass, self.is_direct, *stores
        self.driver = self.load(forward.Forward(*self.shared, *parts))
        full = self.widest.mr
        heights = {min(self.rows, full), self.rows % full} if isinstance(self.rows, int) else range(1, full + 1)
        self.kernels = {
            n: [self.load(gemm.code(isa, n)) for gemm in self.gemms] for n in sorted(heights) if n and not height
        }
        self.addresses = [
            self.kernels[n][which].address if n in self.kernels else 0 for n in range(1, full + 1) for which in (0, 1)
        ]

    def _direct_height(self, first: Product, second: Product) -> int:
        """Of the one or two whole tiles that hold all rows, if keys and values can be read in place; else 0."""
        kernel, lanes = self.kernel, self.widest.lanes
        heads = [kernel.sizes[axis] for axis in (kernel.column, kernel.depth)]
        is_small = all(isinstance(size, int) and size <= 16 * lanes for size in heads)
        is_transposed = any(
            lies_along(x.b, kernel.key, axis, lanes) for x, axis in ((first, kernel.depth), (second, kernel.column))
        )
        if not isinstance(self.rows, int) or not is_small or is_transposed or first.dot.rows * second.dot.rows > 1:
            return 0
        return next((self.rows // n for n in (1, 2) if self.rows % n == 0 and self.rows // n <= self.widest.mr), 0)

    def call(self, sizes: Sizes, places: Places, threads: int) -> Dispatch:
        counts = (evaluate(count, sizes) for count in self.counts)
        if not (batches := next(counts)) * (rows := next(counts)):
            return Dispatch(self.driver, 0, [], 0)
        columns, keys, depth = counts
        (first, second), tile, real = self.gemms, self.widest, size_of(self.kernel.real)
        staged = depth * first.element_bytes + columns * second.element_bytes
        key_block = self.key_block(keys, staged, blocking.block_bytes() // 2)
        cycles = batches * (rows + 4) * keys * (first.steps(depth) + second.steps(columns) + 12) / tile.lanes

        # Each task stages every key, so its rows are as many as the cache and an even share of the work allow.
        tiles, strip = ceil_div(rows, tile.mr), second.panels(columns) * second.tile_bytes
        query_bytes = tile.mr * first.padded(depth) * first.element_bytes
        row_blocks = ceil_div(tiles, max(blocking.block_bytes() // max(strip + query_bytes, CACHE_LINE * 16), 1))
        if threads > 1 and cycles > PARALLEL_CYCLES:
            row_blocks = min(
                max(row_blocks, ceil_div(TASKS_PER_THREAD * threads, batches)), max(tiles // 4, row_blocks)
            )
        most = ceil_div(tiles, row_blocks)
        local, end = _laid_out(
            queries=most * query_bytes,
            keys=first.panels(key_block) * first.panel_bytes(depth),
            values=second.panels(columns) * second.panel_bytes(key_block),
            scores=first.panels(key_block) * first.tile_bytes,
            weights=tile.mr * weight_pitch(key_block) * second.element_bytes,
            mixtures=most * strip,
            peaks=most * tile.mr * 2 * real,
            masses=most * tile.mr * tile.lanes * real,
        )
        assert end <= LOCAL_BYTES
        fields = self.fields.filled(sizes, places)
        header = forward.Header(row_blocks, key_block, 8 * (len(forward.Header._fields) + len(fields)), **local)
        return Dispatch(self.driver, batches * row_blocks, [*header, *fields, *self.addresses], cycles)


class AttentionBackwardLaunch(_Launch):
    def __init__(self, kernel: AttentionBackward, isa: Isa) -> None:
        super().__init__(kernel, isa, kernel.sees)
        (query, key), (diff, value) = kernel.product(PRODUCT).operands, kernel.product(DIFF_PRODUCT).operands
        dot = kernel.product(PRODUCT).dot
        self.gemms = [self.gemm(dot, axis) for axis in (kernel.key, kernel.depth, kernel.column)]
        formulas = self.abstract(query, key, value, diff, kernel.product(DIFF_KEY).a, kernel.product(DIFF_VALUE).a)
        stores = [self.stores(kernel.stores_of(reduction)) for reduction in (None, DIFF_QUERY, DIFF_KEY, DIFF_VALUE)]
        self.has_row_work, self.has_key_work = any(stores[:2]), any(stores[2:])
        parts: Any = *self.gemms, *formulas, *stores
        self.driver = self.load(backward.Backward(*self.shared, *parts))
        uses = zip((self.gemms[n] for n in (0, 1, 1, 2)), (True, True, False, False))
        self.kernels = [self.load(gemm.code(isa, self.widest.mr, unit_step)) for gemm, unit_step in uses]

    def call(self, sizes: Sizes, places: Places, threads: int) -> Dispatch:
        batches, rows, columns, keys, depth = (evaluate(count, sizes) for count in self.counts)
        (of_scores, of_depth, of_columns), tile = self.gemms, self.widest
        size, real = of_scores.element_bytes, size_of(self.kernel.real)
        key_block = self.key_block(keys, depth * (2 * size + real) + columns * (size + real), blocking.block_bytes())
        grain = tile.mr * of_scores.dot.k_pack
        row_block = grain * max(
            min(ROW_TILES, blocking.block_bytes() // max(2 * grain * (depth + columns) * size, 1)), 1
        )
        strips = of_depth.panels(depth) * of_depth.tile_bytes, of_columns.panels(columns) * of_columns.tile_bytes
        matrix = row_block * weight_pitch(key_block) * size + CACHE_LINE
        local, end = _laid_out(
            queries=row_block * of_scores.padded(depth) * size,
            diffs=row_block * of_scores.padded(columns) * size,
            turned_keys=of_scores.panels(key_block) * of_scores.panel_bytes(depth),
            turned_values=of_scores.panels(key_block) * of_scores.panel_bytes(columns),
            keys=of_depth.panels(depth) * of_depth.panel_bytes(key_block),
            query_panels=of_depth.panels(depth) * of_depth.panel_bytes(row_block),
            diff_panels=of_columns.panels(columns) * of_columns.panel_bytes(row_block),
            products=of_scores.panels(key_block) * of_scores.tile_bytes,
            diff_products=of_scores.panels(key_block) * of_scores.tile_bytes,
            slopes=matrix,
            weights=matrix,
            words=matrix,
            key_sums=ceil_div(key_block, tile.mr) * strips[0],
            value_sums=ceil_div(key_block, tile.mr) * strips[1],
            query_sums=0,
        )
        most_rows = (LOCAL_BYTES - end) // max(strips[0], 1) * tile.mr // row_block * row_block
        assert most_rows > 0
        cycles = batches * rows * keys * (of_scores.steps(3 * depth + 2 * columns) + 16) / tile.lanes
        threads = threads if cycles > PARALLEL_CYCLES else 1
        # Tasks of their own for the keys compute the scores again: seven products in place of five.
        is_even = 5 * ceil_div(batches, threads) * threads <= 7 * batches
        if self.has_row_work and 0 < rows <= most_rows and is_even:
            row_tasks, key_tasks, task_rows = 1, 0, rows
        else:
            share = rounded_up(ceil_div(max(rows * batches, 1), TASKS_PER_THREAD * threads), row_block)
            task_rows = min(share, most_rows, 8 * row_block)
            row_tasks = ceil_div(rows, task_rows) * self.has_row_work
            key_tasks = max(ceil_div(keys, key_block), 1) * self.has_key_work
        addresses = (kernel.address for kernel in self.kernels)
        header = backward.Header(row_tasks, key_tasks, task_rows, row_block, key_block, *addresses, **local)
        return Dispatch(
            self.driver, batches * (row_tasks + key_tasks), [*header, *self.fields.filled(sizes, places)], cycles
        )
