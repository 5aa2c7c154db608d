"""."""

from typing import Any


def top_k(*_: Any) -> Any:
    raise NotImplementedError
