"""Writing an exported folder. `ziglang` compiles the C interface and links it with the image."""

import hashlib
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from tilewright.compiler.build import built
from tilewright.compiler.call.engines import CompiledEngine
from tilewright.compiler.call.interface import Interface
from tilewright.compiler.program import Program
from tilewright.core.dims import Symbolic
from tilewright.core.errors import Error, InvalidArgument, Unsupported, invalid, invalid_kind
from tilewright.cpu.codegen import jit
from tilewright.cpu.codegen.binder import baseline
from tilewright.cpu.codegen.linker import joined
from tilewright.cpu.machine import CpuMachine
from tilewright.cpu.runtime.image import Image
from tilewright.cpu.runtime.runner import Runner
from tilewright.cpu.target import host
from tilewright.cpu.target.isa import ISAS, ONEDNN_NAMES, Isa, current
from tilewright.engine import block_file
from tilewright.export import manifest, sources

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,63}")
# Building the compiler's support library would take seconds. The handler of forks must never be unloaded.
_OPTIONS = "-shared -fPIC -O2 -s -fvisibility=hidden -rtlib=none -Wl,-z,defs,-z,noexecstack,-z,nodelete"
_GLIBC = 34  # from this minor version, threads and dladdr are in the C library itself


def export(program: Program, folder: str | os.PathLike[str], name: str, isa: str | None) -> None:
    if not isinstance(folder, str | os.PathLike):
        raise invalid_kind("export: folder", "a path", folder)
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise invalid("export: name", "up to 64 letters, digits and underscores, the first a letter", name)
    for taken in filter(host.system.is_in_c_library, (f"{name}_{part}" for part in ("open", "run", "error", "close"))):
        raise InvalidArgument(f"export: name: {taken} is a function of the C library, so choose another")
    target = None if isa is None else ISAS.get(ONEDNN_NAMES.get(str(isa).lower(), str(isa).lower()))
    if isa is not None and not target:
        raise invalid("export: isa", "one of " + ", ".join(ISAS), isa)
    if not importlib.util.find_spec("ziglang"):
        raise Unsupported('export: the ziglang package is missing: install "tilewright[export]"')
    interface, image = _compiled(program, target)
    _check_sizes(interface, image)

    runner = Runner(baseline(image.isa.triple))
    compiled = jit.compiled([runner])[runner]
    linked, [_, start] = joined([image.linked, compiled.linked])
    digest = hashlib.sha256(linked.code + image.plan.tobytes())
    for constant in image.constants:
        digest.update(constant.data)
    functions = {function: start + offset for function, offset in compiled.offsets.items()}
    header = sources.header(name, interface, image)
    facts = sources.facts(name, interface, image, functions, digest.digest())
    library_name = host.system.LIBRARY_NAME.format(name)
    parts = {
        "public.h": header.encode(),
        "program.h": facts.encode(),
        "code.bin": linked.code,
        "plan.bin": image.plan.tobytes(),
    }
    try:
        library = _library(library_name, parts, image.isa)
        described = manifest.Manifest(interface, hashlib.sha256(library).hexdigest()).text()
        files = {library_name: library, f"{name}.h": header.encode(), name + manifest.SUFFIX: described.encode()}
        Path(folder).mkdir(parents=True, exist_ok=True)
        # Each file is replaced whole, since a running process may have the old one mapped.
        with tempfile.TemporaryDirectory(dir=folder, prefix=".") as drafts:
            with open(Path(drafts, f"{name}.weights"), "wb") as file:
                block_file.write(file, digest.digest(), image.constants)
            for file_name, content in files.items():
                Path(drafts, file_name).write_bytes(content)
            for draft in sorted(Path(drafts).iterdir()):
                draft.replace(Path(folder, draft.name))
    except (OSError, ValueError) as error:
        raise InvalidArgument(f"export: cannot write to {folder}: {getattr(error, 'strerror', error)}") from None


def _compiled(program: Program, isa: Isa | None) -> tuple[Interface, Image]:
    """The program's own image, if that will do."""
    runnable = program._engine.executable if isinstance(program._engine, CompiledEngine) else None
    image = getattr(runnable, "image", runnable)
    if isinstance(image, Image) and isa in (None, image.isa):
        return program._interface, image
    signature = program._signature
    graph = replace(signature.graph, constants=dict(signature.graph.constants))  # packing replaces them
    _, executable, interface = built(replace(signature, graph=graph), CpuMachine(isa or current()))
    assert executable
    return interface, executable.image


def _check_sizes(interface: Interface, image: Image) -> None:
    """C gives a blocked or a 4-bit input as flat bytes, which have no shape to tell a size."""
    arrays = (desc for desc in interface.descs[: interface.count] if desc.is_array)
    told = {dim.symbol for desc in arrays for dim in (*desc.shape, *desc.strides) if isinstance(dim, Symbolic)}
    for symbol in {*image.symbols} - told - {*interface.signature.graph.bounds.values(), *interface.least_capacities}:
        raise Unsupported(f"export: only inputs that are blocked, or two values to a byte, have the size {symbol.name}")


def _library(name: str, parts: dict[str, bytes], isa: Isa) -> bytes:
    own = platform.libc_ver()[1].split(".")
    target = f"{isa.architecture}-linux-gnu.2.{min(int(own[1]), _GLIBC)}"
    with tempfile.TemporaryDirectory() as work:
        for part, content in parts.items():
            Path(work, part).write_bytes(content)
        for part in "library.c", "linux.h":
            shutil.copy(sources.FOLDER / part, work)
        options = "-target", target, *_OPTIONS.split(), f"-Wl,-soname,{name}"
        command = sys.executable, "-m", "ziglang", "cc", *options, "library.c", "-o", name
        caches = dict.fromkeys(["ZIG_LOCAL_CACHE_DIR", "ZIG_GLOBAL_CACHE_DIR"], work)
        done = subprocess.run(command, cwd=work, env=os.environ | caches, capture_output=True, text=True)
        if done.returncode:
            raise Error(f"export: ziglang has failed: {done.stderr[-2000:]}")
        return Path(work, name).read_bytes()
