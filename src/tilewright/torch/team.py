"""Running our kernels on torch's threads. Both pools spin after their work, so two would take each other's cores."""

import contextlib
import ctypes
from collections.abc import Iterator

import torch

from tilewright.cpu.threads import MAX_THREADS, using_team, using_threads

# Looking in torch's own library finds the OpenMP runtime that it was linked with, among any others in the process.
_LIBRARY = ctypes.CDLL(torch._C.__file__)
_TEAM = [
    ctypes.cast(getattr(_LIBRARY, name, None), ctypes.c_void_p).value or 0
    for name in ("GOMP_parallel", "omp_get_thread_num")
]


@contextlib.contextmanager
def on_torch_threads() -> Iterator[None]:
    """On as many of our own, where torch's runtime lacks these functions."""
    with using_threads(min(torch.get_num_threads(), MAX_THREADS)), using_team(*_TEAM):
        yield
