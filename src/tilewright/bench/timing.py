"""Times a program."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

_LEAST_RUNS = 5


@dataclass(frozen=True)
class Timing:
    """Seconds for one run, and the floating-point operations and bytes in it."""

    best: float
    mean: float
    worst: float
    creation: float
    operations: int
    read: int
    written: int


def measure(run: Callable[[], object], seconds: float, runs: int) -> tuple[float, float, float]:
    """The best, mean and worst time of exactly `runs` runs or, if that is 0, of as many as fill `seconds`."""
    best, total, worst, count = math.inf, 0.0, 0.0, 0
    deadline = time.perf_counter() + (0 if runs else seconds)
    while (start := time.perf_counter()) < deadline or count < (runs or _LEAST_RUNS):
        run()
        elapsed = time.perf_counter() - start
        best, total, worst, count = min(best, elapsed), total + elapsed, max(worst, elapsed), count + 1
    return best, total / count, worst
