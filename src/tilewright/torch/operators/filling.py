"""Copies, and the operators that fill a new tensor."""

from typing import Any

import tilewright.api.operations as tw
from tilewright.api.movement import broadcast_to, iota
from tilewright.compiler.tracing.traced import Traced
from tilewright.core.dtypes import BOOL, F64, S64
from tilewright.torch.operators.promotion import cast, fitted
from tilewright.torch.operators.rule import NEW_TENSOR, AtenContext, need, rule


@rule("clone lift_fresh_copy _to_copy prims.convert_element_type", ignores=f"{NEW_TENSOR} non_blocking")
def _copy(call: AtenContext, x: Any, /) -> Any:
    """Nothing is written in place by now, and a result gets its memory and layout where it leaves the program."""
    return cast(x, call.dtype)


@rule("copy fill full full_like new_full", ignores=f"self size {NEW_TENSOR} non_blocking")
@rule("scalar_tensor prims.scalar_tensor", ignores="dtype layout device")
def _filled(call: AtenContext, value: Any, /) -> Any:
    return broadcast_to(fitted(value, call.dtype), call.shape, dtype=call.dtype)


@rule(
    "zeros zeros_like new_zeros zero new_empty_strided _efficientzerotensor",
    ignores=f"self size stride {NEW_TENSOR}",
    value=0,
)
@rule("ones ones_like new_ones", ignores=f"self size {NEW_TENSOR}", value=1)
def _constant(call: AtenContext, *, value: int) -> Any:
    return _filled(call, value)


@rule("arange", ignores="end dtype layout device")
def _arange(call: AtenContext, start: Any = 0, step: Any = 1) -> Any:
    need(call.dtype is not BOOL, "a range of numbers")
    if not call.dtype.is_float:
        start, step = fitted(start, S64), fitted(step, S64)
    is_whole = not any(isinstance(x, float | Traced) for x in (start, step)) or not call.dtype.is_float
    positions = iota(call.shape, dtype=S64 if is_whole else F64)
    is_plain = isinstance(start, int) and isinstance(step, int) and (start, step) == (0, 1)
    return cast(positions if is_plain else positions * step + start, call.dtype)


@rule("eye", ignores="n m dtype layout device")
def _eye(call: AtenContext) -> Any:
    return cast(iota(call.shape, 0) == iota(call.shape, 1), call.dtype)


@rule("tril", algorithm="le")
@rule("triu", algorithm="ge")
def _triangle(call: AtenContext, x: Any, /, diagonal: Any, *, algorithm: str) -> Any:
    rows, columns = (iota(x.shape[-2:], axis) for axis in (0, 1))
    return tw.select(
        tw.binary(tw.binary(columns, rows, "sub"), diagonal, algorithm, dtype=BOOL), x, 0, dtype=call.dtype
    )
