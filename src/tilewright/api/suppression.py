"""."""

from typing import Any


def non_max_suppression(*_: Any) -> Any:
    raise NotImplementedError
