"""The reference engine: each op from its formula, in NumPy and float64.

It imports the ops of `primitives/` for their fields, and shares no arithmetic or indexing with them or with `kernels/`.
"""

from tilewright.reference import attention, derivatives, movement, norms, products, recurrent, windows  # noqa: F401  they register their formulas
from tilewright.reference.engine import run

__all__ = ["run"]
