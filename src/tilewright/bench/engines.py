"""Running a problem on the device that `--engine` names."""

from collections.abc import Callable

import numpy as np

from tilewright.bench.data import Array
from tilewright.bench.problem import Problem
from tilewright.core import devices
from tilewright.core.memory import take_in


def engine_of(problem: Problem) -> str:
    kind, _, number = problem["engine"].partition(":")
    if kind == "CPU":
        return devices.HOST
    maker = "xpu" if devices.needed("torch", "--engine").xpu.device_count() else "cuda"
    return devices.resolved(f"{maker}:{number or 0}", "--engine")


def on_host(result: object) -> Array:
    return np.asarray(take_in(result, "result"))


def waiting(execute: Callable[[], object], engine: str) -> Callable[[], object]:
    """A call that returns once its work is done."""
    if engine == devices.HOST:
        return execute
    accelerator = devices.needed("torch", "--engine").accelerator
    return lambda: (execute(), accelerator.synchronize(engine))
