"""Arithmetic, comparisons and logic, between tensors and numbers of any types."""

import math
from typing import Any

import numpy as np
import torch

import tilewright as tw
from tilewright.core.dtypes import BF16, BOOL, F16, F32, S32
from tilewright.ops.tracing import guarded
from tilewright.torch.operators.promotion import (
    HALVES,
    as_tensor,
    cast,
    common_type,
    fitted,
    promoted,
    rounded,
    stored,
    wide,
)
from tilewright.torch.operators.rule import AtenContext, need, rule, type_of


@rule("maximum", algorithm="max")
@rule("minimum", algorithm="min")
@rule("bitwise_and", algorithm="and")
@rule("bitwise_or", algorithm="or")
@rule("bitwise_xor", algorithm="xor")
def _binary(ctx: AtenContext, a: Any, b: Any, /, *, algorithm: str) -> Any:
    return stored(ctx.dtype, tw.binary, promoted(a, ctx.dtype), promoted(b, ctx.dtype), algorithm)


@rule("atan2 copysign fmax fmin heaviside hypot logaddexp logaddexp2 nextafter")
def _as_in_numpy(ctx: AtenContext, a: Any, b: Any, /) -> Any:
    a, b = as_tensor(a, ctx.dtype), as_tensor(b, ctx.dtype)
    if ctx.name == "heaviside":  # which is 0 for NaN
        return tw.select(a == 0, b, a > 0, dtype=ctx.dtype)
    return cast(getattr(np, ctx.name)(a, b), ctx.dtype)


@rule("ldexp")
def _ldexp(ctx: AtenContext, x: Any, exponent: Any, /) -> Any:
    x = cast(x, wide(ctx.dtype))
    if type_of(exponent).is_float or not ctx.example(0).is_floating_point():
        return cast(x * np.exp2(cast(exponent, wide(ctx.dtype))), ctx.dtype)
    return cast(np.ldexp(x, cast(exponent, S32)), ctx.dtype)


@rule("bitwise_left_shift __lshift__", function=np.left_shift)
@rule("bitwise_right_shift __rshift__", function=np.right_shift)
def _shift(ctx: AtenContext, a: Any, b: Any, /, *, function: np.ufunc) -> Any:
    need(ctx.dtype is not BOOL and not ctx.dtype.is_float, "a shift of integers")
    return function(as_tensor(a, ctx.dtype), as_tensor(b, ctx.dtype))


def times(ctx: AtenContext, x: Any, factor: Any) -> Any:
    """A step towards the result."""
    is_one = isinstance(factor, int | float) and factor == 1
    return x if is_one else tw.binary(x, factor, "mul", dtype=wide(ctx.dtype))


@rule("add", algorithm="add")
@rule("sub", algorithm="sub")
def _sum(ctx: AtenContext, a: Any, b: Any, /, alpha: Any, *, algorithm: str) -> Any:
    kinds = [getattr(example, "dtype", type(example)) for example in map(ctx.example, (0, 1))]
    need(algorithm == "add" or not {torch.bool, bool}.intersection(kinds), "a difference of numbers")
    need(ctx.dtype.is_float or not isinstance(alpha, float), "a whole alpha, for integers")
    number_type = ctx.dtype if ctx.is_on_cpu or not ctx.dtype.is_float else wide(ctx.dtype)
    term = times(ctx, promoted(b, number_type), fitted(alpha, number_type))
    return stored(ctx.dtype, tw.binary, promoted(a, ctx.dtype), term, algorithm)


@rule("rsub")
def _rsub(ctx: AtenContext, a: Any, b: Any, /, alpha: Any) -> Any:
    return _sum(ctx, b, a, alpha, algorithm="sub")


def _is_scaling(ctx: AtenContext) -> bool:
    """Whether torch multiplies or divides 16-bit floats by one value, which it then holds in f32."""
    other = ctx.example(1)
    axes = zip(other.shape, other.stride()) if isinstance(other, torch.Tensor) else ()
    return ctx.dtype in HALVES and all(ctx.sizes.dim(n) == 1 or ctx.sizes.dim(step) == 0 for n, step in axes)


def _factors(ctx: AtenContext, a: Any, b: Any) -> tuple[Any, Any]:
    return promoted(a, ctx.dtype), promoted(b, F32 if _is_scaling(ctx) else ctx.dtype)


@rule("mul")
def _mul(ctx: AtenContext, a: Any, b: Any, /) -> Any:
    return stored(ctx.dtype, tw.binary, *_factors(ctx, a, b), "mul")


@rule("div true_divide")
@rule("floor_divide", rounding_mode="floor")
def _div(ctx: AtenContext, a: Any, b: Any, /, rounding_mode: str | None = None) -> Any:
    a, b = _factors(ctx, a, b)
    if rounding_mode is None:
        return tw.binary(a, b, "div", dtype=ctx.dtype)
    need(rounding_mode in ("floor", "trunc"), "rounding by floor or trunc")
    if not ctx.dtype.is_float:
        return stored(ctx.dtype, tw.binary, a, _divisor(ctx, b), f"{rounding_mode}_div")
    a, b, steps = rounded(a), rounded(b), F32 if _is_scaling(ctx) else ctx.dtype
    if rounding_mode == "trunc":
        return tw.eltwise(cast(tw.binary(a, b, "div", dtype=wide(steps)), steps), "trunc", dtype=ctx.dtype)
    return _floor_divide_in_bf16(a, b) if steps is BF16 else tw.binary(a, b, "floor_div", dtype=ctx.dtype)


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
def _remainder(ctx: AtenContext, a: Any, b: Any, /, *, algorithm: str) -> Any:
    a, b = (rounded(promoted(x, ctx.dtype)) for x in (a, b))
    if not ctx.dtype.is_float:
        return stored(ctx.dtype, tw.binary, a, _divisor(ctx, b), algorithm)
    rest = tw.binary(a, b, "fmod", dtype=wide(ctx.dtype))
    if algorithm == "fmod":
        return cast(rest, ctx.dtype)
    # Unlike ours, torch's remainder of 0 keeps the dividend's sign.
    return tw.select(_differ_in_sign(rest, b), tw.binary(rest, b, "add"), rest, dtype=ctx.dtype)


def _divisor(ctx: AtenContext, b: Any) -> Any:
    """Of integers. Torch raises an error for a zero, on the CPU."""
    need(ctx.dtype is not BOOL, "a division of numbers")
    if isinstance(b, int):
        need(b != 0, "a divisor other than 0")
    elif ctx.is_on_cpu and 0 not in ctx.shape:
        is_zero = tw.binary(b, 0, "eq", dtype=BOOL)
        return guarded(b, is_zero, "torch.compile: ZeroDivisionError: an integer was divided by 0")
    return b


@rule("pow")
def _pow(ctx: AtenContext, x: Any, exponent: Any, /) -> Any:
    x = promoted(x, ctx.dtype)
    need(ctx.dtype is not BOOL, "a power of numbers")
    if not ctx.dtype.is_float and not isinstance(ctx.example(1), torch.Tensor):
        need(isinstance(exponent, int) and exponent >= 0, "a fixed exponent of 0 or more, for integers")
        return x ** fitted(exponent, ctx.dtype)
    if not isinstance(exponent, int | float) or not math.isfinite(exponent):
        return _binary(ctx, x, exponent, algorithm="pow")
    if abs(exponent) == 0.5 and ctx.dtype is not F16:  # torch takes roots, which differ at -0 and -inf
        return tw.eltwise(x, "sqrt", dtype=ctx.dtype) if exponent > 0 else _rsqrt(ctx, x)
    return tw.eltwise(x, "pow", 1, fitted(exponent, ctx.dtype), dtype=ctx.dtype)


@rule("rsqrt")
def _rsqrt(ctx: AtenContext, x: Any, /) -> Any:
    return tw.binary(1, tw.eltwise(x, "sqrt", dtype=wide(ctx.dtype)), "div", dtype=ctx.dtype)


@rule("eq ne lt le gt ge")
def _compare(ctx: AtenContext, a: Any, b: Any, /) -> Any:
    common = common_type(ctx.example(0), ctx.example(1))
    return tw.binary(rounded(promoted(a, common)), rounded(promoted(b, common)), ctx.name, dtype=BOOL)


@rule("logical_and logical_or logical_xor")
def _logical(ctx: AtenContext, a: Any, b: Any, /) -> Any:
    return getattr(np, ctx.name)(cast(a, BOOL), cast(b, BOOL))


@rule("logical_not")
def _logical_not(ctx: AtenContext, x: Any, /) -> Any:
    return np.logical_not(rounded(x))


@rule("bitwise_not")
def _bitwise_not(ctx: AtenContext, x: Any, /) -> Any:
    return ~x


@rule("where.self")
def where(ctx: AtenContext, condition: Any, a: Any, b: Any, /) -> Any:
    return tw.select(condition, promoted(a, ctx.dtype), promoted(b, ctx.dtype), dtype=ctx.dtype)


@rule("masked_fill")
def _masked_fill(ctx: AtenContext, x: Any, /, mask: Any, value: Any) -> Any:
    return where(ctx, mask, fitted(value, ctx.dtype), x)


@rule("clamp clamp_min clamp_max")
def clamp(ctx: AtenContext, x: Any, /, min: Any = None, max: Any = None) -> Any:
    for bound, algorithm in (min, "max"), (max, "min"):
        x = x if bound is None else _binary(ctx, x, fitted(bound, ctx.dtype), algorithm=algorithm)
    return x
