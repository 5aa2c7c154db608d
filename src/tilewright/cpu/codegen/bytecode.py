"""The plan of an image: a program over integer registers, which the runtime follows to bind a call's sizes.

An instruction is its opcode and then register numbers, in 32 bits each. Literals have the numbers below zero.
Equal instructions are written once, so a network's layers share all that does not depend on where their operands lie.
"""

import contextlib
import struct
from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

from tilewright.core.dims import Call, Dim, Symbol, Symbolic
from tilewright.cpu.codegen.binder import Binder, Dispatch
from tilewright.cpu.codegen.emitter import words_in
from tilewright.cpu.codegen.jit import Code
from tilewright.kernels.repeat import STEP


class Op(IntEnum):
    """Each sets the register that it names first, except where it says otherwise."""

    ADD, MULTIPLY, MAX, MIN, DIVIDE = range(5)  # two registers. Division rounds down, and by 0 gives 0.
    GIVEN = 5  # a number: which of the call's own words, which are the threads and then the sizes
    ADDRESS = 6  # a number: which of the image's, which are its code and then its constants
    LIST = 7  # a count and so many registers, whose values it copies to the table. It gives their address.
    BIND = 8  # a binder, the words of its result, and its parameters. It gives the result's address.
    REQUIRE = 9  # names one that must not be negative, and the number of the message
    KEEP = 10  # names one, and the word of the table's head that gets it
    STEP = 11  # names a binder's result; then the kernel's number, the header's words, a count, so many registers
    REPEAT = 12  # names the counter; then the count, the body's length, and a `Together`


class Together(NamedTuple):
    """Of a Repeat whose steps are independent, and so the tasks of one kernel. Otherwise `slot` is 0."""

    slot: Any  # of the base address of its private buffers
    kernel: Any


class Register:
    __slots__ = ("assembler", "moves", "number")

    def __init__(self, assembler: "Assembler", number: int, moves: bool) -> None:
        self.assembler, self.number = assembler, number
        self.moves = moves  # with the step of a Repeat

    def __add__(self, other: "Word") -> "Register":
        return self if other == 0 else self.assembler.computed(Op.ADD, self, other)

    def __mul__(self, other: "Word") -> "Register":
        return self if other == 1 else self.assembler.computed(Op.MULTIPLY, self, other)

    def __floordiv__(self, other: "Word") -> "Register":
        return self.assembler.computed(Op.DIVIDE, self, other)

    def __sub__(self, other: "Word") -> "Register":
        return self + other * -1

    def maximum(self, other: "Word") -> "Register":
        return self if other is self else self.assembler.computed(Op.MAX, self, other)

    __radd__, __rmul__ = __add__, __mul__


Word: TypeAlias = int | Register
# A float stands for its bits, a Code for its address, and a tuple for the address of a list of its items.
Operand: TypeAlias = "Word | Dim | float | Code | tuple[Any, ...]"
_FUNCTIONS = {"//": Op.DIVIDE, "min": Op.MIN, "max": Op.MAX}


class Assembler:
    """`functions` has each Code's offset in the image's code."""

    def __init__(self, functions: dict[Code, int]) -> None:
        self.instructions: list[int] = []
        self.literals: dict[int, int] = {}
        self.symbols: list[Symbol] = []
        self.registers = 0
        self.table_words = 0  # roughly, with each Repeat run once
        self._functions, self._body = functions, list[int]()
        self._known: dict[Any, Register] = {}
        self._moving: dict[Any, Register] = {}
        self.threads = self._instruction(Op.GIVEN, [0], ())

    def word(self, operand: Operand) -> Word:
        if isinstance(operand, int | Register):
            return operand
        if isinstance(operand, float):
            return int(struct.unpack("q", struct.pack("d", operand))[0])
        if isinstance(operand, tuple):
            return self._instruction(Op.LIST, [len(operand)], operand)
        if (found := self._known.get(operand) or self._moving.get(operand)) is None:
            found = self._polynomial(operand) if isinstance(operand, Symbolic) else self._function(operand)
            (self._moving if found.moves else self._known)[operand] = found
        return found

    def address(self, number: int) -> Register:
        return self._instruction(Op.ADDRESS, [number], ())

    def computed(self, op: Op, *operands: Operand) -> Register:
        return self._instruction(op, [], operands)

    def require(self, gap: Dim, message: int) -> None:
        self.instructions += [Op.REQUIRE, *self._numbers([self.word(gap)]), message]

    def keep(self, operand: Operand, place: int) -> None:
        self.instructions += [Op.KEEP, *self._numbers([self.word(operand)]), place]

    def step(self, kernel: int, binder: Binder, parameters: tuple[Any, ...], args: Sequence[Operand]) -> None:
        """The kernel's args are the binder's header, and then `args`."""
        header = words_in(binder.header)
        result = self._instruction(Op.BIND, [words_in(Dispatch) + header], (binder, parameters))
        numbers = self._numbers([*map(self.word, args)])
        self.table_words += 16 + 2 * header + len(args)
        code = self._body if STEP in self._moving else self.instructions
        code += [Op.STEP, result.number, kernel, header, len(numbers), *numbers]

    @contextlib.contextmanager
    def repeat(self, count: Dim, together: Together) -> Iterator[None]:
        """What does not move with the step is computed once, ahead of it."""
        [turns] = self._numbers([self.word(count)])
        counter = self._moving[STEP] = self._register(moves=True)
        yield
        self.instructions += [Op.REPEAT, counter.number, turns, len(self._body), *together, *self._body]
        self._body, self._moving = [], {}

    def _function(self, code: Code) -> Register:
        return self.address(0) + self._functions[code]

    def _polynomial(self, dim: Symbolic) -> Register:
        total: Any = 0
        for atoms, factor in dim.terms.items():
            term: Word = factor
            for atom in atoms:
                term = self._atom(atom) * term
            total = term + total
        assert isinstance(total, Register)
        return total

    def _atom(self, atom: Symbol | Call) -> Register:
        if isinstance(atom, Call):
            return self.computed(_FUNCTIONS[atom.function], atom.left, atom.right)
        if atom == STEP:
            return self._moving[STEP]
        if atom not in self.symbols:
            self.symbols.append(atom)
        return self._instruction(Op.GIVEN, [1 + self.symbols.index(atom)], ())

    def _instruction(self, op: Op, immediates: list[int], operands: Iterable[Operand]) -> Register:
        words = [*map(self.word, operands)]
        key = op, *immediates, *self._numbers(words)
        if (found := self._known.get(key) or self._moving.get(key)) is None:
            found = self._register(any(isinstance(word, Register) and word.moves for word in words))
            (self._moving if found.moves else self._known)[key] = found
            (self._body if found.moves else self.instructions).extend([op, found.number, *key[1:]])
            self.table_words += len(words)
        return found

    def _register(self, moves: bool) -> Register:
        self.registers += 1
        return Register(self, self.registers - 1, moves)

    def _numbers(self, words: Sequence[Word]) -> list[int]:
        literals = self.literals
        return [
            word.number if isinstance(word, Register) else literals.get(word) or self._literal(word) for word in words
        ]

    def _literal(self, value: int) -> int:
        if not -(1 << 63) <= value < 1 << 63:  # so that binding overflows
            return self.computed(Op.MULTIPLY, 1 << 62, 4).number
        self.literals[value] = ~len(self.literals)
        return self.literals[value]
