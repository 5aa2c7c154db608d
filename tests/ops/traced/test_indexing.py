"""NumPy's advanced indexing on traced values. The oracle is the same function, run on NumPy arrays."""

import copy
import pickle

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from tests.support import assert_same, integers, refused, threads
from tilewright.core.tree import leaves

ROWS, INDICES = tw.Desc(("n", 3, 5), "f32"), tw.Desc(("k",), "s64")
PAIRS, KEPT = np.array([[2, -1], [0, 2]], np.int16), np.array([True, False, True])


def agrees(function, descs, *calls):
    """On both engines: in its results, and in what it leaves in its arguments."""
    program = pickle.loads(pickle.dumps(tw.compile(function, *descs)))
    for run in (program, tw.compile(function, *descs, engine="reference")):
        for arguments in calls or [descs]:
            ours, theirs = copy.deepcopy(arguments), copy.deepcopy(arguments)
            got, expected = leaves((run(*ours), ours)), leaves((function(*theirs), theirs))
            assert got.keys() == expected.keys()
            for path, wanted in expected.items():
                np.testing.assert_array_equal(got[path], np.asarray(wanted), err_msg=path, strict=True)


def rows_and_indices():
    for n, k in [(0, 0), (1, 1), (1, 4), (6, 0), (6, 19)]:
        yield integers(n, 3, 5), np.random.default_rng(k).integers(-n, n or 1, k)


def test_reads():
    def reads(x, i):
        return (
            x[i],
            x[i, :, i % 5],
            x[:, PAIRS, [4, -5]],
            x[None, i[:, None], ..., PAIRS[0]],
            x[:, 0, None, [1, 1]],  # the integer is an index too, so their axis comes first
            x[::-1, KEPT, 1:],
            x[:, True, []],
        )

    agrees(reads, (ROWS, INDICES), *rows_and_indices())


def test_writes():
    def writes(x, i):
        y, z = x.copy(), x * 2
        x[i] = np.cumsum(i)[:, None, None]
        x[i, 1] += 1  # once, however often an index comes
        np.add.at(y, (i, slice(None), i % 5), [1, 2, 3])
        np.maximum.at(y, (..., PAIRS), y[..., :1, None])
        z[:, KEPT] = z[:, :2]  # which overlap
        return y, z

    agrees(writes, (ROWS, INDICES), *rows_and_indices())


def test_masks():
    def masks(x, _):
        rows, y = x[:, 0, 0] > 0, x.copy()
        y[y > 1] = -1
        y[rows] = np.arange(5)
        x[rows, 1] *= x[rows, 2]
        return y, y[y < 0], y[:, y.sum(0) > 0]

    agrees(masks, (ROWS, INDICES), *rows_and_indices())

    def broadcast(x):
        x[x[:, 0, 0] > 0] = 0

    assert "serial" not in tw.compile(broadcast, ROWS).explain()


def test_the_indices_may_be_what_is_written():
    def function(x):
        x[x] = x[::-1]

    agrees(function, (np.array([1, 2, 3, 0, 2]),))


def test_a_traced_integer_gives_a_view():
    def function(x, i):
        first, second = i[0], i[1]
        row, element = x[first], x[first, 0, 0]
        x[second][1:, [0, 0]] = 7
        x[first] += 1
        row.T[second][0] = 9

        def turn(n):
            x[n] = row * 2  # which changes `row` on one of the turns
            return n + 1

        tw.while_loop(lambda n: n < 3, turn, np.int64(0))
        return row, element

    agrees(function, (integers(3, 3, 5), np.array([1, 1])), *((integers(3, 3, 5), np.array([1, n])) for n in (-2, 0)))


def test_functions():
    def functions(x, i):
        flat, order, y = x[0, 0], x[:, :2].astype(int) % 3, x.copy()
        np.put(y, i * 3, [1, 2])
        np.put_along_axis(y, order, 8, 1)
        np.putmask(y, x > 2, flat[:2])
        np.copyto(y, flat, where=KEPT[:, None])
        np.fill_diagonal(y[0], 6)
        taken = np.take(x, i), x.take(i * 9, 2, mode="wrap"), np.take(flat, i, mode="clip")
        counts = np.bincount(i % 4), np.bincount(i % 4, i * 2, minlength=4)
        return y, taken, counts, np.take_along_axis(x, order, 1), np.choose(i % 2, [i, 7]), x[np.ix_(i, KEPT)]

    agrees(functions, [*rows_and_indices()][-1])


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.int8])
def test_at_rounds_at_every_step_and_scatter_elements_once(dtype):
    x, i, ones = np.zeros(1000, dtype), np.zeros(300, np.int32), np.ones(300, dtype)
    agrees(lambda x, i, ones: np.add.at(x, i, ones), (x, i, ones))
    assert tw.scatter_elements(x, i, ones, 0, "add", out=x) is x
    assert x[0] == (127 if dtype is np.int8 else 300)
    assert not x[1:].any()


@pytest.mark.parametrize("width", [128, 600])
def test_repeated_indices_on_any_number_of_threads(width):
    def function(x, y, i, rows):
        x[i] = rows
        np.add.at(y, i, rows)

    rng = np.random.default_rng(0)
    i, rows = rng.integers(-9, 9, 1100), rng.standard_normal((1100, width), np.float32)
    expected = np.zeros((2, 9, width), np.float32)
    program = tw.compile(function, *expected, i, rows)
    function(*expected, i, rows)
    for count in (1, 3):
        with threads(count):
            program(*(got := np.zeros_like(expected)), i, rows)
        assert_same(got, expected)


def test_a_write_in_place_copies_nothing():
    def function(cache, slots, rows):
        cache[:, slots] = rows
        np.add.at(cache, (0, slots), rows[0])
        tw.scatter_elements(cache, slots[None, :, None], 1.0, 1, "add", out=cache)

    program = tw.compile(function, tw.Desc((2, 1 << 30, 4), "f32"), tw.Desc((8,), "s32"), tw.Desc((2, 8, 4), "f32"))
    assert str(1 << 30) not in program.explain()


def test_nothing_is_written_before_an_index_fails():
    def function(x, y, i, j):
        x[i] = 1
        x[0] += 1
        y[np.cumsum(j) + 1] = x[i]

    x, y, i = np.zeros(4), np.zeros(4), np.array([1, 2])
    for engine in ("cpu", "reference"):
        with refused("index_put: indices: expected each from -n to n - 1, for an axis of size n = 4"):
            tw.compile(function, x, y, i, i, engine=engine)(x, y, i, i)
        assert not x.any()
        assert not y.any()


def test_gradients():
    i, rng = np.array([2, 0, 2, -1]), np.random.default_rng(0)

    def function(x):
        y = x * x
        y[i, :2] = x[:, 2:] * 3
        np.subtract.at(y, (i, i), x[i, 1])
        np.maximum.at(y, i, x)
        y[x > 1.7] = x[0, 0]
        y[np.argmin(x[0])][1] *= x[3, 3]
        return y

    x, step, diff = rng.uniform(0.5, 2, (4, 4)), rng.standard_normal((4, 4)) * 1e-7, rng.standard_normal((4, 4))
    change = ((function(x + step) - function(x - step)) * diff).sum() / 2
    for engine in ("cpu", "reference"):
        [gradient] = tw.compile(lambda x: tw.vjp(function, x)[1](diff), x, engine=engine)(x)
        assert (gradient * step).sum() == pytest.approx(change, rel=1e-5)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x[x], "index: indices: expected integers or booleans"),
        (lambda x: x[[0], 0, 0], "index: index: expected at most 2 indices"),
        (lambda x: x[KEPT], "index: mask: expected the shape of the axes"),
        (lambda x: x[[0, 1], [0, 1, 2]], "index: indices: expected a shape that broadcasts"),
        (lambda x: x[[2]], "index: indices: expected each from"),
        (lambda x: x.__setitem__([0], x), "index_put: updates: expected a shape that broadcasts"),
        (lambda x: np.bincount(x[0].astype(int), minlength=1), "bincount: x: expected each from 0"),
    ],
)
def test_errors(function, message):
    x = np.ones((2, 3), np.float32)
    with refused(message):
        tw.compile(function, x)(x)
