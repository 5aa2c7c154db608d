"""An exported folder as a Program. It uses nothing but the manifest and the C interface, which later releases keep."""

import contextlib
import ctypes
import hashlib
import os
import weakref
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from tilewright.compiler.call.engines import CompiledEngine, assign, duplicate
from tilewright.compiler.call.interface import Interface
from tilewright.compiler.program import Program
from tilewright.core.arrays import Array, address_of, words_at
from tilewright.core.desc import Desc
from tilewright.core.devices import HOST
from tilewright.core.dims import Sizes
from tilewright.core.errors import InvalidArgument, OutOfMemory, Unsupported, invalid, invalid_kind
from tilewright.core.memory import Data, Memory
from tilewright.cpu.runtime.table import as_array, dlpack_type
from tilewright.cpu.target import host
from tilewright.engine.machine import DONE, OVERLAP, machine_for
from tilewright.export.manifest import SUFFIX, Manifest

_ERRORS = {2: Unsupported, 4: OutOfMemory}  # by the header's statuses
_OVERLAP, _STOPPED = 5, 6
_SHOULD_STOP = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
# Data, the device's type and number, ndim, dtype, shape, strides and offset.
_DLTENSOR = np.dtype("u8,i4,i4,i4,i4,u8,u8,u8")


def load(folder: str | os.PathLike[str], name: str | None = None) -> Program:
    """Opens a folder that `Program.export` wrote, without LLVM. Its library is machine code: open only what you trust.

    Args:
        folder: its path.
        name: the export's, where the folder holds several.
    Returns: a `tw.Program`, which is called as the original was. It holds no operations, so it only runs.
    """
    if not isinstance(folder, str | os.PathLike):
        raise invalid_kind("load: folder", "a path", folder)
    try:
        names = sorted(found.removesuffix(SUFFIX) for found in os.listdir(folder) if found.endswith(SUFFIX))
    except (OSError, ValueError) as error:
        raise InvalidArgument(f"load: cannot read the folder {folder}: {getattr(error, 'strerror', error)}") from None
    names = [found for found in names if not found.startswith(".")]  # as macOS leaves beside each file
    if not names:
        raise InvalidArgument(f"load: {folder} is not an exported folder: it has no file NAME{SUFFIX}")
    if name not in names and (name is not None or len(names) > 1):
        raise invalid("load: name", f"one of {', '.join(names)}", name)
    return ExportedProgram(Path(folder).absolute(), name or names[0])


class ExportedProgram(Program):
    _log = None

    def __init__(self, folder: Path, name: str) -> None:
        interface, digest = Manifest.read(folder / (name + SUFFIX))
        self._engine_name, self._origin, machine = HOST, (folder, name), machine_for(HOST)
        library = _Library(folder, name, digest, interface)
        library.idle.append(library.context(machine.threads()))  # so that whatever is wrong shows now
        self._open(interface, machine, _Engine(interface, machine, library))

    def __reduce__(self) -> tuple[Any, ...]:
        return load, self._origin

    def _refuse(self) -> NoReturn:
        raise Unsupported("load: an exported program holds no operations: it cannot be traced, explained or exported")

    _signature = _build = property(_refuse)


class _Engine(CompiledEngine):
    has_shortcuts = False

    def copy(self, source: Data, target: Data, threads: int) -> Data:
        """A kernel for it would need LLVM."""
        return assign(target, np.asarray(source))


class _Context:
    def __init__(self, library: "_Library", threads: int) -> None:
        self.threads, self.pointer, self._error = threads, ctypes.c_void_p(), library.function("error", ctypes.c_char_p)
        path = host.system.path_of(library.weights).encode()
        status = library.function("open_with_weights")(ctypes.byref(self.pointer), threads, path)
        weakref.finalize(self, library.function("close", None), self.pointer).atexit = False  # it may still be running
        if status:
            message = self.message().replace(path.decode(), str(library.weights_path))
            raise _ERRORS.get(status, InvalidArgument)(f"load: {message}")
        self.raised: list[BaseException] = []
        next(watcher := _watching(self.raised))
        self._should_stop = _SHOULD_STOP(watcher.send)
        with contextlib.suppress(AttributeError):  # the earliest libraries have no loops, and lack it
            library.function("set_should_stop")(self.pointer, self._should_stop, None)

    def message(self) -> str:
        return str(self._error(self.pointer).decode(errors="replace"))


def _watching(raised: list[BaseException]) -> Generator[int, object, None]:
    """Python runs signal handlers as it resumes this. In a function they could raise before any `try`, and be lost."""
    try:
        while True:
            yield 0
    except GeneratorExit:
        return
    except BaseException as error:
        raised.append(error)
    yield 1


class _Library:
    symbols = ()

    def __init__(self, folder: Path, name: str, digest: str, interface: Interface) -> None:
        self.name, self.interface, self.idle = name, interface, list[_Context]()
        path, self.weights_path = folder / host.system.LIBRARY_NAME.format(name), folder / f"{name}.weights"
        try:
            if hashlib.sha256(content := path.read_bytes()).hexdigest() != digest:
                raise InvalidArgument(f"load: {path} is damaged or belongs to another export")
            self.weights = os.open(self.weights_path, os.O_RDONLY | os.O_NONBLOCK)  # held, since the folder may move
        except OSError as error:
            raise InvalidArgument(f"load: cannot read {error.filename}: {error.strerror}") from None
        weakref.finalize(self, os.close, self.weights)
        if int.from_bytes(content[0x12:0x14], "little") != host.ELF_MACHINE:
            raise Unsupported(f"load: {path} is for another architecture than {host.ARCHITECTURE}")
        try:
            self._library = host.system.open_library(content)
        except OSError as error:
            raise Unsupported(f"load: this system cannot open {path}: {error}") from None
        self.run = self.function("run")

    def function(self, name: str, returns: Any = ctypes.c_int) -> Any:
        function = self._library[f"{self.name}_{name}"]
        function.restype = returns
        return function

    def context(self, threads: int) -> _Context:
        """One that no other caller has."""
        with contextlib.suppress(IndexError):
            if (context := self.idle.pop()).threads == threads:
                return context
        return _Context(self, threads)

    def bind(self, sizes: Sizes, threads: int) -> Any:
        """Only for `run_checked`."""
        return _Call(self, [as_array(desc.at(sizes)) for desc in self.interface.descs], threads)

    def solve(self, inputs: Sequence[Any]) -> None:
        """Every call takes the long way."""


class _Call:
    def __init__(self, library: _Library, descs: list[Desc], threads: int) -> None:
        self._library, self._threads, interface = library, threads, library.interface
        self._axes = np.array([n for desc in descs for n in (*desc.shape, *desc.strides)], np.int64)
        self._tensors, at = np.zeros(len(descs), _DLTENSOR), address_of(self._axes)
        for number, desc in enumerate(descs):
            self._tensors[number] = 0, 1, 0, desc.ndim, dlpack_type(desc.dtype), at, at + 8 * desc.ndim, 0
            at += 16 * desc.ndim
        self._places = interface.positions
        self._trimmed = [number for number, desc in enumerate(interface.trimmed) if desc]

    def run_checked(self, arrays: list[Data], may_overlap: bool = False) -> int:
        """It replaces the results that are to be trimmed, since only the library knows its capacities."""
        flat: list[Array] = [data.buffer if isinstance(data, Memory) else data for data in arrays]
        taken = [np.asarray(duplicate(array)) for array in flat] if may_overlap else [*flat]  # C refuses to interleave
        status, interface = self._run(taken), self._library.interface
        trimmed = {self._places[number] for number in self._trimmed}
        for place in (*interface.written, *range(interface.count, len(flat))):
            if place in trimmed:
                arrays[place] = taken[place]
            elif may_overlap:
                flat[place][...] = taken[place]
        return status

    def _run(self, arrays: list[Array]) -> int:
        library, tensors = self._library, self._tensors.copy()
        tensors["f0"] = [address_of(arrays[place]) for place in self._places]
        if trimmed := self._trimmed:
            tensors["f0"][trimmed] = 0
        context, start = library.context(self._threads), address_of(tensors)
        outputs = start + library.interface.count * _DLTENSOR.itemsize
        status = library.run(context.pointer, ctypes.c_void_p(start), ctypes.c_void_p(outputs))
        if status == _STOPPED:  # the context is dropped, with its spent watcher
            raise context.raised.pop()
        message = context.message() if status else ""
        if trimmed and not status:
            self._pad(tensors, trimmed, arrays)
        library.idle.append(context)
        if status not in (0, _OVERLAP):
            raise _ERRORS.get(status, InvalidArgument)(message)
        return OVERLAP if status else DONE

    def _pad(self, tensors: Array, trimmed: list[int], arrays: list[Array]) -> None:
        """From the context's own results back to what the kernels wrote, which the program then trims."""
        shapes = [words_at(tensor["f5"], tensor["f3"]) for tensor in tensors[trimmed]]
        arrays[-1].view(np.int64)[:] = np.concatenate(shapes)
        for number, shape in zip(trimmed, shapes):
            result = arrays[self._places[number]] = np.empty(shape.prod(), arrays[self._places[number]].dtype)
            ctypes.memmove(address_of(result), int(tensors["f0"][number]), result.nbytes)
