"""From a description of code to its address, through the cache in memory and the one on disk."""

import collections
import contextlib
import ctypes
import errno
import functools
import itertools
import mmap
import re
import threading
import zlib
from dataclasses import dataclass
from typing import Any, ClassVar

import llvmlite.binding as llvm

from tilewright.core.errors import OutOfMemory, Unsupported
from tilewright.core.lifetimes import immortal
from tilewright.cpu.codegen.emitter import Emitter
from tilewright.cpu.target.isa import Isa
from tilewright.engine import disk_cache, dumps

CAPACITY = 1024  # functions kept in memory, beyond those that programs hold
_HEADROOM, _MAPPINGS = 64 << 20, 8
statistics: collections.Counter[str] = collections.Counter()
lock = threading.RLock()
_library_numbers = itertools.count()


@dataclass(frozen=True)
class Code:
    """All that decides some machine code, and nothing else: it is the key of both caches."""

    isa: Isa
    exports: ClassVar[tuple[str, ...]] = ("kernel",)
    imports: ClassVar[tuple[str, ...]] = ()  # from Python and the C library

    def emit(self, e: Emitter) -> None:
        raise NotImplementedError


class Loaded:
    """The code stays mapped for as long as this lives."""

    def __init__(self, code: Code, image: bytes) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(image).add_current_process()
        for name in code.imports:
            builder.import_symbol(name, ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value)
        for name in code.exports:
            builder.export_symbol(name)
        self.library = builder.link(_linker(), f"tilewright{next(_library_numbers)}")
        self.address: int = self.library[code.exports[0]]
        if dumps.is_wanted():
            self._show(code, image)

    def _show(self, code: Code, image: bytes) -> None:
        functions = {function.name: function for function in dumps.functions(image)}
        start = self.address - functions[code.exports[0]].offset
        digest = f"{zlib.crc32(image):08x}"  # tells apart the many of one kind
        for symbol, offset, body in functions.values():
            parts = "tilewright", type(code).__name__, *[symbol] * (symbol != "kernel"), code.isa.name, digest
            name = re.sub(r"\W+", "_", "_".join(parts).lower())
            dumps.dump("cpu", name, body)
            dumps.announce(name, start + offset, body, image)
        if dumps.is_profiled():
            immortal(self)  # a name holds for good, so no other code may take the address


@functools.lru_cache(CAPACITY)
def load(code: Code) -> Loaded:
    with lock:
        _try_what_llvm_needs()
        key = repr((code, llvm.llvm_version_info))
        image = disk_cache.read(key)
        statistics["from disk" if image else "compiled"] += 1
        if not image:
            image = object_code(code)
            disk_cache.write(key, image)
        return Loaded(code, image)


def object_code(code: Code) -> bytes:
    with lock:
        return bytes(_machine(code.isa).emit_object(_module(code)))


def assembly(code: Code) -> str:
    with lock:
        _try_what_llvm_needs()
        return str(_machine(code.isa).emit_assembly(_module(code)))


def _try_what_llvm_needs() -> None:
    """LLVM aborts the process if the system refuses it memory, a mapping, or the right to execute one."""
    try:
        with contextlib.ExitStack() as trials:
            trials.enter_context(mmap.mmap(-1, _HEADROOM, access=mmap.ACCESS_COPY))
            for _ in range(_MAPPINGS):  # shared ones never merge, so each counts towards the system's limit
                trials.enter_context(mmap.mmap(-1, 1))
            llvm.check_jit_execution()
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EPERM):
            causes = "SELinux, a seccomp filter or systemd's MemoryDenyWriteExecute"
            raise Unsupported(f"cpu: the system forbids executable memory, which kernels need: see {causes}") from error
        needs = f"{_HEADROOM >> 20} MB of address space and {_MAPPINGS} mappings"
        raise OutOfMemory(f"cpu: too little memory to generate code, which needs {needs} to spare") from error


def _module(code: Code) -> Any:
    emitter = Emitter(code.isa)
    code.emit(emitter)
    module = llvm.parse_assembly(emitter.module(), llvm.create_context())  # a context keeps every constant it has seen
    module.verify()  # LLVM aborts the process on what does not verify
    return module


@functools.cache
def _machine(isa: Isa) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = ",".join(f"+{feature}" for feature in isa.features)
    target = llvm.Target.from_triple(isa.triple)
    return target.create_target_machine(features=features, opt=2, reloc="pic", codemodel="small")


@functools.cache
def _linker() -> Any:
    llvm.initialize_native_target()
    return immortal(llvm.create_lljit_compiler(use_jit_link=True))
