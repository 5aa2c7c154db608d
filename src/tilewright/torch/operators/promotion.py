"""Torch's conversions of tensors and Python's numbers from one type to another."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import tilewright as tw
from tilewright.compiler.tracing.traced import Traced
from tilewright.core.dims import Symbolic
from tilewright.core.dtypes import BF16, BOOL, F16, F32, F64, S64, DType, as_dtype
from tilewright.kernels.conversion import LARGEST
from tilewright.torch.operators.rule import need, type_of

HALVES = BF16, F16


def wide(dtype: DType) -> DType:
    """The type in which torch keeps the steps towards a result."""
    return F64 if dtype is F64 else F32 if dtype.is_float else S64


def common_type(a: Any, b: Any) -> DType:
    """Of two operands that torch has traced with."""
    stand_ins: Any = {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}
    return as_dtype(torch.result_type(*(stand_ins.get(type(x), x) for x in (a, b))), "comparison")


def cast(x: Any, dtype: DType) -> Any:
    """As NumPy casts, except that the way to a 16-bit float leads through f32."""
    if not isinstance(x, Traced):
        return cast(tw.reorder(x, dtype=S64), dtype) if isinstance(x, Symbolic) else _cast_number(x, dtype)
    if type_of(x) is dtype:
        return x
    if dtype in HALVES and type_of(x) is F64:
        x = cast(x, F32)
    return (x if dtype.is_float else rounded(x)).astype(dtype.numpy)


def as_tensor(x: Any, dtype: DType) -> Any:
    """As `cast`, but a number too becomes a traced value."""
    return tw.reorder(cast(x, dtype), dtype=dtype)


def _cast_number(number: float, dtype: DType) -> float:
    if dtype is BOOL:
        return bool(number)
    if not dtype.is_float:
        low, high = dtype.limits
        return (int(number) - low) % (high - low + 1) + low
    with np.errstate(over="ignore"):
        return float(np.array(number).astype(wide(dtype).numpy).astype(dtype.numpy))


def promoted(x: Any, dtype: DType) -> Any:
    """As an operand towards a result of this type. Kernels widen floats and sizes by themselves."""
    if isinstance(x, Symbolic) and dtype is wide(dtype):
        return x
    is_narrower = isinstance(x, Traced) and type_of(x).is_float and type_of(x).bits < dtype.bits
    return x if is_narrower and dtype.is_float else cast(x, dtype)


def fitted(value: Any, dtype: DType) -> Any:
    """A setting, such as a bound or a fill. Torch raises an error for a number that the type cannot hold."""
    if isinstance(value, int | float) and dtype is not BOOL:
        if dtype.is_float:
            fits = not LARGEST[dtype] < abs(value) < math.inf
        else:
            fits = dtype.limits[0] <= value <= dtype.limits[1]
        need(fits, "a number that fits the tensor's type")
    return promoted(value, dtype)


def rounded(x: Any) -> Any:
    """Keeps the rounding to 16 bits that fusion may drop, before a step function such as `floor` or a comparison."""
    return tw.reorder(x) if isinstance(x, Traced) and type_of(x) in HALVES else x


def stored(dtype: DType, operation: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """An operation's result in this type, where an integer that does not fit wraps around."""
    return cast(operation(*arguments, **keywords, dtype=dtype if dtype.is_float else S64), dtype)
