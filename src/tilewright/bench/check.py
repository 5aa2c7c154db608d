"""Compares a result with the reference's, by benchdnn's thresholds."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tilewright.bench.data import Array, is_integer, limits

EPSILON = 2.0**-23  # f32's, in which kernels compute


@dataclass(frozen=True)
class Tolerance:
    """The error that computing in f32 may cause. The default demands equality."""

    relative: float = 0
    absolute: float = 0
    cancels: bool = False  # the formula subtracts terms near 1, so its small results keep few digits
    of_largest: float = 0  # relative to the largest result, for algorithms that mix neighbouring outputs
    zeros: float = 0.3  # with a greater share of zeros, a match proves too little

    def allowed(self, expected: Array) -> Array:
        size = np.where(np.isfinite(expected), abs(expected), 0)
        tiny = 2 * EPSILON / self.relative if self.cancels else 1e-5
        floor = max(self.absolute, self.of_largest * size.max(initial=0))
        return np.asarray(np.maximum(self.relative * np.where(size > tiny, size, 1), floor))


class Finding(NamedTuple):
    """One result, beside the reference's."""

    name: str
    got: Array
    expected: Array
    wrong: Array
    doubt: str = ""  # why a match would prove too little


def epsilon(dtype: str) -> float:
    return 0 if is_integer(dtype) else float(limits(dtype).eps)


def mismatches(got: Array, expected: Array, dtype: str, tolerance: Tolerance, unrounded: Callable[[], Array]) -> Array:
    """Where two f64 arrays, holding values of `dtype`, differ by too much."""
    wrong: Array = (got != expected) & ~(np.isnan(got) & np.isnan(expected))
    if not wrong.any() or not (tolerance.relative or tolerance.absolute or tolerance.of_largest):
        return wrong
    with np.errstate(invalid="ignore"):
        allowed = np.maximum(tolerance.allowed(expected), epsilon(dtype) * abs(expected))
        wrong &= ~((abs(got - expected) <= allowed) & np.isfinite(expected))
        if wrong.any() and limits(dtype).bits <= 32 and dtype != "f32":
            # A value within the allowed error of a tie may round to either neighbour.
            exact = unrounded()
            wrong &= ~(abs(exact - (got + expected) / 2) <= tolerance.allowed(exact))
    return wrong


def mistrusted(expected: Array, tolerance: Tolerance) -> bool:
    return expected.size >= 10 and bool(np.mean(expected == 0) > tolerance.zeros)
