"""Which composite stands for each of NumPy's functions."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])
COVERED: dict[Any, Callable[..., Any]] = {}  # by function or ufunc, or by a ufunc and its method's name


def implements(*originals: Any) -> Callable[[Function], Function]:
    """The composite takes the original's arguments, by the same names."""

    def register(function: Function) -> Function:
        COVERED.update(dict.fromkeys(originals, function))
        return function

    return register
