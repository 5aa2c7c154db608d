"""Attention's schedules, for every ISA. No kernel is compiled."""

import functools
import itertools

import pytest

import tilewright as tw
from tests.support import f32
from tests.unit.cpu.binders import Launched
from tests.unit.primitives.plans import lowered
from tilewright.cpu.attention.schedule import MOST_KEYS, ForwardSchedule, with_split_kv
from tilewright.cpu.codegen.args import LOCAL_BYTES, Fields
from tilewright.cpu.target.host import Caches
from tilewright.cpu.target.isa import ISAS
from tilewright.kernels.attention import Attention, AttentionBackward

AVX2, CACHES = ISAS["avx2"], Caches()
every_isa = pytest.mark.parametrize("isa", ISAS.values(), ids=ISAS)


@functools.cache
def kernel_of(queries, keys, head_dim=64, batches=1, kind=Attention):
    def gradients(*operands):
        result, backward = tw.vjp(tw.attention, *operands)
        return backward(result)

    operands = (f32(batches, 1, tokens, head_dim) for tokens in (queries, keys, keys))
    plan = lowered(tw.attention if kind is Attention else gradients, *operands)
    [found] = (kernel for kernel in plan.kernels if isinstance(kernel, kind))
    return found


@every_isa
def test_few_rows_read_keys_in_place_and_many_have_a_micro_kernel_for_each_height(isa):
    few, many = (ForwardSchedule.choose(kernel_of(queries, 300), isa, CACHES) for queries in (2, 101))
    assert few.numerics.is_direct and not few.tile_rows and few.gemms[0].tile.mr == 2
    [mr] = {gemm.tile.mr for gemm in many.gemms}
    assert not many.numerics.is_direct and {*many.tile_rows} == {min(mr, 101 - top) for top in range(0, 101, mr)}
    assert all((gemm.tile.mr + 1) * gemm.tile.vectors < isa.registers for gemm in many.gemms)


@every_isa
def test_threads_change_no_block_of_keys_and_everything_fits(isa):
    for queries, keys, head_dim in (700, 5000, 64), (3, 40, 7), (2000, 600, 1024):
        for kind in Attention, AttentionBackward:
            problem = Launched(kernel_of(queries, keys, head_dim, 1, kind), isa)
            schedule, headers = problem.schedule, [problem.bind({}, threads).header for threads in (1, 2, 7)]
            [key_block] = {header.key_block for header in headers}
            assert key_block % schedule.gemms[0].tile.nr == 0 and key_block <= MOST_KEYS
            assert all(header[-1] < LOCAL_BYTES for header in headers)


def test_a_larger_cache_takes_more_keys_at_once_and_the_numerics_say_so():
    small, large = (Launched(kernel_of(700, 5000), AVX2, Caches(l2=n)) for n in (1 << 17, 1 << 21))
    assert small.bind({}, 1).header.key_block < large.bind({}, 1).header.key_block
    assert small.schedule.numerics != large.schedule.numerics


def test_the_gradient_takes_whole_batches_where_they_share_out_evenly():
    for batches, threads in itertools.product((1, 8), (1, 4)):
        kernel = kernel_of(700, 1500, 64, batches, AttentionBackward)
        header, tasks, *_ = Launched(kernel, AVX2).bind({}, threads)
        assert (header.key_tasks == 0) == (batches >= threads) and tasks >= threads
        assert header.row_tasks * header.task_rows >= 700
        assert header.key_tasks == 0 or header.key_tasks * header.key_block >= 1500


def test_a_schedule_is_a_value_and_new_lengths_need_no_new_code():
    first, again, longer = (ForwardSchedule.choose(kernel_of(60, keys), AVX2, CACHES) for keys in (99, 99, 4000))
    assert len({first, again}) == 1 and "is_direct=False" in str(first)
    assert first.emit(Fields()) == longer.emit(Fields())


@pytest.mark.parametrize(
    "queries, keys, batches, expected",
    [
        (1, 4096, 1, "attention reduce"),
        (1, 100, 1, "attention"),
        (1, 4096, 64, "attention"),
        (500, 4096, 1, "attention"),
        ("queries", "keys", 1, "attention attention reduce"),
    ],
)
def test_split_kv_is_for_few_rows_with_many_keys(queries, keys, batches, expected):
    assert [kernel.name for kernel in with_split_kv(kernel_of(queries, keys, 64, batches))] == expected.split()
