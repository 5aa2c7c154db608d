"""Data flow: which kernels of a plan read and write each buffer, kept up to date while a pass changes them."""

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from tilewright.compiler.lower import Plan
from tilewright.engine import progress
from tilewright.kernels.control import Edge
from tilewright.kernels.formula import Buffer, Expr, Load, load, rewrite
from tilewright.kernels.plan import FAULT, RUN, Kernel


class Flow:
    """Kernels go by their number in the plan. One that is taken away leaves a gap."""

    def __init__(self, plan: Plan, shared: Iterable[Buffer] = ()) -> None:
        """Kernels that it does not see touch the `shared` buffers."""
        self.plan, self.roundings = plan, dict(plan.roundings)
        self.kernels: dict[int, Kernel] = {}
        self.loads: dict[int, list[Load]] = {}
        self.readers: dict[Buffer, list[int]] = defaultdict(list)
        self.writers: dict[Buffer, list[int]] = defaultdict(list)
        constants = (view for pair in plan.constants.values() for view in pair)
        self.external = {FAULT, RUN, *shared, *(view.buffer for view in (*plan.inputs, *plan.outputs, *constants))}
        self.renumber(plan.kernels)

    def renumber(self, kernels: Sequence[Kernel]) -> None:
        """These take the place of all that it has."""
        for table in self.kernels, self.loads, self.readers, self.writers:
            table.clear()
        for number, kernel in enumerate(kernels):
            self.put(number, kernel)

    def finished(self) -> Plan:
        return replace(self.plan, kernels=[self.kernels[number] for number in sorted(self.kernels)])

    def put(self, number: int, kernel: Kernel) -> None:
        if number in self.kernels:
            self.take(number)
        self.kernels[number], self.loads[number] = kernel, kernel.loads()
        for numbers in self._lists(number):
            bisect.insort(numbers, number)

    def take(self, number: int) -> None:
        for numbers in self._lists(number):
            del numbers[bisect.bisect_left(numbers, number)]
        del self.kernels[number], self.loads[number]

    def producer(self, buffer: Buffer) -> int | None:
        """The kernel that gives the buffer all that it ever holds, if one does."""
        writers = self.writers[buffer]
        if len(writers) != 1 or buffer in self.plan.overwritten or buffer is FAULT:
            return None
        return None if self.kernels[writers[0]].repeat or buffer in self._reads(writers[0]) else writers[0]

    def is_constant(self, number: int) -> bool:
        """Whether constant folding runs it, once, when the program is compiled."""
        return all(buffer.is_constant for buffer in self.kernels[number].writes())

    def can_move(self, number: int, to: int, despite: Buffer | None = None) -> bool:
        """Whether it would read and leave the same if it ran past the kernels between, but for reading `despite`."""
        low, high = sorted((number, to))
        written = self.kernels[number].writes()
        # What follows a check may rely on it, as a gather does.
        guards = [FAULT] * (to < number)
        obstacles = [self.writers[buffer] for buffer in (*self._reads(number) - {despite}, *written, *guards)]
        obstacles += [self.readers[buffer] for buffer in written]
        return all(bisect.bisect_right(numbers, low) == bisect.bisect_left(numbers, high) for numbers in obstacles)

    def rename(self, old: Buffer, new: Buffer, numbers: Iterable[int]) -> None:
        def change(node: Expr) -> Expr:
            return in_buffer(node, new) if isinstance(node, Load) and node.buffer is old else node

        for number in list(numbers):
            self.put(number, self.kernels[number].rewritten(lambda formulas: rewrite(formulas, change)))

    def _reads(self, number: int) -> set[Buffer]:
        return {place.buffer for place in self.loads[number]}

    def _lists(self, number: int) -> list[list[int]]:
        read, written = self._reads(number), self.kernels[number].writes()
        return [*(self.readers[buffer] for buffer in read), *(self.writers[buffer] for buffer in written)]


def improved(plan: Plan, passes: Sequence[Callable[[Flow], None]]) -> Plan:
    """The passes see one basic block at a time: the kernels between two edges of branches or loops."""
    blocks = [[*block] for _, block in itertools.groupby(plan.kernels, lambda kernel: isinstance(kernel, Edge))]
    touched = [{buffer for kernel in block for buffer in (*kernel.reads(), *kernel.writes())} for block in blocks]
    users, kernels = Counter(itertools.chain(*touched)), []
    for block, buffers in zip(blocks, touched):
        if not isinstance(block[0], Edge):
            flow = Flow(replace(plan, kernels=block), (buffer for buffer in buffers if users[buffer] > 1))
            for improve in progress.each("fusing kernels", passes):
                improve(flow)
            block = flow.finished().kernels
        kernels += block
    return replace(plan, kernels=kernels)


def in_buffer(place: Load, buffer: Buffer) -> Load:
    return load(place.dtype, buffer, place.offset, place.terms, *place.operands)
