"""Linking ELF objects into code that runs wherever it is put, and names nothing outside itself."""

import struct
from collections.abc import Iterable
from typing import NamedTuple

from tilewright.core.arrays import CACHE_LINE
from tilewright.core.errors import Unsupported

_SECTION, _SYMBOL, _RELOCATION = struct.Struct("<IIQQQQIIQQ"), struct.Struct("<IBBHQQ"), struct.Struct("<QIIq")
_SYMBOL_TABLE, _RELOCATIONS, _IS_LOADED, _FUNCTION = 2, 4, 2, 2
_X86_RELATIVE = 2, 4  # R_X86_64_PC32 and PLT32
_ARM_RELATIVE, _ARM_PAGE, _ARM_BRANCHES = 261, 275, (282, 283)  # R_AARCH64_PREL32, ADR_PREL_PG_HI21, JUMP26, CALL26
_ARM_IN_PAGE = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}  # ADD_ABS_LO12_NC and LDST*, with their shifts


class Function(NamedTuple):
    name: str
    offset: int
    nbytes: int


class Linked(NamedTuple):
    """Instructions and their read-only data. It may start on any cache line."""

    code: bytes
    functions: tuple[Function, ...]

    def offset(self, name: str) -> int:
        return next(function.offset for function in self.functions if function.name == name)


def linked(elf: bytes) -> Linked:
    [start], [count] = struct.unpack_from("<Q", elf, 0x28), struct.unpack_from("<H", elf, 0x3C)
    sections = list(_SECTION.iter_unpack(elf[start : start + count * _SECTION.size]))
    contents: list[bytes] = [elf[offset : offset + size] for _, _, _, _, offset, size, *_ in sections]
    code, starts = bytearray(), {}
    for number, (_, _, flags, *_) in enumerate(sections):
        if flags & _IS_LOADED:
            starts[number] = len(code)
            code += contents[number] + bytes(-len(contents[number]) % CACHE_LINE)

    table = next(number for number, section in enumerate(sections) if section[1] == _SYMBOL_TABLE)
    symbols, names = list(_SYMBOL.iter_unpack(contents[table])), contents[sections[table][6]]

    def name(at: int) -> str:
        return str(names[at : names.index(0, at)], "ascii")

    for (_, kind, *_, target, _, _), entries in zip(sections, contents):
        for place, how, symbol, addend in _RELOCATION.iter_unpack(entries if kind == _RELOCATIONS else b""):
            text, _, _, section, offset, _ = symbols[symbol]
            if section not in starts:
                raise Unsupported(f"cpu: generated code calls {name(text)}, which is not part of it")
            _relocate(code, how, starts[target] + place, starts[section] + offset + addend)
    own = ((at, section, offset, size) for at, info, _, section, offset, size in symbols if info & 15 == _FUNCTION)
    return Linked(bytes(code), tuple(Function(name(at), starts[s] + offset, size) for at, s, offset, size in own))


def joined(parts: Iterable[Linked]) -> tuple[Linked, list[int]]:
    """One after another, and where each starts."""
    code, functions, starts = bytearray(), list[Function](), []
    for part in parts:
        starts.append(start := len(code))
        functions += (Function(name, start + offset, nbytes) for name, offset, nbytes in part.functions)
        code += part.code
    return Linked(bytes(code), tuple(functions)), starts


def _relocate(code: bytearray, how: int, place: int, target: int) -> None:
    [word] = struct.unpack_from("<I", code, place)
    if how in (*_X86_RELATIVE, _ARM_RELATIVE):
        word = target - place
    elif how in _ARM_BRANCHES:
        word |= target - place >> 2 & 0x3FFFFFF
    elif how in _ARM_IN_PAGE:
        word |= (target & 0xFFF) >> _ARM_IN_PAGE[how] << 10
    elif how == _ARM_PAGE and abs(distance := (target & ~0xFFF) - place) < 1 << 20:
        # ADRP becomes ADR, so that "pages" count from the start of this code, which then need not lie on one.
        word = word & 0x1F00001F | (distance & 3) << 29 | (distance >> 2 & 0x7FFFF) << 5
    else:
        raise Unsupported(f"cpu: generated code needs a relocation of type {how}, which cannot be linked")
    struct.pack_into("<I", code, place, word & 0xFFFFFFFF)
