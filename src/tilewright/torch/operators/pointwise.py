"""Operators on each element alone, and those that fill a new tensor."""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch.fx.node import map_arg

import tilewright.api.operations as tw
from tilewright.api import backward
from tilewright.api.movement import broadcast_to, iota
from tilewright.compiler.traced import Traced
from tilewright.core.dtypes import BOOL, F64, S64, DType, as_dtype
from tilewright.torch.operators.rule import RULES, Call, cast, need, promoted, rule, stored, type_of, wide

_SAME_NAME = "abs ceil cos erf exp expm1 floor log log1p mish relu sigmoid sign silu sin sqrt tanh trunc"
_ELTWISE: dict[str, tuple[Any, ...]] = {name: (name,) for name in _SAME_NAME.split()} | {
    "round.default": ("round",),
    "hardsigmoid": ("hardsigmoid",),
    "hardswish": ("hardswish",),
    "neg": ("linear", -1),
    "reciprocal": ("pow", 1, -1),
}
_BINARY = {"mul": "mul", "maximum": "max", "minimum": "min", "remainder": "mod", "fmod": "fmod"}
_BINARY |= {"floor_divide": "floor_div"} | {f"bitwise_{name}": name for name in ("and", "or", "xor")}
_DIVISIONS = {None: "div", "floor": "floor_div", "trunc": "trunc_div"}


def _eltwise(call: Call, x: Any, *, settings: tuple[Any, ...]) -> Any:
    return stored(call.dtype, tw.eltwise, promoted(x, call.dtype), *settings)


def _binary(call: Call, a: Any, b: Any, *, algorithm: str) -> Any:
    return stored(call.dtype, tw.binary, promoted(a, call.dtype), promoted(b, call.dtype), algorithm)


def _compare(call: Call, *operands: Any, algorithm: str) -> Any:
    given: Any = map_arg(call.node.args, lambda node: node.meta["val"])
    stand_ins = {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}
    common = as_dtype(torch.result_type(*(stand_ins.get(type(value), value) for value in given)), "comparison")
    a, b = (cast(x, common) if isinstance(x, Traced) else _rounded(x, common) for x in operands)
    return tw.binary(a, b, algorithm, dtype=BOOL)


def _rounded(number: Any, dtype: DType) -> Any:
    """Torch compares with a number as the tensor's type holds it."""
    with np.errstate(over="ignore"):
        return np.array(number).astype(dtype.numpy).item() if isinstance(number, int | float) else number


def _logical(call: Call, a: Any, b: Any, *, algorithm: str) -> Any:
    return tw.binary(cast(a, BOOL), cast(b, BOOL), algorithm, dtype=BOOL)


def _logarithm(call: Call, x: Any, *, base: int) -> Any:
    return tw.binary(tw.eltwise(x, "log", dtype=wide(call.dtype)), math.log(base), "div", dtype=call.dtype)


RULES |= {name: functools.partial(_eltwise, settings=settings) for name, settings in _ELTWISE.items()}
RULES |= {name: functools.partial(_binary, algorithm=algorithm) for name, algorithm in _BINARY.items()}
RULES |= {name: functools.partial(_compare, algorithm=name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
RULES |= {f"logical_{name}": functools.partial(_logical, algorithm=name) for name in ("and", "or", "xor")}
RULES |= {f"log{base}": functools.partial(_logarithm, base=base) for base in (2, 10)}


def times(call: Call, x: Any, factor: Any) -> Any:
    if isinstance(factor, int | float) and factor == 1:
        return x
    return tw.binary(promoted(x, call.dtype), factor, "mul", dtype=wide(call.dtype))


@rule("add")
def _add(call: Call, a: Any, b: Any, alpha: Any = 1) -> Any:
    return _binary(call, a, times(call, b, alpha), algorithm="add")


@rule("sub")
def _sub(call: Call, a: Any, b: Any, alpha: Any = 1) -> Any:
    return _binary(call, a, times(call, b, alpha), algorithm="sub")


@rule("rsub")
def _rsub(call: Call, a: Any, b: Any, alpha: Any = 1) -> Any:
    return _sub(call, b, a, alpha)


@rule("div true_divide")
def _div(call: Call, a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    return _binary(call, a, b, algorithm=_DIVISIONS[rounding_mode])


@rule("rsqrt")
def _rsqrt(call: Call, x: Any) -> Any:
    return tw.binary(1, tw.eltwise(x, "sqrt", dtype=wide(call.dtype)), "div", dtype=call.dtype)


@rule("pow")
def _pow(call: Call, x: Any, exponent: Any) -> Any:
    if isinstance(exponent, float) and abs(exponent) == 0.5:  # torch takes roots, which differ at -0 and -inf
        return _eltwise(call, x, settings=("sqrt",)) if exponent > 0 else _rsqrt(call, x)
    if isinstance(exponent, int | float) and call.dtype.is_float:
        return _eltwise(call, x, settings=("pow", 1, exponent))
    return _binary(call, x, exponent, algorithm="pow")


@rule("exp2")
def _exp2(call: Call, x: Any) -> Any:
    return _binary(call, 2.0, x, algorithm="pow")


@rule("isnan")
def _isnan(call: Call, x: Any) -> Any:
    return tw.binary(x, x, "ne", dtype=BOOL)


@rule("logical_not")
def _logical_not(call: Call, x: Any) -> Any:
    return tw.binary(x, 0, "eq", dtype=BOOL)


@rule("bitwise_not")
def _bitwise_not(call: Call, x: Any) -> Any:
    return _logical_not(call, x) if call.dtype is BOOL else stored(call.dtype, tw.binary, -1, x, "sub")


@rule("where.self")
def _where(call: Call, condition: Any, a: Any, b: Any) -> Any:
    return stored(call.dtype, tw.select, condition, promoted(a, call.dtype), promoted(b, call.dtype))


@rule("masked_fill")
def _masked_fill(call: Call, x: Any, mask: Any, value: Any) -> Any:
    return _where(call, mask, _converted(call, value), x)


@rule("clamp clamp_min")
def _clamp(call: Call, x: Any, low: Any = None, high: Any = None) -> Any:
    for bound, algorithm in (low, "max"), (high, "min"):
        x = x if bound is None else _binary(call, x, bound, algorithm=algorithm)
    return x


@rule("clamp_max")
def _clamp_max(call: Call, x: Any, high: Any) -> Any:
    return _clamp(call, x, None, high)


@rule("hardtanh")
def _hardtanh(call: Call, x: Any, low: Any = -1, high: Any = 1) -> Any:
    return _clamp(call, x, _converted(call, low), _converted(call, high))


@rule("leaky_relu")
def _leaky_relu(call: Call, x: Any, slope: float = 0.01) -> Any:
    return tw.eltwise(x, "relu", slope)


@rule("elu")
def _elu(call: Call, x: Any, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    need(input_scale == 1, "an input_scale of 1")
    return cast(times(call, tw.eltwise(x, "elu", alpha), scale), call.dtype)


@rule("softplus")
def _softplus(call: Call, x: Any, beta: float = 1, threshold: float = 20) -> Any:
    return tw.select(times(call, x, beta) > threshold, x, tw.eltwise(x, "soft_relu", beta))


@rule("_prelu_kernel")
def _prelu(call: Call, x: Any, slopes: Any) -> Any:
    return tw.prelu(x, slopes)


@rule("gelu")
def _gelu(call: Call, x: Any, approximate: str = "none") -> Any:
    return tw.eltwise(x, "gelu_tanh" if approximate == "tanh" else "gelu_erf")


@rule("gelu_backward")
def _gelu_backward(call: Call, diff: Any, x: Any, approximate: str = "none") -> Any:
    return backward.eltwise(diff, x, "gelu_tanh" if approximate == "tanh" else "gelu_erf")[0]


@rule("silu_backward")
def _silu_backward(call: Call, diff: Any, x: Any) -> Any:
    return backward.silu(diff, x)[0]


@rule("mish_backward")
def _mish_backward(call: Call, diff: Any, x: Any) -> Any:
    return backward.eltwise(diff, x, "mish")[0]


@rule("threshold_backward")
def _threshold_backward(call: Call, diff: Any, x: Any, threshold: float) -> Any:
    return _where(call, x <= threshold, 0, diff)


@rule("clone lift_fresh_copy _to_copy prims.convert_element_type")
def _copy(call: Call, x: Any, *_: Any, **__: Any) -> Any:
    """Nothing is written in place by now, and a result gets its memory and layout where it leaves the program."""
    return cast(x, call.dtype)


@rule("copy.default fill full full_like")
def _filled(call: Call, _: Any, value: Any, *__: Any, **___: Any) -> Any:
    return broadcast_to(_converted(call, value), call.shape, dtype=call.dtype)


@rule("new_full")
def _new_full(call: Call, _: Any, shape: Any, value: Any, **__: Any) -> Any:
    return _filled(call, shape, value)


@rule("scalar_tensor")
def _scalar_tensor(call: Call, value: Any, **_: Any) -> Any:
    return _filled(call, (), value)


@rule("zeros zeros_like new_zeros zero new_empty_strided")
def _zeros(call: Call, shape: Any, *_: Any, **__: Any) -> Any:
    return _filled(call, shape, 0)


@rule("ones ones_like new_ones")
def _ones(call: Call, shape: Any, *_: Any, **__: Any) -> Any:
    return _filled(call, shape, 1)


def _converted(call: Call, value: Any) -> Any:
    if isinstance(value, Traced):
        return cast(value, call.dtype)
    if not isinstance(value, int | float) or call.dtype.is_float:
        return value
    need(call.dtype is BOOL or call.dtype.limits[0] <= value <= call.dtype.limits[1], "a value that fits its type")
    return bool(value) if call.dtype is BOOL else int(value)


@rule("arange")
def _arange(call: Call, *bounds: Any, **_: Any) -> Any:
    start, step = bounds[0] if bounds[1:] else 0, bounds[2] if bounds[2:] else 1
    if not call.dtype.is_float:
        start, step = _converted(call, start), _converted(call, step)
    exact = F64 if any(isinstance(x, float | Traced) for x in (start, step)) and call.dtype.is_float else S64
    positions = iota(call.shape, dtype=exact)
    return cast(positions if len(bounds) == 1 else positions * step + start, call.dtype)


@rule("eye")
def _eye(call: Call, *_: Any, **__: Any) -> Any:
    return cast(iota(call.shape, 0) == iota(call.shape, 1), call.dtype)


def _triangle(call: Call, x: Any, diagonal: Any = 0, *, algorithm: str) -> Any:
    rows, columns = (iota(x.shape[-2:], axis) for axis in (0, 1))
    return tw.select(tw.binary(columns - rows, diagonal, algorithm, dtype=BOOL), x, 0, dtype=type_of(x))


RULES |= {"tril": functools.partial(_triangle, algorithm="le"), "triu": functools.partial(_triangle, algorithm="ge")}
