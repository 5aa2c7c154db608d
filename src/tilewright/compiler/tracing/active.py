"""The trace that is being recorded, if any. Every call asks, so this imports no operation."""

from contextvars import ContextVar
from typing import TYPE_CHECKING

from tilewright.core.dims import Dim
from tilewright.primitives.base.graph import Value

if TYPE_CHECKING:
    from tilewright.compiler.tracing.trace import Trace

active: ContextVar["Trace | None"] = ContextVar("trace", default=None)


class Handle:
    """A value, in the hands of the traced function. `dim` is there if it is a sum or product of run-time integers."""

    _element: Value | None = None  # of `x[0]`, whose value is a copy, as NumPy's scalar is: the view of `x`
    _is_array: bool | None = None  # with no axes: whether `+=` writes it. None leaves that to where its value is from

    def __init__(self, trace: "Trace", value: Value, dim: Dim | None = None) -> None:
        self._trace, self._value, self._dim = trace, value, dim

    def _about_to_be_written(self) -> None:
        self._value = self._element or self._value
