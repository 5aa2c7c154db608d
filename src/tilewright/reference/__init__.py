"""The reference engine: each op from its formula, in NumPy and float64.

It imports the ops of `primitives/` for their fields, and shares no arithmetic or indexing with them or with `kernels/`.
"""

from tilewright.reference import (  # noqa: F401  they register their formulas
    attention,
    derivatives,
    fourier,
    movement,
    norms,
    ordering,
    products,
    recurrent,
    scans,
    scatter,
    windows,
)
from tilewright.reference.engine import run

__all__ = ["run"]
