"""Objects that live long: beyond the interpreter, or beyond the compiling that makes them."""

import contextlib
import ctypes
import gc
from collections.abc import Iterator
from typing import Any

_MANY = 50_000  # new objects for each collection. Fewer would leave a full one due as soon as compiling ends.
_SELDOM = 1000  # collections of the middle generation for each full one


def immortal(value: Any) -> Any:
    """It is never freed, not even at exit, when workers and devices may still be using it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


@contextlib.contextmanager
def fewer_full_collections() -> Iterator[None]:
    """A large plan is all alive, so each collection while it grows would walk it for nothing."""
    young, middle, old = gc.get_threshold()
    if not 0 < old < _SELDOM:  # another thread is compiling, or Python has no such generation
        yield
        return
    gc.set_threshold(young and max(young, _MANY), middle, _SELDOM)  # 0 turns the collector off
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)
