"""Runs oneDNN's own benchdnn files: `make conformance`.

Each file is one `tilewright bench` command with a log of its own, from which an interrupted run goes on.
"""

import argparse
import hashlib
import os
import re
import shlex
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness.peers import ROOT
from benchmarks.harness.report import table, write
from tilewright.bench.runner import Status
from tilewright.bench.script import Script

INPUTS = ROOT.parent / "shared" / "benchdnn-inputs"
PAGE = ROOT / "docs" / "reference" / "bench.md"
_LINE = re.compile(r"^(\d+):([A-Z_]+) (?:\((.*)\) )?\(\d+ ms\) __REPRO: (.*)\n", re.MULTILINE)
_COLUMNS = "PASSED", "SKIPPED", "MISTRUSTED"


class Outcome(NamedTuple):
    status: Status
    reason: str
    line: str


@dataclass(frozen=True)
class File:
    path: Path
    sample: int
    logs: Path

    @property
    def arguments(self):
        return [f"--{self.path.parent.name}", f"--sample={self.sample}", f"--batch={self.path}"]

    @property
    def log(self):
        return self.logs / f"{self.path.name}.log"

    def outcomes(self):
        """By index. A later line replaces an earlier one."""
        found = _LINE.findall(self.log.read_text() if self.log.exists() else "")
        return {int(index): Outcome(Status[status], *rest) for index, status, *rest in found}

    def run(self):
        """What has not run yet, and once more what has failed."""
        problems, before = dict(Script(self.arguments)), self.outcomes()
        for index in [index for index in problems if index in before and before[index].status.failed]:
            self._again(index, problems[index].line)
        while missing := sorted(problems.keys() - self.outcomes().keys()):
            with self.log.open("a") as log:
                code = _bench([f"--start={missing[0]}", *self.arguments], stdout=log).returncode
            if stopped := sorted(problems.keys() - self.outcomes().keys()):
                self._again(stopped[0], problems[stopped[0]].line, f"the process ended with {code}")
        return {index: outcome for index, outcome in self.outcomes().items() if index in problems}

    def _again(self, index, line, crash=None):
        """Runs one problem by itself, unless it has just crashed."""
        done = crash or _bench(line.split(), stdout=subprocess.PIPE, text=True).stdout
        found = _LINE.search(done)
        text = (
            found[0].partition(":")[2] if found else f"FAILED ({crash or 'the process ended'}) (0 ms) __REPRO: {line}\n"
        )
        with self.log.open("a") as log:
            log.write(f"{index}:{text}")


def _bench(arguments, **keywords):
    environment = {"OMP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "1"} | os.environ  # the files share the cores
    done = subprocess.run([sys.executable, "-m", "tilewright", "bench", *arguments], env=environment, **keywords)
    if done.returncode in (130, -2):
        raise KeyboardInterrupt
    return done


def _logs():
    source = hashlib.sha256(b"".join(path.read_bytes() for path in sorted((ROOT / "src").rglob("*.py"))))
    return ROOT / ".conformance" / source.hexdigest()[:12]


def files(inputs, sample, logs):
    smoke = [File(path, 0, logs) for path in sorted(inputs.glob("*/test_*_smoke"))]
    return smoke + [File(path, sample, logs) for path in sorted(inputs.glob("*/test_*_ci"))]


def counts(outcomes):
    found = Counter(outcome.status.name for outcome in outcomes)
    row = {"Run": len(outcomes)} | {name.title(): found[name] for name in _COLUMNS}
    return row | {"Failed": sum(outcome.status.failed for outcome in outcomes)}


def tables(results):
    everything = [outcome for outcomes in results.values() for outcome in outcomes]
    rows = [{"File": f"`{name}`"} | counts(outcomes) for name, outcomes in results.items()]
    rows.append({"File": "All"} | counts(everything))
    skipped = Counter(re.sub(r"\(.*?\)", "…", each.reason) for each in everything if each.status is Status.SKIPPED)
    reasons = [{"Skipped": count, "Because": reason} for reason, count in skipped.most_common()]
    return "\n\n".join(
        table([{key: str(cell) for key, cell in row.items()} for row in part]) for part in (rows, reasons)
    )


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="run only the files whose names contain one of these")
    parser.add_argument("--inputs", type=Path, default=INPUTS, help="oneDNN's tests/benchdnn/inputs")
    parser.add_argument("--sample", type=int, default=2000, help="problems from each ci file")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--logs", type=Path, default=_logs(), help="by default, a folder for this source")
    parser.add_argument("--page", type=Path, default=PAGE, help="where a run of all files writes its counts")
    options = parser.parse_args(arguments)
    chosen = files(options.inputs.absolute(), options.sample, options.logs)
    chosen = [file for file in chosen if any(name in file.path.name for name in options.names or [""])]
    if not chosen:
        parser.error(f"no such test_*_smoke or test_*_ci files in the folders of {options.inputs}")
    options.logs.mkdir(parents=True, exist_ok=True)
    results = {}
    with ThreadPoolExecutor(options.jobs) as pool:
        for file, found in zip(chosen, pool.map(File.run, chosen)):
            results[file.path.name] = outcomes = list(found.values())
            print(file.path.name, *(f"{name.lower()}:{count}" for name, count in counts(outcomes).items()), flush=True)
            for status, reason, line in outcomes:
                if status.failed:
                    print(f"  {status.name} ({reason}): tilewright bench {shlex.join(line.split())}", flush=True)
    if not options.names:
        write(options.page, tables(results).strip())
    return int(any(outcome.status.failed for outcomes in results.values() for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
