"""Where a traced value stands for something that it is not: NumPy's f64 behind an f32, and NumPy's scalars."""

import copy

import numpy as np
import pytest

import tilewright as tw
from tests.support import refused

TIMES = 1_700_000_000_000 + np.array([7, 250, 999, 1001, 61_000])  # in milliseconds, so one f32 stands for them all


def assert_follows_numpy(function, *arrays, engine="reference"):
    """In the results, and in what the arguments hold afterwards."""
    ours, theirs = copy.deepcopy(arrays), copy.deepcopy(arrays)
    got = tw.compile(function, *arrays, engine=engine)(*ours)
    for own, expected in zip([*got, *ours], [*function(*theirs), *theirs], strict=True):
        np.testing.assert_allclose(own, expected, 2e-7 if own.dtype == np.float32 else 1e-12)
    return got


def test_arithmetic_goes_on_from_the_unrounded_quotient_of_integers():
    def function(t):
        seconds, shifted, whole = t / 1000, t * 1e-3, np.zeros_like(t)
        shifted -= shifted[0]
        whole[...] = seconds
        steps = seconds[1:] - seconds[:-1], np.diff(seconds), seconds[t % 2 == 1] % 1, -seconds.copy() % 1
        return seconds, *steps, shifted, whole, t - t.sum() / t.size, np.floor(t / 60), seconds > 1_700_000_000.5

    got = assert_follows_numpy(function, TIMES, engine="cpu")
    assert [x.dtype for x in got[:3]] == [np.float32, np.float32, np.float64]


def test_pixels_are_truncated_and_compared_as_in_numpy():
    pixels = np.arange(256, dtype=np.uint8)
    assert_follows_numpy(lambda x: [(0.299 * x + 0.587 * x + 0.114 * x).astype(np.uint8), x / 255 > 0.2], pixels)


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.fill(3),
        lambda x: np.flip(x).fill(3),
        lambda x: np.add.at(x, [0, 0], 1),
        lambda x: np.copyto(x, 3),
        lambda x: np.clip(x, 0, 1, x),
        lambda x: np.negative(x, out=x),
    ],
)
def test_a_write_to_such_a_quotient_is_seen(write):
    def function(n):
        x = n / 4
        first, tail = x[0], x[1:]
        write(x)
        return x + 1, x.sum(), first + 1, tail + 1

    assert_follows_numpy(function, np.arange(1, 6))


def test_a_write_to_such_a_quotient_is_seen_in_a_later_turn():
    def function(n):
        x = n / 4

        def turn(state):
            total = state[1] + x.astype(np.float64).sum()
            x[...] += 1
            return state[0] + 1, total

        return tw.while_loop(lambda state: state[0] < 2, turn, (0, np.float64(0)))[1], x.sum()

    assert tw.compile(function, np.arange(4), engine="reference")(np.arange(4)) == (7, 9.5)


def test_an_element_can_be_written_as_any_slice_can():
    def function(x, y):
        tw.relu(y, out=x[0])
        second = x[1]
        second[...] = 7
        x[2] += 1
        np.negative(y, out=x[3])
        return second + 1

    x = np.float32([0, 1, 2, 3])
    assert tw.compile(function, x, np.float32(5))(x, np.float32(5)) == 8
    assert x.tolist() == [5, 7, 3, -5]
    with pytest.raises(tw.InvalidArgument, match="read-only"):
        tw.compile(lambda x, y: tw.relu(y, out=x[0][None]), x, x[:1])


@pytest.mark.parametrize(
    "make",
    [
        lambda x, s: s,
        lambda x, s: s[()],
        lambda x, s: s + 1,
        lambda x, s: s.copy(),
        lambda x, s: copy.copy(s),
        lambda x, s: copy.deepcopy(x),
        lambda x, s: np.zeros_like(s),
        lambda x, s: tw.reduce(x, "sum"),
        lambda x, s: np.squeeze(x[:1]),
        lambda x, s: x[0],
        lambda x, s: x[0, ...],
        lambda x, s: x[x.argmax()],
        lambda x, s: x.sum(),
        lambda x, s: x.sum().astype(np.float64),
        lambda x, s: np.searchsorted(x, s),
    ],
)
def test_adding_in_place_replaces_a_scalar_and_writes_an_array(make):
    def function(x, s):
        new = old = make(x, s)
        new += 1
        return new, old

    assert_follows_numpy(function, np.float32([1, 2, 3]), np.array(2, np.float32))


def test_astype_takes_numpys_arguments():
    assert_follows_numpy(
        lambda x: [x.astype(float, "F", "safe"), x.astype(x.dtype, order="C")], np.float32([[1, 2], [3, 4]])
    )
    with refused("astype: dtype"):
        tw.compile(lambda x: x.astype(int, casting="safe"), np.float32([1]))


@pytest.mark.parametrize(
    "function, advice",
    [(len, r"x\.shape\[0\]"), (sum, "while_loop"), (lambda x: np.mean([x, x]), r"np\.stack"), (np.float32, "astype")],
)
def test_what_python_cannot_read_comes_with_advice(function, advice):
    with pytest.raises(tw.InvalidArgument, match=advice):
        tw.compile(lambda x: function(x), tw.Desc(("n", 2), "f32"))


def test_an_item_is_like_a_python_number():
    def function(x, y):
        return y * x.sum().item(), y * (x > 1).sum().item()

    got = assert_follows_numpy(function, np.array([0.5, 2]), np.float32([1, 2]))
    assert got[0].dtype == got[1].dtype == np.float32


def test_a_complex_constant_makes_a_complex_value():
    assert_follows_numpy(
        lambda x, k: [np.exp(x + 1j * x).imag, (np.array([1j, 2]) * k / 3).imag], np.array([0.5, 2]), TIMES[:2]
    )
