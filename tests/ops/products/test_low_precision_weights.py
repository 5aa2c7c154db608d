"""Low-precision weights decoded a word at a time, and sources with a scale for each group of K."""

import numpy as np
import pytest

import tilewright as tw
from tests.support import assert_same, every_value, integers, numpy_type, threads


def quantized(shape, dtype, group, zero_type=None):
    """With every value of its types, and scales that are powers of two, so that all sums are exact."""
    rng = np.random.default_rng([*shape, *group])
    values = rng.choice(every_value(dtype), shape).astype(numpy_type(dtype))
    count = tuple(-(-size // each) for size, each in zip(shape, group))
    zero_point = zero_type and rng.choice(every_value(zero_type), count).astype(numpy_type(zero_type))
    scale = 2 ** rng.integers(0, 2, count).astype(np.float32)

    def spread(part):
        return part.astype(float).repeat(group[0], 0).repeat(group[1], 1)[: shape[0], : shape[1]]

    real = (values.astype(float) - (spread(zero_point) if zero_type else 0)) * spread(scale)
    return tw.Quantized(values, scale, zero_point, group=group), real


WEIGHTS = [("u4", "u4"), ("s4", "s4"), ("u4", None), ("s4", None), ("u4", "u8"), ("s8", None), ("u8", None)]


@pytest.mark.parametrize("dtype, zero_type", [*WEIGHTS[:5], ("f4_e2m1", None)])
def test_bf16_times_nibbles(isa, dtype, zero_type):
    weights, real = quantized((96, 70), dtype, (32, 1), zero_type)
    for rows in 1, 54:
        x = integers(rows, 96).astype(numpy_type("bf16"))
        program = tw.compile(lambda x: tw.matmul(x, weights, dtype="f32"), x)
        assert_same(program(x), (x.astype(float) @ real).astype(np.float32))


@pytest.mark.parametrize(
    "source, dtype, zero_type, group",
    [("bf16", "u4", "u4", 128), ("f16", "s4", "s4", 64), ("f32", "u4", "u8", 32), ("bf16", "u8", "u8", 256)],
)
def test_infinities_and_outliers_meet_the_dequantized_weights(isa, source, dtype, zero_type, group):
    """A weight of 0 makes NaN of an infinity, and leaves nothing of an outlier."""
    weights, real = quantized((256, 40), dtype, (group, 1), zero_type)
    x = integers(5, 256)
    x[0, 3], x[1, 200], x[2, [7, 9]], x[3, 5] = (
        np.inf,
        np.nan,
        (np.inf, -np.inf),
        2.0 ** (15 if source == "f16" else 40),
    )
    x = x.astype(numpy_type(source))
    with np.errstate(invalid="ignore"):
        expected = (x.astype(float)[..., None] * real).sum(1)
    np.testing.assert_allclose(tw.compile(lambda x: tw.matmul(x, weights, dtype="f32"), x)(x), expected, 1e-5)


@pytest.mark.parametrize("dtype, zero_type", WEIGHTS)
def test_a_grouped_source_times_low_precision_weights(isa, dtype, zero_type):
    weights, real = quantized((128, 70), dtype, (64 if zero_type else 128, 1), zero_type)
    for rows in 1, 54:
        x, real_x = quantized((rows, 128), "s8", (1, 32))
        assert_same(tw.compile(lambda x: tw.matmul(x, weights), x)(x), (real_x @ real).astype(np.float32))


@pytest.mark.parametrize(
    "source, source_zero, k, group, weights_group",
    [
        ("u8", None, 96, (1, 48), 32),
        ("u8", "u8", 64, (1, 16), 64),
        ("s4", None, 64, (2, 32), 32),
        ("s8", None, 80, (1, 32), 32),  # the last group is short
        ("s8", None, 64, (1, 32), 8),
    ],
)
def test_other_groupings_with_weights_that_come_at_the_call(isa, source, source_zero, k, group, weights_group):
    x, real_x = quantized((8, k), source, group, source_zero)
    weights, real = quantized((k, 20), "u4", (weights_group, 1), "u4")
    assert_same(tw.matmul(x, weights), (real_x @ real).astype(np.float32))


@pytest.mark.large
def test_a_group_that_spans_blocks_of_k():
    x, real_x = quantized((60, 4608), "s4", (1, 1536))
    weights, real = quantized((4608, 130), "s8", (4608, 1))
    program = tw.compile(lambda x: tw.matmul(x, weights), x)
    for count in 1, 3:
        with threads(count):
            assert_same(program(x), (real_x @ real).astype(np.float32))


def test_batches_of_grouped_sources(isa):
    x, real_x = quantized((12, 64), "s8", (1, 32))
    weights, real = quantized((64, 20), "s8", (32, 1))
    batched = tw.Quantized(x.values.reshape(3, 4, 64), x.scale.reshape(3, 4, 2))
    assert_same(tw.matmul(batched, weights), (real_x @ real).astype(np.float32).reshape(3, 4, 20))
    each = tw.Quantized(np.stack([weights.values] * 3), np.stack([weights.scale * n for n in (1, 2, 4)]))
    expected = (real_x @ real).reshape(3, 4, 20) * np.reshape([1, 2, 4], (3, 1, 1))
    assert_same(tw.matmul(batched, each), expected.astype(np.float32))
    ends = np.array([1, 8, 12])
    expected = (real_x @ real) * np.repeat([1, 2, 4], np.diff([0, *ends]))[:, None]
    assert_same(tw.matmul(x, each, group_ends=ends), expected.astype(np.float32))
