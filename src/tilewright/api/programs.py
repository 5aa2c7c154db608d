"""Compiling a function, and the branches and loops inside one."""

import functools
from collections.abc import Callable
from typing import Any

from tilewright.compiler.program import Program
from tilewright.compiler.tracing import control, tracer
from tilewright.compiler.tracing.active import active
from tilewright.compiler.tracing.trace import Trace
from tilewright.compiler.tracing.traced import Traced
from tilewright.core import devices
from tilewright.core.arrays import is_array_like
from tilewright.core.callers import call_given
from tilewright.core.errors import invalid, invalid_kind
from tilewright.core.memory import is_number
from tilewright.core.tree import map_leaves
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


def cond(predicate: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any) -> Any:
    """Runs one of two functions. Inside `tw.compile` both are traced, and each call runs only one.

    Args:
        predicate: one truth value, or a number, which is true unless it is 0.
        if_true, if_false: functions of `operands`, whose results have the same nesting, shapes and types.
        operands: arrays and numbers, which may be nested in tuples, lists and dicts.
    Returns: the result of `if_true(*operands)` if `predicate` holds, and else of `if_false(*operands)`.
    """
    _check_functions("cond", if_true=if_true, if_false=if_false)
    if not (trace := active.get()):
        return (if_true if _truth(predicate, "cond: predicate") else if_false)(*operands)

    def taken(operand: Any, path: str) -> Any:
        return Traced(trace, trace.value(operand, path)) if is_array_like(operand) else operand

    branches = [  # each has lists and dicts of its own, which it may change
        functools.partial(call_given, branch, *map_leaves(taken, operands, "cond: operands"))
        for branch in (if_true, if_false)
    ]
    return _traced(trace, control.cond(trace, trace.value(predicate, "cond: predicate"), branches))


def while_loop(condition: Callable[[Any], Any], body: Callable[[Any], Any], state: Any) -> Any:
    """Repeats `state = body(state)` while `condition(state)` holds. Inside `tw.compile` nothing is unrolled.

    Args:
        condition: from the state to one truth value.
        body: from the state to the next one, which has the same nesting, shapes and types.
        state: arrays and numbers, which may be nested in tuples, lists and dicts.
    Returns: the last state.
    """
    _check_functions("while_loop", condition=condition, body=body)
    if trace := active.get():
        return _traced(trace, control.while_loop(trace, condition, body, state))
    while _truth(condition(state), "while_loop: condition's result"):
        state = body(state)
    return state


def _check_functions(name: str, **functions: Any) -> None:
    for argument, function in functions.items():
        if not callable(function):
            raise invalid_kind(f"{name}: {argument}", "a function", function)


def _truth(flag: Any, where: str) -> bool:
    if not is_number(flag) and not hasattr(flag, "shape"):
        raise invalid_kind(where, control.ONE_FLAG, flag)
    if any(size != 1 for size in getattr(flag, "shape", ())):
        raise invalid(where, control.ONE_FLAG, tuple(flag.shape))
    return bool(flag)


def _traced(trace: Trace, values: Any) -> Any:
    return map_leaves(lambda value, _: Traced(trace, value), values)
