"""Runs one problem in its mode, and gives it a status."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.bench import check
from tilewright.bench.computation import Computation
from tilewright.bench.data import Array
from tilewright.bench.problem import Problem, Senseless
from tilewright.bench.timing import Timing, measure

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


def run(problem: Problem) -> Result:
    if problem["mode"] == "L":
        return Result(Status.LISTED)
    try:
        with _threads(problem["ctx-exe"]):
            return _run(problem)
    except Senseless as error:
        return Result(Status.SKIPPED, str(error))
    except tw.Unsupported as error:
        return Result(Status.UNIMPLEMENTED, str(error))
    except tw.InvalidArgument as error:
        return Result(Status.INVALID_ARGUMENTS, str(error))
    except Exception as error:  # one broken problem must not hide the thousands after it
        return Result(Status.FAILED, f"{type(error).__name__}: {error}")


def _run(problem: Problem) -> Result:
    mode, computation = problem["mode"], Computation(problem)
    inputs = [
        (0 if tensor.dtype[0] in "su" else 0.0) if tensor.host else tensor.desc(symbolic=True)
        for tensor in computation.tensors.values()
    ]
    start = time.perf_counter()
    program = tw.compile(computation, *inputs)
    creation = time.perf_counter() - start
    implementation = "+".join(f"{kernel.name}:{kernel.isa}" for kernel in program.kernels)
    wanted, avoided = (problem[f"global-{name}"] or problem[name] for name in ("impl", "skip-impl"))
    if any(name in implementation for name in avoided) or not any(name in implementation for name in wanted or [""]):
        raise Senseless(f"--impl or --skip-impl excludes {implementation}")
    if mode == "I":
        return Result(Status.INITIALIZED)

    trial = _Trial(computation, program)
    execute, dst = trial.bind()
    execute()
    if mode == "B":
        result = _repeat(trial, dst)
    elif mode in "RF" or "M" in problem["mode-modifier"]:
        result = Result(Status.EXECUTED)
    else:
        result = _compare(trial, dst)
    if result.status.failed or not set(mode) & set("PFS"):
        return result
    seconds = _FAST_SECONDS if mode == "F" else problem["max-ms-per-prb"] / 1e3
    times = measure(execute, seconds, 1 if mode == "S" else problem["fix-times-per-prb"])
    return replace(result, implementation=implementation, timing=Timing(*times, creation, computation.case.operations))


class _Trial:
    """A compiled computation and its data, which depends on nothing but the problem."""

    def __init__(self, computation: Computation, program: tw.Program) -> None:
        self.computation, self.program = computation, program
        rng = np.random.default_rng(0)
        self.values = {name: tensor.values(rng) for name, tensor in computation.tensors.items()}

    def bind(self) -> tuple[Callable[[], Any], Any]:
        """A call of the program on fresh operands, in the layouts that it reads; and the operand that it writes."""
        operands = {}
        for (name, tensor), desc in zip(self.computation.tensors.items(), self.program.inputs):
            values = self.values[name]
            desc = desc if tensor.any_layout else tensor.desc()
            operands[name] = values.item() if tensor.host else tw.reorder(values, desc)
        if self.computation.out:
            return partial(self.program, *operands.values()), operands[self.computation.out]
        # Filled, so that a value left unwritten shows.
        dst = tw.reorder(self.computation.case.dst.values(np.random.default_rng(1)), self.program.outputs[0])
        return partial(self.program, *operands.values(), out=dst), dst

    def reference(self, *, rounded: bool = True) -> Array:
        values, tensors, out = dict(self.values), self.computation.tensors, self.computation.out
        if out:
            values[out] = values[out].copy() if rounded else values[out].astype(np.float64)
        arguments = [array.item() if tensors[name].host else array for name, array in values.items()]
        function = partial(self.computation, dtype=None if rounded else "f64")
        return np.asarray(tw.compile(function, *arguments, engine="reference")(*arguments)).astype(np.float64)


def _repeat(trial: _Trial, dst: Any) -> Result:
    execute, again = trial.bind()
    execute()
    same = np.asarray(dst).tobytes() == np.asarray(again).tobytes()
    return Result(Status.PASSED) if same else Result(Status.FAILED, "two runs differ")


def _compare(trial: _Trial, dst: Any) -> Result:
    got, expected = np.asarray(dst).astype(np.float64), trial.reference()
    declared, tolerance = trial.computation.case.dst, trial.computation.tolerance()
    if not got.shape == expected.shape == declared.shape:
        return Result(Status.FAILED, f"expected shape {declared.shape}, got {got.shape}, reference {expected.shape}")
    wrong = check.mismatches(got, expected, declared.dtype, tolerance, partial(trial.reference, rounded=False))
    if wrong.any():
        places = (tuple(place) for place in np.argwhere(wrong)[:_SHOWN_MISMATCHES].tolist())
        details = tuple(f"dst{list(at)}: expected {expected[at]:.10g}, got {got[at]:.10g}" for at in places)
        return Result(Status.FAILED, f"errors:{wrong.sum()} total:{wrong.size}", details)
    if check.mistrusted(expected, tolerance):
        return Result(Status.MISTRUSTED, f"{np.mean(expected == 0):.0%} zeros")
    return Result(Status.PASSED)


@contextmanager
def _threads(count: int | None) -> Iterator[None]:
    if not count:
        yield
        return
    before = tw.get_num_threads()
    tw.set_num_threads(count)
    try:
        yield
    finally:
        tw.set_num_threads(before)
