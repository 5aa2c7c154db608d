"""Objects that outlive the interpreter."""

import ctypes
from typing import Any


def immortal(value: Any) -> Any:
    """It is never freed, not even at exit, when workers and devices may still be using it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value
