"""Python's operators on traced values."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tilewright.compiler.tracing import arithmetic
from tilewright.compiler.tracing.active import Handle, active
from tilewright.compiler.tracing.trace import Trace, leaked
from tilewright.compiler.tracing.unrounded import narrowed, twin_of, unrounded
from tilewright.core.callers import is_user_asking
from tilewright.core.dims import Dim, Symbolic, is_integer, maximum, minimum
from tilewright.core.dtypes import BOOL, F64, S64
from tilewright.core.errors import invalid
from tilewright.core.locks import imported
from tilewright.primitives.base.graph import Value
from tilewright.primitives.elementwise.eltwise import Eltwise

_ON_SIZES = {name: getattr(operator, name.replace("_", "")) for name in ("add", "sub", "mul", "floor_div", "mod")}
_ON_SIZES |= {"min": minimum, "max": maximum}


def composites(module: str) -> Any:
    """They are made of the public operations, which lie above this layer."""
    return imported(f"tilewright.ops.numpy.{module}")


def listed(operand: Any) -> Any:
    return composites("operands").traced(operand) if isinstance(operand, list | tuple | range) else operand


def size_from(algorithm: str, operands: Sequence[Any]) -> Dim | None:
    """The result as a size, if the operands are sizes."""
    sizes = [*map(_as_size, operands)]
    return _ON_SIZES[algorithm](*sizes) if algorithm in _ON_SIZES and None not in sizes else None


def _as_size(operand: Any) -> Dim | None:
    if isinstance(operand, Handle):
        return operand._dim
    return operand if isinstance(operand, Symbolic) else int(operand) if is_integer(operand) else None


def _is_above(operand: Any) -> bool:
    """Whether its own operators should answer, as those of complex values do. A torch tensor's priority is 1000."""
    return bool(getattr(operand, "__array_priority__", 0) > 1000)


def is_complex_constant(operand: Any) -> bool:
    return isinstance(operand, complex | np.ndarray | np.generic) and np.iscomplexobj(operand)


def _computed(trace: Trace, algorithm: str, a: Any, b: Any = None, *, narrows: bool = True) -> Value:
    if algorithm == "matmul":
        return arithmetic.product(trace, a, b)
    if algorithm in ("neg", "pos", "abs"):
        return arithmetic.unary(trace, algorithm, a._value)
    if algorithm == "pow":
        return arithmetic.power(trace, arithmetic.operand(trace, a, "**: base"), b, narrows)
    a, b = (arithmetic.operand(trace, x, f"{algorithm}: operand") for x in (a, b))
    return arithmetic.binary(trace, algorithm, a, b, narrows=narrows)


def _operators(algorithm: str) -> tuple[Callable[[Any, Any], Any], ...]:
    """The plain one, the reflected one, and the one in place."""

    def plain(self: "Operators", other: Any) -> Any:
        return self._operate(algorithm, (self, other), is_user_asking())

    def reflected(self: "Operators", other: Any) -> Any:
        return self._operate(algorithm, (other, self), is_user_asking())

    def in_place(self: Any, other: Any) -> Any:
        if self._is_scalar:
            return NotImplemented
        trace, out, operands = self._tracing(algorithm), self._value, [self, listed(other)]
        if out.dtype is F64 or ((twin := twin_of(self)) and twin.is_wide):
            operands = [*map(unrounded, operands)]
        if algorithm in ("pow", "matmul"):
            result = _computed(trace, algorithm, *operands)
            arithmetic.check_in_place(algorithm, result.dtype, out)
            self[...] = self._wrap(result)
        else:
            a, b = (arithmetic.operand(trace, x, f"{algorithm}: operand") for x in operands)
            arithmetic.binary(trace, algorithm, a, b, out=out)
        return self

    return plain, reflected, in_place


def _whole(algorithm: str) -> Callable[["Operators"], Any]:
    """For `round` and the `math` module, whose results are Python integers."""

    def method(self: "Operators") -> Any:
        if self._value.shape:
            raise invalid(algorithm, f"a value with no axes (np.{algorithm} takes any)", self._value.shape)
        operation = Eltwise(unrounded(self)._value, algorithm)
        return self._wrap(arithmetic.record(self._tracing(algorithm), operation, S64, is_weak=True))

    return method


class Operators(Handle):
    def __init__(self, trace: Trace, value: Value, dim: Dim | None = None) -> None:
        super().__init__(trace, value, dim)
        vars(self)["__array_ufunc__"] = None  # so that `masked_array * traced` comes here. Ufuncs ask the class

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("sub")
    __mul__, __rmul__, __imul__ = _operators("mul")
    __truediv__, __rtruediv__, __itruediv__ = _operators("div")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_div")
    __mod__, __rmod__, __imod__ = _operators("mod")
    __and__, __rand__, __iand__ = _operators("and")
    __or__, __ror__, __ior__ = _operators("or")
    __xor__, __rxor__, __ixor__ = _operators("xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("shl")
    __rshift__, __rrshift__, __irshift__ = _operators("shr")
    __pow__, __rpow__, __ipow__ = _operators("pow")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __lt__, __le__, __gt__, __ge__ = (_operators(name)[0] for name in ("lt", "le", "gt", "ge"))
    __eq__, __ne__ = _operators("eq")[0], _operators("ne")[0]
    __floor__, __ceil__, __trunc__ = map(_whole, ("floor", "ceil", "trunc"))

    def __round__(self: Any, ndigits: int | None = None) -> Any:
        return _whole("round")(self) if ndigits is None else np.round(self, ndigits)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        is_users = is_user_asking()
        return self._operate("floor_div", (self, other), is_users), self._operate("mod", (self, other), is_users)

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __invert__(self) -> Any:
        dtype = self._value.dtype
        if dtype is BOOL:
            return self._operate("eq", (self, False))
        return self._operate("xor", (self, dtype.limits[1] if dtype.kind == "unsigned" else -1))

    def __neg__(self) -> Any:
        return self._operate("mul", (self, -1)) if self._value.is_weak else self._operate("neg", (self,), True)

    def __pos__(self) -> Any:
        return self._operate("mul", (self, 1)) if self._value.is_weak else self._operate("pos", (self,), True)

    def __abs__(self) -> Any:
        return self._operate("abs", (self,), True)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if any(map(_is_above, inputs)):
            return NotImplemented
        algorithm = "matmul" if ufunc is np.matmul else arithmetic.ALGORITHMS.get(ufunc)
        if algorithm and method == "__call__" and not kwargs and isinstance(inputs[0], np.ndarray | np.generic):
            return self._operate(algorithm, inputs, is_user_asking())  # this is how `array + traced` arrives
        return composites("dispatch").call_ufunc(ufunc, method, inputs, kwargs)

    def _product(self, src: Any, weights: Any) -> Any:
        """For a sparse matrix whose entries these are."""
        return self._wrap(arithmetic.product(self._tracing("matmul"), listed(src), listed(weights)))

    def _operate(self, algorithm: str, operands: Sequence[Any], has_twins: bool = False) -> Any:
        """Only users get twins: the front ends must round where their frameworks do."""
        if any(map(_is_above, operands)):
            return NotImplemented
        if any(map(is_complex_constant, operands)):
            ufunc = arithmetic.BINARY.get(algorithm, np.matmul)
            return composites("dispatch").call_ufunc(ufunc, "__call__", operands, {})
        trace, operands = self._tracing(algorithm), [*map(listed, operands)]
        compute = partial(_computed, trace, algorithm)
        value = narrowed(trace, compute, operands) if has_twins else compute(*operands)
        return type(self)(trace, value, size_from(algorithm, operands))

    @property
    def _is_scalar(self) -> bool:
        """Whether NumPy would have a scalar or a Python number here, which `+=` replaces and does not write."""
        value, trace = self._value, self._trace
        if value.is_weak or value.shape:
            return value.is_weak
        if self._is_array is not None:
            return not self._is_array
        return trace.base(value) is value and value not in trace.graph.inputs

    def _wrap(self, value: Value) -> Any:
        return type(self)(self._trace, value)

    def _tracing(self, where: str) -> Trace:
        if active.get() is not self._trace:
            raise leaked(where)
        return self._trace
