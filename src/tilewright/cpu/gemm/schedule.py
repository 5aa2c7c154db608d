"""Chooses how a Contract runs. Nothing is emitted or compiled, so any machine can choose for any ISA."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeVar

from tilewright.core.arrays import CACHE_LINE
from tilewright.core.dims import Sizes, ceil_div, evaluate, is_static, symbols
from tilewright.core.dtypes import U32, U64, DType
from tilewright.cpu.codegen.args import LOCAL_BYTES
from tilewright.cpu.codegen.block import needs_transpose
from tilewright.cpu.codegen.point import is_contiguous
from tilewright.cpu.codegen.streaming import outgrows_the_cache
from tilewright.cpu.gemm.regions import a_load, region_rows
from tilewright.cpu.target import host
from tilewright.cpu.target.targets import Isa
from tilewright.kernels.formula import ZERO, Access, Affine, Expr, Load, loop, nodes, nodes_of, reindex
from tilewright.kernels.plan import Contract, Dot
from tilewright.kernels.repeat import STEP, steps_of

MAX_MR = 8  # on vectors, where each row's address takes a general register
NARROW_MR = 12  # where N is one vector, and fewer rows would leave the multiply-adds waiting
MATRIX_UNIT_MR = 32  # two of its registers
STRIDED_KC = 256  # the most, where each step of A lies in a cache line of its own
_BUSY_CHAINS = 8  # independent accumulators that keep two multiply-add units of latency 4 busy
_SMALL_N_LEAST_M = 32  # which repays prepacking B
_SMALL_N_LEAST_VECTORS = 4  # along K, which repay adding up the lanes
_SHORT_SEGMENT = 16  # steps
_NEAR = 1024  # bytes
_SHORT_K = 256  # up to which an in-register epilogue pays
_SHORT_EPILOGUE = 40  # nodes. It is unrolled, and a longer one hides the trip through memory by itself.
_FEW_PRODUCTS = 100_000  # take microseconds anyway, and would not repay compiling another micro-kernel

# B is read from panels made beforehand, or where it lies, or from panels that each task packs, KC x NC at a time.
BSource = Literal["prepacked", "in place", "packed"]
AnyLoad = TypeVar("AnyLoad", bound=Access[object])


class RegisterTile(NamedTuple):
    """The MR x NR accumulators that fit in the registers. A panel of B is NR wide."""

    mr: int
    vectors: int
    lanes: int

    @staticmethod
    def choose(isa: Isa, dtype: DType, n: int, spare: int = 2, most_rows: int = MAX_MR) -> "RegisterTile":
        """`spare` registers hold neither accumulators nor B."""
        bits = isa.vector_bits if dtype.is_float else isa.integer_bits or isa.vector_bits
        lanes, widest = bits // dtype.bits, isa.registers // 8
        needed = max(ceil_div(n, lanes), 1)
        vectors = ceil_div(needed, ceil_div(needed, widest))
        return RegisterTile(min((isa.registers - vectors - spare) // vectors, most_rows), vectors, lanes)

    @staticmethod
    def for_gemm(isa: Isa, dtype: DType, n: int, spare: int = 2, most_rows: int = MAX_MR) -> "RegisterTile":
        """Three vectors of floats are one panel. As two, the second would have too few accumulators to keep busy."""
        tile = RegisterTile.choose(isa, dtype, n, spare, most_rows)
        if tile.vectors == 2 and ceil_div(n, tile.lanes) == 3 and dtype.is_float and "fma" in isa.features:
            return RegisterTile((isa.registers - 3 - 1) // 3, 3, tile.lanes)
        return tile

    @property
    def nr(self) -> int:
        return self.vectors * self.lanes

    def panels_for(self, rows: int, dequantizes: bool) -> int:
        """A tile of few rows spans several panels, or each multiply-add would wait for the one before."""
        if dequantizes:  # that fills half of the waits, and needs registers of its own
            return max(_BUSY_CHAINS // (max(rows, 2) * self.vectors), 1)
        return math.ceil(_BUSY_CHAINS / (rows * self.vectors))


class Numerics(NamedTuple):
    """The choices that decide a result's bits. Threads share out M and N, never K, so their number is not one."""

    micro_kernel: Literal["vector", "small-N", "matrix unit"]
    dot: Dot
    k_lanes: int  # partial sums that are interleaved along K
    k_group: int | None  # steps that are summed and then scaled: 0 for all, None if nothing is scaled

    @property
    def depends_on_kc(self) -> bool:
        """KC matters too, unless each sum takes its terms one by one."""
        return self.micro_kernel != "vector" or self.k_group is not None


class Unpacked(NamedTuple):
    """Packing pays when many tiles read B, unless it needs no arithmetic and stays in the cache as it is."""

    most_tiles: Any
    most_elements: Any
    has_m_span: Any  # whether the batches share out M among them

    def is_exceeded(self, batches: Any, tiles: Any, elements: Any) -> Any:
        """It takes numbers, or values in emitted code."""
        sharing = 1 + self.has_m_span * (batches - 1)
        return (tiles > self.most_tiles * sharing) & (elements > self.most_elements)


@dataclass(frozen=True)
class GemmSchedule:
    """All that is settled before the run-time sizes are known. The binder settles the rest."""

    isa: Isa = field(repr=False, hash=False)
    caches: host.Caches
    numerics: Numerics
    tile: RegisterTile
    tile_rows: tuple[int, ...]  # each number of rows that a tile may have gets its own micro-kernels
    unroll: int  # steps of K in the micro-kernel's loop
    k_period: int  # steps of K that read the same word of B
    k_multiple: int  # that the length of every segment and block of K is of, as far as the unrolling cares
    has_register_epilogue: bool
    streams: bool  # whether the first store goes past the caches
    a_source: Literal["contiguous", "strided", "packed"]  # along K, where it lies, or else packed by each task
    a_prefetch_lines: int  # at the start of each row of the next tile
    b_layout: Literal["panels", "transposed", "plain"]  # of B, or of what it is computed from
    b_sources: tuple[BSource, ...]  # with two, the second is for sizes beyond `unpacked`
    unpacked: Unpacked
    prefetches_b: bool  # its next block
    prefetch_shares: int  # how many tiles share out that block's lines
    has_many_segments: bool  # of K, so that each block of K had better search for its own

    @property
    def step_bytes(self) -> int:
        """Of one row of A or column of B, in one step of K."""
        return self.numerics.dot.k_pack * self.numerics.dot.b.bits // 8

    def __str__(self) -> str:
        kind, dot = self.numerics[:2]
        return (
            f"{self.tile.mr}x{self.tile.nr} {kind} micro-kernel, {dot.a} x {dot.b} -> {dot.acc}, unroll {self.unroll}, "
            f"A {self.a_source}, B {' or '.join(self.b_sources)}{', in-register epilogue' * self.has_register_epilogue}"
        )


def choose(kernel: Contract, isa: Isa, caches: host.Caches, is_followed: bool = False) -> GemmSchedule:
    """For a kernel that has been through `with_prepack` and `with_axes_merged`. Run-time sizes count as their hints.

    If it `is_followed`, the weights of a later Contract are to be prefetched.
    """
    (batches, m, n, k), dot, b = gemm_sizes(kernel), kernel.dot, flat_b(kernel)
    n_axis, k_axis, last = kernel.batches, kernel.batches + 1, len(kernel.sizes) - 1  # the first two are of `b`
    loads, is_stored = nodes_of(Load, b), isinstance(b, Load)
    tile, numerics = _micro_kernel(kernel, isa, b, m)
    in_panels, is_small_n = is_in_panels(b, n_axis, k_axis, tile.nr), numerics.micro_kernel == "small-N"
    is_transposed = not is_small_n and any(needs_transpose(place, k_axis, n_axis, tile.lanes) for place in loads)
    sources: tuple[BSource, ...] = ("prepacked" if in_panels else "in place", "packed")
    if is_small_n or (in_panels and is_stored):
        sources = ("prepacked",)
    elif numerics.micro_kernel == "matrix unit" or not all(is_contiguous(place, n_axis, tile.lanes) for place in loads):
        sources = ("packed",)
    elif is_stored and is_narrow(kernel, tile) and loads[0].stride(k_axis) == n:  # it is one panel as it lies
        sources = ("in place",)
    packs_a = n > 2 * tile.nr and kernel.scale is None and dot.rows == 1  # several panels read each copy
    matrices = evaluate(kernel.sizes[n_axis - 1]) if in_panels and is_stored and loads[0].stride(n_axis - 1) != 0 else 1
    unroll, steps = isa.unroll if dot.accumulates else 1, kernel.sizes[last]
    if kernel.reduced > 1 and isinstance(steps, int) and steps < _SHORT_SEGMENT:  # one loop is quicker than two
        unroll = math.gcd(unroll, steps)
    schedule = GemmSchedule(
        isa,
        caches,
        numerics,
        tile,
        tile_rows=tuple(range(1, tile.mr + 1)),
        unroll=unroll,
        k_period=math.lcm(*_divisors((place for place in loads if place.dtype in (U32, U64)), k_axis)),
        k_multiple=unroll if steps % unroll == 0 and not _k_is_cut(kernel) else 1,
        has_register_epilogue=not numerics.depends_on_kc and _suits_register_epilogue(kernel, tile),
        streams=_streams(kernel, tile, caches),
        a_source="contiguous" if a_load(kernel).stride(last) == dot.k_pack else "packed" if packs_a else "strided",
        a_prefetch_lines=min(evaluate(kernel.sizes[last]) * b.dtype.bits // 8 // CACHE_LINE, 4),
        b_layout="panels" if in_panels else "transposed" if is_transposed else "plain",
        b_sources=sources,
        unpacked=Unpacked(
            most_tiles=(8 if _is_cheap_to_dequantize(b, k_axis) else 1) if in_panels else 3 if is_stored else 1,
            most_elements=_most_in_place(loads[0], k_axis, caches) if is_stored else -1,
            has_m_span=any(span.axis == kernel.batches for span in kernel.spans),
        ),
        prefetches_b=is_followed or matrices * n * k * b.dtype.bits // 8 > block_bytes(caches),
        prefetch_shares=4 if m > 3 * tile.mr else 2,
        has_many_segments=math.prod(map(evaluate, kernel.sizes[kernel.kept : last])) > 27,
    )
    if not symbols(kernel.dims()) <= {STEP}:
        return schedule
    # The sizes are known, so only what they need is compiled. In a Repeat, the padding may differ from step to step.
    moves = not is_static(*(along.padding for along in kernel.window_axes))
    each = [region_rows(kernel, {STEP: step}) for step in range(steps_of(kernel) if moves else 1)]
    is_beyond = schedule.unpacked.is_exceeded(batches, sum(ceil_div(rows, tile.mr) for rows in each[0]), n * k)
    cuts = ((rows, ceil_div(rows, tile.mr)) for rows in itertools.chain(*each))
    shares = {share for rows, tiles in cuts for share in (rows // tiles, ceil_div(rows, tiles))}
    tile_rows = schedule.tile_rows if schedule.unpacked.has_m_span else tuple(sorted(shares))
    return replace(schedule, b_sources=(sources[-1 if is_beyond else 0],), tile_rows=tile_rows)


def _micro_kernel(kernel: Contract, isa: Isa, b: Expr, m: int) -> tuple[RegisterTile, Numerics]:
    tile, dot, last = tile_for(kernel, isa), kernel.dot, len(kernel.sizes) - 1
    if kernel.scale is not None:
        return tile, Numerics("vector", dot, 1, math.gcd(*_divisors(nodes_of(Load, kernel.scale), last)))
    tile_dot = next((other for other in isa.tile_dots if other[:4] == dot[:4]), None)
    if tile_dot and a_load(kernel).stride(last) == dot.k_pack and m > MAX_MR:
        return tile._replace(mr=MATRIX_UNIT_MR), Numerics("matrix unit", tile_dot, 1, None)
    if is_stored_along(b, kernel.batches + 1) and (small := small_n_tile(kernel, isa)):
        return small, Numerics("small-N", dot, small.lanes, None)
    return tile, Numerics("vector", dot, 1, None)


def tile_for(kernel: Contract, isa: Isa) -> RegisterTile:
    spare = 2 + bool(kernel.dot.widening)  # for A, a product, and the ones that widen it
    spare += kernel.dot.may_saturate * isa.registers // 16  # and for the masks of flips
    choose = functools.partial(RegisterTile.for_gemm, isa, kernel.dot.acc, evaluate(kernel.sizes[kernel.column]), spare)
    tile = choose(NARROW_MR)
    can_store = _stores_along_n(kernel, tile) or tile.mr <= tile.lanes  # or else it could not transpose
    is_tall = gemm_sizes(kernel)[1] > 2 * NARROW_MR  # or else the threads would have too few tiles to share
    return tile if is_narrow(kernel, tile) and tile.vectors == 1 and is_tall and can_store else choose()


def is_narrow(kernel: Contract, tile: RegisterTile) -> bool:
    """Whether N is known to be one panel."""
    return isinstance(n := kernel.sizes[kernel.column], int) and n <= tile.nr


def _stores_along_n(kernel: Contract, tile: RegisterTile) -> bool:
    return all(is_contiguous(store.place, kernel.column, tile.lanes) for store in kernel.stores)


def small_n_tile(kernel: Contract, isa: Isa) -> RegisterTile | None:
    """If the small-N micro-kernel suits. It needs each segment of K to be whole vectors of A."""
    dot, (_, m, n, k), last = kernel.dot, gemm_sizes(kernel), len(kernel.sizes) - 1
    lanes, is_plain = isa.vector_bits // dot.acc.bits, dot.k_pack == 1 and dot.acc.is_float and kernel.scale is None
    if not (is_plain and isinstance(kernel.sizes[kernel.column], int) and 0 < n <= lanes // 2):
        return None
    is_whole = not _k_is_cut(kernel) and a_load(kernel).stride(last) == 1 and kernel.sizes[last] % lanes == 0
    if not is_whole or m < _SMALL_N_LEAST_M or k < _SMALL_N_LEAST_VECTORS * lanes:
        return None
    return RegisterTile(max(mr for mr in range(MAX_MR + 1) if mr * n + min(mr, n) < isa.registers), 1, lanes)


def _k_is_cut(kernel: Contract) -> bool:
    """Whether padding or a span may cut its innermost axis anywhere."""
    return len(kernel.sizes) - 1 in (*(along.tap for along in kernel.window_axes), *(s.axis for s in kernel.spans))


def _suits_register_epilogue(kernel: Contract, tile: RegisterTile) -> bool:
    batches, m, n, k = gemm_sizes(kernel)
    is_plain = (n >= tile.nr or is_narrow(kernel, tile)) and _stores_along_n(kernel, tile)
    is_short = k <= _SHORT_K and len(nodes(store.value for store in kernel.stores)) <= _SHORT_EPILOGUE
    return is_plain and is_short and batches * m * n * k >= _FEW_PRODUCTS


def _most_in_place(b: Load, k_axis: int, caches: host.Caches) -> int:
    """Elements. Rows that lie far apart fall into few of the cache's sets."""
    pitch, size = b.stride(k_axis), ceil_div(b.dtype.bits, 8)
    return int((caches.l2 // 4 if isinstance(pitch, int) and abs(pitch) * size <= _NEAR else caches.l1 // 2) // size)


def _streams(kernel: Contract, tile: RegisterTile, caches: host.Caches) -> bool:
    """Where each row of a tile is whole cache lines."""
    line, n = 8 * CACHE_LINE // kernel.stores[0].place.dtype.bits, kernel.sizes[kernel.column]
    return n % line == tile.nr % line == 0 and outgrows_the_cache(kernel, kernel.column, tile.lanes, caches)


def _is_cheap_to_dequantize(b: Expr, k_axis: int) -> bool:
    """A few operations on each word hide behind a tile's multiply-adds, in the units that those leave idle."""
    varying: set[Expr] = {weights_of(nodes_of(Load, b), k_axis)}
    for node in nodes([b]):
        if not varying.isdisjoint(node.operands):
            varying.add(node)
    return sum(node.op != "bitcast" for node in varying) <= 6


def block_bytes(caches: host.Caches, factor: float = 1) -> int:
    """The most that a block of B may take: half of the L2 cache, times `factor`."""
    return min(int(caches.l2 // 2 * factor), LOCAL_BYTES // 4)


def gemm_sizes(kernel: Contract, sizes: Sizes | None = None) -> tuple[int, ...]:
    """The number of batches, M, N and K."""
    extents, batches, n = [evaluate(extent, sizes) for extent in kernel.sizes], kernel.batches, kernel.column
    return math.prod(extents[:batches]), math.prod(extents[batches:n]), extents[n], math.prod(extents[n + 1 :])


def flat_b(kernel: Contract, b: Expr | None = None) -> Expr:
    """B, or a table that goes with it, as a formula of the batch axes, N, and one K that counts the taps too."""
    batches, reduced = kernel.batches, range(kernel.kept, len(kernel.sizes))
    innermost = max((axis for axis in reduced if kernel.sizes[axis] != 1), default=None)
    m, k = [Affine()] * (kernel.column - batches), [loop(batches + 1) if a == innermost else Affine() for a in reduced]
    return reindex([kernel.b if b is None else b], [*map(loop, range(batches)), *m, loop(batches), *k])[0]


def weights_of(loads: Sequence[AnyLoad], k_axis: int) -> AnyLoad:
    """Of B's loads, the one that is no scale or zero point: it changes most often along K."""
    return min(loads, key=lambda place: min((n for axis, n, _ in place.terms if axis == k_axis), default=math.inf))


def is_in_panels(b: Expr, n_axis: int, k_axis: int, nr: int) -> bool:
    place = weights_of(nodes_of(Load, b), k_axis)
    is_blocked = place.stride(n_axis) == 1 and place.divisors(n_axis) == [nr] and place.further is ZERO
    return is_blocked and [term.stride for term in place.terms if term.axis == k_axis] in ([], [nr])


def is_stored_along(b: Expr, k_axis: int) -> bool:
    """Whether it is in memory as it is, and contiguous along K."""
    return isinstance(b, Load) and b.is_regular and b.stride(k_axis) == 1 and not b.divisors(k_axis)


def _divisors(loads: Iterable[Load], axis: int) -> list[int]:
    return [divisor for place in loads for divisor in place.divisors(axis)]
