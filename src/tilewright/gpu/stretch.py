"""The kernels between two markers, which are launched one after another without waiting for their data."""

import itertools
from collections.abc import Collection, Mapping

from tilewright.core.dims import Sizes, Symbol, evaluate, symbols
from tilewright.engine.memory_plan import Places
from tilewright.gpu.code import Facts
from tilewright.gpu.launch import Launch, Step
from tilewright.kernels.repeat import STEP, groups


class Stretch:
    """`launches` has each by its kernel's number in the plan."""

    def __init__(self, launches: Mapping[int, Launch], measured: Collection[Symbol]) -> None:
        self._launches, self.stop = launches, max(launches) + 1
        kernels = [launch.kernel for launch in launches.values()]
        dims = [dim for kernel in kernels for dim in (*kernel.dims(), *(each.nbytes for each in kernel.buffers()))]
        used = symbols([*dims, *(kernel.repeat.count for kernel in kernels if kernel.repeat)])
        self.measured = [symbol for symbol in measured if symbol in used]

    def steps(self, facts: Facts, sizes: Sizes, places: Places) -> list[tuple[int, Step]]:
        """With each Repeat unrolled."""
        numbers, launches = zip(*self._launches.items())
        codes = [launch.compiled(launch.facts(facts, sizes)) for launch in launches]
        steps = []
        for group in groups([launch.kernel for launch in launches]):
            repeat = launches[group[0]].kernel.repeat
            for turn, n in itertools.product(range(evaluate(repeat.count, sizes) if repeat else 1), group):
                if step := launches[n].step(codes[n], {**sizes, STEP: turn}, places):
                    steps.append((numbers[n], step))
        return steps


def stretches(launches: Mapping[int, Launch], measured: Collection[Symbol]) -> dict[int, Stretch]:
    """By the number of the first kernel. A marker has no launch, and so leaves a gap in the numbers."""
    found = {}
    for first in (number for number in launches if number - 1 not in launches):
        numbers = itertools.takewhile(launches.__contains__, itertools.count(first))
        found[first] = Stretch({number: launches[number] for number in numbers}, measured)
    return found
