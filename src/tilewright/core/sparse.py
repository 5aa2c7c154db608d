"""SciPy's CSR and COO arrays, as operands."""

import sys
from dataclasses import dataclass, replace
from typing import Any

from tilewright.core.arrays import as_numpy
from tilewright.core.desc import Desc
from tilewright.core.dims import Shape
from tilewright.core.errors import invalid
from tilewright.core.memory import desc_of, take_in
from tilewright.core.tree import Composite


@dataclass(frozen=True, eq=False)
class Sparse(Composite):
    """Entries in any order; those at one place add up. For "csr", `rows` says where each row's start, then the end."""

    format: str
    shape: Shape
    values: Any
    rows: Any
    columns: Any

    parts = ("values", "rows", "columns")
    __array_ufunc__ = None  # so that `array @ sparse` comes here

    def declared(self, where: str) -> "Sparse":
        """With a Desc for each array, and the number of entries as a run-time dimension."""

        def declare(part: str) -> Desc:
            dtype = desc_of(take_in(getattr(self, part), where), where).dtype
            is_pointers = part == "rows" and self.format == "csr"
            return Desc((self.shape[0] + 1 if is_pointers else f"entries of {where.partition(': ')[2]}",), dtype)

        return replace(self, values=declare("values"), rows=declare("rows"), columns=declare("columns"))

    def __matmul__(self, other: Any) -> Any:
        """Users meet one only while tracing, and its traced values know the trace."""
        return self.values._product(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return self.values._product(other, self)


def is_scipy(value: object) -> bool:
    scipy = sys.modules.get("scipy.sparse")
    return scipy is not None and bool(scipy.issparse(value))


def take_sparse(value: Any, where: str) -> Any:
    """A Sparse over the same memory if it is SciPy's, else `value` itself."""
    if not is_scipy(value):
        return value
    if value.format not in ("csr", "coo") or len(value.shape) != 2:
        raise invalid(where, "a sparse array in the format csr or coo, with two axes", (value.format, value.shape))
    rows, columns = (value.indptr, value.indices) if value.format == "csr" else (value.row, value.col)
    # A view is an object of its own, so a direct call never mistakes one of these for another operand.
    arrays = (as_numpy(array, where).view() for array in (value.data, rows, columns))
    return Sparse(value.format, tuple(map(int, value.shape)), *arrays)
