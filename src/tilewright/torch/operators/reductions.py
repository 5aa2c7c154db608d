"""Reductions, softmax and running sums."""

import functools
from collections.abc import Sequence
from typing import Any

import tilewright.api.operations as tw
from tilewright.api.movement import cumsum
from tilewright.api.norms import reduce
from tilewright.core.dims import maximum, product
from tilewright.core.dtypes import BOOL, S64
from tilewright.torch.operators.movement import reshaped
from tilewright.torch.operators.rule import RULES, Call, cast, need, promoted, rule, stored, wide

Axes = int | Sequence[int] | None


def _axes(x: Any, axes: Axes) -> tuple[int, ...]:
    """To torch, an empty list is all of them, and a scalar has an axis 0."""
    if isinstance(axes, int):
        return (axes,) if x.ndim else ()
    return tuple(axes if axes and x.ndim else range(x.ndim))


def _reduce(call: Call, x: Any, axes: Axes = None, keepdim: bool = False, *, algorithm: str, **_: Any) -> Any:
    return stored(call.dtype, reduce, promoted(x, call.dtype), algorithm, _axes(x, axes), keepdims=keepdim)


def _truth(call: Call, x: Any, axes: Axes = None, keepdim: bool = False, *, algorithm: str) -> Any:
    need(axes is None or isinstance(axes, int) or len(axes) > 0, "a list with an axis")
    return cast(reduce(cast(x, BOOL), algorithm, _axes(x, axes), keepdims=keepdim), call.dtype)


def _position(call: Call, x: Any, axis: int | None = None, keepdim: bool = False, *, algorithm: str) -> Any:
    return reduce(x, f"arg{algorithm}", _axes(x, axis), keepdims=keepdim, dtype=S64)


def _best(call: Call, x: Any, *where: Any, algorithm: str) -> Any:
    return _reduce(call, x, *where, algorithm=algorithm), _position(call, x, *where, algorithm=algorithm)


for _rule, _algorithms in (
    (_reduce, {"sum": "sum", "mean": "mean", "prod": "mul", "amax": "max", "amin": "min"}),
    (_reduce, {"max.default": "max", "min.default": "min"}),
    (_truth, {"any": "max", "all": "min"}),
    (_position, {"argmax": "max", "argmin": "min"}),
    (_best, {"max.dim": "max", "min.dim": "min"}),
):
    RULES |= {name: functools.partial(_rule, algorithm=algorithm) for name, algorithm in _algorithms.items()}


def _moments(call: Call, x: Any, axes: Axes = None, *, correction: Any = None, **_: Any) -> tuple[Any, Any]:
    need(correction is None or correction % 1 == 0, "a whole correction")
    axes, real = _axes(x, axes), wide(call.dtype)
    mean = reduce(x, "mean", axes, keepdims=True, dtype=real)
    squares = reduce(tw.binary(x, mean, "sub", dtype=real) ** 2, "sum", axes)
    freedom = maximum(product(x.shape[axis] for axis in axes) - (1 if correction is None else int(correction)), 0)
    return reshaped(squares / freedom, call.shape), cast(reshaped(mean, call.shape), call.dtype)


@rule("var_mean.correction")
def _var_mean(call: Call, *arguments: Any, **keywords: Any) -> Any:
    variance, mean = _moments(call, *arguments, **keywords)
    return cast(variance, call.dtype), mean


@rule("var.correction")
def _var(call: Call, *arguments: Any, **keywords: Any) -> Any:
    return _var_mean(call, *arguments, **keywords)[0]


@rule("std.correction")
def _std(call: Call, *arguments: Any, **keywords: Any) -> Any:
    return tw.eltwise(_moments(call, *arguments, **keywords)[0], "sqrt", dtype=call.dtype)


@rule("cumsum")
def _cumsum(call: Call, x: Any, axis: int, **_: Any) -> Any:
    return stored(call.dtype, cumsum, promoted(x, call.dtype), axis)


@rule("_softmax")
def _softmax(call: Call, x: Any, axis: int, _: bool) -> Any:
    return tw.softmax(x, axis, dtype=call.dtype)


@rule("_safe_softmax")
def _safe_softmax(call: Call, x: Any, axis: int, _: Any = None) -> Any:
    return tw.softmax(promoted(x, call.dtype), axis, inf_as_zero=True, dtype=call.dtype)


@rule("_log_softmax")
def _log_softmax(call: Call, x: Any, axis: int, _: bool) -> Any:
    return tw.log_softmax(x, axis, dtype=call.dtype)
