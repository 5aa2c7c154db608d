"""AMX's registers and instructions, and plain vector code with their documented meaning.

Each of the eight registers is configured as 16 rows of 64 bytes.
"""

from tilewright.core.dtypes import U8, U32
from tilewright.cpu.codegen.dots import plain_dot
from tilewright.cpu.codegen.emitter import Emitter
from tilewright.cpu.codegen.value import Value
from tilewright.kernels.plan import Dot

REGISTERS, ROWS, ROW_BYTES = 8, 16, 64
_WORDS = ROW_BYTES // 4


def configuration() -> bytes:
    """What `ldtilecfg` reads: palette 1, then from byte 16 each register's bytes a row, and from byte 48 its rows."""
    widths, heights = ROW_BYTES.to_bytes(2, "little") * REGISTERS, bytes([ROWS]) * REGISTERS
    return b"\1".ljust(16, b"\0") + widths.ljust(32, b"\0") + heights.ljust(16, b"\0")


class MatrixUnit:
    def __init__(self, e: Emitter) -> None:
        self.e = e

    @staticmethod
    def of(e: Emitter) -> "MatrixUnit":
        return _Emulated(e) if e.isa.is_emulated else MatrixUnit(e)

    def configure(self) -> None:
        """The configuration belongs to the thread, and another library may have left its own."""
        place = self.e.stack(len(configuration()))
        self.e.store(place, self.e.constants(configuration(), U8))
        self.e.call("llvm.x86.ldtilecfg", place)

    def release(self) -> None:
        self.e.call("llvm.x86.tilerelease")

    def zero(self, register: int) -> None:
        self.e.call("llvm.x86.tilezero", self.e.constant(register, U8))

    def load(self, register: int, pointer: Value, stride: Value | int) -> None:
        self.e.call("llvm.x86.tileloadd64", self.e.constant(register, U8), pointer, stride)

    def store(self, register: int, pointer: Value, stride: Value | int) -> None:
        self.e.call("llvm.x86.tilestored64", self.e.constant(register, U8), pointer, stride)

    def multiply(self, dot: Dot, acc: int, a: int, b: int) -> None:
        """Word k of `a`'s row m meets word n of `b`'s row k, in element n of `acc`'s row m."""
        self.e.call(dot.instruction, *(self.e.constant(register, U8) for register in (acc, a, b)))


class _Emulated(MatrixUnit):
    def __init__(self, e: Emitter) -> None:
        self.e, self._memory = e, e.stack(REGISTERS * ROWS * ROW_BYTES)

    def configure(self) -> None:
        pass

    def release(self) -> None:
        pass

    def zero(self, register: int) -> None:
        with self.e.loop(0, ROWS) as row:
            self.e.store(self._row(register, row), self.e.constant(0, U32, _WORDS))

    def load(self, register: int, pointer: Value, stride: Value | int) -> None:
        with self.e.loop(0, ROWS) as row:
            self.e.store(self._row(register, row), self.e.load(pointer.at(row * stride), U32, _WORDS))

    def store(self, register: int, pointer: Value, stride: Value | int) -> None:
        with self.e.loop(0, ROWS) as row:
            self.e.store(pointer.at(row * stride), self.e.load(self._row(register, row), U32, _WORDS))

    def multiply(self, dot: Dot, acc: int, a: int, b: int) -> None:
        e = self.e
        with e.loop(0, ROWS) as m:
            sums = [e.load(self._row(acc, m), dot.acc, _WORDS)]
            with e.loop(0, _WORDS, 1, sums) as k:
                left, right = e.load(self._row(a, m).at(k * 4), U32), e.load(self._row(b, k), U32, _WORDS)
                sums[0] = plain_dot(dot, [(left, dot.a), (right, dot.b)], sums[0])
            e.store(self._row(acc, m), sums[0])

    def _row(self, register: int, row: Value) -> Value:
        return self._memory.at(register * ROWS * ROW_BYTES).at(row * ROW_BYTES)
