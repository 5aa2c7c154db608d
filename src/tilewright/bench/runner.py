"""Runs one problem in its mode, and gives it a status."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cache, partial
from typing import Any, Protocol

import numpy as np

import tilewright as tw
from tilewright.bench import check
from tilewright.bench.check import Finding
from tilewright.bench.computation import Computation
from tilewright.bench.data import Array
from tilewright.bench.engines import engine_of, on_host, waiting
from tilewright.bench.graph.trial import GraphTrial
from tilewright.bench.problem import Problem, Senseless, Wrong
from tilewright.bench.timing import Timing, measure
from tilewright.cpu.threads import using_threads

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

    def check(self, results: Mapping[str, Any]) -> Iterable[Finding]: ...


def run(problem: Problem) -> Result:
    if problem["mode"] == "L":
        return Result(Status.LISTED)
    try:
        with _threads(problem["ctx-exe"]):
            return _run(problem)
    except Senseless as error:
        return Result(Status.SKIPPED, str(error))
    except Wrong as error:
        return Result(Status.FAILED, str(error))
    except tw.Unsupported as error:
        return Result(Status.UNIMPLEMENTED, str(error))
    except tw.InvalidArgument as error:
        return Result(Status.INVALID_ARGUMENTS, str(error))
    except Exception as error:  # one broken problem must not hide the thousands after it
        return Result(Status.FAILED, f"{type(error).__name__}: {error}")


def _run(problem: Problem) -> Result:
    mode, engine = problem["mode"], engine_of(problem)
    trial: Trial = _Trial(Computation(problem), engine) if problem.driver.case else GraphTrial(problem)
    start = time.perf_counter()
    program = trial.compile()
    creation = time.perf_counter() - start
    implementation = "+".join(f"{kernel.name}:{kernel.isa}" for kernel in program.kernels)
    wanted, avoided = (problem[f"global-{name}"] or problem[name] for name in ("impl", "skip-impl"))
    if any(name in implementation for name in avoided) or not any(name in implementation for name in wanted or [""]):
        raise Senseless(f"--impl or --skip-impl excludes {implementation}")
    if mode == "I":
        return Result(Status.INITIALIZED)

    execute, results = trial.bind(program)
    execute()
    if mode == "B":
        result = _repeat(trial, program, results)
    elif mode in "RF" or "M" in problem["mode-modifier"]:
        result = Result(Status.EXECUTED)
    else:
        result = _compare(trial, results)
    if result.status.failed or not set(mode) & set("PFS"):
        return result
    seconds = _FAST_SECONDS if mode == "F" else problem["max-ms-per-prb"] / 1e3
    times = measure(waiting(execute, engine), seconds, 1 if mode == "S" else problem["fix-times-per-prb"])
    return replace(result, implementation=implementation, timing=Timing(*times, creation, trial.operations))


class _Trial:
    """A computation and its data, which depends on nothing but the problem."""

    def __init__(self, computation: Computation, engine: str) -> None:
        self.computation, self.engine, self.rng = computation, engine, np.random.default_rng(0)
        self.values = cache(lambda name: computation.tensors[name].values(self.rng))  # mode I makes little or none
        self.operations, tensors = computation.case.operations, computation.tensors.items()
        # Numbers and sparse arrays have no Desc, and stand for themselves.
        self.inputs = [self._argument(name) if t.host or t.encoding else t.desc(symbolic=True) for name, t in tensors]

    def compile(self) -> tw.Program:
        return tw.compile(self.computation, *self.inputs, engine=self.engine)

    def bind(self, program: tw.Program) -> tuple[Callable[[], Any], dict[str, Any]]:
        operands = {}
        for (name, tensor), desc in zip(self.computation.tensors.items(), program.inputs):
            operands[name] = self._argument(name)
            if not (tensor.host or tensor.encoding):
                operands[name] = tw.reorder(
                    operands[name], desc if tensor.any_layout else tensor.desc(), engine=self.engine
                )
            elif tensor.encoding and self.engine != "cpu":
                operands[name] = tw.reorder(operands[name], engine=self.engine)
        written = {name: operands[name] for name in self.computation.written}
        if self.computation.out:
            return partial(program, *operands.values()), written | {"dst": operands[self.computation.out]}
        # Filled, so that a value left unwritten shows.
        dst = tw.reorder(
            self.computation.case.dst.values(np.random.default_rng(1)), program.outputs[0], engine=self.engine
        )
        return partial(program, *operands.values(), out=dst), written | {"dst": dst}

    def check(self, results: Mapping[str, Any]) -> Iterator[Finding]:
        computation, reference = self.computation, self.reference()
        for name, got in _in_f64(results).items():
            declared = computation.case.dst if name == "dst" else computation.tensors[name]
            expected, tolerance = reference[name], computation.tolerance(name)
            if not got.shape == expected.shape == declared.shape:
                raise Wrong(f"{name}: expected shape {declared.shape}, got {got.shape}, reference {expected.shape}")
            wrong = check.mismatches(got, expected, declared.dtype, tolerance, partial(self.unrounded, name))
            is_mistrusted = name == "dst" and check.mistrusted(expected, tolerance)
            yield Finding(name, got, expected, wrong, f"{np.mean(expected == 0):.0%} zeros" * is_mistrusted)

    def reference(self, *, rounded: bool = True) -> dict[str, Array]:
        values, out = {name: self._argument(name) for name in self.computation.tensors}, self.computation.out
        written = {name: values[name].copy() for name in self.computation.written}
        if out:
            values[out] = values[out].copy() if rounded else values[out].astype(np.float64)
        arguments = (values | written).values()
        function = partial(self.computation, dtype=None if rounded else "f64")
        return _in_f64(written | {"dst": tw.compile(function, *arguments, engine="reference")(*arguments)})

    def unrounded(self, name: str) -> Array:
        return self.reference(rounded=False)[name]

    def _argument(self, name: str) -> Any:
        return self.values(name).item() if self.computation.tensors[name].host else self.values(name)


def _in_f64(results: Mapping[str, Any]) -> dict[str, Array]:
    return {name: on_host(result).astype(np.float64) for name, result in results.items()}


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


def _threads(count: int | None) -> AbstractContextManager[None]:
    return using_threads(count) if count else nullcontext()
