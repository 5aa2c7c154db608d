"""Schedules for both attention kernels."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tilewright.core.dims import Dim, evaluate, is_static, product
from tilewright.cpu.attention import backward, forward
from tilewright.cpu.attention.parts import Gemm, Scores, lies_along
from tilewright.cpu.codegen.args import Fields
from tilewright.cpu.codegen.jit import Code
from tilewright.cpu.gemm.schedule import RegisterTile, block_bytes
from tilewright.cpu.target.host import Caches
from tilewright.cpu.target.isa import Isa
from tilewright.kernels import attention
from tilewright.kernels.attention import ACC, PRODUCT, Attention, AttentionBackward, OverScores
from tilewright.kernels.formula import Expr, accumulator, rewrite
from tilewright.kernels.plan import Dot, Kernel
from tilewright.kernels.split import split_kv, with_queries

MOST_KEYS = 512  # in a block, so that a tile's scores and probabilities stay in the L1 cache
FEW_ROWS, FEW_BATCHES, SPLIT_KEYS = 32, 64, 256  # below the first two, split-KV takes this many keys in each split
_GRADIENTS = None, attention.DIFF_QUERY, attention.DIFF_KEY, attention.DIFF_VALUE  # None is that of the scores


def with_split_kv(kernel: Attention) -> list[Kernel]:
    """A run-time number of queries gets kernels for one query, as in decoding, and another for the other numbers."""
    batches, heads = product(kernel.sizes[: kernel.batches]), product(kernel.sizes[kernel.batches : kernel.query])
    queries, value_dim, keys, _ = kernel.sizes[kernel.query :]
    rows = heads * queries if is_static(queries) else heads
    if kernel.second_pass or not is_static(value_dim) or value_dim == 0 or not isinstance(rows, int) or rows > FEW_ROWS:
        return [kernel]
    if is_static(queries):
        is_short = isinstance(keys, int) and keys <= SPLIT_KEYS
        has_work_enough = isinstance(batches, int) and batches >= FEW_BATCHES
        return [kernel] if is_short or has_work_enough else split_kv(kernel, SPLIT_KEYS)
    is_one = 1 // queries  # and 0 where there are none
    return [with_queries(kernel, queries - is_one), *split_kv(with_queries(kernel, 1), SPLIT_KEYS, runs=is_one)]


class Numerics(NamedTuple):
    """What decides a result's bits, beside the kernel's own dots."""

    lanes: int  # the partial sums of a row_sum
    panel_keys: int
    block_bytes: int  # for packed operands. It sets the blocks of keys, after each of which acc is rescaled.
    is_direct: bool = False  # whether keys and values are read where they lie, with vectors along head_dim


@dataclass(frozen=True)
class _Schedule:
    isa: Isa = field(repr=False)
    sizes: tuple[Dim, Dim, Dim, Dim, Dim]  # batches, rows, the values' head_dim, keys, head_dim
    numerics: Numerics
    gemms: tuple[Gemm, ...]  # as the code lists them


@dataclass(frozen=True)
class ForwardSchedule(_Schedule):
    kernel: Attention = field(repr=False)
    tile_rows: tuple[int, ...]  # each number of rows that a tile may have gets its own micro-kernels

    @staticmethod
    def choose(kernel: Attention, isa: Isa, caches: Caches) -> "ForwardSchedule":
        tile, sizes = RegisterTile.choose(isa, kernel.real, MOST_KEYS), _sizes(kernel)
        # Statistics for a gradient must be of the very products that it computes again.
        rows, direct_mr = sizes[1], _direct_mr(kernel, tile) if kernel.results else 0
        qk = Gemm(tile._replace(mr=direct_mr or tile.mr), kernel.product(PRODUCT).dot)
        gemms = qk, _beside(qk, isa, kernel.product(ACC).dot, evaluate(sizes[2]))
        heights = {min(rows, tile.mr), rows % tile.mr} - {0} if isinstance(rows, int) else range(1, tile.mr + 1)
        numerics = Numerics(tile.lanes, tile.nr, block_bytes(caches), is_direct=bool(direct_mr))
        return ForwardSchedule(isa, sizes, numerics, gemms, kernel, () if direct_mr else tuple(sorted(heights)))

    def emit(self, fields: Fields) -> list[Code]:
        """The driver, and then for each of `tile_rows` the micro-kernels for QK, for PV, and for QK's last few keys."""
        kernel, known, (qk, pv) = self.kernel, _known(self.kernel), self.gemms
        in_place = {kernel.score: accumulator(kernel.real, PRODUCT)}  # each score takes the place of its product
        scores = _scores(kernel, fields, None if kernel.sees is None else rewrite([kernel.sees], given=in_place)[0])
        (query, key), (p, value) = kernel.product(PRODUCT).operands, kernel.product(ACC).operands
        query, key, value, score, p = fields.abstract([query, key, value, kernel.score, p], known)
        stores = fields.stores(kernel.results, known), fields.stores(kernel.statistics, known)
        flags = kernel.second_pass, self.numerics.is_direct
        driver = forward.Forward(self.isa, scores, qk, pv, query, key, value, score, p, *flags, *stores)
        pairs = ([gemm.code(self.isa, rows) for gemm in self.gemms] for rows in self.tile_rows)
        return [driver, *(code for first, second in pairs for code in (first, second, replace(first, vectors=1)))]


@dataclass(frozen=True)
class BackwardSchedule(_Schedule):
    kernel: AttentionBackward = field(repr=False)
    has_row_work: bool  # dQ, or a store at each score
    has_key_work: bool  # dK or dV

    @staticmethod
    def choose(kernel: AttentionBackward, isa: Isa, caches: Caches) -> "BackwardSchedule":
        tile, sizes = RegisterTile.choose(isa, kernel.real, MOST_KEYS), _sizes(kernel)
        qk, stores = Gemm(tile, kernel.product(PRODUCT).dot), [*map(kernel.stores_of, _GRADIENTS)]
        gemms = qk, *(_beside(qk, isa, qk.dot, evaluate(n)) for n in (sizes[4], sizes[2]))
        numerics = Numerics(tile.lanes, tile.nr, block_bytes(caches))
        return BackwardSchedule(isa, sizes, numerics, gemms, kernel, any(stores[:2]), any(stores[2:]))

    def emit(self, fields: Fields) -> list[Code]:
        """The driver, and then the micro-kernels in the header's order."""
        kernel, known, (qk, to_head_dim, to_value_dim) = self.kernel, _known(self.kernel), self.gemms
        scores = _scores(kernel, fields, kernel.sees)
        (query, key), (diff, value), _, (ds, _), (p, _) = (term.operands for _, term in kernel.reductions)
        query, key, value, diff, ds, p = fields.abstract([query, key, value, diff, ds, p], known)
        stores = (fields.stores(kernel.stores_of(number), known) for number in _GRADIENTS)
        driver = backward.Backward(self.isa, scores, self.gemms, query, key, value, diff, ds, p, *stores)
        uses = (qk, True), (to_head_dim, True), (to_head_dim, False), (to_value_dim, False)
        return [driver, *(gemm.code(self.isa, qk.tile.mr, is_a_contiguous) for gemm, is_a_contiguous in uses)]


def _sizes(kernel: OverScores) -> tuple[Dim, Dim, Dim, Dim, Dim]:
    batches, rows = kernel.sizes[: kernel.batches], kernel.sizes[kernel.batches : kernel.value_dim]
    value_dim, keys, head_dim = kernel.sizes[kernel.value_dim :]
    return product(batches), product(rows), value_dim, keys, head_dim


def _beside(qk: Gemm, isa: Isa, dot: Dot, n: int) -> Gemm:
    """All of a kernel's tiles have one MR, whatever their NR."""
    return Gemm(RegisterTile.choose(isa, dot.acc, n)._replace(mr=qk.tile.mr), dot)


def _direct_mr(kernel: Attention, tile: RegisterTile) -> int:
    """Of the one or two whole tiles that hold all rows, if keys and values can be read in place; else 0."""
    rows = _sizes(kernel)[1]
    products = {kernel.head_dim: kernel.product(PRODUCT), kernel.value_dim: kernel.product(ACC)}
    for axis, term in products.items():
        is_small = isinstance(size := kernel.sizes[axis], int) and size <= 16 * tile.lanes
        if not is_small or lies_along(term.b, kernel.key, axis, tile.lanes) or term.dot.rows > 1:
            return 0
    return next((rows // n for n in (1, 2) if isinstance(rows, int) and rows % n == 0 and rows // n <= tile.mr), 0)


def _known(kernel: OverScores) -> tuple[int, ...]:
    """Values of head_dim are few, and the loops over them short, so each has code of its own."""
    head_dims = kernel.sizes[kernel.value_dim], kernel.sizes[kernel.head_dim]
    return 0, 1, *(size for size in head_dims if isinstance(size, int))


def _scores(kernel: OverScores, fields: Fields, sees: Expr | None) -> Scores:
    known, head_axes = _known(kernel), (kernel.value_dim, kernel.head_dim)
    stop = fields.formula(kernel.bounds()[kernel.key][1])
    allowed, sees = (None if formula is None else fields.formula(formula, known) for formula in (kernel.allowed, sees))
    sizes = tuple(fields.number(size, known if axis in head_axes else (1,)) for axis, size in enumerate(kernel.sizes))
    return Scores(sizes, kernel.batches, stop, allowed, sees)
