"""Runs one problem in its mode, and gives it a status."""

import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, Protocol

import numpy as np

import tilewright as tw
from tilewright.bench.check import Finding
from tilewright.bench.computation import Computation
from tilewright.bench.graph.trial import GraphTrial
from tilewright.bench.operands import engine_of, on_host, waiting
from tilewright.bench.options import FILTERS
from tilewright.bench.perf import Timing, measure
from tilewright.bench.problem import FailProblem, Problem, SkipProblem
from tilewright.bench.trial import PrimitiveTrial
from tilewright.bench.values import DROPPED_TYPE
from tilewright.cpu.runtime.threads import using_threads

_FAST_SECONDS = 0.01
_SHOWN_MISMATCHES = 5


class Status(Enum):
    PASSED = auto()
    EXECUTED = auto()
    INITIALIZED = auto()
    LISTED = auto()
    SKIPPED = auto()
    MISTRUSTED = auto()
    FAILED = auto()
    UNIMPLEMENTED = auto()
    INVALID_ARGUMENTS = auto()

    @property
    def failed(self) -> bool:
        return self in (Status.FAILED, Status.UNIMPLEMENTED, Status.INVALID_ARGUMENTS)


@dataclass(frozen=True)
class Result:
    status: Status
    reason: str = ""
    details: tuple[str, ...] = ()  # the first wrong values
    implementation: str = ""
    timing: Timing | None = None


class Trial(Protocol):
    """A problem and its data."""

    operations: int  # floating-point operations in one run

    def compile(self) -> tw.Program: ...

    def bind(self, program: tw.Program) -> tuple[Callable[[], Any], dict[str, Any]]:
        """A call of the program on fresh operands, in the layouts that it reads; and the operands that it writes."""

    def traffic(self, program: tw.Program) -> tuple[int, int]:
        """The bytes that one run reads, and those that it writes."""

    def check(self, results: Mapping[str, Any]) -> Iterable[Finding]: ...


def run(problem: Problem) -> Result:
    if problem["mode"] == "L":
        return Result(Status.LISTED)
    try:
        with using_threads(problem["ctx-exe"]) if problem["ctx-exe"] else nullcontext():
            return _run(problem)
    except SkipProblem as error:
        return Result(Status.SKIPPED, str(error))
    except FailProblem as error:
        return Result(Status.FAILED, str(error))
    except tw.Unsupported as error:
        return Result(Status.UNIMPLEMENTED, str(error))
    except tw.InvalidArgument as error:
        return Result(Status.INVALID_ARGUMENTS, str(error))
    except Exception as error:  # one broken problem must not hide the thousands after it
        return Result(Status.FAILED, f"{type(error).__name__}: {error}")


def _run(problem: Problem) -> Result:
    if any(DROPPED_TYPE in problem.texts[name].lower() for name in problem.texts.keys() - FILTERS.keys()):
        raise SkipProblem(f"there is no type {DROPPED_TYPE}")
    mode, engine = problem["mode"], engine_of(problem)
    trial: Trial = PrimitiveTrial(Computation(problem), engine) if problem.driver.case else GraphTrial(problem)
    start = time.perf_counter()
    program = trial.compile()
    creation = time.perf_counter() - start
    implementation = "+".join(f"{kernel.name}:{kernel.isa}" for kernel in program.kernels)
    wanted, avoided = (problem[f"global-{name}"] or problem[name] for name in ("impl", "skip-impl"))
    if any(name in implementation for name in avoided) or not any(name in implementation for name in wanted or [""]):
        raise SkipProblem(f"--impl or --skip-impl excludes {implementation}")
    if mode == "I":
        return Result(Status.INITIALIZED)

    execute, results = trial.bind(program)
    execute()
    if mode == "B":
        result = _repeat(trial, program, results)
    else:
        result = _compare(trial, results) if problem.is_checked else Result(Status.EXECUTED)
    if result.status.failed or not set(mode) & set("PFS"):
        return result
    seconds = _FAST_SECONDS if mode == "F" else problem["max-ms-per-prb"] / 1e3
    times = measure(waiting(execute, engine), seconds, 1 if mode == "S" else problem["fix-times-per-prb"])
    timing = Timing(*times, creation, trial.operations, *trial.traffic(program))
    return replace(result, implementation=implementation, timing=timing)


def _repeat(trial: Trial, program: tw.Program, results: Mapping[str, Any]) -> Result:
    execute, again = trial.bind(program)
    execute()
    same = all(on_host(results[name]).tobytes() == on_host(again[name]).tobytes() for name in results)
    return Result(Status.PASSED) if same else Result(Status.FAILED, "two runs differ")


def _compare(trial: Trial, results: Mapping[str, Any]) -> Result:
    doubts = []
    for name, got, expected, wrong, doubt in trial.check(results):
        if wrong.any():
            places = (tuple(place) for place in np.argwhere(wrong)[:_SHOWN_MISMATCHES].tolist())
            pairs = ((list(at), float(expected[at]), float(got[at])) for at in places)
            details = tuple(f"{name}{at}: expected {right:.10g}, got {ours:.10g}" for at, right, ours in pairs)
            return Result(Status.FAILED, f"errors:{wrong.sum()} total:{wrong.size}", details)
        doubts += [doubt] * bool(doubt)
    return Result(Status.MISTRUSTED, doubts[0]) if doubts else Result(Status.PASSED)
