"""Constant folding: finding the kernels that read nothing but constants. Those run once, at compile time."""

from tilewright.compiler.lower import Plan
from tilewright.core.dims import is_static
from tilewright.kernels.control import Marker
from tilewright.kernels.formula import Buffer
from tilewright.kernels.plan import FAULT, Kernel


def can_fold(kernel: Kernel) -> bool:
    if kernel.repeat or isinstance(kernel, Marker):
        return False
    return all(buffer.is_constant for buffer in kernel.reads()) and is_static(*kernel.dims())


def mark_constants(plan: Plan, kernels: list[Kernel]) -> None:
    """A buffer is constant if every kernel that writes it can be folded."""
    for captured, _ in plan.constants.values():
        captured.buffer.is_constant = True
    variable = plan.overwritten | {view.buffer for view in (*plan.inputs, *plan.outputs)}
    variable |= {buffer for kernel in kernels if isinstance(kernel, Marker) for buffer in kernel.reads()}
    while _mark(kernels, variable):
        pass


def _mark(kernels: list[Kernel], variable: set[Buffer]) -> bool:
    """Whether it must go round again, since a buffer that it took for constant was then written with something else."""
    constant: set[Buffer] = set()
    for kernel in kernels:
        written = kernel.writes() - {FAULT}
        if written - variable and not (written.isdisjoint(variable) and can_fold(kernel)):
            variable |= written
        constant |= written - variable
        for buffer in written:
            buffer.is_constant = buffer not in variable
    return not constant.isdisjoint(variable)
