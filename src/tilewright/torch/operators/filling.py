"""Copies, and the operators that fill a new tensor."""

from typing import Any

import tilewright as tw
from tilewright.compiler.tracing.traced import Traced
from tilewright.core.dtypes import BOOL, F64, S64
from tilewright.ops.numpy.creation import eye, ramp, triangle
from tilewright.torch.operators.promotion import cast, fitted
from tilewright.torch.operators.rule import NEW_TENSOR, AtenContext, need, rule


@rule("clone lift_fresh_copy _to_copy prims.convert_element_type", ignores=f"{NEW_TENSOR} non_blocking")
def _copy(ctx: AtenContext, x: Any, /) -> Any:
    """Nothing is written in place by now, and a result gets its memory and layout where it leaves the program."""
    return cast(x, ctx.dtype)


@rule("copy fill full full_like new_full", ignores=f"self size {NEW_TENSOR} non_blocking")
@rule("scalar_tensor prims.scalar_tensor", ignores="dtype layout device")
def _filled(ctx: AtenContext, value: Any, /) -> Any:
    return tw.broadcast_to(fitted(value, ctx.dtype), ctx.shape, dtype=ctx.dtype)


@rule("zeros zeros_like new_zeros zero _efficientzerotensor", ignores=f"self size {NEW_TENSOR}", value=0)
@rule("empty empty_like new_empty", ignores=f"self size {NEW_TENSOR}", value=0)
@rule("new_empty_strided", ignores="self size stride dtype layout device", value=0)
@rule("ones ones_like new_ones", ignores=f"self size {NEW_TENSOR}", value=1)
def _constant(ctx: AtenContext, *, value: int) -> Any:
    return _filled(ctx, value)


@rule("arange", ignores="end dtype layout device")
def _arange(ctx: AtenContext, start: Any = 0, step: Any = 1) -> Any:
    need(ctx.dtype is not BOOL, "a range of numbers")
    if not ctx.dtype.is_float:
        start, step = fitted(start, S64), fitted(step, S64)
    is_whole = not any(isinstance(x, float | Traced) for x in (start, step)) or not ctx.dtype.is_float
    return cast(ramp(ctx.shape[0], start, step, S64 if is_whole else F64), ctx.dtype)


@rule("eye", ignores="n m dtype layout device")
def _eye(ctx: AtenContext) -> Any:
    return eye(ctx.shape[0], ctx.shape[1], dtype=ctx.dtype)


@rule("tril", is_upper=False)
@rule("triu", is_upper=True)
def _triangle(ctx: AtenContext, x: Any, /, diagonal: Any, *, is_upper: bool) -> Any:
    return triangle(x, diagonal, is_upper=is_upper)
