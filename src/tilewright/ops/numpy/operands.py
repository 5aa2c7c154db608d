"""What the composites share: NumPy's way of reading operands, types and axes. `where` is the function's name."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.compiler.tracing import arithmetic
from tilewright.compiler.tracing.active import active
from tilewright.compiler.tracing.trace import leaked
from tilewright.compiler.tracing.traced import Traced
from tilewright.core.dims import Symbolic
from tilewright.core.dtypes import BOOL, F32, DType
from tilewright.core.errors import invalid
from tilewright.core.tree import leaves
from tilewright.ops.tracing import current_trace
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.graph import Value
from tilewright.primitives.base.operation import Operation


def traced(x: Any, where: str = "compile") -> Any:
    """Any operand as a traced value. Python's numbers and run-time sizes stay weak: they never widen an array."""
    if (trace := active.get()) is None:
        raise leaked(where)
    if isinstance(x, list | tuple | range):
        if any(isinstance(leaf, Traced | Symbolic) for leaf in leaves(list(x)).values()):
            return np.stack([array(item, where) for item in x])
        x = np.asarray(x)
    value = trace.value(np.asarray(x) if isinstance(x, np.generic) else x, f"{where}: operand")
    return x if isinstance(x, Traced) else Traced(trace, value, x if isinstance(x, Symbolic) else None)


def array(x: Any, where: str = "compile") -> Any:
    """As `np.asarray`: a Python number becomes an f64, an s64 or a bool like any other."""
    x = traced(x, where)
    return cast(x, type_of(x))


def type_of(x: Any) -> DType:
    return _described(x).dtype


def is_weak(x: Any) -> bool:
    return _described(x).is_weak


def _described(x: Any) -> Value:
    return arithmetic.described(0 if isinstance(x, Symbolic) else operand(x))


def common_type(*operands: Any) -> DType:
    """As `np.result_type`."""
    return arithmetic.promoted_type(*map(_described, operands))


def cast(x: Any, dtype: Any) -> Any:
    """As `np.asarray(x, dtype)`, so it is `x` itself if that has the type already."""
    dtype, value = arithmetic.named_type(dtype, "dtype"), operand(x)
    if not isinstance(value, Value) or value.is_weak or value.dtype is not dtype:
        value = arithmetic.cast(current_trace(), value, dtype)
    return x if isinstance(x, Traced) and x._value is value else Traced(current_trace(), value)


def promoted(*operands: Any) -> list[Any]:
    """All as arrays of their common type."""
    dtype = common_type(*operands)
    return [cast(x, dtype) for x in operands]


def widened(x: Any) -> Any:
    """A float of under 32 bits in f32, for the steps towards a result that is rounded once."""
    return cast(x, F32) if type_of(x).is_float and type_of(x).bits < 32 else x


def recorded(operation: Operation, dtype: DType) -> Any:
    """Its result in that type, converted as NumPy does: floats truncate and integers wrap."""
    return Traced(current_trace(), arithmetic.record(current_trace(), operation, dtype))


def axis_of(axis: Any, ndim: int, where: str) -> int:
    """From 0 to `ndim - 1`."""
    return Checker(where, []).axis(axis, ndim)


def axes_of(axis: Any, ndim: int, where: str) -> tuple[int, ...]:
    """One axis or several, in the order given. None stands for all."""
    listed = range(ndim) if axis is None else axis if isinstance(axis, Sequence) or np.ndim(axis) else [axis]
    axes = tuple(axis_of(each, ndim, where) for each in listed)
    if len(set(axes)) != len(axes):
        raise invalid(f"{where}: axis", "each axis at most once", axis)
    return axes


def loop_types(ufunc: np.ufunc, inputs: Sequence[Any], dtype: Any = None, casting: Any = "same_kind") -> list[DType]:
    """Those that the ufunc takes its inputs in. `dtype` is that of its results."""
    floats = [type_of(x).numpy for x in inputs if type_of(x).is_float and not is_weak(x)]

    def given(x: Any) -> Any:
        if not is_weak(x) or type_of(x) is BOOL:
            return type_of(x).numpy
        return floats[0] if floats and ufunc is not np.ldexp else float if type_of(x).is_float else int

    result = None if dtype is None else arithmetic.named_type(dtype, f"{ufunc.__name__}: dtype").numpy
    signature: Any = (*[None] * ufunc.nin, *[result] * ufunc.nout)
    try:
        found = ufunc.resolve_dtypes((*map(given, inputs), *[None] * ufunc.nout), signature=signature, casting=casting)
    except TypeError:
        expected = "types that NumPy takes there" + ("" if result is None else f" for a result of {result}")
        raise invalid(f"{ufunc.__name__}: operands", expected, [*map(type_of, inputs)]) from None
    return [*map(arithmetic.public, found[: ufunc.nin])]


def operand(x: Any) -> Any:
    """A Value or a Python number, as `arithmetic` takes them."""
    return x if type(x) in (bool, int, float) else traced(x)._value
