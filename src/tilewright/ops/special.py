"""Special functions that the kernels have no formula for. Each takes f32, and is as accurate as that needs."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

_SHIFT = 6  # from which on the asymptotic series are good enough
_BERNOULLI = 1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510  # the even ones, from the second
# fmt: off
# Of e^(x²) erfc(x) / t, in t = 3 / (3 + x): a Chebyshev fit. The highest power comes first.
_SCALED_ERFC = (
    -0.00113216512085, 0.062888242131, -0.312025091417, 0.56743761782, -0.47337580878, 0.425226494063, -0.0117623650144,
    0.195101961819, 0.170860228109, 0.188748103124, 0.188032783976,
)
_ERFINV_MIDDLE = (
    2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087, -0.00125372503, -0.00417768164,
    0.246640727, 1.50140941,
)
_ERFINV_ENDS = (
    -0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773, -0.0076224613, 0.00943887047,
    1.00167406, 2.83297682,
)
# fmt: on


def _polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    return functools.reduce(lambda total, coefficient: total * x + coefficient, coefficients)


def _series(x: Any, divisors: list[int]) -> Any:
    """The sum of Bernoulli's numbers over these divisors, each with one more factor of 1 / x²."""
    return _polynomial(1 / (x * x), [number / divisor for number, divisor in zip(_BERNOULLI, divisors)][::-1])


def _angle(x: Any) -> Any:
    """π x, less its multiples of π."""
    return (x - np.rint(x)) * math.pi


def log_gamma(x: Any) -> Any:
    """Stirling's series, after some steps up. Below 0 it reflects."""
    x = x.astype(np.float64)
    z = np.where(x > 0, x, 1 - x)
    far, near = z + _SHIFT, np.minimum(z, 1e40)
    steps = math.prod(near + n for n in range(_SHIFT))
    tail = _series(far, [n * (n - 1) for n in range(2, 17, 2)]) / far
    right = (far - 0.5) * np.log(far) - far + math.log(math.tau) / 2 + tail - np.log(steps)
    found = np.where(x > 0, right, math.log(math.pi) - np.log(abs(np.sin(_angle(x)))) - right)
    return np.where((x == 1) | (x == 2), 0, np.where(np.isinf(x), math.inf, found))


def digamma(x: Any) -> Any:
    x = x.astype(np.float64)
    z = np.where(x > 0, x, 1 - x)
    far = z + _SHIFT
    right = np.log(far) - (0.5 + _series(far, [*range(2, 17, 2)]) / far) / far - sum(1 / (z + n) for n in range(_SHIFT))
    left = np.where(x == np.rint(x), math.nan, right - math.pi / np.tan(_angle(x)))
    return np.where(x > 0, right, np.where(x == 0, -1 / x, left))


def erfc(x: Any) -> Any:
    size = abs(x.astype(np.float64))
    t = 3 / (3 + size)
    tail = np.exp(-size * size) * t * _polynomial(t, _SCALED_ERFC)
    return np.where(x < 0, 2 - tail, np.where(x == 0, 1, tail))


def inverse_erf(x: Any) -> Any:
    """As in Giles, "Approximating the erfinv function"."""
    w = -np.log((1 - x) * (1 + x))
    ratio = np.where(w < 5, _polynomial(w - 2.5, _ERFINV_MIDDLE), _polynomial(np.sqrt(w) - 3, _ERFINV_ENDS))
    return np.where(w == math.inf, w, ratio) * x
