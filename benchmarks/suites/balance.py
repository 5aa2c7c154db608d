"""How evenly many threads would share each class's work. It is counted, so it needs no more cores than there are."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np

import tilewright as tw
from benchmarks.backends import our_passes, ours
from benchmarks.harness.results import Figure
from benchmarks.harness.timing import Side, WrongResult
from benchmarks.problems import shapes
from benchmarks.problems.passes import Pass
from benchmarks.problems.products import Problem
from benchmarks.suites import attention, recurrent
from tilewright.compiler.call.engines import BoundCall
from tilewright.core.tree import leaves

TEAMS = 16, 64


def figures(wants: Callable[[str], bool]) -> Iterator[Figure]:
    for title, problems in _classes().items():
        found = [_shares(problem) for problem in problems if wants(f"{title} {problem.name}")]
        for team, shares in zip(TEAMS, zip(*found)):
            for measure, value in ("mean", np.exp(np.log(shares).mean())), ("worst", min(shares)):
                yield Figure(f"Balance on {team} threads, {title}: {measure}", 100 * float(value), "%")


def _classes() -> dict[str, Iterable]:
    weights = itertools.product((1, 256), shapes.LANGUAGE_WEIGHTS[:1], ("u4", "s8"))
    return {
        **{f"conv, batch {batch}": shapes.resnet_layers(batch) for batch in (1, 16)},
        "conv, other": shapes.other_layers(),
        "conv, backward": shapes.gradients(shapes.resnet_layers(16)),
        "matmul": shapes.matmuls(packed=True),
        "small": shapes.small(),
        "compressed weights": [replace(shapes.compressed(m, *w, "f32", t), rotates=False) for m, w, t in weights],
        "memory-bound": [*shapes.memory_forward(), *shapes.memory_backward()],
        "rnn": recurrent.PROBLEMS,
        "attention": attention.PROBLEMS,
    }


def _side(problem: object) -> Side:
    operands = problem.operands()
    if isinstance(problem, Pass):
        return our_passes.sides(problem, operands)[-1]
    if isinstance(problem, attention.Attention):
        return attention.our_side(problem, operands)
    return (ours.side if isinstance(problem, Problem) else recurrent.our_side)(problem, operands)


def _shares(problem: object) -> list[float]:
    """For each team, the mean thread's work over the busiest one's, kernel by kernel. The bits must not change."""
    side, shares, results = _side(problem), [], set()
    for team in 2, *TEAMS:
        tw.set_num_threads(team)
        side.call()
        results.add(side.result().tobytes())
        program, given = side.call.func, leaves((side.call.args, side.call.keywords)).values()
        *_, run = (run for run in program._runs.values() if isinstance(run, BoundCall) and run.threads == team)
        work, longest = run.bound.cycles(run.take(program._take([*given])))
        shares.append(work / team / longest)
    if len(results) > 1:
        raise WrongResult(f"{problem.name} has other bits on other numbers of threads")
    return shares[1:]
