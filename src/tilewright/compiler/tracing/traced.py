"""What a traced function computes with. It reads like a NumPy array."""

import numbers
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tilewright.compiler.tracing import arithmetic
from tilewright.compiler.tracing.active import Handle, active
from tilewright.compiler.tracing.trace import Trace, leaked
from tilewright.core.clamps import unclamped
from tilewright.core.dims import Dim, Shape, Symbolic, TracedShape, is_integer, is_static, product
from tilewright.core.dtypes import BOOL, as_dtype
from tilewright.core.errors import InvalidArgument, invalid
from tilewright.core.locks import imported
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.graph import Value
from tilewright.primitives.base.operation import Operation
from tilewright.primitives.movement.indexing import Inside
from tilewright.primitives.movement.views import Reshape, Slice, Transpose

_ON_SIZES = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_AMBIGUOUS = {"u8": "uint8", "u4": "uint4", "f16": "float16"}  # to NumPy, their digits count bytes


def _numpy(module: str) -> Any:
    """The composites are made of the public operations, which lie above this layer."""
    return imported(f"tilewright.ops.numpy.{module}")


def _has_arrays(index: tuple[Any, ...]) -> bool:
    """Whether NumPy calls it an advanced index. A run-time integer among the inputs is a position, as a number is."""
    return any(
        entry._dim is None
        if isinstance(entry, Handle)
        else isinstance(entry, Sequence | bool | np.bool_) or bool(getattr(entry, "ndim", 0))
        for entry in index
    )


def _as_size(operand: Any) -> Dim | None:
    if isinstance(operand, Handle):
        return operand._dim
    return operand if isinstance(operand, Symbolic) else int(operand) if is_integer(operand) else None


def _binary(algorithm: str, flipped: bool = False, logical: bool = False) -> Callable[["Traced", Any], Any]:
    def method(self: "Traced", other: Any) -> "Traced":
        pair = (other, self) if flipped else (self, other)
        trace = self._tracing(algorithm)
        a, b = (arithmetic.operand(trace, x, f"{algorithm}: operand") for x in pair)
        types = [arithmetic.described(x).dtype for x in (a, b)]
        if logical and types != [BOOL, BOOL]:
            raise invalid("&, |, ^ and ~: operand", "booleans", types)
        result = self._wrap(arithmetic.binary(trace, algorithm, a, b))
        sizes = [*map(_as_size, pair)]
        if algorithm in _ON_SIZES and None not in sizes:
            result._dim = _ON_SIZES[algorithm](*sizes)
        return result

    return method


def _on_integers(function: Callable[[Any, Any], Dim], flipped: bool = False) -> Callable[["Traced", Any], Any]:
    """For run-time integers alone, whose values are known before any kernel runs."""

    def method(self: "Traced", other: Any) -> Any:
        if _as_size(self) is None or _as_size(other) is None:
            return NotImplemented
        dim = function(*map(self._trace.bound, (other, self) if flipped else (self, other)))
        return Traced(self._trace, self._trace.value(dim, "//: operand"), dim)

    return method


def _in_place(algorithm: str) -> Callable[["Traced", Any], Any]:
    def method(self: "Traced", other: Any) -> Any:
        if self._value.is_weak:  # like a Python number, it is replaced
            return NotImplemented
        trace = self._tracing(algorithm)
        other = arithmetic.operand(trace, other, f"{algorithm}: operand")
        arithmetic.binary(trace, algorithm, self._value, other, out=self._value)
        return self

    return method


def _written_back(function: Callable[[Any, Any], Any]) -> Callable[["Traced", Any], Any]:
    def method(self: "Traced", other: Any) -> Any:
        if self._value.is_weak:
            return NotImplemented
        result = function(self, other)
        arithmetic.check_in_place(function.__name__, result._value.dtype, self._value)
        self[...] = result
        return self

    return method


class Traced(Handle):
    __array_ufunc__ = None  # so that `array + traced` comes here

    def __array_function__(self, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return _numpy("dispatch").call(function, f"{function.__module__}.{function.__name__}", args, kwargs)

    @property
    def shape(self) -> Shape:
        shape = self._value.shape
        return shape if is_static(*shape) else TracedShape(shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._value.dtype.numpy

    @property
    def T(self) -> "Traced":
        return self.transpose()

    def transpose(self, *axes: Any) -> "Traced":
        """Returns a view with its axes in the order `axes`, by default reversed."""
        return self._record(Transpose, self, axes)

    def reshape(self, *shape: Any) -> "Traced":
        """Returns the same elements in `shape`, as NumPy does. The result cannot be written."""
        is_packed = len(shape) == 1 and (isinstance(shape[0], Sequence) or getattr(shape[0], "ndim", 0) == 1)
        return self._record(Reshape, self, tuple(map(self._trace.bound, shape[0] if is_packed else shape)))

    def astype(self, dtype: object) -> "Traced":
        """Returns the values converted to `dtype` as NumPy does: floats truncate and integers wrap."""
        if isinstance(dtype, str) and dtype in _AMBIGUOUS:
            expected = f'"{_AMBIGUOUS[dtype]}", since NumPy reads the short name differently'
            raise invalid("astype: dtype", expected, dtype)
        return self._wrap(arithmetic.cast(self._tracing("astype"), self._value, as_dtype(dtype, "astype: dtype")))

    def __getitem__(self, index: Any) -> "Traced":
        def sized(entry: Any) -> Any:
            if isinstance(entry, Inside):
                return Inside(sized(entry.entry))
            is_slice = isinstance(entry, slice)
            return slice(sized(entry.start), sized(entry.stop), entry.step) if is_slice else self._trace.bound(entry)

        if _has_arrays(entries := index if isinstance(index, tuple) else (index,)):
            result: Traced = _numpy("indexing").read(self, entries)
            return result
        return self._record(Slice, self, tuple(map(sized, entries)))

    def __setitem__(self, index: Any, values: Any) -> None:
        if _has_arrays(entries := index if isinstance(index, tuple) else (index,)):
            _numpy("indexing").write(self, entries, values)
            return
        target = self if index is ... else self[index]
        extra = getattr(values, "ndim", 0) - target.ndim
        if extra > 0 and isinstance(values, Traced | np.ndarray) and {*map(unclamped, values.shape[:extra])} == {1}:
            values = values[(0,) * extra + (...,)]  # NumPy drops leading axes of size 1
        trace, out = self._tracing("x[...] = value"), target._value
        arithmetic.cast(trace, arithmetic.operand(trace, values, "reorder: src"), out.dtype, out)

    __add__, __radd__, __iadd__ = _binary("add"), _binary("add", flipped=True), _in_place("add")
    __sub__, __rsub__, __isub__ = _binary("sub"), _binary("sub", flipped=True), _in_place("sub")
    __mul__, __rmul__, __imul__ = _binary("mul"), _binary("mul", flipped=True), _in_place("mul")
    __truediv__, __rtruediv__, __itruediv__ = _binary("div"), _binary("div", flipped=True), _in_place("div")
    __floordiv__, __rfloordiv__ = _on_integers(operator.floordiv), _on_integers(operator.floordiv, flipped=True)
    __mod__, __rmod__ = _on_integers(operator.mod), _on_integers(operator.mod, flipped=True)
    __lt__, __le__, __gt__, __ge__ = _binary("lt"), _binary("le"), _binary("gt"), _binary("ge")
    __eq__, __ne__ = _binary("eq"), _binary("ne")
    __and__ = __rand__ = _binary("min", logical=True)
    __or__ = __ror__ = _binary("max", logical=True)
    __xor__ = __rxor__ = _binary("ne", logical=True)
    __iand__, __ior__, __ixor__ = map(_written_back, (operator.and_, operator.or_, operator.xor))
    __ipow__, __imatmul__ = _written_back(operator.pow), _written_back(operator.matmul)

    def __invert__(self) -> Any:
        return _binary("eq", logical=True)(self, False)

    def __neg__(self) -> Any:
        return self * -1 if self._value.is_weak else self._unary("neg")

    def __pos__(self) -> Any:
        return self * 1 if self._value.is_weak else self._unary("pos")

    def __abs__(self) -> "Traced":
        return self._unary("abs")

    def __pow__(self, exponent: Any) -> "Traced":
        is_scalar = isinstance(exponent, np.ndarray | np.generic) and not exponent.shape
        if not is_scalar and not isinstance(exponent, numbers.Real):
            raise invalid("**: exponent", "a number that is known when compiling", exponent)
        return self._wrap(arithmetic.power(self._tracing("pow"), self._value, exponent))

    def __matmul__(self, other: Any) -> "Traced":
        return self._product(self, other)

    def __rmatmul__(self, other: Any) -> "Traced":
        return self._product(other, self)

    def _product(self, src: Any, weights: Any) -> "Traced":
        return self._wrap(arithmetic.product(self._tracing("matmul"), src, weights))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of a traced value with no axes")
        size = self.shape[0]
        if isinstance(whole := unclamped(size), int):  # of x[:4], which Python can count only if x has that many
            Checker("len", self._trace.graph.requirements).equal(size, whole, "axis 0", f"size {whole}", size)
        return int(whole)

    def __iter__(self) -> Iterator["Traced"]:
        return map(self.__getitem__, range(len(self)))

    def _undecided(self, *_: object, **__: object) -> Any:
        raise InvalidArgument(
            f"compile: {self} has no data yet, so Python cannot branch on it or read it; use tw.select"
        )

    __bool__ = __int__ = __float__ = __array__ = _undecided

    def __repr__(self) -> str:
        return f"Traced({self.shape}, {self._value.dtype!r})"

    def _wrap(self, value: Value) -> "Traced":
        return Traced(self._trace, value)

    def _unary(self, algorithm: str) -> "Traced":
        return self._wrap(arithmetic.unary(self._tracing(algorithm), algorithm, self._value))

    def _record(self, kind: Callable[..., Operation], *fields: Any) -> "Traced":
        operation = kind(*fields)
        return self._wrap(self._tracing(operation.name).record(operation))

    def _tracing(self, where: str) -> Trace:
        if active.get() is not self._trace:
            raise leaked(where)
        return self._trace
