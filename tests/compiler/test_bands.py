"""Chains of kernels that run band by band give the bits that they give one after another."""

import random

import numpy as np
import pytest

import tilewright as tw
from tests.support import assert_same, channels_last, integers, reference, threads
from tilewright.compiler.passes.kernel import bands
from tilewright.cpu.machine import machine_of


@pytest.fixture
def banded(monkeypatch):
    """Compiles for a small cache, whatever the cost, and says how many kernels are in bands."""

    def compile(function, *arrays, cache_bytes=8192):
        machine = machine_of("cpu")
        with monkeypatch.context() as patch:
            patch.setattr(machine, "target_info", machine.target_info._replace(cache_bytes=cache_bytes, cores=2))
            patch.setattr(bands, "_SPILL", 1e6)
            program = tw.compile(function, *arrays)
        return program, program.explain().count(" times")

    return compile


def inverted_residual(x, stride=1):
    wide = tw.relu(tw.conv(x, integers(24, 10, 1, 1)))
    wide = tw.conv(wide, integers(24, 1, 3, 3), stride=stride, padding=1, groups=24)
    y = tw.conv(wide, integers(10, 24, 1, 1))
    return y + x if stride == 1 else y


@pytest.mark.parametrize(("images", "stride"), [(1, 1), (3, 2)])
def test_a_pointwise_depthwise_pointwise_chain(banded, images, stride):
    x = channels_last(integers(images, 10, 23, 9))
    program, kernels = banded(lambda x: inverted_residual(x, stride), x)
    assert kernels == 3
    for count in 1, 5:
        with threads(count):
            assert_same(program(x), reference(lambda x: inverted_residual(x, stride), x))
    assert len(program.profile(x).splitlines()) == 5


def test_a_band_never_reads_rows_that_its_neighbour_has_overwritten(banded):
    def function(x):
        y = inverted_residual(tw.eltwise(inverted_residual(x * 2), "sign"))
        x += inverted_residual(x)
        return y

    x = channels_last(integers(1, 10, 23, 9))
    ours, theirs = x.copy("K"), x.copy("K")
    program, kernels = banded(function, x)
    assert kernels
    assert_same(program(ours), reference(function, theirs))
    assert_same(ours, theirs)


def test_two_products_share_their_rows(banded):
    def function(x):
        return tw.relu(x @ integers(12, 70)) @ integers(70, 12) + x

    program, kernels = banded(function, x := integers(3, 41, 12))
    assert kernels == 2
    assert_same(program(x), reference(function, x))


def test_a_result_that_is_needed_again_is_no_link(banded):
    def function(x):
        return (wide := x @ integers(12, 70)) @ integers(70, 12), wide

    assert banded(function, integers(123, 12))[1] == 0


@pytest.mark.parametrize("number", [*range(4), *(pytest.param(n, marks=pytest.mark.further) for n in range(4, 16))])
def test_random_chains_keep_their_bits(banded, number):
    draw, layers = random.Random(number), []
    rng, channels = np.random.default_rng(number), draw.choice((3, 12))
    x = rng.standard_normal((draw.choice((1, 2)), channels, draw.randint(30, 50), 11), np.float32)
    x = draw.choice((channels_last, np.asarray))(x)
    for kind in draw.choices(("conv", "conv", "depthwise", "pool"), k=3):
        taps, outputs = draw.choice((1, 2, 3)), draw.choice((10, 20)) if kind == "conv" else channels
        padding = [(draw.randrange(taps), draw.randrange(taps)), (1, 1) if taps > 1 else (0, 0)]
        window = {"stride": (draw.choice((1, 2, 3)), 1), "padding": padding, "dilation": (draw.choice((1, 1, 2)), 1)}
        groups = channels if kind == "depthwise" else 1
        weights = rng.standard_normal((outputs, channels // groups, taps, taps), np.float32)
        layers.append(
            (tw.pool, ("max", taps), window) if kind == "pool" else (tw.conv, (weights,), window | {"groups": groups})
        )
        channels = outputs

    def function(x):
        for operation, arguments, keywords in layers:
            x = operation(x, *arguments, **keywords)
        return x

    assert_same(banded(function, x, cache_bytes=2500)[0](x), banded(function, x, cache_bytes=0)[0](x))
