"""The method of every race: check, alternate the sides in short bursts, and take each one's best."""

import math
import time
import timeit
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

BURST = 0.025  # seconds that one side runs before the next has its turn
SAMPLE = 2e-4  # shorter calls are timed several at once, so that reading the clock does not show
TICK = 0.01  # the longest that the kernel takes to account for a running thread


class WrongResult(Exception):
    """Two sides disagree, so their times mean nothing."""


@dataclass(frozen=True)
class Side:
    """One way to solve a problem."""

    name: str
    call: Callable[[], object]
    result: Callable[[], np.ndarray]  # what the last call computed
    prepare: Callable[[], object] = lambda: None  # runs before each burst, untimed
    overhead: float = 0  # seconds of each call that are the binding's, not the library's


def race(sides: Sequence[Side], tolerance: float, rounds: int) -> list[float]:
    """Each side's best time for a call, in seconds."""
    check(sides, tolerance)
    best = [math.inf] * len(sides)
    for _ in range(rounds):
        for index, side in enumerate(sides):
            side.prepare()
            settle()
            best[index] = min(best[index], burst(side.call) - side.overhead)
    return best


def check(sides: Sequence[Side], tolerance: float) -> None:
    """Run each side once. All must match the last, within `tolerance` times its largest value."""
    for side in sides:
        side.prepare()
        side.call()
    results = [side.result() for side in sides]
    step = int(np.issubdtype(results[-1].dtype, np.integer))  # a near tie may round either way
    *results, expected = (np.asarray(result, np.float32) for result in results)
    bound = tolerance * np.abs(expected).max() + step
    for side, result in zip(sides, results):
        error = np.abs(result - expected).max() if result.shape == expected.shape else math.inf
        if not error <= bound:  # so that NaN fails
            raise WrongResult(f"{side.name} differs from {sides[-1].name} by {error:.3g}; {bound:.3g} is allowed")


def burst(call: Callable[[], object]) -> float:
    """The best time for a call, over at least `BURST` seconds of them."""
    timer, count, best = timeit.Timer(call), 1, math.inf
    deadline = time.perf_counter() + BURST
    while best == math.inf or time.perf_counter() < deadline:
        best = min(best, timer.timeit(count) / count)
        count = math.ceil(SAMPLE / best)
    return best


def settle() -> None:
    """Wait until no thread of this process runs: a pool spins after a call, and would slow the other side."""
    for _ in range(200):
        before = time.process_time()
        time.sleep(TICK)
        if time.process_time() - before < TICK / 10:
            return
    raise RuntimeError("a thread pool never stops spinning, so no race is fair: is OMP_WAIT_POLICY set to active?")
