"""Runs a script, and prints benchdnn's status lines and summary."""

import time
from collections import Counter
from collections.abc import Callable

from tilewright.bench.perf import perf_line
from tilewright.bench.runner import Status, run
from tilewright.bench.script import Script
from tilewright.core.errors import printable


def report(script: Script, echo: Callable[[str], object]) -> int:
    """Returns the exit code: 1 if any problem failed, else 0."""

    def write(line: str) -> None:
        echo("\t".join(map(printable, line.split("\t"))))  # a tab can only be from the user's own --perf-template

    counts: Counter[Status] = Counter()
    for index, problem in script:
        for _ in range(problem["repeats-per-prb"]):
            if problem["verbose"]:
                write(f"run: {problem.line}")
            start = time.perf_counter()
            result = run(problem)
            milliseconds = (time.perf_counter() - start) * 1e3
            counts[result.status] += 1
            for detail in result.details:
                write(detail)
            reason = f" ({' '.join(result.reason.split())})" if result.reason else ""
            write(f"{index}:{result.status.name}{reason} ({milliseconds:.0f} ms) __REPRO: {problem.line}")
            if result.timing:
                write(perf_line(index, problem, result.implementation, result.timing))
    failed = sum(count for status, count in counts.items() if status.failed)
    summary = {
        "tests": counts.total(),
        "passed": counts[Status.PASSED] + counts[Status.EXECUTED] + counts[Status.INITIALIZED],
        "skipped": counts[Status.SKIPPED],
        "mistrusted": counts[Status.MISTRUSTED],
        "unimplemented": counts[Status.UNIMPLEMENTED],
        "invalid_arguments": counts[Status.INVALID_ARGUMENTS],
        "failed": failed,
        "listed": counts[Status.LISTED],
    }
    write(" ".join(f"{name}:{count}" for name, count in summary.items()))
    return int(failed > 0)
