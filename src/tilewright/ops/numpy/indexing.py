"""."""

from typing import Any


def read(x: Any, index: tuple[Any, ...]) -> Any:
    raise NotImplementedError


def write(x: Any, index: tuple[Any, ...], values: Any) -> None:
    raise NotImplementedError
