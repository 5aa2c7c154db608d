"""MC, NC and KC, and the args that carry them. Nothing is compiled."""

import random
import types

import pytest

from tests.unit.cpu.gemms import CACHES, FMA, four_bit_gemm, gemm
from tilewright.core.dims import Symbol, variable
from tilewright.cpu.codegen import jit
from tilewright.cpu.gemm.blocking import Problem, TuningParams, bind
from tilewright.cpu.gemm.driver import PACKED_A_AT, TILES_AT, Header, RegionHeader
from tilewright.cpu.gemm.launch import ContractLaunch
from tilewright.cpu.gemm.schedule import STRIDED_KC, choose
from tilewright.cpu.target.host import Caches
from tilewright.cpu.target.isa import ISAS
from tilewright.cpu.tuning import CANDIDATES
from tilewright.engine.memory_plan import ABSOLUTE

MODEL, ROWS = TuningParams(), Symbol("m")
each_target = pytest.mark.parametrize("target", ISAS.values(), ids=ISAS)


def drawn(target, count=25):
    """Schedules, and problems from one tile to thousands."""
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
        schedule = choose(kernel, target, caches)
        tiles, panels = -(-m // schedule.tile.mr), -(-n // schedule.tile.nr)
        yield schedule, Problem(draw.choice((1, 1, 12)), tiles, panels, k, *schedule.b_sources, 136)


def blocks(count, parts):
    """As the driver shares them out."""
    return [count * (part + 1) // parts - count * part // parts for part in range(parts)]


@each_target
def test_the_blocks_cover_the_problem_and_none_is_empty(target):
    for schedule, problem in drawn(target):
        for threads in 1, 7:
            found, tile = bind(schedule, problem, threads, MODEL), schedule.tile
            tiles, panels = blocks(problem.tiles, found.m_blocks), blocks(problem.panels, found.n_blocks)
            assert min(tiles) > 0 and min(panels) > 0
            assert (found.mc, found.nc) == (max(tiles) * tile.mr, max(panels) * tile.nr)
            assert found.kc > 0 and found.kc % schedule.k_period == 0  # no block begins within a word of B


@each_target
def test_a_block_that_is_used_again_fits_the_l2_cache(target):
    for schedule, problem in drawn(target):
        found = bind(schedule, problem, 2, MODEL)
        if problem.tiles > 2:
            assert found.kc * found.nc * schedule.step_bytes <= schedule.caches.l2 * 3 // 4
        if schedule.a_source != "contiguous":
            assert found.kc <= STRIDED_KC  # packed A has room for no more


@each_target
def test_kc_does_not_depend_on_the_threads(target):
    for schedule, problem in drawn(target, 10):
        settings = (1, MODEL), (2, MODEL), (48, MODEL), (2, TuningParams(task_factor=4))
        assert len({bind(schedule, problem, *setting).kc for setting in settings}) == 1


@pytest.mark.parametrize("threads", [2, 3, 16, 56])
def test_a_large_problem_keeps_every_thread_busy(threads):
    target = ISAS["avx512"]
    schedule = choose(gemm(target, 2048, 2048, 2048, is_constant=True), target, CACHES)
    found = bind(schedule, Problem(1, 342, 32, 2048, "prepacked", 136), threads, MODEL)
    tasks = found.m_blocks * found.n_blocks
    assert tasks / threads / -(-tasks // threads) > 0.9


@each_target
def test_the_args_hold_every_row_and_keep_the_scratch_memory_apart(target, monkeypatch):
    monkeypatch.setattr(jit, "load", lambda code: types.SimpleNamespace(address=1))
    kernel = gemm(target, variable(ROWS), 3000, 5000)
    launch, places = ContractLaunch(kernel, target), dict.fromkeys(kernel.buffers(), (ABSOLUTE, 0))
    mr, nr = launch.schedule.tile.mr, launch.schedule.tile.nr
    assert launch.call({ROWS: 0}, places, 2).tasks == 0
    for m, tuning in [(1, MODEL), (20_000, MODEL), *((500, candidate) for candidate in CANDIDATES)]:
        launch.tuning = tuning
        _, tasks, args, *_ = launch.call({ROWS: m}, places, 2)
        header = Header(*args[: len(Header._fields)])
        region = RegionHeader(*args[header.regions_at // 8 :][: len(RegionHeader._fields)])
        assert (tasks, region.rows, region.tiles) == (header.m_blocks * header.n_blocks, m, -(-m // mr))
        assert args[region.segments_at // 8 : region.segments_end // 8] == [0, 0, 5000]
        tiles, panels = max(blocks(header.tiles, header.m_blocks)), max(blocks(header.panels, header.n_blocks))
        assert header.packed_b_at >= TILES_AT + tiles * launch.codes[0].tile_info_bytes
        assert header.c_at - header.packed_b_at >= (m > 1) * panels * header.kc * nr * 4
        assert header.c_step == panels * mr * nr * 4 * (header.kc < 5000)
        assert header.c_at + (tiles - 1) * header.c_step + panels * mr * nr * 4 <= PACKED_A_AT
