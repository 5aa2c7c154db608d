"""The elementary functions, in units of the last place, over every binade of f32."""

import numpy as np
import pytest

import tilewright as tw
from tests.support import reference

pytestmark = pytest.mark.usefixtures("isa")

TINY = float(np.finfo(np.float32).tiny)
EVERY_BINADE = np.arange(0, 1 << 32, 32_771).astype(np.uint32).view(np.float32)
WHERE_THEY_BEND = np.concatenate([np.linspace(-reach, reach, 30_001, dtype=np.float32) for reach in (2, 15, 110)])
X = np.concatenate([EVERY_BINADE[np.isfinite(EVERY_BINADE)], WHERE_THEY_BEND])


def errors(*algorithm):
    """Each error in ulps of the exact result, and that result."""
    exact = reference(lambda x: tw.eltwise(x, *algorithm), X.astype(np.float64))
    result = tw.eltwise(X, *algorithm)
    with np.errstate(all="ignore"):
        rounded = exact.astype(np.float32)
        agree = (result == rounded) | (np.isnan(result) & np.isnan(rounded))
        return np.where(agree, 0, abs(result - exact) / np.spacing(abs(rounded))), exact


def assert_within(error, allowed):
    wrong = ~(error <= allowed)
    assert not wrong.any(), f"{error[wrong]} ulps at {X[wrong]}"


@pytest.mark.parametrize("algorithm", ["abs", "relu", "round", "sqrt", "square", "clip"])
def test_correctly_rounded(algorithm):
    assert_within(errors(algorithm)[0], 0)


@pytest.mark.parametrize(
    ("algorithm", "ulps"),
    [
        (("exp",), 1.5),
        (("log",), 1.5),
        (("tanh",), 3),
        (("elu",), 2),
        (("soft_relu",), 4),
        (("soft_relu", -1), 4),
        (("pow", 1, 3), 2),
        (("pow", 1, -2), 3),
        (("pow", 1, 0.5), 0),
        (("pow", 1, 1.5), 2),
        (("pow", 1, 11), 1),
        (("pow", 1, -0.375), 1),
    ],
    ids=str,
)
def test_whole_range(algorithm, ulps):
    assert_within(errors(*algorithm)[0], ulps)


@pytest.mark.parametrize(
    ("algorithm", "ulps", "argument"),
    [
        ("logistic", 4, lambda x: 0),
        ("swish", 5, lambda x: 0),
        ("mish", 6, lambda x: 0),
        ("gelu_erf", 8, lambda x: x * x / 2),
        ("gelu_tanh", 8, lambda x: 1.6 * abs(x) + 0.072 * abs(x) ** 3),
    ],
)
def test_gated_functions_keep_their_precision_in_the_tail(algorithm, ulps, argument):
    """Their tail is e^-argument, so each of the five or so roundings of `argument` costs up to `argument` ulps."""
    error, exact = errors(algorithm)
    x = X.astype(np.float64)
    gate_is_subnormal = (x < -1) & (abs(exact) < TINY * abs(x if algorithm != "logistic" else 1))
    assert_within(np.where(gate_is_subnormal, 0, error), ulps + 5 * argument(np.minimum(x, 0)))
    assert (abs(tw.eltwise(X, algorithm)) <= 2 * TINY * abs(x))[gate_is_subnormal].all()


def test_softmax_of_logits_that_would_overflow_exp():
    x = np.float32([[1e4, 1e4, -1e4, 1e4, 1e4], [-3e38, 3e38, 0, 0, 0]])
    np.testing.assert_array_equal(tw.softmax(x), [[0.25, 0.25, 0, 0.25, 0.25], [0, 1, 0, 0, 0]])


@pytest.mark.parametrize("algorithm", ["nearest", "linear"])
def test_the_gradient_of_a_great_enlargement_keeps_its_precision(algorithm):
    """Each source pixel gathers thousands of terms, and by symmetry a quarter of the whole."""
    diff, src = np.full((1, 3, 200, 200), 0.1, np.float32), np.zeros((1, 3, 2, 2), np.float32)
    (gradient,) = tw.backward.resample(diff, src, (200, 200), algorithm)
    np.testing.assert_allclose(gradient, 100 * 100 * float(np.float32(0.1)), rtol=4 * 2.0**-23)
