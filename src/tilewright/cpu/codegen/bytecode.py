"""The plan of an image: a program over integer registers, which the runtime follows to bind a call's sizes.

An instruction is its opcode and then register numbers, in 32 bits each. Literals have the numbers below zero.
Equal instructions are written once, so a network's layers share all that does not depend on where their operands lie.

What depends on the data, or on the turn of a loop, is deferred: the runner follows it each time that it gets there.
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
    ADDRESS = 6  # a number: which of the image's, which are its code, its constants and its count of runs
    LIST = 7  # a count and so many registers, whose values it copies to the table. It gives their address.
    BIND = 8  # the words of a result, a binder, its parameters and a guard. It gives the result's address.
    REQUIRE = 9  # names one that must not be negative, and the number of the message
    KEEP = 10  # names one, and the word of the table's head that gets it
    STEP = 11  # names a binder's result; then the kernel's number, the header's words, a count, so many registers
    TOGETHER = 12  # names a counter; then the count, the body's length, and a `Together`
    LABEL = 13  # it gives where the next step's address will be
    DEFER = 14  # names nothing: a kernel's number and a length. So many words of instructions become a step.
    LOAD = 15  # deferred: an offset in the scratch memory
    JUMP = 16  # deferred: names a label, where the steps go on unless the next register is above 0


class Together(NamedTuple):
    """Of a Repeat whose steps are independent, and so the tasks of one kernel."""

    slot: Any  # of the base address of its private buffers
    kernel: Any


class Register:
    __slots__ = ("assembler", "moves", "number")

    def __init__(self, assembler: "Assembler", number: int, moves: bool) -> None:
        self.assembler, self.number = assembler, number
        self.moves = moves  # so that the instructions which read it are deferred, or in a Together's body

    def __add__(self, other: "Word") -> "Register":
        return self if other == 0 else self.assembler.computed(Op.ADD, self, other)

    def __mul__(self, other: "Word") -> "Register":
        return self if other == 1 else self.assembler.computed(Op.MULTIPLY, self, other)

    def __floordiv__(self, other: "Word") -> "Register":
        return self.assembler.computed(Op.DIVIDE, self, other)

    def __rsub__(self, other: int) -> "Register":
        return self * -1 + other

    def __sub__(self, other: "Word") -> "Register":
        return self + other * -1

    def maximum(self, other: "Word") -> "Register":
        return self if other is self else self.assembler.computed(Op.MAX, self, other)

    __radd__, __rmul__ = __add__, __mul__


Word: TypeAlias = int | Register
# A float stands for its bits, a Code for its address, and a tuple for the address of a list of its items.
Operand: TypeAlias = "Word | Dim | float | Code | tuple[Any, ...]"
_FUNCTIONS = {"//": Op.DIVIDE, "min": Op.MIN, "max": Op.MAX}


def moves(*words: Word) -> bool:
    return any(isinstance(word, Register) and word.moves for word in words)


class Assembler:
    """`functions` has each Code's offset in the image's code."""

    def __init__(self, functions: dict[Code, int]) -> None:
        self.instructions: list[int] = []
        self.literals: dict[int, int] = {}
        self.symbols: list[Symbol] = []
        self.registers = 0
        self.table_words = 0  # roughly
        self.guard: Word = 0  # where it is negative, sizes may be nonsense, and kernels are not bound
        self._functions, self._body = functions, list[int]()
        self._known: dict[Any, Register] = {}
        self._moving: dict[Any, Register] = {}
        self._variables: dict[Symbol, Register] = {}
        self._is_together, self._kernel = False, 0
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

    def require_here(self, gap: Word, kernel: int) -> None:
        """Only if the runner gets here. It fails as that kernel's fault."""
        self._body += [Op.REQUIRE, *self._numbers([gap]), kernel]

    def keep(self, operand: Operand, place: int) -> None:
        code = self._body if moves(word := self.word(operand)) else self.instructions
        code += [Op.KEEP, *self._numbers([word]), place]

    def step(self, kernel: int, binder: Binder, parameters: tuple[Any, ...], args: Sequence[Operand]) -> None:
        """The kernel's args are the binder's header, and then `args`."""
        header = words_in(binder.header)
        result = self._instruction(Op.BIND, [words_in(Dispatch) + header], (binder, parameters, self.guard))
        words = [*map(self.word, args)]
        numbers, self._kernel = self._numbers(words), kernel
        self.table_words += 16 + 2 * header + len(args)
        if not (is_moving := self._is_together or moves(result, *words)):
            self.flush()
        code = self._body if is_moving else self.instructions
        code += [Op.STEP, result.number, kernel, header, len(numbers), *numbers]

    @contextlib.contextmanager
    def together(self, count: Dim, together: Together) -> Iterator[None]:
        """What does not move with the step is computed once, ahead of it."""
        self.flush()
        [turns], counter = self._numbers([self.word(count)]), self._variable(STEP)
        self._is_together = True
        yield
        self.instructions += [Op.TOGETHER, counter.number, turns, len(self._body), *together, *self._body]
        self._body, self._moving, self._is_together = [], {}, False

    def label(self) -> Register:
        return self._register(moves=False)

    def place(self, label: Register) -> None:
        self.flush()
        self.instructions += [Op.LABEL, label.number, 0]

    def jump(self, label: Register, unless: Operand = 0) -> None:
        numbers = self._numbers([self.word(unless)])
        self._body += [Op.JUMP, label.number, *numbers]

    def load(self, offset: Word) -> Register:
        """What the steps so far have left there."""
        self.flush()
        self._body += [Op.LOAD, (loaded := self._register(moves=True)).number, *self._numbers([offset])]
        return loaded

    def assign(self, symbol: Symbol, operand: Operand) -> None:
        numbers = self._numbers([self.word(operand), 0])
        self._body += [Op.ADD, self._variable(symbol).number, *numbers]
        self._moving = {}

    def flush(self) -> None:
        """Ends the deferred instructions so far. The lists that they make last only until the next ones run."""
        if self._body:
            self.instructions += [Op.DEFER, self._kernel, len(self._body), *self._body]
            self._body, self._moving, self.table_words = [], {}, self.table_words + 16

    def _variable(self, symbol: Symbol) -> Register:
        return self._variables.get(symbol) or self._variables.setdefault(symbol, self._register(moves=True))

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
        if isinstance(atom, Call) and atom.function == "broadcast":
            least = self.computed(Op.MIN, self.computed(Op.MIN, atom.left, atom.right), 1)
            return self.computed(Op.MULTIPLY, self.computed(Op.MAX, atom.left, atom.right), least)
        if isinstance(atom, Call):
            return self.computed(_FUNCTIONS[atom.function], atom.left, atom.right)
        if atom in self._variables:
            return self._variables[atom]
        if atom not in self.symbols:
            self.symbols.append(atom)
        return self._instruction(Op.GIVEN, [1 + self.symbols.index(atom)], ())

    def _instruction(self, op: Op, immediates: list[int], operands: Iterable[Operand]) -> Register:
        words = [*map(self.word, operands)]
        key = op, *immediates, *self._numbers(words)
        if (found := self._known.get(key) or self._moving.get(key)) is None:
            found = self._register(moves(*words))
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
