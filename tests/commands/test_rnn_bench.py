"""benchdnn's RNN files. There is no smoke file for this driver, so each ci file is sampled."""

import random

import pytest

from tests.commands.test_bench_smoke import INPUTS
from tests.support import unavailable
from tilewright.bench.runner import Status, run
from tilewright.bench.script import Script

pytestmark = pytest.mark.further


@pytest.mark.parametrize("name, count", [("augru", 240), ("gru", 1092), ("lstm", 3666), ("rnn", 11784)])
def test_a_sample_of_each_file_passes(name, count):
    if not INPUTS.is_dir():
        unavailable(f"oneDNN's benchdnn inputs are not in {INPUTS}")
    problems = [problem for _, problem in Script(["--rnn", f"--batch={INPUTS}/rnn/test_{name}_ci"])]
    assert len(problems) == count
    results = {problem.line: run(problem) for problem in random.Random(0).sample(problems, 6)}
    assert {line: r for line, r in results.items() if r.status not in (Status.PASSED, Status.SKIPPED)} == {}
    assert any(result.status is Status.PASSED for result in results.values())
