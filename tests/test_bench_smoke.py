"""oneDNN's own benchdnn inputs, which are kept beside the repository."""

from pathlib import Path

import pytest
from support import unavailable

from tilewright.bench.runner import Status, run
from tilewright.bench.script import Script

pytestmark = pytest.mark.further
INPUTS = Path(__file__).resolve().parents[2] / "shared" / "benchdnn-inputs"

# How many problems benchdnn finds in each driver's smoke and ci files.
COUNTS = {
    "conv": (252, 49518),
    "ip": (48, 28941),
    "matmul": (208, 13517),
    "pool": (396, 3840),
    "eltwise": (210, 4800),
    "binary": (250, 6040),
    "softmax": (104, 13888),
    "reorder": (1152, 9834),
}


def problems(driver, suite):
    if not INPUTS.is_dir():
        unavailable(f"oneDNN's benchdnn inputs are not in {INPUTS}")
    return [problem for _, problem in Script([f"--{driver}", f"--batch={INPUTS / driver}/test_{driver}_{suite}"])]


@pytest.mark.parametrize("driver", COUNTS)
def test_files_expand_as_in_benchdnn(driver):
    assert (len(problems(driver, "smoke")), len(problems(driver, "ci"))) == COUNTS[driver]


@pytest.mark.parametrize("driver", COUNTS)
def test_forward_smoke_problems_pass(driver):
    forward = [problem for problem in problems(driver, "smoke") if "--dir=BWD" not in problem.line]
    results = {problem.line: run(problem) for problem in forward}
    # The pooling file has windows that lie wholly in the padding, and so have no average.
    senseless = {line for line, result in results.items() if result.status is Status.SKIPPED and "avg_np" in line}
    assert {line: r for line, r in results.items() if r.status is not Status.PASSED and line not in senseless} == {}
