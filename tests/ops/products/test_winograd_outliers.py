"""Winograd's method on data that it would spoil: each result is judged by its own window alone."""

import itertools

import numpy as np
import pytest

import tilewright as tw
from tests.support import assert_same, channels_last, f32, threads
from tilewright.primitives.conv import winograd_tiles

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
OUTPUTS = 11


def direct(x, w, padding=1):
    """In f64. A tap in the padding adds nothing, whatever its weight."""
    height, width = (n + 2 * padding - 2 for n in x.shape[2:])
    y = np.zeros((len(x), len(w), height + 4, width + 4))
    for i, j in itertools.product(range(3), repeat=2):
        top, left = padding + 2 - i, padding + 2 - j
        products = np.tensordot(w[:, :, i, j].astype(float), x, (1, 1)).swapaxes(0, 1)
        y[:, :, top : top + x.shape[2], left : left + x.shape[3]] += products
    return y[:, :, 2:-2, 2:-2]


def assert_right_for_its_window(y, x, w, padding=1, name=""):
    exact, sizes = direct(x, w, padding), direct(abs(x), abs(w), padding)
    finite = np.isfinite(exact)
    assert_same(y[~finite], exact[~finite].astype(np.float32))
    wrong = finite & ~(abs(y - exact) <= 1e-4 * sizes)
    assert not wrong.any(), f"{name}: {y[wrong]} for {exact[wrong]}"


def hard_cases(rng, channels, shape):
    """Outliers of every size, beside data and weights whose rounding errors add up, cancel or stand alone."""
    full, filters = (2, channels, *shape), (OUTPUTS, channels, 3, 3)
    normal = rng.standard_normal
    spikes = (rng.random((2, 1, *shape)) < 0.03) * 10 ** rng.uniform(1, 5, (2, 1, *shape))
    signs = np.sign(normal(filters)) * normal((OUTPUTS, 1, 1, 1))
    alike = normal((OUTPUTS, 1, 3, 3)) * np.ones(filters)
    first, ends = (np.isin(range(channels), which)[:, None, None] for which in ([0], [0, channels - 1]))
    halves = np.where(np.arange(channels) < channels / 2, 1, -1)[:, None, None]
    opposed = np.concatenate([signs[:, :-1], -signs[:, :1]], 1)
    yield "equal terms", np.ones(full) + spikes, normal((OUTPUTS, 1, 1, 1)) * np.ones(filters)
    yield "equal channels", np.ones(full) * normal(shape) + spikes, alike
    yield "a filter that sums to 0", np.full(full, 0.7), alike - alike.mean((2, 3), keepdims=True)
    yield "one channel", normal(full) + first * spikes * channels, signs
    yield "all channels", normal(full) + spikes, signs
    yield "positive terms", abs(normal(full)) * (1 + spikes), abs(signs)
    yield "two channels that cancel", normal(full) + ends * spikes * channels, opposed
    yield "halves that cancel", normal(full) + spikes, alike * halves
    yield "halves of equal taps", normal(full) + spikes, signs[:, :1] * halves
    yield "a wide range of elements", np.exp(5 * normal(full)), normal(filters)
    yield "a wide range of pixels", np.exp(3 * normal(shape)) * normal(full), normal(filters)
    yield "a wide range of taps", normal(full), normal(filters) * np.exp(6 * normal((OUTPUTS, 1, 3, 3)))
    yield "a large channel with no weight", normal(full) + spikes + first * 1e9, normal(filters) * ~first
    yield "zeros", normal(full) * (rng.random(shape) < 0.1), normal(filters) * (rng.random(filters) < 0.5)
    yield "tiny", (normal(full) + spikes) * 1e-30, signs
    yield "subnormal", normal(full) * 1e-42, signs * 1e10
    yield "huge", np.sign(normal(full)) * 3e38, signs * 1e-4 / channels
    special = rng.choice([np.nan, np.inf, -np.inf], full)
    yield "special values", np.where(rng.random(full) < 0.02 / channels, special, normal(full)), normal(filters)
    special = rng.choice([np.nan, np.inf, -np.inf], filters)
    yield "special weights", abs(normal(full)), np.where(rng.random(filters) < 0.1 / channels, special, normal(filters))


@pytest.mark.parametrize("size, channels", [(4, 1), (4, 35), (4, 256), (2, 32), (2, 512)])
def test_each_result_is_within_the_bound_of_its_own_window(size, channels, monkeypatch):
    monkeypatch.setattr(winograd_tiles.Tiling, "cost", lambda tiling, *_: tiling.size != size)
    shape = 15, 18
    inputs = f32(2, channels, *shape), f32(OUTPUTS, channels, 3, 3)
    program = tw.compile(lambda x, w: tw.conv(x, w, padding=1, algorithm="winograd"), *inputs)
    assert f"F({size}x{size}" in program.explain()
    for name, x, w in hard_cases(np.random.default_rng(channels), channels, shape):
        x, w = x.astype(np.float32), w.astype(np.float32)
        assert_right_for_its_window(program(x, w), x, w, name=name)


def test_one_pixel_reaches_its_own_windows_alone_by_default(isa):
    w = np.ones((32, 32, 3, 3), np.float32)
    program = tw.compile(lambda x: tw.conv(x, w, padding=1), f32(1, 32, 16, 16))
    assert "Winograd" in program.explain() or isa in ("cuda", "interpreter")
    for value in np.nan, np.inf, 1e8:
        x = np.ones((1, 32, 16, 16), np.float32)
        x[0, :, 1, 1] = value
        y = np.asarray(program(x))
        assert_right_for_its_window(y, x, w)
        assert y[0, 0, 1, 3] == 288


def test_a_gradient_at_run_time_sizes_in_blocks(monkeypatch):
    monkeypatch.setattr(winograd_tiles, "BLOCK_ELEMENTS", 0)
    monkeypatch.setattr(winograd_tiles, "LEAST_TILES", 12)

    def gradient(x, w, diff):
        return tw.vjp(lambda x: tw.conv(x, w, algorithm="winograd"), x)[1](diff[:, :, 2:, 2:])[0]

    images = f32("n", OUTPUTS, "h", "w", layout="nhwc"), f32("n", 16, "h", "w", layout="nhwc")
    program = tw.compile(gradient, images[0], f32(16, OUTPUTS, 3, 3), images[1])
    for shape in (21, 9), (3, 4):
        for name, diff, w in hard_cases(np.random.default_rng(0), 16, shape):
            diff, w = diff.astype(np.float32), w.astype(np.float32)
            flipped = w.transpose(1, 0, 2, 3)[:, :, ::-1, ::-1].copy()
            result = program(np.zeros((2, OUTPUTS, *shape), np.float32), flipped, diff)
            assert_right_for_its_window(result, diff[:, :, 2:, 2:], w, padding=2, name=name)


def test_post_ops_see_the_recomputed_sum_and_what_out_held_on_any_number_of_threads():
    rng = np.random.default_rng(0)
    x, held, w = (rng.standard_normal(s, np.float32) for s in [(2, 16, 9, 10)] * 2 + [(16, 16, 3, 3)])
    x, held, bias = channels_last(x), channels_last(held), w[:, 0, 0, 0]
    x[:, 3, 4, 5] = np.nan, 1e12
    expected = np.maximum(direct(x, w) + bias[:, None, None] + held, 0)
    results = []
    for count in 1, 3:
        with threads(count):
            post = [tw.post.sum(), "relu"]
            results.append(tw.conv(x, w, bias, padding=1, algorithm="winograd", post=post, out=held.copy("K")))
    np.testing.assert_allclose(results[0], expected, 1e-5, 1e-3)
    assert_same(*results)


@pytest.mark.parametrize("channels, side", [(32, 30), (256, 14), (512, 7)])
def test_ordinary_data_is_not_computed_twice(channels, side, monkeypatch):
    """Taking the fallback away changes nothing."""
    rng = np.random.default_rng(0)
    x = channels_last(np.maximum(rng.standard_normal((1, channels, side, side), np.float32), 0))
    w = rng.standard_normal((32, channels, 3, 3), np.float32)
    w[3] = 0

    def result():
        return tw.compile(lambda x: tw.conv(x, w, padding=1, algorithm="winograd"), x)(x)

    with_fallback = result()
    monkeypatch.setattr("tilewright.primitives.conv.winograd_fallback.Direct.recompute", lambda *_: None)
    assert_same(result(), with_fallback)
