"""Kernels that differ only in where their operands lie, as those of a network's layers do.

From one set of run-time dimensions to the next, their args all change by the same amounts.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from tilewright.core.dims import Symbol, Symbolic, symbols
from tilewright.cpu.codegen.args import Launch
from tilewright.kernels.formula import Buffer, Expr, Load, load, rewrite
from tilewright.kernels.plan import Kernel


class Twins(NamedTuple):
    numbers: tuple[int, ...]
    symbols: set[Symbol]  # that they depend on


def twins(kernels: Sequence[Kernel], launches: Sequence[Launch]) -> list[Twins]:
    found: dict[Hashable, list[int]] = defaultdict(list)
    stand_ins: dict[int, Buffer] = defaultdict(lambda: Buffer(0))
    for number, (kernel, launch) in enumerate(zip(kernels, launches)):
        found[_unplaced(kernel, stand_ins), launch.codes[0]].append(number)
    return [Twins(tuple(numbers), symbols(kernels[numbers[0]].dims())) for numbers in found.values()]


def _unplaced(kernel: Kernel, stand_ins: dict[int, Buffer]) -> Kernel:
    """With each place, less the run-time part of its offset, told by when it is first met."""
    met: dict[Hashable, int] = {}

    def change(node: Expr) -> Expr:
        if not isinstance(node, Load):
            return node
        offset = node.offset
        moving = Symbolic({p: f for p, f in offset.terms.items() if p}) if isinstance(offset, Symbolic) else 0
        stand_in = stand_ins[met.setdefault((node.buffer, offset), len(met))]
        return load(node.dtype, stand_in, moving, node.terms, *node.operands)

    return kernel.rewritten(lambda formulas: rewrite(formulas, change))
