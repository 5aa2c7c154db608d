"""Quantiles, histograms, SciPy's special functions and the like, against NumPy and SciPy themselves."""

import numpy as np
import pytest
from scipy import special

import tilewright as tw
from tests.support import refused

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def quantiles(x):
    holed = np.where(x > 0, np.nan, x)
    return [
        np.percentile(x, 90.0),
        np.percentile(x, [[0.0, 25, 100]], axis=0, keepdims=True),
        *(np.quantile(x, 0.5, 1, method=method) for method in ("lower", "higher", "nearest", "midpoint")),
        np.quantile(holed, 0.3, axis=1),
        np.nanquantile(holed, 0.3, axis=1),
        np.nanmedian(holed, axis=0),
    ]


def histograms(x):
    return [
        *np.histogram(x),
        *np.histogram(x, 4, (-2, 2), weights=x * x),
        *np.histogram(x, [-9, 0, 0.5, 3], density=True),
    ]


def others(x):
    return [
        np.nancumsum(np.where(x > 0, np.nan, x), 0),
        np.ediff1d(x, to_end=x[:, 0]),
        np.unwrap(x, axis=0),
        *np.unravel_index(np.argsort(x, None, kind="stable"), x.shape),
        np.ravel_multi_index((x.argmax(1), x.argmin(1)), (4, 5)),
        np.vander(x[:, 0], 3),
        *(np.linalg.matrix_power(x.T @ x, n) for n in (0, 5)),
    ]


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
@pytest.mark.parametrize("function", [quantiles, histograms, others])
def test_they_follow_numpy(function, dtype):
    program = tw.compile(function, tw.Desc(("n", 4), np.dtype(dtype)), engine="reference")
    for rows in (9, 1) if function is quantiles else (9, 1, 0):
        x = (np.random.default_rng(rows).standard_normal((rows, 4)) * 3).astype(dtype)
        for got, expected in zip(program(x), function(x), strict=True):
            np.testing.assert_allclose(got, expected, 1e-5, 1e-6)
            assert got.shape == expected.shape


def test_special_functions_keep_their_tails():
    def function(x):
        unary = special.erf, special.erfc, special.ndtr, special.expit, special.log_expit, special.logit
        return [*(each(x) for each in unary), special.xlogy(x, abs(x))]

    x = np.array([-np.inf, -25, -1.5, -1e-9, 0, 1e-9, 0.5 + 1e-9, 0.9, 1, 25, np.inf, np.nan])
    for got, expected in zip(tw.compile(function, x)(x), function(x), strict=True):
        np.testing.assert_allclose(got, expected, 1e-12)


@pytest.mark.parametrize(
    "function, cause",
    [
        (lambda x: np.percentile(x, 101), "percentile: q"),
        (lambda x: np.quantile(x[:0], 0.5), "quantile: a"),
        (lambda x: np.histogram(x, [1, 0]), "histogram: bins"),
        (lambda x: np.histogram(x / 0), "histogram: range"),
        (lambda x: np.unravel_index(x.astype(int), (1, 2)), "unravel_index: indices"),
    ],
)
def test_bad_arguments_are_refused(function, cause):
    with refused(cause):
        tw.compile(function, np.arange(3.0), engine="reference")(np.arange(3.0))
