"""The modes, stochastic rounding and dropout."""

import pickle

import numpy as np
import pytest

import tilewright as tw
from tests.support import (
    assert_same,
    channels_last,
    every_value,
    f32,
    in_new_process,
    integers,
    no_new_code,
    reference,
    refused,
    threads,
)
from tilewright.core.dtypes import BF16
from tilewright.cpu.target.isa import ISAS
from tilewright.reference.stochastic import philox

JUST_OVER_ONE = np.full((8, 32), 1 + 2.0**-12, np.float32)  # which bf16 cannot hold


def product_in(**keywords):
    return float(tw.matmul(JUST_OVER_ONE, np.ones((32, 16), np.float32), **keywords)[0, 0])


def print_products():
    print(product_in() == product_in(fpmath="bf16"), product_in(fpmath="strict"))


@pytest.mark.parametrize("mode", ["strict", "tf32", "bf16", "f16", "any"])
@pytest.mark.cpu
def test_fpmath_narrows_only_where_it_is_allowed_and_quicker(mode, isa):
    has_bf16 = any(dot.a is BF16 for dot in ISAS[isa].dots)
    assert product_in(fpmath=mode) == (32 if mode in ("bf16", "any") and has_bf16 else 32 + 2.0**-7)


def test_the_environment_sets_the_default_fpmath():
    assert in_new_process(print_products, ONEDNN_DEFAULT_FPMATH_MODE="BF16") == f"True {32 + 2.0**-7}"


@pytest.mark.parametrize("mode", ["strict", "relaxed", "any", "f32", "f16", "s32"])
def test_no_accumulation_mode_costs_precision(mode):
    assert product_in(accumulation=mode) == 32 + 2.0**-7


def stochastic(dtype, seed=7):
    return lambda x: tw.reorder(x, dtype=dtype, rounding="stochastic", seed=seed)


LOW_PRECISION = ["bf16", "f16", "f8_e5m2", "f8_e4m3", "f4_e2m1", "e8m0", "s8", "u8", "s4", "u4"]


@pytest.mark.parametrize("name", LOW_PRECISION)
def test_stochastic_rounding_is_unbiased_among_subnormals_too(name):
    grid, count = every_value(name), 40_000
    zero = np.searchsorted(grid, 0)
    for place, fraction in (zero, 0.3), (zero + 1, 1 / 512), (0, 0.5), (len(grid) - 2, 0.875), (len(grid) // 3, 0.1):
        low, high = grid[place : place + 2]
        x = np.full(count, low + fraction * (high - low), np.float32)
        result = np.asarray(stochastic(name)(x)).astype(float)
        assert set(result) == {low, high}
        assert abs((result == high).mean() - fraction) < 5 * np.sqrt(fraction * (1 - fraction) / count)


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("name", LOW_PRECISION)
def test_stochastic_rounding_keeps_what_the_type_holds_and_matches_the_reference(name):
    grid = every_value(name)
    assert_same(np.asarray(stochastic(name)(np.float32(grid))).astype(float), grid)
    between = grid[:-1] + np.random.default_rng(0).random(len(grid) - 1) * np.diff(grid)
    for x in np.float32([*between, np.inf, -np.inf, np.nan, 3.4e38]), between:
        result, expected = stochastic(name)(x), reference(stochastic(name), x)
        assert_same(np.asarray(result).astype(float), np.asarray(expected).astype(float))


@pytest.mark.parametrize(
    ("x", "name", "low", "high"),
    [(1 + 2.0**-25, "f32", 1, 1 + 2.0**-23), (np.int32(257), "bf16", 256, 258), (-1e9 - 0.5, "s32", -1e9 - 1, -1e9)],
)
def test_stochastic_rounding_from_wide_types(x, name, low, high):
    x = np.full(1000, x)
    assert set(stochastic(name)(x).astype(float)) == {low, high}
    assert_same(stochastic(name)(x), reference(stochastic(name), x))


@pytest.mark.parametrize(
    "keywords", [{"dtype": "s8", "rounding": "stochastic", "seed": 3}, {"dropout": tw.Dropout(0.5, 3)}], ids=str
)
def test_random_numbers_depend_on_neither_layout_nor_threads(keywords):
    x = integers(3, 20, 30, 31) / 8
    expected = reference(lambda x: tw.relu(x, **keywords), x)
    blocked = tw.reorder(x, f32(*x.shape, layout="aBcd8b"))
    for count, src in (1, x), (3, x), (2, channels_last(x)), (2, np.asfortranarray(x)), (2, blocked):
        with threads(count):
            assert_same(tw.relu(src, **keywords), expected)


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("layout", [np.asarray, channels_last])
@pytest.mark.parametrize(
    "operation",
    [
        lambda x, **keywords: tw.matmul(x, integers(7, 19), **keywords),
        lambda x, **keywords: tw.conv(x, integers(18, 5, 3, 3), padding=1, **keywords),
        lambda x, **keywords: tw.conv(x, integers(3, 5, 1, 1), **keywords),
        lambda x, **keywords: tw.pool(x, "max", 2, **keywords),
    ],
    ids=["matmul", "conv", "pointwise_conv", "pool"],
)
def test_every_kind_of_kernel_rounds_stochastically(operation, layout):
    def layer(x):
        return operation(x, dtype="s8", dst_scale=8.0, rounding="stochastic", seed=-5).values

    x = layout(integers(2, 5, 16, 7))
    assert_same(layer(x), reference(layer, x))


def test_the_references_philox_gives_the_published_answers():
    assert [*philox(0, 0, 0)] == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    assert [*philox(-1, -1, -1)] == [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]
    pi = philox(0x85A308D3243F6A88 - 2**64, 0x0370734413198A2E, 0x299F31D0A4093822)
    assert [*pi] == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]


DROPPING = {
    "matmul": lambda x, **keywords: tw.matmul(x, integers(37, 37), integers(37), **keywords),
    "eltwise": lambda x, **keywords: tw.eltwise(x, "abs", **keywords),
    "softmax": lambda x, **keywords: tw.softmax(tw.binary(x, 0, "mul"), 1, **keywords),
}


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("operation", DROPPING.values(), ids=DROPPING)
@pytest.mark.parametrize(
    "new_mask",
    [
        lambda shape: np.full(shape, 9, np.uint8),
        lambda shape: np.ones(shape, bool, order="F"),
        lambda shape: tw.Memory(tw.Desc(shape, "u8", "aBc3b")),
    ],
    ids=["u8", "transposed_bool", "blocked"],
)
def test_dropout_comes_before_the_post_ops_and_fills_its_mask(operation, new_mask):
    def layer(x, mask):
        return operation(x, dropout=tw.Dropout(0.75, -(1 << 40), 1 << 35, mask), post=[tw.post.binary(1, "add")])

    x = integers(3, 8, 37)
    mask, expected_mask = new_mask(x.shape), new_mask(x.shape)
    result = layer(x, mask)
    assert_same(result, reference(layer, x, expected_mask))
    assert_same(mask, expected_mask)
    assert_same(result, operation(x) * np.asarray(mask) * 4 + 1)


def mask_of(*settings):
    mask = np.empty(100_000, bool)
    tw.relu(np.ones(mask.shape, np.float32), dropout=tw.Dropout(*settings, mask=mask))
    return mask


def test_each_seed_offset_and_neighbour_draws_anew():
    mask = mask_of(0.25, 1)
    assert abs(mask.mean() - 0.75) < 0.01
    for other in mask_of(0.25, 2), mask_of(0.25, 1, 1), np.roll(mask, 1):
        assert abs((mask & other).mean() - 0.75**2) < 0.01
    assert_same(mask_of(np.array(0.25), np.int32(1), np.array(0)), mask)


def test_dropping_nothing_and_everything():
    x = np.float32([1, np.inf, np.nan])
    assert_same(tw.relu(x, dropout=tw.Dropout(0, 1)), x)
    assert_same(tw.relu(x, dropout=tw.Dropout(1, 1)), np.zeros_like(x))


def test_new_seeds_and_sizes_compile_nothing_and_survive_pickling():
    def layer(x, mask, p, seed, offset):
        dropout = tw.Dropout(p, seed, offset, mask)
        return tw.matmul(x, integers(5, 9) / 8, dropout=dropout, dtype="s8", rounding="stochastic", seed=seed)

    program = tw.compile(layer, f32("n", 5), tw.Desc(("n", 9), "u8"), 0.5, 0, 0)
    assert program.kernels[-1].ops == ("matmul", "dropout")
    program = pickle.loads(pickle.dumps(program))
    for rows, *settings in (7, 0.5, 1, 2), (7, 0.75, -3, 0):
        x, masks = integers(rows, 5), np.zeros((2, rows, 9), np.uint8)
        expected = reference(layer, x, masks[1], *settings)
        assert_same(program(x, masks[0], *settings), expected)
        assert_same(*masks)
    tw.relu(x, dropout=tw.Dropout(0.5, 1))
    with no_new_code():
        assert tw.relu(x, dropout=tw.Dropout(0.1, 2, 3)).shape == x.shape
        assert program(x, masks[0], 0.1, 2, 3).shape == (7, 9)


def test_a_mask_is_filled_though_the_result_is_unused_and_later_steps_read_it():
    def function(mask):
        tw.relu(integers(40), dropout=tw.Dropout(0.5, 1, mask=mask[1]))
        return mask * 2

    mask = np.full((2, 40), 3, np.uint8)
    assert_same(tw.compile(function, mask)(mask), mask * 2)
    assert_same(mask, np.uint8([np.full(40, 3), mask_of(0.5, 1)[:40]]))


@pytest.mark.parametrize(
    "layer",
    [
        lambda x, dropout: tw.matmul(x, x, dropout=dropout),
        lambda x, dropout: tw.relu(x.T, dropout=dropout, post=[tw.post.binary(x, "add")]),
    ],
)
def test_a_mask_may_be_an_operand_too(layer):
    def function(x):
        return layer(x, tw.Dropout(0.5, 1, mask=x))

    x, twin = (np.int8(integers(70, 70)) for _ in range(2))
    assert_same(function(x), reference(function, twin))
    assert_same(x, twin)


def test_a_mask_must_be_writable_and_apart_from_out():
    x, mask = np.ones(8, np.uint8), np.ones(8, np.uint8)
    with refused("eltwise: dropout.mask: expected an input"):
        tw.compile(lambda x: tw.relu(x, dropout=tw.Dropout(0.5, 1, mask=mask)), x)
    with refused("eltwise: dropout.mask: expected an array that can be written"):
        tw.relu(x, dropout=tw.Dropout(0.5, 1, mask=np.frombuffer(bytes(8), np.uint8)))
    with pytest.raises(tw.InvalidArgument, match="of its own"):
        tw.relu(x, dropout=tw.Dropout(0.5, 1, mask=mask), out=mask)
    with pytest.raises(tw.InvalidArgument, match="of its own"):
        tw.relu(x, dropout=tw.Dropout(0.5, 1, mask=mask[::-1]), out=mask)
