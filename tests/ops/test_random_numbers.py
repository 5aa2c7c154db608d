import pickle

import numpy as np
import pytest
import scipy.special

import tilewright as tw
from tests.support import threads

COUNT = 1 << 18
TYPES = ("f32", "f64", "bf16", "f16")


def every_kind(x, seed, offset):
    draws = (tw.random_uniform, tw.random_normal)
    return [[draw(x.shape, seed, offset, dtype=dtype) for dtype in TYPES] for draw in draws]


@pytest.fixture(scope="module")
def program():
    return tw.compile(every_kind, tw.Desc(("n",), "u8"), 0, 0)


def drawn(program, count=COUNT, seed=1, offset=0):
    return [[x.astype(np.float64) for x in row] for row in program(np.empty(count, np.uint8), seed, offset)]


def kolmogorov(probabilities):
    """Above 1.95 for one uniform sample in a thousand."""
    return abs(np.sort(probabilities) - (np.arange(COUNT) + 0.5) / COUNT).max() * COUNT**0.5


def test_the_first_numbers_are_the_published_words_of_philox(program):
    words = np.array([0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8])
    assert (drawn(program, 4, 0, 0)[0][0] == (words >> 8) / 2**24).all()


def test_the_stream_is_that_of_dropout():
    dropped = tw.relu(np.ones((7, 33), np.float32), dropout=tw.Dropout(0.25, seed=-5, offset=1 << 40))
    assert ((tw.random_uniform((7, 33), -5, 1 << 40) >= 0.25) == (dropped > 0)).all()


@pytest.mark.parametrize("count", [0, 1, 2, 1003])
def test_the_reference_agrees(program, count):
    oracle = tw.compile(every_kind, tw.Desc(("n",), "u8"), 0, 0, engine="reference")
    (uniform, normal), expected = (drawn(each, count, -(1 << 62), 9) for each in (program, oracle))
    np.testing.assert_array_equal(uniform, expected[0], strict=True)
    for got, wanted, tolerance in zip(normal, expected[1], (2e-6, 4e-15, 2**-7, 2**-10)):
        np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance, strict=True)


def test_the_distributions(program):
    uniform, normal = drawn(program)
    assert all(x.min() >= 0 and x.max() < 1 and abs(x.mean() - 0.5) < 0.003 for x in uniform)
    assert all(4 < abs(x).max() < 6 and abs(x.std() - 1) < 0.005 for x in normal)
    assert max(map(kolmogorov, [*uniform[:2], *map(scipy.special.ndtr, normal[:2])])) < 1.95
    assert kolmogorov(uniform[1] * 2**32 % 1) < 1.95  # the further bits of f64


def test_neighbours_seeds_and_offsets_are_uncorrelated(program):
    for kind in range(2):
        x, *others = (drawn(program, COUNT, *stream)[kind][0] for stream in [(1, 0), (2, 0), (1, 1), (0, 1)])
        rows = np.array([x, *others, *(np.roll(x, lag) for lag in (1, 2, 4))])
        for values in (rows, rows**2):
            assert abs(np.corrcoef(values) - np.eye(len(rows))).max() < 4.5 / COUNT**0.5


def test_threads_and_pickling_change_nothing(program):
    with threads(1):
        alone = drawn(program)
    with threads(3):
        np.testing.assert_array_equal(drawn(pickle.loads(pickle.dumps(program))), alone)


def test_an_integer_input_may_be_a_size():
    assert tw.compile(lambda n: tw.random_uniform((n, 2), 0), 1, engine="reference")(3).shape == (3, 2)


def test_they_fuse_and_pass_gradients_on():
    def noisy(x, seed):
        return x * tw.random_uniform(x.shape, seed)

    x = np.ones((7, 33), np.float32)
    assert len(tw.compile(noisy, x, 0).kernels) == 1
    result, backward = tw.vjp(lambda x: noisy(x, 3), x)
    assert (backward(x)[0] == result).all()


@pytest.mark.parametrize(
    "argument, bad",
    [("shape", -1), ("shape", (2, 1.5)), ("seed", 0.5), ("seed", None), ("offset", np.arange(2)), ("dtype", "s32")],
)
def test_bad_arguments_are_named(argument, bad):
    with pytest.raises(tw.Error, match=f"random_normal: .*{argument}"):
        tw.random_normal(**{"shape": 4, "seed": 0, argument: bad})
