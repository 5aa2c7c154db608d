"""NumPy's f64 values, behind the f32 that the operators make of integers.

f32 cannot tell two timestamps apart, so `t - t.sum() / n` would be far from NumPy's result. Each such f32 therefore has
a *twin* in f64, from which NumPy's arithmetic goes on. It costs nothing unless it is used, and ends with a write.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilewright.compiler.tracing import arithmetic
from tilewright.compiler.tracing.active import Handle
from tilewright.compiler.tracing.trace import Trace
from tilewright.core.dims import Symbolic
from tilewright.core.dtypes import F32
from tilewright.core.memory import is_number
from tilewright.primitives.base.graph import Value


class Twin(NamedTuple):
    value: Value
    is_wide: bool  # whether it comes from integers that f32 may not hold. Otherwise steps in f32 are good enough


def twin_of(x: Any) -> Twin | None:
    if not isinstance(x, Handle) or x._value.dtype is not F32:
        return None
    twin: Twin | None = x._trace.remembered(Twin, [x._value], lambda: None)
    return None if twin is None or x._trace.may_be_written(twin.value) else twin


def pair(trace: Trace, value: Value, twin: Twin) -> Value:
    trace.has_twins = True
    trace.remembered(Twin, [value], lambda: twin)
    return value


def unrounded(x: Any) -> Any:
    """Any operand, or its twin if it has one."""
    return type(x)(x._trace, twin.value) if (twin := twin_of(x)) else x


def narrowed(trace: Trace, compute: Callable[..., Value], operands: Sequence[Any]) -> Value:
    """An operator's result. `compute` takes the operands and `narrows`."""
    result, twins = compute(*operands, narrows=True), [*map(twin_of, operands)]
    if result.dtype is not F32:
        return compute(*map(unrounded, operands), narrows=True) if any(twins) else result
    if not all(twin or _is_exact(x) for x, twin in zip(operands, twins)):
        return result
    exact = compute(*map(unrounded, operands), narrows=False)
    is_wide = any(twin.is_wide if twin else _is_wide(x) for x, twin in zip(operands, twins))
    result = arithmetic.cast(trace, exact, F32) if is_wide and any(twins) else result
    return pair(trace, result, Twin(exact, is_wide))


def _is_number(x: Any) -> bool:
    return x._value.is_weak if isinstance(x, Handle) else isinstance(x, Symbolic) or is_number(x)


def _is_exact(x: Any) -> bool:
    return _is_number(x) or getattr(getattr(x, "dtype", None), "kind", None) in ("b", "i", "u")


def _is_wide(x: Any) -> bool:
    return not _is_number(x) and bool(x.dtype.itemsize > 1)
