"""Converting a layout at the edge of a program."""

import functools

from tilewright.compiler.lower import lower
from tilewright.core.desc import Desc
from tilewright.core.memory import Data, desc_of
from tilewright.engine.machine import Bound, Machine
from tilewright.primitives.base.graph import Graph, Node, Value
from tilewright.primitives.elementwise.reorder import Reorder


def copy(source: Data, target: Data, machine: Machine, threads: int) -> Data:
    """The two share no element. Returns `target`."""
    copier(desc_of(source, "source"), desc_of(target, "target"), machine, threads).run_checked([source, target], True)
    return target


@functools.lru_cache(256)
def copier(source: Desc, target: Desc, machine: Machine, threads: int) -> Bound:
    a, b = (Value(source.shape, source.dtype.logical) for _ in range(2))
    plan = lower(Graph({a: source, b: target}, nodes=[Node(Reorder(a), b, in_place=True)]), machine.target_info)
    return machine.executable(plan.kernels, plan.inputs, {}).bind({}, threads)
