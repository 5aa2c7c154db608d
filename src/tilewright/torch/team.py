"""Running our kernels on torch's threads. Both pools spin after their work, so two would take each other's cores."""

from contextlib import AbstractContextManager

import torch

from tilewright.cpu.runtime.pool import MAX_THREADS
from tilewright.cpu.runtime.threads import using_team
from tilewright.cpu.target.host import system

_TEAM = system.openmp_team(torch._C.__file__)


def on_torch_threads() -> AbstractContextManager[None]:
    """On as many of our own, where torch has no OpenMP."""
    return using_team(min(torch.get_num_threads(), MAX_THREADS), *_TEAM)
