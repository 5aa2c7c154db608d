"""Compiling a traced function for a machine."""

from collections.abc import Sequence
from typing import NamedTuple

from tilewright.compiler import names, report
from tilewright.compiler.call.interface import Interface
from tilewright.compiler.constants.folding import fold
from tilewright.compiler.lower import Plan
from tilewright.compiler.padding import padded
from tilewright.compiler.passes import planned
from tilewright.compiler.tracing.signature import Signature
from tilewright.core.dims import Sizes, evaluate
from tilewright.core.errors import Unsupported
from tilewright.engine.machine import Conditions, Executable, Machine, Tuning


class Build(NamedTuple):
    plan: Plan
    executable: Executable | None  # the reference engine has none
    interface: Interface

    def explain(self) -> str:
        if not self.executable:
            names = ", ".join(node.operation.name for node in self.interface.signature.graph.nodes)
            return f"The reference engine runs: {names}"
        return "\n".join([report.explain(self.executable, self.names()), *dict.fromkeys(self.plan.notes)])

    def profile(self, sizes: Sizes, seconds: Sequence[float]) -> str:
        assert self.executable
        return report.profile(self.executable, sizes, seconds, self.names())

    def names(self) -> list[tuple[str, ...]]:
        """Of the model's own nodes, for each kernel."""
        assert self.executable
        return names.of_kernels(self.executable.kernels, self.interface.signature.graph, self.plan.graph)


def built(signature: Signature, machine: Machine, has_code: bool = True, tune: bool = False) -> Build:
    signature, trimming = padded(signature)
    graph, plan = signature.graph, planned(signature.graph, machine.target_info)
    interface = Interface.of(signature, plan, trimming)
    if trimming and trimming.capacities and interface.written:  # a run may have to start again
        raise Unsupported("compile: a program that writes to an input cannot have a size that nothing bounds")
    if not has_code:
        return Build(plan, None, interface)
    kernels, resident = fold(plan, graph, machine)
    views = [*plan.inputs, *plan.outputs]
    scalars = {view.buffer: value for view, value in zip(plan.inputs, graph.inputs) if value.is_weak}
    bounds = {buffer: graph.bounds[value] for buffer, value in scalars.items() if value in graph.bounds}
    # Tuning runs kernels at the size hints of the run-time dimensions, where a slice may lie outside its array.
    may_run = all(evaluate(low) <= evaluate(high) for low, high, _ in graph.requirements)
    tuning: Tuning = "none" if not may_run else "all" if tune else "large"
    arguments, conditions = [views[n] for n in interface.distinct], Conditions(scalars, bounds, interface.gaps)
    return Build(plan, machine.executable(kernels, arguments, resident, conditions, tuning), interface)
