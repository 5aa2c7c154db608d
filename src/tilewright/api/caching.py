"""Keeping a whole program between processes."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from tilewright.compiler import stored
from tilewright.compiler.program import Program
from tilewright.core.errors import InvalidArgument, invalid_kind
from tilewright.engine.fingerprints import Fingerprint


def cached(make: Callable[[], Program], key: str, files: Iterable[str | os.PathLike[str]] = ()) -> Program:
    """Returns the Program that `make()` returns, from the disk cache if an earlier process has left it there.

    Then `make` is not called, nothing is compiled, and the packed weights are mapped, so that processes share them.

    Args:
        make: reads the weights and calls `tw.compile`. A program for a GPU is returned, and not kept.
        key: text that holds every setting on which the program depends.
        files: every file on which it depends: the weights, and the source of the traced function. If one has changed,
            as if the processor or tilewright has, the program is made again.
    """
    if not callable(make):
        raise invalid_kind("cached: make", "a function", make)
    if not isinstance(key, str):
        raise invalid_kind("cached: key", "a string", key)
    paths = [*files] if isinstance(files, Iterable) and not isinstance(files, str) else None
    if paths is None or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise invalid_kind("cached: files", "a list of paths", files)
    key = repr(("cached", key, [Path(path).absolute() for path in paths]))
    if found := stored.read(key):
        return found[0]
    try:
        before = [*map(Fingerprint.of, paths)]
    except OSError as error:
        raise InvalidArgument(f"cached: files: cannot read {error.filename}: {error.strerror}") from None
    if not isinstance(program := make(), Program):
        raise invalid_kind("cached: make", "a function that returns a Program", program)
    stored.write(key, program, before)
    return program
