"""Kernels that run several times in turn, at offsets that move with each step."""

from collections.abc import Sequence
from dataclasses import replace

from tilewright.core.dims import Dim, Symbol, evaluate, symbols
from tilewright.kernels.formula import Buffer
from tilewright.kernels.plan import Kernel, Repeat

STEP = Symbol("step of a repeat", 0)  # only offsets and padding depend on it


def repeated(body: Sequence[Kernel], count: Dim) -> list[Kernel]:
    """The kernels as one Repeat, after those among them whose work is the same at every step, such as packing."""
    moves = [STEP in symbols(kernel.dims()) for kernel in body]
    changing: set[Buffer] = set()
    while new := {buffer for kernel, flag in zip(body, moves) if flag for buffer in kernel.writes()} - changing:
        changing |= new
        moves = [flag or not changing.isdisjoint(kernel.buffers()) for kernel, flag in zip(body, moves)]
    repeat = Repeat(count)
    return gathered([replace(kernel, repeat=repeat) if flag else kernel for kernel, flag in zip(body, moves)])


def steps_of(kernel: Kernel) -> int:
    """How often it runs, by the size hints."""
    return evaluate(kernel.repeat.count) if kernel.repeat else 1


def gathered(kernels: Sequence[Kernel]) -> list[Kernel]:
    """A kernel that stands among those of a Repeat, and is not one of them, goes before them."""
    last = {kernel.repeat: number for number, kernel in enumerate(kernels)}
    order = sorted(range(len(kernels)), key=lambda n: last[kernels[n].repeat] if kernels[n].repeat else n)
    return [kernels[number] for number in order]


def groups(kernels: Sequence[Kernel]) -> list[range]:
    """The numbers of the kernels of each Repeat, and of each other kernel by itself."""
    starts = [n for n, k in enumerate(kernels) if not (n and k.repeat and k.repeat is kernels[n - 1].repeat)]
    return list(map(range, starts, [*starts[1:], len(kernels)]))
