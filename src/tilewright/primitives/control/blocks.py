"""Ops that hold other ops. They are not lowered: a pass lays their blocks out in line, between marks."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from tilewright.core.errors import Unsupported
from tilewright.primitives.base.graph import Node, Requirement, Value
from tilewright.primitives.base.operation import Gradients, Operation, Tape


class Block(NamedTuple):
    """Nodes that read nothing but `parameters`. Its requirements hold only if it runs."""

    parameters: tuple[Value, ...]
    nodes: tuple[Node, ...]
    results: tuple[Value, ...]
    requirements: tuple[Requirement, ...]


@dataclass(eq=False)
class Control(Operation):
    """Its results are its node's `extras`."""

    variadic: ClassVar[tuple[str, ...]] = ("captured", "state")
    captured: tuple[Value, ...]  # what the blocks' last parameters stand for
    written: tuple[int, ...]  # among those
    blocks: tuple[Block, ...]

    @property
    def filled(self) -> dict[str, Value]:
        return {f"captured[{number}]": self.captured[number] for number in self.written}


@dataclass(eq=False)
class Cond(Control):
    """Runs its first block if `predicate` is not zero, and else its second."""

    name, operands = "cond", ("predicate", "captured")
    predicate: Value


@dataclass(eq=False)
class WhileLoop(Control):
    """Its blocks are the condition and the body. Their first parameters are the state, which starts as a copy."""

    name, operands = "while_loop", ("state", "captured")
    state: tuple[Value, ...]

    def gradient(self, tape: Tape, diff: Value) -> Gradients:
        raise Unsupported(
            "vjp: while_loop cannot be differentiated, since the number of its turns is not known; "
            "write a fixed number of them as a Python loop"
        )
