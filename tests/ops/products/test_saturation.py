"""Products of bytes stay exact where the instruction for them saturates, whichever way its pairs are kept from that."""

import itertools
import math

import numpy as np
import pytest

import tilewright as tw
from tests.support import assert_same, channels_last, reference
from tilewright.cpu.target.isa import ISAS, current, runs_here
from tilewright.primitives.matmul import dot_operands

SATURATING = [name for name, isa in ISAS.items() if any(dot.widening for dot in isa.dots) and runs_here(isa)]


@pytest.fixture
def always_flips(monkeypatch):
    monkeypatch.setattr(dot_operands, "_MOST_SPLIT", math.inf)


def flips(program):
    return any(getattr(code, "flips", None) for kernel in program.kernels for code in kernel._codes)


def trained(rng, *shape):
    """Mostly small, with a few that reach either end."""
    return np.rint(rng.standard_t(3, shape) * 16).clip(-128, 127).astype(np.int8)


@pytest.mark.parametrize("isa", ISAS, indirect=True)
def test_every_pair_of_weights_is_exact_against_the_largest_sources(isa, monkeypatch):
    rng = np.random.default_rng(0)
    pairs = np.int8([*itertools.product(range(-128, 128), repeat=2)])
    in_order, shuffled = (each.reshape(256, 512).T for each in (pairs, rng.permutation(pairs)))
    src = rng.integers(0, 256, (10, 512), np.uint8)
    src[:4] = np.tile([[255, 255], [0, 0], [255, 0], [0, 255]], 256)
    for most in dot_operands._MOST_SPLIT, math.inf:
        monkeypatch.setattr(dot_operands, "_MOST_SPLIT", most)
        for weights in np.full_like(in_order, 127), np.full_like(in_order, -128), in_order, shuffled:
            program = tw.compile(lambda src, weights=weights: tw.matmul(src, weights), src)
            assert_same(program(src), np.int32(src) @ np.int32(weights))
        assert flips(program) == (most == math.inf and any(dot.widening for dot in current().dots))


@pytest.mark.parametrize("isa", SATURATING, indirect=True)
@pytest.mark.parametrize(("m", "k", "n"), [(7, 70, 5), (31, 9001, 43)])
def test_trained_weights_are_flipped_by_default(isa, m, k, n):
    rng = np.random.default_rng(m)
    src, weights = rng.integers(-128, 128, (2, m, k), np.int8), trained(rng, 2, k, n)
    program = tw.compile(lambda src: tw.matmul(src, weights), src)
    assert flips(program)
    assert_same(program(src), np.int32(src) @ np.int32(weights))


@pytest.mark.usefixtures("always_flips")
@pytest.mark.parametrize("isa", SATURATING[-2:], indirect=True)
@pytest.mark.parametrize(("channels", "taps", "groups"), [(3, 5, 1), (4, 3, 1), (280, 3, 1), (48, 3, 2)])
def test_flips_count_only_the_taps_inside_the_padding(isa, channels, taps, groups):
    rng = np.random.default_rng(channels)
    src = channels_last(rng.choice(np.uint8([0, 254, 255]), (1, channels, 12, 12)))
    weights = rng.integers(-128, 128, (20, channels // groups, taps, taps), np.int8)

    def layer(src):
        return tw.conv(tw.Quantized(src, 1.0, np.uint8(3)), weights, padding=taps // 2, groups=groups, dtype="f32")

    program = tw.compile(layer, src)
    assert flips(program)
    assert_same(program(src), reference(layer, src))


@pytest.mark.usefixtures("always_flips")
@pytest.mark.parametrize("isa", SATURATING[-1:], indirect=True)
def test_weights_that_are_cut_at_each_call_stay_exact(isa):
    weights = trained(rng := np.random.default_rng(0), 600, 40)
    inner = tw.compile(lambda src, held: tw.matmul(src, held[: src.shape[1]]), desc := tw.Desc((9, "k"), "u8"), weights)
    program = tw.compile(lambda src: inner(src, weights), desc)
    for k in 8, 600:
        src = rng.integers(0, 256, (9, k), np.uint8)
        assert_same(program(src), np.int32(src) @ np.int32(weights[:k]))
