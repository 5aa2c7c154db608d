"""What this machine offers."""

import functools
import platform
from typing import NamedTuple

import llvmlite.binding as llvm

from tilewright.cpu.target import linux as system

__all__ = ["ARCHITECTURE", "TRIPLE", "caches", "features", "processor", "system"]

STREAMS = 16  # that the processor can follow through memory at once

TRIPLE: str = llvm.get_process_triple()
ARCHITECTURE = TRIPLE.partition("-")[0].replace("arm64", "aarch64")


class Caches(NamedTuple):
    """Bytes of data cache that one core sees. The defaults are for a level that the system does not list."""

    l1: int = 32 << 10
    l2: int = 512 << 10
    l3: int = 8 << 20


@functools.cache
def caches() -> Caches:
    return Caches(**{level: size for level, size in system.cache_sizes().items() if level in Caches._fields})


@functools.cache
def features() -> frozenset[str]:
    """By LLVM's names. On x86-64 it counts only those whose registers the system saves."""
    if ARCHITECTURE == "aarch64":
        return frozenset(system.arm_features())
    return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)


def processor() -> str:
    return f"{system.model_name()} ({llvm.get_host_cpu_name()})" if ARCHITECTURE == "x86_64" else platform.machine()
