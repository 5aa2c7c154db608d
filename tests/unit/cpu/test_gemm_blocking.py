"""MC, NC and KC, and the args that carry them."""

import random

import pytest

from tests.unit.cpu.binders import Launched
from tests.unit.cpu.gemms import CACHES, FMA, four_bit_gemm, gemm
from tilewright.core.dims import Symbol, variable
from tilewright.cpu.gemm.blocking import TuningParams
from tilewright.cpu.gemm.driver import PACKED_A_AT, TILES_AT
from tilewright.cpu.gemm.schedule import STRIDED_KC
from tilewright.cpu.target.host import Caches
from tilewright.cpu.target.isa import ISAS
from tilewright.cpu.tuning import CANDIDATES

MODEL, ROWS = TuningParams(), Symbol("m")
each_target = pytest.mark.parametrize("target", ISAS.values(), ids=ISAS)


def drawn(target, count=25):
    """Problems from one tile to thousands, each with its M and N."""
    draw = random.Random(target.name)
    for _ in range(count):
        m, n, k = (round(2 ** draw.uniform(0, 14)) for _ in range(3))
        dot, caches = draw.choice((FMA, *target.dots)), Caches(32 << 10, draw.choice((256 << 10, 1 << 20, 4 << 20)))
        if draw.random() < 0.2:
            kernel = four_bit_gemm(target, m, n, k := 32 * (k // 32 + 1), group=32)
        else:
            kernel = gemm(
                target, m, n, k * dot.k_pack, dot, draw.random() < 0.5, draw.choice(("", "a", "b")) * (dot is FMA)
            )
        yield Launched(kernel, target, caches), m, n


def blocks(count, parts):
    """As the driver shares them out."""
    return [count * (part + 1) // parts - count * part // parts for part in range(parts)]


@each_target
def test_the_blocks_cover_the_problem_and_one_that_is_used_again_fits_the_l2_cache(target):
    for problem, m, n in drawn(target):
        for threads in 1, 2, 7:
            header, schedule, tile = problem.bind({}, threads).header, problem.schedule, problem.schedule.tile
            assert (header.tiles, header.panels) == (-(-m // tile.mr), -(-n // tile.nr))
            tiles, panels = blocks(header.tiles, header.m_blocks), blocks(header.panels, header.n_blocks)
            assert min(tiles) > 0 and min(panels) > 0
            assert header.kc > 0 and header.kc % schedule.k_period == 0  # no block begins within a word of B
            if header.tiles > 2:
                assert header.kc * max(panels) * tile.nr * schedule.step_bytes <= schedule.caches.l2 * 3 // 4
            if schedule.a_source != "contiguous":
                assert header.kc <= STRIDED_KC  # packed A has room for no more


@each_target
def test_kc_does_not_depend_on_the_threads(target):
    for problem, _, _ in drawn(target, 10):
        found = set()
        for threads, problem.launch.tuning in (1, MODEL), (2, MODEL), (48, MODEL), (2, TuningParams(task_factor=4)):
            found.add(problem.bind({}, threads).header.kc)
        assert len(found) == 1


@pytest.mark.parametrize("threads", [2, 3, 16, 56])
def test_a_large_problem_keeps_every_thread_busy(threads):
    target = ISAS["avx512"]
    tasks = Launched(gemm(target, 2048, 2048, 2048, is_constant=True), target, CACHES).bind({}, threads).tasks
    assert tasks / threads / -(-tasks // threads) > 0.9


@each_target
def test_the_args_hold_every_row_and_keep_the_scratch_memory_apart(target):
    problem = Launched(gemm(target, variable(ROWS), 3000, 5000), target, CACHES)
    launch, mr, nr = problem.launch, problem.schedule.tile.mr, problem.schedule.tile.nr
    assert problem.bind({ROWS: 0}, 2) is None
    for m, launch.tuning in [(1, MODEL), (20_000, MODEL), *((500, candidate) for candidate in CANDIDATES)]:
        header, tasks, *_ = found = problem.bind({ROWS: m}, 2)
        [(region, _, segments)] = found.regions(launch.codes[0].m_axes)
        assert (tasks, region.rows, region.tiles) == (header.m_blocks * header.n_blocks, m, -(-m // mr))
        assert segments == [(0, 0, 5000)]
        tiles, panels = max(blocks(header.tiles, header.m_blocks)), max(blocks(header.panels, header.n_blocks))
        assert header.packed_b_at >= TILES_AT + tiles * launch.codes[0].tile_info_bytes
        assert header.c_at - header.packed_b_at >= (m > 1) * panels * header.kc * nr * 4
        assert header.c_step == panels * mr * nr * 4 * (header.kc < 5000)
        assert header.c_at + (tiles - 1) * header.c_step + panels * mr * nr * 4 <= PACKED_A_AT
