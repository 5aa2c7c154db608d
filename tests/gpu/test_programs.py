"""Programs that sort, index, branch and loop, against the same functions run by Python on NumPy arrays.

Each runs on a GPU, and without one in Triton's interpreter, where it must also compile for an H100.
"""

import numpy as np
import pytest

import tilewright as tw
from tests.support import assert_same, integers, required, using_isa
from tilewright.core.tree import leaves


class Interpreted:
    rows, given, back = (70, 0, 1), staticmethod(np.array), staticmethod(np.asarray)

    def compile(self, function, *descs):
        with using_isa("interpreter"):
            return tw.compile(function, *descs)


class OnGpu:
    rows = 70, 0, 1, 9000

    def __init__(self):
        required("tests.support.gpus").require_cuda()

    def compile(self, function, *descs):
        return tw.compile(function, *descs, engine="cuda")

    def given(self, array):
        return required("torch").from_numpy(array).cuda()

    def back(self, tensor):
        return tensor.cpu().numpy()


@pytest.fixture(
    params=[pytest.param(Interpreted, marks=pytest.mark.further), pytest.param(OnGpu, marks=pytest.mark.gpu)]
)
def engine(request):
    required("triton")
    return request.param()


def slots(x):
    """With many duplicates, and negative ones."""
    return x[:, 0].astype(np.int64) % x.shape[0] - 1


def sorting(x):
    wide = np.where(x[:, 0] == 3, np.nan, x[:, 0].astype(np.float64))
    return np.sort(x * 7 + x[:, :1], None), np.argsort(wide, kind="stable")


def top_k(x):
    return tw.top_k(np.concatenate([x[:, 0] * 9 + x[:, 1], np.zeros(5, np.float32)]), 5)


def scans(x):
    return np.cumsum(x, axis=0), np.cumsum(x[::-1, 0] > 0), np.searchsorted(np.arange(-3.0, 4.0), x[:, 1])


def compaction(x):
    kept = x[x[:, 0] > 0]
    return np.nonzero(x[:, 1])[0], kept @ integers(4, 3), kept[kept[:, 1] > 0].sum(axis=0)


def suppression(x):
    corners = x[:, :2] * 2
    return tw.non_max_suppression(np.concatenate([corners, corners + abs(x[:, 2:]) + 1], axis=1), x[:, 3], 0.3)


def writes_in_place(x):
    where, counts = slots(x), np.zeros_like(x[:, 0])
    np.add.at(counts, where, x[:, 1])
    x[where] = x[::-1] + 1
    x[x > 3] = -7
    return counts, x[where, 2]


def spectra(x):
    spectrum = np.fft.rfft(np.tile(x, 3) * np.arange(12, dtype=np.float32))
    return spectrum.real, spectrum.imag, np.abs(np.fft.rfft(x, 7))


def random_numbers(x):
    seed = (x > 0).sum()
    return tw.random_uniform(x.shape, seed), tw.random_normal(x.shape, seed, 5)


def ufuncs(x):
    a, b, i = x[:, 0] * 1.5, abs(x[:, 1]) + 1, x[:, 2].astype(np.int32)
    return a // b, a % -b, np.arctan2(a, b), np.hypot(a, b), 2**a, i // -3, i % 3, i << 2, np.gcd(i, 6)


def branches(x):
    """The last row need not exist in the branch that is not taken."""
    last = tw.cond(np.sum(x * 0 + 1) > 4, lambda: x[-2] + x.max(), lambda: x.sum(axis=0))
    return last, tw.cond(x.sum() > 0, lambda y: y @ integers(4, 4), lambda y: -y, x)


def loops(x):
    def turn(state):
        i, total = state
        seen = x[:i]
        _, doubled = tw.while_loop(lambda s: s[0] < i, lambda s: (s[0] + 1, s[1] * 2), (0, seen.sum(axis=0)))
        return i + 1, tw.cond(i % 2 == 0, lambda: total + doubled, lambda: -total)

    return tw.while_loop(lambda s: s[0] < 4, turn, (0, x.sum(axis=0)))[1]


def a_repeat_over_a_measured_size(x):
    steps = x[:9][x[:9, 0] > 0][:, None]
    return tw.rnn(steps / 4, "vanilla", integers(1, 1, 4, 1, 4) / 8, integers(1, 1, 4, 1, 4, seed=1) / 8)[0]


FUNCTIONS = sorting, top_k, scans, compaction, suppression, writes_in_place, spectra, random_numbers, ufuncs
FUNCTIONS += branches, loops, a_repeat_over_a_measured_size


@pytest.mark.parametrize("function", FUNCTIONS)
def test_one_code_agrees_with_numpy_at_any_size(function, engine, monkeypatch):
    program = engine.compile(function, tw.Desc(("n", 4), "f32"))
    assert ".target sm_" in "".join(kernel.asm() for kernel in program.kernels)
    compiled = {source for kernel in program.kernels for source in kernel._codes}
    monkeypatch.setattr(program._machine.gpu, "fits", lambda source: source in compiled or pytest.fail("new code"))
    for rows in engine.rows:
        x = integers(rows, 4)
        ours, theirs = engine.given(x), x.copy()
        got, expected = leaves((program(ours), ours)), leaves((function(theirs), theirs))
        for path, wanted in expected.items():
            np.testing.assert_allclose(engine.back(got[path]), wanted, 1e-5, 1e-4, err_msg=path, strict=True)


def test_an_index_out_of_range_stops_a_loop_before_it_writes(engine):
    def fill(cache, where):
        def turn(i):
            cache[where + i] = 1
            return i + 1

        tw.while_loop(lambda i: i < 100, turn, 0)

    cache, where = np.zeros(6, np.float32), np.array([0, 4])
    program, given = engine.compile(fill, cache, where), engine.given(cache)
    with pytest.raises(tw.InvalidArgument, match="ind"):
        program(given, engine.given(where))
    assert_same(engine.back(given), np.float32([1, 1, 0, 0, 1, 1]))


def test_measured_sizes_that_differ_are_refused(engine):
    x = np.float32([1, 2, 3, -1, -2])
    program = engine.compile(lambda x: x[x > 0] + x[x < 0], x)
    with pytest.raises(tw.InvalidArgument, match="a shape that broadcasts"):
        program(engine.given(x))
    x[0] = 0
    assert_same(engine.back(program(engine.given(x))), np.float32([1, 1]))
    assert "measure" in program.profile(engine.given(x))
