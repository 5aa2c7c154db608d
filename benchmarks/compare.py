"""Time the working tree against a commit, within ten minutes. It ends with status 1 if something has become slower.

Each side is a process with its own source of tilewright. They take turns on every problem, and check each other.
"""

import argparse
import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import peers, report, timing
from benchmarks.harness.results import NOTHING_SELECTED, Group, Race

ROUNDS, SECOND_LOOK = 3, 12  # bursts for each side, and as many more for what seems to have lost
LOSS = 0.9  # the ratio below which a problem has lost


class Worker:
    """Runs `serve` on one source tree."""

    def __init__(self, source: Path, threads: int) -> None:
        settings = {"PYTHONPATH": str(source), "OMP_NUM_THREADS": str(threads)}
        command = sys.executable, "-c", "from benchmarks.compare import serve; serve()"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(command, cwd=peers.ROOT, env=os.environ | settings, **pipes)

    def ask(self, problem: object = None) -> None:
        """To compile a problem and run it, or else to time the latest."""
        pickle.dump(problem, self.process.stdin)
        self.process.stdin.flush()

    def answer(self) -> object:
        try:
            return pickle.load(self.process.stdout)
        except EOFError:
            sys.exit("One side has failed: see its error above.")

    def burst(self) -> float:
        self.ask()
        return self.answer()


def serve() -> None:
    from benchmarks.suites import regression

    with contextlib.suppress(EOFError):
        while True:
            if problem := pickle.load(sys.stdin.buffer):
                sides = regression.sides(problem)
                sides[0].call()
                answer = np.array(sides[0].result())
            else:
                answer = min(timing.burst(side.call) for side in sides)
            timing.settle()
            pickle.dump(answer, sys.stdout.buffer)
            sys.stdout.flush()


def races(ours: Worker, theirs: Worker, commit: str, threads: int, match: list[str]) -> Iterator[Race]:
    from benchmarks.suites import regression

    for title, problem in regression.problems(lambda name: not match or any(text in name for text in match)):
        for worker in ours, theirs:
            worker.ask(problem)
        results = [worker.answer() for worker in (ours, theirs)]
        names = f"{problem.name} ({title})", commit
        timing.check([timing.Side(n, lambda: None, r.copy) for n, r in zip(names, results)], problem.tolerance)
        best = np.min([(ours.burst(), theirs.burst()) for _ in range(ROUNDS)], 0)
        for _ in range(SECOND_LOOK):
            if best[1] < LOSS * best[0]:
                best = np.minimum(best, (ours.burst(), theirs.burst()))
        yield Race(Group(title, threads, commit), problem.name, *best, "", problem.flops, np.nan)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    parser.add_argument("commit", nargs="?", default="HEAD", help="default: HEAD")
    parser.add_argument("--match", action="append", default=[], metavar="TEXT", help="only names that contain TEXT")
    parser.add_argument("--threads", type=int, choices=range(1, os.cpu_count() + 1), metavar="N", help="default: all")
    options = parser.parse_args()
    threads = options.threads or len(os.sched_getaffinity(0))
    command = "git", "archive", "--end-of-options", options.commit, "src"
    archive = subprocess.run(command, cwd=peers.ROOT, stdout=subprocess.PIPE)
    if archive.returncode:
        sys.exit(f"git has no source for {options.commit!r}.")
    found: list[Race] = []
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        workers = [Worker(Path(root, "src"), threads) for root in (peers.ROOT, folder)]
        with workers[0].process, workers[1].process:
            try:
                for race in races(*workers, options.commit, threads, options.match):
                    print(report.progress(race, found[-1] if found else None), flush=True)
                    found.append(race)
            except timing.WrongResult as error:
                sys.exit(f"Wrong result: {error}")
    if not found:
        sys.exit(NOTHING_SELECTED)
    print(f"\n{report.table(report.summary(found))}")
    if lost := [{"Class": race.group.title} | report.race_row(race) for race in found if race.ratio < LOSS]:
        sys.exit(f"\nSlower than {options.commit}:\n\n{report.table(lost)}")


if __name__ == "__main__":
    main()
