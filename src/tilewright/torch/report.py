"""What ran where."""

import contextlib
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

from tilewright.compiler.program import Program


class _Graph(Protocol):
    left: list[tuple[str, str]]


@dataclass(eq=False)
class Report:
    """The times are the host's, in seconds. They include any compiling, so record a call after the first."""

    seconds: float = 0
    in_graphs: float = 0
    in_programs: float = 0
    programs: dict[Program, list[Any]] = field(default_factory=dict)  # that ran, each with its latest arguments
    _graphs: dict[_Graph, None] = field(default_factory=dict, repr=False)

    @property
    def left(self) -> Counter[tuple[str, str]]:
        """How many nodes stay with torch, for each operator and reason."""
        return Counter(pair for graph in self._graphs for pair in graph.left)

    @property
    def share_in_torch(self) -> float:
        """Of the time: all that was spent outside our programs."""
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
    """Reports on the compiled graphs that run inside the block, forward and backward."""
    report, start = Report(), time.perf_counter()
    _open.append(report)
    try:
        yield report
    finally:
        _open.remove(report)
        report.seconds = time.perf_counter() - start


def add_graph(graph: _Graph, seconds: float) -> None:
    for report in _open:
        report._graphs[graph] = None
        report.in_graphs += seconds


def add_program(program: Program, arguments: list[Any], seconds: float) -> None:
    for report in _open:
        report.programs[program] = arguments
        report.in_programs += seconds
