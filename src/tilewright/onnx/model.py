"""A loaded model, and the programs that run it."""

import contextlib
import hashlib
import os
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import tilewright as tw
from tilewright.compiler import stored
from tilewright.core.arrays import Array, as_numpy
from tilewright.core.errors import OverCapacity, invalid, invalid_kind
from tilewright.core.locks import cached_property, importing
from tilewright.core.tensors import is_torch
from tilewright.engine.fingerprints import Fingerprint
from tilewright.onnx.arguments import Argument, Compiled, Source, carrier

if TYPE_CHECKING:
    from tilewright.onnx.compiling import Compiler


def load(path: Source) -> "Model":
    """Reads and compiles a model. `path` is a file's path, its bytes or a ModelProto. Returns a `Model`.

    A file's program stays in the disk cache, from where the next process maps it.
    """
    return Model(path)


class Model:
    """A compiled model, with the methods of ONNX Runtime's InferenceSession. `path` is as in `load`.

    `program` serves all feeds. It is None if a rank or an axis depends on them, and `run` then compiles a variant for
    each. Any thread may call `run`.
    """

    def __init__(self, path: Source) -> None:
        key = None
        with contextlib.suppress(TypeError, OSError):  # it is no path, or reading it will say what is wrong
            key = repr(("onnx", Path(path).absolute()))  # type: ignore[arg-type]
        if key and (found := stored.read(key)):
            program, self._files, (self._inputs, self._required, self._outputs, self._metadata, names, types) = found
            self._general: Compiled | None = Compiled(program, names, types)
        else:
            self._compile(path, key)
        self.program = None if self._general is None else self._general.program
        if self._has_variants and "_compiler" not in vars(self):
            self._held = open(self._files[0].path, "rb")  # noqa: SIM115  in case it is replaced or deleted
            weakref.finalize(self, self._held.close)

    @property
    def _has_variants(self) -> bool:
        return self._general is None or len(self._required) < len(self._inputs)

    def __getstate__(self) -> dict[str, Any]:
        """Whole, as if its file had been read."""
        state = {name: value for name, value in vars(self).items() if name != "_held"}
        return state | {"_compiler": self._compiler} if self._has_variants else state

    def _compile(self, path: Any, key: str | None) -> None:
        own = None
        with contextlib.suppress(OSError, ValueError):  # reading it will say why
            own = Fingerprint.of(path) if key else None
        compiler = _compiler_of(path)
        self._inputs, self._required, self._outputs = compiler.inputs, compiler.required, compiler.file.outputs
        self._metadata = compiler.file.metadata
        self._general = general = compiler.for_any_feeds()
        if key and own and general:
            self._files = [own, *compiler.file.external]
            note = self._inputs, self._required, self._outputs, self._metadata, general.names, general.types
            stored.write(key, general.program, self._files, note)
        elif self._has_variants:  # it holds a second copy of the weights
            self._compiler = compiler

    @cached_property
    def _compiler(self) -> "Compiler":
        """The file is read again only for feeds that replace an initializer."""
        own, *external = self._files
        if all(file.holds() for file in self._files):
            compiler = _compiler_of(own.path)
            if all(file.holds() for file in self._files):
                return compiler
        content = os.pread(self._held.fileno(), own.nbytes, 0)
        if external or hashlib.sha256(content).digest() != own.digest:
            raise tw.InvalidArgument(
                f"run: these feeds need another program, and {own.path} has changed since it was loaded"
            )
        return _compiler_of(content)

    def get_inputs(self) -> list[Argument]:
        """Returns the inputs that must be fed, which are those without an initializer."""
        return [self._inputs[name] for name in self._required]

    def get_outputs(self) -> list[Argument]:
        """Returns the outputs, in the graph's order."""
        return list(self._outputs)

    def run(self, output_names: Sequence[str] | None, feeds: Mapping[str, Any]) -> list[Array]:
        """Runs the model on `feeds`, a dict of arrays. Returns the outputs in `output_names`, or all for None."""
        places = range(len(self._outputs)) if output_names is None else self._places_of(output_names)
        compiled, results = self._quickly(feeds) or self._called(self._checked(feeds))
        return [np.asarray(results[place], compiled.types[place]) for place in places]

    def program_for(self, feeds: Mapping[str, Any]) -> tuple[tw.Program, dict[str, Array]]:
        """Runs the model once on `feeds`. Returns the program that served them, and its arguments by name."""
        arrays = self._checked(feeds)
        compiled, _ = self._called(arrays)
        arrays |= {name: arrays[name].copy() for name in arrays if is_torch(feeds[name])}  # those were only borrowed
        return compiled.program, {name: arrays[name] for name in compiled.names}

    @cached_property
    def _places(self) -> dict[str, int]:
        return {each.name: place for place, each in enumerate(self._outputs)}

    @cached_property
    def _unconverted(self) -> Compiled | None:
        """The general program, if it takes each feed in the type that the file declares."""
        return self._general if all(carrier(each.dtype) == each.dtype for each in self.get_inputs()) else None

    def _places_of(self, names: Sequence[str]) -> Sequence[int]:
        if not isinstance(names, list | tuple):
            raise invalid_kind("run: output_names", "a list of names, or None", names)
        for name in names:
            if not isinstance(name, str) or name not in self._places:
                raise invalid("run: output_names", f"names among {', '.join(self._places)}", name)
        return [*map(self._places.__getitem__, names)] or range(len(self._outputs))

    def _quickly(self, feeds: Mapping[str, Any]) -> tuple[Compiled, Sequence[Any]] | None:
        """The runner checks types and shapes itself. What it refuses takes the long way, which says why."""
        general = self._unconverted
        if not general or type(feeds) is not dict or len(feeds) != len(general.names):
            return None
        try:
            results = (shortcut := general.program._shortcut) and shortcut((*map(feeds.get, general.names),), None)
        except OverCapacity as lack:
            general.program._grow(lack)
            return None
        except (tw.InvalidArgument, MemoryError):
            return None
        return (general, results) if results else None

    def _called(self, arrays: dict[str, Array]) -> tuple[Compiled, Sequence[Any]]:
        compiled = self._general if len(arrays) == len(self._required) else None
        compiler = None if compiled else self._compiler
        try:
            compiled = compiled or compiler.variant(arrays)  # type: ignore[union-attr]
            return compiled, compiled.program(*map(arrays.get, compiled.names))
        except tw.InvalidArgument as error:
            shapes = ", ".join(f"{name} {array.shape}" for name, array in arrays.items())
            raise tw.InvalidArgument(f"run: the feeds do not fit the model ({shapes}): {error}") from error

    def _checked(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        if not isinstance(feeds, Mapping):
            raise invalid_kind("run: feeds", "a dict of arrays by name", feeds)
        for name in feeds:
            if name not in self._inputs:
                raise invalid("run: feeds", f"names among {', '.join(self._required)}", name)
        if missing := [name for name in self._required if name not in feeds]:
            raise tw.InvalidArgument(f"run: feeds: expected every input, got none for {', '.join(missing)}")
        return {name: _array(each, feeds[name]) for name, each in self._inputs.items() if name in feeds}


def _compiler_of(path: Source) -> "Compiler":
    try:
        with importing:
            from tilewright.onnx.compiling import Compiler
    except ModuleNotFoundError as error:
        if error.name not in ("onnx", "google", "google.protobuf"):
            raise
        raise tw.Unsupported('onnx: the onnx package is missing: install "tilewright[onnx]"') from None
    return Compiler(path)


def _array(argument: Argument, feed: Any) -> Array:
    where, dtype, shape = f"run: feed {argument.name!r}", argument.dtype, argument.shape
    assert dtype is not None
    feed = as_numpy(feed, where) if is_torch(feed) else feed
    try:
        array = np.asanyarray(feed, dtype if isinstance(feed, list | int | float) else None)
    except (ValueError, TypeError, OverflowError, RuntimeError):
        raise invalid_kind(where, f"an array of {dtype}", feed) from None
    array = as_numpy(array, where)
    if array.dtype != dtype and array.dtype.newbyteorder() != dtype:
        raise invalid(where, f"the type {dtype}", array.dtype.name)
    if shape is not None and (
        len(shape) != array.ndim or any(isinstance(n, int) and n != got for n, got in zip(shape, array.shape))
    ):
        raise invalid(where, f"the shape {tuple(shape)}", array.shape)
    return array.astype(carrier(dtype), copy=False)
