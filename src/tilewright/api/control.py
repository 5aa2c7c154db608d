"""."""

from typing import Any


def cond(*_: Any) -> Any:
    raise NotImplementedError


def while_loop(*_: Any) -> Any:
    raise NotImplementedError
