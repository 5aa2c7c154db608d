"""Scans, compaction and searching, against NumPy."""

import pickle

import numpy as np
import pytest

import tilewright as tw
from tests.support import assert_same, f32, integers, refused

ENGINES = "cpu", "reference"
SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0]


def agrees(function, descs, *calls, same=assert_same):
    """On both engines, the second by way of a pickle."""
    compiled, slow = (tw.compile(function, *descs, engine=engine) for engine in ENGINES)
    for program in compiled, pickle.loads(pickle.dumps(slow)):
        for arrays in calls:
            with np.errstate(all="ignore"):
                expected = function(*arrays)
            for got, wanted in zip(program(*arrays), expected, strict=True):
                same(got, wanted)


def sprinkled(*shape, seed=0, share=0.05):
    rng = np.random.default_rng([seed, *shape])
    return np.float32(np.where(rng.random(shape) < share, rng.choice(SPECIAL, shape), integers(*shape, seed=seed)))


def test_scans_along_each_axis():
    def function(x):
        ufuncs = np.add, np.multiply, np.maximum, np.minimum
        return *(ufunc.accumulate(x, axis) for ufunc in ufuncs for axis in (0, -1)), np.cumsum(x), x[::-1].T.cumsum(1)

    shapes = (0, 3), (3, 0), (1, 1), (9, 17), (2, 1030)
    agrees(function, [f32("m", "n")], *([np.sign(sprinkled(*shape))] for shape in shapes))


def test_scans_have_numpys_types():
    def function(x):
        whole = x.cumsum(1), np.cumprod(x, 1), np.cumsum(x > 0), np.maximum.accumulate(x), np.cumsum(x, dtype=np.int8)
        starting = np.cumulative_prod(x[0], include_initial=True), np.cumulative_sum(x, axis=-2, include_initial=True)
        return *whole, *starting, np.logical_or.accumulate(x, 1), np.cumsum(x / 2, 0, np.int32), np.cumsum(x[0, 0])

    x = np.int8(integers(3, 21) * 30 + 1)
    agrees(function, [x], [x])


def test_a_sum_keeps_the_sign_of_zero():
    assert np.signbit(tw.cumsum(np.float32([-0.0, -0.0]))).all()


@pytest.mark.parametrize("engine", ENGINES)
def test_gradients_of_scans(engine):
    def function(x, diff):
        scans = np.multiply.accumulate, np.maximum.accumulate, lambda x: np.cumprod(x.T[0]), lambda x: x.cumsum(0)
        results = (tw.vjp(scan, x) for scan in scans)
        return [backward(diff if result.ndim == 2 else diff[:, 0])[0] for result, backward in results]

    x, diff = np.random.default_rng(0).uniform(-2, 2, (2, 5, 9))
    x[1, :3] = x[3, 0] = 0  # one zero in a product, and two
    x[0] = abs(x[0])
    product, greatest, column, total = tw.compile(function, x, diff, engine=engine)(x, diff)
    for got, ufunc in (product, np.multiply), (greatest, np.maximum), (total, np.add):
        steps = np.eye(5)[:, :, None] * 1e-6
        slopes = [((ufunc.accumulate(x + h) - ufunc.accumulate(x - h)) * diff).sum(0) / 2e-6 for h in steps]
        np.testing.assert_allclose(got, slopes, atol=1e-6)
    np.testing.assert_allclose(column[:, 0], product[:, 0])


def test_selection():
    def function(x):
        rows = np.compress(x.sum(1) > 0, x, axis=0)
        return *np.nonzero(x), np.flatnonzero(x > 1), np.argwhere(x[:, None] < 0), np.extract(x < 2, x), rows

    arrays = *(sprinkled(*shape) for shape in [(0, 3), (3, 0), (1, 1), (9, 70)]), np.zeros((2, 3), np.float32)
    agrees(function, [f32("m", "n")], *([x] for x in arrays))


def test_searchsorted():
    def function(a, v):
        table = np.sort(a)
        found = np.searchsorted(table, v), table.searchsorted(v.T, "right"), np.searchsorted(a, v, sorter=np.argsort(a))
        return *found, np.searchsorted(table, 1 + 1e-9), np.searchsorted([-1, 0, 2], v), np.isin(v, a[:5])

    sizes = (0, 2), (3, 0), (1, 1), (64, 300), (1000, 7)
    agrees(function, [f32("n"), f32("m", 2)], *([sprinkled(n), sprinkled(m, 2, share=0.2)] for n, m in sizes))


def test_large_integers_are_searched_exactly():
    table = np.arange(9) + (1 << 60)
    agrees(lambda a: [np.searchsorted(a, a[::-1])], [table], [table])


def test_digitize_and_interp():
    def function(x, xp, fp):
        bins = np.digitize(x, xp), np.digitize(x, xp[::-1], right=True), np.digitize(x, [2, 0, -1])
        return *bins, np.interp(x, xp, fp), np.interp(x, xp, fp, left=7, right=8)

    def close(got, wanted):
        np.testing.assert_allclose(got, wanted, rtol=1e-12, strict=True)

    x = sprinkled(200, share=0.1) / 2
    calls = ([x, np.sort(integers(n)) / 2, sprinkled(n, share=0.3)] for n in (1, 2, 5, 12))
    agrees(function, [f32(200), f32("n"), f32("n")], *calls, same=close)


def test_unique():
    def function(x):
        return *np.unique(x, True, True, True), np.unique(x, equal_nan=False)

    agrees(function, [f32("n", 3)], *([sprinkled(n, 3, share=0.3)] for n in (0, 1, 40)))


def test_bad_arguments():
    x = integers(3, 4)
    for message, function in {
        "cumsum: axis": np.cumulative_sum,
        "nonzero: a": lambda x: np.nonzero(x[0, 0]),
        "compress: condition": lambda x: np.compress(x, x),
        "searchsorted: a": lambda x: np.searchsorted(x, 1),
        "searchsorted: side": lambda x: np.searchsorted(x[0], 1, "middle"),
        "searchsorted: sorter": lambda x: np.searchsorted(x[0], 1, sorter=[0]),
        "digitize: bins": lambda x: np.digitize(x, [0, 2, 1]),
        "interp: fp": lambda x: np.interp(x, [0, 1], [0]),
    }.items():
        with refused(message):
            tw.compile(function, x)(x)
