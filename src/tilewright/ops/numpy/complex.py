"""Complex values, which no data type holds, as pairs of real ones."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.compiler.tracing.methods import MissingAttribute
from tilewright.core.errors import Unsupported
from tilewright.ops.numpy.operands import is_weak, promoted, traced
from tilewright.ops.numpy.registry import implements

_ADVICE = "take np.abs, np.angle, .real or .imag of it first"
_CONSTANTS = (complex, np.ndarray, np.generic, list, tuple)
# Functions of one array that act on each part by itself, and the methods that do.
_LINEAR = {np.transpose, np.swapaxes, np.moveaxis, np.reshape, np.squeeze, np.expand_dims, np.flip, np.roll, np.copy}
_LINEAR |= {np.ravel}
_LINEAR_METHODS = ("transpose", "swapaxes", "reshape", "ravel", "flatten", "squeeze", "copy")


def is_complex(x: Any) -> bool:
    return isinstance(x, Complex) or (isinstance(x, _CONSTANTS) and np.iscomplexobj(x))


def parts(x: Any) -> tuple[Any, Any]:
    """Of any operand. A real one has zeros for the second."""
    if is_complex(x):
        return np.real(x), np.imag(x)
    return (x := traced(x)), 0 if is_weak(x) else np.zeros_like(x)


def _pairwise(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], "Complex"]:
    return lambda x, y: Complex(*map(function, parts(x), parts(y)))


def _multiply(x: Any, y: Any) -> "Complex":
    (a, b), (c, d) = (parts(x), parts(y)) if isinstance(x, Complex) else (parts(y), parts(x))
    return Complex(a * c - b * d, a * d + b * c) if is_complex(x) and is_complex(y) else Complex(a * c, b * c)


def _divide(x: Any, y: Any) -> "Complex":
    """By Smith's method, as in NumPy, which squares nothing that could overflow or vanish."""
    a, b, c, d = promoted(*parts(x), *parts(y))
    if not is_complex(y):
        return Complex(a / c, b / c)
    is_wide = abs(c) >= abs(d)  # if not, both are multiplied by -i
    a, b, c, d = (np.where(is_wide, own, turned) for own, turned in zip((a, b, c, d), (b, -a, d, -c)))
    ratio = np.where(c == 0, 0, d / c)
    return Complex((a + b * ratio) / (c + d * ratio), (b - a * ratio) / (c + d * ratio))


def _operators(function: Callable[[Any, Any], "Complex"]) -> tuple[Callable[["Complex", Any], "Complex"], ...]:
    """The plain one, the reflected one, and the one in place."""

    def in_place(self: "Complex", other: Any) -> "Complex":
        self[...] = function(self, other)
        return self

    return lambda self, other: function(self, other), lambda self, other: function(other, self), in_place


def _part(number: int) -> Any:
    """As in NumPy, an assignment to it writes the array."""
    return property(lambda self: self._parts[number], lambda self, values: self._parts[number].fill(values))


class Complex:
    """What `np.fft` gives for a traced value. The two parts have one shape and type."""

    __array_priority__ = 1e4  # so that a traced value leaves its operators to this class
    real, imag = _part(0), _part(1)

    def __init__(self, real: Any, imag: Any) -> None:
        self._parts = real, imag

    def __array_function__(self, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if function.__module__ == "numpy.fft" or function is np.angle:
            return self.real.__array_function__(function, types, args, kwargs)
        if function in (np.real, np.imag, np.shape, np.ndim):
            return getattr(self, function.__name__)
        if function not in _LINEAR or not args:
            return self._refuse(f"{function.__module__}.{function.__name__}")
        return self._map(lambda part: function(part, *args[1:], **kwargs))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if ufunc not in _UFUNCS or method != "__call__" or kwargs:
            return self._refuse(f"numpy.{ufunc.__name__}" + "".join(f" with {name}" for name in kwargs))
        return _UFUNCS[ufunc](*inputs)

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "ndim", "size"):
            return getattr(self.real, name)
        if name in ("T", "mT"):
            return self._map(operator.attrgetter(name))
        if name in _LINEAR_METHODS:
            return lambda *args, **kwargs: self._map(operator.methodcaller(name, *args, **kwargs))
        if hasattr(np.ndarray, name) and not name.startswith("_"):
            raise MissingAttribute(f"compile: a traced complex value does not have numpy.ndarray.{name}; {_ADVICE}")
        raise AttributeError(f"a traced complex value has no attribute {name!r}")

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.result_type(self.real.dtype, 1j)

    def conjugate(self) -> "Complex":
        return Complex(self.real.copy(), -self.imag)

    conj = conjugate
    __add__, __radd__, __iadd__ = _operators(_pairwise(operator.add))
    __sub__, __rsub__, __isub__ = _operators(_pairwise(operator.sub))
    __mul__, __rmul__, __imul__ = _operators(_multiply)
    __truediv__, __rtruediv__, __itruediv__ = _operators(_divide)

    def __neg__(self) -> "Complex":
        return self._map(operator.neg)

    def __pos__(self) -> "Complex":
        return self._map(operator.pos)

    def __abs__(self) -> Any:
        return np.hypot(self.real, self.imag)

    def __len__(self) -> int:
        return len(self.real)

    def __iter__(self) -> Any:
        return map(Complex, self.real, self.imag)

    def __getitem__(self, index: Any) -> "Complex":
        return self._map(operator.itemgetter(index))

    def __setitem__(self, index: Any, values: Any) -> None:
        self.real[index], self.imag[index] = parts(values)

    def _refuse(self, what: str) -> Any:
        raise Unsupported(f"compile: {what} does not take a traced complex value; {_ADVICE}")

    def _no_operator(self, *_: object) -> Any:
        return self._refuse("this operator")

    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __bool__ = __float__ = __complex__ = _no_operator
    __pow__ = __rpow__ = __matmul__ = __rmatmul__ = __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _no_operator

    def __array__(self, *_: object, **__: object) -> Any:
        raise Unsupported(f"compile: a traced complex value cannot be returned or taken for an array; {_ADVICE}")

    __dlpack__ = __dlpack_device__ = __array__

    def __repr__(self) -> str:
        return f"Complex({self.shape}, {self.dtype})"

    def _map(self, function: Callable[[Any], Any]) -> "Complex":
        return Complex(*map(function, self._parts))


_UFUNCS: dict[np.ufunc, Callable[..., Any]] = {
    np.add: _pairwise(operator.add),
    np.subtract: _pairwise(operator.sub),
    np.multiply: _multiply,
    np.divide: _divide,
    np.negative: operator.neg,
    np.absolute: abs,
    np.exp: lambda z: Complex(np.cos(z.imag), np.sin(z.imag)) * np.exp(z.real),
    np.conjugate: Complex.conjugate,
}


@implements(np.angle)
def angle(z: Any, deg: bool = False) -> Any:
    radians = np.arctan2(z.imag if is_complex(z) else 0, z.real)
    return radians * (180 / math.pi) if deg else radians
