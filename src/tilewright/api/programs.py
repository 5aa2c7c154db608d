"""Compiling a function."""

import re
from collections.abc import Callable
from typing import Any

from tilewright.compiler import signature
from tilewright.compiler.program import Program
from tilewright.core.errors import Unsupported, invalid


def compile(function: Callable[..., Any], *inputs: Any, engine: str | None = None, tune: bool = False) -> Program:
    """Traces `function`, which takes one argument for each of `inputs`: a Desc, an array, a Quantized, a Python number
    (which declares a run-time scalar), or a nest of these. What it closes over is constant, and is packed once."""
    name = read_engine(engine, "compile")
    if tune:
        raise Unsupported("compile: tune: schedules come from a model of the machine, and cannot be tuned by timing")
    return Program(signature.trace(function, inputs), name)


def read_engine(engine: object, operation: str) -> str:
    name = "cpu" if engine is None else str(engine)
    if re.fullmatch(r"(cuda|xpu|mps)(:\d+)?", name):
        raise Unsupported(
            f'{operation}: engine: expected "cpu" or "reference", got {name!r}, and there is no GPU engine'
        )
    if name not in ("cpu", "reference"):
        raise invalid(f"{operation}: engine", '"cpu" or "reference"', engine)
    return name
