"""Where NumPy hands a call over, when one of its operands is traced."""

from typing import Any

from tilewright.core.errors import Unsupported
from tilewright.ops.numpy import fourier, indexing, ordering, scans, shapes  # noqa: F401  they register their functions
from tilewright.ops.numpy.registry import COVERED


def call(original: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if original not in COVERED:
        raise Unsupported(f"compile: {name} does not take traced values")
    return COVERED[original](*args, **kwargs)
