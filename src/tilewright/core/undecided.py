"""What a user's function can do with a run-time size, other than make further sizes."""

import numbers
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.core.callers import is_user_asking
from tilewright.core.errors import InvalidArgument
from tilewright.core.locks import imported

FOR_ARRAYS = (
    "for an array of that size write np.zeros_like(x, shape=...), np.full(..., like=x) or np.arange(..., like=x)"
)
FOR_LOOPS = "loop with tw.while_loop"
_ON_SIZES: dict[np.ufunc, Any] = {np.add: operator.add, np.subtract: operator.sub, np.multiply: operator.mul}
_ON_SIZES |= {np.floor_divide: operator.floordiv, np.remainder: operator.mod}
_ON_SIZES |= {np.equal: operator.eq, np.not_equal: operator.ne}


def as_number(name: str) -> Callable[["Undecided", Any], Any]:
    """The method of that name where the result is no size. It is then a traced value's, and known to kernels alone."""

    def method(self: "Undecided", other: Any) -> Any:
        if not isinstance(other, Undecided | numbers.Real | np.generic | np.ndarray):
            return NotImplemented
        return getattr(self._traced(), name)(other)

    return method


def _ordering(name: str) -> Callable[["Undecided", Any], Any]:
    return lambda self, other: as_number(name)(self, other) if is_user_asking() else self._undecided()


def _is_integer_scalar(x: Any) -> bool:
    return isinstance(x, np.generic | np.ndarray) and not x.ndim and x.dtype.kind in "iu"


class Undecided:
    """An integer that only a call knows. It becomes a traced value, or says why Python cannot read it."""

    __truediv__, __rtruediv__, __rpow__ = map(as_number, ("__truediv__", "__rtruediv__", "__rpow__"))
    __and__, __or__, __xor__ = __rand__, __ror__, __rxor__ = tuple(map(as_number, ("__and__", "__or__", "__xor__")))
    __lshift__, __rlshift__ = map(as_number, ("__lshift__", "__rlshift__"))
    __rshift__, __rrshift__ = map(as_number, ("__rshift__", "__rrshift__"))
    __lt__, __le__, __gt__, __ge__ = map(_ordering, ("__lt__", "__le__", "__gt__", "__ge__"))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        is_decided = ufunc not in (np.equal, np.not_equal) or not is_user_asking()
        is_whole = isinstance(inputs[0], int) or _is_integer_scalar(inputs[0])
        if method == "__call__" and not kwargs and ufunc in _ON_SIZES and is_whole and is_decided:
            return _ON_SIZES[ufunc](int(inputs[0]), self)  # this is how `np.int64(2) * n` arrives
        traced = self._traced()
        return type(traced).__array_ufunc__(traced, ufunc, method, *inputs, **kwargs)

    def _traced(self) -> Any:
        """What records arithmetic lies above this layer."""
        if imported("tilewright.compiler.tracing.active").active.get() is None:
            self._undecided()
        return imported("tilewright.ops.numpy.operands").traced(self)

    def _undecided(self, *advice: str) -> Any:
        problem = f"compile: {self} is known only at run time, so Python cannot branch or loop on it"
        raise InvalidArgument("; ".join((problem, *advice)))

    def __bool__(self) -> Any:
        return self._undecided()

    def __int__(self) -> Any:
        return self._undecided(FOR_ARRAYS)

    def __float__(self) -> Any:
        return self._undecided("write np.sqrt for math.sqrt, and n * 1.0 for float(n)", FOR_ARRAYS)

    def __index__(self) -> Any:
        if not is_user_asking():
            raise TypeError(f"{self} is known only at run time")
        return self._undecided(FOR_LOOPS, FOR_ARRAYS)
