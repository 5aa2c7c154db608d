"""The method of every race: check, alternate the sides in short bursts, and take each one's best."""

import itertools
import math
import time
import timeit
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

BURST = 0.025  # seconds that one side runs before the next has its turn
SAMPLE = 2e-4  # shorter calls are timed several at once, so that reading the clock does not show
ROTATING_SAMPLE = 5e-3  # so that the best time is not that of one lucky copy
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
    sample: float = SAMPLE

    def rotating(self, others: Sequence[Callable[[], object]]) -> "Side":
        """This side, with each call going to the next of its own and `others`."""
        if not others:
            return self
        calls = itertools.cycle([self.call, *others])
        return replace(self, call=lambda: next(calls)(), sample=ROTATING_SAMPLE)


def race(sides: Sequence[Side], tolerance: float, rounds: int) -> list[float]:
    check(sides, tolerance)
    return best_times(sides, rounds)


def best_times(sides: Sequence[Side], rounds: int) -> list[float]:
    """Each side's best time for a call, in seconds."""
    best = [math.inf] * len(sides)
    for _ in range(rounds):
        for index, side in enumerate(sides):
            side.prepare()
            settle()
            best[index] = min(best[index], burst(side.call, side.sample) - side.overhead)
    return best


def check(sides: Sequence[Side], tolerance: float) -> None:
    """Run each side once. All must match the last, within `tolerance` times its largest value."""
    for side in sides:
        side.prepare()
        side.call()
    results = [side.result() for side in sides]
    step = int(np.issubdtype(results[-1].dtype, np.integer))  # a near tie may round either way
    precision = np.float64 if results[-1].dtype == np.float64 else np.float32
    *results, expected = (np.asarray(result, precision) for result in results)
    bound = tolerance * np.abs(expected).max() + step
    for side, result in zip(sides, results):
        error = np.abs(result - expected).max() if result.shape == expected.shape else math.inf
        if not error <= bound:  # so that NaN fails
            raise WrongResult(f"{side.name} differs from {sides[-1].name} by {error:.3g}; {bound:.3g} is allowed")


def burst(call: Callable[[], object], sample: float = SAMPLE) -> float:
    """The best time for a call, over at least `BURST` seconds of them."""
    timer, count, best = timeit.Timer(call), 1, math.inf
    deadline = time.perf_counter() + BURST
    while best == math.inf or time.perf_counter() < deadline:
        elapsed = timer.timeit(count)
        if elapsed >= sample / 2:
            best = min(best, elapsed / count)
        count = math.ceil(count * sample / elapsed)
    return best


def settle() -> None:
    """Wait until no thread of this process runs: a pool spins after a call, and would slow the other side."""
    for _ in range(200):
        before = time.process_time()
        time.sleep(TICK)
        if time.process_time() - before < TICK / 10:
            return
    raise RuntimeError("a thread pool never stops spinning, so no race is fair: is OMP_WAIT_POLICY set to active?")
