"""What a branch or a loop is made of, once its blocks lie in line. Only a pass records these."""

from dataclasses import dataclass
from typing import ClassVar

from tilewright.kernels.control import Marker
from tilewright.primitives.base.graph import Value
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.base.operation import Operation


@dataclass(eq=False)
class Mark(Operation):
    name, operands, has_effect = "control", ("flag",), True
    optional: ClassVar[tuple[str, ...]] = (*Operation.optional, "flag")
    marker: Marker
    label: str
    flag: Value | None = None

    @property
    def labels(self) -> tuple[str, ...]:
        return (self.label,)

    def lower(self, plan: Lowering) -> None:
        plan.result()
        plan.mark([self.marker], [plan.view(self.flag).read().ne(0)] if self.flag else [])


@dataclass(eq=False)
class Empty(Operation):
    """Memory that either branch fills."""

    name, operands = "empty", ()

    def lower(self, plan: Lowering) -> None:
        plan.result()
