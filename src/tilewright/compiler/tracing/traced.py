"""What a traced function computes with. It reads like a NumPy array."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import numpy as np

from tilewright.compiler.tracing import arithmetic
from tilewright.compiler.tracing.active import Handle, active
from tilewright.compiler.tracing.methods import Methods
from tilewright.compiler.tracing.trace import Trace, leaked
from tilewright.core.callers import is_user_asking
from tilewright.core.clamps import unclamped
from tilewright.core.dims import (
    FOR_ARRAYS,
    Dim,
    Shape,
    Symbolic,
    TracedShape,
    is_integer,
    is_static,
    maximum,
    minimum,
    product,
)
from tilewright.core.dtypes import BOOL, S64
from tilewright.core.errors import InvalidArgument, invalid
from tilewright.core.locks import imported
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.graph import Value
from tilewright.primitives.base.operation import Operation
from tilewright.primitives.elementwise.eltwise import Eltwise
from tilewright.primitives.movement.indexing import Inside
from tilewright.primitives.movement.views import Reshape, Slice, Transpose

_ON_SIZES = {name: getattr(operator, name.replace("_", "")) for name in ("add", "sub", "mul", "floor_div", "mod")}
_ON_SIZES |= {"min": minimum, "max": maximum}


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


def size_from(algorithm: str, operands: Sequence[Any]) -> Dim | None:
    """The result as a size, if the operands are sizes."""
    sizes = [*map(_as_size, operands)]
    return _ON_SIZES[algorithm](*sizes) if algorithm in _ON_SIZES and None not in sizes else None


def _is_above(operand: Any) -> bool:
    """Whether its own operators should answer, as those of complex values do. A torch tensor's priority is 1000."""
    return bool(getattr(operand, "__array_priority__", 0) > 1000)


def _binary(algorithm: str, flipped: bool = False) -> Callable[["Traced", Any], Any]:
    def method(self: "Traced", other: Any) -> Any:
        if _is_above(other):
            return NotImplemented
        pair = (_listed(other), self) if flipped else (self, _listed(other))
        trace = self._tracing(algorithm)
        if algorithm == "pow":
            return self._wrap(arithmetic.power(trace, arithmetic.operand(trace, pair[0], "**: base"), pair[1]))
        a, b = (arithmetic.operand(trace, x, f"{algorithm}: operand") for x in pair)
        return Traced(trace, arithmetic.binary(trace, algorithm, a, b), size_from(algorithm, pair))

    return method


def _listed(operand: Any) -> Any:
    return _numpy("operands").traced(operand) if isinstance(operand, list | tuple | range) else operand


def _operators(algorithm: str) -> tuple[Callable[["Traced", Any], Any], ...]:
    """The plain one, the reflected one, and the one in place."""

    def in_place(self: "Traced", other: Any) -> Any:
        if self._is_scalar:
            return NotImplemented
        trace = self._tracing(algorithm)
        other = arithmetic.operand(trace, _listed(other), f"{algorithm}: operand")
        arithmetic.binary(trace, algorithm, self._value, other, out=self._value)
        return self

    return _binary(algorithm), _binary(algorithm, flipped=True), in_place


def _written_back(function: Callable[[Any, Any], Any]) -> Callable[["Traced", Any], Any]:
    def method(self: "Traced", other: Any) -> Any:
        if self._is_scalar:
            return NotImplemented
        result = function(self, other)
        arithmetic.check_in_place(function.__name__, result._value.dtype, self._value)
        self[...] = result
        return self

    return method


def _whole(algorithm: str) -> Callable[["Traced"], Any]:
    """For `round` and the `math` module, whose results are Python integers."""

    def method(self: "Traced") -> Any:
        if self.shape:
            raise invalid(algorithm, f"a value with no axes (np.{algorithm} takes any)", self.shape)
        operation = Eltwise(self._value, algorithm)
        return self._wrap(arithmetic.record(self._tracing(algorithm), operation, S64, is_weak=True))

    return method


class Traced(Methods, Handle):
    def __array_function__(self, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return _numpy("dispatch").call(function, f"{function.__module__}.{function.__name__}", args, kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if any(map(_is_above, inputs)):
            return NotImplemented
        if method == "__call__" and not kwargs and isinstance(inputs[0], np.ndarray | np.generic):
            # This is how `array + traced` arrives, and it has the operators' types.
            if ufunc is np.matmul:
                return self._product(*inputs)
            if ufunc in arithmetic.ALGORITHMS:
                return _binary(arithmetic.ALGORITHMS[ufunc], flipped=True)(self, inputs[0])
        return _numpy("dispatch").call_ufunc(ufunc, method, inputs, kwargs)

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

    def reshape(self, *shape: Any, **keywords: Any) -> "Traced":
        """Returns the same elements in `shape`, as NumPy does. The result cannot be written."""
        is_packed = len(shape) == 1 and (isinstance(shape[0], Sequence) or getattr(shape[0], "ndim", 0) == 1)
        sizes = tuple(map(self._trace.bound, shape[0] if is_packed else shape))
        return cast(Traced, np.reshape(self, sizes, **keywords)) if keywords else self._record(Reshape, self, sizes)

    def astype(self, dtype: object, *, copy: bool = True) -> "Traced":
        """Returns the values converted to `dtype` as NumPy does: floats truncate and integers wrap."""
        dtype = arithmetic.named_type(dtype, "astype: dtype")
        if not copy and dtype is self._value.dtype and not self._value.is_weak:
            return self
        return self._wrap(arithmetic.cast(self._tracing("astype"), self._value, dtype))

    def __getitem__(self, index: Any) -> "Traced":
        if _has_arrays(entries := index if isinstance(index, tuple) else (index,)):
            result: Traced = _numpy("indexing").read(self, entries)
            return result
        view = self._view(entries)
        is_element = self.shape and not view.shape and not any(entry is ... for entry in entries)
        return view.astype(view._value.dtype) if is_element else view  # NumPy's scalar does not see later writes

    def _view(self, entries: tuple[Any, ...]) -> "Traced":
        def sized(entry: Any) -> Any:
            if isinstance(entry, Inside):
                return Inside(sized(entry.entry))
            is_slice = isinstance(entry, slice)
            return slice(sized(entry.start), sized(entry.stop), entry.step) if is_slice else self._trace.bound(entry)

        return self._record(Slice, self, tuple(map(sized, entries)))

    def __setitem__(self, index: Any, values: Any) -> None:
        if _has_arrays(entries := index if isinstance(index, tuple) else (index,)):
            _numpy("indexing").write(self, entries, values)
            return
        target = self if index is ... else self._view(entries)
        extra = getattr(values, "ndim", 0) - target.ndim
        if extra > 0 and isinstance(values, Traced | np.ndarray) and {*map(unclamped, values.shape[:extra])} == {1}:
            values = values[(0,) * extra + (...,)]  # NumPy drops leading axes of size 1
        trace, out = self._tracing("x[...] = value"), target._value
        arithmetic.cast(trace, arithmetic.operand(trace, _listed(values), "reorder: src"), out.dtype, out)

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
    __pow__, __rpow__ = _binary("pow"), _binary("pow", flipped=True)
    __ipow__, __imatmul__ = _written_back(operator.pow), _written_back(operator.matmul)
    __lt__, __le__, __gt__, __ge__ = _binary("lt"), _binary("le"), _binary("gt"), _binary("ge")
    __eq__, __ne__ = _binary("eq"), _binary("ne")

    __floor__, __ceil__, __trunc__ = map(_whole, ("floor", "ceil", "trunc"))

    def __round__(self, ndigits: int | None = None) -> Any:
        return _whole("round")(self) if ndigits is None else np.round(self, ndigits)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __invert__(self) -> Any:
        dtype = self._value.dtype
        if dtype is BOOL:
            return _binary("eq")(self, False)
        return self ^ (dtype.limits[1] if dtype.kind == "unsigned" else -1)

    def __neg__(self) -> Any:
        return self * -1 if self._value.is_weak else self._unary("neg")

    def __pos__(self) -> Any:
        return self * 1 if self._value.is_weak else self._unary("pos")

    def __abs__(self) -> "Traced":
        return self._unary("abs")

    def __matmul__(self, other: Any) -> "Traced":
        return self._product(self, other)

    def __rmatmul__(self, other: Any) -> "Traced":
        return self._product(other, self)

    def _product(self, src: Any, weights: Any) -> "Traced":
        return self._wrap(arithmetic.product(self._tracing("matmul"), _listed(src), _listed(weights)))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of a traced value with no axes")
        size = self.shape[0]
        if isinstance(whole := unclamped(size), int):  # of x[:4], which Python can count only if x has that many
            Checker("len", self._trace.graph.requirements).equal(size, whole, "axis 0", f"size {whole}", size)
        return int(whole)

    def __iter__(self) -> Iterator["Traced"]:
        return map(self.__getitem__, range(len(self)))

    def _undecided(self, advice: str) -> Any:
        problem = f"{self} is known only at run time, so Python cannot branch on it or read it"
        raise InvalidArgument(f"compile: {problem}; {advice}")

    def __bool__(self) -> Any:
        """`np.arange(n)` asks this of a number too."""
        return self._undecided("use np.where, tw.cond or tw.while_loop" + f"; {FOR_ARRAYS}" * self._value.is_weak)

    def __float__(self) -> Any:
        return self._undecided(f"use NumPy's functions for those of math, and .astype for int and float; {FOR_ARRAYS}")

    __int__ = __float__

    def __index__(self) -> Any:
        if not is_user_asking():
            raise TypeError(f"{self} is known only at run time")
        return self._undecided(f"loop with tw.while_loop; {FOR_ARRAYS}")

    def __array__(self, *_: object, **__: object) -> Any:
        return self._undecided("np.asarray and np.array need like=x, and array[x] is tw.gather(array, x)")

    def __repr__(self) -> str:
        return f"Traced({self.shape}, {self._value.dtype!r})"

    @property
    def _is_scalar(self) -> bool:
        """Whether NumPy would have a scalar or a Python number here, which `+=` replaces and does not write."""
        value, trace = self._value, self._trace
        return value.is_weak or (not value.shape and trace.base(value) is value and value not in trace.graph.inputs)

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
