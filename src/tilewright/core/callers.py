"""Whether a user's traced function is asking, or the library is.

To the library, `==` on run-time sizes means "provably equal", and a no only costs a short cut. A user's `if` would take
the same no for a fact. Sizes pass freely between the two, through tuples and dicts, so only the stack tells them apart.
"""

import os
import sys
from collections.abc import Callable
from contextvars import ContextVar
from types import FrameType
from typing import Any

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_is_tracing = ContextVar("is_tracing", default=False)


def call_given(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a function that was given to be traced."""
    token = _is_tracing.set(True)
    try:
        return function(*arguments)
    finally:
        _is_tracing.reset(token)


def is_user_asking() -> bool:
    """Whether the calling method was reached from `call_given` through no other code of the library's."""
    if not _is_tracing.get():
        return False
    frame: FrameType | None = sys._getframe(2)
    while frame and not frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return frame is not None and frame.f_code is call_given.__code__
