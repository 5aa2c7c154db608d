"""Special functions that the kernels have no formula for. Each takes f64, and is as accurate as an f32 needs."""

import math
from typing import Any

import numpy as np

import tilewright as tw

_SHIFT = 6  # from which on the asymptotic series are good enough
_BERNOULLI = 1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510  # the even ones, from the second


def _series(x: Any, divisors: list[int]) -> Any:
    """The sum of Bernoulli's numbers over these divisors, each with one more factor of 1 / x²."""
    total: Any = 0.0
    step = 1 / (x * x)
    for number, divisor in reversed([*zip(_BERNOULLI, divisors)]):
        total = total * step + number / divisor
    return total


def _angle(x: Any) -> Any:
    """π x, less its multiples of π."""
    return (x - np.rint(x)) * math.pi


def log_gamma(x: Any) -> Any:
    """Stirling's series, after some steps up. Below 0 it reflects."""
    z = np.where(x > 0, x, 1 - x)
    far, near = z + _SHIFT, np.minimum(z, 1e40)
    steps = math.prod(near + n for n in range(_SHIFT))
    tail = _series(far, [n * (n - 1) for n in range(2, 17, 2)]) / far
    right = (far - 0.5) * np.log(far) - far + math.log(math.tau) / 2 + tail - np.log(steps)
    found = np.where(x > 0, right, math.log(math.pi) - np.log(abs(np.sin(_angle(x)))) - right)
    return np.where((x == 1) | (x == 2), 0, np.where(np.isinf(x), math.inf, found))


def digamma(x: Any) -> Any:
    z = np.where(x > 0, x, 1 - x)
    far = z + _SHIFT
    right = np.log(far) - (0.5 + _series(far, [*range(2, 17, 2)]) / far) / far - sum(1 / (z + n) for n in range(_SHIFT))
    left = np.where(x == np.rint(x), math.nan, right - math.pi / np.tan(_angle(x)))
    return np.where(x > 0, right, np.where(x == 0, -1 / x, left))


def inverse_erf(x: Any) -> Any:
    """Winitzki's estimate, and two steps of Halley's method."""
    logarithm = np.log1p(-x * x)
    half = logarithm / 2 + 2 / (math.pi * 0.147)
    y = np.copysign(np.sqrt(np.maximum(np.sqrt(half * half - logarithm / 0.147) - half, 0)), x)
    for _ in range(2):
        step = (tw.eltwise(y, "erf") - x) * np.exp(y * y) * (math.sqrt(math.pi) / 2)
        y = y - step / (1 + y * step)
    return np.copysign(np.where(abs(x) == 1, math.inf, y), x)
