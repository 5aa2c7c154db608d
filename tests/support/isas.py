"""Which kernel tests run on which ISAs. A kernel test is any that takes the `isa` fixture."""

import collections
import math
import random

import pytest

from tilewright.cpu.target import isa

GPUS = "interpreter", "cuda"  # stand for ISAs too: see gpus.py
GROUPS = {
    "best": lambda: [isa.current().name],
    "native": lambda: [name for name, each in isa.ISAS.items() if isa.runs_here(each)],
    "all": lambda: isa.ISAS,
}


def shares(text):
    """From the likes of "best,avx2:100,all:10" to the most tests that each ISA gets."""
    found = {}
    for part in text.split(","):
        name, _, count = part.partition(":")
        if name not in [*isa.ISAS, *GROUPS, *GPUS] or not (count.isdecimal() or not count):
            raise pytest.UsageError(f"--isa: expected NAME[:COUNT], of {', '.join(GROUPS | isa.ISAS)}, got {part!r}")
        for each in GROUPS[name]() if name in GROUPS else [name]:
            found[each] = max(found.get(each, 0), int(count) if count else math.inf)
    return found


def isa_of(item):
    return item.callspec.params.get("isa") if hasattr(item, "callspec") else None


def sample(items, count, seed):
    """At most `count`, and those marked `always`. A function's turn comes by the root of its number of cases."""
    functions = collections.defaultdict(list)
    for item in items:
        if not item.get_closest_marker("always"):
            functions[item.function].append(item)

    def turn(item):
        """It depends on no other function, so a new test displaces few."""
        return random.Random(f"{seed} {item.nodeid}").random() * len(functions[item.function]) ** 0.5

    drawn = sorted((item for cases in functions.values() for item in cases), key=turn)
    return {*items} - {*drawn[min(count, len(drawn)) :]}
