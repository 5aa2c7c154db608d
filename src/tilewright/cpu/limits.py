"""What this machine can do at best, measured on the current number of threads."""

import time
from dataclasses import dataclass

from tilewright.core.arrays import address_of, aligned_bytes
from tilewright.core.dtypes import F32
from tilewright.cpu import isa, jit
from tilewright.cpu.emitter import Emitter
from tilewright.cpu.native import Bound
from tilewright.cpu.record import KERNEL_TYPES, Call
from tilewright.cpu.threads import get_num_threads
from tilewright.cpu.value import POINTER

_CHAINS = 12
_STREAMS = 4


@dataclass(frozen=True)
class _MultiplyAdd(jit.Code):
    def emit(self, e: Emitter) -> None:
        with e.function("kernel", *KERNEL_TYPES) as (record, _, local, _):
            one = e.field(record, 1).to(F32).splat(self.isa.lanes)
            sums = [one * chain for chain in range(_CHAINS)]
            with e.loop(0, e.field(record, 0), 1, sums):
                sums[:] = [total.fma(one, one) for total in sums]
            e.store(local, sum(sums[1:], sums[0]))


@dataclass(frozen=True)
class _Read(jit.Code):
    def emit(self, e: Emitter) -> None:
        with e.function("kernel", *KERNEL_TYPES) as (record, _, local, task):
            length, lanes = e.field(record, 0), self.isa.lanes
            start = e.field(record, 1, POINTER).at(task * length * _STREAMS)
            sums = [e.constant(0, F32, lanes)] * _STREAMS
            with e.loop(0, length, 4 * lanes, sums) as at:
                sums[:] = [total + e.load(start.at(length * n).at(at), F32, lanes) for n, total in enumerate(sums)]
            e.store(local, sum(sums[1:], sums[0]))


def peak_flops() -> float:
    """f32 operations a second, a multiply-add counting as two."""
    steps, record = 1 << 18, isa.current()
    return 2 * _CHAINS * record.lanes * steps * get_num_threads() / _best_time(_MultiplyAdd(record), [steps, 1])


def bandwidth(nbytes: int) -> float:
    """Bytes read a second, from a buffer of this size."""
    streams = _STREAMS * get_num_threads()
    length = max(nbytes // streams // 64, 1) * 64
    data = aligned_bytes(length * streams)
    data[:] = 0
    return length * streams / _best_time(_Read(isa.current()), [length, address_of(data)])


def _best_time(code: jit.Code, record: list[int]) -> float:
    team = get_num_threads()
    bound = Bound([Call(jit.load(code), team, record, 1e6)], [], 0, team)
    times: list[float] = []
    while len(times) < 5 or sum(times) < 0.1:
        start = time.perf_counter()
        bound.run([])
        times.append(time.perf_counter() - start)
    return min(times)
