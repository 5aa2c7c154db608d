"""Times a program, and prints the times by `--perf-template`."""

import math
import re
import time
from collections.abc import Callable
from dataclasses import dataclass

from tilewright.bench.problem import Problem

_LEAST_RUNS = 5
_TIMES = "%Gops%,%+ctime%,%-time%,%-Gflops%,%0time%,%0Gflops%"
_TEMPLATES = {
    "def": f"perf,%engine%,%impl%,%name%,%prb%,{_TIMES}",
    "csv": f"perf,%engine%,%impl%,%name%,%options%,%attr%,%DESC%,{_TIMES}",
}
_FIELD = re.compile(r"%([-0+]?)([KMG]?)([^%]*)%")
_UNITS = {"": 1, "K": 1e3, "M": 1e6, "G": 1e9}
_TEXTS = "engine", "impl", "name", "prb", "desc", "DESC", "driver", "idx", "attr", "options"
_NUMBERS = "ops", "flops", "time", "ctime", "cpdtime", "cptime", "ibytes", "obytes", "iobytes", "bw", "clocks", "freq"
# The options that each field prints: the first that the driver has, or nothing.
_OPTIONS: dict[str, tuple[str, ...]] = {
    name: (name,)
    for names in ("activation alg axis dir direction group mb prop", "dt ddt tag dtag wtag stat_tag ctx-init ctx-exe")
    for name in names.split()
}
_OPTIONS |= {"cfg": ("cfg", "dt"), "sdt": ("sdt", "dt"), "stag": ("stag", "tag"), "flags": ("flags", "oflag")}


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


def template(text: str) -> str:
    text, names = _TEMPLATES.get(text, text), (*_TEXTS, *_NUMBERS, *_OPTIONS)
    for field in _FIELD.finditer(text):
        if field[3] not in names:
            raise ValueError(f"unknown field {field[0]}: expected one of {', '.join(names)}")
    return text


def perf_line(index: int, problem: Problem, implementation: str, timing: Timing) -> str:
    texts = _texts(problem) | {"idx": str(index), "impl": implementation}

    def expand(field: re.Match[str]) -> str:
        which, unit, name = field.groups()
        if name in texts:
            return texts[name]
        seconds = {"0": timing.mean, "+": timing.worst}.get(which, timing.best)
        return f"{_numbers(timing, seconds)[name] / _UNITS[unit]:g}"

    return _FIELD.sub(expand, problem["perf-template"])


def _texts(problem: Problem) -> dict[str, str]:
    *options, descriptor = problem.line.split(" ")
    written = problem.texts
    sizes = re.findall(r"[0-9][0-9x.]*", descriptor.partition("n")[0]) if problem.driver.case else [problem.shape]
    return {
        **{field: next((written[name] for name in names if name in written), "") for field, names in _OPTIONS.items()},
        "engine": problem["engine"].lower(),
        "driver": problem.driver.name,
        "name": problem.name,
        "prb": problem.line,
        "desc": descriptor,
        "DESC": ",".join(sizes),
        "attr": " ".join(option for option in options if option.startswith("--attr-")),
        "options": ",".join(written[name] for name in problem.driver.options),
    }


def _numbers(timing: Timing, seconds: float) -> dict[str, float]:
    """Compiling is one step here, and no clocks are counted."""
    moved = timing.read + timing.written
    return {
        **dict.fromkeys(("ctime", "cptime"), timing.creation * 1e3),
        **dict.fromkeys(("cpdtime", "clocks", "freq"), 0),
        "time": seconds * 1e3,
        "ops": timing.operations,
        "flops": timing.operations / seconds,
        "ibytes": timing.read,
        "obytes": timing.written,
        "iobytes": moved,
        "bw": moved / seconds,
    }
