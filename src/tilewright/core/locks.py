"""A forked child would wait for ever on a lock that another thread held. So a fork takes these first."""

import contextlib
import functools
import importlib
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

_T = TypeVar("_T")

importing = threading.RLock()  # around an import that waits until it is needed, since each module has a lock
interning = threading.RLock()  # while a new formula is entered among the known ones


def imported(name: str) -> ModuleType:
    with importing:
        return importlib.import_module(name)


class cached_property(functools.cached_property[_T]):
    """As from Python 3.12: without a lock, so two threads may both work out the value."""

    def __init__(self, function: Callable[[Any], _T]) -> None:
        super().__init__(function)
        self.lock = contextlib.nullcontext()
