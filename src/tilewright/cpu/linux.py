"""Everything that assumes Linux."""

import ctypes
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path

YIELD = "sched_yield"  # the C function that lets another thread have this core

_AT_HWCAP, _AT_HWCAP2 = 16, 26
_ARM_FEATURES = {  # LLVM's name for each bit of the kernel's
    "neon": (_AT_HWCAP, 1),
    "dotprod": (_AT_HWCAP, 20),
    "sve": (_AT_HWCAP, 22),
    "i8mm": (_AT_HWCAP2, 13),
    "bf16": (_AT_HWCAP2, 14),
}
_PR_SVE_GET_VL = 51
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


def openmp_team(library: str) -> list[int]:
    """GOMP_parallel and omp_get_thread_num, of the runtime that this library was linked with. Zeros if it has none."""
    loaded, names = ctypes.CDLL(library), ("GOMP_parallel", "omp_get_thread_num")
    return [ctypes.cast(getattr(loaded, name, 0), ctypes.c_void_p).value or 0 for name in names]


def cache_sizes() -> dict[str, int]:
    """Bytes of data cache at each level that the system lists, such as "l1"."""
    found = {}
    for folder in Path(f"/sys/devices/system/cpu/cpu{min(os.sched_getaffinity(0))}/cache").glob("index*"):
        try:
            level, kind, size = ((folder / name).read_text().strip() for name in ("level", "type", "size"))
        except OSError:  # some virtual machines list a cache and not its size
            continue
        if kind != "Instruction":
            found[f"l{level}"] = int(size.removesuffix("K")) << 10
    return found


def arm_features() -> set[str]:
    """LLVM reads /proc/cpuinfo for these, which an emulator may leave describing the real processor."""
    getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
    return {name for name, (word, bit) in _ARM_FEATURES.items() if getauxval(word) >> bit & 1}


def sve_bits() -> int:
    return int(8 * (ctypes.CDLL(None).prctl(_PR_SVE_GET_VL, 0, 0, 0, 0) & 0xFFFF))


def request_tiles() -> bool:
    """Asks that this process may use AMX's registers. Until it may, touching one kills it."""
    return bool(ctypes.CDLL(None).syscall(*map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))) == 0)


def model_name() -> str | None:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), None)


def cores(root: Path = Path("/")) -> int:
    """Those that the process may run on, or as many as its share of their time keeps busy."""
    return min([len(os.sched_getaffinity(0)), *_quotas(root)])


def _quotas(root: Path) -> Iterator[int]:
    """Of the process's control groups and those above them. A container may see its own group as the topmost."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        top, files = ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]) if controllers else ("", ["cpu.max"])
        group = Path(name.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / top / each for each in (group, *group.parents)):
            match " ".join(_text(folder / file) for file in files).split():
                case quota, period if quota.isdecimal():  # "max" and "-1" are no limit
                    yield math.ceil(int(quota) / int(period))


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def await_exit(thread_id: int) -> None:
    """A thread is still counted for a moment after its last instruction, and Python warns of it at a fork."""
    deadline = time.monotonic() + 1
    while os.path.exists(f"/proc/self/task/{thread_id}") and time.monotonic() < deadline:
        time.sleep(1e-5)


around_fork = os.register_at_fork
