"""What the operating system says about this machine."""

import functools
import os
import platform
import time
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding as llvm


class Caches(NamedTuple):
    """Bytes of data cache that one core sees."""

    l1: int = 32 << 10
    l2: int = 512 << 10
    l3: int = 8 << 20


@functools.cache
def caches() -> Caches:
    found = {}
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        try:
            level, kind, size = ((folder / name).read_text().strip() for name in ("level", "type", "size"))
        except OSError:  # some virtual machines list a cache and not its size
            continue
        if kind != "Instruction" and f"l{level}" in Caches._fields:
            found[f"l{level}"] = int(size.removesuffix("K")) << 10
    return Caches(**found)


@functools.cache
def features() -> frozenset[str]:
    return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)


def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
    return f"{name} ({llvm.get_host_cpu_name()})"


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def await_exit(thread_id: int) -> None:
    """A thread is still counted for a moment after its last instruction, and Python warns of it at a fork."""
    deadline = time.monotonic() + 1
    while os.path.exists(f"/proc/self/task/{thread_id}") and time.monotonic() < deadline:
        time.sleep(1e-5)
