"""`tune=True` on the CPU."""

import numpy as np
import pytest

import tilewright as tw
from tests.support import assert_same, channels_last, f32, threads
from tilewright.cpu import tuning


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def layers(x, w):
    y = tw.conv(x, normal(70, 96, 3, 3), padding=1, stride=2, post=["relu"])
    return y.reshape(y.shape[0], -1) @ w


@pytest.mark.parametrize("choice", range(1, len(tuning.CANDIDATES)))
def test_no_choice_changes_a_result(choice, monkeypatch):
    x, w = channels_last(normal(9, 96, 9, 9)), normal(1750, 130)
    expected = tw.compile(layers, x, w)(x, w)
    monkeypatch.setattr(tuning, "CANDIDATES", [tuning.CANDIDATES[choice]])
    with threads(2 + choice):  # which is part of the key
        program = tw.compile(layers, f32("n", 96, 9, 9, layout="nhwc"), w, tune=True)
        assert_same(program(x[:2], w), expected[:2])
        assert_same(program(x, w), expected)


def test_the_quickest_is_chosen_and_remembered(monkeypatch):
    def timed(executable):
        return [1.0 if launch.tuning == tuning.CANDIDATES[5] else 2.0 for launch in executable.launches.values()]

    for replacement in timed, None:
        monkeypatch.setattr(tuning, "_timed", replacement)
        program = tw.compile(tw.matmul, f32(33, 47), f32(47, 59), tune=True)
        assert program._engine.executable.launches[0].tuning == tuning.CANDIDATES[5]


def test_nothing_runs_at_sizes_that_a_call_would_refuse(monkeypatch):
    def step(cache, x):
        cache[: x.shape[0]] = x @ normal(8, 8)

    monkeypatch.setattr(tuning, "_timed", None)
    cache, x = np.zeros((4, 8), np.float32), normal(3, 8)
    tw.compile(step, cache, f32("n", 8), tune=True)(cache, x)
    assert_same(cache[:3], tw.matmul(x, normal(8, 8)))
