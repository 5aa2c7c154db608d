"""Times a program, and prints the times by `--perf-template`."""

import math
import re
import time
from collections.abc import Callable
from dataclasses import dataclass

from tilewright.bench.problem import Problem

_DEFAULT = "perf,%engine%,%impl%,%name%,%prb%,%Gops%,%+ctime%,%-time%,%-Gflops%,%0time%,%0Gflops%"
_FIELD = re.compile(r"%([-0+]?)([KMG]?)([^%]*)%")
_TEXTS = "engine", "impl", "name", "prb", "desc", "driver", "idx"
_NUMBERS = "ops", "ctime", "time", "flops"
_UNITS = {"": 1, "K": 1e3, "M": 1e6, "G": 1e9}
_LEAST_RUNS = 5


@dataclass(frozen=True)
class Timing:
    """Seconds for one run, and the floating-point operations in it."""

    best: float
    mean: float
    worst: float
    creation: float
    operations: int


def measure(run: Callable[[], object], seconds: float, runs: int) -> tuple[float, float, float]:
    """The best, mean and worst time of exactly `runs` runs or, if that is 0, of as many as fill `seconds`."""
    best, total, worst, count = math.inf, 0.0, 0.0, 0
    deadline = time.perf_counter() + (0 if runs else seconds)
    while (start := time.perf_counter()) < deadline or count < (runs or _LEAST_RUNS):
        run()
        elapsed = time.perf_counter() - start
        best, total, worst, count = min(best, elapsed), total + elapsed, max(worst, elapsed), count + 1
    return best, total / count, worst


def template(text: str) -> str:
    text = _DEFAULT if text in ("def", "csv") else text
    for field in _FIELD.finditer(text):
        if field[3] not in _TEXTS + _NUMBERS:
            raise ValueError(f"unknown field {field[0]}: expected one of {', '.join(_TEXTS + _NUMBERS)}")
    return text


def perf_line(index: int, problem: Problem, implementation: str, timing: Timing) -> str:
    shape = problem.line.rpartition(" ")[2]
    engine = problem["engine"].lower()
    texts = dict(zip(_TEXTS, (engine, implementation, problem.name, problem.line, shape, problem.driver.name, index)))

    def expand(field: re.Match[str]) -> str:
        which, unit, name = field.groups()
        if name in texts:
            return str(texts[name])
        seconds = {"0": timing.mean, "+": timing.worst}.get(which, timing.best)
        numbers = timing.operations, timing.creation * 1e3, seconds * 1e3, timing.operations / seconds
        return f"{numbers[_NUMBERS.index(name)] / _UNITS[unit]:g}"

    return _FIELD.sub(expand, problem["perf-template"])
