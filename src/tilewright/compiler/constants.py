"""Running once, at compile time, the kernels that read nothing but constants."""

import itertools
from typing import Any

from tilewright.compiler.lower import Plan
from tilewright.compiler.passes.kernel.folding import can_fold, mark_constants
from tilewright.core.dims import evaluate
from tilewright.core.memory import Memory, bytes_of, device_of, moved
from tilewright.engine.machine import Machine
from tilewright.engine.memory_plan import whole_lines
from tilewright.kernels.formula import Buffer
from tilewright.kernels.plan import FAULT, Kernel
from tilewright.primitives.base.graph import Graph


def fold(plan: Plan, graph: Graph, machine: Machine) -> tuple[list[Kernel], dict[Buffer, Any]]:
    """The kernels that are left, and the constants that they read. A constant that was packed replaces the graph's."""
    held = {captured.buffer: plan.graph.constants[value] for value, (captured, _) in plan.constants.items()}
    data = {b: bytes_of(x if device_of(x) == machine.device else moved(x, machine.device)) for b, x in held.items()}
    mark_constants(plan, plan.kernels)
    kernels = [part for kernel in plan.kernels for part in machine.with_prepack(kernel)]
    mark_constants(plan, kernels)
    is_early = [can_fold(kernel) and all(b.is_constant for b in kernel.writes() - {FAULT}) for kernel in kernels]
    early, late = ([kernel for kernel, flag in zip(kernels, is_early) if flag == when] for when in (True, False))

    packed = {value: view for value, (captured, view) in plan.constants.items() if view is not captured}
    read = [buffer for kernel in late for buffer in kernel.buffers() if buffer.is_constant]
    made = dict.fromkeys(buffer for buffer in (*read, *(view.buffer for view in packed.values())) if buffer not in data)
    offsets = [0, *itertools.accumulate(whole_lines(buffer.nbytes) for buffer in made)]
    block = machine.empty(offsets[-1])  # one allocation, so that it can lie in huge pages
    data |= {buffer: block[offset : offset + evaluate(buffer.nbytes)] for buffer, offset in zip(made, offsets)}
    if early:
        machine.folding.executable(early, [], data).bind({}, machine.threads()).run_checked([])
    for constants in (graph.constants, plan.graph.constants):
        constants |= {
            value: Memory(view.desc, data[view.buffer]) for value, view in packed.items() if value in constants
        }
    return late, {buffer: data[buffer] for buffer in read}
