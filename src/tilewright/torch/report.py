"""What ran where."""

import contextlib
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tilewright.compiler.program import Program


@dataclass(eq=False)
class Report:
    """What ran inside a `record` block. Its times include any compiling, so record a call after the first.

    Attributes:
        seconds, in_graphs, in_programs: The block's time, the part in compiled graphs, and that in tilewright.
        programs: Each `tw.Program` that ran, with its latest arguments.
    """

    seconds: float = 0
    in_graphs: float = 0
    in_programs: float = 0
    programs: dict[Program, list[Any]] = field(default_factory=dict)
    _graphs: dict[object, list[tuple[str, str]]] = field(default_factory=dict, repr=False)  # with what each leaves

    @property
    def left(self) -> Counter[tuple[str, str]]:
        """How many nodes stay with torch, for each operator and reason."""
        return Counter(pair for left in self._graphs.values() for pair in left)

    @property
    def share_in_torch(self) -> float:
        """The share of the time that was spent outside tilewright's programs."""
        return 1 - self.in_programs / self.seconds

    def __str__(self) -> str:
        parts = {
            f"in tilewright's programs ({len(self.programs)})": self.in_programs,
            f"in torch, inside the compiled graphs ({len(self._graphs)})": self.in_graphs - self.in_programs,
            "in torch and Python, outside them": self.seconds - self.in_graphs,
        }
        lines = [f"{spent * 1e3:9.2f} ms {spent / self.seconds:6.1%}  {where}" for where, spent in parts.items()]
        lines += [f"{count} x {operator} stays with torch: {why}" for (operator, why), count in self.left.items()]
        return "\n".join(lines)


_open: list[Report] = []  # not a context variable, since autograd may run a backward graph on a thread of its own


@contextlib.contextmanager
def record() -> Iterator[Report]:
    """Watches the compiled graphs that run in a `with` block. Returns a context manager that gives a `Report`."""
    report, start = Report(), time.perf_counter()
    _open.append(report)
    try:
        yield report
    finally:
        _open.remove(report)
        report.seconds = time.perf_counter() - start


def add_graph(graph: object, left: list[tuple[str, str]], seconds: float) -> None:
    for report in _open:
        report._graphs[graph] = left
        report.in_graphs += seconds


def add_program(program: Program, arguments: list[Any], seconds: float) -> None:
    for report in _open:
        report.programs[program] = arguments
        report.in_programs += seconds
