"""Schedules and source are made without Triton or a GPU."""

import ast
import functools
import math

import pytest

import tilewright as tw
from tests.unit.gpu.kernels import A100, H100, MI300, attention, kernel_of, matmul
from tilewright.core.dims import evaluate
from tilewright.gpu import nvidia
from tilewright.gpu.code import Descriptor, Facts, Schedule
from tilewright.gpu.launch import generator_for

SHAPES = [(1, 1, 32), (17, 300, 70), (4096, 4096, 4096), (50000, 64, 64)]


def schedules(kernel, target=H100):
    return generator_for(kernel, target).schedules()


def code(kernel, schedule=None, unaligned=()):
    generator = generator_for(kernel, H100)
    return generator.code(schedule or generator.schedules()[0], Facts(unaligned=frozenset(unaligned)))


def test_a_schedule_is_a_frozen_value_that_prints_as_it_is_written():
    first, second = (schedules(matmul(512, 512, 512))[0] for _ in range(2))
    assert {first} == {second} == {eval(repr(first), {"Schedule": Schedule})}
    with pytest.raises(AttributeError):
        first.block_m = 16


@pytest.mark.parametrize("target", [H100, A100, MI300], ids=lambda target: target.name)
@pytest.mark.parametrize("dtype, size", [("s8", 1), ("bf16", 2), ("f32", 4)])
def test_every_gemm_schedule_fits_the_hardware(target, dtype, size):
    for m, n, k in SHAPES:
        for schedule in schedules(matmul(m, n, k, dtype, target), target):
            block_m, block_n, block_k, warps, stages, tma, persistent = schedule
            assert all(block >= 16 and block.bit_count() == 1 for block in (block_m, block_n, block_k)), schedule
            assert block_m < max(2 * m, 17) and block_n < max(2 * n, 17), schedule
            assert stages == 1 or stages * (block_m + block_n) * block_k * size <= target.shared_bytes, schedule
            assert block_m * block_n <= 128 * 32 * warps, "accumulators take at most 128 of a thread's registers"
            assert (not tma or target is H100) and persistent in (0, target.processors), schedule


def test_a_large_gemm_gets_large_tiles_and_a_small_one_many():
    large, small = (schedules(matmul(size, size, size))[0] for size in (8192, 512))
    assert large.block_m * large.block_n == 128 * 256 and large.tma
    assert (512 // small.block_m) * (512 // small.block_n) >= H100.processors // 4 and not small.tma


@pytest.mark.parametrize("m, n, k", SHAPES)
def test_a_gemms_programs_cover_its_result(m, n, k):
    for schedule in schedules(kernel := matmul(m, n, k)):
        tiles = math.ceil(m / schedule.block_m) * math.ceil(n / schedule.block_n)
        assert evaluate(code(kernel, schedule).programs) == min(tiles, schedule.persistent or tiles), schedule


def test_the_source_follows_a_schedule_that_is_forced():
    source = code(matmul(256, 256, 256), Schedule(32, 64, 16, warps=2, stages=5)).source
    ast.parse(source.text)
    assert (source.warps, source.stages) == (2, 5)
    assert all(f"tl.arange(0, {block})" in source.text for block in (32, 64, 16))


def test_only_aligned_operands_get_descriptors():
    kernel, schedule = matmul(256, 256, 256), Schedule(64, 64, 64, tma=True)
    for unaligned, count in ([], 3), ([kernel.a.buffer], 2):
        arguments = code(kernel, schedule, unaligned).arguments
        assert sum(isinstance(argument, Descriptor) for argument in arguments) == count


@pytest.mark.parametrize("head_dim, block_k", [(5, 16), (80, 128), (256, 256), (600, 256)])
def test_attention_holds_the_whole_head_dim_up_to_a_limit(head_dim, block_k):
    [schedule] = schedules(kernel := attention(1024, 1024, head_dim))
    assert schedule.block_k == block_k
    assert evaluate(code(kernel).programs) % math.ceil(head_dim / block_k) == 0


def test_few_queries_share_a_block_with_the_heads_that_have_the_same_keys():
    assert evaluate(code(attention(3, 1024)).programs) == 2
    assert evaluate(code(attention(128, 1024)).programs) == 8 * 128 // 64


def test_unaligned_keys_stay_clear_of_the_assemblers_fault():
    kernel = attention(128, 1024)
    assert evaluate(code(kernel, unaligned=kernel.buffers()).programs) == 8 * 128 // nvidia.SAFE_BLOCK_M


@pytest.mark.parametrize("columns", [100, 4096, 16384])
def test_a_row_of_softmax_is_loaded_once(columns):
    kernel = kernel_of("reduce", tw.softmax, tw.Desc((1000, columns), "f32"))
    assert schedules(kernel)[0].block_n >= columns and code(kernel).source.text.count("tl.load") == 1


def test_a_transposition_has_long_runs_in_both_layouts():
    transposed = functools.partial(tw.reorder, desc=tw.Desc((4096, 4096), "f32", "ba"))
    [schedule] = schedules(kernel_of("map", transposed, tw.Desc((4096, 4096), "f32")))
    assert min(schedule.block_m, schedule.block_n) >= 32
