"""Whole programs in the disk cache. One that is found there is mapped, and neither traced nor compiled.

An entry is pickles, since only the release that wrote it reads it, and the arrays that they name. The first pickle has
what a call needs. The second has the operations, for whatever else a Program does, and is read only then.
"""

import contextlib
import io
import pickle
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright.compiler.call.engines import CompiledEngine
from tilewright.compiler.call.interface import Interface
from tilewright.compiler.program import Program
from tilewright.compiler.tracing.signature import Signature
from tilewright.core import verbose
from tilewright.core.arrays import Array, address_of
from tilewright.core.devices import HOST
from tilewright.core.locks import cached_property
from tilewright.core.settings import default_fpmath
from tilewright.engine import disk_cache
from tilewright.engine.fingerprints import Fingerprint
from tilewright.engine.machine import Runnable, machine_for

if TYPE_CHECKING:
    from tilewright.compiler.build import Build


class StoredProgram(Program):
    """What it says of its kernels comes from compiling its operations again."""

    def __init__(self, interface: Interface, image: Runnable, traced: Callable[[], Signature]) -> None:
        self._engine_name, self._traced, machine = HOST, traced, machine_for(HOST)
        self._open(interface, machine, CompiledEngine(interface, machine, image))

    @cached_property
    def _signature(self) -> Signature:
        return self._traced()

    @cached_property
    def _compiled(self) -> Program:
        return Program(self._signature, HOST)

    @property
    def _build(self) -> "Build":  # type: ignore[override]
        return self._compiled._build


def read(key: str) -> tuple[Program, list[Fingerprint], Any] | None:
    """The program, the files that it was made from, and the note that was written with it."""
    is_logged = verbose.options().flags & verbose.AT_CREATION
    if is_logged or not (blocks := disk_cache.read_blocks(_full(key))):
        return None
    try:
        files = (unpickler := _Unpickler(blocks, 0)).load()
        if not all(file.holds() for file in files):
            return None
        interface, image, note = unpickler.load()
    except (AttributeError, ImportError):  # the user's own class of named tuple has gone
        return None
    return StoredProgram(interface, image, lambda: _Unpickler(blocks, -1).load()), files, note


def write(key: str, program: Program, files: Sequence[Fingerprint], note: Any = None) -> None:
    """`files` are from before they were read, so that one which has changed meanwhile shows."""
    executable = program._build.executable if type(program) is Program else None
    if not executable or not (image := executable.image) or sum(map(len, image.constants)) >= disk_cache.capacity():
        return
    blocks: dict[tuple[int, int], tuple[int, Array]] = {}
    for constant in image.constants:
        blocks.setdefault((address_of(constant), constant.nbytes), (1 + len(blocks), constant))
    with contextlib.suppress(OSError, pickle.PicklingError, AttributeError):  # the last for a local named tuple
        files = [file.with_digest() for file in files]
        if not all(file.holds() for file in files):
            return
        head = _Pickler(blocks, False).pickled(files, (program._interface.without_operations(), image, note))
        operations = _Pickler(blocks, True).pickled(replace(program._signature, partition=None))
        disk_cache.write_blocks(_full(key), [head, *(block for _, block in blocks.values()), operations])


def _full(key: str) -> str:
    return repr((key, machine_for(HOST).cache_key, default_fpmath(), np.__version__))


class _Pickler(pickle.Pickler):
    """An array is named by its block. With `adds`, one that has none yet gets one."""

    def __init__(self, blocks: dict[tuple[int, int], tuple[int, Array]], adds: bool) -> None:
        self._blocks, self._adds, self._file = blocks, adds, io.BytesIO()
        super().__init__(self._file, pickle.HIGHEST_PROTOCOL)

    def pickled(self, *items: Any) -> Array:
        for item in items:
            self.dump(item)
        return np.frombuffer(self._file.getvalue(), np.uint8)

    def persistent_id(self, item: Any) -> Any:
        if type(item) is not np.ndarray or not item.size:
            return None
        place, flat = (address_of(item), item.nbytes), item.ravel("K")
        if self._adds and address_of(flat) == place[0]:
            self._blocks.setdefault(place, (1 + len(self._blocks), flat.view(np.uint8)))
        return (self._blocks[place][0], item.shape, item.dtype, item.strides) if place in self._blocks else None

    def reducer_override(self, item: Any) -> Any:
        """The runner knows a type by NumPy's usual object for it, of which a pickle would make a copy."""
        return (np.dtype, (item.type,)) if isinstance(item, np.dtype) and item.isnative else NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, blocks: list[Array], number: int) -> None:
        self._blocks = blocks
        super().__init__(io.BytesIO(blocks[number].data))

    def persistent_load(self, name: Any) -> Array:
        number, shape, dtype, strides = name
        return np.ndarray(shape, dtype, self._blocks[number], 0, strides)
