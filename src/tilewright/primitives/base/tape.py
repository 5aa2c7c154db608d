"""What a gradient rule works with."""

from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from tilewright.core.dtypes import DType
from tilewright.primitives.base.graph import Node, Value

if TYPE_CHECKING:
    from tilewright.primitives.base.operation import Operation

# By the operand's field; a tuple for a field that holds several. Each may still have the shape that its operand was
# broadcast to, and any float type.
Gradients: TypeAlias = dict[str, Any]


class Tape(Protocol):
    """Whatever a rule records and nobody uses costs nothing, so a rule gives every gradient that it can."""

    result: Value  # of the forward operation, before any post-op
    extras: tuple[Value, ...]
    extra_diffs: tuple[Value | None, ...]  # None for zeros

    def __call__(self, operation: "Operation", dtype: DType | None = None) -> Value:
        """Records an operation, whose operands are Values or Python numbers, and returns its result."""

    def all(self, operation: "Operation", dtype: DType | None = None) -> tuple[Value, ...]:
        """The same, with the further results."""

    def through(self, nodes: list[Node], src: Value, diff: Value) -> tuple[list[Node], Value]:
        """For nodes that are not in the trace: they and those that take their last result's `diff` to `src`'s."""
