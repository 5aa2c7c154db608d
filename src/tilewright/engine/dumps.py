"""Generated code, for other tools: files for a disassembler, and names for Linux's `perf`."""

import contextlib
import functools
import itertools
import mmap
import os
import struct
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tilewright.core.settings import cannot_write, number

PERF_MAP, JITDUMP = 2, 4  # bits of ONEDNN_JIT_PROFILE
_numbers = itertools.count()


def dump(engine: str, name: str, code: bytes) -> None:
    """Into the working directory, under oneDNN's kind of name."""
    if number("JIT_DUMP", 0):
        path = Path(f"dnnl_dump_{engine}_{name}.{next(_numbers)}.bin")
        with writing("JIT_DUMP"), _opened(path, os.O_TRUNC) as file:
            file.write(code)


@contextlib.contextmanager
def writing(variable: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cannot_write(variable, error)


def is_wanted() -> bool:
    return bool(number("JIT_DUMP", 0) or is_profiled())


def is_profiled() -> bool:
    return bool(number("JIT_PROFILE", 0) & (PERF_MAP | JITDUMP))


@writing("JIT_PROFILE")
def announce(name: str, address: int, code: bytes, machine: int) -> None:
    """Tells `perf` what lies at an address. `machine` is ELF's number for the architecture."""
    bits, pid = number("JIT_PROFILE", 0), os.getpid()
    if bits & PERF_MAP:
        with _opened(Path(f"/tmp/perf-{pid}.map"), os.O_APPEND) as file:  # perf looks nowhere else
            file.write(f"{address:x} {len(code):x} {name}\n".encode())
    if bits & JITDUMP:
        body = struct.pack("<IIQQQQ", pid, threading.get_native_id(), address, address, len(code), next(_numbers))
        body += name.encode() + b"\0" + code
        file, _ = _jitdump(pid, machine)
        file.write(struct.pack("<IIQ", 0, 16 + len(body), time.monotonic_ns()) + body)


@functools.cache
def _jitdump(pid: int, machine: int) -> tuple[BinaryIO, mmap.mmap]:
    """`perf record` finds the file by seeing it mapped as code."""
    folder = Path(os.environ.get("JITDUMPDIR") or Path.home()) / ".debug" / "jit" / f"tilewright.{pid}"
    file = _opened(folder / f"jit-{pid}.dump", os.O_TRUNC)
    file.write(struct.pack("<IIIIIIQQ", 0x4A695444, 1, 40, machine, 0, pid, time.monotonic_ns(), 0))
    return file, mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_EXEC)


def _opened(path: Path, mode: int) -> BinaryIO:
    path.parent.mkdir(parents=True, exist_ok=True)
    return open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | mode, 0o600), "wb", buffering=0)
