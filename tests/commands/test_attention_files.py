"""The attention graphs among oneDNN's benchdnn inputs."""

import math
import shlex

import pytest

from tests.conformance import INPUTS
from tests.support import unavailable
from tilewright.bench.graph.rewriting import rewritten
from tilewright.bench.runner import Status, run
from tilewright.bench.script import Script
from tilewright.kernels.attention import OverScores
from tilewright.kernels.formula import axes_of
from tilewright.kernels.plan import Contract

pytestmark = pytest.mark.further
FOLDER = INPUTS / "graph" / "complex_fusion"
PARTS = 4


def problems(*arguments):
    if not FOLDER.is_dir():
        unavailable(f"oneDNN's benchdnn inputs are not in {INPUTS}")
    return [problem for _, problem in Script(["--graph", *arguments])]


@pytest.mark.parametrize("part", range(PARTS))
def test_every_case_runs_on_the_attention_kernel_and_stores_no_scores(part):
    cases = problems(f"--batch={FOLDER}/harness_mha_ci")
    assert len(cases) == 73
    for problem in cases[part::PARTS]:
        plan = rewritten(problem).compile()._build.plan
        attention = [kernel for kernel in plan.kernels if isinstance(kernel, OverScores)]
        assert attention, problem.line
        assert not any(isinstance(kernel, Contract) for kernel in plan.kernels), problem.line
        results = {view.buffer for view in plan.outputs}
        for kernel in plan.kernels:
            places = [store.place for store in kernel.stores if store.place.buffer not in results]
            if kernel in attention:
                assert not any({kernel.query, kernel.key} <= axes_of(place) for place in places), problem.line
            else:  # no more than a copy of a query, key or value
                assert not places or math.prod(kernel.sizes) <= max(map(largest_operand, attention)), problem.line


def largest_operand(kernel):
    *leading, queries, value_dim, keys, head_dim = kernel.sizes
    return math.prod(leading) * max(queries, keys) * max(value_dim, head_dim)


@pytest.mark.parametrize("part", range(PARTS))
def test_every_file_gives_the_right_results(part):
    """With the options of its first case, and one sequence where the file has many."""
    firsts = {problem.shape: problem for problem in problems(f"--batch={FOLDER}/harness_mha_ci")[::-1]}
    assert len(firsts) == len([*FOLDER.glob("mha/*.json")]) == 38
    for path, problem in [*firsts.items()][part::PARTS]:
        options = [word for word in shlex.split(problem.line) if not word.startswith(("--graph", "--case"))]
        is_large = any(tensor.shape[:1] == (32,) for tensor in rewritten(problem).inputs)
        [problem] = problems(*options, *["--mb=1"] * is_large, f"--case={path}")
        assert (result := run(problem)).status is Status.PASSED, (problem.line, result)
