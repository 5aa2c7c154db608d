"""What `choose` picks for each ISA, and the `Code`s that follow from it. Nothing is compiled."""

import dataclasses
import itertools

import pytest

from tests.unit.cpu.gemms import CACHES, FMA, four_bit_gemm, gemm
from tilewright.core.dims import Symbol, variable
from tilewright.core.dtypes import F64
from tilewright.cpu.codegen.args import Fields
from tilewright.cpu.codegen.matrix_unit import ROWS
from tilewright.cpu.gemm.driver import MicroKernels
from tilewright.cpu.gemm.emit import emit
from tilewright.cpu.gemm.schedule import choose
from tilewright.cpu.target.host import Caches
from tilewright.cpu.target.isa import ISAS
from tilewright.kernels.plan import Dot

AVX512, AMX = ISAS["avx512"], ISAS["avx512_amx"]
each_target = pytest.mark.parametrize("target", ISAS.values(), ids=ISAS)


def chosen(target, *sizes, caches=CACHES, **options):
    return choose(gemm(target, *sizes, **options), target, caches)


@each_target
def test_the_tile_and_its_operands_fit_in_the_registers(target):
    for dot, n in itertools.product((FMA, Dot(F64, F64, F64), *target.dots), (1, 5, 17, 48, 80, 1000)):
        schedule = chosen(target, 100, n, 256, dot=dot, is_constant=True)
        (mr, vectors, lanes), kind = schedule.tile, schedule.numerics.micro_kernel
        assert lanes * dot.acc.bits in (target.vector_bits, target.integer_bits)
        if kind == "matrix unit":
            assert mr == 2 * ROWS
        elif kind == "small-N":  # an accumulator for each element, the shorter operand, and one vector of the other
            assert 0 < mr * n + min(mr, n) + 1 <= target.registers
        else:  # the accumulators, a row of B, an element of A, and a product unless it is fused
            is_fused = dot.acc.is_float and "fma" in target.features
            assert 0 < mr * vectors + vectors + 2 - is_fused + bool(dot.widening) <= target.registers
        if n == 1000:
            assert mr * vectors >= 8  # or the multiply-adds would wait for each other


@pytest.mark.parametrize(("name", "mr", "nr"), [("avx2", 6, 16), ("avx512", 6, 64), ("neon", 6, 16), ("sve256", 6, 32)])
def test_the_tile_of_a_large_sgemm(name, mr, nr):
    tile = chosen(ISAS[name], 1024, 1024, 1024).tile
    assert (tile.mr, tile.nr) == (mr, nr)


@each_target
def test_panels_waste_less_than_a_vector_each(target):
    for n in range(1, 200, 7):
        tile = chosen(target, 4, n, 8).tile
        panels = -(-n // tile.nr)
        assert panels * tile.nr - n < panels * tile.lanes


@pytest.mark.parametrize(
    ("sizes", "options", "a_source", "b_sources"),
    [
        ((512, 512, 512), {"is_constant": True}, "contiguous", ("prepacked",)),
        ((512, 512, 512), {}, "contiguous", ("packed",)),
        ((2, 512, 512), {}, "contiguous", ("in place",)),  # too few tiles to repay packing
        ((512, 32, 32), {}, "contiguous", ("in place",)),  # B stays in the cache
        ((2, 512, 512), {"transposed": "b"}, "contiguous", ("packed",)),
        ((512, 512, 512), {"transposed": "a"}, "packed", ("packed",)),
        ((512, 64, 512), {"transposed": "a"}, "strided", ("in place",)),  # each is as good as its copy
        ((512, 1024, 16), {}, "contiguous", ("packed",)),  # its rows would fall into few of the cache's sets
        ((variable(Symbol("m")), 512, 512), {}, "contiguous", ("in place", "packed")),
    ],
)
def test_which_operands_are_packed(sizes, options, a_source, b_sources):
    schedule = chosen(AVX512, *sizes, **options)
    assert (schedule.a_source, schedule.b_sources) == (a_source, b_sources)


def test_a_run_time_m_picks_what_a_known_one_would():
    general = chosen(AVX512, variable(Symbol("m")), 512, 512)
    for m in 1, 18, 19, 500:
        is_beyond = general.unpacked.is_exceeded(1, -(-m // general.tile.mr), 512 * 512)
        assert (general.b_sources[is_beyond],) == chosen(AVX512, m, 512, 512).b_sources


def test_the_given_caches_count():
    small, large = (chosen(AVX512, 512, 128, 512, caches=Caches(l2=l2)) for l2 in (1 << 19, 1 << 20))
    assert (small.b_sources, large.b_sources) == (("packed",), ("in place",))
    small, large = (chosen(AVX512, 512, 512, 256, caches=Caches(l2=l2), is_constant=True) for l2 in (1 << 19, 1 << 21))
    assert small.prefetches_b and not large.prefetches_b


@each_target
def test_the_caches_decide_no_numerics(target):
    for dot, n in itertools.product((FMA, *target.dots), (2, 300)):
        kernel = gemm(target, 64, n, 512, dot)
        assert len({choose(kernel, target, Caches(l1, 16 * l1)).numerics for l1 in (8 << 10, 128 << 10)}) == 1


def test_only_a_sum_taken_term_by_term_is_free_of_kc():
    plain, small_n = (chosen(AVX512, 64, n, 512, is_constant=True).numerics for n in (64, 3))
    on_tiles = chosen(AMX, 64, 64, 512, dot=AMX.dots[0]).numerics
    grouped = choose(four_bit_gemm(AVX512, 1, 128, 512, group=32), AVX512, CACHES).numerics
    assert (plain, plain.depends_on_kc) == (("vector", FMA, 1, None), False)
    assert small_n == ("small-N", FMA, 16, None)
    assert on_tiles == ("matrix unit", AMX.tile_dots[0], 1, None)
    assert grouped == ("vector", FMA, 1, 32)
    assert small_n.depends_on_kc and on_tiles.depends_on_kc and grouped.depends_on_kc


@each_target
def test_four_bit_weights_are_dequantized_in_registers_for_one_tile_and_packed_for_many(target):
    one, many = (choose(four_bit_gemm(target, m, 128, 512, group=32), target, CACHES) for m in (1, 512))
    assert (one.b_layout, one.k_period, one.b_sources, many.b_sources) == ("panels", 8, ("prepacked",), ("packed",))


def test_the_epilogue_runs_in_registers_after_a_short_sum_of_a_large_problem():
    sizes = (1024, 64, 64), (1024, 64, 1024), (6, 64, 64), (1024, 63, 64)
    assert [chosen(AVX512, *each).has_register_epilogue for each in sizes] == [True, False, False, True]


@each_target
def test_there_are_micro_kernels_for_just_the_tiles_of_an_even_split(target):
    for m in 1, 7, 12, 13, 100:
        schedule = choose(kernel := gemm(target, m, 100, 50), target, CACHES)
        tiles = -(-m // schedule.tile.mr)
        expected = {len(range(first, m, tiles)) for first in range(tiles)}  # dealt out like cards
        [(_, table)] = emit(kernel, schedule, Fields()).values()
        singles = table[:: len(MicroKernels._fields)]
        assert {rows for rows, code in enumerate(singles, 1) if code and code.rows == rows} == expected
        assert set(schedule.tile_rows) == expected


def test_a_schedule_is_a_value_that_prints():
    schedule, again = (chosen(AVX512, 1024, 64, 64, is_constant=True) for _ in range(2))
    assert {schedule} == {again} != {chosen(ISAS["avx512_vnni"], 1024, 64, 64, is_constant=True)}
    with pytest.raises(dataclasses.FrozenInstanceError):
        schedule.unroll = 1
    words = "6x64 vector micro-kernel, f32 x f32 -> f32, unroll 4, A contiguous, B prepacked, in-register epilogue"
    assert str(schedule) == words
    assert "RegisterTile(mr=6, vectors=4, lanes=16)" in repr(schedule)
