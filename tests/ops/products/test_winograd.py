"""Convolution by Winograd's method, against the reference's direct sums."""

import random

import numpy as np
import pytest

import tilewright as tw
from tests.support import assert_same, channels_last, f32, integers, reference, threads
from tests.support.layouts import against_fence
from tilewright.primitives.conv import winograd_tiles


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def assert_near(got, expected):
    for ours, right in zip(got, expected, strict=True) if isinstance(got, tuple) else [(got, expected)]:
        np.testing.assert_allclose(np.asarray(ours), right, 0, 2e-5 * np.abs(right).max(), strict=True)


def fenced(array, side):
    return np.moveaxis(against_fence(np.moveaxis(array, 1, -1), side), -1, 1)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(winograd_tiles, "BLOCK_ELEMENTS", 0)
    monkeypatch.setattr(winograd_tiles, "LEAST_TILES", 12)


@pytest.mark.parametrize("number", range(8))
def test_random_problems_and_their_data_gradients(number, isa, small_blocks):
    draw = random.Random(number)
    images, inputs, outputs = draw.randint(1, 5), draw.choice([3, 16]), draw.choice([5, 32])
    shape, padding = (draw.randint(3, 18), draw.randint(3, 9)), [(draw.randint(0, 3), draw.randint(0, 2)) for _ in "hw"]
    x, w, bias = normal(images, inputs, *shape), normal(outputs, inputs, 3, 3), normal(outputs)
    other = normal(*tw.conv(x, w, padding=padding, algorithm="direct").shape)
    x, other = (fenced(a, draw.choice(["start", "end"])) if number % 4 else a for a in (x, other))

    def step(x, other):
        y, backward = tw.vjp(lambda x: tw.conv(x, w, bias, padding=padding, algorithm="winograd"), x)
        return tw.relu(y + other), *backward(other)

    program = tw.compile(step, x, other)
    assert program.explain().count("Winograd F(") == 2
    assert_near(program(x, other), reference(step, x, other))


def test_run_time_sizes_and_a_sum_into_out(small_blocks):
    def layer(x, out):
        return tw.conv(x, normal(16, 16, 3, 3), padding=1, algorithm="winograd", post=[tw.post.sum()], out=out)

    program = tw.compile(layer, *[f32("n", 16, "h", "w", layout="nhwc")] * 2)
    for n, h, w in (2, 21, 6), (1, 1, 1), (0, 4, 4):
        x, out = fenced(normal(n, 16, h, w), "end"), fenced(-normal(n, 16, h, w), "end")
        expected = reference(layer, x, out.copy())
        np.testing.assert_allclose(program(x, out), expected, 0, 2e-5 * np.abs(expected).max(initial=0))


def test_the_error_on_a_deep_layer_and_the_same_bits_for_any_number_of_threads():
    x, w = channels_last(abs(normal(2, 256, 14, 14))), normal(64, 256, 3, 3)
    program, results = tw.compile(lambda x: tw.conv(x, w, padding=1), x), []
    for count in 1, 3, 16:
        with threads(count):
            results.append(program(x))
    assert "Winograd F(4x4" in program.explain()
    assert_near(results[0], reference(lambda x: tw.conv(x, w, padding=1), x))
    assert_same(results[1:], [results[0]] * 2)


@pytest.mark.parametrize(
    "channels, keywords", [(8, {}), (64, {"algorithm": "direct"}), (64, {"stride": 2}), (64, {"dilation": 2})]
)
def test_where_direct_convolution_runs(channels, keywords):
    w = integers(channels, channels, 3, 3)
    assert "Winograd" not in tw.compile(lambda x: tw.conv(x, w, **keywords), f32(1, channels, 28, 28)).explain()


@pytest.mark.parametrize("zeros, is_chosen", [(0.1, True), (0.5, False)])
def test_pruned_weights_run_directly_also_under_a_batch_norm(zeros, is_chosen):
    w, ones = normal(64, 64, 3, 3), np.ones(64, np.float32)
    w *= np.random.default_rng(0).random(w.shape) > zeros
    for after in lambda y: y, lambda y: tw.batch_norm(y, mean=ones, variance=ones):
        program = tw.compile(lambda x, after=after: after(tw.conv(x, w)), f32(1, 64, 30, 30, layout="nhwc"))
        assert ("Winograd" in program.explain()) == is_chosen


def test_writing_over_the_source_stays_right(small_blocks):
    x, w = channels_last(integers(2, 16, 20, 9)), integers(16, 16, 3, 3)
    expected = tw.conv(x, w, padding=1, algorithm="direct")
    assert_near(tw.conv(x, w, padding=1, algorithm="winograd", out=x), expected)


def test_what_follows_it_is_fused():
    w, gain = normal(64, 64, 3, 3), normal(64, 1, 1)
    program = tw.compile(lambda x: tw.relu(x + tw.conv(x, w, padding=1) * gain), f32(8, 64, 56, 56, layout="nhwc"))
    assert [kernel.name for kernel in program.kernels] == ["map", "contract", "map", "reduce", "reduce"]
