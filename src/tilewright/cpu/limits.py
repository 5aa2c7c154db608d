"""What this machine can do at best, measured on the current number of threads."""

import time
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

from tilewright.core.arrays import address_of, aligned_bytes
from tilewright.core.dtypes import F32, F64, S32, as_dtype
from tilewright.cpu.assembly import assembled
from tilewright.cpu.codegen import jit
from tilewright.cpu.codegen.args import KERNEL_TYPES
from tilewright.cpu.codegen.binder import Binder, Dispatch, Heap
from tilewright.cpu.codegen.dots import dot_step, word_type
from tilewright.cpu.codegen.emitter import Emitter
from tilewright.cpu.codegen.value import POINTER, Value
from tilewright.cpu.gemm.schedule import RegisterTile
from tilewright.cpu.runtime.threads import get_num_threads
from tilewright.cpu.target.isa import PORTABLE, current
from tilewright.engine.machine import NO_CONDITIONS
from tilewright.engine.memory_plan import MemoryPlan
from tilewright.kernels.conversion import computed_as
from tilewright.kernels.plan import Dot, Map

_CHAINS = 12
_STREAMS = 4


@dataclass(frozen=True)
class _MultiplyAdd(jit.Code):
    dot: Dot

    def emit(self, e: Emitter) -> None:
        with e.function("kernel", *KERNEL_TYPES) as (args, _, local, _):
            dot, lanes = self.dot, RegisterTile.choose(self.isa, self.dot.acc, 1).lanes
            zero = e.field(args, 1).to(word_type(dot))
            sums = [e.field(args, 2 + chain).to(dot.acc).splat(lanes) for chain in range(_CHAINS)]
            with e.loop(0, e.field(args, 0), 1, sums):
                for chain in range(0, _CHAINS, dot.rows):
                    # An instruction that takes no accumulator would be the same each time, and would leave the loop.
                    b = zero if dot.accumulates else sums[chain].bitcast(zero.dtype)
                    sums[chain : chain + dot.rows] = dot_step(dot, [zero] * dot.rows, b, sums[chain : chain + dot.rows])
            e.store(local, sum(sums[1:], sums[0]))


@dataclass(frozen=True)
class _Read(jit.Code):
    def emit(self, e: Emitter) -> None:
        with e.function("kernel", *KERNEL_TYPES) as (args, _, local, task):
            length, lanes = e.field(args, 0), self.isa.lanes
            start = e.field(args, 1, POINTER).at(task * length * _STREAMS)
            sums = [e.constant(0, F32, lanes)] * _STREAMS
            with e.loop(0, length, 4 * lanes, sums) as at:
                sums[:] = [acc + e.load(start.at(length * n).at(at), F32, lanes) for n, acc in enumerate(sums)]
            e.store(local, sum(sums[1:], sums[0]))


def peak_flops(dtype: str = "f32") -> float:
    """Operations a second on operands of this type, a multiply-add counting as two."""
    steps, isa, operand = 1 << 18, current(), as_dtype(dtype, "peak_flops: dtype")
    wide = computed_as(operand)
    holding = (dot for dot in isa.dots if dot.a is operand or (dot.acc is S32 is wide and operand.bits <= 8))
    dot = next(holding, Dot(wide, wide, wide))
    operations = 2 * _CHAINS * RegisterTile.choose(isa, wide, 1).lanes * dot.k_pack * steps * get_num_threads()
    return operations / _best_time(_MultiplyAdd(isa, dot), [steps, 0, *range(_CHAINS)])


def bandwidth(nbytes: int) -> float:
    """Bytes read a second, from a buffer of this size."""
    streams = _STREAMS * get_num_threads()
    length = max(nbytes // streams // 64, 1) * 64
    data = aligned_bytes(length * streams)
    data[:] = 0
    return length * streams / _best_time(_Read(current()), [length, address_of(data)])


class _NoHeader(NamedTuple):
    pass


@dataclass(frozen=True)
class _OnEachThread(Binder):
    header = _NoHeader

    def bind(self, e: Emitter, parameters: Value, heap: Heap) -> tuple[Dispatch, tuple[()]]:
        return Dispatch(e.load(parameters), e.constant(1e6, F64), e.load(parameters.at(8))), ()


def _best_time(code: jit.Code, args: list[int]) -> float:
    binder = _OnEachThread(PORTABLE)
    launch: Any = SimpleNamespace(binder=binder, step=lambda placing: ((placing.threads, code), args))
    kernels = [Map(sizes=(), stores=())]
    memory = MemoryPlan(kernels, [], ())
    image = assembled(kernels, {0: launch}, jit.compiled([binder, code]), memory, {}, NO_CONDITIONS)
    bound = image.bind({}, get_num_threads())
    times: list[float] = []
    while len(times) < 5 or sum(times) < 0.1:
        start = time.perf_counter()
        bound.run([])
        times.append(time.perf_counter() - start)
    return min(times)
