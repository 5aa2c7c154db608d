"""Compiling a function."""

from collections.abc import Callable
from typing import Any

from tilewright.compiler.program import Program
from tilewright.compiler.tracing import tracer
from tilewright.core import devices
from tilewright.core.errors import invalid
from tilewright.primitives.base.checks import Checker


def compile(function: Callable[..., Any], *inputs: Any, engine: str | None = None, tune: bool = False) -> Program:
    """Traces a function once, fuses its operations and generates machine code for them.

    Args:
        function: takes one traced value for each of `inputs`. The arrays that it closes over are constants: they are
            copied, and weights among them are prepacked.
        inputs: each a `tw.Desc`, an array that stands for its Desc, a `Quantized` or sparse operand, a Python number
            (which declares a run-time scalar), or tuples, lists and dicts of these.
        engine: "cpu", a GPU such as "cuda:0", or "reference" for NumPy in float64. The default is where the data is.
        tune: whether to time a few schedules for each matrix product, and keep the best on disk. No result changes.
    Returns: a `tw.Program`, which is called as `function` is.
    """
    name = None if engine is None else read_engine(engine, "compile")
    tune = Checker("compile", []).flag("tune", tune)
    return Program(tracer.trace(function, inputs), name, tune)


def read_engine(engine: object, operation: str) -> str:
    name, where = devices.HOST if engine is None else str(engine), f"{operation}: engine"
    if devices.NAME.fullmatch(name):
        return devices.resolved(name, where)
    if name not in (devices.HOST, "reference"):
        raise invalid(where, '"cpu", "reference" or a GPU such as "cuda:0"', engine)
    return name
