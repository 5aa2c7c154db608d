"""Windows with code of their own for each stretch of a row."""

import numpy as np
import pytest

import tilewright as tw
from tests.support import assert_exact, assert_same, channels_last, integers, numpy_type, threads
from tests.support.layouts import against_fence
from tests.support.problems import generate
from tilewright.cpu.loops import launch, window_schedule
from tilewright.cpu.target import host

pytestmark = pytest.mark.cpu
WEIGHTS = integers(19, 1, 5, 5)


@pytest.fixture
def tiled(monkeypatch):
    """Even small windows take this path. Gives the launches that did."""
    made = []
    monkeypatch.setattr(window_schedule, "LEAST_TERMS", 1)
    monkeypatch.setattr(launch.WindowLaunch, "__init__", spying(launch.WindowLaunch.__init__, made))
    return made


def spying(init, made):
    def spy(self, *arguments):
        init(self, *arguments)
        made.append(self)

    return spy


def fenced_channels_last(array, side):
    return np.moveaxis(against_fence(np.moveaxis(array, 1, -1), side), -1, 1)


@pytest.mark.parametrize("kind", ["pool", "depthwise"])
@pytest.mark.parametrize("number", range(4))
def test_random_problem(kind, number, isa, tiled):
    problem, _ = generate(kind, number)
    src, *others = problem.arrays
    arrays = [fenced_channels_last(src, ["start", "end"][number % 2]), *others]
    out = [] if problem.held is None else [channels_last(problem.held)]
    problem.check(tw.compile(problem, arrays, *out)(arrays, *out), problem.expected())


@pytest.mark.parametrize(
    "function",
    [
        lambda x: tw.pool(x, "max", 3, stride=2, padding=1),
        lambda x: tw.pool(x, "max", (2, 3), stride=(3, 1), dilation=2, padding=((0, 1), (5, -1))),
        lambda x: tw.pool(x, "avg_include_padding", 2, stride=(1, 3), padding=1),
        lambda x: tw.conv(x, integers(35, 1, 3, 3), stride=2, padding=1, groups=35),
    ],
)
def test_forward_and_backward(function, isa, tiled):
    def step(x):
        y, backward = tw.vjp(function, x)
        return y, *backward(tw.eltwise(y, "clip", -3, 3))

    x = fenced_channels_last(integers(2, 35, 5, 29), "end")
    for got, expected in zip(*(tw.compile(step, x, engine=engine)(x) for engine in ("cpu", "reference")), strict=True):
        assert_same(got, expected)
    assert len(tiled) >= 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x: tw.conv(x, WEIGHTS, padding=2, groups=19, post=["relu"]),
        lambda x: tw.conv(x, WEIGHTS, stride=2, padding="same", groups=19),
        lambda x: tw.pool(x, "max", (2, 3), stride=(1, 3), dilation=2, padding=((0, 1), (5, -1))),
        lambda x: tw.pool(x, "avg_exclude_padding", 3, stride=2, padding=1, ceil_mode=True),
    ],
)
def test_a_row_whose_length_comes_at_run_time(function, isa, tiled):
    desc = tw.Desc((1, 19, "h", "w"), "f32", "nhwc")
    program, reference = (tw.compile(function, desc, engine=engine) for engine in ("cpu", "reference"))
    for width in 1, 2, 5, 8, 11, 12, 13, 29, 52:
        x = fenced_channels_last(integers(1, 19, 3, width) * 36, ["start", "end"][width % 2])
        assert_same(program(x), reference(x))
    assert tiled


@pytest.mark.parametrize("dtype", ["f64", "bf16", "s8", "u8"])
def test_each_type(dtype, tiled):
    x, w = (abs(integers(*shape)).astype(numpy_type(dtype)) for shape in [(1, 40, 3, 20), (40, 1, 3, 3)])
    src = tw.Quantized(channels_last(x), 0.5, 2) if dtype == "u8" else channels_last(x)
    assert_exact(lambda x, w: tw.conv(x, w, padding=1, groups=40, post=["relu"]), src, w)
    assert_exact(lambda x: tw.pool(x, "max", 3, padding=1), channels_last(x))
    assert len(tiled) == 2


def test_threads_may_share_a_row_and_the_batch_may_be_empty(tiled):
    def layer(x):
        return tw.conv(x, integers(520, 1, 3, 3), padding=1, groups=520)

    program = tw.compile(layer, tw.Desc(("n", 520, 7, 7), "f32", "nhwc"))
    for count, batch in [(1, 1), (3, 1), (2, 0)]:
        x = channels_last(integers(batch, 520, 7, 7))
        with threads(count):
            assert_same(program(x), tw.compile(layer, x, engine="reference")(x))
    assert tiled


@pytest.mark.parametrize("dtype", ["f32", "u8"])
def test_a_short_sum_over_one_input_channel(dtype, isa, tiled):
    x, w = channels_last(abs(integers(2, 1, 6, 21)).astype(numpy_type(dtype))), integers(19, 1, 3, 3)
    src, w = (tw.Quantized(x, 0.5, 2), w.astype(np.int8)) if dtype == "u8" else (x, w)
    assert_exact(lambda x: tw.conv(x, w, integers(19), padding=1, post=["relu"]), src)
    assert tiled


@pytest.mark.parametrize(
    "function",
    [
        lambda x: tw.conv(x, integers(19, 1, 5, 5), integers(19), groups=19, post=["relu"]),
        lambda x: tw.pool(x, "max", 3, stride=2, padding=1),
        lambda x: tw.pool(x, "avg_include_padding", 2, stride=1),
    ],
)
def test_nchw_is_tiled_too(function, isa, tiled):
    assert_exact(function, integers(2, 19, 7, 22))
    assert tiled


@pytest.mark.parametrize("offset", [0, 1])
def test_a_map_that_outgrows_the_cache_at_any_alignment(offset, isa, monkeypatch):
    small = host.caches()._replace(l3=0)
    monkeypatch.setattr(host, "caches", lambda: small)
    x, out = integers(5, 80), against_fence(np.zeros(401, np.float32), "start")[offset:][:400].reshape(5, 80)
    tw.compile(lambda x: x + x[0], x)(x, out=out)
    assert_same(out, x + x[0])
