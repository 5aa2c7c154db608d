"""From printed IR to object code, on several threads. Importing this loads LLVM, so only a compile does."""

import contextlib
import ctypes
import errno
import functools
import mmap
import queue
import threading
from collections.abc import Hashable
from typing import Any, Self

import llvmlite.binding as llvm

from tilewright.core.errors import OutOfMemory
from tilewright.cpu.target import host
from tilewright.cpu.target.targets import Isa
from tilewright.engine import progress

_HEADROOM, _MAPPINGS = 64 << 20, 8
_THREAD_HEADROOM = 200 << 20  # of address space: its stack, and an arena of the C library's
# Without llvmlite's lock, which would let one thread compile at a time. Each has a context and a machine of its own.
_emit_unlocked = llvm.ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn
_LOCK = llvm.ffi.lib._lock._lock


class Batch:
    """Other threads compile each module as it is added, and the caller joins them when it leaves."""

    def __init__(self, threads: int) -> None:
        if not _has_room(_HEADROOM):
            needs = f"{_HEADROOM >> 20} MB of address space and {_MAPPINGS} mappings"
            raise OutOfMemory(f"cpu: too little memory to generate code, which needs {needs} to spare")
        self.objects: dict[Hashable, bytes] = {}
        self._jobs: queue.SimpleQueue[tuple[Hashable, Isa, Any, Any] | None] = queue.SimpleQueue()
        self._helpers, self._room = list[threading.Thread](), threads - 1
        self._errors: list[BaseException] = []
        self._count = 0

    def __enter__(self) -> Self:
        return self

    def add(self, key: Hashable, isa: Isa, text: str) -> None:
        if not self._jobs.empty() and len(self._helpers) < self._room and _has_room(_THREAD_HEADROOM):
            with contextlib.suppress(RuntimeError):  # no thread to spare
                (helper := threading.Thread(target=self._serve, daemon=True)).start()
                self._helpers.append(helper)
        self._count += 1
        self._jobs.put((key, isa, *_parsed(text)))

    def __exit__(self, _: object, error: BaseException | None, *__: object) -> None:
        self._errors += filter(None, [error])
        self._jobs.put(None)
        self._serve()
        while _LOCK._is_owned():  # Ctrl-C has come between llvmlite's taking it and its `try`
            _LOCK.release()
        for helper in self._helpers:
            helper.join()
        if self._errors and not error:
            raise self._errors[0]

    def _serve(self) -> None:
        while job := self._jobs.get():
            key, isa, context, module = job
            try:
                with context, module:
                    if not self._errors:
                        progress.report("generating code", len(self.objects), self._count)
                        self.objects[key] = _emitted(module, isa, is_object=True)
            except BaseException as error:  # Ctrl-C too: the rest of the jobs are then only freed
                self._errors.append(error)
        self._jobs.put(None)  # for the next thread


def compiled(isa: Isa, text: str, is_object: bool) -> bytes:
    """One module, as object code or as assembly."""
    context, module = _parsed(text)
    with Batch(1), context, module:
        return _emitted(module, isa, is_object)


def processor_name() -> str:
    return str(llvm.get_host_cpu_name())


def _parsed(text: str) -> tuple[Any, Any]:
    context = llvm.create_context()  # which keeps every constant it has seen
    module = llvm.parse_assembly(text, context)
    module.verify()  # LLVM aborts the process on what does not verify
    return context, module


def _emitted(module: Any, isa: Isa, is_object: bool) -> bytes:
    idle = _idle_machines(isa.triple, isa.features)
    try:
        machine = idle.pop()
    except IndexError:
        if isa.architecture != host.ARCHITECTURE:  # the other targets take 10 MB
            llvm.initialize_all_targets()
            llvm.initialize_all_asmprinters()
        features, target = ",".join(f"+{name}" for name in isa.features), llvm.Target.from_triple(isa.triple)
        machine = target.create_target_machine(features=features, opt=2, reloc="pic", codemodel="small")
    library = llvm.ffi.lib
    with llvm.ffi.OutputString() as error:
        if not (buffer := _emit_unlocked(machine, module, int(is_object), error)):
            raise RuntimeError(str(error))
    idle.append(machine)
    try:
        return ctypes.string_at(library.LLVMPY_GetBufferStart(buffer), library.LLVMPY_GetBufferSize(buffer))
    finally:
        library.LLVMPY_DisposeMemoryBuffer(buffer)


@functools.cache
def _idle_machines(triple: str, features: tuple[str, ...]) -> list[Any]:
    return []


def _has_room(nbytes: int) -> bool:
    """LLVM aborts the process if the system refuses it memory or a mapping."""
    try:
        with contextlib.ExitStack() as trials:
            trials.enter_context(mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY))
            for _ in range(_MAPPINGS):  # shared ones never merge, so each counts towards the system's limit
                trials.enter_context(mmap.mmap(-1, 1))
    except OSError as error:
        if error.errno != errno.ENOMEM:
            raise
        return False
    return True


llvm.initialize_native_target()
llvm.initialize_native_asmprinter()
