"""Timing a few blockings of a program's Contracts, and keeping the best on disk. None changes a result."""

import contextlib
import itertools
from collections.abc import Hashable, Sequence

import numpy as np

from tilewright.core.arrays import aligned_bytes, strided
from tilewright.core.errors import InvalidArgument
from tilewright.core.memory import Data, Memory
from tilewright.cpu.executable import Executable
from tilewright.cpu.gemm.blocking import TuningParams
from tilewright.cpu.gemm.launch import ContractLaunch
from tilewright.cpu.runtime.threads import get_num_threads
from tilewright.cpu.target import host
from tilewright.engine import disk_cache
from tilewright.kernels.control import Loop

CANDIDATES = [TuningParams(cache, tasks) for cache in (1, 2, 1 / 4, 1 / 16) for tasks in (1, 4)]  # the model's is first
_ROUNDS = 3
_LEAST_GAIN = 1.03  # less is noise


def tune(executable: Executable) -> None:
    """The whole program runs, on zeros, so that each kernel finds the caches as it will in use."""
    gemms = ((n, launch) for n, launch in executable.launches.items() if isinstance(launch, ContractLaunch))
    launches = {n: launch for n, launch in gemms if not launch.schedule.numerics.depends_on_kc}
    alike: dict[Hashable, list[int]] = {}  # as a network's layers are
    for number, launch in launches.items():
        alike.setdefault((executable.kernels[number].sizes, launch.codes[0]), []).append(number)
    groups = [*alike.values()]
    if not groups or any(isinstance(kernel, Loop) for kernel in executable.kernels):  # on zeros it might never end
        return

    def apply(choices: Sequence[int]) -> None:
        for numbers, choice in zip(groups, choices):
            for number in numbers:
                launches[number].tuning = CANDIDATES[choice]
        executable.assemble()

    shapes = [(executable.kernels[number].sizes, launch.codes) for number, launch in executable.launches.items()]
    key = repr(("blocking", host.system.model_name(), host.caches(), get_num_threads(), shapes))
    if (choices := disk_cache.read(key)) is None:
        times = np.full((len(CANDIDATES), len(groups)), np.inf)
        with contextlib.suppress(InvalidArgument):  # zeros may fail a check of indices, and then the model stands
            for _, choice in itertools.product(range(_ROUNDS), range(len(CANDIDATES))):
                apply([choice] * len(groups))
                seconds = np.array(_timed(executable))
                times[choice] = np.minimum(times[choice], [seconds[[*numbers]].sum() for numbers in groups])
        times[0] /= _LEAST_GAIN
        disk_cache.write(key, choices := bytes(times.argmin(0).tolist()))
    apply(choices)


def _timed(executable: Executable) -> list[float]:
    views = executable.memory.arguments
    sizes = {symbol: symbol.hint for symbol in executable.image.symbols}
    zeros: list[Data] = []
    for desc in (view.desc.at(sizes) for view in views):
        (flat := aligned_bytes(desc.nbytes)).fill(0)
        zeros.append(strided(flat, desc) if desc.is_array else Memory(desc, flat))
    return executable.bind(sizes, get_num_threads()).time_steps(zeros)
