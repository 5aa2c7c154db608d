"""Everything that assumes Linux."""

import contextlib
import ctypes
import functools
import math
import mmap
import os
import re
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tilewright.core.errors import OutOfMemory, Unsupported

# The C library's functions that fill the host table, in the order of its words.
HOST_FUNCTIONS = (
    *("pthread_create", "pthread_join", "sem_init", "sem_wait", "sem_post"),
    *("sched_yield", "sched_getaffinity", "sched_setaffinity"),
)
LIBRARY_NAME = "lib{}.so"
MASK_BYTES = 1024  # a bit for each of the most cores that a kernel can have

_BINDING_VARIABLES = "OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"
_OPENMP_RUNTIME = re.compile(r" (/.*/lib(?:gomp|omp|iomp5)\b[^/\n]*\.so[.0-9]*)$", re.MULTILINE)
_AT_HWCAP, _AT_HWCAP2 = 16, 26
ARM_FEATURES = {  # LLVM's name for each bit of the kernel's
    "neon": (_AT_HWCAP, 1),
    "dotprod": (_AT_HWCAP, 20),
    "sve": (_AT_HWCAP, 22),
    "i8mm": (_AT_HWCAP2, 13),
    "bf16": (_AT_HWCAP2, 14),
}
_PR_SVE_GET_VL = 51
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18
_libc = ctypes.CDLL(None, use_errno=True)
_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)(("madvise", _libc))


class ExecutableMemory:
    """A copy of some code, which is never writable and executable at once. Linux makes Arm's caches agree."""

    def __init__(self, code: bytes) -> None:
        try:
            self._pages = mmap.mmap(-1, max(len(code), 1), mmap.MAP_PRIVATE)
            self._pages.write(code)
            self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._pages))
            protection = mmap.PROT_READ | mmap.PROT_EXEC
            if _libc.mprotect(ctypes.c_size_t(self.address), ctypes.c_size_t(len(self._pages)), protection):
                raise OSError(ctypes.get_errno(), "mprotect")
        except PermissionError as error:
            causes = "SELinux, a seccomp filter or systemd's MemoryDenyWriteExecute"
            raise Unsupported(f"cpu: the system forbids executable memory, which kernels need: see {causes}") from error
        except OSError as error:
            raise OutOfMemory(f"cpu: too little memory to generate code of {len(code):,} bytes") from error


def host_functions() -> list[int]:
    return [ctypes.cast(_libc[name], ctypes.c_void_p).value or 0 for name in HOST_FUNCTIONS]


def clock() -> tuple[int, int]:
    """The address of `clock_gettime`, and the number of the clock that `time.monotonic_ns` reads."""
    return ctypes.cast(_libc.clock_gettime, ctypes.c_void_p).value or 0, time.CLOCK_MONOTONIC


def is_in_c_library(name: str) -> bool:
    return hasattr(ctypes.CDLL("libc.so.6"), name)


def path_of(descriptor: int) -> str:
    """It opens the same file, whatever has become of its name."""
    return f"/proc/self/fd/{descriptor}"


@functools.cache
def open_library(content: bytes) -> ctypes.CDLL:
    """From a copy, under a name that is never used again: the loader would take a known name for a known library."""
    with open(descriptor := os.memfd_create("tilewright"), "wb", closefd=False) as file:
        file.write(content)
    return ctypes.CDLL(path_of(descriptor))


def thread_id(handle: int) -> int:
    """Of a thread that has not been joined. Linux numbers a thread's clock after it."""
    return ~(time.pthread_getcpuclockid(handle) >> 3)


def openmp_team(library: str) -> list[int]:
    """GOMP_parallel and omp_get_thread_num, of the runtime that this library was linked with. Zeros if it has none."""
    loaded, names = ctypes.CDLL(library), ("GOMP_parallel", "omp_get_thread_num")
    return [ctypes.cast(getattr(loaded, name, 0), ctypes.c_void_p).value or 0 for name in names]


class Binding(NamedTuple):
    """A thread's cores, since OpenMP has bound it and before."""

    place: frozenset[int]
    given: frozenset[int]


def openmp_binding() -> Binding | None:
    """Of the calling thread, or of the one that it has its mask from. Any other mask is the user's own choice."""
    if not any(map(os.environ.get, _BINDING_VARIABLES)):
        return None
    return _binding(frozenset(os.sched_getaffinity(0)))


@functools.cache
def _binding(mask: frozenset[int]) -> Binding | None:
    given = set(mask)
    for path in set(_OPENMP_RUNTIME.findall(_text(Path("/proc/self/maps")))):
        with contextlib.suppress(OSError, AttributeError, RuntimeError):  # too old to ask, or no thread to spare
            runtime = ctypes.CDLL(path, os.RTLD_NOLOAD)
            is_llvm = hasattr(runtime, "kmp_set_thread_affinity_mask_initial")
            first = _first_mask_of_llvm(runtime) if is_llvm else _first_mask_of_gnu(runtime)
            if first > mask and _place(runtime) == mask:
                given |= first
    return Binding(mask, frozenset(given)) if given != mask else None


def _place(runtime: ctypes.CDLL) -> set[int]:
    """A thread that the runtime does not know has inherited the first."""
    number = max(runtime.omp_get_place_num(), 0)
    cores = (ctypes.c_int * runtime.omp_get_place_num_procs(number))()
    runtime.omp_get_place_proc_ids(number, cores)
    return set(cores)


def _first_mask_of_gnu(runtime: ctypes.CDLL) -> set[int]:
    """libgomp describes a thread that it has not placed by the mask that it found when it was loaded."""
    text = ctypes.create_string_buffer(32 * MASK_BYTES)
    asker = threading.Thread(target=runtime.omp_capture_affinity, args=(text, ctypes.c_size_t(len(text)), b"%A"))
    asker.start()
    asker.join()
    await_exit(asker.native_id or 0)
    spans = re.findall(rb"([0-9]+)-?([0-9]*)", text.value)
    return {core for first, last in spans for core in range(int(first), int(last or first) + 1)}


def _first_mask_of_llvm(runtime: ctypes.CDLL) -> set[int]:
    """And of Intel's. It answers only threads that it knows. Any other question would start it, if nothing has yet."""
    mask = os.sched_getaffinity(0)
    try:
        runtime.kmp_set_thread_affinity_mask_initial()
        return os.sched_getaffinity(0)
    finally:
        os.sched_setaffinity(0, mask)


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
    getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", _libc))
    return {name for name, (word, bit) in ARM_FEATURES.items() if getauxval(word) >> bit & 1}


def sve_bits() -> int:
    return int(8 * (_libc.prctl(_PR_SVE_GET_VL, 0, 0, 0, 0) & 0xFFFF))


def request_tiles() -> bool:
    """Asks that this process may use AMX's registers. Until it may, touching one kills it."""
    return bool(_libc.syscall(*map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))) == 0)


def model_name() -> str | None:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), None)


def cores(root: Path = Path("/")) -> int:
    """Those that the process was given, or as many as its share of their time keeps busy."""
    binding = openmp_binding()
    return min([len(binding.given if binding else os.sched_getaffinity(0)), *_quotas(root)])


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


def prefer_huge_pages(address: int, nbytes: int) -> None:
    """For fresh memory, whose first use then takes far fewer faults."""
    skipped = -address % mmap.PAGESIZE
    _madvise(address + skipped, nbytes - skipped, mmap.MADV_HUGEPAGE)


def release_pages(address: int, nbytes: int) -> None:
    """Those that lie wholly inside. They read as zeros afterwards."""
    skipped = -address % mmap.PAGESIZE
    _madvise(address + skipped, max(nbytes - skipped, 0) // mmap.PAGESIZE * mmap.PAGESIZE, mmap.MADV_DONTNEED)


def await_exit(thread_id: int) -> None:
    """A thread is still counted for a moment after its last instruction, and Python warns of it at a fork."""
    deadline = time.monotonic() + 1
    while os.path.exists(f"/proc/self/task/{thread_id}") and time.monotonic() < deadline:
        time.sleep(1e-5)


around_fork = os.register_at_fork
