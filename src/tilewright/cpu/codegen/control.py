"""A plan's markers and Repeats, as bytecode."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

from tilewright.core.dims import Dim, maximum, minimum, variable
from tilewright.cpu.codegen.bytecode import Assembler, Op, Together, Word, moves
from tilewright.engine.memory_plan import Places
from tilewright.kernels.control import Else, End, If, Loop, Marker, Measure, Require, Reserve, While, jumps
from tilewright.kernels.plan import Kernel
from tilewright.kernels.repeat import STEP


class Control:
    def __init__(self, plan: Assembler, kernels: Sequence[Kernel], places: Places, wanted: int) -> None:
        """`wanted` is where a table's head has that word."""
        self.wanted = wanted
        self.plan, self.kernels, self.places, self.jumps = plan, kernels, places, jumps(kernels)
        self.labels = {target: plan.label() for target in self.jumps.values()}
        self.guards: list[Word] = []  # of the branches and loops around

    def mark(self, number: int) -> None:
        plan, marker = self.plan, self.kernels[number]
        assert isinstance(marker, Marker)
        word = 0 if marker.source is None else plan.load(self.places[marker.word][1])
        match marker:
            case Reserve():
                plan.keep(word, self.wanted)
                plan.require_here(plan.word(marker.most) - word, number)
                plan.keep(word * 0, self.wanted)
                plan.assign(marker.symbol, word)
            case Measure():
                plan.assign(marker.symbol, word)
            case Require():
                plan.require_here(gap := plan.word(marker.gap), number)
                plan.guard = plan.guard if moves(gap) else plan.computed(Op.MIN, plan.guard, gap)
            case If() | Loop():
                self.guards.append(plan.guard)
            case Else() | While():
                plan.guard = self.guards[-1]
            case End():
                plan.guard = self.guards.pop()
        if number in self.jumps:
            plan.jump(self.labels[self.jumps[number]], unless=word)
        if number in self.labels:
            plan.place(self.labels[number])

    @contextlib.contextmanager
    def repeated(self, group: range, private_slot: int) -> Iterator[Word]:
        """Around the steps of these kernels, which share any Repeat. It gives the threads that each has."""
        plan, repeat = self.plan, self.kernels[group[0]].repeat
        if not repeat:
            yield plan.threads
        elif repeat.private:
            with plan.together(repeat.count, Together(private_slot, group[0])):
                yield 1
        else:
            start, end = plan.label(), plan.label()
            has_work = functools.reduce(maximum, (_has_work(self.kernels[number]) for number in group))
            plan.assign(STEP, 0)
            plan.place(start)
            plan.jump(end, unless=plan.word(repeat.count * has_work) - plan.word(variable(STEP)))
            yield plan.threads
            plan.assign(STEP, variable(STEP) + 1)
            plan.jump(start)
            plan.place(end)


def _has_work(kernel: Kernel) -> Dim:
    """0 or 1. An empty array may have any number of steps."""
    return functools.reduce(minimum, (1, *kernel.sizes[: kernel.kept]))
