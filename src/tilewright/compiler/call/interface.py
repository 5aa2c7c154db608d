"""All that a call needs to know of a program. It is small, so a stored program opens without its operations."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from tilewright.compiler.call.trimming import Trimming
from tilewright.compiler.tracing.signature import Signature
from tilewright.core.desc import Desc
from tilewright.core.dims import Dim, Symbol, symbols
from tilewright.core.locks import cached_property
from tilewright.kernels.view import View
from tilewright.primitives.base.graph import gaps

if TYPE_CHECKING:
    from tilewright.compiler.lower import Plan


@dataclass
class Interface:
    """Operands are numbered as the signature's `places` are: the inputs, then the outputs."""

    signature: Signature
    descs: list[Desc]  # as the kernels take them
    firsts: list[int]  # the first that is the same array, as an input that is handed back is
    written: list[int]  # among the inputs
    gaps: dict[Dim, str]  # what must not be negative, and the first message that says so
    trimming: Trimming | None = None  # if `signature` is the padded form of the function

    @staticmethod
    def of(signature: Signature, plan: "Plan", trimming: Trimming | None) -> "Interface":
        views, firsts = [*plan.inputs, *plan.outputs], dict[View, int]()
        required = gaps((*plan.graph.requirements, *plan.requirements))
        written = [number for number, view in enumerate(plan.inputs) if view.buffer in plan.overwritten]
        numbers = [firsts.setdefault(view, number) for number, view in enumerate(views)]
        return Interface(signature, [view.desc for view in views], numbers, written, required, trimming)

    @property
    def count(self) -> int:
        """Of inputs."""
        return len(self.signature.graph.inputs)

    @property
    def distinct(self) -> list[int]:
        """The operands that the runner takes."""
        return [*dict.fromkeys(self.firsts)]

    @property
    def positions(self) -> list[int]:
        """Where each operand is among those that the runner takes."""
        found = {number: position for position, number in enumerate(self.distinct)}
        return [found[first] for first in self.firsts]

    @property
    def least_capacities(self) -> dict[Symbol, int]:
        return dict.fromkeys(symbols(self.trimming.capacities if self.trimming else ()), 0)

    @cached_property
    def trimmed(self) -> list[Desc | None]:
        """For each operand whose shape depends on the data, what it is trimmed to."""
        found = self.trimming.descs if self.trimming else {}
        return [found.get(number - self.count) for number in range(len(self.descs))]

    def without_operations(self) -> "Interface":
        graph = replace(self.signature.graph, constants={}, nodes=[], requirements=[])
        return replace(self, signature=replace(self.signature, graph=graph, partition=None))
