"""`tilewright run`: runs a model of any format, and prints its results' ranges and its profile."""

import re
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.bench.data import Array
from tilewright.cli.models import FORMATS
from tilewright.core.errors import invalid, printable


def run_model(
    path: Path, inputs: Sequence[str], seed: int, save: Path | None, trace: Path | None, write: Callable[[str], object]
) -> None:
    if path.suffix.lower() not in FORMATS:
        raise invalid("run: MODEL", f"a file that ends in {' or '.join(FORMATS)}", str(path))
    given = dict(map(_read_input, inputs))
    program, arguments, names = FORMATS[path.suffix.lower()](path, given, seed)
    found = program(*arguments.values())
    results = [*zip(names, map(_plain, found if isinstance(found, tuple) else (found,)))]
    if save is not None:
        _save(save, results)
    for (name, argument), desc in zip(arguments.items(), program.inputs):
        source = "given" if name in given else "random"
        write(f"input {printable(name)}: {desc.dtype} {getattr(argument, 'shape', ())}, {source}")
    for (name, result), desc in zip(results, program.outputs):
        span = f", from {result.min():.6g} to {result.max():.6g}" if result.size else ""
        write(f"output {printable(name)}: {desc.dtype} {result.shape}{span}")
    write("")
    write(program.profile(*arguments.values(), trace=trace))


def _read_input(text: str) -> tuple[str, Array]:
    name, equals, file = text.partition("=")
    if not equals:
        raise invalid("--input", "NAME=FILE.npy", text)
    try:
        return name, np.asarray(np.lib.format.open_memmap(file, "r"))
    except (OSError, ValueError) as error:
        raise tw.InvalidArgument(f"--input {name}: cannot read {file} as an .npy file: {error}") from None


def _plain(result: Any) -> Array:
    """In a type that an .npz file can hold."""
    array = np.asarray(result)
    return array if array.dtype.isbuiltin == 1 else array.astype(np.float32)


def _save(path: Path, results: Sequence[tuple[str, Array]]) -> None:
    """A key is a file's name to whoever unpacks the archive. `np.savez` would take some for its own arguments."""
    keyed: dict[str, Array] = {}
    for place, (name, result) in enumerate(results):
        key = re.sub(r"[^\w.-]|^[.-]", "_", name[:200])
        while key in keyed:
            key += f"_{place}"
        keyed[key] = result
    try:
        with zipfile.ZipFile(path, "w") as archive:
            for key, result in keyed.items():
                with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, result)
    except OSError as error:
        raise tw.InvalidArgument(f"--save: cannot write {path}: {error.strerror}") from None
