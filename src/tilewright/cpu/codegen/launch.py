"""What an image needs of each kind of kernel."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from tilewright.cpu.codegen.args import Address, Fields
from tilewright.cpu.codegen.binder import Binder
from tilewright.cpu.codegen.bytecode import Assembler, Operand, Word
from tilewright.cpu.codegen.jit import Code
from tilewright.engine.memory_plan import Places


class Placing(NamedTuple):
    plan: Assembler
    places: Places
    threads: Word

    def filled(self, fields: Fields) -> list[Operand]:
        words: list[Operand] = []
        for entry in fields.entries:
            if isinstance(entry, Address):
                slot, start = self.places[entry.buffer]
                words += [slot, start + self.plan.word(entry.offset)]
            else:
                words.append(entry)
        return words


class Launch(Protocol):
    """A kernel whose schedule is chosen, for any run-time dimensions."""

    codes: list[Code]

    @property
    def binder(self) -> Binder: ...

    def step(self, placing: Placing) -> tuple[tuple[Any, ...], Sequence[Operand]]:
        """The binder's parameters, and the args that follow its header."""
