"""Schedules of loop nests and windows, for every ISA. No kernel is compiled."""

import itertools
import math

import pytest

import tilewright as tw
from tests.unit.cpu.binders import Launched
from tests.unit.primitives.plans import lowered
from tilewright.core.dtypes import F32
from tilewright.cpu.codegen.args import Fields
from tilewright.cpu.loops import nest_schedule, window_schedule
from tilewright.cpu.loops.nest import STRIP
from tilewright.cpu.target.host import Caches
from tilewright.cpu.target.isa import ISAS
from tilewright.kernels.formula import Buffer, Term, accumulator, load
from tilewright.kernels.plan import Map, Reduce, Reduction, Store, Window

AVX2 = ISAS["avx2"]


def strided(*strides):
    return load(F32, Buffer(1 << 30), 0, [Term(axis, 1, stride) for axis, stride in enumerate(strides)])


def copy(m, n, transposes=False):
    return Map(sizes=(m, n), stores=(Store(strided(n, 1), strided(1, m) if transposes else strided(n + 3, 1)),))


def summed(results, terms, along_rows):
    term = strided(terms, 1) if along_rows else strided(1, results)
    store = Store(strided(1), accumulator(F32))
    return Reduce(sizes=(results, terms), reduced=1, reductions=(Reduction("sum", term),), stores=(store,))


def choose(kernel, isa=AVX2, **caches):
    return nest_schedule.choose(kernel, isa, Caches(**caches))


@pytest.mark.parametrize("isa", ISAS.values(), ids=ISAS)
def test_vectors_run_along_memory(isa):
    rows, columns = (choose(summed(512, 512, along_rows), isa) for along_rows in (True, False))
    assert rows.numerics.partials == rows.unroll * isa.lanes and not rows.numerics.banded
    assert columns.numerics == (1, True, True) and columns.blocks == "bands"
    assert [choose(copy(512, 512, transposes), isa).blocks for transposes in (False, True)] == ["rows", "squares"]
    assert [choose(copy(3, 100 * isa.lanes + extra), isa).has_tail for extra in (0, 1)] == [False, True]


def test_only_long_sums_are_widened():
    assert [choose(summed(64, terms, True)).numerics.wide_sums for terms in (512, 1 << 20)] == [False, True]
    assert [choose(summed(64, terms, False)).numerics.wide_sums for terms in (8, 512)] == [False, True]


def test_stores_go_past_a_cache_that_they_outgrow_which_changes_no_bit():
    kernel = copy(1024, 1024)  # 8 MB in all
    small, large = choose(kernel, l3=4 << 20), choose(kernel, l3=16 << 20)
    assert small.streams and not large.streams and small.numerics == large.numerics


def test_a_schedule_is_a_value_and_new_sizes_need_no_new_code():
    kernel = summed(40, 512, True)
    assert len({choose(kernel), choose(kernel)}) == 1 and "partials=32" in str(choose(kernel))
    assert choose(kernel).emit(Fields()) == choose(summed(77, 640, True)).emit(Fields())


@pytest.mark.parametrize("make", [copy, summed])
def test_the_blocks_cover_the_loops_and_start_on_whole_vectors(make):
    for m, n, flag, threads in itertools.product((1, 37, 3000), (2, 100, 5000), (False, True), (1, 3)):
        problem = Launched(make(m, n, flag), AVX2)
        schedule, (header, _, cycles, _) = problem.schedule, problem.bind({}, threads)
        *outer, height, width = schedule.kernel.sizes[: schedule.kernel.kept]
        assert header.blocks == math.prod(outer) * len(range(0, height, header.rows)) * header.column_blocks
        assert header.column_blocks == len(range(0, width, header.columns))
        assert schedule.numerics.partials > 1 or header.columns % AVX2.lanes == 0
        assert not schedule.numerics.banded or header.columns <= STRIP
        assert cycles < 1e6 or header.blocks >= threads * header.per_task


def pooling(channels, width, stride):
    desc = tw.Desc((1, channels, 64, width), "f32", "nhwc")
    kernels = lowered(lambda x: tw.pool(x, "max", 3, stride=stride, padding=1), desc).kernels
    return next(kernel for kernel in kernels if isinstance(kernel, Window))


@pytest.mark.parametrize("isa", ISAS.values(), ids=ISAS)
@pytest.mark.parametrize("width, stride", [(29, 1), (56, 2)])
def test_a_window_gives_each_pixel_the_taps_inside_the_row(isa, width, stride):
    problem = Launched(pooling(64, width, stride), isa)
    schedule = problem.schedule
    tiles = [(stretch.taps, tile * stretch.step) for stretch, count in schedule.stretches for tile in range(count)]
    starts = range(-1, width - 1, stride)
    assert [[tap + shift for tap in own] for taps, shift in tiles for own in taps] == [
        [tap for tap in range(3) if 0 <= start + tap < width] for start in starts
    ]
    assert len(schedule.stretches) <= 3  # the two edges, and a loop over the middle
    assert max(len(taps) for taps, _ in tiles) * schedule.vectors <= isa.registers // 2
    header = problem.bind({}, 3).header
    assert header.channels % isa.lanes == 0 and header.channels * header.channel_blocks >= 64


def test_a_small_window_is_left_to_the_loop_nest():
    assert window_schedule.choose(pooling(2, 8, 1), AVX2) is None
