"""Finding the kernels that read nothing but constants. An engine runs those once, when it compiles."""

from collections.abc import Sequence

from tilewright.compiler.lower import Plan
from tilewright.core.dims import is_static
from tilewright.kernels.plan import FAULT, Kernel


def can_fold(kernel: Kernel) -> bool:
    return not kernel.repeat and all(buffer.is_constant for buffer in kernel.reads()) and is_static(*kernel.dims())


def mark_constants(plan: Plan, kernels: Sequence[Kernel]) -> None:
    """A buffer is constant if every kernel that writes it can be folded. All of those come before any that reads it."""
    for captured, _ in plan.constants.values():
        captured.buffer.is_constant = True
    variable = plan.overwritten | {view.buffer for view in (*plan.inputs, *plan.outputs)}
    for kernel in kernels:
        written = kernel.writes()
        if written - variable and not (written.isdisjoint(variable) and can_fold(kernel)):
            variable |= written
        for buffer in written - {FAULT}:
            buffer.is_constant = buffer not in variable
