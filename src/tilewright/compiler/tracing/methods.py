"""The methods and attributes of an array that only call one of NumPy's functions."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.core.errors import Unsupported

_METHODS = """
    all any argmax argmin argpartition argsort choose conj conjugate cumprod cumsum diagonal dot max mean min nonzero
    prod put ravel repeat round searchsorted squeeze std sum swapaxes take trace var
"""


class MissingAttribute(Unsupported, AttributeError):
    """One that NumPy's arrays have. `hasattr` takes it for a no."""


class Methods:
    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name in _METHODS.split():
            return lambda *args, **kwargs: getattr(np, name)(self, *args, **kwargs)
        if hasattr(np.ndarray, name) and not name.startswith("_"):
            raise MissingAttribute(f"compile: traced values do not have numpy.ndarray.{name}")
        raise AttributeError(f"a traced value has no attribute {name!r}")

    @property
    def real(self: Any) -> Any:
        return np.real(self)

    @property
    def imag(self: Any) -> Any:
        return np.imag(self)

    @property
    def mT(self: Any) -> Any:
        return np.matrix_transpose(self)

    @property
    def itemsize(self: Any) -> Any:
        return self.dtype.itemsize

    @property
    def nbytes(self: Any) -> Any:
        return self.size * self.itemsize

    def clip(self: Any, min: Any = None, max: Any = None, *args: Any, **kwargs: Any) -> Any:
        return np.clip(self, min, max, *args, **kwargs)

    def compress(self: Any, condition: Any, *args: Any, **kwargs: Any) -> Any:
        return np.compress(condition, self, *args, **kwargs)

    def copy(self: Any, order: str = "C") -> Any:
        """The order of memory is the compiler's to choose, and changes no value."""
        return self._copy()

    def __copy__(self: Any) -> Any:
        return self._copy()

    def __deepcopy__(self: Any, memo: Any) -> Any:
        return self._copy()

    def fill(self: Any, value: Any) -> None:
        self[...] = value

    def flatten(self: Any, order: Any = "C") -> Any:
        return np.ravel(self, order).copy()

    def partition(self: Any, *args: Any, **kwargs: Any) -> None:
        self[...] = np.partition(self, *args, **kwargs)

    def sort(self: Any, axis: int = -1, *args: Any, **kwargs: Any) -> None:
        self[...] = np.sort(self, axis, *args, **kwargs)
