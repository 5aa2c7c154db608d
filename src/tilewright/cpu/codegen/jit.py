"""From a description of code to machine code, through the cache in memory and the one on disk."""

import collections
import contextlib
import re
import threading
import weakref
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, ClassVar

import llvmlite

from tilewright.core import locks
from tilewright.core.errors import OutOfMemory
from tilewright.core.lifetimes import immortal
from tilewright.cpu.codegen.emitter import Emitter
from tilewright.cpu.codegen.linker import Linked, linked
from tilewright.cpu.target import host
from tilewright.cpu.target.isa import Isa
from tilewright.engine import disk_cache, dumps

if TYPE_CHECKING:
    from tilewright.cpu.codegen.llvm import Batch

CAPACITY = 1024  # functions kept in memory, beyond those that programs hold
statistics: collections.Counter[str] = collections.Counter()
lock = threading.RLock()
recent: collections.OrderedDict["Code", "Compiled"] = collections.OrderedDict()
_mapped: "weakref.WeakValueDictionary[tuple[bytes, bool], host.system.ExecutableMemory]" = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Code:
    """All that decides some machine code, and nothing else: it is the key of both caches."""

    isa: Isa
    exports: ClassVar[tuple[str, ...]] = ("kernel",)

    def emit(self, e: Emitter) -> None:
        raise NotImplementedError

    def text(self) -> str:
        self.emit(emitter := Emitter(self.isa))
        return emitter.module()


class Compiled:
    """`linked` has the names that tools see, and `offsets` those of the code's exports."""

    def __init__(self, code: Code, elf: bytes) -> None:
        plain, digest = linked(elf), f"{zlib.crc32(elf):08x}"  # it tells apart the many of one kind
        self.offsets = {name: plain.offset(name) for name in code.exports}

        def title(symbol: str) -> str:
            parts = "tilewright", type(code).__name__, *[symbol] * (symbol != "kernel"), code.isa.name, digest
            return re.sub(r"\W+", "_", "_".join(parts).lower())

        self.linked = plain._replace(functions=tuple(f._replace(name=title(f.name)) for f in plain.functions))


def compiled(codes: Iterable[Code], threads: int = 1) -> dict[Code, Compiled]:
    """While `codes` yields the later ones, other threads already compile the first."""
    found: dict[Code, Compiled | None] = {}
    keys: dict[Code, str] = {}
    with lock:
        with contextlib.ExitStack() as running:
            batch: Batch | None = None
            for code in codes:
                if code in found:
                    continue
                found[code] = known = recent.pop(code, None)
                if known is None and (elf := disk_cache.read(key := repr((code, llvmlite.__version__)))):
                    found[code] = known = Compiled(code, elf)
                    statistics["from disk"] += 1
                if known:
                    recent[code] = known
                else:
                    batch = batch or running.enter_context(_llvm().Batch(threads))
                    batch.add(code, code.isa, code.text())
                    keys[code] = key
        for code, key in keys.items():
            assert batch
            found[code] = recent[code] = Compiled(code, batch.objects[code])
            statistics["compiled"] += 1
            disk_cache.write(key, batch.objects[code])
        while len(recent) > CAPACITY:
            recent.popitem(last=False)
    return {code: each for code, each in found.items() if each}


def mapped(linked: Linked) -> "host.system.ExecutableMemory":
    """It stays mapped for as long as the result lives. Programs that have the same code share it."""
    if memory := _mapped.get(key := (linked.code, is_shown := dumps.is_wanted())):
        return memory
    memory = _mapped[key] = host.system.ExecutableMemory(linked.code)
    if is_shown:
        for name, offset, nbytes in linked.functions:
            dumps.dump("cpu", name, body := linked.code[offset : offset + nbytes])
            dumps.announce(name, memory.address + offset, body, host.ELF_MACHINE)
        if dumps.is_profiled():
            immortal(memory)  # a name holds for good, so no other code may take the address
    return memory


def object_code(code: Code) -> bytes:
    with lock:
        return bytes(_llvm().compiled(code.isa, code.text(), is_object=True))


def assembly(code: Code) -> str:
    with lock:
        return str(_llvm().compiled(code.isa, code.text(), is_object=False).decode())


def processor() -> str:
    with lock:
        return f"{host.system.model_name() or host.ARCHITECTURE} ({_llvm().processor_name()})"


def _llvm() -> ModuleType:
    try:
        return locks.imported("tilewright.cpu.codegen.llvm")
    except (OSError, MemoryError) as error:
        if isinstance(error, OSError) and "failed to map" not in str(error.__context__):
            raise
        raise OutOfMemory("cpu: too little memory to generate code, for which LLVM must be loaded") from None
