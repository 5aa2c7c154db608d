"""."""

from typing import Any


def random_normal(*_: Any) -> Any:
    raise NotImplementedError


def random_uniform(*_: Any) -> Any:
    raise NotImplementedError
