"""Running the races that the user has selected, and turning their times into results."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import threadpoolctl

import tilewright as tw
from benchmarks.backends import dnnl, onednn, onednn_passes, our_passes, ours
from benchmarks.harness import roofline
from benchmarks.harness.results import Group, Race
from benchmarks.harness.timing import Side, WrongResult, check, race
from benchmarks.problems.passes import Pass
from benchmarks.problems.products import ROTATION, Operands, Problem
from benchmarks.problems.tensors import Data, Tensor
from tilewright.cpu.target import isa

Rivals = Callable[[Problem, Operands], Sequence[Side]]


class Raced(Protocol):
    """What a race needs to know of any problem."""

    name: str
    tolerance: float
    flops: int
    nbytes: int
    arithmetic: str
    rotates: bool


@dataclass(frozen=True)
class Selection:
    """What the command line asks for."""

    match: Sequence[str]
    dtypes: Sequence[str]
    threads: Sequence[int]
    batches: Sequence[int]
    rounds: int
    seed: int  # of the first random problem

    def wants(self, name: str) -> bool:
        return not self.match or any(text in name for text in self.match)

    def among(self, *dtypes: str) -> list[str]:
        return [dtype for dtype in self.dtypes if dtype in dtypes]

    def each_thread_count(self) -> Iterator[int]:
        """Sets the number of threads of every library, and yields it."""
        for threads in self.threads:
            threadpoolctl.threadpool_limits(threads, "blas")
            tw.set_num_threads(threads)
            dnnl.set_num_threads(threads)
            yield threads


def saturates() -> bool:
    """Whether the processor lacks VNNI, so that oneDNN's sums of two products of bytes stop at 16 bits."""
    return any(dot.widening for dot in isa.current().dots)


def onednn_sides(problem: Problem, operands: Operands) -> list[Side]:
    """Where oneDNN's sums saturate it still sets the time, but we are checked against the exact result."""
    sides = onednn.sides(problem, operands)
    if saturates() and problem.src.is_integer:
        exact = _exact(problem, operands)
        return [replace(side, result=exact.copy) for side in sides]
    return sides


def race_products(
    selection: Selection, title: str, problems: Iterable[Problem], peer: str, rivals: Rivals
) -> Iterator[Race]:
    """Races each selected matmul or convolution against the sides that `rivals` makes for it."""
    problems = [problem for problem in problems if selection.wants(problem.name)]
    for threads in selection.each_thread_count():
        group = Group(title, threads, peer)
        for problem in problems:
            operands = problem.operands()
            side = ours.side(problem, operands)
            try:
                sides = rivals(problem, operands)
            except dnnl.Unimplemented as reason:
                oracle = Side(str(reason), lambda: None, functools.partial(_exact, problem, operands))
                yield _alone(selection, group, problem, [side], oracle)
            else:
                yield race_sides(selection, group, problem, [side], sides)


def race_passes(
    selection: Selection, title: str, problems: Iterable[Pass], races_references: bool = False
) -> Iterator[Race]:
    """Races each selected pass against oneDNN. A reference loop is a rival only with `races_references`."""
    problems = [problem for problem in problems if selection.wants(problem.name)]
    for threads in selection.each_thread_count():
        group = Group(title, threads, "oneDNN")
        for problem in problems:
            operands = problem.operands()
            sides, rivals = our_passes.sides(problem, operands), onednn_passes.sides(problem, operands)
            if races_references or not dnnl.is_reference(rivals[0].name):
                yield race_sides(selection, group, problem, sides, rivals)
            else:
                yield _alone(selection, group, problem, sides, rivals[0])


def race_sides(
    selection: Selection, group: Group, problem: Raced, sides: Sequence[Side], rivals: Sequence[Side]
) -> Race:
    """The fastest of our sides against the fastest of their rivals."""
    with _naming(problem, group):
        times = race([*sides, *rivals], problem.tolerance, selection.rounds)
    time = min(times[: len(sides)])
    theirs, implementation = min(zip(times[len(sides) :], (rival.name for rival in rivals)))
    sides[0].prepare()  # the limits are those of our side's number of threads
    return Race(group, problem.name, time, theirs, implementation, problem.flops, _limit(problem, group.threads))


def _alone(selection: Selection, group: Group, problem: Raced, sides: Sequence[Side], oracle: Side) -> Race:
    """Our sides of a problem that oneDNN has no fast implementation for. The oracle is named for what it has."""
    with _naming(problem, group):
        check([*sides, oracle], problem.tolerance)
        time = min(race(sides, problem.tolerance, selection.rounds))
    return Race(group, problem.name, time, math.nan, oracle.name, problem.flops, _limit(problem, group.threads))


def _exact(problem: Problem, operands: Operands) -> np.ndarray:
    """From oneDNN's f32."""
    tensors = {name: Tensor(getattr(problem, name).shape) for name in ("src", "weights", "dst")}
    real = {name: Data(getattr(operands, name).real()) for name in ("src", "weights")}
    operands_in_f32 = operands._replace(**real, dst=Data(operands.dst.values))
    side = onednn.sides(replace(problem, **tensors, rotates=False), operands_in_f32)[0]
    side.call()
    if not problem.dst.is_integer:
        return side.result()
    bounds = problem.dst.limits
    return np.rint(side.result() / operands.dst.scale).clip(bounds.min, bounds.max).astype(bounds.dtype)


@contextlib.contextmanager
def _naming(problem: Raced, group: Group) -> Iterator[None]:
    try:
        yield
    except WrongResult as error:
        raise WrongResult(f"{problem.name} ({group}): {error}") from None


def _limit(problem: Raced, threads: int) -> float:
    working_set = ROTATION if problem.rotates else _rounded(problem.nbytes)
    return roofline.least_time(threads, problem.flops, problem.arithmetic, problem.nbytes, working_set)


def _rounded(nbytes: int) -> int:
    """To a quarter of an octave, so that few bandwidths need measuring."""
    return int(2 ** (round(4 * math.log2(nbytes)) / 4))


def limit_of_moving(threads: int, nbytes: int) -> float:
    """The roofline of work whose arithmetic is not counted."""
    return roofline.least_time(threads, 0, "f32", nbytes, _rounded(nbytes))


def limit_from_memory(threads: int, flops: int, nbytes: int, arithmetic: str) -> float:
    """The roofline of work whose bytes no cache holds."""
    return roofline.least_time(threads, flops, arithmetic, nbytes, ROTATION)
