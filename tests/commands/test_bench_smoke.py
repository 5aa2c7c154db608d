"""oneDNN's own benchdnn inputs, which are kept beside the repository."""

import math

import pytest

import tilewright as tw
from tests.conformance import INPUTS, files
from tests.support import unavailable
from tilewright.bench.runner import Status, run
from tilewright.bench.script import Script

pytestmark = pytest.mark.further
PARTS = 8  # of a long file, for parallel test processes to share

# How many problems benchdnn finds in each driver's smoke and ci files.
COUNTS = {
    "conv": (252, 49518),
    "deconv": (224, 34368),
    "ip": (48, 28941),
    "matmul": (208, 13517),
    "pool": (396, 3840),
    "eltwise": (210, 4800),
    "binary": (250, 6040),
    "softmax": (104, 13888),
    "reorder": (1152, 9834),
    "bnorm": (100, 4445),
    "lnorm": (188, 10128),
    "gnorm": (188, 3440),
    "lrn": (144, 432),
    "prelu": (32, 1152),
    "reduction": (784, 9120),
    "resampling": (72, 704),
    "shuffle": (20, 96),
    "concat": (150, 2880),
    "sum": (52, 1408),
    "brgemm": (704, 56448),
}


@pytest.fixture(autouse=True)
def inputs():
    if not INPUTS.is_dir():
        unavailable(f"oneDNN's benchdnn inputs are not in {INPUTS}")


def problems(driver, suite):
    return [problem for _, problem in Script([f"--{driver}", f"--batch={INPUTS / driver}/test_{driver}_{suite}"])]


def not_passed(chosen):
    results = {problem.line: run(problem) for problem in chosen}
    return {line: result for line, result in results.items() if result.status is not Status.PASSED}


@pytest.mark.parametrize("driver", COUNTS)
def test_files_expand_as_in_benchdnn(driver):
    assert (len(problems(driver, "smoke")), len(problems(driver, "ci"))) == COUNTS[driver]


@pytest.mark.parametrize("name, count", [("augru", 240), ("gru", 1092), ("lstm", 3666), ("rnn", 11784)])
def test_rnn_files_expand_as_in_benchdnn(name, count):
    assert len([*Script(["--rnn", f"--batch={INPUTS}/rnn/test_{name}_ci"])]) == count


@pytest.mark.parametrize("driver", COUNTS)
def test_smoke_problems_pass(driver):
    assert not_passed(problems(driver, "smoke")) == {}


@pytest.mark.parametrize("driver", [*COUNTS, "rnn"])
def test_a_sample_of_the_ci_files_passes(driver):
    chosen = [file for file in files(INPUTS, 8, None) if file.sample and file.path.parent.name == driver]
    sample = {problem.line: problem for file in chosen for _, problem in Script(file.arguments)}
    failed = not_passed(sample.values())
    assert len(failed) < len(sample)
    assert {line: result for line, result in failed.items() if result.status is not Status.SKIPPED} == {}


@pytest.mark.parametrize("part", range(PARTS))
def test_graph_problems_pass(part):
    """All but those whose reference takes seconds."""
    found = problems("graph", "ci")
    assert len(found) == 215
    sizes = (
        [math.prod(size or 1 for size in t.shape or ()) for t in tw.graph.load(p.shape).tensors.values()] for p in found
    )
    small = [problem for problem, each in zip(found, sizes) if sum(each) < 3_000_000]
    assert len(small) > 100
    assert not_passed(small[part::PARTS]) == {}


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("suite, count", [("sparse_ci", 336), ("grouped_ci", 358)])
def test_sparse_and_grouped_matmuls_pass(suite, count, part):
    found = problems("matmul", suite)
    assert len(found) == count
    assert not_passed(found[part::PARTS]) == {}
