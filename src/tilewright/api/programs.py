"""Compiling a function."""

from collections.abc import Callable
from typing import Any

from tilewright.compiler.program import Program
from tilewright.compiler.tracing import signature
from tilewright.core import devices
from tilewright.core.errors import invalid
from tilewright.primitives.base.checks import Checker


def compile(function: Callable[..., Any], *inputs: Any, engine: str | None = None, tune: bool = False) -> Program:
    """Traces `function`, which takes one argument for each of `inputs`: a Desc, an array, a Quantized, a Python number
    (which declares a run-time scalar), or a nest of these. What it closes over is constant, and is packed once.

    `tune` times a few schedules of each product, and remembers the best on disk."""
    name = None if engine is None else read_engine(engine, "compile")
    tune = Checker("compile", []).flag("tune", tune)
    return Program(signature.trace(function, inputs), name, tune)


def read_engine(engine: object, operation: str) -> str:
    name, where = devices.HOST if engine is None else str(engine), f"{operation}: engine"
    if devices.NAME.fullmatch(name):
        return devices.resolved(name, where)
    if name not in (devices.HOST, "reference"):
        raise invalid(where, '"cpu", "reference" or a GPU such as "cuda:0"', engine)
    return name
