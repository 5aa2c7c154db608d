"""A program as the runtime takes it: code, a plan and constants, none of which holds an address."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from tilewright.core.arrays import Array, address_of, aligned_bytes, require_room
from tilewright.core.dims import Sizes, Symbol
from tilewright.core.dtypes import DType
from tilewright.core.errors import InvalidArgument
from tilewright.cpu.codegen import jit
from tilewright.cpu.codegen.binder import SMALL_TABLE
from tilewright.cpu.codegen.emitter import words_in
from tilewright.cpu.codegen.linker import Linked
from tilewright.cpu.runtime import native
from tilewright.cpu.runtime.native import TOO_LARGE_MESSAGE, Bound, Fault
from tilewright.cpu.runtime.table import Plan, Table
from tilewright.cpu.runtime.threads import prepare_workers
from tilewright.cpu.target.isa import Isa
from tilewright.engine.machine import DONE

_MOST_GUESSED = 1 << 18  # words, so that one long call does not make the later tables large


@dataclass(eq=False)
class Image:
    isa: Isa
    linked: Linked  # the kernels and their binders
    plan: Array  # words, which a `Plan` heads
    constants: Sequence[Array]  # flat bytes
    symbols: Sequence[Symbol]  # in the order of the plan's sources
    dtypes: Sequence[DType]  # of the arguments
    requirements: Sequence[str]  # the message of each
    faults: Sequence[Fault]  # of each kernel

    def __post_init__(self) -> None:
        self._builtins, self._code = native.builtins(), jit.mapped(self.linked)
        self._runs = np.frombuffer(bytearray(8) + os.urandom(8), np.int64)
        self._addresses = np.array([self._code.address, *map(address_of, (*self.constants, self._runs))], np.int64)
        self._words: int = Plan(*self.plan[: words_in(Plan)].tolist()).table_words  # for the next table

    def __reduce__(self) -> tuple[Any, ...]:
        return Image, tuple(getattr(self, field.name) for field in fields(self))

    def bind(self, sizes: Sizes, threads: int) -> Bound:
        native.introduce(self.dtypes)
        given = np.array([threads, *map(sizes.__getitem__, self.symbols)], np.int64)
        table = np.empty(self._words, np.int64)
        while True:
            status = self._builtins.bind(self.plan, self._addresses, given, table)
            head = Table(*table[: words_in(Table)].tolist())
            require_room(head.scratch_bytes)
            words = len(table) + (head.free - head.end) // 8
            if status != SMALL_TABLE:
                break
            table = aligned_bytes(8 * 3 * words).view(np.int64)
        if status != DONE:
            raise InvalidArgument(self.requirements[status - 1] if status > 0 else TOO_LARGE_MESSAGE)
        self._words = min(words + words // 4, _MOST_GUESSED)
        prepare_workers(threads)
        return Bound(table, self.dtypes, self.faults, self)

    def solve(self, inputs: Sequence[object]) -> tuple[int, ...] | None:
        given = np.zeros(1 + len(self.symbols), np.int64)
        return tuple(given.tolist()[1:]) if self._builtins.solve(self.plan, given, *inputs) == DONE else None
