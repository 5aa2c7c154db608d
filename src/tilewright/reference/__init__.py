"""Each primitive from its formula, in NumPy. It shares no arithmetic or indexing with the kernels that it checks."""

from tilewright.reference import attention, derivatives, movement, norms, recurrent, transposed  # noqa: F401  they register their formulas
from tilewright.reference.engine import run

__all__ = ["run"]
