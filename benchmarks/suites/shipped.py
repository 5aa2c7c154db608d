"""Published models, in fresh processes of tilewright, ONNX Runtime and OpenVINO in turn."""

import json
import math
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from benchmarks.backends.published import CALLS, MODELS, Published
from benchmarks.harness import peers
from benchmarks.harness.model_report import CHECKS, MEASURES, figure_name
from benchmarks.harness.peers import LIBRARIES, ONNX_RUNTIME, OPENVINO, OURS
from benchmarks.harness.results import Figure
from benchmarks.harness.timing import WrongResult
from benchmarks.suites.startup import environment

LEAST_ROUNDS, PATIENCE = 2, 15  # a model gets no further round after so many seconds


def figures(wants: Callable[[str], bool], threads: int, rounds: int) -> Iterator[Figure]:
    """A model that fails a check has its figures too, and the error comes after the last model's."""
    faults = []
    for name in filter(wants, MODELS):
        peers.install_openvino()
        with tempfile.TemporaryDirectory() as folder:
            measured, checks = _measured(MODELS[name], Path(folder), threads, rounds)
        for library in LIBRARIES:
            values = zip(MEASURES.items(), measured.get(library, [math.nan] * len(MEASURES)))
            yield from (Figure(figure_name(name, library, each), value, unit) for (each, unit), value in values)
        for check, holds in zip(CHECKS, checks):
            yield Figure(figure_name(name, OURS, check), holds, "check")
            faults += [f"{name} fails the check {check!r}"] * (not holds)
    if faults:
        raise WrongResult("; ".join(faults))


def _measured(model: Published, folder: Path, threads: int, rounds: int) -> tuple[dict[str, list[float]], list[bool]]:
    """The `MEASURES` of each library that runs the model, and our `CHECKS`."""
    path = os.fspath(model.path())
    Path(path).read_bytes()  # into the page cache
    for call in range(CALLS):
        (folder / f"feeds{call}").write_bytes(pickle.dumps(model.feeds(call)))

    def fresh(task: str, library: str) -> dict:
        """Empty if it fails."""
        command = sys.executable, "-m", "benchmarks.suites.fresh", task, library, path, str(threads), folder
        settings = {"cwd": peers.ROOT, "env": environment(str(folder / "cache")), "errors": "replace"}
        process = subprocess.run(command, capture_output=True, **settings)
        if process.returncode:
            reason = " ".join(" ".join(process.stderr.splitlines()[-2:]).split())
            print(f"{library} failed to {task} {Path(path).name} ({process.returncode}): {reason}", file=sys.stderr)
        return {} if process.returncode else json.loads(process.stdout.splitlines()[-1])

    cold = {library: fresh("start", library) for library in (OURS, OPENVINO)}  # ONNX Runtime has no cache
    exports = cold[OURS] and fresh("export", OURS).get("is_same")
    runs: dict[str, list[dict]] = {library: [] for library in LIBRARIES if cold.get(library, True)}
    began = time.monotonic()
    for done in range(rounds):
        if done < LEAST_ROUNDS or time.monotonic() - began < PATIENCE:
            runs = {library: [*past, found] for library, past in runs.items() if (found := fresh("serve", library))}

    measured = {}
    for library, found in runs.items():
        warm, steady, peak = (min(each[name] for each in found) for name in ("start", "steady", "peak"))
        new = float(np.min([each["new"] for each in found], 0).mean())
        error = _error(folder / library, folder / ONNX_RUNTIME) if ONNX_RUNTIME in runs else math.nan
        measured[library] = [error, cold[library]["start"] if library in cold else warm, warm, steady, new, peak / 1e6]
    is_right = OURS in runs and measured[OURS][0] < model.tolerance
    is_compiled = OURS in runs and not any(each["kernels"] for each in (cold[OURS], *runs[OURS]))
    return measured, [is_right, is_compiled, bool(exports)]


def _error(*files: Path) -> float:
    """The largest difference in any result, over that result's largest value."""
    pairs = [*zip(*(pickle.loads(file.read_bytes()) for file in files), strict=True)]
    if any(got.shape != expected.shape for got, expected in pairs):
        return math.inf
    return float(np.max([np.abs(got - expected).max() / np.abs(expected).max() for got, expected in pairs]))
