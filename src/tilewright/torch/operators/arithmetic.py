"""Arithmetic, comparisons and logic, between tensors and numbers of any types."""

import math
from typing import Any

import torch

import tilewright.api.operations as tw
from tilewright.api.submit import submit
from tilewright.core.dtypes import BF16, BOOL, F16, F32, as_dtype
from tilewright.primitives.elementwise.guard import Guard
from tilewright.torch.operators.promotion import HALVES, cast, fitted, promoted, settled, stored, wide
from tilewright.torch.operators.rule import AtenContext, need, rule


@rule("maximum", algorithm="max")
@rule("minimum", algorithm="min")
@rule("bitwise_and", algorithm="and")
@rule("bitwise_or", algorithm="or")
@rule("bitwise_xor", algorithm="xor")
def _binary(call: AtenContext, a: Any, b: Any, /, *, algorithm: str) -> Any:
    return stored(call.dtype, tw.binary, promoted(a, call.dtype), promoted(b, call.dtype), algorithm)


def times(call: AtenContext, x: Any, factor: Any) -> Any:
    """A step towards the result."""
    if isinstance(factor, int | float) and factor == 1:
        return x
    return tw.binary(x, factor, "mul", dtype=wide(call.dtype))


@rule("add", algorithm="add")
@rule("sub", algorithm="sub")
def _sum(call: AtenContext, a: Any, b: Any, /, alpha: Any, *, algorithm: str) -> Any:
    kinds = [getattr(example, "dtype", type(example)) for example in map(call.example, (0, 1))]
    need(algorithm == "add" or not {torch.bool, bool}.intersection(kinds), "a difference of numbers")
    need(call.dtype.is_float or not isinstance(alpha, float), "a whole alpha, for integers")
    number_type = call.dtype if call.is_on_cpu or not call.dtype.is_float else wide(call.dtype)
    term = times(call, promoted(b, number_type), fitted(alpha, number_type))
    return stored(call.dtype, tw.binary, promoted(a, call.dtype), term, algorithm)


@rule("rsub")
def _rsub(call: AtenContext, a: Any, b: Any, /, alpha: Any) -> Any:
    return _sum(call, b, a, alpha, algorithm="sub")


def _is_scaling(call: AtenContext) -> bool:
    """Whether torch multiplies or divides 16-bit floats by one value, which it then holds in f32."""
    other = call.example(1)
    axes = zip(other.shape, other.stride()) if isinstance(other, torch.Tensor) else ()
    return call.dtype in HALVES and all(call.sizes.dim(n) == 1 or call.sizes.dim(step) == 0 for n, step in axes)


def _factors(call: AtenContext, a: Any, b: Any) -> tuple[Any, Any]:
    return promoted(a, call.dtype), promoted(b, F32 if _is_scaling(call) else call.dtype)


@rule("mul")
def _mul(call: AtenContext, a: Any, b: Any, /) -> Any:
    return stored(call.dtype, tw.binary, *_factors(call, a, b), "mul")


@rule("div true_divide")
def _div(call: AtenContext, a: Any, b: Any, /, rounding_mode: str | None = None) -> Any:
    a, b = _factors(call, a, b)
    if rounding_mode is None:
        return tw.binary(a, b, "div", dtype=call.dtype)
    need(rounding_mode in ("floor", "trunc"), "rounding by floor or trunc")
    if not call.dtype.is_float:
        return stored(call.dtype, tw.binary, a, _divisor(call, b), f"{rounding_mode}_div")
    a, b, steps = settled(a), settled(b), F32 if _is_scaling(call) else call.dtype
    if rounding_mode == "trunc":
        return tw.eltwise(cast(tw.binary(a, b, "div", dtype=wide(steps)), steps), "trunc", dtype=call.dtype)
    return _floor_divide_in_bf16(a, b) if steps is BF16 else tw.binary(a, b, "floor_div", dtype=call.dtype)


@rule("floor_divide")
def _floor_divide(call: AtenContext, a: Any, b: Any, /) -> Any:
    return _div(call, a, b, "floor")


def _floor_divide_in_bf16(a: Any, b: Any) -> Any:
    """Python's way to `a // b`, of which torch rounds each step in this type alone."""

    def step(x: Any, y: Any, algorithm: str) -> Any:
        return cast(tw.binary(x, y, algorithm, dtype=F32), BF16)

    rest, plain = step(a, b, "fmod"), tw.binary(a, b, "div", dtype=F32)
    quotient = step(step(a, rest, "sub"), b, "div")
    quotient = tw.select(_differ_in_sign(rest, b), step(quotient, 1, "sub"), quotient)
    below = tw.eltwise(quotient, "floor")
    whole = tw.select(quotient - below > 0.5, below + 1, below)
    whole = tw.select(quotient == 0, tw.eltwise(plain, "trunc") * 0, whole)  # a zero has the plain quotient's sign
    return tw.select(tw.binary(b, 0, "eq", dtype=BOOL), plain, whole, dtype=BF16)


def _differ_in_sign(rest: Any, divisor: Any) -> Any:
    return (rest != 0) & ((rest < 0) ^ tw.binary(divisor, 0, "lt", dtype=BOOL))


@rule("remainder", algorithm="mod")
@rule("fmod", algorithm="fmod")
def _remainder(call: AtenContext, a: Any, b: Any, /, *, algorithm: str) -> Any:
    a, b = (settled(promoted(x, call.dtype)) for x in (a, b))
    if not call.dtype.is_float:
        return stored(call.dtype, tw.binary, a, _divisor(call, b), algorithm)
    rest = tw.binary(a, b, "fmod", dtype=wide(call.dtype))
    if algorithm == "fmod":
        return cast(rest, call.dtype)
    # Unlike ours, torch's remainder of 0 keeps the dividend's sign.
    return tw.select(_differ_in_sign(rest, b), tw.binary(rest, b, "add"), rest, dtype=call.dtype)


def _divisor(call: AtenContext, b: Any) -> Any:
    """Of integers. Torch raises an error for a zero, on the CPU."""
    need(call.dtype is not BOOL, "a division of numbers")
    if isinstance(b, int):
        need(b != 0, "a divisor other than 0")
    elif call.is_on_cpu and 0 not in call.shape:
        is_zero = tw.binary(b, 0, "eq", dtype=BOOL)
        return submit(Guard(b, is_zero, "torch.compile: ZeroDivisionError: an integer was divided by 0"), {})
    return b


@rule("pow")
def _pow(call: AtenContext, x: Any, exponent: Any, /) -> Any:
    x = promoted(x, call.dtype)
    need(call.dtype is not BOOL, "a power of numbers")
    if not call.dtype.is_float and not isinstance(call.example(1), torch.Tensor):
        need(isinstance(exponent, int) and exponent >= 0, "a fixed exponent of 0 or more, for integers")
        return x ** fitted(exponent, call.dtype)
    if not isinstance(exponent, int | float) or not math.isfinite(exponent):
        return _binary(call, x, exponent, algorithm="pow")
    if abs(exponent) == 0.5 and call.dtype is not F16:  # torch takes roots, which differ at -0 and -inf
        return tw.eltwise(x, "sqrt", dtype=call.dtype) if exponent > 0 else _rsqrt(call, x)
    return tw.eltwise(x, "pow", 1, fitted(exponent, call.dtype), dtype=call.dtype)


@rule("rsqrt")
def _rsqrt(call: AtenContext, x: Any, /) -> Any:
    return tw.binary(1, tw.eltwise(x, "sqrt", dtype=wide(call.dtype)), "div", dtype=call.dtype)


def _compare(call: AtenContext, a: Any, b: Any, /, *, algorithm: str) -> Any:
    stand_ins = {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}
    examples: Any = (stand_ins.get(type(value), value) for value in map(call.example, (0, 1)))
    common = as_dtype(torch.result_type(*examples), "comparison")
    return tw.binary(settled(promoted(a, common)), settled(promoted(b, common)), algorithm, dtype=BOOL)


for _name in "eq", "ne", "lt", "le", "gt", "ge":
    rule(_name, algorithm=_name)(_compare)


@rule("logical_and", algorithm="and")
@rule("logical_or", algorithm="or")
@rule("logical_xor", algorithm="xor")
def _logical(call: AtenContext, a: Any, b: Any, /, *, algorithm: str) -> Any:
    return tw.binary(cast(a, BOOL), cast(b, BOOL), algorithm, dtype=BOOL)


@rule("logical_not")
def _logical_not(call: AtenContext, x: Any, /) -> Any:
    return tw.binary(settled(x), 0, "eq", dtype=BOOL)


@rule("bitwise_not")
def _bitwise_not(call: AtenContext, x: Any, /) -> Any:
    return _logical_not(call, x) if call.dtype is BOOL else stored(call.dtype, tw.binary, x, -1, "xor")


@rule("where.self")
def where(call: AtenContext, condition: Any, a: Any, b: Any, /) -> Any:
    return tw.select(condition, promoted(a, call.dtype), promoted(b, call.dtype), dtype=call.dtype)


@rule("masked_fill")
def _masked_fill(call: AtenContext, x: Any, /, mask: Any, value: Any) -> Any:
    return where(call, mask, fitted(value, call.dtype), x)


@rule("clamp clamp_min clamp_max")
def clamp(call: AtenContext, x: Any, /, min: Any = None, max: Any = None) -> Any:
    for bound, algorithm in (min, "max"), (max, "min"):
        x = x if bound is None else _binary(call, x, fitted(bound, call.dtype), algorithm=algorithm)
    return x
